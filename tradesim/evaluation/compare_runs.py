"""Compares runs and saved backtests on their common out-of-sample bars, with confidence intervals for differences."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting.baselines import BASELINES
from tradesim.backtesting.metrics import drawdown, has_yearly_return, periods_per_year, simple_returns, yearly_return
from tradesim.config import read_toml
from tradesim.errors import InputError, grouping_notices, notify
from tradesim.evaluation.backtest import backtest_with
from tradesim.evaluation.comparison import resampled_return, resampled_sharpe
from tradesim.evaluation.loading import ForeignOnnxFile, load_policy
from tradesim.evaluation.provenance import COSTS
from tradesim.evaluation.result import EXCESS
from tradesim.evaluation.stored import equity_by_seed, holds_backtest, read_backtest_facts, read_history, stored_history
from tradesim.market.panel import Source
from tradesim.market.periods import Period, parse_time, stamp
from tradesim.strategies.strategy import names_strategy
from tradesim.validation.statistics import Bootstrap, interquartile_mean, interval

MIN_BARS = 30
SECOND_NS = 10**9
PRICE_TOLERANCE = 1e-6  # relative

Samples = dict[str, np.ndarray]  # each figure's value on the real bars, and then in each of a bootstrap's samples
PerYear = Callable[[float], float]  # turns basis points a bar into a return a year


class RunResult(NamedTuple):
    """The out-of-sample history of one run or backtest, and the settings that it was tested with."""

    history: pd.DataFrame  # a backtest's, with a `seed` column
    settings: dict[str, Any] | None  # None if its folder does not record them

    @property
    def has_fixed_size(self) -> bool:
        """Whether its positions were counted in units, so that their gains did not compound."""
        return (self.settings or {}).get("sizing") == "units"


@grouping_notices()
def compare(names: Sequence[str], bars: Source, given: dict[str, Any]) -> dict[str, Any]:
    """Compare the returns, Sharpe ratios and drawdowns of runs or saved backtests, on their common unseen bars.

    Return each run's metrics, and each pair's differences in return and Sharpe ratio, with confidence intervals.
    Without `bars`, the runs' stored test results are used. With `bars`, each is backtested with the `given` settings,
    starting after the last date that any of them was trained or selected on.
    """
    if len(names) < 2 or len(set(names)) < len(names):
        raise InputError("Give two or more different runs to compare.")
    if bars is None and given:
        raise InputError(f"Stored results cannot be given another {next(iter(given))}. Add --bars, to backtest anew.")
    results = {name: _stored_result(name) for name in names} if bars is None else _backtest_each(names, bars, given)
    curves = {name: equity_by_seed(result.history) for name, result in results.items()}
    times = _common_times(curves)
    _warn_of_different_markets(results)

    bootstrap = Bootstrap(len(times) - 1)
    bars_per_year = periods_per_year(times.as_unit("ns").asi8)
    yearly = partial(yearly_return, bars_per_year=bars_per_year)
    samples: dict[str, Samples] = {}
    figures = {}
    for name, result in results.items():
        equity = curves[name].loc[times].to_numpy().T  # (seeds, times)
        if not equity[:, 0].all():
            raise InputError(f"{name} was ruined before the common bars begin. Add --bars, to backtest anew.")
        fixed_size = result.has_fixed_size
        excess = equity_by_seed(result.history, EXCESS).loc[times].to_numpy().T
        excess_returns = [simple_returns(curve, fixed_size) for curve in excess]
        return_bps = 1e4 * resampled_return(equity, fixed_size, bootstrap)
        samples[name] = {
            "return_bps": return_bps,
            "sharpe": math.sqrt(bars_per_year) * resampled_sharpe(excess_returns, bootstrap),
        }
        figures[name] = _estimates(samples[name], bootstrap, partial(yearly, fixed_size=fixed_size)) | {
            "total_return": float(interquartile_mean(equity[:, -1] / equity[:, 0]) - 1),
            "max_drawdown": float(interquartile_mean([drawdown(curve).min() for curve in equity])),
            "seeds": len(equity),
        }

    none_compounds = all(result.has_fixed_size for result in results.values())
    differences = _differences(samples, bootstrap, partial(yearly, fixed_size=none_compounds))
    if not has_yearly_return(len(times) - 1, bars_per_year):
        for row in (*figures.values(), *differences):
            row.update(yearly_return=None, yearly_return_interval=None)
    return {
        "start": times[0].isoformat(),
        "end": times[-1].isoformat(),
        "bars": len(times),
        "runs": figures,
        "differences": differences,
    }


def _common_times(curves: dict[str, pd.DataFrame]) -> pd.DatetimeIndex:
    """Return the times that all the equity curves have, or raise `InputError` if they are too few to compare."""
    times = reduce(pd.Index.intersection, (curve.index for curve in curves.values()))
    if len(times) < MIN_BARS:
        dates = "; ".join(
            f"{name}: {curve.index[0]:%Y-%m-%d} to {curve.index[-1]:%Y-%m-%d}" for name, curve in curves.items()
        )
        cure = "Add --bars, or backtest them on the same dates."
        raise InputError(f"They have {len(times)} unseen bars in common ({dates}), and need {MIN_BARS}. {cure}")
    return times


def _differences(samples: dict[str, Samples], bootstrap: Bootstrap, yearly: PerYear) -> list[dict[str, Any]]:
    """Return the difference in each metric between every pair of runs, with a paired bootstrap confidence interval."""
    differences = []
    for one, other in combinations(samples, 2):
        paired = {figure: values - samples[other][figure] for figure, values in samples[one].items()}
        yearly_gain = partial(_yearly_gain, yearly, float(samples[other]["return_bps"][0]))
        differences.append({"run": one, "less": other} | _estimates(paired, bootstrap, yearly_gain))
    return differences


def _yearly_gain(yearly: PerYear, base_bps: float, gain_bps: float) -> float:
    """Return how much a return of `base_bps` a bar rises over a year, if `gain_bps` a bar is added to it."""
    return yearly(base_bps + gain_bps) - yearly(base_bps)


def _estimates(samples: Samples, bootstrap: Bootstrap, yearly: PerYear) -> dict[str, Any]:
    """Return each metric's point estimate and bootstrap confidence interval, as in `sharpe` and `sharpe_interval`.

    `samples` has, for each metric, its value on the real bars followed by its value in each resample.
    """
    values = {name: float(sampled[0]) for name, sampled in samples.items()}
    intervals = {f"{name}_interval": interval(sampled, bootstrap.blocks).tolist() for name, sampled in samples.items()}
    values["yearly_return"] = yearly(values["return_bps"])
    intervals["yearly_return_interval"] = list(map(yearly, intervals["return_bps_interval"]))
    return values | intervals


def _stored_result(name: str) -> RunResult:
    """Return the result in the folder of a run or a backtest, or raise `InputError` if it was not out of sample."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        cure = " A policy file has no test result: add --bars, to backtest it." if folder.exists() else ""
        if _names_rule(name):
            cure = " A rule has no stored result: add --bars, to backtest it."
        raise InputError(f"There is no run folder {name}.{cure}")
    parent = folder.resolve().parent
    if folder.resolve().name == runs.TEST and (parent / runs.MANIFEST).exists():
        folder = parent  # Only the run knows its settings, and whether it had seen these bars.
    elif holds_backtest(folder):
        return _stored_backtest(name, folder)
    history = stored_history(folder)
    if not runs.read_manifest(folder)["result"].get("out_of_sample", True):
        raise InputError(f"{name} had seen its test bars, through init_from. Add --bars, to backtest on later ones.")
    return RunResult(history, read_toml(folder / runs.CONFIG))


def _stored_backtest(name: str, folder: Path) -> RunResult:
    """Return the result in a backtest's folder, from after the last of its bars that the policy had learned from."""
    history = read_history(folder / runs.EQUITY)
    facts = read_backtest_facts(folder)
    if facts is None:
        notify(
            f"{name} does not record its settings, so its costs, its sizing and the dates that its policy has seen "
            "cannot be checked.",
            kind="no settings",
            about=name,
        )
        return RunResult(history, None)

    times = history["timestamp"]
    traded = Period(times.min().value, times.max().value)
    last_seen = max((period.end for period in facts.seen if period.overlaps(traded)), default=None)
    if last_seen is not None:
        if last_seen >= traded.end:
            raise InputError(f"The policy of {name} had seen its bars, up to the last. Backtest it on later ones.")
        notify(f"The policy of {name} had seen the bars up to {stamp(last_seen):%Y-%m-%d}, so those are left out.")
        history = history[times > stamp(last_seen)]
    return RunResult(history, facts.provenance.costs | facts.provenance.settings)


def _backtest_each(names: Sequence[str], bars: Source, given: dict[str, Any]) -> dict[str, RunResult]:
    """Backtest each of the named policies, starting after the last date that any of them has seen."""
    for name in names:
        if holds_backtest(Path(name).expanduser()):
            raise InputError(f"{name} is a saved backtest, which holds no policy to run on --bars. Leave --bars out.")
    last_seen = _last_seen_time(names)
    if last_seen is not None:
        if given.get("start") and parse_time(given["start"], "start", given.get("timezone")) <= last_seen:
            raise InputError(
                f"These policies have seen bars up to {stamp(last_seen):%Y-%m-%d}. Give a later --start, or none."
            )
        given = {"start": stamp(last_seen + SECOND_NS).isoformat()} | given

    results = {}
    for name in names:
        result = backtest_with(bars, name if _names_rule(name) else Path(name), given)
        results[name] = RunResult(result.history.assign(seed=0), result.records[0].simulation.settings.plain())
    return results


def _names_rule(name: str) -> bool:
    """Return whether this names a strategy, a built-in policy or a column. A run's folder of that name comes first."""
    is_built_in = name in BASELINES or name.startswith("column:")
    return names_strategy(name) or (is_built_in and not Path(name).exists())


def _last_seen_time(names: Sequence[str]) -> int | None:
    """Return the latest time that any of the named policies was trained or selected on, or None if none records it."""
    ends = []
    for name in names:
        if _names_rule(name):
            continue
        try:
            ends += [period.end for period in load_policy(name).seen]
        except ForeignOnnxFile:
            continue
    return max(ends, default=None)


def _warn_of_different_markets(results: dict[str, RunResult]) -> None:
    """Warn if a run was tested on other prices or at other costs than the first."""
    (first_name, first), *others = results.items()
    for name, result in others:
        first_closes, closes = _closes(first).align(_closes(result), "inner")
        if closes.empty or not np.allclose(first_closes, closes, rtol=PRICE_TOLERANCE):
            message = f"{first_name} and {name} were tested on different prices, so more than the policies differ."
            notify(message, kind="other prices", about=name)
        if first.settings is None or result.settings is None:
            continue
        differing = [key for key in COSTS if _cost(first.settings, key) != _cost(result.settings, key)]
        if differing:
            costs = ", ".join(differing)
            message = f"{first_name} and {name} differ in {costs}. To charge both alike, backtest them at one cost."
            notify(message, kind=f"other {costs}", about=name)


def _cost(settings: dict[str, Any], name: str) -> Any:
    """Return one of the `COSTS` in a form that can be compared. An unset one is 0, and symbols' stops do not count."""
    value = settings.get(name)
    if name != "per_symbol" or not value:
        return value or 0
    return {(symbol, key): own[key] for symbol, own in value.items() for key in own if key in COSTS} or 0


def _closes(result: RunResult) -> pd.Series:
    """Return the closes that a run was tested on, by symbol and time."""
    rows = result.history.dropna(subset="close").astype({"symbol": str})
    if rows["symbol"].nunique() == 1:  # A lone symbol is named after its file, so its name says nothing.
        rows = rows.assign(symbol="")
    return rows.groupby(["symbol", "timestamp"])["close"].first()

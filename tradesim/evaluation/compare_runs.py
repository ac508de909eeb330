"""Compares several training runs on their common out-of-sample bars, with confidence intervals for differences."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting.metrics import drawdown, periods_per_year, simple_returns
from tradesim.config import read_toml
from tradesim.engine.settings import STOPS, ContractSettings
from tradesim.errors import InputError, notify
from tradesim.evaluation.backtest import backtest_with
from tradesim.evaluation.comparison import resampled_return, resampled_sharpe
from tradesim.evaluation.loading import ForeignOnnxFile, load_policy
from tradesim.evaluation.result import EXCESS
from tradesim.evaluation.stored import equity_by_seed, stored_history
from tradesim.market.panel import Source
from tradesim.market.periods import parse_time, stamp
from tradesim.validation.statistics import Bootstrap, interquartile_mean, interval

MIN_BARS = 30
SECOND_NS = 10**9
PRICE_TOLERANCE = 1e-6  # relative
# The settings that say what the market charges, as opposed to what a policy chooses.
COSTS = [*(name for name in ContractSettings.model_fields if name not in STOPS), "max_volume_share", "risk_free"]

Samples = dict[str, np.ndarray]  # each figure's value on the real bars, and then in each of a bootstrap's samples


class RunResult(NamedTuple):
    """One training run's out-of-sample backtest history, and the settings that it was tested with."""

    history: pd.DataFrame  # a backtest's, with a `seed` column
    settings: dict[str, Any]


def compare(names: Sequence[str], bars: Source, given: dict[str, Any]) -> dict[str, Any]:
    """Compare the named training runs' returns, Sharpe ratios and drawdowns on their common out-of-sample bars.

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
    annualising = math.sqrt(periods_per_year(times.as_unit("ns").asi8))
    samples: dict[str, Samples] = {}
    figures = {}
    for name, result in results.items():
        equity = curves[name].loc[times].to_numpy().T  # (seeds, times)
        if not equity[:, 0].all():
            raise InputError(f"{name} was ruined before the common bars begin. Add --bars, to backtest anew.")
        fixed_size = result.settings.get("sizing") == "units"
        excess = equity_by_seed(result.history, EXCESS).loc[times].to_numpy().T
        excess_returns = [simple_returns(curve, fixed_size) for curve in excess]
        samples[name] = {
            "return_bps": 1e4 * resampled_return(equity, fixed_size, bootstrap),
            "sharpe": annualising * resampled_sharpe(excess_returns, bootstrap),
        }
        figures[name] = _estimates(samples[name], bootstrap) | {
            "total_return": float(interquartile_mean(equity[:, -1] / equity[:, 0]) - 1),
            "max_drawdown": float(interquartile_mean([drawdown(curve).min() for curve in equity])),
            "seeds": len(equity),
        }

    return {
        "start": times[0].isoformat(),
        "end": times[-1].isoformat(),
        "bars": len(times),
        "runs": figures,
        "differences": _differences(samples, bootstrap),
    }


def _common_times(curves: dict[str, pd.DataFrame]) -> pd.DatetimeIndex:
    """Return the times that all the equity curves have, or raise `InputError` if they are too few to compare."""
    times = reduce(pd.Index.intersection, (curve.index for curve in curves.values()))
    if len(times) < MIN_BARS:
        dates = "; ".join(
            f"{name}: {curve.index[0]:%Y-%m-%d} to {curve.index[-1]:%Y-%m-%d}" for name, curve in curves.items()
        )
        raise InputError(f"They have {len(times)} unseen bars in common ({dates}), and need {MIN_BARS}. Add --bars.")
    return times


def _differences(samples: dict[str, Samples], bootstrap: Bootstrap) -> list[dict[str, Any]]:
    """Return the difference in each metric between every pair of runs, with a paired bootstrap confidence interval."""
    differences = []
    for one, other in combinations(samples, 2):
        paired = {figure: values - samples[other][figure] for figure, values in samples[one].items()}
        differences.append({"run": one, "less": other} | _estimates(paired, bootstrap))
    return differences


def _estimates(samples: Samples, bootstrap: Bootstrap) -> dict[str, Any]:
    """Return each metric's point estimate and bootstrap confidence interval, as in `sharpe` and `sharpe_interval`.

    `samples` has, for each metric, its value on the real bars followed by its value in each resample.
    """
    values = {name: float(sampled[0]) for name, sampled in samples.items()}
    intervals = {f"{name}_interval": interval(sampled, bootstrap.blocks).tolist() for name, sampled in samples.items()}
    return values | intervals


def _stored_result(name: str) -> RunResult:
    """Return the test result that a run's folder holds, or raise `InputError` if it was not out of sample."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        cure = " A policy file has no test result: add --bars, to backtest it." if folder.exists() else ""
        raise InputError(f"There is no run folder {name}.{cure}")
    history = stored_history(folder)
    if not runs.read_manifest(folder)["result"].get("out_of_sample", True):
        raise InputError(f"{name} had seen its test bars, through init_from. Add --bars, to backtest on later ones.")
    return RunResult(history, read_toml(folder / runs.CONFIG))


def _backtest_each(names: Sequence[str], bars: Source, given: dict[str, Any]) -> dict[str, RunResult]:
    """Backtest each of the named policies, starting after the last date that any of them has seen."""
    last_seen = _last_seen_time(names)
    if last_seen is not None:
        if given.get("start") and parse_time(given["start"], "start", given.get("timezone")) <= last_seen:
            raise InputError(
                f"These policies have seen bars up to {stamp(last_seen):%Y-%m-%d}. Give a later --start, or none."
            )
        given = {"start": stamp(last_seen + SECOND_NS).isoformat()} | given

    results = {}
    for name in names:
        result = backtest_with(bars, Path(name), given)
        results[name] = RunResult(result.history.assign(seed=0), result.records[0].simulation.settings.plain())
    return results


def _last_seen_time(names: Sequence[str]) -> int | None:
    """Return the latest time that any of the named policies was trained or selected on, or None if none records it."""
    ends = []
    for name in names:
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
            notify(f"{first_name} and {name} were tested on different prices, so more than the policies differ.")
        differing = [key for key in COSTS if (first.settings.get(key) or 0) != (result.settings.get(key) or 0)]
        if differing:
            notify(
                f"{first_name} and {name} differ in {', '.join(differing)}. "
                "To charge both alike, add --bars and the cost."
            )


def _closes(result: RunResult) -> pd.Series:
    """Return the closes that a run was tested on, by symbol and time."""
    rows = result.history.dropna(subset="close").astype({"symbol": str})
    if rows["symbol"].nunique() == 1:  # A lone symbol is named after its file, so its name says nothing.
        rows = rows.assign(symbol="")
    return rows.groupby(["symbol", "timestamp"])["close"].first()

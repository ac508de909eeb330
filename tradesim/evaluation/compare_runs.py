"""`compare`: several runs on the bars that none of them has seen, with an interval for each difference."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting.metrics import additive_returns, drawdown, periods_per_year, simple_returns
from tradesim.config import read_toml
from tradesim.engine.settings import STOPS, ContractSettings
from tradesim.errors import InputError, notify
from tradesim.evaluation.backtest import backtest_with
from tradesim.evaluation.result import EXCESS
from tradesim.evaluation.stored import equity_by_seed, stored_history
from tradesim.market.panel import Source
from tradesim.market.periods import parse_time, stamp
from tradesim.policies.loading import ForeignOnnxFile, load_policy
from tradesim.validation.statistics import Bootstrap, interquartile_mean, interval, sharpe_of_moments

MIN_BARS = 30
# What the market charges, as against what a policy chooses.
COSTS = [*(name for name in ContractSettings.model_fields if name not in STOPS), "max_volume_share", "risk_free"]


class Entrant(NamedTuple):
    history: pd.DataFrame
    settings: dict[str, Any]


def compare(names: Sequence[str], bars: Source, given: dict[str, Any]) -> dict[str, Any]:
    """By their own test results or, on `bars`, by backtests that begin after the last date that any has seen."""
    if len(set(names)) < max(len(names), 2):
        raise InputError("Give two or more different runs to compare.")
    if bars is None and given:
        raise InputError(f"Stored results cannot be given another {next(iter(given))}. Add --bars, to backtest anew.")
    entrants = dict(zip(names, map(_stored, names) if bars is None else _backtested(names, bars, given), strict=True))
    curves = {name: equity_by_seed(entrant.history) for name, entrant in entrants.items()}
    times = reduce(pd.Index.intersection, (curve.index for curve in curves.values()))
    if len(times) < MIN_BARS:
        spans = "; ".join(f"{name}: {c.index[0]:%Y-%m-%d} to {c.index[-1]:%Y-%m-%d}" for name, c in curves.items())
        raise InputError(f"They have {len(times)} unseen bars in common ({spans}), and need {MIN_BARS}. Add --bars.")
    _check_alike(entrants)

    bootstrap, yearly = Bootstrap(len(times) - 1), math.sqrt(periods_per_year(times.as_unit("ns").asi8))
    rows, draws = {}, {}
    for name, curve in curves.items():
        seeds, fixed = curve.loc[times].to_numpy().T, entrants[name].settings.get("sizing") == "units"
        if not seeds[:, 0].all():
            raise InputError(f"{name} was ruined before the common bars begin. Add --bars, to backtest anew.")
        excess = equity_by_seed(entrants[name].history, EXCESS).loc[times].to_numpy().T
        returns = [simple_returns(seed, fixed) for seed in excess]
        ratios = [sharpe_of_moments(bootstrap.means(each), bootstrap.means(np.square(each))) for each in returns]
        draws[name] = {
            "return_bps": 1e4 * interquartile_mean([bootstrap.means(additive_returns(seed, fixed)) for seed in seeds]),
            "sharpe": yearly * interquartile_mean(ratios),
        }
        rows[name] = _estimates(draws[name], bootstrap) | {
            "total_return": float(interquartile_mean(seeds[:, -1] / seeds[:, 0]) - 1),
            "max_drawdown": float(interquartile_mean([drawdown(seed).min() for seed in seeds])),
            "seeds": len(seeds),
        }
    differences = [
        {"run": one, "less": other}
        | _estimates({key: draws[one][key] - draws[other][key] for key in draws[one]}, bootstrap)
        for one, other in combinations(names, 2)
    ]
    start, end = (time.isoformat() for time in times[[0, -1]])
    return {"start": start, "end": end, "bars": len(times), "runs": rows, "differences": differences}


def _estimates(draws: dict[str, np.ndarray], bootstrap: Bootstrap) -> dict[str, Any]:
    intervals = {f"{key}_interval": interval(values, bootstrap.blocks).tolist() for key, values in draws.items()}
    return {key: float(values[0]) for key, values in draws.items()} | intervals


def _stored(name: str) -> Entrant:
    if not (folder := Path(name).expanduser()).is_dir():
        cure = " A policy file has no test result: add --bars, to backtest it." * folder.exists()
        raise InputError(f"There is no run folder {name}.{cure}")
    history = stored_history(folder)
    if not runs.read_manifest(folder)["result"].get("out_of_sample", True):
        raise InputError(f"{name} had seen its test bars, through init_from. Add --bars, to backtest on later ones.")
    return Entrant(history, read_toml(folder / runs.CONFIG))


def _backtested(names: Sequence[str], bars: Source, given: dict[str, Any]) -> list[Entrant]:
    seen = []
    for name in names:
        try:
            seen += [period.end for period in load_policy(name).seen]
        except ForeignOnnxFile:
            continue
    later = {"start": stamp(max(seen) + 10**9).isoformat()} if seen else {}
    if seen and given.get("start") and parse_time(given["start"], "start", given.get("timezone")) <= max(seen):
        raise InputError(
            f"These policies have seen bars up to {stamp(max(seen)):%Y-%m-%d}. Give a later --start, or none."
        )
    results = [backtest_with(bars, Path(name), later | given) for name in names]
    return [Entrant(each.history.assign(seed=0), each._replays[0].simulation.settings.plain()) for each in results]


def _check_alike(entrants: dict[str, Entrant]) -> None:
    def prices(entrant: Entrant) -> pd.Series:
        rows = entrant.history.dropna(subset="close").astype({"symbol": str})
        lone = rows["symbol"].nunique() == 1  # it is named after its file
        return rows.assign(**{"symbol": ""} if lone else {}).groupby(["symbol", "timestamp"])["close"].first()

    (first, base), *others = entrants.items()
    for name, entrant in others:
        ours, theirs = prices(base).align(prices(entrant), "inner")
        if ours.empty or not np.allclose(ours, theirs, rtol=1e-6):
            notify(f"{first} and {name} were tested on different prices, so more than the policies differ.")
        if differing := [key for key in COSTS if (base.settings.get(key) or 0) != (entrant.settings.get(key) or 0)]:
            notify(
                f"{first} and {name} differ in {', '.join(differing)}. To charge both alike, add --bars and the cost."
            )

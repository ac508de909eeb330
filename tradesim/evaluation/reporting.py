"""Makes a report's tables from backtests."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.evaluation import attribution
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.result import PortfolioResult
from tradesim.market.periods import Period, stamp
from tradesim.report.contents import Report
from tradesim.validation.statistics import interquartile_mean
from tradesim.validation.stress import describe

MAX_SEEDS = 40
ACCOUNT_COLUMNS = ["total_return", "sharpe", "max_drawdown", "trades", "exposure", "max_leverage", "costs"]
LEG_COLUMNS = ["profit", "costs", "turnover", "trades", "exposure", "mean_weight"]


def build_report(comparison: Comparison, name: str, title: str, periods: Sequence[tuple[str, Period]] = ()) -> Report:
    """Prices span the shaded `periods`, if there are any. The trades marked on them are the first seed's."""
    summary, results, panel = comparison.summary, comparison.policy.results, comparison.simulation.panel
    metrics, lone = summary["metrics"], len(results) == 1
    traded = comparison.period
    first = min((period.start for _, period in periods), default=traded.start)
    shown = (panel.times >= first) & (panel.times <= traded.end)
    symbols = results[0].metrics["symbols"]

    tables = {"Stress: the same decisions, in other conditions": _stress(summary["stress"], comparison)}
    tables |= {"By year": attribution.by_year(comparison), "By side": attribution.by_side(results[0])}
    if metrics["unfilled_orders"] or metrics["partial_fills"]:
        counts = {"did not fill": metrics["unfilled_orders"], "filled in part": metrics["partial_fills"]}
        tables["Orders"] = pd.DataFrame({"": list(counts), "orders": [f"{count:,.0f}" for count in counts.values()]})
    portfolio, charted = comparison.simulation.settings.portfolio, dict[str, Any]()
    if len(symbols) > 1 or portfolio:
        columns = LEG_COLUMNS if portfolio else ACCOUNT_COLUMNS
        seeds = [pd.DataFrame(result.metrics["symbols"]).T[columns] for result in results]
        if not lone:
            means = interquartile_mean([seed.astype(float).fillna(0).to_numpy() for seed in seeds])
            seeds = [pd.DataFrame(means, seeds[0].index, columns)]
        tables["Symbols"] = seeds[0].reset_index(names="")
    if isinstance(results[0], PortfolioResult):
        tables["Symbols"] = seeds[0].sort_values("profit", ascending=False).reset_index(names="")
        turnover = pd.Series(comparison.replays[0][0].tape.turnover, results[0].equity.index)
        charted = {"weights": results[0].weights, "turnover": turnover, "profits": seeds[0].astype(float)}
    about = f"{traded}, {summary['bars']:,} bars of "
    about += (
        f"{len(symbols):,} symbols, {'in one portfolio' if portfolio else 'equally weighted'}."
        if len(symbols) > 1
        else f"{next(iter(symbols))}."
    )
    if not lone:
        about += f" Figures are interquartile means over {len(results)} seeds; "
        about += f"the trades{' and weights' * portfolio} shown, and what it learned, are the first seed's."
    return Report(
        title,
        about,
        summary,
        metrics={name: metrics} | {key: row for key, row in summary["baselines"].items() if key != name},
        tables=tables,
        zone=panel.zone,
        name=name,
        equity=comparison.policy.equity,
        baselines={key: seeds.equity for key, seeds in comparison.baselines.items() if key != name},
        seeds={} if lone else {str(seed): result.equity for seed, result in enumerate(results[:MAX_SEEDS])},
        periods=_periods(periods),
        prices=panel.frame.assign(close=panel.frame["close"] / _factors(comparison)).loc[
            shown, ["timestamp", "symbol", "close"]
        ],
        fills=results[0].fills,
        costs={
            "fees": metrics["fees"],
            "spread, slippage and impact": metrics["slippage"],
            "borrowing and funding": metrics["financing"],
        },
        remarks=attribution.resemblance(comparison, name),
        **attribution.features_used(comparison.replays[0]),
        **charted,
    )


def _factors(comparison: Comparison) -> np.ndarray:
    bounds = enumerate(pairwise(comparison.simulation.panel.bounds))
    return np.concatenate([comparison.simulation.factors(symbol, np.arange(*rows)) for symbol, rows in bounds])


def source_name(origin: str) -> str:
    """Without its folders, which a report that is passed on should not give away."""
    return {"sample": "the sample", "DataFrame": "a DataFrame"}.get(origin) or Path(origin).resolve().name


def _periods(periods: Sequence[tuple[str, Period]]) -> pd.DataFrame | None:
    rows = [(name, stamp(period.start), stamp(period.end)) for name, period in periods]
    return pd.DataFrame(rows, columns=["name", "start", "end"]) if rows else None


def _stress(stress: dict[str, Any], comparison: Comparison) -> pd.DataFrame:
    idle = not comparison.summary["metrics"]["trades"]
    return pd.DataFrame([] if idle else describe(stress), columns=["", "total_return"])

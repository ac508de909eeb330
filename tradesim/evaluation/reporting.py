"""Makes the tables and series of a report from a policy's backtests."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.evaluation import attribution
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.result import BacktestResult, PortfolioResult
from tradesim.market.periods import Period, stamp
from tradesim.report.contents import Report
from tradesim.validation.statistics import interquartile_mean
from tradesim.validation.stress import describe_stress

MAX_SEEDS_DRAWN = 40
ACCOUNT_COLUMNS = ["total_return", "sharpe", "max_drawdown", "trades", "exposure", "max_leverage", "costs"]
LEG_COLUMNS = ["profit", "costs", "turnover", "trades", "exposure", "mean_weight"]


class _AccountSection(NamedTuple):
    """The parts of a report that differ between separate accounts and a portfolio."""

    arrangement: str  # how the symbols share the money, in words
    first_seed_parts: str  # what is drawn for the first seed only, in words
    symbols: pd.DataFrame | None  # a row for each symbol
    charts: dict[str, Any]  # further fields of the `Report`


def build_report(comparison: Comparison, name: str, title: str, periods: Sequence[tuple[str, Period]] = ()) -> Report:
    """Return the contents of a report that compares a policy's backtests with baselines, calling the policy `name`.

    Its price chart shades any named `periods`, such as training and test, and marks the trades of the policy's first
    random seed.
    """
    summary = comparison.summary
    metrics = summary["metrics"]
    results = comparison.policy.results
    section = _account_section(results)
    seeds = results[:MAX_SEEDS_DRAWN] if len(results) > 1 else []
    first_time = min((period.start for _, period in periods), default=comparison.period.start)
    return Report(
        title,
        _subtitle(comparison, section),
        summary,
        metrics={name: metrics} | {key: row for key, row in summary["baselines"].items() if key != name},
        tables=_tables(comparison, section),
        zone=comparison.simulation.panel.zone,
        name=name,
        equity=comparison.policy.equity,
        baselines={key: group.equity for key, group in comparison.baselines.items() if key != name},
        seeds={str(seed): result.equity for seed, result in enumerate(seeds)},
        periods=_periods_table(periods),
        prices=_real_closes(comparison.simulation, first_time, comparison.period.end),
        fills=results[0].fills,
        costs={
            "fees": metrics["fees"],
            "spread, slippage and impact": metrics["slippage"],
            "borrowing and funding": metrics["financing"],
        },
        remarks=attribution.resemblance(comparison, name),
        **attribution.features_used(comparison.records[0]),
        **section.charts,
    )


def source_name(origin: str) -> str:
    """Return a name for where the bars came from. It leaves out folders, which a shared report should not give away."""
    return {"sample": "the sample", "DataFrame": "a DataFrame"}.get(origin) or Path(origin).resolve().name


def _account_section(results: Sequence[BacktestResult]) -> _AccountSection:
    """Return the parts of a report that differ between a portfolio and a separate account for each symbol.

    They are the per-symbol table, some wording, and a portfolio's charts of weights, turnover and profit by symbol.
    `results` has a backtest for each seed.
    """
    first = results[0]
    if not isinstance(first, PortfolioResult):
        symbols = _symbols_table(results, ACCOUNT_COLUMNS) if len(first.records) > 1 else None
        return _AccountSection("equally weighted", "trades", symbols, {})

    symbols = _symbols_table(results, LEG_COLUMNS)
    charts = {
        "weights": first.weights,
        "turnover": pd.Series(first.records[0].totals.turnover, first.equity.index),
        "profits": symbols.astype(float),
    }
    by_profit = symbols.sort_values("profit", ascending=False)
    return _AccountSection("in one portfolio", "trades and weights", by_profit, charts)


def _symbols_table(results: Sequence[BacktestResult], columns: list[str]) -> pd.DataFrame:
    """Return these metrics of each symbol, as interquartile means if there are several seeds."""
    seeds = [pd.DataFrame(result.metrics["symbols"]).T[columns] for result in results]
    if len(seeds) == 1:
        return seeds[0]
    means = interquartile_mean([seed.astype(float).fillna(0).to_numpy() for seed in seeds])
    return pd.DataFrame(means, seeds[0].index, columns)


def _subtitle(comparison: Comparison, section: _AccountSection) -> str:
    """Return the sentences that say which dates, symbols and seeds a report covers."""
    results = comparison.policy.results
    symbols = list(results[0].metrics["symbols"])
    traded = f"{len(symbols):,} symbols, {section.arrangement}" if len(symbols) > 1 else symbols[0]
    subtitle = f"{comparison.period}, {comparison.summary['bars']:,} bars of {traded}."
    if len(results) > 1:
        subtitle += (
            f" Figures are interquartile means over {len(results)} seeds; "
            f"the {section.first_seed_parts} shown, and what it learned, are the first seed's."
        )
    return subtitle


def _tables(comparison: Comparison, section: _AccountSection) -> dict[str, pd.DataFrame]:
    """Return a report's tables by their headings, leaving out those that have nothing to say."""
    metrics = comparison.summary["metrics"]
    stress = describe_stress(comparison.summary["stress"]) if metrics["trades"] else []
    tables = {
        "Stress: the same decisions, in other conditions": pd.DataFrame(stress, columns=["", "total_return"]),
        "By year": attribution.by_year(comparison),
        "By side": attribution.by_side(comparison.policy.results[0]),
    }
    if metrics["unfilled_orders"] or metrics["partial_fills"]:
        counts = {"did not fill": metrics["unfilled_orders"], "filled in part": metrics["partial_fills"]}
        tables["Orders"] = pd.DataFrame({"": list(counts), "orders": [f"{count:,.0f}" for count in counts.values()]})
    if section.symbols is not None:
        tables["Symbols"] = section.symbols.reset_index(names="")
    return tables


def _real_closes(simulation: Simulation, start: int, end: int) -> pd.DataFrame:
    """Return the timestamp, symbol and unadjusted close of each bar between two times, in nanoseconds."""
    panel = simulation.panel
    factors = [simulation.price_factors(symbol, np.arange(*rows)) for symbol, rows in enumerate(pairwise(panel.bounds))]
    closes = panel.frame[["timestamp", "symbol"]].assign(close=panel.frame["close"] / np.concatenate(factors))
    return closes[(panel.times >= start) & (panel.times <= end)]


def _periods_table(periods: Sequence[tuple[str, Period]]) -> pd.DataFrame | None:
    """Return a row with the name, start and end of each period, or None if there are none."""
    rows = [(name, stamp(period.start), stamp(period.end)) for name, period in periods]
    return pd.DataFrame(rows, columns=["name", "start", "end"]) if rows else None

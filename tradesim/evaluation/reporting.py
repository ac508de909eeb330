"""Makes the contents of a report from a policy's backtests."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from tradesim.backtesting.baselines import MOMENTUM_BARS, RELATIVE_MOMENTUM_BARS, TREND_BARS, benchmark_name
from tradesim.backtesting.metrics import yearly_return
from tradesim.backtesting.run import run_jobs
from tradesim.backtesting.tables import symbol_tables
from tradesim.evaluation import attribution
from tradesim.evaluation.comparison import MATCHED_RANDOM, Comparison
from tradesim.evaluation.exhibits import describe_money, exhibits, symbols_table, years_of
from tradesim.evaluation.exposure import exposure_table, main_positions
from tradesim.evaluation.result import BacktestResult, shown_risk
from tradesim.market.intervals import show_length
from tradesim.market.periods import Period, stamp
from tradesim.market.reading.schema import UNNAMED_SYMBOL
from tradesim.report.contents import Headline, Report
from tradesim.report.tables import COLUMNS, figure

MAX_SEEDS_DRAWN = 40
HEADLINE_METRICS = ("cagr", "volatility", "sharpe", "max_drawdown", "yearly_turnover")

DESCRIPTIONS = {
    "flat": "Holds only cash.",
    "buy-and-hold": "Buys at the start, and never sells.",
    "equal-weight": "Holds the same weight in every symbol.",
    "inverse-volatility": "Holds more of the calmer symbols.",
    "minimum-variance": "Holds the long positions with the least predicted volatility.",
    "risk-parity": "Gives every symbol the same share of the risk.",
    "momentum": f"Long after a rise over {MOMENTUM_BARS} bars, short after a fall.",
    "trend": f"Long after a rise over {TREND_BARS} bars, short after a fall.",
    "random": "Takes a random position at every bar.",
    "forecast": "Trades the policy's own forecast of returns, without RL.",
    MATCHED_RANDOM: "Makes the policy's own decisions, at the wrong times.",
}
PORTFOLIO_DESCRIPTIONS = {
    "momentum": f"Long the leaders of the last {RELATIVE_MOMENTUM_BARS} bars, short the laggards."
}


def build_report(comparison: Comparison, name: str, title: str, periods: Sequence[tuple[str, Period]] = ()) -> Report:
    """Return the contents of a report that compares a policy's backtests with baselines, calling the policy `name`.

    Its equity chart shades any named `periods`, such as a walk-forward's folds. With several seeds, the positions and
    fills are those of the first.
    """
    metrics = _metrics(comparison, name)
    results = comparison.policy.results
    first = results[0]
    is_portfolio = comparison.simulation.settings.portfolio
    baselines = {key: group for key, group in comparison.baselines.items() if key != name}
    seed_counts = {name: len(results)} | {key: len(group.results) for key, group in baselines.items()}
    symbols = symbols_table(results)
    ranking = list(symbols.index)
    risk = shown_risk(first)
    yearly = partial(yearly_return, bars_per_year=first.metrics["periods_per_year"])
    jobs: list[Callable[[], Any]] = [partial(exhibits, comparison, symbols), partial(_holdings_tables, first, ranking)]
    tables, holdings = run_jobs(jobs, first.records)
    return Report(
        title,
        _subtitle(comparison),
        comparison.summary,
        headlines=_headlines(comparison, metrics, name),
        exhibits=tables,
        name=name,
        metrics=metrics,
        descriptions=DESCRIPTIONS | (PORTFOLIO_DESCRIPTIONS if is_portfolio else {}),
        metrics_note=_metrics_note(comparison),
        zone=comparison.simulation.panel.zone,
        yearly_return=None if first.metrics["cagr"] is None else yearly,
        accounts=len(first.records),
        equity=comparison.policy.equity,
        baselines={key: group.equity for key, group in baselines.items()},
        seeds=[result.equity for result in results[:MAX_SEEDS_DRAWN]] if len(results) > 1 else [],
        averaged={key: count for key, count in seed_counts.items() if count > 1},
        periods=_periods_table(periods),
        symbols=symbol_tables(first.records),
        positions_are_weights=is_portfolio,
        ranking=ranking,
        risk=None if risk is None else risk.by_time,
        remarks=attribution.resemblance(comparison, name),
        **holdings,
        **attribution.features_used(first.records),
    )


def _holdings_tables(result: BacktestResult, ranking: list[str]) -> dict[str, pd.DataFrame]:
    """Return the report's `exposure` and `positions` over time, or {} if there is only one symbol."""
    if len(ranking) < 2:
        return {}
    return {"exposure": exposure_table(result), "positions": main_positions(result, ranking)}


def _metrics(comparison: Comparison, name: str) -> dict[str, dict[str, Any]]:
    """Return the metrics of the policy and of each baseline, by name, with their turnover as a rate a year."""
    summary = comparison.summary
    rows = {name: summary["metrics"]} | {key: row for key, row in summary["baselines"].items() if key != name}
    years = years_of(comparison)
    return {key: row | {"yearly_turnover": row["turnover"] / years} for key, row in rows.items()}


def _headlines(comparison: Comparison, metrics: Mapping[str, Mapping[str, Any]], name: str) -> list[Headline]:
    """Return the policy's main figures, each beside the benchmark's, and what an agent added to its forecast."""
    benchmark = benchmark_name(comparison.simulation.settings)
    headlines = []
    for key in HEADLINE_METRICS:
        label, style = COLUMNS[key]
        detail = "" if name == benchmark else f"{benchmark}: {figure(metrics[benchmark][key], style)}"
        headlines.append(Headline(label, figure(metrics[name][key], style), detail))
    added = comparison.verdict.get("rl_added")
    if added is not None:
        ends = " to ".join(f"{end:+z.2f}" for end in added["interval"] or ())
        detail = f"95% interval: {ends}" if ends else ""
        headlines.append(Headline("Sharpe ratio added by RL", f"{added['sharpe']:+z.2f}", detail))
    return headlines


def _subtitle(comparison: Comparison) -> str:
    """Return the sentences that say which dates, bars, symbols and seeds a report covers."""
    results = comparison.policy.results
    symbols = list(results[0].metrics["symbols"])
    if len(symbols) == 1:
        traded = "" if symbols[0] == UNNAMED_SYMBOL else f" It trades one symbol, {symbols[0]}."
    elif comparison.simulation.settings.portfolio:
        traded = f" It trades {len(symbols):,} symbols in one portfolio."
    else:
        traded = f" It trades {len(symbols):,} symbols, each in its own account."
    bar_length = show_length(comparison.simulation.panel.bar_ns)
    subtitle = f"{comparison.period}: {comparison.summary['bars']:,} bars of {bar_length}.{traded}"
    if len(results) > 1:
        subtitle += f" Figures are interquartile means of {len(results)} seeds."
    return subtitle


def _metrics_note(comparison: Comparison) -> str:
    """Return the sentences that say how to read the main table."""
    settings = comparison.simulation.settings
    sentences = ["All have the same bars and costs."]
    if settings.portfolio_vol:
        sentences.append(f"All are scaled toward a volatility of {100 * settings.portfolio_vol:g}% a year.")
    if settings.max_net is not None or settings.max_beta is not None:
        sentences.append("The baselines that hold only longs have no limit on their net weight or beta.")
    sentences += ["Small ranges are 95% intervals. Turnover is in multiples of equity.", describe_money(comparison)]
    return " ".join(sentences).strip()


def _periods_table(periods: Sequence[tuple[str, Period]]) -> pd.DataFrame | None:
    """Return a row with the name, start and end of each period, or None if there are none."""
    rows = [(name, stamp(period.start), stamp(period.end)) for name, period in periods]
    return pd.DataFrame(rows, columns=["name", "start", "end"]) if rows else None

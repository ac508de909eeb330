"""What the book has done since the registry began: a backtest's tables, and the report with its timeline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.baselines import Baseline
from tradesim.errors import collecting_notices, format_list, notify
from tradesim.evaluation.backtest import evaluate
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report
from tradesim.evaluation.result import BacktestResult, write_result
from tradesim.market.periods import Period, stamps
from tradesim.policies.actor import Targets
from tradesim.report import Report, render
from tradesim_agents.online.book.batch import book_settings, simulate
from tradesim_agents.online.book.history import TARGET
from tradesim_agents.online.book.records import Role
from tradesim_agents.online.portfolio import PATIENCE, PortfolioTrader
from tradesim_agents.online.store import corrections
from tradesim_agents.online.trader import Trader

_NO_TRADING = {"total_return": 0.0, "bars": 0, "trades": 0, "costs": 0.0, "symbols": {}, "verdict": "inconclusive"}


def conclude(trader: Trader | PortfolioTrader, out: Path | None, said: list[str]) -> dict[str, Any]:
    """The ledger's bars and targets go through the step once more, which gives the fills that were made.
    `said` holds the notices so far, for the report."""
    events, router = trader.registry.events(), trader.router
    summary = {
        "promotions": sum(event["kind"] == "promotion" for event in events),
        "rollbacks": sum(event["kind"] == "rollback" for event in events),
        "production": router.version(Role.PRODUCTION),
        "canary": router.version(Role.CANARY),
        "holders": router.holders(),
        "skipped": {kind: trader.faults.skipped[kind] for kind in ("repeated", "late", "malformed")},
    }
    if isinstance(trader, PortfolioTrader):
        return _portfolio(trader, out, said) | summary
    if not any(np.isfinite(series.values[:, TARGET]).sum() > 1 for series in trader.history.series.values()):
        return _NO_TRADING | summary
    panel, values = trader.history.during(Period())
    simulation, traded = simulate(panel, book_settings(trader.market), None), np.isfinite(values[:, TARGET])
    usable = {
        symbol: range(rows.stop - count, rows.stop)
        for symbol, rows in enumerate(panel.slices())
        if (count := int(traded[rows].sum())) > 1
    }
    with collecting_notices(said):
        simulation.warn_of_halts(usable)
        traded_on = corrections.as_traded(simulation, trader.registry, trader.state)
        result = evaluate(traded_on, usable, Targets(values[:, TARGET]))
    for replay in result.records:
        replay.span = replay.span.under(replace(simulation, layout=trader.state.layout))  # the true bars, as observed
    # A candidate trades only after the bars that it learned from, but a policy that was brought in may know any.
    brought = (version for version in trader.registry.versions() if version["origin"] == "run")
    verdict = Comparison([result], [Period.parse(**seen) for version in brought for seen in version["seen"]]).verdict
    if out is not None:
        held = evaluate(simulation, usable, Baseline("buy-and-hold"), quiet=True)
        report = replace(_report(trader, result, held, events, said), verdict=verdict, zone=panel.zone)
        write_result(result, out, render(report))
    return result.metrics | verdict | summary


def _portfolio(trader: PortfolioTrader, out: Path | None, said: list[str]) -> dict[str, Any]:
    if trader.replay is None or not (usable := (simulation := trader.whole()).usable(trader.period)):
        return _NO_TRADING
    with collecting_notices(said):
        simulation.warn_of_halts(usable)
        result, latest = evaluate(simulation, usable, trader.policy), simulation.market.rows[-PATIENCE:]
        still = (latest[0] == latest[-1]) & (result.records[0].holdings[-1] != 0)
        if silent := np.array(simulation.panel.symbols)[still].tolist():
            notify(
                f"No bars have come lately for {format_list(silent, 8)}. A feed cannot say that a symbol has ended, "
                "so what is held stays at its last close."
            )
    comparison = Comparison([result])
    if out is not None:
        write_result(result, out, render(replace(build_report(comparison, "book", "Paper trading"), warnings=said)))
    return result.metrics | comparison.verdict


def _report(
    trader: Trader, result: BacktestResult, held: BacktestResult, events: list[dict], said: list[str]
) -> Report:
    first, metrics = result.equity.index[0], result.metrics
    query = "SELECT coalesce(time, ?) AS timestamp, holder, share FROM allocation ORDER BY id"
    allocation = pd.read_sql_query(query, trader.registry.sql, params=[first.value])
    table = pd.DataFrame(events, columns=["timestamp", "kind", "version", "reason"])
    table["timestamp"] = pd.to_datetime(table["timestamp"], format="ISO8601", utc=True).fillna(first)
    table["version"] = [f"v{event['version']}" if event["version"] else "" for event in events]
    gated = table["kind"].isin(["passed", "rejected", "skipped"])
    return Report(
        "Paper trading",
        f"{metrics['start'][:10]} to {metrics['end'][:10]}",
        metrics={"book": metrics, "buy-and-hold": held.metrics},
        tables={"Offline gate": table[gated]},
        warnings=said,
        name="book",
        equity=result.equity,
        baselines={"buy-and-hold": held.equity},
        prices=result.history[["timestamp", "symbol", "close"]].dropna(),
        fills=result.fills,
        costs={name: metrics[name] for name in ("fees", "slippage", "financing")},
        allocation=allocation.assign(timestamp=stamps(allocation["timestamp"].to_numpy(np.int64))),
        events=table[~gated],
    )

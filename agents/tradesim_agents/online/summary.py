"""Summarises all the paper trading in a registry, as a backtest's metrics, tables and HTML report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting import Record, warn_of_problems
from tradesim.engine import warn_of_halts
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.evaluation import Comparison, Provenance, build_report, build_result, record_try, write_result
from tradesim.market import STDIN, Panel, Period, Source, describe_source, stamps
from tradesim.policies import Policy
from tradesim.report import Chapter, Exhibit, Report
from tradesim.strategies import command_line_name
from tradesim.validation import Reference
from tradesim_agents.online import journal
from tradesim_agents.online.registry import Registry
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.types import Role

_NO_TRADING = {"total_return": 0.0, "bars": 0, "trades": 0, "costs": 0.0, "symbols": {}, "verdict": "inconclusive"}
_GATE_EVENTS = ("passed", "rejected", "skipped")


def summarise(runner: Runner, bars: Source, out: Path | None, notices: list[str]) -> dict[str, Any]:
    """Return a backtest's metrics and verdict for all of the registry's trading, and each policy's share of capital.

    With `out`, also write a backtest's files to that folder, and a report that lists the warnings in `notices`.
    """
    registry = runner.registry
    kinds = [event["kind"] for event in registry.events()]
    deployment = {
        "promotions": kinds.count("promotion"),
        "rollbacks": kinds.count("rollback"),
        "production": runner.deployment.version(Role.PRODUCTION),
        "canary": runner.deployment.version(Role.CANARY),
        "holders": runner.deployment.shares(),
        "skipped": {kind: runner.faults.skipped[kind] for kind in ("repeated", "late", "malformed")},
    }
    with collecting_notices(notices):
        records = _read_records(runner)
    if not records:
        return _NO_TRADING | deployment

    with collecting_notices(notices):
        reference = _read_reference(runner, bars, records)
    result = build_result(records, reference)
    provenance = _provenance(runner, bars, records[0].simulation.panel).measured_against(reference)
    record_try([result], provenance.data["source"], lambda: provenance)
    # A candidate trades only after the bars that it learned from, but a policy that was brought in may know any.
    brought_in = [version for version in registry.versions() if version["origin"] == "run"]
    comparison = Comparison([result], [Period.parse(**seen) for version in brought_in for seen in version["seen"]])
    if out is not None:
        report = build_report(comparison, "book", f"Paper trading on {provenance.bars_name}")
        descriptions = {**report.descriptions, "book": "The paper account, under whichever policies held it."}
        shared = provenance.without_folders(notices)
        report = replace(report, warnings=shared, provenance=provenance.groups(), descriptions=descriptions)
        write_result(result, out, _with_timeline(report, registry, result.equity.index[0]))
    return result.metrics | comparison.verdict | deployment


def _provenance(runner: Runner, bars: Source, panel: Panel) -> Provenance:
    """Return the description of the registry's trading: its bars, its settings and the policy that it started from."""
    first = runner.registry.versions()[0]
    source = STDIN if _is_stdin(runner, bars) else describe_source(bars)
    policy = _only_policy(runner.registry)
    inherited = policy.settings if policy else None
    strategy = runner.code.strategy
    name = (command_line_name(strategy) if strategy else None) or first["source"]
    return Provenance.of("online", source, panel, runner.settings, name, first["sha256"], inherited)


def _is_stdin(runner: Runner, bars: Source) -> bool:
    return runner.streamed and (bars is None or bars == STDIN)


def _read_reference(runner: Runner, bars: Source, records: list[Record]) -> Reference | None:
    """Return any benchmark and factors. If they cannot be used, as when few bars have been traded, give a notice."""
    panel = records[0].simulation.panel
    traded = {leg.symbol: leg.rows for record in records for leg in record.span.leg_spans()}
    try:
        reference = Reference.read(runner.settings, panel, panel.frame if _is_stdin(runner, bars) else bars)
        if reference is not None:
            reference.check(panel, traded)
    except InputError as error:
        notify(f"This summary is made without the benchmark and the factors. {error}")
        return None
    return reference


def _read_records(runner: Runner) -> list[Record]:
    """Return a backtest `Record` of each account that has traded, and issue the warnings that a backtest would."""
    periods = journal.traded_periods(runner.registry)
    if not periods:
        return []
    code = runner.code
    code.update_features(runner.history, runner.complete_bars, check=True)
    policy = None if code.strategy else _only_policy(runner.registry)
    layout = policy.layout if policy else runner.state.layout
    spans = runner.trading.traded_spans(periods, None if code.strategy else layout)
    if not spans:
        return []
    actor = policy or code.checked_strategy(spans[0].simulation)
    records = journal.read_records(runner.registry, runner.state, spans, actor)
    warn_of_halts(spans[0].simulation, {leg.symbol: leg.rows for span in spans for leg in span.leg_spans()})
    warn_of_problems(records)
    return records


def _only_policy(registry: Registry) -> Policy | None:
    """Return the registry's policy if it holds exactly one version and that version's file is intact, or else None.

    With a single policy, the report can describe what the policy learned.
    """
    first, *others = registry.versions()
    return registry.load(first["version"]) if not others and registry.is_intact(first["sha256"]) else None


def _with_timeline(report: Report, registry: Registry, first_bar: pd.Timestamp) -> Report:
    """Return the report with the shares of capital over time, deployment events, and candidates' test results."""
    allocation = registry.allocation(first_bar.value)
    allocation.insert(0, "timestamp", stamps(allocation.pop("time").to_numpy(np.int64)))
    events = registry.events()
    table = pd.DataFrame(events, columns=["timestamp", "kind", "version", "reason"])
    table["timestamp"] = pd.to_datetime(table["timestamp"], format="ISO8601", utc=True).fillna(first_bar)
    table["version"] = [f"v{event['version']}" if event["version"] else "" for event in events]
    is_gate = table["kind"].isin(_GATE_EVENTS)
    note = "Each retrained candidate is backtested on later bars before it gets any capital."
    gate = Exhibit("Offline gate", table[is_gate], note, Chapter.DEPLOYMENT)
    return replace(report, exhibits=[gate, *report.exhibits], allocation=allocation, events=table[~is_gate])

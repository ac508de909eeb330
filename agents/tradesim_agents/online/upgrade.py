"""Upgrades a registry from an earlier release by filling in its tables of statements and fills, before any write.

`tradesim_agents.migrations` converts the storage formats. This module adds the values that need a simulation: earlier
releases stored no rewards or financing costs, and for a portfolio they stored only the bars.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.engine import load_account, record_type
from tradesim.errors import notify
from tradesim.market import Period, stamp
from tradesim_agents import migrations
from tradesim_agents.online import journal
from tradesim_agents.online.broker import fill_symbol_on_paper, statement_at
from tradesim_agents.online.registry import Registry
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.trading.batch import simulate
from tradesim_agents.online.trading.symbols import BATCH_BARS, SymbolTrading, without_band
from tradesim_agents.online.types import BOOK, LegStatus

EQUITY_TOLERANCE = 1e-9  # relative; within it, today's rules give the equity that was stored


class _AccountJournal(NamedTuple):
    """One symbol's trading history, ready to be stored: its per-bar account statements and its fills.

    `final_reward` is the reward that the last bar would have had if the episode had ended there, or NaN if unknown.
    """

    statements: pd.DataFrame
    fills: pd.DataFrame
    final_reward: float


def upgrade_registry(registry: Registry, state: LoopState) -> None:
    """Convert an online run's database (its registry) from an earlier release's format, in one transaction.

    A registry that is already in the current format is left alone.
    """
    if not registry.has_old_tables:
        return
    # The earlier releases traded a portfolio frozen, and without guardrails.
    settings = OnlineSettings.parse(state.settings, {"frozen": True, "guard.stale_bars": 0}).resolved(state.bar_ns)
    with registry.transaction(state):
        old_statements, old_fills = migrations.upgrade_registry_tables(registry.sql)
        runner = Runner(registry, state, settings)
        if isinstance(runner.trading, SymbolTrading):
            _complete_symbols(registry, runner.trading, old_statements, old_fills)
            state.old_rules_notice = _old_rules_notice(runner.trading)
        else:
            _replay_portfolio(runner)


def _replay_portfolio(runner: Runner) -> None:
    """Write a portfolio's journal by trading its stored bars again, and tell the user that its history may differ."""
    runner.load_policies()
    for _, batch in runner.trading.deliveries({}):
        if batch is not None:
            runner.trade_batch(batch)
    if runner.state.time is not None:
        notify(
            f"An earlier release stored only this portfolio's bars, so its history up to {stamp(runner.state.time)} "
            "was recomputed under today's trading rules. Its fills, equity and positions may differ from what that "
            "release printed. Check any real positions against the next decisions."
        )


def _complete_symbols(
    registry: Registry, trading: SymbolTrading, old_statements: pd.DataFrame, old_fills: pd.DataFrame
) -> None:
    """Write the `statements` and `fills` tables of an old registry that has an account per symbol.

    The stored equity, positions and fills are kept. Missing columns come from replaying the stored target positions. If
    the replay gives different equity, because the trading rules have since been corrected, the missing columns are
    derived from the stored rows instead, and rewards stay unknown.
    """
    state = trading.state
    journals = []
    for name, stored in old_statements.groupby("symbol"):
        stored = stored.reset_index(drop=True)
        account = state.symbols.index(str(name))
        completed = _replay(trading, str(name), stored)
        if completed is None:
            has_ended = bool(state.accounts.statuses["ended"][account, BOOK])
            completed = _derive(trading, str(name), stored, old_fills[old_fills["symbol"] == name], has_ended)
        state.accounts.statuses["final_reward"][account, BOOK] = completed.final_reward
        journals.append(completed)
    if not journals:
        return
    statements = pd.concat([each.statements for each in journals]).sort_values("time", kind="stable")
    fills = pd.concat([each.fills for each in journals]).sort_values("known_at", kind="stable")
    journal.insert(registry, "statements", dict(statements))
    journal.insert(registry, "fills", dict(fills))


def _replay(trading: SymbolTrading, name: str, stored: pd.DataFrame) -> _AccountJournal | None:
    """Replay the target positions in `stored`, a symbol's old statements, and return its full statements and fills.

    Return None if the replay does not reproduce the equity in `stored`.
    """
    targets = dict(zip(stored["time"], stored["target"], strict=True))
    legs = np.zeros(1, record_type(LegStatus))
    ledger = None
    result = None
    statements = []
    fills = []
    all_rows = range(trading.history.series[name].count)
    for start in all_rows[::BATCH_BARS]:
        batch = trading.batch_of({name: all_rows[start : start + BATCH_BARS]})
        if batch is None:
            continue
        simulation = without_band(batch.market.simulation)
        for index, bar in enumerate(batch.arrays.bars):
            if ledger is None:
                ledger = simulation.new_ledger()
            elif result is None or not result["ended"]:
                statement = statement_at(batch.arrays.statements, index, BOOK)
                fill_symbol_on_paper(simulation.variant, simulation.market, bar, legs, ledger, statement)
                result = statement.account[0]
            batch.arrays.entries["equity"][index, BOOK] = load_account(ledger).equity
            legs["target"] = targets.get(bar["time"], 0.0)
        statements.append(pd.DataFrame(journal.statement_columns(batch, np.arange(len(batch)))))
        fills.append(pd.DataFrame(journal.fill_columns(batch, np.arange(len(batch)))))

    if sum(map(len, statements)) != len(stored):
        return None
    replayed = pd.concat(statements, ignore_index=True)
    if not np.allclose(replayed["equity"], stored["equity"], rtol=EQUITY_TOLERANCE, atol=0):
        return None
    final_reward = 0.0 if result is None or result["ended"] else float(result["final_reward"])
    return _AccountJournal(replayed.assign(**stored), pd.concat(fills), final_reward)


def _derive(
    trading: SymbolTrading, name: str, stored: pd.DataFrame, fills: pd.DataFrame, has_ended: bool
) -> _AccountJournal:
    """Fill in the missing columns of one symbol's per-bar statements (`stored`) and `fills` from an earlier release.

    They are computed from those rows and the prices, without simulating again, so rewards stay unknown. `has_ended`
    says whether the account has stopped trading.
    """
    history = trading.history
    simulation = simulate(history.panel([(name, range(history.series[name].count))]), trading.market, None)
    rows = simulation.panel.times.searchsorted(stored["time"].to_numpy())
    bars = simulation.market.bars[rows]
    multiplier = float(simulation.market.rules["multiplier"][0])
    funding_rates = np.nan_to_num(history.series[name].values[rows, history.columns.index("funding_rate")])
    statements, fills = migrations.derive_journal(
        stored,
        fills,
        closes=bars["close"],
        factors=simulation.price_factors(0, rows),
        funding_per_unit=multiplier * np.abs(bars["open"]) * funding_rates,
        multiplier=multiplier,
        has_ended=has_ended,
    )
    return _AccountJournal(statements, fills, math.nan)


def _old_rules_notice(trading: SymbolTrading) -> str | None:
    """Return a warning if part of a registry's profit was made under faulty rules of tradesim 0.1.0, or else None."""
    last_old_bars = trading.state.old_rules
    if not last_old_bars:
        return None
    simulation = simulate(trading.history.during(Period()), trading.market, None)
    panel = simulation.panel
    had_halts = False
    had_trailing_stops = False
    for symbol, name in enumerate(panel.symbols):
        if name in last_old_bars:
            rows = panel.rows(symbol, Period(end=last_old_bars[name]))
            had_halts |= bool(simulation.market.halted[rows.start : rows.stop].any())
            had_trailing_stops |= bool(simulation.market.rules["trailing_stop"][symbol])
    faults = {"let orders fill in halts": had_halts, "paid trailing stops too much": had_trailing_stops}
    if not any(faults.values()):
        return None
    until = stamp(max(last_old_bars.values()), panel.zone)
    which = " and ".join(fault for fault, applies in faults.items() if applies)
    return (
        f"Up to {until:%Y-%m-%d %H:%M} this registry traded under tradesim 0.1.0, which {which}. Those books "
        "stand, and may overstate its profit. Later bars trade under the corrected rule."
    )

"""Books that 0.1.0 kept under rules that have since been corrected. They stand as they were written.

It filled orders and stops in halts, and paid a trailing stop the trail from its bar's final high. The step knows
neither rule now, so to repeat those fills it is shown bars on which today's rules make them.
"""

from dataclasses import replace

import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period, stamp
from tradesim.market.reading.schema import UNNAMED_SYMBOL
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.store.registry import Registry

_TRAILED = (
    "SELECT time, price - slippage / units / ? FROM fills WHERE reason = 'trailing_stop' AND symbol = ? AND time <= ?"
)


def as_traded(simulation: Simulation, registry: Registry, state: LoopState) -> Simulation:
    """For replaying the ledger."""
    if not state.old_rules:
        return simulation
    panel, market = simulation.panel, simulation.market
    bars, halted = market.bars.copy(), market.halted.copy()
    for symbol, rows in _old_rows(panel, state).items():
        halted[rows.start : rows.stop] = False
        name, multiplier = panel.symbols[symbol], float(market.rules[symbol]["multiplier"])
        for time, quote in registry.sql.execute(_TRAILED, (multiplier, name, state.old_rules[name])):
            # The exit is now at the close, and leaves nothing to mark there.
            bars["close"][panel.rows(symbol, Period(time, time)).start] = quote
    return replace(simulation, market=market._replace(bars=bars, halted=halted))


def as_named(bars: pd.DataFrame, state: LoopState) -> pd.DataFrame:
    """0.1.0 gave no name to a lone symbol with a numeric code, and its account goes on under none."""
    names = bars["symbol"].cat.categories
    if list(state.old_rules) == [UNNAMED_SYMBOL] == state.symbols and len(names) == 1 and names[0].isdecimal():
        return bars.assign(symbol=bars["symbol"].cat.rename_categories([UNNAMED_SYMBOL]))
    return bars


def notice(simulation: Simulation, state: LoopState) -> str | None:
    """If the old books used either rule."""
    old, market = _old_rows(simulation.panel, state), simulation.market
    used = {
        "let orders fill in halts": any(market.halted[rows.start : rows.stop].any() for rows in old.values()),
        "paid trailing stops too much": any(market.rules[symbol]["trailing_stop"] for symbol in old),
    }
    if not any(used.values()):
        return None
    return (
        f"Up to {stamp(max(state.old_rules.values()), simulation.panel.zone):%Y-%m-%d %H:%M} this registry traded "
        f"under tradesim 0.1.0, which {' and '.join(rule for rule in used if used[rule])}. Those books stand, and may "
        "overstate its profit. Later bars trade under the corrected rule."
    )


def _old_rows(panel: Panel, state: LoopState) -> dict[int, range]:
    named = ((symbol, name) for symbol, name in enumerate(panel.symbols) if name in state.old_rules)
    return {symbol: panel.rows(symbol, Period(end=state.old_rules[name])) for symbol, name in named}

"""Turns a policy's targets into the weights that a portfolio orders, within all of its limits.

A market without such limits has an empty tuple as its `limits`. Numba knows a tuple's length as it compiles, so it
leaves out all the code that follows a test of that length.
"""

import math

from tradesim.compiler.jit import index, rule, subroutine
from tradesim.engine.conditions import uses_limits
from tradesim.engine.ledger import (
    VolState,
    load_account,
    load_leg_state,
    load_position,
    load_vol_state,
    scale_column,
    store_pending_weight,
    store_vol_state,
    worksheet_of,
)
from tradesim.engine.legs import new_leg, value_at
from tradesim.engine.portfolio.limits.exposure import fit_exposures, gross_of
from tradesim.engine.portfolio.limits.turnover import limit_turnover
from tradesim.engine.portfolio.limits.volatility import fit_volatility
from tradesim.engine.portfolio.opening import Opening, carry_to_open, value_at_close
from tradesim.engine.portfolio.weights import ROUNDING, weight_of_target
from tradesim.engine.team import own_symbols, team_any, team_sum, wait_for_team
from tradesim.engine.types import Array, Limit, Limits, Market, Reason, Variant, Worksheet


@subroutine
def limit_weights(
    variant: Variant, market: Market, time_index: int, targets: Array, state: VolState, sheet: Worksheet
) -> tuple[int, VolState]:
    """Write the weight to order in each symbol into `sheet.wanted`, or NaN if there is no order. No later bar is read.

    The caller fills in `sheet.held`, and puts in `sheet.fixed` the weight that each symbol has if it gets no order.
    Return the `Limit` bits of the limits that acted, and what `portfolio_vol` is to remember afterwards.
    """
    wanted, fixed, free, _, _ = sheet
    leaves_universe = False
    wanted_gross = 0.0
    for symbol in own_symbols(market.rules.size):
        rules = market.rules[symbol]
        if market.rows[time_index, symbol] < 0:
            wanted[symbol] = math.nan
            fixed[symbol] = 0.0
        elif not market.limits.members[time_index, symbol]:
            leaves_universe |= fixed[symbol] != 0.0 or abs(targets[symbol]) > 0.0
            wanted[symbol] = 0.0
            fixed[symbol] = 0.0
        elif math.isnan(targets[symbol]):
            wanted[symbol] = math.nan
        else:
            row = index(market.rows[time_index, symbol])
            wanted[symbol] = targets[symbol] * weight_of_target(variant, market, rules, time_index, row)
            fixed[symbol] = max(rules.min_weight, 0.0)
            wanted_gross += abs(wanted[symbol])
    wanted_gross = team_sum(wanted_gross)
    leaves_universe = team_any(leaves_universe)

    limits = market.limits.rules[0]
    if limits.portfolio_vol > 0.0:
        acted, state = fit_volatility(market, time_index, wanted, state, fixed, free)
    else:
        acted, _ = fit_exposures(market, time_index, wanted, 1.0, fixed, free)
    if acted & (Limit.MAX_NET | Limit.MAX_BETA) and gross_of(market, free) <= ROUNDING < wanted_gross:
        acted |= Limit.LEFT_FLAT
    if limits.max_turnover < math.inf:
        acted |= limit_turnover(variant, market, time_index, sheet)

    for symbol in own_symbols(market.rules.size):
        if not math.isnan(wanted[symbol]):
            wanted[symbol] = fixed[symbol] + (free[symbol] if abs(free[symbol]) > ROUNDING else 0.0)
    return acted | (Limit.UNIVERSE * leaves_universe), state


@rule
def order_within_limits(
    limits: Limits,
    variant: Variant,
    market: Market,
    time_index: int,
    targets: Array,
    decides: bool,
    opening: Opening,
    ledger: Array,
) -> tuple[bool, int]:
    """Store the weights that the `limits` leave of a policy's targets in `ledger`, as the symbols' pending orders.

    Return whether the targets have still to be traded, as they do in a market without limits on the whole portfolio,
    and the `Limit` bits of the limits that acted.
    """
    if len(limits) == 0:
        return decides, opening.limits_acted
    if not decides or opening.liquidation != Reason.NONE:
        return False, 0

    sheet = worksheet_of(ledger, market.rules.size)
    _read_positions(variant, market, time_index, opening, ledger, sheet)
    state = load_vol_state(ledger, market.rules.size)
    acted, state = limit_weights(variant, market, time_index, targets, state, sheet)
    for symbol in own_symbols(market.rules.size):
        if not (limits.members[time_index, symbol] and math.isnan(targets[symbol])):
            store_pending_weight(sheet.wanted[symbol], ledger, symbol)
    wait_for_team()
    store_vol_state(state, ledger, market.rules.size)
    return False, acted


@rule
def _read_positions(
    variant: Variant, market: Market, time_index: int, opening: Opening, ledger: Array, sheet: Worksheet
) -> None:
    """Fill in the worksheet's weights that are held, and those that the symbols have if they get no new order.

    Turnover is measured from the weights held, so they are valued at the prices by which the orders will be sized.
    """
    equity = load_account(ledger).equity
    sizes_at_open = not (opening.staggered or uses_limits(variant, market.rules[0]))
    has_turnover_limit = market.limits.rules[0].max_turnover < math.inf
    for symbol in own_symbols(market.rules.size):
        held = 0.0
        kept = 0.0
        if market.rows[time_index, symbol] >= 0:
            row = index(market.rows[time_index, symbol])
            pending_weight = load_leg_state(ledger, symbol).pending_weight
            leg = new_leg(symbol, row, pending_weight, load_position(ledger, symbol))
            held = value_at_close(market, leg, row)
            kept = held / equity if math.isnan(pending_weight) else pending_weight
            if has_turnover_limit and sizes_at_open and market.rows[time_index + 1, symbol] > row:
                _, leg = carry_to_open(variant, market, leg, opening.debt_ratio)
                held = value_at(leg.position.units, market.bars[row + 1].open, market.rules[symbol])
        sheet.held[symbol] = held / opening.sizing_equity
        sheet.fixed[symbol] = kept


@rule
def is_member(limits: Limits, time_index: int, symbol: int) -> bool:
    """Return whether a listed symbol is in the portfolio's universe."""
    if len(limits) == 0:
        return True
    return limits.members[time_index, symbol]


@rule
def applied_scale(limits: Limits, symbols: int, ledger: Array) -> float:
    """Return the factor by which `portfolio_vol` last scaled the policy's targets, or 1 if it has not done so."""
    if len(limits) == 0:
        return 1.0
    scale = ledger[scale_column(symbols)]
    return scale if scale > 0.0 else 1.0

"""Limits a portfolio's purchases when the sales that would make room for them cannot fill.

A sale may be delayed by a missing bar, a halt, a daily price limit, the cap on volume or its own limit price. Until it
fills, it frees neither gross exposure nor cash. All purchases are then scaled down in proportion, and their remainders
stay pending.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine.accounting import apply_fill
from tradesim.engine.conditions import is_halted, is_locked, is_on, uses_limits
from tradesim.engine.execution import cash_needed, execute, is_limit_order
from tradesim.engine.ledger import load_account
from tradesim.engine.legs import exit_order, new_leg, rules_of, value_at, with_unfilled
from tradesim.engine.portfolio.opening import Opening, carry_to_open, sale_may_wait, value_at_close
from tradesim.engine.portfolio.sizing import LEG_COLLATERAL, leg_with_order, size_to_weight
from tradesim.engine.portfolio.weights import ROUNDING
from tradesim.engine.sizing import changes_target, sizing_price, tradable_units
from tradesim.engine.step import close_position
from tradesim.engine.team import counted_once, own_symbols, team_any, team_sum
from tradesim.engine.types import Array, Fill, Group, Leg, Market, Order, Reason, Variant

MIN_SHARE = 0.01  # if there is headroom for less than this share of the purchases, they wait whole


class Headroom(NamedTuple):
    """The fractions of a portfolio's buy orders that its gross exposure limit and its cash allow at the next open."""

    gross_share: float  # the share of each position's growth that fits within `max_gross`
    cash_share: float  # the cash there is, over the cash that purchases claim; infinite if it limits none of them
    cash_to_come: bool  # whether a sale that is held up will bring more


class _Sizes(NamedTuple):
    """Three absolute portfolio weights of one symbol at the open: held, ordered, and the most after trading."""

    held: float
    ordered: float
    reached: float  # if a purchase fills whole, and a sale only as far as it surely can


@rule
def headroom_for_purchases(
    variant: Variant, market: Market, time_index: int, targets: Array, decides: bool, opening: Opening, ledger: Array
) -> Headroom:
    """Return the fractions of a portfolio's purchases that `max_gross` and its cash allow at the next open."""
    gross_share = 1.0
    if opening.sales_may_wait and opening.liquidation == Reason.NONE:
        gross_share = _gross_share(variant, market, time_index, targets, decides, opening, ledger)
    if is_on(Group.BROKER, variant, market.rules[0]) and market.rules[0].cash_account:
        return _cash_headroom(variant, market, time_index, targets, decides, opening, gross_share, ledger)
    return Headroom(gross_share, math.inf, False)


@rule
def execute_within(
    variant: Variant, market: Market, leg: Leg, order: Order, opening: Opening, headroom: Headroom
) -> Fill:
    """Execute as much of one symbol's order as the portfolio's exposure and cash limits (`headroom`) allow.

    Return the fill, in which the part that must wait counts as unfilled.
    """
    held = leg.position.units
    allowed = _within_gross(variant, market, leg, order, headroom.gross_share)
    budget = math.inf
    if variant.groups & Group.BROKER and headroom.cash_share < math.inf and allowed.units > held:
        budget = headroom.cash_share * _cash_claimed(variant, market, leg, allowed, opening)
    fill = execute(variant, market, leg, allowed, budget, LEG_COLLATERAL)
    rest_waits = allowed.units != order.units or (headroom.cash_to_come and budget < math.inf)
    if rest_waits and fill.units_after != order.units:
        return with_unfilled(fill, 1.0 - (fill.units_after - held) / (order.units - held))
    return fill


@rule
def _within_gross(variant: Variant, market: Market, leg: Leg, order: Order, gross_share: float) -> Order:
    """Return the order reduced so that the position grows by only `gross_share` of the requested increase."""
    size = abs(leg.position.units)
    if gross_share == 1.0 or abs(order.units) <= size:
        return order
    allowed = math.copysign(size + gross_share * (abs(order.units) - size), order.units)
    return Order(order.reason, order.target, tradable_units(variant, market, leg, allowed, order.price), order.price)


@rule
def _gross_share(
    variant: Variant, market: Market, time_index: int, targets: Array, decides: bool, opening: Opening, ledger: Array
) -> float:
    """Return the fraction of the ordered position increases that fits within the gross exposure limit, `max_gross`.

    It is below 1 only when some sale cannot fill. Exceeding the limit through price moves alone blocks no purchase.
    """
    unsold = 0.0
    for symbol in own_symbols(market.rules.size):
        if _stays_listed(market, time_index, symbol) and sale_may_wait(variant, market, time_index, symbol):
            target = targets[symbol] if decides else math.nan
            sizes = _sizes_at_open(variant, market, time_index, symbol, target, opening, ledger)
            unsold += max(sizes.reached - sizes.ordered, 0.0)
    unsold = team_sum(unsold)
    if unsold <= ROUNDING:
        return 1.0

    gross = 0.0
    growth = 0.0
    for symbol in own_symbols(market.rules.size):
        if _stays_listed(market, time_index, symbol):
            target = targets[symbol] if decides else math.nan
            sizes = _sizes_at_open(variant, market, time_index, symbol, target, opening, ledger)
            gross += sizes.reached
            growth += max(sizes.reached - sizes.held, 0.0)
    gross = team_sum(gross)
    growth = team_sum(growth)
    excess = min(unsold, gross - market.rules[0].max_gross)
    if excess <= ROUNDING:
        return 1.0
    return 1.0 - excess / growth if excess <= (1.0 - MIN_SHARE) * growth else 0.0


@rule
def _stays_listed(market: Market, time_index: int, symbol: int) -> bool:
    """Return whether the symbol can be held both at this time index and at the next."""
    return market.rows[time_index, symbol] >= 0 and market.rows[time_index + 1, symbol] >= 0


@rule
def _sizes_at_open(
    variant: Variant, market: Market, time_index: int, symbol: int, target: float, opening: Opening, ledger: Array
) -> _Sizes:
    """Return three absolute portfolio weights of a symbol at the next open: held, ordered, and the most after trading.

    The last assumes that a purchase fills whole, and that a sale fills only as far as it is certain to.
    """
    leg, band = leg_with_order(variant, market, time_index, symbol, target, opening, ledger)
    rules = market.rules[symbol]
    row = leg.row
    price = market.bars[row].close
    can_trade = market.rows[time_index + 1, symbol] > row
    if can_trade:
        _, leg = carry_to_open(variant, market, leg, opening.debt_ratio)
        price = price if opening.staggered else sizing_price(variant, market, leg)
        can_trade = not is_halted(variant, market, rules, row + 1)
    unit_weight = value_at(1.0, price, rules) / opening.sizing_equity
    held = leg.position.units * unit_weight
    ordered = leg.order.target if changes_target(leg.order.target, held, max(band, ROUNDING)) else held

    reached = ordered
    if not can_trade or is_locked(variant, market, rules, row + 1, ordered - held):
        reached = held
    elif is_on(Group.BROKER, variant, rules) and abs(ordered) <= abs(held):
        sure_sale = 0.0 if uses_limits(variant, rules) else market.extras[row + 1].volume_cap * unit_weight
        reached = min(max(ordered, held - sure_sale), held + sure_sale)
    return _Sizes(abs(held), abs(ordered), abs(reached))


@rule
def _planned_purchase(market: Market, leg: Leg, opening: Opening) -> float:
    """Return the money that one symbol's order would spend, at the current close. It is negative for a sale."""
    if math.isnan(leg.order.target):
        return 0.0
    return leg.order.target * opening.sizing_equity - value_at_close(market, leg, leg.row)


@rule
def _cash_claimed(variant: Variant, market: Market, leg: Leg, order: Order, opening: Opening) -> float:
    """Return the cash to reserve for a buy order, in an account that cannot borrow."""
    if opening.staggered:
        return max(_planned_purchase(market, leg, opening), 0.0)
    is_limit = is_limit_order(order, rules_of(market, leg))
    return cash_needed(variant, market, leg, order.units - leg.position.units, is_limit)


@rule
def _cash_headroom(
    variant: Variant,
    market: Market,
    time_index: int,
    targets: Array,
    decides: bool,
    opening: Opening,
    gross_share: float,
    ledger: Array,
) -> Headroom:
    """Return the fraction of a portfolio's buy orders that it can pay for, in an account that cannot borrow.

    The cash available includes the proceeds of simultaneous sales, but only those that are certain to fill. Cash is
    reserved for every purchase that might fill, so the result does not depend on the order of the symbols.
    """
    cash = counted_once(load_account(ledger).cash + opening.interest)
    negligible = ROUNDING * opening.sizing_equity
    claimed = 0.0
    cash_to_come = False
    for symbol in own_symbols(market.rules.size):
        if market.rows[time_index, symbol] < 0:
            continue
        target = targets[symbol] if decides else math.nan
        leg, band = leg_with_order(variant, market, time_index, symbol, target, opening, ledger)
        rules = market.rules[symbol]
        row = leg.row
        if market.rows[time_index + 1, symbol] < 0:
            last_leg = new_leg(symbol, row - 1, math.nan, leg.position)  # so that it trades in its last bar
            delisting = exit_order(Reason.DELISTED, market.bars[row].close)
            cash, _ = close_position(variant, market, last_leg, cash, delisting)
            continue

        can_trade = market.rows[time_index + 1, symbol] > row
        if can_trade:
            overnight_cash, leg = carry_to_open(variant, market, leg, opening.debt_ratio)
            cash += overnight_cash
            can_trade = not is_halted(variant, market, rules, row + 1)
        if opening.staggered or not can_trade:
            purchase = _planned_purchase(market, leg, opening)
            cash_to_come = cash_to_come or purchase < -negligible
            claimed += max(purchase, 0.0) if can_trade else 0.0
            continue

        order = size_to_weight(variant, market, leg, opening.sizing_equity, band)
        order = _within_gross(variant, market, leg, order, gross_share)
        if order.units > leg.position.units:
            if not is_locked(variant, market, rules, row + 1, 1.0):
                claimed += _cash_claimed(variant, market, leg, order, opening)
        elif order.units < leg.position.units:
            if is_limit_order(order, rules):
                cash_to_come = True
            else:
                fill = execute(variant, market, leg, order, math.inf, LEG_COLLATERAL)
                sale, _ = apply_fill(variant, market, leg, cash, fill, order.target)
                cash = sale.cash
                cash_to_come = cash_to_come or fill.unfilled > 0.0

    cash = team_sum(cash)
    claimed = team_sum(claimed)
    cash_to_come = team_any(cash_to_come)
    if cash <= negligible or (cash_to_come and cash < MIN_SHARE * claimed):
        cash = 0.0
    if opening.staggered:  # a purchase can cost more than it claimed, so each gets its part of all the cash
        return Headroom(gross_share, cash / max(claimed, negligible), cash_to_come)
    return Headroom(gross_share, cash / claimed if claimed > cash else math.inf, cash_to_come)

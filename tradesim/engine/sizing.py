"""The sizer, which turns a target into an order for units. A portfolio's sizer is built from the same rules."""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import is_on, leverage, uses_limits
from tradesim.engine.legs import equity_at, rules_of, value_at
from tradesim.engine.rounding import fill_factor, reachable_in_lots
from tradesim.engine.types import Fill, Group, Leg, Market, Order, Position, Reason, Rules, Variant

LEVERAGE_SLACK = 0.01  # without it, a position at the leverage cap would be trimmed at every other bar
MIN_ORDER_FEES = 5.0  # an order's value must be at least this many times its fixed or minimum fee


@rule
def size_order(variant: Variant, market: Market, leg: Leg, cash: float, price: float) -> Order:
    """Return the leg's order sized at this price, for an account that trades one symbol.

    A repeated target gives no order, unless its position has drifted so far that it must be resized.
    """
    rules = rules_of(market, leg)
    held = leg.position
    is_new = changes_target(leg.order.target, held.target, rules.no_trade_band)
    target = leg.order.target if is_new else held.target
    equity = equity_at(cash, held.units, price, rules)
    wanted = wanted_units(variant, market, leg, target, leverage(variant, market, rules, leg.row), equity, price)
    units = tradable_units(variant, market, leg, wanted, price)
    if is_new:
        return Order(Reason.ORDER, target, units, price)
    if units != held.units and has_drifted(held.units, wanted, equity, price, rules):
        return Order(Reason.RESIZE, target, units, price)
    return Order(Reason.NONE, target, held.units, price)


@rule
def target_reached(order: Order, fill: Fill, held: Position) -> float:
    """Return the target that a fill has reached. After a partial fill, the next decision then orders the rest."""
    if not fill.unfilled > 0.0:
        return order.target
    if fill.units_after * order.units > 0.0:
        return order.target * fill.units_after / order.units
    return held.target * fill.units_after / (held.units or 1.0)


@rule
def changes_target(target: float, current: float, band: float) -> bool:
    """Return whether a new target is outside the no-trade band around the current one. Going flat always counts."""
    return abs(target - current) > band * (target != 0.0)


@rule
def sizing_price(variant: Variant, market: Market, leg: Leg) -> float:
    """Return the price at which a simulated order is sized.

    The policy has seen the decision's close, so the next open is the first price that it could get. A limit order
    must have its side and size before that open, so it is sized at the close.
    """
    if uses_limits(variant, rules_of(market, leg)):
        return market.bars[leg.row].close
    return market.bars[leg.row + 1].open


@rule
def wanted_units(
    variant: Variant, market: Market, leg: Leg, target: float, target_leverage: float, equity: float, price: float
) -> float:
    """Return the units that a target stands for, within `max_leverage` and before rounding to lots.

    `target_leverage` is the value of a target of 1, as a multiple of equity.
    """
    rules = rules_of(market, leg)
    if is_on(Group.BROKER, variant, rules) and rules.cash_account:
        target = max(target, 0.0)
    if rules.sized_in_units:
        units = target / fill_factor(variant, market, leg)
    else:
        units = target * equity / (price * rules.multiplier)
    if is_on(Group.RESIZES, variant, rules):
        units *= target_leverage
        if abs(units * price) * rules.multiplier > rules.max_leverage * equity:
            return math.copysign(rules.max_leverage * equity / (price * rules.multiplier), units)
    return units


@rule
def tradable_units(variant: Variant, market: Market, leg: Leg, units: float, price: float) -> float:
    """Return the position to go to, in whole lots. A change that is not worth its fee is dropped, unless it closes."""
    held = leg.position.units
    units = reachable_in_lots(variant, market, leg, units)
    ends_position = held != 0.0 and units * held <= 0.0
    if is_too_small(variant, rules_of(market, leg), abs(units - held), price) and not ends_position:
        return held
    return units


@rule
def is_too_small(variant: Variant, rules: Rules, size: float, price: float) -> bool:
    """Return whether an order for this many units is too small to be worth its fixed or minimum fee.

    An order never is when targets count units, since the price of a spread, say, does not show what is at stake.
    """
    if not is_on(Group.FLAT_FEES, variant, rules) or rules.sized_in_units:
        return False
    return value_at(size, price, rules) < MIN_ORDER_FEES * max(rules.fee_fixed, rules.fee_min)


@rule
def has_drifted(held: float, wanted: float, equity: float, price: float, rules: Rules) -> bool:
    """Return whether the units held exceed `max_leverage`, or are too far from those that `vol_target` wants."""
    too_large = abs(held * price) * rules.multiplier > (1.0 + LEVERAGE_SLACK) * rules.max_leverage * equity
    return too_large or abs(held - wanted) / rules.resize_band > abs(wanted)

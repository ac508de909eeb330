"""Sizes orders: turns a policy's target position into a number of units. Portfolios reuse these functions."""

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
    """Return a single-symbol account's order, with its target position converted to units at this price.

    An unchanged target gives no trade, unless the position has drifted past its leverage cap or too far from the size
    that `vol_target` wants.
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
    """Return the target position to record after a fill: the order's, or a pro-rated one if the fill was partial.

    Recording the pro-rated target makes the policy's next identical decision order the remainder.
    """
    if not fill.unfilled > 0.0:
        return order.target
    if fill.units_after * order.units > 0.0:
        return order.target * fill.units_after / order.units
    return held.target * fill.units_after / (held.units or 1.0)


@rule
def changes_target(target: float, current: float, band: float) -> bool:
    """Return whether `target` differs from `current` by more than `band`. Any change to a target of 0 counts."""
    return abs(target - current) > band * (target != 0.0)


@rule
def sizing_price(variant: Variant, market: Market, leg: Leg) -> float:
    """Return the price used to convert a target position to units: the next open, or the close for a limit order.

    The policy decides after a close, so the next open is the first price that it could trade at. A limit order needs
    its side and size before that open.
    """
    if uses_limits(variant, rules_of(market, leg)):
        return market.bars[leg.row].close
    return market.bars[leg.row + 1].open


@rule
def wanted_units(
    variant: Variant, market: Market, leg: Leg, target: float, target_leverage: float, equity: float, price: float
) -> float:
    """Return the number of units for a target position, capped by `max_leverage` and not yet rounded to lots.

    `target_leverage` is the factor by which volatility targeting scales the position, or 1 without it.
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
    """Return the wanted position, `units`, rounded to whole lots, or the current one if the trade is too small.

    A trade is too small if it is not worth its fixed or minimum fee. Closing or reversing a position never is.
    """
    held = leg.position.units
    units = reachable_in_lots(variant, market, leg, units)
    ends_position = held != 0.0 and units * held <= 0.0
    if is_too_small(variant, rules_of(market, leg), abs(units - held), price) and not ends_position:
        return held
    return units


@rule
def is_too_small(variant: Variant, rules: Rules, size: float, price: float) -> bool:
    """Return whether an order for this many units is too small to be worth its fixed or minimum fee.

    It is always false with `sizing="units"`, since the price of an instrument such as a futures spread can be near 0
    however large the risk.
    """
    if not is_on(Group.FLAT_FEES, variant, rules) or rules.sized_in_units:
        return False
    return value_at(size, price, rules) < MIN_ORDER_FEES * max(rules.fee_fixed, rules.fee_min)


@rule
def has_drifted(held: float, wanted: float, equity: float, price: float, rules: Rules) -> bool:
    """Return whether a position of `held` units needs resizing although the policy's target has not changed.

    It does if its leverage is over 1% above `max_leverage`, or if it is too far from the `wanted` units under
    volatility targeting.
    """
    too_large = abs(held * price) * rules.multiplier > (1.0 + LEVERAGE_SLACK) * rules.max_leverage * equity
    return too_large or abs(held - wanted) / rules.resize_band > abs(wanted)

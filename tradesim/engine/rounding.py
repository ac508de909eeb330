"""Rounds order sizes to whole lots and prices to ticks, both of which are defined on unadjusted prices."""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import is_on, price_factor
from tradesim.engine.legs import rules_of
from tradesim.engine.types import Group, Leg, Market, Variant

# In lots or ticks. 0.3 / 0.1 is 2.9999999999999996 in floats, and must count as three.
_TOLERANCE = 1e-7


@rule
def fill_factor(variant: Variant, market: Market, leg: Leg) -> float:
    """Return the ratio of adjusted to unadjusted price in the symbol's next bar, where its order fills."""
    return price_factor(variant, market, rules_of(market, leg), leg.row + 1)


@rule
def _round_down(value: float, step: float) -> float:
    return ((value / step + _TOLERANCE) // 1.0) * step


@rule
def whole_lots(variant: Variant, market: Market, leg: Leg, units: float) -> float:
    """Return the units rounded toward zero to a whole number of lots."""
    lot = rules_of(market, leg).lot_size / fill_factor(variant, market, leg)
    return math.copysign(_round_down(abs(units), lot), units) if lot > 0.0 else units


@rule
def reachable_in_lots(variant: Variant, market: Market, leg: Leg, units: float) -> float:
    """Return the position nearest to `units` that can be reached from the current one by trading whole lots.

    `units` is first rounded toward zero. An odd lot left by a stock split is kept until the position is closed.
    """
    rules = rules_of(market, leg)
    held = leg.position.units
    units = whole_lots(variant, market, leg, units)
    if is_on(Group.EVENTS, variant, rules) and rules.lot_size > 0.0 and units * held > 0.0:
        lot = rules.lot_size / fill_factor(variant, market, leg)
        return held + _round_down(units - held + 0.5 * lot, lot)
    return units


@rule
def round_to_tick(variant: Variant, market: Market, leg: Leg, price: float, direction: float) -> float:
    """Return the price rounded to a tick: up if `direction` is 1, and down if it is −1."""
    tick = rules_of(market, leg).tick_size * fill_factor(variant, market, leg)
    return -direction * _round_down(-direction * price, tick) if tick > 0.0 else price

"""How much of an order fills, and where: limit orders, the cap on a bar's volume, and what a cash account can pay."""

import math

from tradesim.compiler.jit import rule
from tradesim.engine import orders
from tradesim.engine.exits import exits_before
from tradesim.engine.legs import Leg, factor_at, is_locked, is_on, rules_of
from tradesim.engine.orders import Deal
from tradesim.engine.types import Group, Market, Rules, Variant

STRICT_TICKS = 2.0  # how far the price must trade through a limit, under strict fills


@rule
def uses_limits(variant: Variant, rules: Rules) -> bool:
    return is_on(Group.TERMS, variant, rules) and rules.limit >= 0.0


@rule
def would_rest(chosen: bool, rules: Rules) -> bool:
    """An order that the policy has not chosen is for risk, and always fills."""
    return chosen and rules.limit >= 0.0


@rule
def sizing_price(variant: Variant, market: Market, leg: Leg) -> float:
    """The agent has seen the decision's close, so the next open is the first price that it could get. A limit order's
    side and size must be settled before that."""
    row = leg.decision.row
    return market.bars[row].close if uses_limits(variant, rules_of(market, leg)) else market.bars[row + 1].open


@rule
def _limit(variant: Variant, market: Market, leg: Leg, side: float) -> float:
    close = market.bars[leg.decision.row].close
    return orders.on_tick(variant, market, leg, close - side * abs(close) * rules_of(market, leg).limit, -side)


@rule
def _dearest(variant: Variant, market: Market, leg: Leg, size: float, rests: bool) -> float:
    """That a purchase can cost a unit."""
    if rests:
        return orders.resting_price(market, leg, size, _limit(variant, market, leg, 1.0))
    return orders.market_price(variant, market, leg, size, market.bars[leg.decision.row + 1].open)


@rule
def outlay(variant: Variant, market: Market, leg: Leg, size: float, rests: bool) -> float:
    """The cash that a purchase must have behind it."""
    price = _dearest(variant, market, leg, size, rests)
    return size * price * rules_of(market, leg).multiplier + orders.fee_of(variant, market, leg, size, price, rests)


@rule
def _affordable(variant: Variant, market: Market, leg: Leg, size: float, rests: bool, budget: float) -> float:
    rules, price = rules_of(market, leg), _dearest(variant, market, leg, size, rests)
    value, most = price * rules.multiplier, size
    if value > 0.0:
        most = (budget - rules.fee_fixed) / (value + orders.fee_a_unit(variant, market, leg, price, rests))
        most = min(most, (budget - rules.fee_min) / value)
    return size if most >= size else orders.whole_lots(variant, market, leg, max(most, 0.0))


@rule
def _limit_fill(variant: Variant, market: Market, leg: Leg, side: float, backing: float) -> tuple[bool, float, bool]:
    """Return whether a limit order fills in the next bar, its price, and whether it fills after the open."""
    rules = rules_of(market, leg)
    row = leg.decision.row + 1
    bar = market.bars[row]
    limit = _limit(variant, market, leg, side)
    # Others are ahead in the queue at the limit, so only a trade beyond it shows that the order was reached.
    beyond = side * limit - min(side * bar.low, side * bar.high)
    rounding = 1e-12 * abs(limit)
    reached = beyond > rounding
    trigger = limit
    price = side * min(side * bar.open, side * limit)
    if rules.strict_tick >= 0.0:
        tick = rules.tick_size * factor_at(variant, market, rules, row)
        margin = STRICT_TICKS * (tick if tick > 0.0 else rules.strict_tick * abs(limit))
        reached = reached and beyond >= margin - rounding
        trigger = limit - side * margin
        price = limit
    inside = side * bar.open > side * trigger
    if reached and inside and exits_before(backing, leg.position, bar, trigger, rules):
        reached = False
    return reached, price, inside


@rule
def deal(variant: Variant, market: Market, leg: Leg, units: float, chosen: bool, budget: float, backing: float) -> Deal:
    """Of an order for a position of these units."""
    rules, row, held = rules_of(market, leg), leg.decision.row, leg.position.units
    bar = market.bars[row + 1]
    if not is_on(Group.TERMS, variant, rules) or units == held:
        return orders.at_market(units, bar.open)
    side, size, rests = math.copysign(1.0, units - held), abs(units - held), would_rest(chosen, rules)
    paid = _affordable(variant, market, leg, size, rests, budget) if rules.cash_account and side > 0.0 else size
    if paid < size and orders.is_too_small(variant, rules, paid, bar.open):
        paid = 0.0
    filled, quote, room = paid, bar.open, market.extras[row + 1].room
    if rests:  # only those who trade against it can fill it
        room = min(room, market.extras[row + 1].volume)
    if chosen and room < paid:
        filled = orders.whole_lots(variant, market, leg, room)
    if filled < size and orders.is_too_small(variant, rules, filled, bar.open):
        filled = 0.0
    if is_locked(variant, market, rules, row + 1, side):
        return Deal(held, quote, rests, False, 1.0)
    inside = False
    if rests:
        reached, quote, inside = _limit_fill(variant, market, leg, side, backing)
        if not reached:
            filled = 0.0
    after = units if filled == size else held + side * filled
    return Deal(after, quote, rests, inside, 1.0 - filled / paid if paid > 0.0 else 0.0)

"""The simulated exchange, which turns an order into a fill without changing the account.

It decides how much fills and at what price, allowing for limit prices, the cap on volume, daily price limits and the
cash available. It then adds the trading costs.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import is_locked, is_on, price_factor
from tradesim.engine.costs import limit_order_price, market_order_price, order_fee, unit_fee
from tradesim.engine.exits import exits_before_limit
from tradesim.engine.legs import rules_of
from tradesim.engine.rounding import round_to_tick, whole_lots
from tradesim.engine.sizing import is_too_small
from tradesim.engine.types import Fill, Group, Leg, Market, Order, Reason, Rules, Variant

STRICT_TICKS = 2.0  # how far the price must trade through a limit, under strict fills
PRICE_TOLERANCE = 1e-12  # as a fraction of the price


class Match(NamedTuple):
    """How much of an order fills, and at what market price, before trading costs are added."""

    units_after: float  # the position afterwards
    quote: float
    is_limit: bool  # a limit order pays no spread or slippage
    after_open: bool  # whether it fills later than the bar's open
    unfilled: float  # the share of the order that does not fill


@rule
def execute(variant: Variant, market: Market, leg: Leg, order: Order, budget: float, collateral: float) -> Fill:
    """Simulate an order for a known number of units in the next bar, and return its fill, with costs.

    `budget` is the most that a cash account may spend. `collateral` is the cash that backs the position, which is
    needed to tell whether a margin call closes the position before a limit order's price is reached.
    """
    return _add_costs(variant, market, leg, order.reason, _match(variant, market, leg, order, budget, collateral))


@rule
def execute_exit(variant: Variant, market: Market, leg: Leg, order: Order) -> Fill:
    """Return the fill of a forced exit, which trades in full as a market order at the price that triggered it."""
    return _add_costs(variant, market, leg, order.reason, Match(order.units, order.price, False, False, 0.0))


@rule
def is_limit_order(order: Order, rules: Rules) -> bool:
    """Return whether this is a limit order: only the policy's own orders can be, and only if `limit_bps` is set.

    Automatic resizes and forced exits must fill, so they are always market orders.
    """
    return order.reason == Reason.ORDER and rules.uses_limits != 0


@rule
def cash_needed(variant: Variant, market: Market, leg: Leg, size: float, is_limit: bool) -> float:
    """Return the most cash that buying `size` units could take, with its fee."""
    price = _highest_price(variant, market, leg, size, is_limit)
    return size * price * rules_of(market, leg).multiplier + order_fee(variant, market, leg, size, price, is_limit)


@rule
def _add_costs(variant: Variant, market: Market, leg: Leg, reason: Reason, match: Match) -> Fill:
    """Return the `Fill` for a matched order, adding its fee and moving its price by spread, slippage and impact."""
    held = leg.position.units
    units = match.units_after - held
    size = abs(units)
    if size == 0.0:
        return Fill(reason, 0.0, match.quote, match.quote, 0.0, 0.0, held, False, match.unfilled)
    if match.is_limit:
        price = limit_order_price(market, leg, units, match.quote)
    else:
        price = market_order_price(variant, market, leg, units, match.quote)
    fee = order_fee(variant, market, leg, size, price, match.is_limit)
    slippage = size * rules_of(market, leg).multiplier * abs(price - match.quote)
    return Fill(reason, units, price, match.quote, fee, slippage, match.units_after, match.after_open, match.unfilled)


@rule
def _match(variant: Variant, market: Market, leg: Leg, order: Order, budget: float, collateral: float) -> Match:
    """Return how much of an order fills in the next bar, and at what price before costs.

    `budget` is the most that a cash account may spend. `collateral` is the cash behind the position, which tells
    whether a margin call closes it before a limit order's price is reached.
    """
    rules = rules_of(market, leg)
    held = leg.position.units
    quote = market.bars[leg.row + 1].open
    if not is_on(Group.BROKER, variant, rules) or order.units == held:
        return Match(order.units, quote, False, False, 0.0)

    side = math.copysign(1.0, order.units - held)
    size = abs(order.units - held)
    is_limit = is_limit_order(order, rules)
    if is_locked(variant, market, rules, leg.row + 1, side):
        return Match(held, quote, is_limit, False, 1.0)

    affordable = size
    if rules.cash_account and side > 0.0:
        affordable = _affordable_size(variant, market, leg, size, is_limit, budget)
    if affordable < size and is_too_small(variant, rules, affordable, quote):
        affordable = 0.0

    filled = affordable
    if order.reason == Reason.ORDER:
        filled = _within_volume_cap(variant, market, leg, affordable)
    if filled < size and is_too_small(variant, rules, filled, quote):
        filled = 0.0

    after_open = False
    if is_limit:
        reached, quote, after_open = _match_limit(variant, market, leg, side, collateral)
        if not reached:
            filled = 0.0

    units_after = order.units if filled == size else held + side * filled
    unfilled = 1.0 - filled / affordable if affordable > 0.0 else 0.0
    return Match(units_after, quote, is_limit, after_open, unfilled)


@rule
def _within_volume_cap(variant: Variant, market: Market, leg: Leg, size: float) -> float:
    """Return an order's `size`, cut down in whole lots if it exceeds the allowed share of the next bar's volume."""
    cap = market.extras[leg.row + 1].volume_cap
    return whole_lots(variant, market, leg, cap) if cap < size else size


@rule
def _limit_price(variant: Variant, market: Market, leg: Leg, side: float) -> float:
    """Return the limit price of a buy (`side` 1) or a sell (−1): `limit_bps` better than the current close."""
    close = market.bars[leg.row].close
    limit = close - side * abs(close) * rules_of(market, leg).limit_offset
    return round_to_tick(variant, market, leg, limit, -side)


@rule
def _highest_price(variant: Variant, market: Market, leg: Leg, size: float, is_limit: bool) -> float:
    """Return the highest price per unit that buying `size` units in the next bar could cost, before the fee."""
    if is_limit:
        return limit_order_price(market, leg, size, _limit_price(variant, market, leg, 1.0))
    return market_order_price(variant, market, leg, size, market.bars[leg.row + 1].open)


@rule
def _affordable_size(variant: Variant, market: Market, leg: Leg, size: float, is_limit: bool, budget: float) -> float:
    """Return how many of these units the budget can buy, in whole lots and after fees."""
    rules = rules_of(market, leg)
    price = _highest_price(variant, market, leg, size, is_limit)
    unit_value = price * rules.multiplier
    max_size = size
    if unit_value > 0.0:
        max_size = (budget - rules.fee_fixed) / (unit_value + unit_fee(variant, market, leg, price, is_limit))
        max_size = min(max_size, (budget - rules.fee_min) / unit_value)
    return size if max_size >= size else whole_lots(variant, market, leg, max(max_size, 0.0))


@rule
def _match_limit(
    variant: Variant, market: Market, leg: Leg, side: float, collateral: float
) -> tuple[bool, float, bool]:
    """Return whether a limit order fills in the next bar, its pre-cost price, and whether it fills after the open.

    `side` is 1 for a buy and −1 for a sell. `collateral` is the cash behind the position, which tells whether a margin
    call closes it before the limit price is reached.
    """
    rules = rules_of(market, leg)
    row = leg.row + 1
    bar = market.bars[row]
    limit = _limit_price(variant, market, leg, side)

    # Others are ahead in the queue at the limit, so only a trade beyond it shows that the order was reached.
    traded_through = side * limit - min(side * bar.low, side * bar.high)
    tolerance = PRICE_TOLERANCE * abs(limit)
    reached = traded_through > tolerance
    trigger = limit
    quote = side * min(side * bar.open, side * limit)
    if rules.strict_limits:
        tick = rules.tick_size * price_factor(variant, market, rules, row)
        required = STRICT_TICKS * (tick if tick > 0.0 else rules.strict_tick * abs(limit))
        reached = reached and traded_through >= required - tolerance
        trigger = limit - side * required
        quote = limit

    after_open = side * bar.open > side * trigger
    if reached and after_open and exits_before_limit(collateral, leg.position, bar, trigger, rules):
        reached = False
    return reached, quote, after_open

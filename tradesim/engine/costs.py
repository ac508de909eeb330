"""What trading and holding cost: spread, slippage, impact, fees, borrowing, interest and funding."""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import is_on
from tradesim.engine.legs import rules_of
from tradesim.engine.rounding import fill_factor, round_to_tick
from tradesim.engine.types import Group, Leg, Market, Rules, Variant


@rule
def _impact(market: Market, leg: Leg, units: float) -> float:
    """Return an order's market impact as a fraction of the price, by the square-root law.

    It uses the last completed bar's volume, since the volume of the bar in which the order fills is not yet known.
    """
    impact = rules_of(market, leg).impact
    return impact * math.sqrt(abs(units) / market.volume[leg.row]) if impact else 0.0


@rule
def limit_order_price(market: Market, leg: Leg, units: float, quote: float) -> float:
    """Return a limit order's fill price: the pre-cost price `quote` plus market impact, with no spread or slippage."""
    return quote + math.copysign(1.0, units) * abs(quote) * min(_impact(market, leg, units), 1.0)


@rule
def market_order_price(variant: Variant, market: Market, leg: Leg, units: float, quote: float) -> float:
    """Return a market order's fill price: the pre-cost price `quote`, worsened by spread, slippage and impact."""
    rules = rules_of(market, leg)
    side = math.copysign(1.0, units)
    adverse_move = rules.half_spread + rules.slippage
    if is_on(Group.EXTRAS, variant, rules):
        adverse_move = market.extras[leg.row + 1].half_spread + rules.slippage
    adverse_move += _impact(market, leg, units)
    price = quote + side * abs(quote) * min(adverse_move, 1.0)
    if is_on(Group.BROKER, variant, rules):
        price += side * rules.slippage_points * fill_factor(variant, market, leg)
    return round_to_tick(variant, market, leg, price, side)


@rule
def unit_fee(variant: Variant, market: Market, leg: Leg, price: float, is_limit: bool) -> float:
    """Return the fee for each unit traded at this price, without any fixed or minimum fee."""
    rules = rules_of(market, leg)
    rate = rules.maker_rate if is_limit else rules.fee_rate
    return abs(price) * rules.multiplier * rate + rules.fee_per_unit * fill_factor(variant, market, leg)


@rule
def order_fee(variant: Variant, market: Market, leg: Leg, size: float, price: float, is_limit: bool) -> float:
    """Return the cash fee for an order of `size` units: per-unit plus fixed fees, or the minimum fee if higher."""
    rules = rules_of(market, leg)
    fee = size * unit_fee(variant, market, leg, price, is_limit) + rules.fee_fixed
    return max(fee, rules.fee_min) if is_on(Group.BROKER, variant, rules) else fee


@rule
def interest_earned(rate: float, equity: float, value: float, rules: Rules) -> float:
    """Return one bar's interest, at `rate`, on the part of equity that is not tied up in a long position.

    `value` is the position's signed market value. Short-sale proceeds earn no interest.
    """
    return rate * (equity - rules.funded * max(value, 0.0))


@rule
def carry_cost(market: Market, leg: Leg, debt: float) -> float:
    """Return one bar's financing cost: the borrow fee on a short position, plus the interest on `debt`.

    It accrues over the calendar days from the current bar's open to the next open, on the position held at the current
    close.
    """
    rules = rules_of(market, leg)
    short_value = max(-leg.position.units, 0.0) * rules.multiplier * abs(market.bars[leg.row].close)
    return market.extras[leg.row + 1].days * (short_value * rules.borrow_rate + debt * rules.interest_rate)


@rule
def funding_cost(market: Market, leg: Leg, units: float) -> float:
    """Return the perpetual-futures funding that `units` pay in the next bar. At a positive rate, longs pay shorts."""
    row = leg.row + 1
    return units * rules_of(market, leg).multiplier * abs(market.bars[row].open) * market.extras[row].funding_rate

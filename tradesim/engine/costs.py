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

    It uses the volume of the decision's bar, since that of the bar which the order lands in is not yet known.
    """
    return rules_of(market, leg).impact * math.sqrt(abs(units) / market.extras[leg.row].volume)


@rule
def limit_order_price(market: Market, leg: Leg, units: float, quote: float) -> float:
    """Return the price per unit of a limit order that fills at this quote. It pays impact, but crosses no spread."""
    return quote + math.copysign(1.0, units) * abs(quote) * min(_impact(market, leg, units), 1.0)


@rule
def market_order_price(variant: Variant, market: Market, leg: Leg, units: float, quote: float) -> float:
    """Return the price per unit of a market order: the quote, moved against it by spread, slippage and impact."""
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
    """Return the whole fee for trading `size` units at this price."""
    rules = rules_of(market, leg)
    fee = size * unit_fee(variant, market, leg, price, is_limit) + rules.fee_fixed
    return max(fee, rules.fee_min) if is_on(Group.BROKER, variant, rules) else fee


@rule
def interest_earned(rate: float, equity: float, value: float, rules: Rules) -> float:
    """Return the interest on the equity that a position of this value leaves free. Short-sale proceeds earn none."""
    return rate * (equity - rules.funded * max(value, 0.0))


@rule
def carry_cost(market: Market, leg: Leg, debt: float) -> float:
    """Return the borrow fee on a short and the interest on `debt`, from the decision's open to the next open.

    Both are charged on what was held at the decision's close.
    """
    rules = rules_of(market, leg)
    short_value = max(-leg.position.units, 0.0) * rules.multiplier * abs(market.bars[leg.row].close)
    return market.extras[leg.row + 1].days * (short_value * rules.borrow_rate + debt * rules.interest_rate)


@rule
def funding_cost(market: Market, leg: Leg, units: float) -> float:
    """Return the funding that these units pay in the bar after the decision. At a positive rate, longs pay shorts."""
    row = leg.row + 1
    return units * rules_of(market, leg).multiplier * abs(market.bars[row].open) * market.extras[row].funding_rate

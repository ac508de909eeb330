"""How an order is sized and filled, and what trading and holding cost."""

import math

from tradesim.compiling import rule
from tradesim.engine.legs import Fill, Leg, Reason, is_on, rules_of, worth
from tradesim.engine.tables import Group, Market, Rules, Variant

# In lots or ticks. 0.3 / 0.1 is 2.9999999999999996 in floats, and must count as three.
_ROUNDING = 1e-7
LEVERAGE_SLACK = 0.01  # or a position at the cap would be trimmed at every other bar


@rule
def _round_down(value: float, step: float) -> float:
    return ((value / step + _ROUNDING) // 1.0) * step


@rule
def changes_target(target: float, current: float, band: float) -> bool:
    """A move within the no-trade band is ignored, unless it is to exactly flat."""
    return abs(target - current) > band * (target != 0.0)


@rule
def leverage(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    """What a target of 1, decided at this row, is worth in equities."""
    return market.extras[row].leverage if is_on(Group.EXTRAS, variant, rules) else 1.0


@rule
def wanted_units(variant: Variant, rules: Rules, target: float, levered: float, equity: float, price: float) -> float:
    """Before rounding to lots. `levered` is the `leverage` of a target of 1."""
    units = target if rules.sized_in_units else target * equity / (price * rules.multiplier)
    if is_on(Group.RESIZES, variant, rules):
        units *= levered
        if abs(units * price) * rules.multiplier > rules.max_leverage * equity:
            return math.copysign(rules.max_leverage * equity / (price * rules.multiplier), units)
    return units


@rule
def in_lots(units: float, rules: Rules) -> float:
    return math.copysign(_round_down(abs(units), rules.lot_size), units) if rules.lot_size > 0.0 else units


@rule
def has_drifted(held: float, wanted: float, equity: float, price: float, rules: Rules) -> bool:
    """Whether a position that keeps its target must be resized."""
    too_large = abs(held * price) * rules.multiplier > (1.0 + LEVERAGE_SLACK) * rules.max_leverage * equity
    return (too_large or abs(held - wanted) / rules.resize_band > abs(wanted)) and in_lots(wanted, rules) != held


@rule
def _price(variant: Variant, market: Market, leg: Leg, units: float, quote: float) -> float:
    """The quote, moved against an order."""
    rules, row = rules_of(market, leg), leg.decision.row
    move, side = rules.half_spread + rules.slippage, math.copysign(1.0, units)
    if is_on(Group.EXTRAS, variant, rules):
        move = market.extras[row + 1].half_spread + rules.slippage
        # The volume of the bar that the order lands in is not known until that bar is over.
        move += rules.impact * math.sqrt(abs(units) / market.extras[row].volume)
    price = quote + side * abs(quote) * min(move, 1.0)
    return -side * _round_down(-side * price, rules.tick_size) if rules.tick_size > 0.0 else price


@rule
def fill(variant: Variant, market: Market, leg: Leg, reason: Reason, cash: float, wanted: float, quote: float) -> Fill:
    """Go from the leg's units to `wanted`, in one order, with the market at `quote`."""
    rules, held = rules_of(market, leg), leg.position.units
    units = wanted - held
    size, equity = abs(units), worth(cash, held, quote, rules)
    if size == 0.0:
        return Fill(reason, 0.0, quote, 0.0, 0.0, 0.0, equity, cash, held, leg.position)
    price = _price(variant, market, leg, units, quote)
    fee = size * (abs(price) * rules.multiplier * rules.fee_rate + rules.fee_per_unit) + rules.fee_fixed
    slippage = size * rules.multiplier * abs(price - quote)
    reduced = min(max(-held * math.copysign(1.0, units), 0.0), size)
    closing_cost = (fee + slippage) * (reduced / size)
    cash = worth(cash - fee, -units, price, rules)
    return Fill(reason, units, price, fee, slippage, closing_cost, equity - closing_cost, cash, wanted, leg.position)


@rule
def carry(market: Market, rules: Rules, row: int, debt: float, units: float) -> float:
    """Borrow and interest from the open of `row` to the next open, on what was held at its close."""
    lent_value = max(-units, 0.0) * rules.multiplier * abs(market.bars[row].close)
    return market.extras[row + 1].days * (lent_value * rules.borrow_rate + debt * rules.interest_rate)


@rule
def funding(market: Market, rules: Rules, row: int, units: float) -> float:
    """The next bar's funding, on what is held after its order. At a positive rate longs pay and shorts are paid."""
    return units * rules.multiplier * abs(market.bars[row + 1].open) * market.extras[row + 1].funding_rate

"""How an order is sized and filled, and what trading and holding cost."""

import math
from typing import NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine.legs import Fill, Leg, Reason, factor_at, is_on, rules_of, worth
from tradesim.engine.types import Group, Market, Rules, Variant

# In lots or ticks. 0.3 / 0.1 is 2.9999999999999996 in floats, and must count as three.
_ROUNDING = 1e-7
LEVERAGE_SLACK = 0.01  # or a position at the cap would be trimmed at every other bar
MIN_ORDER_FEES = 5.0  # an order must be worth this many times its fixed or least fee


class Deal(NamedTuple):
    """What the market makes of an order."""

    units: float  # held afterwards
    quote: float
    rests: bool  # it is a limit order, which pays no spread or slippage
    inside: bool  # this and the next are as a `Fill` has them
    unfilled: float


@rule
def at_market(units: float, quote: float) -> Deal:
    return Deal(units, quote, False, False, 0.0)


@rule
def _factor(variant: Variant, market: Market, leg: Leg) -> float:
    return factor_at(variant, market, rules_of(market, leg), leg.decision.row + 1)


@rule
def round_down(value: float, step: float) -> float:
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
def wanted_units(
    variant: Variant, market: Market, leg: Leg, target: float, levered: float, equity: float, price: float
) -> float:
    """Before rounding to lots. `levered` is the `leverage` of a target of 1."""
    rules = rules_of(market, leg)
    if is_on(Group.TERMS, variant, rules) and rules.cash_account:
        target = max(target, 0.0)
    units = (
        target / _factor(variant, market, leg) if rules.sized_in_units else target * equity / (price * rules.multiplier)
    )
    if is_on(Group.RESIZES, variant, rules):
        units *= levered
        if abs(units * price) * rules.multiplier > rules.max_leverage * equity:
            return math.copysign(rules.max_leverage * equity / (price * rules.multiplier), units)
    return units


@rule
def whole_lots(variant: Variant, market: Market, leg: Leg, units: float) -> float:
    """Rounded toward zero."""
    lot = rules_of(market, leg).lot_size / _factor(variant, market, leg)
    return math.copysign(round_down(abs(units), lot), units) if lot > 0.0 else units


@rule
def in_lots(variant: Variant, market: Market, leg: Leg, units: float) -> float:
    """The position to go to. A split may have left odd units, and they go only when it is closed."""
    rules, held, units = rules_of(market, leg), leg.position.units, whole_lots(variant, market, leg, units)
    if is_on(Group.EVENTS, variant, rules) and rules.lot_size > 0.0 and units * held > 0.0:
        lot = rules.lot_size / _factor(variant, market, leg)
        return held + round_down(units - held + 0.5 * lot, lot)
    return units


@rule
def is_too_small(variant: Variant, rules: Rules, size: float, price: float) -> bool:
    """Return whether an order of this many units is not worth its fixed or least fee. Targets that count units are
    taken at their word, since the price of a spread, say, tells nothing of what is at stake."""
    if not is_on(Group.FLAT_FEES, variant, rules) or rules.sized_in_units:
        return False
    return worth(0.0, size, price, rules) < MIN_ORDER_FEES * max(rules.fee_fixed, rules.fee_min)


@rule
def tradable_units(variant: Variant, market: Market, leg: Leg, units: float, price: float) -> float:
    """Return the position to go to, in lots. A change that is not worth its fee is dropped, unless it closes."""
    held = leg.position.units
    units = in_lots(variant, market, leg, units)
    ends_position = held != 0.0 and units * held <= 0.0
    if is_too_small(variant, rules_of(market, leg), abs(units - held), price) and not ends_position:
        return held
    return units


@rule
def has_drifted(held: float, wanted: float, equity: float, price: float, rules: Rules) -> bool:
    """Whether a position that keeps its target must be resized, if that comes to a lot."""
    too_large = abs(held * price) * rules.multiplier > (1.0 + LEVERAGE_SLACK) * rules.max_leverage * equity
    return too_large or abs(held - wanted) / rules.resize_band > abs(wanted)


@rule
def on_tick(variant: Variant, market: Market, leg: Leg, price: float, way: float) -> float:
    """Rounded up if `way` is 1, and down if it is −1."""
    tick = rules_of(market, leg).tick_size * _factor(variant, market, leg)
    return -way * round_down(-way * price, tick) if tick > 0.0 else price


@rule
def _impact(market: Market, leg: Leg, units: float) -> float:
    """Return an order's impact as a fraction of the price. It goes by the decision's volume, since that of the bar
    which the order lands in is not known until that bar is over."""
    return rules_of(market, leg).impact * math.sqrt(abs(units) / market.extras[leg.decision.row].volume)


@rule
def resting_price(market: Market, leg: Leg, units: float, quote: float) -> float:
    """Return what a limit order pays for a unit. It crosses no spread, but its size has an impact like any other's."""
    return quote + math.copysign(1.0, units) * abs(quote) * min(_impact(market, leg, units), 1.0)


@rule
def market_price(variant: Variant, market: Market, leg: Leg, units: float, quote: float) -> float:
    """The quote, moved against an order."""
    rules, row = rules_of(market, leg), leg.decision.row
    move, side = rules.half_spread + rules.slippage, math.copysign(1.0, units)
    if is_on(Group.EXTRAS, variant, rules):
        move = market.extras[row + 1].half_spread + rules.slippage
        move += _impact(market, leg, units)
    price = quote + side * abs(quote) * min(move, 1.0)
    if is_on(Group.TERMS, variant, rules):
        price += side * rules.slippage_points * _factor(variant, market, leg)
    return on_tick(variant, market, leg, price, side)


@rule
def fee_a_unit(variant: Variant, market: Market, leg: Leg, price: float, rests: bool) -> float:
    """Here and below, an order that `rests` is a limit order."""
    rules = rules_of(market, leg)
    rate = rules.maker_rate if rests else rules.fee_rate
    return abs(price) * rules.multiplier * rate + rules.fee_per_unit * _factor(variant, market, leg)


@rule
def fee_of(variant: Variant, market: Market, leg: Leg, size: float, price: float, rests: bool) -> float:
    rules = rules_of(market, leg)
    fee = size * fee_a_unit(variant, market, leg, price, rests) + rules.fee_fixed
    return max(fee, rules.fee_min) if is_on(Group.TERMS, variant, rules) else fee


@rule
def fill(variant: Variant, market: Market, leg: Leg, reason: Reason, cash: float, deal: Deal) -> Fill:
    """Go from the leg's units to the deal's, in one order."""
    (wanted, quote, rests, inside, unfilled), rules, held = deal, rules_of(market, leg), leg.position.units
    units = wanted - held
    size, equity = abs(units), worth(cash, held, quote, rules)
    if size == 0.0:
        return Fill(reason, 0.0, quote, 0.0, 0.0, 0.0, equity, cash, held, leg.position, False, unfilled)
    price = resting_price(market, leg, units, quote) if rests else market_price(variant, market, leg, units, quote)
    fee, slippage = fee_of(variant, market, leg, size, price, rests), size * rules.multiplier * abs(price - quote)
    reduced = min(max(-held * math.copysign(1.0, units), 0.0), size)
    closing = (fee + slippage) * (reduced / size)
    cash = worth(cash - fee, -units, price, rules)
    return Fill(
        reason, units, price, fee, slippage, closing, equity - closing, cash, wanted, leg.position, inside, unfilled
    )


@rule
def interest(rate: float, equity: float, value: float, rules: Rules) -> float:
    """On equity that a long position of this value does not tie up. A short sale's proceeds earn nothing."""
    return rate * (equity - rules.funded * max(value, 0.0))


@rule
def carry(market: Market, rules: Rules, row: int, debt: float, units: float) -> float:
    """Borrow and interest from the open of `row` to the next open, on what was held at its close."""
    lent_value = max(-units, 0.0) * rules.multiplier * abs(market.bars[row].close)
    return market.extras[row + 1].days * (lent_value * rules.borrow_rate + debt * rules.interest_rate)


@rule
def funding(market: Market, rules: Rules, row: int, units: float) -> float:
    """The next bar's funding, on what is held after its order. At a positive rate longs pay and shorts are paid."""
    return units * rules.multiplier * abs(market.bars[row + 1].open) * market.extras[row + 1].funding_rate

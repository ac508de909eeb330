"""How an order is sized and filled, and what trading and holding cost."""

import math
from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine.tables import Market, Rules

# Why a fill happened.
NONE, ORDER, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MARGIN, RUIN, MAX_DRAWDOWN = range(8)
REASONS = ("", "order", "stop_loss", "trailing_stop", "take_profit", "margin", "ruin", "max_drawdown")

# In lots or ticks. 0.3 / 0.1 is 2.9999999999999996 in floats, and must count as three.
_ROUNDING = 1e-7


class Fill(NamedTuple):
    reason: int
    units: float  # bought, or sold when negative
    price: float
    fee: float
    slippage: float  # spread, slippage, impact and tick rounding, in money
    closing_cost: float  # the share of both that belongs to the segment being closed
    boundary: float  # equity once that share is paid: where one segment ends and the next starts
    cash: float  # afterwards
    held: float  # units afterwards


@rule
def no_fill() -> Fill:
    return Fill(NONE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def worth(cash: float, units: float, price: float, rules: Rules) -> float:
    return cash + units * rules.multiplier * price


@rule
def _round_down(value: float, step: float) -> float:
    return ((value / step + _ROUNDING) // 1.0) * step


@rule
def changes_target(target: float, current: float, rules: Rules) -> bool:
    """A move within the no-trade band is ignored, unless it is to exactly flat."""
    return abs(target - current) > rules.no_trade_band * (target != 0.0)


@rule
def wanted_units(target: float, equity: float, price: float, rules: Rules) -> float:
    units = target if rules.sized_in_units else target * equity / (price * rules.multiplier)
    if rules.lot_size > 0.0:
        return math.copysign(_round_down(abs(units), rules.lot_size), units)
    return units


@rule
def _price(market: Market, rules: Rules, row: int, units: float, quote: float) -> float:
    """The quote, moved against an order decided at `row`."""
    move, side = rules.half_spread + rules.slippage, math.copysign(1.0, units)
    if rules.has_extras:
        move = market.extras[row + 1].half_spread + rules.slippage
        # The volume of the bar that the order lands in is not known until that bar is over.
        move += rules.impact * math.sqrt(abs(units) / market.extras[row].volume)
    price = quote + side * abs(quote) * min(move, 1.0)
    return -side * _round_down(-side * price, rules.tick_size) if rules.tick_size > 0.0 else price


@rule
def fill(
    market: Market, rules: Rules, row: int, reason: int, cash: float, held: float, wanted: float, quote: float
) -> Fill:
    """Go from `held` units to `wanted`, in one order, with the market at `quote`."""
    units = wanted - held
    size, equity = abs(units), worth(cash, held, quote, rules)
    if size == 0.0:
        return Fill(reason, 0.0, quote, 0.0, 0.0, 0.0, equity, cash, held)
    price = _price(market, rules, row, units, quote)
    fee = size * (abs(price) * rules.multiplier * rules.fee_rate + rules.fee_per_unit) + rules.fee_fixed
    slippage = size * rules.multiplier * abs(price - quote)
    reduced = min(max(-held * math.copysign(1.0, units), 0.0), size)
    closing_cost = (fee + slippage) * (reduced / size)
    cash = worth(cash - fee, -units, price, rules)
    return Fill(reason, units, price, fee, slippage, closing_cost, equity - closing_cost, cash, wanted)


@rule
def carry(market: Market, rules: Rules, row: int, cash: float, units: float) -> float:
    """Borrow and interest from the open of `row` to the next open, on what was held at its close."""
    lent_value = max(-units, 0.0) * rules.multiplier * abs(market.bars[row].close)
    return market.extras[row + 1].days * (lent_value * rules.borrow_rate + max(-cash, 0.0) * rules.interest_rate)


@rule
def funding(market: Market, rules: Rules, row: int, units: float) -> float:
    """The next bar's funding, on what is held after its order. At a positive rate longs pay and shorts are paid."""
    return units * rules.multiplier * abs(market.bars[row + 1].open) * market.extras[row + 1].funding_rate

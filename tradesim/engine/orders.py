"""How an order is sized and filled, and what it costs."""

from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine.tables import Rules

# Why a fill happened.
NONE, ORDER, RUIN = range(3)
REASONS = ("", "order", "ruin")


class Fill(NamedTuple):
    reason: int
    units: float  # bought, or sold when negative
    price: float
    fee: float
    slippage: float  # spread and slippage, in money
    closing_cost: float  # the share of both that belongs to the segment being closed
    boundary: float  # equity once that share is paid: where one segment ends and the next starts
    cash: float  # afterwards


@rule
def no_fill() -> Fill:
    return Fill(NONE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def wanted_units(target: float, equity: float, price: float, rules: Rules) -> float:
    return target if rules.sized_in_units else target * equity / price


@rule
def fill(reason: int, cash: float, held: float, wanted: float, quote: float, rules: Rules) -> Fill:
    """Go from `held` units to `wanted`, in one order, with the market at `quote`."""
    units = wanted - held
    size = abs(units)
    equity = cash + held * quote
    if size == 0.0:
        return Fill(reason, 0.0, quote, 0.0, 0.0, 0.0, equity, cash)
    move = abs(quote) * (rules.half_spread + rules.slippage)
    price = quote + move if units > 0.0 else quote - move
    fee = size * (abs(price) * rules.fee_rate + rules.fee_per_unit) + rules.fee_fixed
    slippage = size * move
    reduced = min(size, abs(held)) if units * held < 0.0 else 0.0
    closing_cost = (fee + slippage) * reduced / size
    return Fill(reason, units, price, fee, slippage, closing_cost, equity - closing_cost, cash - units * price - fee)

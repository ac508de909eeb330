"""Makes and updates the immutable tuples that the step passes between its stages: legs, positions, orders and fills.

Compiled code has no `_replace`, so each `with_` function here stands in for it.
"""

import math
from typing import Any

from tradesim.compiler.jit import rule
from tradesim.engine.types import Fill, Leg, Market, Order, Position, Reason, Rules, Transaction


@rule
def flat_position() -> Position:
    """Return a position that holds nothing."""
    return Position(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def with_segment(held: Position, start_equity: float, bars_held: float) -> Position:
    """Return the position with another starting equity and age for its open segment."""
    return Position(held.target, held.units, start_equity, bars_held, held.entry_price, held.best_price, held.entry_atr)


@rule
def exit_order(reason: Reason, price: float) -> Order:
    """Return an order that closes the whole position at this price. With the reason NONE it means no order."""
    return Order(reason, 0.0, 0.0, price)


@rule
def no_fill(unfilled: float) -> Fill:
    """Return a fill in which nothing was traded. `unfilled` is 1 if an order failed to fill, and otherwise 0."""
    return Fill(Reason.NONE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, False, unfilled)


@rule
def with_unfilled(fill: Fill, unfilled: float) -> Fill:
    """Return the fill with another share of its order left unfilled."""
    reason, units, price, quote, fee, slippage, units_after, after_open, _ = fill
    return Fill(reason, units, price, quote, fee, slippage, units_after, after_open, unfilled)


@rule
def with_reason(fill: Fill, reason: Reason) -> Fill:
    """Return the fill with another reason."""
    _, units, price, quote, fee, slippage, units_after, after_open, unfilled = fill
    return Fill(reason, units, price, quote, fee, slippage, units_after, after_open, unfilled)


@rule
def no_transaction(unfilled: float) -> Transaction:
    """Return a transaction in which nothing was traded. `unfilled` is 1 if an order failed to fill, and otherwise 0."""
    return Transaction(no_fill(unfilled), 0.0, 0.0, 0.0, 0.0, flat_position())


@rule
def keeps_segment(reason: Any) -> Any:
    """Return whether a fill for this reason, or each in an array of reasons, leaves the position's segment open."""
    return (reason > Reason.ORDER) & (reason <= Reason.RESIZE)


@rule
def new_leg(symbol: int, row: int, target: float, position: Position) -> Leg:
    """Return a leg at the start of a step, with an unsized order for the target decided at this row's close."""
    order = Order(Reason.ORDER, target, math.nan, math.nan)
    nothing = no_transaction(0.0)
    return Leg(symbol, row, order, position, nothing, 0.0, nothing, 0.0, nothing)


@rule
def rules_of(market: Market, leg: Leg) -> Rules:
    """Return the settings of the leg's symbol."""
    return market.rules[leg.symbol]


@rule
def with_position(leg: Leg, position: Position) -> Leg:
    """Return the leg with another position."""
    return Leg(leg.symbol, leg.row, leg.order, position, leg.event, leg.carry, leg.trade, leg.funding, leg.exit)


@rule
def with_event(leg: Leg, event: Transaction, position: Position) -> Leg:
    """Return the leg with its dividend, roll or early session end, and the position that this leaves."""
    return Leg(leg.symbol, leg.row, leg.order, position, event, leg.carry, leg.trade, leg.funding, leg.exit)


@rule
def with_trade(leg: Leg, trade: Transaction, position: Position) -> Leg:
    """Return the leg with the result of its order, and the position that this leaves."""
    return Leg(leg.symbol, leg.row, leg.order, position, leg.event, leg.carry, trade, leg.funding, leg.exit)


@rule
def with_exit(leg: Leg, exit_: Transaction) -> Leg:
    """Return the leg with its forced exit, which always leaves it flat."""
    return Leg(leg.symbol, leg.row, leg.order, flat_position(), leg.event, leg.carry, leg.trade, leg.funding, exit_)


@rule
def with_financing(leg: Leg, carry: float, funding: float) -> Leg:
    """Return the leg with the carry and the funding that it has paid in this step."""
    return Leg(leg.symbol, leg.row, leg.order, leg.position, leg.event, carry, leg.trade, funding, leg.exit)


@rule
def total_costs(leg: Leg) -> float:
    """Return all the fees, slippage, carry and funding that the leg has paid in this step."""
    trading = leg.trade.fill.fee + leg.trade.fill.slippage + leg.exit.fill.fee + leg.exit.fill.slippage
    return trading + leg.carry + leg.funding + leg.event.fill.fee + leg.event.fill.slippage


@rule
def equity_at(cash: float, units: float, price: float, rules: Rules) -> float:
    """Return the cash plus the value of these units at this price."""
    return cash + units * rules.multiplier * price


@rule
def value_at(units: float, price: float, rules: Rules) -> float:
    """Return the value of these units at this price, which is negative for a short."""
    return 0.0 + units * rules.multiplier * price  # the sum turns −0.0 into 0.0

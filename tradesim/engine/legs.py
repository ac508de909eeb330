"""Builds and updates the immutable tuples that a simulation step works on: positions, orders, fills and legs.

A `Leg` is one symbol's position, order and transactions during one step. Numba does not support `NamedTuple._replace`,
so the `with_` functions here take its place.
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
    """Return a copy of the position `held`, with the starting point of its current trade replaced.

    `start_equity` is the equity from which the trade's return is measured, and `bars_held` is its age in bars.
    """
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
    """Return a copy of the fill with `unfilled`, the fraction of its order that did not fill, replaced."""
    reason, units, price, quote, fee, slippage, units_after, after_open, _ = fill
    return Fill(reason, units, price, quote, fee, slippage, units_after, after_open, unfilled)


@rule
def with_reason(fill: Fill, reason: Reason) -> Fill:
    """Return a copy of the fill with its `reason`, such as a policy's order or a stop-loss, replaced."""
    _, units, price, quote, fee, slippage, units_after, after_open, unfilled = fill
    return Fill(reason, units, price, quote, fee, slippage, units_after, after_open, unfilled)


@rule
def no_transaction(unfilled: float) -> Transaction:
    """Return a transaction in which nothing was traded. `unfilled` is 1 if an order failed to fill, and otherwise 0."""
    return Transaction(no_fill(unfilled), 0.0, 0.0, 0.0, 0.0, flat_position())


@rule
def keeps_segment(reason: Any) -> Any:
    """Return whether a fill with this reason leaves the current trade open, so that its reward is not yet scored.

    That is so for a dividend, a futures roll or a resize. `reason` may also be an array.
    """
    return (reason > Reason.ORDER) & (reason <= Reason.RESIZE)


@rule
def new_leg(symbol: int, row: int, target: float, position: Position) -> Leg:
    """Return one symbol's working state (a `Leg`) for a new step, with an order for the `target` position.

    `row` is the bar at whose close the target was chosen. The order's number of units is not yet set.
    """
    order = Order(Reason.ORDER, target, math.nan, math.nan)
    nothing = no_transaction(0.0)
    return Leg(symbol, row, order, position, nothing, 0.0, nothing, 0.0, nothing)


@rule
def rules_of(market: Market, leg: Leg) -> Rules:
    """Return the trading settings, such as fees and stops, of the symbol `leg.symbol`."""
    return market.rules[leg.symbol]


@rule
def with_position(leg: Leg, position: Position) -> Leg:
    """Return a copy of one symbol's step state, `leg`, with its position replaced."""
    return Leg(leg.symbol, leg.row, leg.order, position, leg.event, leg.carry, leg.trade, leg.funding, leg.exit)


@rule
def with_event(leg: Leg, event: Transaction, position: Position) -> Leg:
    """Return a copy of `leg` that records a dividend, futures roll or session-end sale, and the resulting position."""
    return Leg(leg.symbol, leg.row, leg.order, position, event, leg.carry, leg.trade, leg.funding, leg.exit)


@rule
def with_trade(leg: Leg, trade: Transaction, position: Position) -> Leg:
    """Return a copy of one symbol's step state, `leg`, that records its order's trade and the resulting position."""
    return Leg(leg.symbol, leg.row, leg.order, position, leg.event, leg.carry, trade, leg.funding, leg.exit)


@rule
def with_exit(leg: Leg, exit_: Transaction) -> Leg:
    """Return a copy of one symbol's step state, `leg`, that records a forced exit and has no position."""
    return Leg(leg.symbol, leg.row, leg.order, flat_position(), leg.event, leg.carry, leg.trade, leg.funding, exit_)


@rule
def with_financing(leg: Leg, carry: float, funding: float) -> Leg:
    """Return a copy of `leg` that records the step's borrow fees and interest (`carry`) and its funding payment."""
    return Leg(leg.symbol, leg.row, leg.order, leg.position, leg.event, carry, leg.trade, funding, leg.exit)


@rule
def total_costs(leg: Leg) -> float:
    """Return the fees, slippage, borrowing costs and funding that one symbol's position has paid in this step."""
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

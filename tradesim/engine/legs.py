"""An account's legs, one for each instrument that it trades."""

from enum import IntEnum
from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine.tables import Group, Market, Position, Rules, Variant


class Reason(IntEnum):
    """Why a fill happened. A resize keeps the segment, and those after it are forced exits."""

    NONE, ORDER, RESIZE, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MARGIN, RUIN, MAX_DRAWDOWN, DELISTED = range(10)


REASONS = tuple(reason.name.lower() for reason in Reason)


class Fill(NamedTuple):
    reason: Reason
    units: float  # bought, or sold when negative
    price: float
    fee: float
    slippage: float  # spread, slippage, impact and tick rounding, in money
    closing_cost: float  # the share of both that belongs to the segment being closed
    boundary: float  # equity once that share is paid: where one segment ends and the next starts
    cash: float  # afterwards
    held: float  # units afterwards
    closed: Position  # the segment that it ends


class Decision(NamedTuple):
    symbol: int
    row: int  # at whose close it was made
    target: float


class Leg(NamedTuple):
    """One instrument during one step. The stages fill in what happens to it, in this order."""

    decision: Decision
    position: Position
    carry: float  # borrow and interest
    order: Fill  # the trader's or a resize, at the open
    funding: float
    exit: Fill  # a forced one


@rule
def is_on(group: Group, variant: Variant, rules: Rules) -> bool:
    return variant.groups & rules.groups & group != 0


@rule
def flat() -> Position:
    return Position(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def no_fill() -> Fill:
    return Fill(Reason.NONE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, flat())


@rule
def worth(cash: float, units: float, price: float, rules: Rules) -> float:
    return cash + units * rules.multiplier * price


@rule
def leg_of(symbol: int, row: int, target: float, position: Position) -> Leg:
    return Leg(Decision(symbol, row, target), position, 0.0, no_fill(), 0.0, no_fill())


@rule
def rules_of(market: Market, leg: Leg) -> Rules:
    return market.rules[leg.decision.symbol]


@rule
def ordered_target(leg: Leg) -> float:
    """After its order. A decision within the no-trade band may come with a resize, which keeps the old target."""
    return leg.order.closed.target if leg.order.reason == Reason.RESIZE else leg.decision.target


@rule
def holding(leg: Leg, position: Position) -> Leg:
    return Leg(leg.decision, position, leg.carry, leg.order, leg.funding, leg.exit)

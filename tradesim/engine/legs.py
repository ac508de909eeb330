"""An account's legs, one for each instrument that it trades."""

from typing import Any, NamedTuple

from tradesim.compiler.enums import IntEnum
from tradesim.compiler.jit import rule
from tradesim.engine.types import Event, Group, Market, Position, Rules, Variant


class Reason(IntEnum):
    """Why a fill happened. Those from a dividend to a resize keep the segment, and the later ones are forced exits."""

    NONE, ORDER, DIVIDEND, ROLL, RESIZE = range(5)
    STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MARGIN, RUIN, MAX_DRAWDOWN, DELISTED, SESSION_END = range(5, 13)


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
    inside: bool  # whether it is a limit order that filled after the open
    unfilled: float  # the share of the order; with the reason NONE it is 1, if there was an order


class Decision(NamedTuple):
    symbol: int
    row: int  # at whose close it was made
    target: float  # once there has been an order, the one that it reached


class Leg(NamedTuple):
    """One instrument during one step. The stages fill in what happens to it, in this order."""

    decision: Decision
    position: Position
    event: Fill  # a dividend, a roll, or the end of a session whose bars stopped early; all at the decision's close
    carry: float  # borrow and interest
    order: Fill  # the trader's or a resize
    funding: float
    exit: Fill  # a forced one


@rule
def is_on(group: Group, variant: Variant, rules: Rules) -> bool:
    return variant.groups & rules.groups & group != 0


@rule
def flat() -> Position:
    return Position(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def aged(held: Position, bars_held: float) -> Position:
    return Position(
        held.target, held.units, held.start_equity, bars_held, held.entry_price, held.best_price, held.entry_atr
    )


@rule
def no_fill(unfilled: float) -> Fill:
    return Fill(Reason.NONE, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, flat(), False, unfilled)


@rule
def keeps_segment(reason: Any) -> Any:
    """It also takes an array."""
    return (reason > Reason.ORDER) & (reason <= Reason.RESIZE)


@rule
def worth(cash: float, units: float, price: float, rules: Rules) -> float:
    return cash + units * rules.multiplier * price


@rule
def leg_of(symbol: int, row: int, target: float, position: Position) -> Leg:
    return Leg(Decision(symbol, row, target), position, no_fill(0.0), 0.0, no_fill(0.0), 0.0, no_fill(0.0))


@rule
def rules_of(market: Market, leg: Leg) -> Rules:
    return market.rules[leg.decision.symbol]


@rule
def costs_of(leg: Leg) -> float:
    fills = leg.order.fee + leg.order.slippage + leg.exit.fee + leg.exit.slippage
    return fills + leg.carry + leg.funding + leg.event.fee + leg.event.slippage


@rule
def holding(leg: Leg, position: Position) -> Leg:
    return Leg(leg.decision, position, leg.event, leg.carry, leg.order, leg.funding, leg.exit)


@rule
def ordered(leg: Leg, target: float, position: Position, order: Fill) -> Leg:
    decision = Decision(leg.decision.symbol, leg.decision.row, target)
    return Leg(decision, position, leg.event, leg.carry, order, leg.funding, leg.exit)


@rule
def has_event(event: Event, variant: Variant, market: Market, leg: Leg) -> bool:
    """In the bar after its decision."""
    return (
        is_on(Group.EVENTS, variant, rules_of(market, leg)) and market.extras[leg.decision.row + 1].events & event != 0
    )


@rule
def is_locked(variant: Variant, market: Market, rules: Rules, row: int, units: float) -> bool:
    """Return whether the price is locked at its limit against buying these units, or selling them if negative."""
    return is_on(Group.TERMS, variant, rules) and market.extras[row].locked * units > 0.0


class Plain(Variant):
    """A variant with no group on. It compiles sooner, since the rarer rules are never read."""

    ALWAYS_FALSE = (is_on, has_event, is_locked)


@rule
def factor_at(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    return market.extras[row].factor if is_on(Group.EVENTS, variant, rules) else 1.0

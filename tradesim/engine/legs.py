"""An account's legs, one for each instrument that it trades, and how a stage of the step goes over them."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from numba.extending import overload

from tradesim.compiling import RULE_OPTIONS, rule
from tradesim.engine.tables import Group, Market, Position, Rules, Variant


class Reason(IntEnum):
    """Why a fill happened. A resize keeps the target, and those after it are forced exits."""

    NONE, ORDER, RESIZE, STOP_LOSS, TRAILING_STOP, TAKE_PROFIT, MARGIN, RUIN, MAX_DRAWDOWN = range(9)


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


Legs = tuple[Leg, ...]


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


@rule
def worth_at_open(market: Market, cash: float, legs: Legs) -> float:
    for leg in legs:
        cash = worth(cash, leg.position.units, market.bars[leg.decision.row + 1].open, rules_of(market, leg))
    return cash


def stage(
    function: Callable[[Variant, Market, Leg, float, float], tuple[float, Leg]],
) -> Callable[[Variant, Market, Legs, float, float], tuple[float, Legs]]:
    """Make a stage of the step from what it does to one leg.

    The function is given the cash behind its leg, which counts the other legs at their value at the open, and one
    figure that is `common` to all. It returns that cash and the leg. With one leg, the stage is the function itself.
    """
    one = rule(function)

    def lone(variant: Any, market: Any, legs: Any, cash: Any, common: Any) -> Any:
        cash, leg = one(variant, market, legs[0], cash, common)
        return cash, (leg,)

    def several(variant: Any, market: Any, legs: Any, cash: Any, common: Any) -> Any:
        later = worth_at_open(market, 0.0, legs[1:])
        cash, first = one(variant, market, legs[0], cash + later, common)
        earlier = worth_at_open(market, 0.0, (first,))
        cash, rest = each(variant, market, legs[1:], cash - later + earlier, common)
        return cash - earlier, (first,) + rest  # noqa: RUF005

    def pick(variant: Any, market: Any, legs: Any, cash: Any, common: Any) -> Any:
        return lone if len(legs) == 1 else several

    def each(*arguments: Any) -> Any:
        return pick(*arguments)(*arguments)

    overload(each, jit_options=RULE_OPTIONS, strict=False)(pick)
    return each

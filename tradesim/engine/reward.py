"""The reward is a weighted sum of terms. Each has a function in `_BOUNDS`, and a weight of the same name.

A function gives two parts, and its term is `squash(first, bound) + second`. The step only writes the parts down, and
`pay` then squashes many at once, which makes a CPU's step a fifth faster.
"""

import math
from typing import NamedTuple

from tradesim.compiling import index, rule, side_by_side
from tradesim.engine.legs import Leg, Reason
from tradesim.engine.tables import Account, Array, Market, Position, Rules, Variant
from tradesim.market.indicators import TINY

V6_BOUND = 10.0
PNL_SCALE = 10.0  # for a gain of one ordinary move
BAR_BOUND = 100.0  # linear on ordinary bars, and bounded on gaps


class Step(NamedTuple):
    """What a term may read."""

    before: Account  # at the decision
    after: Account  # at the next close
    segments: tuple[float, float]  # the scores of those that ended: of one as it is, and the squashed sum of the rest
    vol: float  # an ordinary bar's move, as known at the decision
    last: bool  # the episode has run out of bars
    terminated: bool  # by ruin or the drawdown limit


@rule
def squash(x: float, bound: float) -> float:
    """bound × tanh(x / bound), to 1e-12 of the bound. Unlike the library's tanh, it can be vectorised.

    With e^z ≈ up / down (a Padé approximant, exact to rounding this near 0), tanh(16z) is a ratio of 32nd powers.
    """
    z = min(max(x * (1.0 / (16.0 * bound)), -1.25), 1.25)
    square = z * z
    even, odd = 1.0 + square * (3.0 / 28.0 + square * (1.0 / 1680.0)), z * (0.5 + square * (1.0 / 84.0))
    up, down = even + odd, even - odd
    for _ in range(5):
        up, down = up * up, down * down
    return bound * (up - down) / (up + down)


@rule
def segment_move(position: Position, equity: float, vol: float) -> float:
    """The open segment's return so far, in units of the move that chance would make in as many bars."""
    gain = (max(equity, 0.0) - position.start_equity) * (position.target != 0.0)
    return gain / max(position.start_equity * vol * math.sqrt(max(position.bars_held, 1.0)), TINY)


@rule
def _segment_score(position: Position, equity: float, vol: float, rules: Rules) -> float:
    move = segment_move(position, equity, vol)
    return 10.0 * (max(move, 0.0) + rules.loss_aversion * min(move, 0.0))


@rule
def ended_segments(
    leg: Leg, boundary: float, equity: float, vol: float, last: bool, rules: Rules
) -> tuple[float, float]:
    """One leg's `Step.segments`, from its equity at its order and at the close. The last step scores the open segment
    too, so that holding cannot hide a loss."""
    first, second = 0.0, 0.0
    if leg.order.reason == Reason.ORDER:
        first = _segment_score(leg.order.closed, boundary, vol, rules)
    if leg.exit.reason != Reason.NONE:
        second += squash(_segment_score(leg.exit.closed, equity, vol, rules), V6_BOUND)
    if last:
        second += squash(_segment_score(leg.position, equity, vol, rules), V6_BOUND)
    return first, second


@rule
def v6(step: Step) -> tuple[float, float]:
    return step.segments


@rule
def pnl(step: Step) -> tuple[float, float]:
    return PNL_SCALE * ((step.after.equity - step.before.equity) / (step.before.equity * step.vol)), 0.0


@rule
def ruin(step: Step) -> tuple[float, float]:
    return 0.0, -1.0 if step.terminated and step.after.equity == 0.0 else 0.0


@rule
def drawdown(step: Step) -> tuple[float, float]:
    """Only a new low for the episode counts: a penalty on every falling bar would just be loss aversion again."""
    return -10.0 * (step.after.deepest - step.before.deepest) / step.vol, 0.0


_BOUNDS = {v6: V6_BOUND, pnl: BAR_BOUND, ruin: 1.0, drawdown: BAR_BOUND}
TERMS = tuple(function.__name__ for function in _BOUNDS)
_bounds, _parts = tuple(_BOUNDS.values()), side_by_side(list(_BOUNDS), (0.0, 0.0))
_V6, _PNL = TERMS.index("v6"), TERMS.index("pnl")


@rule
def leg_reward(market: Market, move: float, score: float) -> float:
    """What one leg has earned of the terms that are sums over legs. `move` is its profit over equity × its own vol."""
    return market.weights[_V6] * score + market.weights[_PNL] * PNL_SCALE * move


@rule
def note_terms(variant: Variant, market: Market, step: Step, terms: Array) -> None:
    """`terms` is (2, terms), for the two parts. Those of a term that is off are left as they are."""
    wanted = variant.terms & market.rules[0].terms
    for at, (first, second) in enumerate(_parts(wanted, step)):
        if wanted >> at & 1:
            terms[0, at], terms[1, at] = first, second


@rule
def pay(market: Market, terms: Array, start: int, stop: int, rewards: Array) -> None:
    """Make `terms[0]` the weighted terms, and `rewards` their sums, for these of (2, terms, steps) that were noted."""
    for count in range(stop - start):
        rewards[index(start) + count] = 0.0
    for at in range(len(_bounds)):
        weight, bound, first, second = market.weights[at], _bounds[at], terms[0, at], terms[1, at]
        if weight != 0.0:
            for count in range(stop - start):
                step = index(start) + count
                first[step] = weight * (squash(first[step], bound) + second[step])
                rewards[step] += first[step]

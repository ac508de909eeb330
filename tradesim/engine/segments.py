"""Scores trades for the default reward term, "v6". A segment is a run of bars with the same target position.

A segment's score is its return divided by volatility × √(bars held), which is the typical move of a random walk.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.types import Leg, Position, Reason, Rules
from tradesim.market.indicators import TINY

V6_SCALE = 10.0  # the score of a segment that gains as much as chance would move it
V6_BOUND = 10.0


@rule
def squash(x: float, bound: float) -> float:
    """Return bound × tanh(x / bound), to within 1e-12 of the bound, in a form that the compiler can vectorise.

    It takes a Padé approximant of e^z at z = x / (16 × bound), where that is exact to rounding, and squares it five
    times to get the e^(2x / bound) that tanh needs.
    """
    z = min(max(x * (1.0 / (16.0 * bound)), -1.25), 1.25)
    square = z * z
    even = 1.0 + square * (3.0 / 28.0 + square * (1.0 / 1680.0))
    odd = z * (0.5 + square * (1.0 / 84.0))
    numerator = even + odd
    denominator = even - odd
    for _ in range(5):
        numerator *= numerator
        denominator *= denominator
    return bound * (numerator - denominator) / (numerator + denominator)


@rule
def _segment_gain(position: Position, equity: float) -> float:
    """Return the profit, in money, since the current target position was taken, or 0 if that position is flat."""
    return (max(equity, 0.0) - position.start_equity) * (position.target != 0.0)


@rule
def _chance_gain(position: Position, vol: float) -> float:
    """Return a random walk's typical profit or loss over the current trade: starting equity × `vol` × √(bars held)."""
    return max(position.start_equity * vol * math.sqrt(max(position.bars_held, 1.0)), TINY)


@rule
def segment_move(position: Position, equity: float, vol: float) -> float:
    """Return the current trade's return so far, divided by the per-bar volatility `vol` × √(bars held)."""
    return _segment_gain(position, equity) / _chance_gain(position, vol)


@rule
def _segment_score(position: Position, equity: float, vol: float, rules: Rules) -> float:
    """Return the reward for a trade that closes at this equity: its volatility-scaled return, not yet bounded.

    A loss is multiplied by `rules.loss_aversion`.
    """
    gain = _segment_gain(position, equity)
    # This division does not need the new equity, so a CPU does it while the order fills.
    scale = V6_SCALE / _chance_gain(position, vol)
    return (max(gain, 0.0) + rules.loss_aversion * min(gain, 0.0)) * scale


@rule
def score_ended_segments(
    leg: Leg, offset: float, equity: float, vol: float, is_last: bool, rules: Rules
) -> tuple[float, float]:
    """Return two rewards for one symbol's trades that closed in this step: one unbounded, and one bounded by tanh.

    A trade's reward is its return scaled by the per-bar volatility `vol`. The first is for a trade that the policy's
    order closed, and the caller bounds it. The second sums those closed by a forced exit or by the episode's end
    (`is_last`), which is scored so that holding on cannot hide a loss. `equity` is the symbol's equity at the close.
    `offset` is added to the equity recorded with `leg`'s fills, which a portfolio counts from 0.
    """
    raw = 0.0
    squashed = 0.0
    if leg.trade.fill.reason == Reason.ORDER:
        raw = _segment_score(leg.trade.before, offset + leg.trade.boundary, vol, rules)
    if leg.event.fill.reason == Reason.SESSION_END:
        squashed += squash(_segment_score(leg.event.before, offset + leg.event.boundary, vol, rules), V6_BOUND)
    if leg.exit.fill.reason != Reason.NONE:
        squashed += squash(_segment_score(leg.exit.before, equity, vol, rules), V6_BOUND)
    if is_last:
        squashed += squash(_segment_score(leg.position, equity, vol, rules), V6_BOUND)
    return raw, squashed

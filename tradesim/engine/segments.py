"""Scores segments for the reward's v6 term. A segment is the time for which one target is held.

Its score is its return, in units of the move that chance would make in as many bars.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.types import Leg, Position, Reason, Rules
from tradesim.market.indicators import TINY

V6_SCALE = 10.0  # the score of a segment that gains as much as chance would move it
V6_BOUND = 10.0


@rule
def squash(x: float, bound: float) -> float:
    """Return bound × tanh(x / bound), to 1e-12 of the bound. Unlike the library's tanh, it can be vectorised.

    With e^z ≈ numerator / denominator (a Padé approximant, exact to rounding this near 0), tanh(16z) is a ratio of
    32nd powers.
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
    """Return the money that the open segment has made. A flat segment makes none."""
    return (max(equity, 0.0) - position.start_equity) * (position.target != 0.0)


@rule
def _chance_gain(position: Position, vol: float) -> float:
    """Return the money that a random walk would typically make or lose in as many bars as the segment has lasted."""
    return max(position.start_equity * vol * math.sqrt(max(position.bars_held, 1.0)), TINY)


@rule
def segment_move(position: Position, equity: float, vol: float) -> float:
    """Return the open segment's return so far, in units of the move that chance would make in as many bars."""
    return _segment_gain(position, equity) / _chance_gain(position, vol)


@rule
def _segment_score(position: Position, equity: float, vol: float, rules: Rules) -> float:
    """Return the v6 score of a segment that ends at this equity, before squashing. Losses weigh more than gains."""
    gain = _segment_gain(position, equity)
    # This division does not need the new equity, so a CPU does it while the order fills.
    scale = V6_SCALE / _chance_gain(position, vol)
    return (max(gain, 0.0) + rules.loss_aversion * min(gain, 0.0)) * scale


@rule
def score_ended_segments(
    leg: Leg, offset: float, equity: float, vol: float, is_last: bool, rules: Rules
) -> tuple[float, float]:
    """Return the raw score of the segment that the leg's order ended, and the sum of the squashed scores of any others.

    `equity` is the leg's at the close, and `offset` is added to its transactions' equity. An episode's last step
    scores the open segment too, so that holding on cannot hide a loss.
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

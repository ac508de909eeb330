"""The reward's terms. Each measures a return in units of volatility and squashes it."""

import math
from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine.tables import Position, Rules
from tradesim.market.indicators import TINY


class Terms(NamedTuple):
    """A step's reward before its two common terms are squashed."""

    closed_move: float  # of the segment that the step's order closed, as `segment_move` gives it
    bar_move: float  # the bar's return, in units of volatility
    rest: float  # the rarer terms, already squashed and weighted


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
def v6(move: float, rules: Rules) -> float:
    return squash(10.0 * (max(move, 0.0) + rules.loss_aversion * min(move, 0.0)), 10.0)


@rule
def per_bar(move: float) -> float:
    """Linear on ordinary bars and bounded on gaps."""
    return squash(10.0 * move, 100.0)


@rule
def total(terms: Terms, rules: Rules) -> float:
    return rules.v6_weight * v6(terms.closed_move, rules) + rules.pnl_weight * per_bar(terms.bar_move) + terms.rest

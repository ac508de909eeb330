"""The reward's terms. Each measures a return in units of volatility and squashes it."""

import math

from tradesim.compiling import rule
from tradesim.engine.tables import Position
from tradesim.market.indicators import TINY


@rule
def squash(x: float, bound: float) -> float:
    """bound × tanh(x / bound), through exp, which takes a third of the time."""
    decay = math.exp(-2.0 / bound * abs(x))
    return math.copysign(bound * (1.0 - decay) / (1.0 + decay), x)


@rule
def segment_move(position: Position, equity: float, vol: float) -> float:
    """The open segment's return so far, in units of the move that chance would make in as many bars.

    Zero when flat, by arithmetic: which envs are flat is too random for a branch predictor.
    """
    gain = (max(equity, 0.0) - position.start_equity) * (position.target != 0.0)
    return gain / max(position.start_equity * vol * math.sqrt(max(position.bars_held, 1.0)), TINY)


@rule
def score(position: Position, equity: float, vol: float, loss_aversion: float) -> float:
    """The v6 term of the open segment, were it to end at this equity."""
    x = 10.0 * segment_move(position, equity, vol)
    return squash(max(x, 0.0) + loss_aversion * min(x, 0.0), 10.0)


@rule
def per_bar(gain: float, ordinary_gain: float) -> float:
    """Linear on ordinary bars and bounded on gaps."""
    return squash(10.0 * gain / ordinary_gain, 100.0)

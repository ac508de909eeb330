"""The reward's terms. Each measures a return in units of volatility and squashes it."""

import math

from tradesim.compiling import rule
from tradesim.engine.tables import Position


@rule
def squash(x: float, bound: float) -> float:
    """bound × tanh(x / bound), through exp, which takes a third of the time."""
    decay = math.exp(-2.0 / bound * abs(x))
    return math.copysign(bound * (1.0 - decay) / (1.0 + decay), x)


@rule
def v6(segment_return: float, vol: float, bars_held: float, loss_aversion: float) -> float:
    x = 10.0 * segment_return / (vol * math.sqrt(max(bars_held, 1.0)))
    return squash(max(x, 0.0) + loss_aversion * min(x, 0.0), 10.0)


@rule
def per_bar(fraction_of_equity: float, vol: float) -> float:
    """Linear on ordinary bars and bounded on gaps."""
    return squash(10.0 * fraction_of_equity / vol, 100.0)


@rule
def segment_return(position: Position, equity: float) -> float:
    """Zero when flat. Equity cannot fall below nothing, so a segment loses at most everything."""
    if position.target == 0.0 or position.start_equity <= 0.0:
        return 0.0
    return max(equity, 0.0) / position.start_equity - 1.0


@rule
def score(position: Position, equity: float, vol: float, loss_aversion: float) -> float:
    """The v6 term of the open segment, were it to end at this equity."""
    if position.target == 0.0:
        return 0.0
    return v6(segment_return(position, equity), vol, position.bars_held, loss_aversion)

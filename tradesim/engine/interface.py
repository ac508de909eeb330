"""Between a policy and the step: what it observes, and what its action means."""

import math

from tradesim.compiling import rule
from tradesim.engine.reward import segment_return
from tradesim.engine.tables import Account, Array, Market, Position, Rules
from tradesim.market.indicators import LIMIT


@rule
def observe(market: Market, rules: Rules, row: int, account: Account, position: Position, out: Array) -> None:
    width, at = market.features.shape[1], 0
    for back in range(rules.window):
        features = market.features[row + 1 - rules.window + back]
        part = out[at : at + width]
        for column in range(width):
            part[column] = features[column]
        at += width
    typical = market.bars[row].scale * math.sqrt(max(position.bars_held, 1.0))
    out[at] = position.target * rules.position_scale
    out[at + 1] = min(max(segment_return(position, account.equity) / typical, -LIMIT), LIMIT)
    out[at + 2] = position.bars_held / (position.bars_held + 16.0)


@rule
def is_action(market: Market, rules: Rules, action: float) -> bool:
    """False for NaN too."""
    return 0.0 <= action < market.positions.size and action == int(action)


@rule
def decode(market: Market, rules: Rules, action: float) -> float:
    return market.positions[int(action)]

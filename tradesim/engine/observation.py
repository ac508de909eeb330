"""Between a policy and the step: what it observes, and what its action means."""

from typing import NamedTuple

from tradesim.compiler.jit import index, rule, side_by_side
from tradesim.engine.reward import segment_move
from tradesim.engine.types import Account, Array, Bar, Market, Position, Rules, Variant
from tradesim.market.feature_names import ACCOUNT_FEATURES
from tradesim.market.indicators import FEATURE_LIMIT, TINY

DRAWDOWN_MOVES = 10.0  # ordinary moves of depth that are observed as 1


class Standing(NamedTuple):
    """What an account feature may read, at a bar's close."""

    account: Account
    position: Position
    rules: Rules
    bar: Bar
    rebalances: bool  # whether a decision now would count


@rule
def position(now: Standing) -> float:
    return now.position.target * now.rules.position_scale


@rule
def segment_return(now: Standing) -> float:
    return min(max(segment_move(now.position, now.account.equity, now.bar.scale), -FEATURE_LIMIT), FEATURE_LIMIT)


@rule
def segment_age(now: Standing) -> float:
    return now.position.bars_held / (now.position.bars_held + 16.0)


@rule
def listed(now: Standing) -> float:
    """A symbol that cannot be held is all zeros."""
    return 1.0


@rule
def rebalances(now: Standing) -> float:
    return 1.0 if now.rebalances else 0.0


@rule
def _in_moves(depth: float, now: Standing) -> float:
    return min(depth / max(DRAWDOWN_MOVES * now.bar.scale, TINY), FEATURE_LIMIT)


@rule
def drawdown(now: Standing) -> float:
    return _in_moves(1.0 - now.account.equity / now.account.peak if now.account.peak > 0.0 else 1.0, now)


@rule
def worst_drawdown(now: Standing) -> float:
    return _in_moves(now.account.deepest, now)


# Each name in `ACCOUNT_FEATURES` is a function above.
_account_values = side_by_side([globals()[name] for name in ACCOUNT_FEATURES], 0.0)


@rule
def _copy(features: Array, row: int, out: Array, at: int) -> None:
    # Eight loads and then eight stores become one vector move. A plain loop's set-up costs more than a row.
    source, width, done = features[index(row)], features.shape[1], 0
    while done + 8 <= width:
        i, o = index(done), index(at + done)
        a, b, c, d = source[i], source[i + 1], source[i + 2], source[i + 3]
        e, f, g, h = source[i + 4], source[i + 5], source[i + 6], source[i + 7]
        out[o], out[o + 1], out[o + 2], out[o + 3] = a, b, c, d
        out[o + 4], out[o + 5], out[o + 6], out[o + 7] = e, f, g, h
        done += 8
    for left in range(width & 7):
        out[index(at + done + left)] = source[index(done + left)]


@rule
def observe(variant: Variant, market: Market, row: int, now: Standing, out: Array) -> None:
    at = 0
    for seen in range(row + 1 - now.rules.window, row + 1):
        _copy(market.features, seen, out, at)
        at = index(at + market.features.shape[1])
    at = observe_account(variant, now, out, at)
    if market.forecast.size > 1:
        out[at] = market.forecast[row]


@rule
def observe_account(variant: Variant, now: Standing, out: Array, at: int) -> int:
    """Writes from `at` on, and returns where it has got to."""
    for bit, value in enumerate(_account_values(variant.features, now)):
        if variant.features >> bit & 1:
            out[at] = value
            at = index(at + 1)
    return at


@rule
def is_action(market: Market, rules: Rules, action: float) -> bool:
    """False for NaN too."""
    if rules.continuous:
        slack = 1e-6 * (market.positions[1] - market.positions[0])  # a Box's bounds are rounded to float32
        return market.positions[0] - slack <= action <= market.positions[1] + slack
    return 0.0 <= action < market.positions.size and action == int(action)


@rule
def decode(market: Market, rules: Rules, action: float) -> float:
    return action if rules.continuous else market.positions[index(int(action))]

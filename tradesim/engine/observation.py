"""Builds a policy's observation of the market and its account, and decodes its action into a target position."""

from typing import NamedTuple

from tradesim.compiler.jit import index, rule, side_by_side
from tradesim.engine.segments import segment_move
from tradesim.engine.types import Account, Array, Bar, Market, Position, Rules, Variant
from tradesim.market.feature_names import ACCOUNT_FEATURES
from tradesim.market.indicators import FEATURE_LIMIT, TINY

DRAWDOWN_UNITS = 10.0  # a drawdown of this many volatility units is observed as 1
HALF_AGE_BARS = 16.0  # a segment of this age is observed as 0.5
BOX_TOLERANCE = 1e-6  # of a continuous action's range, whose bounds Gymnasium rounds to float32


class Snapshot(NamedTuple):
    """An account's state at a bar's close, from which the account features of the observation are computed."""

    account: Account
    position: Position
    rules: Rules
    bar: Bar
    rebalances: bool  # whether a decision at this close would be carried out


@rule
def position(now: Snapshot) -> float:
    """Return the current target position as an observation feature, scaled so that the largest allowed one is 1."""
    return now.position.target * now.rules.position_scale


@rule
def segment_return(now: Snapshot) -> float:
    """Return the current trade's return so far, divided by per-bar volatility × √(bars held), and clipped."""
    move = segment_move(now.position, now.account.equity, now.bar.scale)
    return min(max(move, -FEATURE_LIMIT), FEATURE_LIMIT)


@rule
def segment_age(now: Snapshot) -> float:
    """Return how long the current position has been held, as an observation feature in [0, 1).

    It is bars / (bars + `HALF_AGE_BARS`).
    """
    return now.position.bars_held / (now.position.bars_held + HALF_AGE_BARS)


@rule
def listed(now: Snapshot) -> float:
    """Return 1, the observation feature that marks a listed symbol. An unlisted symbol's observation is all zeros."""
    return 1.0


@rule
def rebalances(now: Snapshot) -> float:
    """Return 1 if the portfolio rebalances at this close, and 0 if the policy's action will be ignored."""
    return 1.0 if now.rebalances else 0.0


@rule
def _scaled_drawdown(depth: float, now: Snapshot) -> float:
    return min(depth / max(DRAWDOWN_UNITS * now.bar.scale, TINY), FEATURE_LIMIT)


@rule
def drawdown(now: Snapshot) -> float:
    """Return the current fractional drawdown divided by 10 × (ATR / close), as an observation feature."""
    depth = 1.0 - now.account.equity / now.account.peak if now.account.peak > 0.0 else 1.0
    return _scaled_drawdown(depth, now)


@rule
def worst_drawdown(now: Snapshot) -> float:
    """Return the episode's worst fractional drawdown divided by 10 × (ATR / close), as an observation feature."""
    return _scaled_drawdown(now.account.worst_drawdown, now)


# Each name in `ACCOUNT_FEATURES` is a function above.
_account_values = side_by_side([globals()[name] for name in ACCOUNT_FEATURES], 0.0)


@rule
def _copy_features(features: Array, row: int, out: Array, start: int) -> None:
    """Copy one row of features into `out`, from `start` on."""
    source = features[index(row)]
    width = features.shape[1]
    done = 0
    # Eight loads and then eight stores become one vector move. A plain loop's set-up costs more than a row.
    while done + 8 <= width:
        i = index(done)
        o = index(start + done)
        a, b, c, d = source[i], source[i + 1], source[i + 2], source[i + 3]
        e, f, g, h = source[i + 4], source[i + 5], source[i + 6], source[i + 7]
        out[o], out[o + 1], out[o + 2], out[o + 3] = a, b, c, d
        out[o + 4], out[o + 5], out[o + 6], out[o + 7] = e, f, g, h
        done += 8
    for rest in range(width & 7):
        out[index(start + done + rest)] = source[index(done + rest)]


@rule
def observe(variant: Variant, market: Market, row: int, now: Snapshot, out: Array) -> None:
    """Write the observation at a row into `out`: a window of market features, account features and any forecast."""
    written = 0
    for window_row in range(row + 1 - now.rules.window, row + 1):
        _copy_features(market.features, window_row, out, written)
        written = index(written + market.features.shape[1])
    written = observe_account(variant, now, out, written)
    if market.forecast.size > 1:
        out[written] = market.forecast[row]


@rule
def observe_account(variant: Variant, now: Snapshot, out: Array, start: int) -> int:
    """Write account features, such as position and drawdown, into the observation `out` from index `start` on.

    `variant` says which features are included. Return the index after the last one written.
    """
    stop = start
    for bit, value in enumerate(_account_values(variant.features, now)):
        if variant.features >> bit & 1:
            out[stop] = value
            stop = index(stop + 1)
    return stop


@rule
def is_action(market: Market, rules: Rules, action: float) -> bool:
    """Return whether a number is in a single-symbol env's action space. NaN is not."""
    if rules.continuous:
        lowest = market.positions[0]
        highest = market.positions[1]
        slack = BOX_TOLERANCE * (highest - lowest)
        return lowest - slack <= action <= highest + slack
    return 0.0 <= action < market.positions.size and action == int(action)


@rule
def decode(market: Market, rules: Rules, action: float) -> float:
    """Return the target position for a valid action: a continuous action itself, or `market.positions[action]`."""
    return action if rules.continuous else market.positions[index(int(action))]

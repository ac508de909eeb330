"""Cuts a portfolio's weights to the bounds on single symbols, and to the limits on net weight, beta and gross weight.

Each weight is split in two. Its `fixed` part cannot be cut: it is a position that is left alone, or a positive
`min_weight`. The limits only ever shrink the `free` part toward 0. So they never open or reverse a position, and none
of them undoes the bounds or `max_gross`.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import rule, subroutine
from tradesim.engine.portfolio.weights import ROUNDING, bound_reached, clip_weight, gross_scale
from tradesim.engine.team import own_symbols, team_bits, team_max, team_sum
from tradesim.engine.types import Array, Limit, Market

BETA_ROUNDING = 1e-6  # Betas are stored in float32, so a smaller excess is not a real one.
MAX_ROUNDS = 32  # of cutting longs and shorts together. Each closes the most extreme positions on one side.
MIDDLE_MARGIN = 0.1  # keeps the middle beta this far from the extremes, as a fraction of the distance between them


class _Ramp(NamedTuple):
    """The betas at which a position starts to be cut, and at which it is cut at the full rate."""

    middle: float  # NaN if no long has a higher beta than any short
    high: float  # for longs
    low: float  # for shorts


@rule
def fit_exposures(
    market: Market, time_index: int, wanted: Array, scale: float, fixed: Array, free: Array
) -> tuple[int, float]:
    """Write into `free` what the limits leave of the weights `wanted` times `scale`, less their `fixed` parts.

    A symbol whose `wanted` weight is NaN gets no order. Return the `Limit` bits of the limits that acted, and the
    factor by which `max_gross` shrank the weights.
    """
    return cut_exposures(market, time_index, wanted, scale, fixed, free, True)


@subroutine
def cut_exposures(
    market: Market, time_index: int, wanted: Array, scale: float, fixed: Array, free: Array, both_sides: bool
) -> tuple[int, float]:
    """Do as `fit_exposures` does. Without `both_sides`, leave any beta that only cuts from both sides can remove."""
    past_max_weight = False
    past_min_weight = False
    fixed_gross = 0.0
    for symbol in own_symbols(market.rules.size):
        weight = wanted[symbol] * scale
        free_weight = 0.0
        if market.limits.members[time_index, symbol] and not math.isnan(weight):
            bound = bound_reached(weight, market.rules[symbol])
            past_max_weight |= bound == Limit.MAX_WEIGHT
            past_min_weight |= bound == Limit.MIN_WEIGHT
            free_weight = clip_weight(weight, market.rules[symbol]) - fixed[symbol]
        free[symbol] = free_weight
        fixed_gross += abs(fixed[symbol])
    fixed_gross = team_sum(fixed_gross)
    acted = team_bits(Limit.MAX_WEIGHT * past_max_weight + Limit.MIN_WEIGHT * past_min_weight)

    acted |= _limit_net(market, fixed, free)
    acted |= _limit_beta(market, time_index, fixed, free, both_sides)
    shrinkage = gross_scale(gross_of(market, free), fixed_gross, market.rules[0])
    if shrinkage < 1.0:
        acted |= Limit.MAX_GROSS
        scale_sides(market, free, shrinkage, shrinkage)
    if fixed_gross > 0.0:  # The fixed parts did not shrink with the rest, so the balance may have changed.
        acted |= _limit_beta(market, time_index, fixed, free, both_sides)
        acted |= _limit_net(market, fixed, free)
    return acted, shrinkage


@rule
def gross_of(market: Market, weights: Array) -> float:
    """Return the sum of the weights' sizes."""
    gross = 0.0
    for symbol in own_symbols(market.rules.size):
        gross += abs(weights[symbol])
    return team_sum(gross)


@rule
def scale_sides(market: Market, weights: Array, long_factor: float, short_factor: float) -> None:
    """Multiply the long weights by one factor and the short weights by the other, in place."""
    for symbol in own_symbols(market.rules.size):
        weights[symbol] *= long_factor if weights[symbol] > 0.0 else short_factor


@rule
def _fraction(part: float, whole: float) -> float:
    """Return `part / whole`, limited to the range from 0 to 1. It is 0 unless `whole` is positive."""
    return min(max(part / whole, 0.0), 1.0) if whole > 0.0 else 0.0


@rule
def _limit_net(market: Market, fixed: Array, free: Array) -> int:
    """Shrink the heavier side, long or short, until the net weight is within `max_net`. Return the bit if it acted."""
    max_net = market.limits.rules[0].max_net
    if max_net == math.inf:
        return 0
    longs = 0.0
    shorts = 0.0
    fixed_net = 0.0
    for symbol in own_symbols(market.rules.size):
        longs += max(free[symbol], 0.0)
        shorts += max(-free[symbol], 0.0)
        fixed_net += fixed[symbol]
    longs = team_sum(longs)
    shorts = team_sum(shorts)
    fixed_net = team_sum(fixed_net)
    net = fixed_net + longs - shorts
    if abs(net) <= max_net + ROUNDING:
        return 0
    if net > 0.0:
        scale_sides(market, free, _fraction(max_net + shorts - fixed_net, longs), 1.0)
    else:
        scale_sides(market, free, 1.0, _fraction(max_net + longs + fixed_net, shorts))
    return 0 | Limit.MAX_NET


@subroutine
def _limit_beta(market: Market, time_index: int, fixed: Array, free: Array, both_sides: bool) -> int:
    """Shrink positions until the portfolio's beta is within `max_beta`, and return the bit if that acted.

    The positions that add to the excess are shrunk in proportion, as far as `max_net` allows. Any excess that remains
    is removed from both sides together, if `both_sides` allows that.
    """
    limits = market.limits.rules[0]
    if limits.max_beta == math.inf:
        return 0
    betas = market.limits.betas[time_index]
    beta = 0.0
    net = 0.0
    for symbol in own_symbols(market.rules.size):
        beta += (fixed[symbol] + free[symbol]) * betas[symbol]
        net += fixed[symbol] + free[symbol]
    beta = team_sum(beta)
    net = team_sum(net)
    excess = abs(beta) - limits.max_beta
    if excess <= BETA_ROUNDING:
        return 0

    sign = math.copysign(1.0, beta)
    added_beta = 0.0
    added_net = 0.0
    for symbol in own_symbols(market.rules.size):
        if free[symbol] * sign * betas[symbol] > 0.0:
            added_beta += free[symbol] * sign * betas[symbol]
            added_net += free[symbol]
    added_beta = team_sum(added_beta)
    added_net = team_sum(added_net)
    cut = _fraction(excess, added_beta)
    net_room = limits.max_net + (net if added_net > 0.0 else -net)
    is_stopped = abs(added_net) > ROUNDING and cut * abs(added_net) > net_room
    if is_stopped:
        cut = _fraction(net_room, abs(added_net))
    for symbol in own_symbols(market.rules.size):
        if free[symbol] * sign * betas[symbol] > 0.0:
            free[symbol] *= 1.0 - cut
    if is_stopped and both_sides:
        _cut_both_sides(market, betas, sign, excess - cut * added_beta, free)
    return 0 | Limit.MAX_BETA


@rule
def _cut_both_sides(market: Market, betas: Array, sign: float, excess: float, free: Array) -> None:
    """Remove an `excess` of beta without changing the net weight. `sign` is that of the portfolio's beta.

    If the beta is too high, equal amounts are cut from the longs with high betas and from the shorts with low ones.
    When the most extreme positions on one side are used up, the cutting starts again among those that remain.
    """
    for _ in range(MAX_ROUNDS):
        ramp = _ramp_of(market, betas, sign, free)
        if math.isnan(ramp.middle):
            break
        longs = 0.0
        shorts = 0.0
        long_beta = 0.0
        short_beta = 0.0
        for symbol in own_symbols(market.rules.size):
            beta = sign * betas[symbol]
            exposed = free[symbol] * _cut_rate(ramp, free[symbol], beta)
            longs += max(exposed, 0.0)
            shorts += max(-exposed, 0.0)
            long_beta += max(exposed, 0.0) * beta
            short_beta += max(-exposed, 0.0) * beta
        longs = team_sum(longs)
        shorts = team_sum(shorts)
        beta_per_cut = team_sum(long_beta) / longs - team_sum(short_beta) / shorts
        cut = min(longs, shorts)
        cut *= _fraction(excess, cut * beta_per_cut)
        for symbol in own_symbols(market.rules.size):
            rate = _cut_rate(ramp, free[symbol], sign * betas[symbol])
            free[symbol] *= 1.0 - rate * cut / (longs if free[symbol] > 0.0 else shorts)
        excess -= cut * beta_per_cut
        if excess <= BETA_ROUNDING:
            return

    # No such cut is left, so every position shrinks.
    free_beta = 0.0
    for symbol in own_symbols(market.rules.size):
        free_beta += free[symbol] * sign * betas[symbol]
    kept = 1.0 - _fraction(excess, team_sum(free_beta))
    scale_sides(market, free, kept, kept)


@rule
def _cut_rate(ramp: _Ramp, weight: float, beta: float) -> float:
    """Return how much a position takes part in a cut, from 0 to 1.

    It changes gradually with the beta, so that a small change in a beta causes only a small trade.
    """
    if weight > 0.0:
        return _fraction(beta - ramp.middle, ramp.high - ramp.middle)
    return _fraction(ramp.middle - beta, ramp.middle - ramp.low)


@rule
def _ramp_of(market: Market, betas: Array, sign: float, free: Array) -> _Ramp:
    """Return the betas, times `sign`, that count as middling, high and low among these positions.

    They are the mean by size, and one standard deviation above and below it. They are moved if need be, so that some
    long has a high beta and some short has a low one.
    """
    gross = 0.0
    total = 0.0
    total_square = 0.0
    highest_long = -math.inf
    lowest_short = math.inf
    for symbol in own_symbols(market.rules.size):
        beta = sign * betas[symbol]
        gross += abs(free[symbol])
        total += abs(free[symbol]) * beta
        total_square += abs(free[symbol]) * beta * beta
        highest_long = max(highest_long, beta if free[symbol] > ROUNDING else -math.inf)
        lowest_short = min(lowest_short, beta if free[symbol] < -ROUNDING else math.inf)
    highest_long = team_max(highest_long)
    lowest_short = -team_max(-lowest_short)
    if highest_long <= lowest_short:
        return _Ramp(math.nan, math.nan, math.nan)

    gross = team_sum(gross)
    mean = team_sum(total) / gross
    deviation = math.sqrt(max(team_sum(total_square) / gross - mean * mean, BETA_ROUNDING * BETA_ROUNDING))
    margin = MIDDLE_MARGIN * (highest_long - lowest_short)
    middle = min(max(mean, lowest_short + margin), highest_long - margin)
    return _Ramp(middle, min(middle + deviation, highest_long), max(middle - deviation, lowest_short))

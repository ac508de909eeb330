"""Keeps a portfolio's trades at one rebalance within `max_turnover`, by going only part of the way to its new weights.

The way starts from the positions that are held, once they have been cut to the other limits. Those limits hold at both
of its ends, and so they hold wherever it stops.

The exception is a beta that `max_net` lets only cuts from both sides remove. If the longs' and the shorts' betas differ
little, or do not overlap, the smallest excess can cost the whole book. Such cuts are spread over several rebalances.
"""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.portfolio.limits.exposure import cut_exposures
from tradesim.engine.portfolio.weights import ROUNDING, weight_of_target
from tradesim.engine.sizing import changes_target
from tradesim.engine.team import own_symbols, team_sum
from tradesim.engine.types import Array, Limit, Market, Variant, Worksheet


@rule
def limit_turnover(variant: Variant, market: Market, time_index: int, sheet: Worksheet) -> int:
    """Move the weights in `sheet.free` back toward those held until they are in reach. Return the bits that acted."""
    max_turnover = market.limits.rules[0].max_turnover
    _skip_small_trades(variant, market, time_index, sheet)
    turnover = _turnover(market, sheet, sheet.free)
    if turnover <= max_turnover + ROUNDING:
        return 0

    forced = _cut_held(market, time_index, sheet, True)
    if forced <= max_turnover + ROUNDING:
        _go_part_way(market, sheet, max_turnover - forced)
        return 0 | Limit.MAX_TURNOVER

    acted = 0
    if forced < turnover:
        _go_part_way(market, sheet, 0.0)
        turnover = forced
        acted |= Limit.MAX_TURNOVER
    urgent = _cut_held(market, time_index, sheet, False)
    if turnover - urgent <= max_turnover:
        return acted | Limit.ABOVE_MAX_TURNOVER
    _go_part_way(market, sheet, max_turnover - urgent)
    acted = Limit.ABOVE_MAX_TURNOVER * (urgent > max_turnover + ROUNDING)
    return acted | Limit.MAX_TURNOVER | Limit.ABOVE_MAX_BETA


@rule
def _cut_held(market: Market, time_index: int, sheet: Worksheet, both_sides: bool) -> float:
    """Write into `sheet.start` what the other limits leave of the weights held, and return the turnover to there."""
    for symbol in own_symbols(market.rules.size):
        sheet.start[symbol] = math.nan if math.isnan(sheet.wanted[symbol]) else sheet.held[symbol]
    cut_exposures(market, time_index, sheet.start, 1.0, sheet.fixed, sheet.start, both_sides)
    return _turnover(market, sheet, sheet.start)


@rule
def _go_part_way(market: Market, sheet: Worksheet, allowed: float) -> None:
    """Replace `sheet.free` by the point on the way to it from `sheet.start` that the `allowed` turnover reaches."""
    _, _, free, _, start = sheet
    distance = 0.0
    for symbol in own_symbols(market.rules.size):
        distance += abs(free[symbol] - start[symbol])
    share = max(allowed, 0.0) / team_sum(distance)
    for symbol in own_symbols(market.rules.size):
        free[symbol] = start[symbol] + share * (free[symbol] - start[symbol])


@rule
def _turnover(market: Market, sheet: Worksheet, free: Array) -> float:
    """Return the purchases plus the sales that lead from the weights held to the fixed weights plus `free`."""
    turnover = 0.0
    for symbol in own_symbols(market.rules.size):
        if not math.isnan(sheet.wanted[symbol]):
            turnover += abs(sheet.fixed[symbol] + free[symbol] - sheet.held[symbol])
    return team_sum(turnover)


@rule
def _skip_small_trades(variant: Variant, market: Market, time_index: int, sheet: Worksheet) -> None:
    """Leave alone each symbol whose weight is within `no_trade_band` of its new weight.

    The band is applied here, to the whole distance. Applied to each order, it would block every step of a slow move.
    """
    band = market.limits.rules[0].no_trade_band
    if band == 0.0:
        return
    for symbol in own_symbols(market.rules.size):
        if not math.isnan(sheet.wanted[symbol]):
            row = index(market.rows[time_index, symbol])
            unit_weight = weight_of_target(variant, market, market.rules[symbol], time_index, row)
            if not changes_target(sheet.fixed[symbol] + sheet.free[symbol], sheet.held[symbol], band * unit_weight):
                sheet.wanted[symbol] = math.nan
                sheet.fixed[symbol] = sheet.held[symbol]
                sheet.free[symbol] = 0.0

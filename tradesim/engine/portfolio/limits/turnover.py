"""Keeps a portfolio's trades at one rebalance within `max_turnover`, by going only part of the way to its new weights.

The way starts from the positions that are held, once they have been cut to the other limits. Those limits hold at both
of its ends, and so they hold wherever it stops.
"""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.portfolio.limits.exposure import fit_exposures
from tradesim.engine.portfolio.weights import ROUNDING, weight_of_target
from tradesim.engine.sizing import changes_target
from tradesim.engine.team import own_symbols, team_sum
from tradesim.engine.types import Array, Limit, Market, Variant, Worksheet


@rule
def limit_turnover(variant: Variant, market: Market, time_index: int, sheet: Worksheet) -> int:
    """Move the weights in `sheet.free` back toward those held until they are in reach. Return the bits that acted."""
    wanted, fixed, free, held, start = sheet
    max_turnover = market.limits.rules[0].max_turnover
    _skip_small_trades(variant, market, time_index, sheet)
    turnover = _turnover(market, sheet, free)
    if turnover <= max_turnover + ROUNDING:
        return 0

    for symbol in own_symbols(market.rules.size):
        start[symbol] = math.nan if math.isnan(wanted[symbol]) else held[symbol]
    fit_exposures(market, time_index, start, 1.0, fixed, start)
    forced = _turnover(market, sheet, start)
    acted = Limit.ABOVE_MAX_TURNOVER * (forced > max_turnover + ROUNDING)
    if forced >= turnover:
        return acted

    distance = 0.0
    for symbol in own_symbols(market.rules.size):
        distance += abs(free[symbol] - start[symbol])
    share = max(max_turnover - forced, 0.0) / team_sum(distance)
    for symbol in own_symbols(market.rules.size):
        free[symbol] = start[symbol] + share * (free[symbol] - start[symbol])
    return acted | Limit.MAX_TURNOVER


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

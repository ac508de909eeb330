"""Estimates a panel's `RiskModel`. Each of its numbers depends only on a window of bars that had closed by then."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tradesim.market.panel import Panel
from tradesim.market.periods import HOUR_NS
from tradesim.market.risk.blocks import Blocks, block_numbers, refresh_blocks
from tradesim.market.risk.correlation import FIRST_CORRELATION, MAX_FACTORS, fit_factors
from tradesim.market.risk.model import FACTOR_GROUP, RiskModel
from tradesim.market.volatility import VOLATILITY_DAYS, is_enough_history, volatilities

MINUTE_VOLATILITY_DAYS = (7, 28)  # the volatility's windows, for bars shorter than an hour
WINDOW_BLOCKS = 312  # three years of daily bars
HALF_LIFE_BLOCKS = 104
MIN_BLOCKS = 16  # Correlations are not estimated from fewer.
ACTIVE_BLOCKS = 16  # A symbol whose price has not moved in this many of the latest blocks is left out of an estimate.

# An estimate from a window of more returns than this is slow, so it is kept for this many times as long.
LARGE_WINDOW = 30_000
LARGE_WINDOW_INTERVALS = 3

# The cautious guesses that stand in until there is an estimate.
FIRST_VOLATILITY = 1.0
NEW_SYMBOL_MARKUP = 1.5  # A new symbol's volatility is this many times the root mean square of the others'.

# The bounds on one symbol's ratio of realised to predicted variance, so that a bad price cannot affect all the others.
MIN_VARIANCE_RATIO = 0.5
MAX_VARIANCE_RATIO = 2.5

_MODELS: WeakKeyDictionary[Panel, RiskModel] = WeakKeyDictionary()


class Refresh(NamedTuple):
    """What is estimated from one window of blocks."""

    loadings: np.ndarray  # (symbols, factors)
    specific: np.ndarray  # (symbols,)
    calibration: float  # the ratio of the symbols' realised volatility to their predicted volatility
    is_active: np.ndarray  # (symbols,) whether the symbol took part in the estimate


def risk_model(panel: Panel) -> RiskModel:
    """Return the risk model of a panel, which is estimated when it is first asked for and then kept."""
    if panel not in _MODELS:
        _MODELS[panel] = _estimate(panel)
    return _MODELS[panel]


def has_risk_model(panel: Panel) -> bool:
    """Return whether the panel's risk model has been estimated already."""
    return panel in _MODELS


def is_enough_risk_history(times_ns: np.ndarray, close: np.ndarray, volume: np.ndarray, bar_ns: int) -> bool:
    """Return whether a symbol's bars reach back so far that no earlier one could change the risk model at the last."""
    block_starts = np.flatnonzero(np.diff(block_numbers(times_ns, bar_ns))) + 1
    # The extra interval allows for daily bars that are stamped a day off.
    needed_blocks = WINDOW_BLOCKS + (LARGE_WINDOW_INTERVALS + 1) * refresh_blocks(bar_ns)
    if len(block_starts) < needed_blocks:
        return False
    earlier = slice(block_starts[-needed_blocks])  # The window's first return needs a volatility.
    return is_enough_history(times_ns[earlier], close[earlier], volume[earlier], _volatility_days(bar_ns))


def _estimate(panel: Panel) -> RiskModel:
    """Return a new risk model of a panel. Before `panel.needed_from`, its correlations are guesses."""
    by_row = volatilities(panel, _volatility_days(panel.bar_ns))
    by_row[by_row == 0] = np.nan  # A price that has stood still says nothing about its risk.
    blocks = Blocks.of(panel, by_row)
    volatility = _latest_values(panel, by_row)

    window_stops, first_times, refresh = np.unique(
        _window_stops(blocks, refresh_blocks(panel.bar_ns)), return_index=True, return_inverse=True
    )
    stop_times = np.r_[first_times[1:], len(refresh)]
    factors = FACTOR_GROUP * math.ceil(min(len(panel.symbols), MAX_FACTORS) / FACTOR_GROUP)
    loadings = np.zeros((len(window_stops), len(panel.symbols), factors), np.float32)
    specific = np.empty(loadings.shape[:2], np.float32)

    for index, (window_stop, first, stop) in enumerate(zip(window_stops, first_times, stop_times, strict=True)):
        is_needed = panel.calendar.times[stop - 1] >= panel.needed_from
        fitted = _fit(blocks, window_stop if is_needed else 0)
        loadings[index, :, : fitted.loadings.shape[1]] = fitted.loadings
        specific[index] = fitted.specific
        in_force = volatility[first:stop]
        in_force *= fitted.calibration
        in_force[np.isnan(in_force)] = _new_symbol_volatility(in_force[0, fitted.is_active])

    model = RiskModel(volatility, refresh.astype(np.int32), loadings, specific)
    for array in model:
        array.flags.writeable = False
    return model


def _volatility_days(bar_ns: int) -> tuple[int, ...]:
    return MINUTE_VOLATILITY_DAYS if bar_ns < HOUR_NS else VOLATILITY_DAYS


def _window_stops(blocks: Blocks, interval: int) -> np.ndarray:
    """Return, for each time, the block before which the window of its correlations ends.

    A new window starts with each `interval` blocks on the clock, or less often if the window is large.
    """
    long_interval = LARGE_WINDOW_INTERVALS * interval
    stops = blocks.numbers.searchsorted(blocks.of_time // interval * interval)
    rare_stops = blocks.numbers.searchsorted(blocks.of_time // long_interval * long_interval)
    large_stops = [
        stop
        for stop in np.unique(rare_stops)
        if np.count_nonzero(_is_active(blocks, stop)) * min(stop, WINDOW_BLOCKS) > LARGE_WINDOW
    ]
    return np.where(np.isin(rare_stops, large_stops), rare_stops, stops)


def _is_active(blocks: Blocks, stop: int) -> np.ndarray:
    """Return whether each symbol's price moved in the last few blocks before `stop`."""
    return np.count_nonzero(blocks.returns[:, max(stop - ACTIVE_BLOCKS, 0) : stop], axis=1) > 0


def _fit(blocks: Blocks, stop: int) -> Refresh:
    """Return the estimates from the window of blocks before `stop`, or cautious guesses if it has too few returns."""
    window = slice(max(stop - WINDOW_BLOCKS, 0), stop)
    is_active = _is_active(blocks, stop)
    returns = blocks.returns[is_active, window]
    weights = 0.5 ** (np.arange(returns.shape[1])[::-1] / HALF_LIFE_BLOCKS)
    has_returns = returns.any(axis=0)
    if np.count_nonzero(has_returns) < MIN_BLOCKS:
        loadings = np.full((len(is_active), 1), np.sqrt(FIRST_CORRELATION))
        return Refresh(loadings, np.full(len(is_active), 1 - FIRST_CORRELATION), 1.0, is_active)

    active_loadings, active_specific = fit_factors(returns.compress(has_returns, axis=1), weights[has_returns])
    typical_loadings = active_loadings.mean(axis=0)  # for the symbols that are not listed yet, or are halted
    loadings = np.tile(typical_loadings, (len(is_active), 1))
    loadings[is_active] = active_loadings
    specific = np.full(len(is_active), 1 - typical_loadings @ typical_loadings)
    specific[is_active] = active_specific
    calibration = _calibration(blocks.surprises[is_active, window] @ weights, blocks.years[is_active, window] @ weights)
    return Refresh(loadings, specific, calibration, is_active)


def _calibration(surprises: np.ndarray, years: np.ndarray) -> float:
    """Return the ratio of realised to predicted volatility over all symbols, given each one's sums from `Blocks`.

    It is usually above 1. A position that is sized by a noisy estimate is largest just when the estimate is too low.
    """
    bounded = surprises.clip(MIN_VARIANCE_RATIO * years, MAX_VARIANCE_RATIO * years)
    return float(np.sqrt(bounded.sum() / years.sum())) if years.any() else 1.0


def _new_symbol_volatility(others: np.ndarray) -> float:
    """Return the volatility that is assumed for a symbol with too few returns, given the other symbols'."""
    known = others[~np.isnan(others)].astype(float)
    return NEW_SYMBOL_MARKUP * float(np.sqrt(np.square(known).mean())) if len(known) else FIRST_VOLATILITY


def _latest_values(panel: Panel, by_row: np.ndarray) -> np.ndarray:
    """Return a (times, symbols) table of the value at each symbol's latest row, with NaN before its first."""
    calendar = panel.calendar
    table = np.full((len(panel.symbols), len(calendar.times)), np.nan, np.float32)
    for line, rows in zip(table, panel.slices(), strict=True):
        indices = calendar.time_indices[rows]
        line[indices[0] :] = by_row[rows].repeat(np.diff(indices, append=len(line)))
    return np.ascontiguousarray(table.T)

"""Finds which symbols are in a portfolio's universe at each close, from what was known at that close."""

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market.calendar import delisting_rows
from tradesim.market.panel import Panel
from tradesim.market.periods import WEEK_NS

# Both windows cover at least a week, so that a market is not dropped for being shut overnight or on a holiday.
TRADED_VALUE_BARS = 60  # over which `universe_top` adds up the value traded
SILENT_BARS = 10  # A symbol that has had no bar for this long gives up its place among the most traded.
BLOCK_TIMES = 256  # that are ranked at once


def universe_table(panel: Panel, column: str | None, top: int | None, multipliers: np.ndarray) -> np.ndarray:
    """Return whether each symbol is in the universe at each time, as (times, symbols).

    A symbol must be true in `column` at its latest bar, if a column is named. Of those symbols, only the `top` with the
    most value traded are kept. `multipliers` has each symbol's money per point of price.
    """
    latest_rows = panel.calendar.latest_rows(panel, panel.bounds[:-1], patience=np.inf)
    is_inside = latest_rows >= 0
    if column is not None:
        is_inside &= (universe_flags(panel.frame, column) == 1)[latest_rows]
    if top is None:
        return is_inside

    calendar = panel.calendar
    is_inside &= calendar.time_indices[latest_rows] >= _window_starts(calendar.times, SILENT_BARS)[:, None]
    is_inside &= ~np.isin(np.arange(len(panel)), delisting_rows(panel))[latest_rows]
    return _largest(_traded_values(panel, multipliers) * is_inside, top)


def universe_flags(bars: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column of membership as 1, 0 and NaN for a blank. Raise `InputError` if it holds anything else."""
    if column not in bars or not pd.api.types.is_numeric_dtype(bars[column]):
        hint = suggest(column, [name for name in bars.columns if name != column]) or (
            " If the column is there, replace any other text in it, such as x. To trade a fixed list of symbols, use "
            "the setting symbol."
        )
        raise InputError(
            f"universe names {column!r}, and the bars have no such column of true and false, yes and no, or 1 and 0."
            f"{hint}"
        )
    flags = bars[column].to_numpy(np.float64, na_value=np.nan)
    is_other = (flags != 0) & (flags != 1) & ~np.isnan(flags)
    if is_other.any():
        bar = bars.iloc[is_other.argmax()]
        raise InputError(
            f"The universe column {column!r} is {bar[column]:g} for {bar['symbol']} at "
            f"{bar['timestamp']:%Y-%m-%d %H:%M:%S}. It may hold only true and false, yes and no, or 1 and 0."
        )
    return flags


def _window_starts(times_ns: np.ndarray, bars: int) -> np.ndarray:
    """Return the first time index of the window that ends at each time, and covers `bars` bars or a week if longer."""
    by_count = np.arange(len(times_ns)) + 1 - bars
    return np.minimum(by_count, times_ns.searchsorted(times_ns - WEEK_NS)).clip(min=0)


def _traded_values(panel: Panel, multipliers: np.ndarray) -> np.ndarray:
    """Return the money that changed hands in each symbol over the window that ends at each time."""
    values = panel.calendar.table(panel, np.abs(panel.column("close")) * panel.column("volume"))
    totals = np.zeros((len(values) + 1, values.shape[1]))
    np.cumsum(np.nan_to_num(values, copy=False), axis=0, out=totals[1:])
    in_window = totals[1:] - totals[_window_starts(panel.calendar.times, TRADED_VALUE_BARS)]
    # In float32, values that differ only by the rounding of earlier bars' sums are equal.
    return (in_window * multipliers).astype(np.float32)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the `count` largest positive values in each row. Among equal values, the first are taken."""
    is_largest = np.zeros(values.shape, bool)
    for start in range(0, len(values), BLOCK_TIMES):
        block = slice(start, start + BLOCK_TIMES)
        largest = np.argsort(-values[block], axis=1, kind="stable")[:, :count]
        np.put_along_axis(is_largest[block], largest, True, axis=1)
    return is_largest & (values > 0)

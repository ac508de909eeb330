"""Cross-sectional values, which compare a symbol with the others that have a bar at the same time."""

import numpy as np

from tradesim.market.panel import Panel
from tradesim.market.ranking import average_ranks


def cross_sectional_ranks(panel: Panel, values: np.ndarray) -> np.ndarray:
    """Return each row's rank among the symbols at its time, from −1 to 1. A NaN is not ranked, and gets 0."""
    table = panel.calendar.table(panel, values)
    ranks = average_ranks(table)
    scaled_ranks = (2 * ranks - 1) / _count_known(table) - 1
    return np.nan_to_num(panel.calendar.by_row(panel, scaled_ranks), copy=False)


def cross_sectional_deviations(panel: Panel, values: np.ndarray) -> np.ndarray:
    """Return each row's value less the mean over the symbols at its time. A row that is NaN is left out, and gets 0."""
    table = panel.calendar.table(panel, values)
    counts = _count_known(table)
    is_missing = np.isnan(table)
    table[is_missing] = 0
    table -= table.sum(axis=1, keepdims=True) / counts
    table[is_missing] = 0
    return np.nan_to_num(panel.calendar.by_row(panel, table), copy=False)


def _count_known(table: np.ndarray) -> np.ndarray:
    """Return how many symbols have a value at each time, and at least 1."""
    return np.count_nonzero(~np.isnan(table), axis=1, keepdims=True).clip(min=1)


def hedged_prices(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's open and close, divided by an equally weighted index of all the symbols.

    Their changes are what a position earns when it is hedged with the rest of the market.
    """
    close = panel.column("close")
    time_indices = panel.calendar.time_indices
    with np.errstate(all="ignore"):
        log_returns = np.log(close / np.roll(close, 1))
    log_returns[panel.bounds[:-1]] = np.nan
    known = np.isfinite(log_returns)

    counts = np.bincount(time_indices, known).clip(min=1)
    mean_returns = np.bincount(time_indices, np.where(known, log_returns, 0)) / counts
    index_at_close = np.exp(mean_returns.cumsum())
    index_at_open = np.r_[1, index_at_close]
    return panel.column("open") / index_at_open[time_indices], close / index_at_close[time_indices]

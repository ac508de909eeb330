"""Computes the bar features on a longer timeframe, using only the longer bars that have finished."""

import numpy as np

from tradesim.errors import InputError
from tradesim.market.indicators import WARM_UP, bar_features
from tradesim.market.intervals import bucket_bounds, show_length


def slow_features(
    times_ns: np.ndarray, ohlcv: list[np.ndarray], bar_ns: int, every: str, names: tuple[str, ...]
) -> tuple[dict[str, np.ndarray], int]:
    """Resample one symbol's bars of length `bar_ns` to the longer length `every`, and compute the features `names`.

    Return a dict of `slow_<name>` arrays, in which each original bar has the value of the last finished longer bar, and
    the index of the first original bar with enough history for valid values.
    """
    first_rows, finished = last_finished(times_ns, bar_ns, every)
    last_rows = np.r_[first_rows[1:], len(times_ns)] - 1
    open_, high, low, close, volume = ohlcv
    slow_bars = [
        open_[first_rows],
        np.maximum.reduceat(high, first_rows),
        np.minimum.reduceat(low, first_rows),
        close[last_rows],
        np.add.reduceat(volume, first_rows),
    ]
    for column in slow_bars:
        column.flags.writeable = False  # as a panel's columns are, so that the kernel is compiled once

    # The first slow bar may be cut short by the start of the data, but only its close is ever read.
    features, _ = bar_features(*slow_bars)
    latest = np.maximum(finished, 0)
    columns = {f"slow_{name}": features[name][latest] for name in names}
    return columns, int(finished.searchsorted(WARM_UP))


def last_finished(times_ns: np.ndarray, bar_ns: int, every: str) -> tuple[np.ndarray, np.ndarray]:
    """Group rows into longer bars of length `every`, and find which of those have finished by each row's close.

    Return the first row of each longer bar, and for each row the index of the last finished one, or −1 before any.
    """
    starts, ends = bucket_bounds(times_ns, every)
    if len(starts) and ends[0] - starts[0] <= bar_ns:
        raise InputError(f"slow_timeframe = {every!r} must be longer than the bars, {show_length(bar_ns)}.")
    begins_slow_bar = np.r_[True, starts[1:] != starts[:-1]]
    # Only the clock says that a row finishes its slow bar. It can say so too early, if the bars are shorter than
    # `bar_ns`. The later rows then begin a new slow bar, or they would leak into the finished one.
    finishes_slow_bar = times_ns + bar_ns >= ends
    begins_slow_bar[1:] |= finishes_slow_bar[:-1]
    current = np.cumsum(begins_slow_bar) - 1
    return np.flatnonzero(begins_slow_bar), current - 1 + finishes_slow_bar

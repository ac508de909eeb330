"""Chooses which bars of a long series to keep. Each one that is kept is a true bar, and nothing is averaged."""

import math
from collections.abc import Sequence

import numpy as np

MIN_MARGIN_BARS = 20  # that are kept on each side of a drawdown, where there is room
MAX_FALL_SHARE = 0.9  # of the room, which the worst drawdown may take if that keeps it whole


def extremes(values: np.ndarray, max_points: int) -> np.ndarray:
    """Return the indices of about `max_points` values that keep the series' shape.

    They are the first and the last, and the lowest and highest in each of a number of equal bins.
    """
    count = len(values)
    if count <= max_points:
        return np.arange(count)
    bin_count = max(max_points // 2 - 1, 1)
    width = math.ceil(count / bin_count)
    bins = np.concatenate([values, values[-1:].repeat(-count % width)]).reshape(-1, width)
    missing = np.isnan(bins)
    has_missing = missing.any()
    lowest = (np.where(missing, np.inf, bins) if has_missing else bins).argmin(axis=1)
    highest = (np.where(missing, -np.inf, bins) if has_missing else bins).argmax(axis=1)
    starts = np.arange(0, count, width)
    is_kept = np.zeros(count, bool)
    is_kept[np.concatenate([[0, count - 1], starts + lowest, starts + highest])] = True
    return is_kept.nonzero()[0]


def evenly(count: int, max_points: int) -> np.ndarray:
    """Return up to `max_points` evenly spaced indices into a series of this length, from its first to its last."""
    return np.linspace(0, count - 1, min(count, max_points)).round().astype(np.int64)


def bars_to_keep(series: Sequence[np.ndarray], traded: np.ndarray, fall: range, max_bars: int) -> np.ndarray:
    """Return the indices of about `max_bars` bars of some series that share their times, or of all if they fit.

    `fall`, the bars from the peak to the trough of the worst drawdown, is kept whole if it fits. Otherwise its last
    part gets half of the room. Of what is left, up to half goes to the bars `traded`, which had fills, and the rest to
    each series' highs and lows, to keep its shape. Where those coincide, the spare room lengthens the unbroken run.
    """
    count = len(series[0])
    if count <= max_bars:
        return np.arange(count)
    unbroken = _around(fall, count, max_bars)
    room = max_bars - len(unbroken)
    with_fills = traded[evenly(len(traded), room // 2)]
    points_for_each = (room - len(with_fills)) // len(series)
    is_kept = np.zeros(count, bool)
    is_kept[unbroken.start : unbroken.stop] = True
    is_kept[with_fills] = True
    for values in series:
        is_kept[extremes(values, points_for_each)] = True

    left_out = np.flatnonzero(~is_kept)
    spare = max(max_bars - (count - len(left_out)), 0)
    distances = np.maximum(fall.start - left_out, left_out - fall.stop)
    if unbroken.start > fall.start:  # The rest of the fall comes first, from its end backwards.
        distances = np.where(left_out < fall.stop, unbroken.start - left_out, count + left_out)
    is_kept[left_out[np.argsort(distances, kind="stable")[:spare]]] = True
    return np.flatnonzero(is_kept)


def _around(fall: range, count: int, max_bars: int) -> range:
    """Return a fall with a margin on each side or, if it would take nearly all of `max_bars`, its last part."""
    margin = min(max(len(fall) // 4, MIN_MARGIN_BARS), max_bars // 8)
    spare = int(MAX_FALL_SHARE * max_bars) - len(fall)
    if spare >= 0:
        margin = min(margin, spare // 4)
        return range(max(fall.start - margin, 0), min(fall.stop + margin, count))
    stop = min(fall.stop + margin, count)
    return range(max(stop - max_bars // 2, 0), stop)

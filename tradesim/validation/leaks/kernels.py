"""The compiled loops of the look-ahead detectors. Each works on groups of consecutive rows, and skips any NaN."""

import math

import numpy as np

from tradesim.compiler.jit import compiled, rule

MAX_Z_SCORE = 6.0


def pair_sums(x: np.ndarray, y: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return each group's count, Σx, Σy, Σx², Σy² and Σxy, as (6, groups), over the rows where both have a value.

    `bounds` has the row at which each group begins, and then the number of rows.
    """
    sums = np.empty((6, len(bounds) - 1))
    _fill_pair_sums(_read_only(x), _read_only(y), bounds, sums)
    return sums


def _read_only(values: np.ndarray) -> np.ndarray:
    """Return the values as contiguous read-only floats, since each kind of array would compile another kernel."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view


@compiled(_nrt=False, fastmath={"reassoc"})
def _fill_pair_sums(xs: np.ndarray, ys: np.ndarray, bounds: np.ndarray, sums: np.ndarray) -> None:
    """Write the result of `pair_sums` to `sums`."""
    for group in range(len(bounds) - 1):
        count = sum_x = sum_y = sum_xx = sum_yy = sum_xy = 0.0
        for row in range(np.uint64(bounds[group]), np.uint64(bounds[group + 1])):
            is_known = not math.isnan(xs[row] + ys[row])
            x = xs[row] if is_known else 0.0
            y = ys[row] if is_known else 0.0
            count += 1.0 if is_known else 0.0
            sum_x += x
            sum_y += y
            sum_xx += x * x
            sum_yy += y * y
            sum_xy += x * y
        totals = (count, sum_x, sum_y, sum_xx, sum_yy, sum_xy)
        for kind in range(len(totals)):
            sums[kind, group] = totals[kind]


@compiled(_nrt=False, fastmath={"reassoc"})
def standardise_groups(values: np.ndarray, bounds: np.ndarray) -> None:
    """Turn the values into clipped z-scores within each group, in place. A NaN or a constant group becomes 0."""
    for group in range(len(bounds) - 1):
        scores = values[bounds[group] : bounds[group + 1]]
        for _ in range(2):  # The second pass measures the deviation without the outliers.
            _centre(scores)
            _centre(scores)  # This takes off the first one's rounding error, so that a constant becomes exactly 0.
            _scale(scores)
        for row in range(len(scores)):
            scores[row] = 0.0 if math.isnan(scores[row]) else scores[row]


@rule
def _centre(values: np.ndarray) -> None:
    """Subtract the mean of the known values from each."""
    count = total = 0.0
    for row in range(len(values)):
        is_known = not math.isnan(values[row])
        count += 1.0 if is_known else 0.0
        total += values[row] if is_known else 0.0
    mean = total / count
    for row in range(len(values)):
        values[row] -= mean


@rule
def _scale(values: np.ndarray) -> None:
    """Divide centred values by their standard deviation, and clip them. If it is 0, they become NaN."""
    count = squares = 0.0
    for row in range(len(values)):
        is_known = not math.isnan(values[row])
        count += 1.0 if is_known else 0.0
        squares += values[row] * values[row] if is_known else 0.0
    scale = math.sqrt((count - 1) / squares)
    for row in range(len(values)):
        score = values[row] * scale
        score = -MAX_Z_SCORE if score < -MAX_Z_SCORE else score
        values[row] = MAX_Z_SCORE if score > MAX_Z_SCORE else score

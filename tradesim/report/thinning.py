"""Chooses which points of a long series to draw, so that the page stays small and the picture stays the same."""

import math

import numpy as np


def extremes(values: np.ndarray, max_points: int) -> np.ndarray:
    """Return the indices of about `max_points` values that keep the series' shape.

    They are the first and the last, and the lowest and highest in each of a number of equal bins.
    """
    count = len(values)
    if count <= max_points:
        return np.arange(count)
    bin_count = max(max_points // 2 - 1, 1)
    width = math.ceil(count / bin_count)
    bins = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
    missing = np.isnan(bins)
    lowest = np.where(missing, np.inf, bins).argmin(axis=1)
    highest = np.where(missing, -np.inf, bins).argmax(axis=1)
    starts = np.arange(0, count, width)
    return np.unique(np.r_[0, starts + lowest, starts + highest, count - 1])


def evenly(count: int, max_points: int) -> np.ndarray:
    """Return up to `max_points` evenly spaced indices into a series of this length, from its first to its last."""
    return np.linspace(0, count - 1, min(count, max_points)).round().astype(np.int64)

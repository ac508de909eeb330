"""Fewer points than a long history has, chosen so that its picture is the same."""

import numpy as np


def extremes(values: np.ndarray, most: int) -> np.ndarray:
    """The rows of the first and last value, and of the lowest and highest in each of `most / 2` stretches."""
    count = len(values)
    if count <= most:
        return np.arange(count)
    width = -(-count // max(most // 2 - 1, 1))
    stretches = np.pad(values, (0, -count % width), "edge").reshape(-1, width)
    missing, starts = np.isnan(stretches), np.arange(0, count, width)
    lowest, highest = np.where(missing, np.inf, stretches).argmin(1), np.where(missing, -np.inf, stretches).argmax(1)
    return np.unique(np.r_[0, starts + lowest, starts + highest, count - 1])


def evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)

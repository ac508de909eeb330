"""Computes recent means of the user's features, which show a slow signal that is hidden by noise or by a season.

Every window is summed afresh, so a value is the same to the bit however much history came before it.
"""

import numpy as np

from tradesim.market.feature_names import PER_RISK, STEADY

# Both are powers of two.
MEAN_BARS = 64
SIZE_BARS = 256


def smoothed(name: str, values: np.ndarray, volatility_unit: np.ndarray) -> np.ndarray:
    """Return the feature `name`, which has the prefix `steady_` or `per_risk_`, from one symbol's column `values`.

    `volatility_unit` is each bar's average true range, as a fraction of its close.
    """
    if name.startswith(PER_RISK):
        return _moving_mean(values / (100 * volatility_unit), MEAN_BARS)
    assert name.startswith(STEADY)
    size = np.sqrt(_moving_mean(np.square(values), SIZE_BARS))
    return _moving_mean(values, MEAN_BARS) / np.where(size > 0, size, 1)


def _moving_mean(values: np.ndarray, bars: int) -> np.ndarray:
    """Return the mean of the last `bars` values at each row, or of all the values so far if there are fewer."""
    sums = values.astype(np.float64)
    span = 1
    while span < bars:
        sums[span:] = sums[span:] + sums[:-span]
        span *= 2
    return sums / np.arange(1, len(sums) + 1).clip(max=bars)

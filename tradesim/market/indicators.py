"""The built-in market features. Each is causal, free of price scale, and reads a fixed number of bars.

Moves are measured in mean true ranges, not in logs, so zero and negative prices need no special case.
Every window is summed afresh, so a value is the same to the bit however much history came before it.
"""

import math

import numpy as np
import pandas as pd

from tradesim.compiler import threads
from tradesim.compiler.jit import compiled, rule
from tradesim.market.feature_names import BAR_FEATURES, TREND_FEATURES
from tradesim.market.periods import DAY_NS

WARM_UP = 64  # bars before the first complete row of features
FEATURE_LIMIT = 10.0  # features are clipped to this, either side of zero
TINY = 1e-300
_PIECE = 2**15  # bars that a thread takes at a time
Quarters = tuple[float, float, float, float]


@rule
def true_range(high: float, low: float, previous_close: float) -> float:
    return max(high, previous_close) - min(low, previous_close)


@rule
def price_fraction(size: float, close: float) -> float:
    """A range as a fraction of the price. The floor keeps still markets from dividing by nothing."""
    return min(max(size / max(abs(close), TINY), 1e-4), 1e6)


@rule
def _strided(values: np.ndarray, last: int, count: int) -> float:
    """The sum of every fourth value of a window, up to its last."""
    total = 0.0
    for i in range(np.uint64(last + 4 - count), np.uint64(last + 1), np.uint64(4)):
        total += values[i]
    return total


@rule
def _slid(sums: Quarters, values: np.ndarray, last: int, count: int) -> Quarters:
    """A window's four strided sums, from those of the window before. Three of them are the same."""
    return sums[1], sums[2], sums[3], _strided(values, last, count)


@rule
def _mean(sums: Quarters, count: int) -> float:
    return (sums[0] + sums[1] + sums[2] + sums[3]) / count


@rule
def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0.0 else 0.0


@rule
def _log_ratio(top: float, bottom: float) -> float:
    """ln(top / bottom), eased so that a top of zero gives −3."""
    return math.log(0.05 + 0.95 * top / bottom) if bottom > 0.0 else 0.0


@compiled(_nrt=False)
def _fill(ohlcv: tuple[np.ndarray, ...], ranges: np.ndarray, out: np.ndarray, scale: np.ndarray) -> None:
    open_, high, low, close, volume = ohlcv
    for t in range(1, close.size):
        ranges[t] = true_range(high[t], low[t], close[t - 1])
    top, bottom = -math.inf, math.inf
    r8 = r32 = r64 = c8 = c32 = v64 = (0.0, 0.0, 0.0, 0.0)
    for t in range(WARM_UP - 3, close.size):
        r8, r32, r64 = _slid(r8, ranges, t, 8), _slid(r32, ranges, t, 32), _slid(r64, ranges, t, 64)
        c8, c32, v64 = _slid(c8, close, t, 8), _slid(c32, close, t, 32), _slid(v64, volume, t, 64)
        if t < WARM_UP:
            continue
        unit, now = _mean(r32, 32), close[t]
        top, bottom = max(top, high[t]), min(bottom, low[t])
        if t == WARM_UP or high[t - 64] == top or low[t - 64] == bottom:  # an extreme has left the window
            top, bottom = high[t], low[t]
            for i in range(np.uint64(t - 63), np.uint64(t)):
                top, bottom = max(top, high[i]), min(bottom, low[i])
        scale[t] = price_fraction(unit, now)
        values = (
            _ratio(now - close[t - 1], unit),
            _ratio(now - close[t - 4], 2.0 * unit),
            _ratio(now - close[t - 16], 4.0 * unit),
            _ratio(now - close[t - 64], 8.0 * unit),
            _ratio(open_[t] - close[t - 1], unit),
            _log_ratio(high[t] - low[t], unit),
            _ratio((now - low[t]) - (high[t] - now), high[t] - low[t]),
            math.log(100.0 * scale[t]),
            _log_ratio(_mean(r8, 8), _mean(r64, 64)),
            _ratio(_mean(c8, 8) - _mean(c32, 32), 2.0 * unit),
            _ratio((now - bottom) - (top - now), top - bottom),
            _log_ratio(volume[t], _mean(v64, 64)),
        )
        for column in range(len(values)):
            out[t, column] = min(max(values[column], -FEATURE_LIMIT), FEATURE_LIMIT)


def bar_features(*ohlcv: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """One symbol's `BAR_FEATURES`, and the size of its ordinary move as a fraction of the price."""
    count = len(ohlcv[0])
    out, scale = np.zeros((count, len(BAR_FEATURES)), np.float32), np.ones(count)

    def fill(rows: slice) -> None:
        _fill(tuple(column[rows] for column in ohlcv), np.zeros(len(scale[rows])), out[rows], scale[rows])

    threads.for_each(fill, [slice(start, start + _PIECE + WARM_UP) for start in range(0, count, _PIECE)])
    return dict(zip(BAR_FEATURES, out.T, strict=True)), scale


@compiled(_nrt=False)
def _fill_trends(close: np.ndarray, scale: np.ndarray, means: np.ndarray, out: np.ndarray) -> None:
    """A window that would reach back past the first bar takes what there is, so these need no longer warm-up."""
    sums = (0.0, 0.0, 0.0, 0.0)
    for t in range(12, close.size):  # whole from 15 on
        sums = _slid(sums, close, t, 16)
        means[t] = _mean(sums, 16)
    for t in range(WARM_UP, close.size):
        unit, total, m32, m64, m128 = scale[t] * abs(close[t]), 0.0, 0.0, 0.0, 0.0
        for block in range(16):
            total += means[max(t - 16 * block, 15)]
            m32, m64 = total / 2 if block == 1 else m32, total / 4 if block == 3 else m64
            m128 = total / 8 if block == 7 else m128
        values = (
            _ratio(close[t] - close[max(t - 128, 0)], 11.0 * unit),
            _ratio(close[t] - close[max(t - 256, 0)], 16.0 * unit),
            _ratio(means[t] - m64, 3.0 * unit),
            _ratio(m32 - m128, 4.0 * unit),
            _ratio(m64 - total / 16, 6.0 * unit),
        )
        for column in range(len(values)):
            out[t, column] = min(max(values[column], -FEATURE_LIMIT), FEATURE_LIMIT)


def trend_features(close: np.ndarray, scale: np.ndarray) -> dict[str, np.ndarray]:
    out = np.zeros((len(close), len(TREND_FEATURES)), np.float32)
    _fill_trends(close, scale, np.zeros(len(close)), out)
    return dict(zip(TREND_FEATURES, out.T, strict=True))


def calendar_features(times_ns: np.ndarray) -> dict[str, np.ndarray]:
    """The bar's place in the UTC day and week, as points on a circle."""
    which, places = pd.factorize(times_ns % (7 * DAY_NS), size_hint=2**14)  # they repeat, and a sine is slow
    cycles = {"day": DAY_NS, "week": 7 * DAY_NS}
    return {
        f"{cycle}_{wave.__name__}": wave(places % length * (2 * np.pi / length)).astype(np.float32).take(which)
        for cycle, length in cycles.items()
        for wave in (np.sin, np.cos)
    }

"""The built-in market features. Each is causal, free of price scale, and reads the last `WARM_UP` bars only.

Moves are measured in mean true ranges, not in logs, so zero and negative prices need no special case.
Every window is summed afresh, so a value is the same to the bit however much history came before it.
"""

import math

import numpy as np

from tradesim.compiling import compiled, rule
from tradesim.market.feature_names import BAR_FEATURES
from tradesim.market.periods import DAY_NS

WARM_UP = 64  # bars before the first complete row of features
LIMIT = 10.0  # features are clipped to this, either side of zero
TINY = 1e-300


@rule
def true_range(high: float, low: float, previous_close: float) -> float:
    return max(high, previous_close) - min(low, previous_close)


@rule
def relative(size: float, close: float) -> float:
    """A range as a fraction of the price. The floor keeps still markets from dividing by nothing."""
    return min(max(size / max(abs(close), TINY), 1e-4), 1e6)


@rule
def _mean(values: np.ndarray, last: int, count: int) -> float:
    a = b = c = d = 0.0
    for i in range(np.uint64(last + 1 - count), np.uint64(last + 1), np.uint64(4)):
        a, b = a + values[i], b + values[i + np.uint64(1)]
        c, d = c + values[i + np.uint64(2)], d + values[i + np.uint64(3)]
    return (a + b + c + d) / count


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
    for t in range(WARM_UP, close.size):
        unit, now = _mean(ranges, t, 32), close[t]
        top, bottom = high[t], low[t]
        for i in range(np.uint64(t - 63), np.uint64(t)):
            top, bottom = max(top, high[i]), min(bottom, low[i])
        scale[t] = relative(unit, now)
        values = (
            _ratio(now - close[t - 1], unit),
            _ratio(now - close[t - 4], 2.0 * unit),
            _ratio(now - close[t - 16], 4.0 * unit),
            _ratio(now - close[t - 64], 8.0 * unit),
            _ratio(open_[t] - close[t - 1], unit),
            _log_ratio(high[t] - low[t], unit),
            _ratio((now - low[t]) - (high[t] - now), high[t] - low[t]),
            math.log(100.0 * scale[t]),
            _log_ratio(_mean(ranges, t, 8), _mean(ranges, t, 64)),
            _ratio(_mean(close, t, 8) - _mean(close, t, 32), 2.0 * unit),
            _ratio((now - bottom) - (top - now), top - bottom),
            _log_ratio(volume[t], _mean(volume, t, 64)),
        )
        for column in range(len(values)):
            out[t, column] = min(max(values[column], -LIMIT), LIMIT)


def bar_features(*ohlcv: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """One symbol's `BAR_FEATURES`, and the size of its ordinary move as a fraction of the price."""
    count = len(ohlcv[0])
    out, scale = np.zeros((count, len(BAR_FEATURES)), np.float32), np.ones(count)
    _fill(ohlcv, np.zeros(count), out, scale)
    return dict(zip(BAR_FEATURES, out.T, strict=True)), scale


def calendar_feature(name: str, times_ns: np.ndarray) -> np.ndarray:
    """The bar's place in the UTC day or week, as a point on a circle."""
    cycle, _, wave = name.partition("_")
    length = {"day": DAY_NS, "week": 7 * DAY_NS}[cycle]
    angle = (times_ns % length) * (2 * np.pi / length)
    return (np.sin if wave == "sin" else np.cos)(angle).astype(np.float32)

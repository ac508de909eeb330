"""Computes the built-in market features. Each is causal, does not depend on the price's scale, and has a fixed window.

Moves are measured in average true ranges and not in logs, so zero and negative prices need no special case.
Every window is summed afresh, so a value is the same to the bit however much history came before it.
"""

import math

import numpy as np
import pandas as pd

from tradesim.compiler import threads
from tradesim.compiler.jit import compiled, rule
from tradesim.market.feature_names import BAR_FEATURES, TREND_FEATURES
from tradesim.market.periods import DAY_NS, WEEK_NS

WARM_UP = 64  # bars before the first complete row of features
FEATURE_LIMIT = 10.0  # features are clipped to this, either side of zero
TINY = 1e-300  # a floor on divisors

MIN_PRICE_FRACTION = 1e-4
MAX_PRICE_FRACTION = 1e6
BARS_PER_TASK = 2**15  # that a thread takes at a time

# A window's sum is kept in four parts, each over every fourth value. When the window slides by one bar, three parts
# carry over, so only a quarter of it is added up again.
PartialSums = tuple[float, float, float, float]


@rule
def true_range(high: float, low: float, previous_close: float) -> float:
    """Return the bar's range, extended to the previous close."""
    return max(high, previous_close) - min(low, previous_close)


@rule
def price_fraction(size: float, close: float) -> float:
    """Return the price range `size` divided by |close|, clamped so that it is never 0, even if prices do not move."""
    return min(max(size / max(abs(close), TINY), MIN_PRICE_FRACTION), MAX_PRICE_FRACTION)


@rule
def _slide(sums: PartialSums, values: np.ndarray, last: int, window: int) -> PartialSums:
    """Advance a rolling sum by one bar, and return its four partial sums for the window that ends at index `last`.

    Each partial sum covers every fourth value. Three carry over from `sums`, and the fourth is computed afresh.
    """
    newest = 0.0
    for row in range(np.uint64(last + 4 - window), np.uint64(last + 1), np.uint64(4)):
        newest += values[row]
    return sums[1], sums[2], sums[3], newest


@rule
def _mean(sums: PartialSums, window: int) -> float:
    return (sums[0] + sums[1] + sums[2] + sums[3]) / window


@rule
def _ratio(numerator: float, denominator: float) -> float:
    """Return the ratio, or 0 if the denominator is not positive."""
    return numerator / denominator if denominator > 0.0 else 0.0


@rule
def _log_ratio(numerator: float, denominator: float) -> float:
    """Return the log of the ratio, with a soft floor so that a numerator of zero gives about −3."""
    return math.log(0.05 + 0.95 * numerator / denominator) if denominator > 0.0 else 0.0


@rule
def _location(price: float, low: float, high: float) -> float:
    """Return where a price lies in a range, from −1 at its low to 1 at its high."""
    return _ratio((price - low) - (high - price), high - low)


@rule
def _clipped(value: float) -> float:
    return min(max(value, -FEATURE_LIMIT), FEATURE_LIMIT)


@compiled(_nrt=False)
def _fill_bar_features(
    ohlcv: tuple[np.ndarray, ...], ranges: np.ndarray, out: np.ndarray, volatility_unit: np.ndarray
) -> None:
    """Write one symbol's features of up to 64 bars, such as returns, range and volume, into the columns of `out`.

    `volatility_unit` gets the average true range divided by the close, and nothing more is computed if `out` has no
    columns. `ranges` is scratch space.
    """
    open_, high, low, close, volume = ohlcv
    for t in range(1, close.size):
        ranges[t] = true_range(high[t], low[t], close[t - 1])

    channel_high = -math.inf
    channel_low = math.inf
    ranges_8 = ranges_32 = ranges_64 = closes_8 = closes_32 = volumes_64 = (0.0, 0.0, 0.0, 0.0)
    for t in range(WARM_UP - 3, close.size):  # Three slides before the first row fill the partial sums.
        price = close[t]
        ranges_32 = _slide(ranges_32, ranges, t, 32)
        atr = _mean(ranges_32, 32)
        if t >= WARM_UP:
            volatility_unit[t] = price_fraction(atr, price)
        if out.shape[1] == 0:
            continue

        ranges_8 = _slide(ranges_8, ranges, t, 8)
        ranges_64 = _slide(ranges_64, ranges, t, 64)
        closes_8 = _slide(closes_8, close, t, 8)
        closes_32 = _slide(closes_32, close, t, 32)
        volumes_64 = _slide(volumes_64, volume, t, 64)
        if t < WARM_UP:
            continue

        channel_high = max(channel_high, high[t])
        channel_low = min(channel_low, low[t])
        extreme_has_left = high[t - 64] == channel_high or low[t - 64] == channel_low
        if t == WARM_UP or extreme_has_left:
            channel_high = high[t]
            channel_low = low[t]
            for row in range(np.uint64(t - 63), np.uint64(t)):
                channel_high = max(channel_high, high[row])
                channel_low = min(channel_low, low[row])

        values = (
            _ratio(price - close[t - 1], atr),  # return_1
            _ratio(price - close[t - 4], 2.0 * atr),  # return_4
            _ratio(price - close[t - 16], 4.0 * atr),  # return_16
            _ratio(price - close[t - 64], 8.0 * atr),  # return_64
            _ratio(open_[t] - close[t - 1], atr),  # gap
            _log_ratio(high[t] - low[t], atr),  # range
            _location(price, low[t], high[t]),  # close_location
            math.log(100.0 * volatility_unit[t]),  # volatility
            _log_ratio(_mean(ranges_8, 8), _mean(ranges_64, 64)),  # volatility_change
            _ratio(_mean(closes_8, 8) - _mean(closes_32, 32), 2.0 * atr),  # trend
            _location(price, channel_low, channel_high),  # channel
            _log_ratio(volume[t], _mean(volumes_64, 64)),  # volume
        )
        for column in range(len(values)):
            out[t, column] = _clipped(values[column])


def bar_features(*ohlcv: np.ndarray, wanted: bool = True) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return one symbol's built-in bar features by name, and its average true range as a fraction of the price.

    If the features are not `wanted`, none is computed, which is several times as fast.
    """
    count = len(ohlcv[0])
    names = BAR_FEATURES if wanted else ()
    out = np.zeros((count, len(names)), np.float32)
    volatility_unit = np.ones(count)

    def fill(rows: slice) -> None:
        ranges = np.zeros(len(out[rows]))
        _fill_bar_features(tuple(column[rows] for column in ohlcv), ranges, out[rows], volatility_unit[rows])

    tasks = [slice(start, start + BARS_PER_TASK + WARM_UP) for start in range(0, count, BARS_PER_TASK)]
    threads.for_each(fill, tasks)
    return dict(zip(names, out.T, strict=True)), volatility_unit


@rule
def _moving_average(means_16: np.ndarray, t: int, window: int) -> float:
    """Return the mean close over the `window` bars that end at bar `t`, where `window` is a multiple of 16.

    `means_16` is the 16-bar moving average of the close.
    """
    blocks = window // 16
    total = 0.0
    for block in range(blocks):
        total += means_16[max(t - 16 * block, 15)]
    return total / blocks


@compiled(_nrt=False)
def _fill_trend_features(close: np.ndarray, volatility_unit: np.ndarray, means_16: np.ndarray, out: np.ndarray) -> None:
    """Write one symbol's 128- and 256-bar returns and its moving-average crossovers into the columns of `out`.

    `volatility_unit` is the average true range over the close, which scales them. `means_16` is scratch space. A window
    that would reach back past the first bar is shortened, so these need no more warm-up than the other features.
    """
    sums = (0.0, 0.0, 0.0, 0.0)
    for t in range(12, close.size):  # The means are complete from bar 15 on.
        sums = _slide(sums, close, t, 16)
        means_16[t] = _mean(sums, 16)

    for t in range(WARM_UP, close.size):
        atr = volatility_unit[t] * abs(close[t])
        mean_32 = _moving_average(means_16, t, 32)
        mean_64 = _moving_average(means_16, t, 64)
        mean_128 = _moving_average(means_16, t, 128)
        mean_256 = _moving_average(means_16, t, 256)
        values = (
            _ratio(close[t] - close[max(t - 128, 0)], 11.0 * atr),  # return_128
            _ratio(close[t] - close[max(t - 256, 0)], 16.0 * atr),  # return_256
            _ratio(means_16[t] - mean_64, 3.0 * atr),  # trend_64
            _ratio(mean_32 - mean_128, 4.0 * atr),  # trend_128
            _ratio(mean_64 - mean_256, 6.0 * atr),  # trend_256
        )
        for column in range(len(values)):
            out[t, column] = _clipped(values[column])


def trend_features(close: np.ndarray, volatility_unit: np.ndarray) -> dict[str, np.ndarray]:
    """Return one symbol's 128- and 256-bar returns and its moving-average crossovers, by feature name.

    They are scaled by `volatility_unit`, which is each bar's average true range as a fraction of its close.
    """
    out = np.zeros((len(close), len(TREND_FEATURES)), np.float32)
    _fill_trend_features(close, volatility_unit, np.zeros(len(close)), out)
    return dict(zip(TREND_FEATURES, out.T, strict=True))


def calendar_features(times_ns: np.ndarray) -> dict[str, np.ndarray]:
    """Return the sine and cosine of each bar's time of day and time of week, in UTC."""
    # A sine is slow and the times of the week repeat, so each is computed once.
    codes, times_of_week = pd.factorize(times_ns % WEEK_NS, size_hint=2**14)
    features = {}
    for cycle, length_ns in (("day", DAY_NS), ("week", WEEK_NS)):
        angles = times_of_week % length_ns * (2 * np.pi / length_ns)
        features[f"{cycle}_sin"] = np.sin(angles).astype(np.float32).take(codes)
        features[f"{cycle}_cos"] = np.cos(angles).astype(np.float32).take(codes)
    return features

"""Estimates the volatility by which positions are sized. Time in which a symbol did not trade is left out."""

import numpy as np

from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, YEAR_NS

VOLATILITY_DAYS = (28, 112)  # The estimate averages the variances over these two windows.
VOLATILITY_BARS = 20  # the fewest returns in a window
MAX_STALE_BARS = 5  # unchanged closes in a row without a new volume; any more are taken for a halt
# A gap between bars is a suspension if it is longer than these days, and than this many of the usual gaps.
SUSPENSION_DAYS = 10
SUSPENSION_GAPS = 4
FIXED_POINT_SCALE = 2.0**52


def volatilities(panel: Panel, windows: tuple[int, ...] = VOLATILITY_DAYS) -> np.ndarray:
    """Return the yearly volatility at each row's close, or NaN until its symbol has enough returns.

    The estimate averages the variances over the `windows`, whose lengths are in days.
    """
    close = panel.column("close")
    volume = panel.column("volume")
    estimates = np.empty(len(panel))
    times = None
    for rows in panel.slices():
        traded = ~(panel.halted[rows] | _is_stale(close[rows], volume[rows]))
        if times is None or not np.array_equal(times, panel.times[rows][traded]):  # Most symbols have the same times.
            times = panel.times[rows][traded]
            clock = _without_suspensions(times)
            spans = [_window_spans(clock, days) for days in windows]
        estimate = _yearly_volatility(close[rows][traded], spans)
        estimates[rows] = estimate if len(estimate) == len(traded) else estimate[traded.cumsum() - 1]
    return estimates


def is_enough_history(
    times_ns: np.ndarray, close: np.ndarray, volume: np.ndarray, windows: tuple[int, ...] = VOLATILITY_DAYS
) -> bool:
    """Return whether these bars reach back far enough that no earlier one could change the last volatility estimate."""
    clock = _without_suspensions(times_ns[_has_traded(close, volume)])[VOLATILITY_BARS:]
    return len(clock) > VOLATILITY_BARS and clock[-1] - clock[0] > max(windows) * DAY_NS


def bar_returns(close: np.ndarray) -> np.ndarray:
    """Return the simple return up to each of a symbol's closes, cut to ±100%. The first is 0."""
    returns = np.zeros(len(close))
    with np.errstate(all="ignore"):
        np.divide(close[1:] - close[:-1], close[:-1], out=returns[1:])
    returns[np.isnan(returns)] = 0
    return np.minimum(np.maximum(returns, -1), 1)


def _has_traded(close: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """Return whether each bar has a new close or a new volume. A row that was filled forward has neither."""
    has_traded = np.ones(len(close), bool)
    has_traded[1:] = ((volume[1:] > 0) & (volume[1:] != volume[:-1])) | (close[1:] != close[:-1])
    return has_traded


def _is_stale(close: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """Return a mask of the bars whose close and volume have been unchanged so long that they must be forward-filled."""
    has_traded = _has_traded(close, volume)
    if has_traded.all():
        return ~has_traded
    rows = np.arange(len(close))
    last_trade = np.maximum.accumulate(rows * has_traded)
    return rows - last_trade > MAX_STALE_BARS


def _without_suspensions(times_ns: np.ndarray) -> np.ndarray:
    """Return the timestamps with each long trading suspension shortened to the usual time between bars.

    Otherwise the time without returns would lower the volatility estimate.
    """
    gaps = np.zeros_like(times_ns)
    gaps[1:] = times_ns[1:] - times_ns[:-1]
    skipped = np.zeros_like(gaps)
    for row in np.flatnonzero(gaps > SUSPENSION_DAYS * DAY_NS):
        earlier = gaps[max(row - VOLATILITY_BARS, 1) : row]
        usual = int(np.median(earlier)) if len(earlier) else gaps[row]
        if gaps[row] > SUSPENSION_GAPS * usual:
            skipped[row] = gaps[row] - usual
    return times_ns - skipped.cumsum()


def _window_spans(times_ns: np.ndarray, days: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row at which each close's trailing window of this many days starts, and that window's years."""
    rows = np.arange(len(times_ns))
    starts = np.minimum(times_ns.searchsorted(times_ns - days * DAY_NS), rows - VOLATILITY_BARS)
    starts[:VOLATILITY_BARS] = 0
    return starts, np.maximum(times_ns - times_ns[starts], 1) / YEAR_NS


def _yearly_volatility(close: np.ndarray, spans: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the annualised volatility at each close, from sums of squared returns over the `spans` of some windows."""
    returns = bar_returns(close)
    # Whole numbers add up exactly, so a window's sum is the same however much came before it, even if they wrap round.
    sums = (np.square(returns) * FIXED_POINT_SCALE).astype(np.uint64).cumsum()
    variance = np.zeros(len(close))
    variance[:VOLATILITY_BARS] = np.nan
    for starts, years in spans:
        variance += (sums - sums[starts]) / FIXED_POINT_SCALE / years / len(spans)
    return np.sqrt(variance)

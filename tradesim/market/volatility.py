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
    estimates = []
    for rows in panel.slices():
        traded = ~(panel.halted[rows] | _is_stale(close[rows], volume[rows]))
        estimate = _yearly_volatility(_without_suspensions(panel.times[rows][traded]), close[rows][traded], windows)
        estimates.append(estimate[traded.cumsum() - 1])
    return np.concatenate(estimates)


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
    rows = np.arange(len(close))
    last_trade = np.maximum.accumulate(rows * _has_traded(close, volume))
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


def _yearly_volatility(times_ns: np.ndarray, close: np.ndarray, windows: tuple[int, ...]) -> np.ndarray:
    """Return the annualised volatility at each close, from trailing sums of squared returns over the time elapsed."""
    returns = bar_returns(close)
    # Whole numbers add up exactly, so a window's sum is the same however much came before it, even if they wrap round.
    sums = (np.square(returns) * FIXED_POINT_SCALE).astype(np.uint64).cumsum()
    rows = np.arange(len(close))
    variance = np.where(rows < VOLATILITY_BARS, np.nan, 0)
    for days in windows:
        starts = np.minimum(times_ns.searchsorted(times_ns - days * DAY_NS), rows - VOLATILITY_BARS)
        starts[:VOLATILITY_BARS] = 0
        years = np.maximum(times_ns - times_ns[starts], 1) / YEAR_NS
        variance += (sums - sums[starts]) / FIXED_POINT_SCALE / years / len(windows)
    return np.sqrt(variance)

"""Which bars a policy should not take new risk on."""

import numpy as np

from tradesim.market.features import OHLCV
from tradesim.market.periods import DAY_NS
from tradesim_agents.online.book.history import Series

SLACK_NS = 2 * 3600 * 10**9
LEARNING_NS = 8 * DAY_NS  # until a weekend has surely been seen, any gap may be an ordinary closing
MEMORY_NS = 35 * DAY_NS


def stale(series: Series, rows: range, bar_ns: int, bars: int) -> np.ndarray:
    """For each of these rows, judged by earlier rows alone."""
    if not bars:
        return np.zeros(len(rows), bool)
    return _repeated(series.values, rows, bars) | _after_outage(series.times[: rows.stop], rows, bar_ns, bars)


def _repeated(values: np.ndarray, rows: range, bars: int) -> np.ndarray:
    """A feed that has stuck sends the same prices and volume again and again."""
    start = max(rows.start - bars, 0)
    recent = values[start : rows.stop, : len(OHLCV)]
    at = np.arange(len(recent))
    changed = np.r_[True, (recent[1:] != recent[:-1]).any(axis=1)]
    return (at - np.maximum.accumulate(at * changed) >= bars)[rows.start - start :]


def _after_outage(times: np.ndarray, rows: range, bar_ns: int, factor: int) -> np.ndarray:
    """A market reopens at the same time of day, give or take summer time and holidays. So a gap is ordinary unless
    it is far longer than every recent one that ended at about that hour."""
    start = max(int(times.searchsorted(times[rows.start] - MEMORY_NS)) - 1, 0)
    steps = np.diff(times[start:], prepend=times[start])
    gaps = np.flatnonzero(steps > bar_ns)
    ends, lengths, outage = times[start + gaps], steps[gaps], np.zeros(len(rows), bool)
    for at in np.flatnonzero((start + gaps >= rows.start) & (lengths / factor > bar_ns)):
        earlier = slice(ends.searchsorted(ends[at] - MEMORY_NS), at)
        same_hour = (ends[at] - ends[earlier] + SLACK_NS) % DAY_NS <= 2 * SLACK_NS
        usual = lengths[earlier][same_hour].max(initial=bar_ns)
        learned = ends[at] - lengths[at] - times[0] >= LEARNING_NS
        outage[start + gaps[at] - rows.start] = learned and lengths[at] / factor > usual
    return outage

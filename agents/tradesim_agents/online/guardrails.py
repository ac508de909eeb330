"""The guardrails: limits on position size, daily loss and stale bars, applied to every target position."""

import math
import time

import numpy as np

from tradesim.compiler import rule
from tradesim.market import DAY_NS, OHLCV
from tradesim_agents.online.history import Series
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.types import Guard, Row

SAME_HOUR_NS = 2 * 3600 * 10**9  # gaps that end this near to the same time of day are compared
FIRST_WEEK_NS = 8 * DAY_NS  # until a weekend has surely been seen, any gap may be an ordinary closing
GAP_MEMORY_NS = 35 * DAY_NS


@rule
def track_day(status: Row, time_ns: int, equity: float) -> None:
    """If `time_ns` is in a new UTC day, note `equity` as the day's opening equity and lift any daily-loss halt.

    `equity` is the account's equity before the bar at that time.
    """
    day = time_ns // DAY_NS
    if day != status.day:
        status.day = day
        status.day_equity = equity
        status.halted = 0


@rule
def check_account(status: Row, equity: float, limits: Row) -> Guard:
    """Return the guardrail that forces the whole account flat, or `Guard.NONE`.

    If the daily loss limit is breached, also mark the account's `status` as halted for the rest of the UTC day.
    """
    if limits.daily_loss > 0.0 and equity <= status.day_equity * (1 - limits.daily_loss):
        status.halted = 1
    if status.ended:
        return Guard.ENDED
    if status.halted and limits.daily_loss > 0.0:
        return Guard.DAILY_LOSS
    return Guard.NONE


@rule
def limit_target(
    target: float, current: float, is_stale: bool, account_guard: Guard, limits: Row
) -> tuple[float, Guard]:
    """Return one symbol's target position after the guardrails have limited it, and the last guardrail that acted.

    `current` is the target position now held, and `account_guard` comes from `check_account`. On a stale bar a position
    may be kept or cut, but not opened, enlarged or reversed.
    """
    if account_guard != Guard.NONE:
        return 0.0, account_guard
    guard = Guard.NONE
    if abs(target) > limits.max_position:
        target = math.copysign(limits.max_position, target)
        guard = Guard.MAX_POSITION
    if is_stale:
        target = min(max(target, min(current, 0.0)), max(current, 0.0))
        guard = Guard.STALE
    return target, guard


def find_stale_bars(series: Series, rows: range, bar_ns: int, settings: OnlineSettings) -> np.ndarray:
    """Return, for each of these rows, whether its bar is too doubtful to take new risk on.

    A bar is stale if it repeats those before it, ends an outage, or arrives late. No later bar is looked at.
    """
    stale = np.zeros(len(rows), bool)
    stale_bars = settings.guard.stale_bars
    if stale_bars:
        stale |= _is_repeated(series.values, rows, stale_bars)
        stale |= _ends_outage(series.times[: rows.stop], rows, bar_ns, stale_bars)
    if settings.follow and settings.guard.max_delay_seconds:
        close_seconds = (series.times[rows.start : rows.stop] + bar_ns) / 1e9
        stale |= time.time() - close_seconds > settings.guard.max_delay_seconds
    return stale


def _is_repeated(values: np.ndarray, rows: range, repeats: int) -> np.ndarray:
    """Return whether each row has the prices and volume of the `repeats` rows before it, as in a stuck feed."""
    start = max(rows.start - repeats, 0)
    recent = values[start : rows.stop, : len(OHLCV)]
    places = np.arange(len(recent))
    has_changed = np.r_[True, (recent[1:] != recent[:-1]).any(axis=1)]
    since_change = places - np.maximum.accumulate(places * has_changed)
    return since_change[rows.start - start :] >= repeats


def _ends_outage(times: np.ndarray, rows: range, bar_ns: int, factor: int) -> np.ndarray:
    """Return, for each row, whether its bar is the first after a feed outage.

    An outage is a gap over `factor` times as long as any recent gap that ended at about the same time of day. Nights
    and weekends are not outages, since a market reopens at the same hour, give or take summer time.
    """
    start = max(int(times.searchsorted(times[rows.start] - GAP_MEMORY_NS)) - 1, 0)
    intervals = np.diff(times[start:], prepend=times[start])
    after_gap = np.flatnonzero(intervals > bar_ns)
    gap_rows = start + after_gap
    gap_ends = times[gap_rows]
    gap_lengths = intervals[after_gap]

    ends_outage = np.zeros(len(rows), bool)
    for gap in np.flatnonzero((gap_rows >= rows.start) & (gap_lengths / factor > bar_ns)):
        end = gap_ends[gap]
        earlier = slice(gap_ends.searchsorted(end - GAP_MEMORY_NS), gap)
        at_same_hour = (end - gap_ends[earlier] + SAME_HOUR_NS) % DAY_NS <= 2 * SAME_HOUR_NS
        usual_length = gap_lengths[earlier][at_same_hour].max(initial=bar_ns)
        after_first_week = end - gap_lengths[gap] - times[0] >= FIRST_WEEK_NS
        ends_outage[gap_rows[gap] - rows.start] = after_first_week and gap_lengths[gap] / factor > usual_length
    return ends_outage

"""Finds the bars at whose close a portfolio rebalances. Only the clock and earlier bars decide, never a later bar."""

import numpy as np

from tradesim.market.panel import Panel
from tradesim.market.periods import (
    DAY_NS,
    MIN_DAILY_NS,
    MIN_MONTHLY_NS,
    MIN_WEEKLY_NS,
    WEEK_NS,
    most_common,
    period_numbers,
    wall_clock,
    weekdays,
)
from tradesim.market.schedule_settings import Schedule

MONTH_NS = 30 * DAY_NS
PATTERN_WEEKS = 3  # the past weeks that show on which days, and at which hours, the market trades
UNIT_NS = {"d": DAY_NS, "w": WEEK_NS, "mo": MONTH_NS}


def rebalances(panel: Panel, schedule: Schedule) -> np.ndarray:
    """Return whether the portfolio rebalances at each time of the panel's calendar."""
    periods = period_numbers(panel.calendar.days, UNIT_NS[schedule.unit]) // schedule.length
    is_first = np.diff(periods, prepend=periods[0]) != 0
    if not schedule.at_end:
        return is_first
    ends = ((periods + 1) * schedule.length).astype("M8[M]").astype("M8[ns]").view(np.int64)
    seems_last = ~_more_bars_expected(panel, ends)
    follows_last = np.r_[False, seems_last[:-1]]
    # A holiday can end a period without warning. Its rebalance then falls on the next bar.
    overdue = is_first & ~follows_last
    repeated = ~is_first & follows_last
    return (seems_last & ~repeated) | overdue


def _local_clock(panel: Panel) -> np.ndarray:
    """Return the calendar's times as local times, or as local dates for daily and slower bars, in nanoseconds."""
    calendar = panel.calendar
    return calendar.days * DAY_NS if panel.is_daily else wall_clock(calendar.times, panel.zone)


def _more_bars_expected(panel: Panel, ends: np.ndarray) -> np.ndarray:
    """Return, for each bar time, whether another bar is expected before its rebalancing period ends at `ends`.

    To avoid look-ahead, this is predicted from the same weekdays and hours of earlier weeks.
    """
    clock = np.maximum.accumulate(_local_clock(panel))
    if panel.bar_ns >= MIN_MONTHLY_NS:
        return ends - clock > 31 * DAY_NS
    expected = clock - WEEK_NS < clock[0]  # there is no past week to go by
    for weeks in range(1, PATTERN_WEEKS + 1):
        back = weeks * WEEK_NS
        expected |= clock.searchsorted(ends - back) > clock.searchsorted(clock - back, "right")
    return expected & (clock + panel.bar_ns < ends)


def rebalances_every(panel: Panel, anchor_ns: int, bars: int) -> np.ndarray:
    """Return whether the portfolio rebalances at each bar time, if it does so every `bars` bars from `anchor_ns`.

    If the data starts after `anchor_ns`, bars are counted from the usual trading weekdays and hours, with holidays
    treated as trading days. That keeps the schedule the same when old bars are dropped from the data.
    """
    times = panel.calendar.times
    if times[0] <= anchor_ns:
        return (np.arange(len(times)) - times.searchsorted(anchor_ns)) % bars == 0
    clock = _local_clock(panel)
    anchor = wall_clock(np.array([anchor_ns]), panel.zone)
    if panel.is_daily:  # a date need not begin at the stamp's local midnight
        anchor = anchor + clock[-1] - wall_clock(times[-1:], panel.zone) + DAY_NS // 2
    numbers = _numbered_by_clock(np.r_[anchor, clock], panel.bar_ns)
    return np.diff((numbers - numbers[0]) // bars) != 0


def _numbered_by_clock(clock: np.ndarray, bar_ns: int) -> np.ndarray:
    """Return an estimate of the number of bars from 1970 to each local time in `clock`, ignoring holidays.

    The market's usual weekdays and hours are inferred from `clock[1:]`. `clock[0]` need not be the time of a bar.
    """
    days, times_of_day = np.divmod(clock, DAY_NS)
    if bar_ns >= MIN_WEEKLY_NS:
        return period_numbers(days, bar_ns)
    traded_weekdays = np.bincount(weekdays(days[1:]), minlength=7)
    weekmask = traded_weekdays > traded_weekdays.max() / 4
    dates, counts = np.unique(days[1:], return_counts=True)
    bars_a_day = most_common(counts) or 1
    round_the_clock = bars_a_day > 1 and bars_a_day * bar_ns >= MIN_DAILY_NS
    if round_the_clock or len(dates) < 4:
        return clock // bar_ns
    if dates[-1] - dates[0] < 7 * PATTERN_WEEKS:  # too few weeks to tell a holiday from a weekend
        weekmask[:5] = True
    trading_days = np.busday_count(np.datetime64(0, "D"), days.astype("M8[D]"), weekmask.tolist())
    usual_day = times_of_day[1:][days[1:] == dates[counts == bars_a_day][-1]]
    return trading_days * bars_a_day + (usual_day.searchsorted(times_of_day, "right") - 1).clip(min=0)

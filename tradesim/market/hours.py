"""Finds the trading session in which each bar opens, from the clock and an exchange's calendar.

The prices are never consulted, so a session's end is known in advance.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market.hours_settings import HoursSettings, read_session
from tradesim.market.periods import DAY_NS, MINUTE_NS, stamp
from tradesim.market.settings import find_zone

MARGIN_DAYS = 2  # a bar's session may open or end this far from the bar's date in UTC


class Sessions(NamedTuple):
    """The trading session of each bar, with times in nanoseconds. A session is one trading day, with any breaks."""

    opens: np.ndarray  # when it opened; 0 between sessions
    ends: np.ndarray  # when it is due to end; 0 between sessions
    resumed: np.ndarray  # the session's open, or the end of its latest break
    outside: np.ndarray  # whether the market is closed: between sessions, or in a break


class _Ranges(NamedTuple):
    """The unbroken ranges of time in which a market trades, in order."""

    opens: np.ndarray
    ends: np.ndarray
    session: np.ndarray  # a rising number, which the ranges of one session share


def find_sessions(times: np.ndarray, counts: np.ndarray, zones: list[str | None], hours: HoursSettings) -> Sessions:
    """Return the trading session of each bar. `counts` has each symbol's number of bars, and `zones` its time zone."""
    opens, ends, resumed = np.zeros((3, len(times)), np.int64)
    outside = np.ones(len(times), bool)
    for zone in set(zones):
        rows = np.repeat([each == zone for each in zones], counts)
        ranges = _trading_ranges(times[rows], hours, zone)
        if len(ranges.opens):
            opens[rows], ends[rows], resumed[rows], outside[rows] = _locate(times[rows], ranges)
    return Sessions(opens, ends, resumed, outside)


def _trading_ranges(times: np.ndarray, hours: HoursSettings, zone: str | None) -> _Ranges:
    """Return the intervals in which the market is open, from a few days before `times` to a few days after.

    If `hours` gives both daily session hours and an exchange's calendar, the market is open only when both say so.
    """
    first_day = int(times.min()) // DAY_NS - MARGIN_DAYS
    last_day = int(times.max()) // DAY_NS + MARGIN_DAYS
    if not hours.calendar:
        return _session_ranges(str(hours.session), first_day, last_day, zone)

    _check_covered(hours.calendar, int(times.min()), int(times.max()))
    first_year = pd.Timestamp(first_day, unit="D").year
    last_year = pd.Timestamp(last_day, unit="D").year
    exchange = _exchange_ranges(hours.calendar, first_year, last_year)
    if not hours.session:
        return exchange
    exchange_zone = str(_calendar(hours.calendar).tz)
    return _intersection(exchange, _session_ranges(hours.session, first_day, last_day, exchange_zone))


def _locate(times: np.ndarray, ranges: _Ranges) -> Sessions:
    """Return the session in which each time falls."""
    first_range = ranges.session.searchsorted(ranges.session, "left")
    last_range = ranges.session.searchsorted(ranges.session, "right") - 1
    latest = ranges.opens.searchsorted(times, "right") - 1
    opens = ranges.opens[first_range][latest]
    ends = ranges.ends[last_range][latest]
    in_session = (latest >= 0) & (times < ends)
    trading = in_session & (times < ranges.ends[latest])
    return Sessions(in_session * opens, in_session * ends, in_session * ranges.opens[latest], ~trading)


def _intersection(one: _Ranges, other: _Ranges) -> _Ranges:
    """Return the trading hours that two schedules have in common. A session ends wherever either one's does."""
    opens = np.union1d(one.opens, other.opens)
    in_one = one.opens.searchsorted(opens, "right") - 1
    in_other = other.opens.searchsorted(opens, "right") - 1
    ends = np.minimum(one.ends[in_one], other.ends[in_other])
    both = (in_one >= 0) & (in_other >= 0) & (opens < ends)
    return _Ranges(opens[both], ends[both], (one.session[in_one] + other.session[in_other])[both])


@lru_cache(maxsize=64)
def _session_ranges(session: str, first_day: int, last_day: int, zone: str | None) -> _Ranges:
    """Return the trading hours that a `session` setting gives on these days. `zone` applies if it names no zone."""
    minutes, session_zone = read_session(session)
    days = np.arange(first_day, last_day + 1)
    clock = np.add.outer(days * DAY_NS, np.ravel(minutes) * MINUTE_NS).ravel()
    edges = pd.DatetimeIndex(clock.view("M8[ns]")).tz_localize(
        find_zone(session_zone or zone or "UTC"), ambiguous=True, nonexistent="shift_forward"
    )
    return _Ranges(edges.asi8[::2], edges.asi8[1::2], np.repeat(days, len(minutes)))


@lru_cache(maxsize=16)
def _exchange_ranges(name: str, first_year: int, last_year: int) -> _Ranges:
    """Return an exchange's trading hours in these years, as far as its calendar covers them."""
    calendar = _calendar(name)
    start = max(pd.Timestamp(first_year, 1, 1), calendar.bound_min() or pd.Timestamp.min)
    end = min(pd.Timestamp(last_year, 12, 31), calendar.bound_max() or pd.Timestamp.max)
    days = type(calendar)(start, end)

    has_break = days.break_starts.notna().to_numpy()
    opens = np.r_[days.opens_nanos, days.break_ends_nanos[has_break]]
    ends = np.r_[days.closes_nanos, days.break_starts_nanos[has_break]]
    return _Ranges(np.sort(opens), np.sort(ends), np.repeat(np.arange(len(has_break)), 1 + has_break))


def _check_covered(name: str, first_ns: int, last_ns: int) -> None:
    """Raise an InputError unless the exchange calendar `name` knows the holidays from `first_ns` to `last_ns`."""
    calendar = _calendar(name)
    first, last = (stamp(time, str(calendar.tz)).tz_localize(None).normalize() for time in (first_ns, last_ns))
    earliest = calendar.bound_min()
    latest = calendar.bound_max()
    if earliest is not None and first < earliest:
        raise InputError(
            f"The calendar {name} does not cover these bars: it begins on {earliest:%Y-%m-%d}, and they begin on "
            f"{first:%Y-%m-%d}. Give the hours as a session, or leave the earlier bars out."
        )
    if latest is not None and last > latest:
        raise InputError(
            f"The calendar {name} does not cover these bars: it ends on {latest:%Y-%m-%d}, and they end on "
            f"{last:%Y-%m-%d}. Upgrade exchange_calendars, or give the hours as a session."
        )


@lru_cache(maxsize=16)
def _calendar(name: str) -> Any:
    """Return the named exchange's `exchange_calendars` calendar, for its default range of recent years."""
    try:
        import exchange_calendars
    except ImportError:
        raise InputError("calendar needs exchange_calendars. Install tradesim's `calendars` extra.") from None
    known = exchange_calendars.get_calendar_names()
    if name.upper() not in known and name not in known:
        hint = suggest(name.upper(), known) or " Names are market codes, such as XNYS, XLON and CMES."
        raise InputError(f"There is no calendar {name!r}.{hint}")
    return exchange_calendars.get_calendar(name if name in known else name.upper())

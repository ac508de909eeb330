"""Periods of time, and conversions between UTC nanoseconds, timestamps and local dates."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.settings import find_zone

SECOND_NS = 10**9
MINUTE_NS = 60 * SECOND_NS
HOUR_NS = 60 * MINUTE_NS
DAY_NS = 24 * HOUR_NS
WEEK_NS = 7 * DAY_NS
YEAR_NS = 365.25 * DAY_NS

# Bars are daily, weekly or monthly from these lengths on, which allow for changes of clock and for short months.
MIN_DAILY_NS = 0.9 * DAY_NS
MIN_WEEKLY_NS = 6 * DAY_NS
MIN_MONTHLY_NS = 27 * DAY_NS

# The whole years that a 64-bit count of nanoseconds can hold.
MIN_YEAR = 1678
MAX_YEAR = 2261

EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
SATURDAY = 5


@dataclass(frozen=True)
class Period:
    """A range of time from `start` to `end`, both included, in nanoseconds since 1970 UTC."""

    start: int = np.iinfo(np.int64).min
    end: int = np.iinfo(np.int64).max
    zone: str | None = field(default=None, compare=False)  # the time zone in which its dates are shown
    # The start and end as the user wrote them. They are kept until the bars tell which time zone they are in.
    written: tuple[Any, Any] | None = field(default=None, compare=False)

    @classmethod
    def from_settings(cls, settings: Any) -> "Period":
        """Return the period that the `start`, `end` and `timezone` settings name."""
        return cls.parse(getattr(settings, "start", None), getattr(settings, "end", None), settings.timezone)

    @classmethod
    def parse(cls, start: Any = None, end: Any = None, zone: str | None = None) -> Self:
        """Return the period between two dates that a user wrote. An end without a time includes that whole day."""
        period = cls(
            cls.start if start is None else parse_time(start, "start", zone),
            cls.end if end is None else parse_time(end, "end", zone, to_last_moment=True),
            written=None if zone else (start, end),
        )
        if period.start > period.end:
            raise InputError(f"start ({start}) is after end ({end}).")
        return period

    def local(self, zone: str | None) -> "Period":
        """Return the period with the dates that the user wrote for it parsed again as local times in `zone`.

        A date that was written with its own time zone is unchanged, as is a period that was not parsed from dates.
        """
        if zone and self.written:
            return _cached_parse(*self.written, zone)
        return self

    def plain(self) -> dict[str, str]:
        """Return the start and the end as ISO 8601 text, for JSON."""
        return {"start": stamp(self.start, self.zone).isoformat(), "end": stamp(self.end, self.zone).isoformat()}

    def overlaps(self, other: "Period") -> bool:
        """Return whether the two periods have any moment in common."""
        return self.start <= other.end and other.start <= self.end

    def __str__(self) -> str:
        return f"{stamp(self.start, self.zone):%Y-%m-%d} to {stamp(self.end, self.zone):%Y-%m-%d}"


_cached_parse = lru_cache(maxsize=256)(Period.parse)


def stamp(time_ns: int, zone: str | None = None) -> pd.Timestamp:
    """Convert nanoseconds since 1970 UTC to a timestamp in this time zone, or in UTC."""
    time = pd.Timestamp(time_ns, tz="UTC")
    return time.tz_convert(find_zone(zone)) if zone else time


def stamps(times_ns: np.ndarray) -> pd.DatetimeIndex:
    """Convert an array of nanoseconds since 1970 UTC to an index of UTC timestamps."""
    return pd.DatetimeIndex(times_ns, dtype="datetime64[ns, UTC]", name="timestamp", copy=False)


def wall_clock(times_ns: np.ndarray, zone: str | None) -> np.ndarray:
    """Convert UTC times to the local times of this zone. Both are in nanoseconds since 1970."""
    if not zone:
        return times_ns
    return stamps(times_ns).tz_convert(find_zone(zone)).tz_localize(None).asi8


def parse_time(value: Any, name: str, zone: str | None = None, to_last_moment: bool = False) -> int:
    """Parse the date or time that was given for the setting `name`, into nanoseconds since 1970 UTC.

    Only ISO 8601 is accepted, since 01/02/2024 would have to be guessed. A time that names no zone is read in `zone`,
    or else in UTC. With `to_last_moment`, a bare date, month or year stands for its last nanosecond.
    """
    text = str(value)
    try:
        year = int(text.lstrip()[:4])
        if not MIN_YEAR <= year <= MAX_YEAR:
            # No bar can be this early or late. The rest of the date must still be valid.
            pd.to_datetime(f"2000{text.lstrip()[4:]}", format="ISO8601")
            return Period.end if year > MAX_YEAR else Period.start
        time = pd.to_datetime(text, format="ISO8601")
        has_time_of_day = len(text) > len("2024-01-31")
        if to_last_moment and not has_time_of_day:
            next_start = (pd.Period(text) + 1).start_time
            return parse_time(next_start, name, zone) - 1
    except (ValueError, AttributeError):
        raise InputError(f"{name} = {text!r} is not a date. Write it as 2024-01-31 or 2024-01-31T14:30.") from None
    if time.tz is None:
        time = time.tz_localize(find_zone(zone or "UTC"), ambiguous=True, nonexistent="shift_forward")
    return time.as_unit("ns").value


def weekdays(days: np.ndarray) -> np.ndarray:
    """Return the day of the week, from 0 for Monday, of dates given in days since 1970."""
    return (days + EPOCH_WEEKDAY) % 7


def trading_days(times_ns: np.ndarray, zone: str | None) -> np.ndarray:
    """Return the trading date of each daily or slower bar, in days since 1970.

    A timestamp late in the day, such as 22:00, may belong to that date or be the next date's midnight in a zone further
    east. The same date is assumed if `zone` is given, and the next date if not. The assumption is reversed if that puts
    far fewer bars on weekends.
    """
    local_times = wall_clock(times_ns, zone)
    same_day = local_times // DAY_NS
    nearest_midnight = (local_times + 13 * HOUR_NS) // DAY_NS  # No major market is more than 13 hours ahead of UTC.
    likely, other = (same_day, nearest_midnight) if zone else (nearest_midnight, same_day)
    if _count_weekend_days(other) < _count_weekend_days(likely) / 4:
        return other
    return likely


def _count_weekend_days(days: np.ndarray) -> int:
    return int(np.count_nonzero(weekdays(days) >= SATURDAY))


def period_numbers(days: np.ndarray, bar_ns: int) -> np.ndarray:
    """Return the number of the day, week or month that each date is in, whichever a bar of this length covers.

    The dates are in days since 1970, and weeks begin on Monday.
    """
    if bar_ns >= MIN_MONTHLY_NS:
        return days.astype("M8[D]").astype("M8[M]").view(np.int64)
    if bar_ns >= MIN_WEEKLY_NS:
        return (days + EPOCH_WEEKDAY) // 7
    return days


def most_common(values: np.ndarray) -> int | None:
    """Return the most common of these integers, or None if there are none."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]) if len(distinct) else None

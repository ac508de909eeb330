"""Stretches of time, and the zones in which their dates are read and shown."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.settings import find_zone

SECOND_NS = 10**9
DAY_NS = 86_400 * SECOND_NS
YEAR_NS = 365.25 * DAY_NS


@dataclass(frozen=True)
class Period:
    """The bars stamped from `start` to `end`, both included, in nanoseconds since 1970 UTC."""

    start: int = np.iinfo(np.int64).min
    end: int = np.iinfo(np.int64).max
    zone: str | None = field(default=None, compare=False)  # that its dates are shown in
    written: tuple[Any, Any] | None = field(default=None, compare=False)  # its ends, while their zone is still open

    @classmethod
    def from_settings(cls, settings: Any) -> "Period":
        """The period that `start` and `end` name: in `timezone`, or else in the zone of the bars that it meets."""
        return cls.parse(getattr(settings, "start", None), getattr(settings, "end", None), settings.timezone)

    @classmethod
    def parse(cls, start: Any = None, end: Any = None, zone: str | None = None) -> Self:
        """From what users write. An end without a time of day takes in that whole day."""
        period = cls(
            cls.start if start is None else parse_time(start, "start", zone),
            cls.end if end is None else parse_time(end, "end", zone, to_last_moment=True),
            written=None if zone else (start, end),
        )
        if period.start > period.end:
            raise InputError(f"start ({start}) is after end ({end}).")
        return period

    def local(self, zone: str | None) -> "Period":
        """As it applies to bars of this zone."""
        return _reread(*self.written, zone) if zone and self.written else self

    def plain(self) -> dict[str, str]:
        return {"start": stamp(self.start, self.zone).isoformat(), "end": stamp(self.end, self.zone).isoformat()}

    def overlaps(self, other: "Period") -> bool:
        return self.start <= other.end and other.start <= self.end

    def __str__(self) -> str:
        return f"{stamp(self.start, self.zone):%Y-%m-%d} to {stamp(self.end, self.zone):%Y-%m-%d}"


_reread = lru_cache(maxsize=256)(Period.parse)


def stamp(time_ns: int, zone: str | None = None) -> pd.Timestamp:
    time = pd.Timestamp(time_ns, tz="UTC")
    return time.tz_convert(find_zone(zone)) if zone else time


def stamps(times_ns: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(times_ns, dtype="datetime64[ns, UTC]", name="timestamp", copy=False)


def wall_clock(times_ns: np.ndarray, zone: str | None) -> np.ndarray:
    """What a clock in that zone showed, in nanoseconds since its own 1970."""
    return stamps(times_ns).tz_convert(find_zone(zone)).tz_localize(None).asi8 if zone else times_ns


def parse_time(value: Any, name: str, zone: str | None = None, to_last_moment: bool = False) -> int:
    """A time that names no zone is read in `zone`, or else UTC."""
    text = str(value)
    try:
        # ISO 8601 only: 01/02/2024 would have to be guessed.
        if not 1678 <= (year := int(text.lstrip()[:4])) <= 2261:  # beyond a nanosecond clock, and so beyond any bar
            pd.to_datetime(f"2000{text.lstrip()[4:]}", format="ISO8601")
            return Period.end if year > 2000 else Period.start
        time = pd.to_datetime(text, format="ISO8601")
        if to_last_moment and len(text) <= len("2024-01-31"):
            return parse_time((pd.Period(text) + 1).start_time, name, zone) - 1
    except (ValueError, AttributeError):
        raise InputError(f"{name} = {text!r} is not a date. Write it as 2024-01-31 or 2024-01-31T14:30.") from None
    if time.tz is None:
        time = time.tz_localize(find_zone(zone or "UTC"), ambiguous=True, nonexistent="shift_forward")
    return time.as_unit("ns").value


def trading_days(times_ns: np.ndarray, zone: str | None) -> np.ndarray:
    """The date of each daily or slower bar, in days since 1970.

    A stamp late in the day is either that day's open or close, or the next day's midnight further east. Markets rest
    at weekends, which tells; failing that, a known zone is believed, and otherwise the stamp is taken for a midnight.
    """
    clock = wall_clock(times_ns, zone)
    readings = [clock // DAY_NS, (clock + 13 * DAY_NS // 24) // DAY_NS][:: 1 if zone else -1]
    likely, other = (np.count_nonzero((days + 3) % 7 >= 5) for days in readings)
    return readings[int(other < likely / 4)]


def period_numbers(days: np.ndarray, bar_ns: int) -> np.ndarray:
    """A number for the day, the week from Monday, or the month, whichever a bar of this length covers."""
    if bar_ns >= 27 * DAY_NS:
        return days.astype("M8[D]").astype("M8[M]").view(np.int64)
    return (days + 3) // 7 if bar_ns >= 6 * DAY_NS else days


def most_common(steps_ns: np.ndarray) -> int | None:
    lengths, counts = np.unique(steps_ns, return_counts=True)
    return int(lengths[counts.argmax()]) if len(lengths) else None

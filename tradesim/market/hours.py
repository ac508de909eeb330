"""Which session each bar opens in, by the clock and an exchange's calendar. The bars themselves are never consulted."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market.hours_settings import HoursSettings, read_session
from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.settings import find_zone


class Sessions(NamedTuple):
    """For each bar, when its session opens and is due to end. Both are 0 outside any."""

    opens: np.ndarray
    ends: np.ndarray

    @property
    def outside(self) -> np.ndarray:
        return self.opens == self.ends


def of_symbols(times: np.ndarray, counts: np.ndarray, zones: list[str | None], hours: HoursSettings) -> Sessions:
    """Each symbol has so many bars, in its own zone."""
    opens, ends = np.zeros((2, len(times)), np.int64)
    for zone in set(zones):
        rows = np.repeat([each == zone for each in zones], counts)
        opens[rows], ends[rows] = _sessions(times[rows], hours, zone)
    return Sessions(opens, ends)


def _sessions(times: np.ndarray, hours: HoursSettings, zone: str | None) -> Sessions:
    """Of bars in this zone. With both a `session` and a `calendar`, trading needs both."""
    first, last, parts = int(times.min()) // DAY_NS - 2, int(times.max()) // DAY_NS + 2, []
    if hours.calendar:
        years = (pd.Timestamp(day, unit="D").year for day in (first, last))
        *edges, zone = _exchange(hours.calendar, *years)
        parts.append(_within(times, *edges))
    if hours.session:
        opens, ends, own_zone = read_session(hours.session)
        parts.append(_within(times, *(_daily(first, last, minutes, own_zone or zone) for minutes in (opens, ends))))
    inside = ~(parts[0].outside | parts[-1].outside)
    return Sessions(
        inside * np.maximum(parts[0].opens, parts[-1].opens), inside * np.minimum(parts[0].ends, parts[-1].ends)
    )


@lru_cache(maxsize=64)
def _daily(first: int, last: int, minutes: int, zone: str | None) -> np.ndarray:
    clock = pd.DatetimeIndex((np.arange(first, last + 1) * DAY_NS + minutes * 60 * SECOND_NS).view("M8[ns]"))
    return clock.tz_localize(find_zone(zone or "UTC"), ambiguous=True, nonexistent="shift_forward").asi8


def _within(times: np.ndarray, opens: np.ndarray, ends: np.ndarray) -> Sessions:
    latest = opens.searchsorted(times, "right") - 1
    inside = (latest >= 0) & (times < ends[latest])
    return Sessions(inside * opens[latest], inside * ends[latest])


@lru_cache(maxsize=16)
def _exchange(name: str, first_year: int, last_year: int) -> tuple[np.ndarray, np.ndarray, str]:
    try:
        import exchange_calendars
    except ImportError:
        raise InputError("calendar needs exchange_calendars. Install tradesim's `calendars` extra.") from None
    if name.upper() not in (known := exchange_calendars.get_calendar_names()) and name not in known:
        hint = suggest(name.upper(), known) or " Names are market codes, such as XNYS, XLON and CMES."
        raise InputError(f"There is no calendar {name!r}.{hint}")
    try:
        days = exchange_calendars.get_calendar(
            name if name in known else name.upper(), f"{first_year}-01-01", f"{last_year}-12-31"
        )
    except ValueError as error:
        raise InputError(f"The calendar {name} does not cover these bars: {error}") from None
    return days.opens_nanos, days.closes_nanos, str(days.tz)

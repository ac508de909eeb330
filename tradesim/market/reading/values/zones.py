"""Converts local times to UTC, and finds the name of the time zone that they were written in."""

import re
from collections.abc import Sequence
from datetime import tzinfo
from functools import cache
from itertools import chain
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from tradesim.market.periods import DAY_NS
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import find_zone

MAX_COMPARED_CHANGES = 200  # of the offset from UTC, that a zone must match
_EXCHANGE_ZONES = ("America/New_York", "America/Chicago", "Europe/London", "Europe/Berlin", "Australia/Sydney")


def zone_name(zone: tzinfo) -> str | None:
    """Return a time zone's name, such as "Asia/Tokyo" or "-05:00", in a form that `find_zone` reads. UTC gives None."""
    offset = zone.utcoffset(None)
    if offset is None:  # pytz, dateutil and zoneinfo each keep the name in their own way
        iana_name = re.search(r"[A-Z]\w+(/[A-Z][\w+-]+)+", repr(zone))
        return iana_name[0] if iana_name else str(zone)
    if not offset:
        return None
    sign = "-" if offset.days < 0 else "+"
    hours, minutes = divmod(abs(int(offset.total_seconds())) // 60, 60)
    return f"{sign}{hours:02}:{minutes:02}"


def zone_matching_offsets(
    offsets: Sequence[tzinfo], offset_codes: np.ndarray, utc_ns: np.ndarray, first_guess: str | None
) -> str | None:
    """Return the name of a time zone for times that were each written with an offset, `offsets[offset_codes[i]]`.

    If summer time makes the offsets vary, that is a zone whose clocks changed when theirs did, so that it serves for
    other dates too. Failing that, it is the most common offset. `first_guess` is tried before the other zones.
    """
    if offset_codes.min() < offset_codes.max():
        order = np.argsort(utc_ns, kind="stable")
        before_change = np.flatnonzero(np.diff(offset_codes[order]))[:MAX_COMPARED_CHANGES]
        rows = order[np.concatenate([before_change, before_change + 1])]
        times = [pd.Timestamp(utc_ns[row], tz="UTC").tz_convert(offsets[offset_codes[row]]) for row in rows]
        for name in filter(None, chain([first_guess], _EXCHANGE_ZONES, _all_zones())):
            if all(time.tz_convert(find_zone(name)).utcoffset() == time.utcoffset() for time in times):
                return name
    most_common_code = int(np.bincount(offset_codes).argmax())
    return zone_name(offsets[most_common_code])


@cache
def _all_zones() -> list[str]:
    """Return the names of all the IANA time zones of the form Area/Place, sorted."""
    return sorted(name for name in available_timezones() if "/" in name)


def first_moments(midnights: np.ndarray, zone: tzinfo | None) -> np.ndarray:
    """Return the UTC time, in nanoseconds, at which each date begins in this zone, given its local midnight.

    Where the clocks change at midnight, that is the first moment that has the date.
    """
    local = pd.DatetimeIndex(midnights.view("M8[ns]"))
    return local.tz_localize(zone, ambiguous=True, nonexistent="shift_forward").asi8


def to_utc(local_ns: np.ndarray, zone: tzinfo, symbols: np.ndarray, rows: pd.Index, report: ReadReport) -> np.ndarray:
    """Return the times on a zone's clocks as nanoseconds since 1970 UTC. Raise if the clocks skipped any of them.

    A time in the hour that comes twice each autumn is resolved from the order of its symbol's rows. `symbols` holds
    each time's symbol code, and `rows` its row number for messages.
    """
    offset = zone.utcoffset(None)
    if offset is not None:
        return local_ns - pd.Timedelta(offset).value if offset else local_ns
    if not (local_ns % DAY_NS).any():
        return first_moments(local_ns, zone)

    local = pd.DatetimeIndex(local_ns.view("M8[ns]"))
    assuming_summer = local.tz_localize(zone, ambiguous=True, nonexistent="NaT")
    if assuming_summer.hasnans:
        row = assuming_summer.isna().argmax()
        raise report.error(
            f"the time {local[row]}, at {report.where(rows[row])}, does not exist in {zone}: the clocks skipped that "
            "hour. If the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
        )
    utc_ns = assuming_summer.asi8.copy()
    ambiguous = np.flatnonzero(local.tz_localize(zone, ambiguous="NaT").isna())
    if not ambiguous.size:
        return utc_ns

    steps = np.diff(local_ns)
    is_newest_first = (steps < 0).sum() > (steps > 0).sum()
    for _, group in pd.Series(ambiguous).groupby([symbols[ambiguous], local_ns[ambiguous] // DAY_NS]):
        hour = group.to_numpy()[::-1] if is_newest_first else group.to_numpy()
        try:
            utc_ns[hour] = local[hour].tz_localize(zone, ambiguous="infer").asi8
        except Exception:  # pandas 2 raises one of pytz's errors, and later versions a ValueError
            raise report.error(
                f"the time {local[hour[0]]}, at {report.where(rows[hour[0]])}, is ambiguous: it came twice in {zone} "
                "when the clocks went back, and the order of the rows does not show which is meant. Remove that hour, "
                "or if the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
            ) from None
    return utc_ns

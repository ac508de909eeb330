"""From the times on a local clock to UTC, and the name of the zone that they were given in."""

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

_EXCHANGES = ("America/New_York", "America/Chicago", "Europe/London", "Europe/Berlin", "Australia/Sydney")


def name_of(zone: tzinfo) -> str | None:
    """As `find_zone` reads it. None for UTC."""
    if (offset := zone.utcoffset(None)) is None:  # pytz, dateutil and zoneinfo each keep the name their own way
        named = re.search(r"[A-Z]\w+(/[A-Z][\w+-]+)+", repr(zone))
        return named[0] if named else str(zone)
    minutes = abs(int(offset.total_seconds())) // 60
    return f"{'-' if offset.days < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}" if offset else None


def zone_with(offsets: Sequence[tzinfo], shown: np.ndarray, utc: np.ndarray, likely: str | None) -> str | None:
    """The zone of times that each show one of these offsets. Summer time makes them vary: a zone whose clocks changed
    when theirs did serves for all dates, and failing that the commonest offset."""
    if shown.min() < shown.max():
        order = np.argsort(utc, kind="stable")
        changes = np.flatnonzero(np.diff(shown[order]))[:200]
        rows = order[np.r_[changes, changes + 1]]
        times = [pd.Timestamp(utc[row], tz="UTC").tz_convert(offsets[shown[row]]) for row in rows]
        for name in filter(None, chain([likely], _EXCHANGES, _all_zones())):
            if all(time.tz_convert(find_zone(name)).utcoffset() == time.utcoffset() for time in times):
                return name
    return name_of(offsets[int(np.bincount(shown).argmax())])


@cache
def _all_zones() -> list[str]:
    return sorted(name for name in available_timezones() if "/" in name)


def first_moments(midnights: np.ndarray, zone: tzinfo | None) -> np.ndarray:
    """A date begins when it begins, even where the clocks change at midnight."""
    return (
        pd.DatetimeIndex(midnights.view("M8[ns]")).tz_localize(zone, ambiguous=True, nonexistent="shift_forward").asi8
    )


def to_utc(local: np.ndarray, zone: tzinfo, symbols: np.ndarray, rows: pd.Index, report: ReadReport) -> np.ndarray:
    if (offset := zone.utcoffset(None)) is not None:
        return local - pd.Timedelta(offset).value if offset else local
    if not (local % DAY_NS).any():
        return first_moments(local, zone)
    clock = pd.DatetimeIndex(local.view("M8[ns]"))
    summer = clock.tz_localize(zone, ambiguous=True, nonexistent="NaT")
    if summer.hasnans:
        row = summer.isna().argmax()
        raise report.error(
            f"the time {clock[row]}, at {report.where(rows[row])}, does not exist in {zone}: the clocks skipped that "
            "hour. If the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
        )
    utc, twice = summer.asi8.copy(), np.flatnonzero(clock.tz_localize(zone, ambiguous="NaT").isna())
    newest_first = bool(twice.size) and (np.diff(local) < 0).sum() > (np.diff(local) > 0).sum()
    for _, run in pd.Series(twice).groupby([symbols[twice], local[twice] // DAY_NS]):
        hour = run.to_numpy()[:: -1 if newest_first else 1]
        try:
            utc[hour] = clock[hour].tz_localize(zone, ambiguous="infer").asi8
        except Exception:  # pandas 2 raises one of pytz's, and later ones a ValueError
            raise report.error(
                f"the time {clock[hour[0]]}, at {report.where(rows[hour[0]])}, is ambiguous: it came twice in {zone} "
                "when the clocks went back, and the order of the rows does not show which is meant. Remove that hour, "
                "or if the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
            ) from None
    return utc

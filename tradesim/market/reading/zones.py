"""From the times on a local clock to UTC, and the zone that read bars remember."""

import re
from collections.abc import Iterable, Sequence
from datetime import tzinfo
from functools import cache
from itertools import chain
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from tradesim.market.reading.dates import DAY
from tradesim.market.reading.table import Report
from tradesim.market.settings import find_zone

ZONE = "timezone"  # in a DataFrame's `attrs`: the name of its bars' zone, or of each symbol's
_EXCHANGES = ("America/New_York", "America/Chicago", "Europe/London", "Europe/Berlin", "Australia/Sydney")
# CST, IST and BST are left out: each names several zones.
_ABBREVIATIONS = {
    "EST": "-5", "EDT": "-4", "CDT": "-5", "MST": "-7", "MDT": "-6", "PST": "-8", "PDT": "-7",
    "CEST": "+2", "EEST": "+3", "MSK": "+3", "JST": "+9", "KST": "+9", "HKT": "+8", "SGT": "+8",
    "AEST": "+10", "AEDT": "+11", "ET": "America/New_York", "CT": "America/Chicago", "PT": "America/Los_Angeles",
}  # fmt: skip
_ZONE = r"(?:UTC|GMT) ?[+-]\d\d?(?::?\d\d)?|[A-Z][A-Za-z]+(?:/[A-Z][A-Za-z_]+)+|\b[A-Z]{1,3}T\b|\bMSK\b"


def zone_after_time(text: str) -> tzinfo | None:
    """The zone in what follows a time: Z, -05:00, GMT+0100 (Central European Time), EST, US/Eastern."""
    text = re.sub(r"(?<=\d)\s*[(\[].*|(?<=\d) [A-Z]{3,4}$", "", text).strip("()[] ")
    return find_zone(_ABBREVIATIONS.get(text, text))


def zone_in_label(label: str) -> str | None:
    """The zone that a column's name or a title states: Gmt time, Time (EET), Europe/Berlin."""
    stated = [*re.findall(_ZONE, label), *re.findall(r"(?<![a-z])(?:utc|gmt)(?![a-z])", label.lower())]
    return next((name for name in (_ABBREVIATIONS.get(name, name) for name in stated) if find_zone(name)), None)


def zones_of(bars: pd.DataFrame) -> list[str | None]:
    """For each symbol of read bars. None is UTC."""
    return zones_among(bars.attrs.get(ZONE), bars["symbol"].cat.categories)


def zones_by_symbol(bars: pd.DataFrame) -> dict[str, str | None]:
    return dict(zip(bars["symbol"].cat.categories, zones_of(bars), strict=True))


def zones_among(kept: object, symbols: Iterable[str]) -> list[str | None]:
    names = [kept.get(name) if isinstance(kept, dict) else kept for name in symbols]
    return [name if isinstance(name, str) and find_zone(name) else None for name in names]


def remember_zones(bars: pd.DataFrame, zones: dict[str, str | None]) -> None:
    distinct = set(zones.values())
    bars.attrs = {ZONE: zones if len(distinct) > 1 else distinct.pop()} if any(distinct) else {}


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
        stated = [(pd.Timestamp(utc[row], tz="UTC"), offsets[shown[row]]) for row in rows]
        for name in filter(None, chain([likely], _EXCHANGES, _all_zones())):
            if all(
                time.tz_convert(find_zone(name)).utcoffset() == time.tz_convert(own).utcoffset() for time, own in stated
            ):
                return name
    return name_of(offsets[int(np.bincount(shown).argmax())])


@cache
def _all_zones() -> list[str]:
    return sorted(name for name in available_timezones() if "/" in name)


def first_moments(midnights: np.ndarray, zone: tzinfo | None) -> np.ndarray:
    """A date begins when it begins, even where the clocks change at midnight."""
    clock = pd.DatetimeIndex(midnights.view("M8[ns]"))
    return clock.tz_localize(zone, ambiguous=np.full(len(clock), True), nonexistent="shift_forward").asi8


def to_utc(local: np.ndarray, zone: tzinfo, symbols: np.ndarray, rows: pd.Index, report: Report) -> np.ndarray:
    if (offset := zone.utcoffset(None)) is not None:
        return local - pd.Timedelta(offset).value if offset else local
    if not (local % DAY).any():
        return first_moments(local, zone)
    clock = pd.DatetimeIndex(local.view("M8[ns]"))

    summer, winter = (
        clock.tz_localize(zone, ambiguous=np.full(len(clock), side), nonexistent="NaT") for side in (True, False)
    )
    if summer.hasnans:
        row = summer.isna().argmax()
        raise report.error(
            f"the time {clock[row]}, at {report.where(rows[row])}, does not exist in {zone}: the clocks skipped that "
            "hour. If the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
        )
    utc, second_time = np.minimum(summer.asi8, winter.asi8), np.maximum(summer.asi8, winter.asi8)
    twice = np.flatnonzero(utc != second_time)
    runs = pd.Series(twice).groupby([symbols[twice], local[twice] // DAY])
    newest_first = bool(twice.size) and (np.diff(local) < 0).sum() > (np.diff(local) > 0).sum()
    for _, run in runs:
        hour = run.to_numpy()[:: -1 if newest_first else 1]
        steps_back = np.flatnonzero(np.diff(local[hour]) <= 0)
        if len(steps_back) != 1:
            raise report.error(
                f"the time {clock[hour[0]]}, at {report.where(rows[hour[0]])}, is ambiguous: it came twice in {zone} "
                "when the clocks went back, and the order of the rows does not show which is meant. Remove that hour, "
                "or if the file's clock ignores summer time, give its offset, as in --timezone=-05:00."
            )
        later = hour[steps_back[0] + 1 :]
        utc[later] = second_time[later]
    return utc

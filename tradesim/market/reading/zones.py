"""From the times on a local clock to UTC."""

import re
from datetime import tzinfo

import numpy as np
import pandas as pd

from tradesim.market.reading.dates import DAY
from tradesim.market.reading.table import Report
from tradesim.market.settings import find_zone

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


def to_utc(local: np.ndarray, zone: tzinfo, symbols: np.ndarray, rows: pd.Index, report: Report) -> np.ndarray:
    if (offset := zone.utcoffset(None)) is not None:
        return local - pd.Timedelta(offset).value if offset else local
    clock = pd.DatetimeIndex(local.view("M8[ns]"))

    def localize(summer: bool, nonexistent: str) -> pd.DatetimeIndex:
        return clock.tz_localize(zone, ambiguous=np.full(len(clock), summer), nonexistent=nonexistent)

    if not (local % DAY).any():  # a date begins when it begins, even where the clocks skip midnight
        return localize(True, "shift_forward").asi8
    summer, winter = localize(True, "NaT"), localize(False, "NaT")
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

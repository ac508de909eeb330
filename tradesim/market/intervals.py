"""Parses and prints bar lengths such as 15min or 1mo, and finds the interval of the clock that a time falls in."""

import re
from typing import NamedTuple

import numpy as np

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, HOUR_NS, MINUTE_NS, SECOND_NS, WEEK_NS, most_common

FIRST_MONDAY_NS = 4 * DAY_NS  # of 1970
MAX_YEARS = 10


class Interval(NamedTuple):
    """A bar length: either a fixed `length_ns` or a number of calendar `months`, with the unused one left at 0."""

    length_ns: int = 0
    months: int = 0

    @property
    def is_whole_days(self) -> bool:
        """Whether it is a whole number of days, weeks or months."""
        return self.length_ns % DAY_NS == 0


_UNITS = {
    "s sec second": Interval(SECOND_NS),
    "m t min minute": Interval(MINUTE_NS),
    "h hr hour hourly": Interval(HOUR_NS),
    "d day daily": Interval(DAY_NS),
    "w wk week weekly": Interval(WEEK_NS),
    "mo mn mon month monthly": Interval(months=1),
    "q quarter quarterly": Interval(months=3),
    "y yr year yearly": Interval(months=12),
}
_SINGULARS = {spelling: unit for spellings, unit in _UNITS.items() for spelling in spellings.split()}
_SPELLINGS = _SINGULARS | {f"{spelling}s": unit for spelling, unit in _SINGULARS.items() if len(spelling) > 1}


def parse_interval(every: str) -> Interval:
    """Parse a bar length such as 15min, 1h, weekly or MetaTrader's H4."""
    text = every.strip()
    if text.endswith("M") and not text[-2:-1].isalpha():
        raise InputError(f"The interval {every!r} could be minutes or months. Write {text[:-1]}min or {text[:-1]}mo.")
    text = re.sub(r"^([a-z]+)(\d+)$", r"\2\1", text.lower())  # MetaTrader puts the unit first.

    match = re.fullmatch(r"(?P<count>\d+(?:\.\d+)?)?[ -]?(?P<unit>[a-z]+)", text)
    if match and match["unit"] in _SPELLINGS:
        count = float(match["count"] or 1)
        unit = _SPELLINGS[match["unit"]]
        years = count * (unit.length_ns / (365 * DAY_NS) + unit.months / 12)
        is_whole_months = count * unit.months % 1 == 0
        if years <= MAX_YEARS and is_whole_months:
            interval = Interval(round(count * unit.length_ns), round(count * unit.months))
            if interval.length_ns or interval.months:
                return interval
    raise InputError(f"Cannot read the interval {every!r}. Write a count and a unit, such as 15min, 1h, 1d, 1w or 1mo.")


def show_length(length_ns: int) -> str:
    """Format a bar length as users write it, such as 15min or 1d."""
    if 28 * DAY_NS < length_ns <= 31 * DAY_NS:
        return "1mo"
    for unit, unit_ns in (("w", WEEK_NS), ("d", DAY_NS), ("h", HOUR_NS), ("min", MINUTE_NS)):
        if length_ns % unit_ns == 0:
            return f"{length_ns // unit_ns}{unit}"
    return f"{length_ns / SECOND_NS:g}s"


def bar_length_ns(times_ns: np.ndarray, codes: np.ndarray) -> int | None:
    """Return the most common time from a bar to its symbol's next, or None if no symbol has two bars.

    `codes` has each row's symbol, and a symbol's rows lie together.
    """
    same_symbol = codes[1:] == codes[:-1]
    return most_common(np.diff(times_ns)[same_symbol])


def bucket_bounds(times_ns: np.ndarray, every: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the exclusive end of the interval of length `every` that each time falls in.

    Days begin at 00:00 UTC, and weeks on Monday.
    """
    length_ns, months = parse_interval(every)
    times_ns = np.asarray(times_ns, dtype=np.int64)
    if months:
        month_numbers = times_ns.view("M8[ns]").astype("M8[M]").view(np.int64)
        first_months = month_numbers // months * months
        return _month_starts(first_months), _month_starts(first_months + months)
    origin = FIRST_MONDAY_NS if length_ns % WEEK_NS == 0 else 0
    starts = (times_ns - origin) // length_ns * length_ns + origin
    return starts, starts + length_ns


def _month_starts(month_numbers: np.ndarray) -> np.ndarray:
    """Convert months since 1970 to the nanoseconds at which they begin."""
    return month_numbers.view("M8[M]").astype("M8[ns]").view(np.int64)

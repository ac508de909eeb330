"""Dates and clock times as text. A file has few distinct ones, so each is read once, in Python."""

import re
import unicodedata
from collections.abc import Callable
from datetime import date

import numpy as np

from tradesim.market.reading.table import Report, Undecided

SECOND = 10**9
DAY = 86_400 * SECOND
FIRST_YEAR, LAST_YEAR = 1678, 2261  # what nanoseconds in 64 bits can hold
CALM_GAP, WILD_GAP = 5, 20  # in bars: a long weekend, and a month without trading
ORDERS = ("day first", "month first", "year first")

_MONTH_NAMES = (  # English, German, French, Spanish, Italian, Portuguese and Dutch; three letters or more match
    "january januar janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
_MONTHS = {
    name[:letters]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for letters in range(3, len(name) + 1)
}
_FILLER = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|(?<=\d)(st|nd|rd|th)\b|\b(de|of|at)\b|[年月日]"
)
_SHORT_MONTH = re.compile(r"([^\W\d]{3,})\.?[-/ ']+(\d\d)|(\d\d)[-/ ]([^\W\d]{3,})\.?")
_CLOCK = re.compile(
    r"(?:(?P<hour>\d\d?)(?:[:.h-]?(?P<minute>\d\d)(?:[:.-]?(?P<second>\d\d)(?:[.,: ]?(?P<fraction>\d{1,9})\d*)?)?)?)?"
    r"[- ]?(?:(?P<half>[ap])\.? ?m\b\.?)?\s*(?P<zone>[-+a-z(\[].*)?",
    re.IGNORECASE,
)


def fold(text: str) -> str:
    """Lower case, without accents."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def read_clock(text: str) -> tuple[int, str] | None:
    """Nanoseconds since midnight, and whatever follows to name the zone."""
    parts = _CLOCK.fullmatch(" ".join(text.split()))
    if not parts:
        return None
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    if parts["half"] and hour <= 12:
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    clock = ((hour * 60 + minute) * 60 + second) * SECOND + int((parts["fraction"] or "").ljust(9, "0"))
    if minute > 59 or second > 59 or clock > DAY:
        return None
    return clock, parts["zone"] or ""


def is_date(text: str) -> bool:
    return len(text) < 60 and any(_readings(text))


def read_dates(
    texts: list[str], intraday: bool, day_first: bool | None, locate: Callable[[int], str], report: Report
) -> np.ndarray:
    """Midnight of each date in nanoseconds. One order of day, month and year has to fit them all."""
    if len(texts) > 12 and all(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])", text) for text in texts):
        texts = [f"{text}01" for text in texts]
    texts = _full_months(texts, locate, report) or texts
    readings = [_readings(text) for text in texts]
    for position, dates in enumerate(readings):
        if not any(dates):
            raise report.error(
                f"cannot read the time {locate(position)}. "
                "Write it like 2024-01-31 09:30, or name the right column with --columns timestamp=NAME."
            )
    days = np.array([[day.toordinal() if day else np.nan for day in dates] for dates in readings]).T
    order = 0 if (days == days[0]).all() else _choose_order(texts, days, intraday, day_first, locate, report)
    if not any(re.search(r"\d{4}", text) and len(text) > 6 for text in texts):
        report.note(f"years have two digits: {texts[0]} is read as {readings[0][order]}.")
    return (days[order].astype(np.int64) - date(1970, 1, 1).toordinal()) * DAY


def _full_months(texts: list[str], locate: Callable[[int], str], report: Report) -> list[str] | None:
    """A spreadsheet shows January 2015 as Jan-15, which could also be a day without its year."""
    starts = []
    for text in texts:
        parts = _SHORT_MONTH.fullmatch(fold(text))
        month = parts and _MONTHS.get(parts[1] or parts[4])
        if not (parts and month and (start := _date(parts[2] or parts[3], str(month), "1"))):
            return None
        starts.append(start)
    years, months = np.array([(start.year, start.month) for start in starts]).T
    steps = np.diff(12 * years + months)
    onward = np.isin(steps * np.sign(np.sign(steps).sum()), range(1, 7))
    turns_with_the_year = (onward & (np.diff(years) != 0)).any() and len(steps) > 1 and onward.mean() >= 0.9
    if not turns_with_the_year and np.isin(years % 100, range(1, 32)).all():
        raise report.error(
            f"{locate(0)} could be a month of {years[0]}, or a day without its year. "
            "Save the dates with four-digit years, like 2024-01-31."
        )
    report.note(f"dates are months with two-digit years: {texts[0]} is read as {starts[0]}.")
    return [start.isoformat() for start in starts]


def _longest_gap(days: np.ndarray, intraday: bool) -> float:
    """In usual steps from one date to the next. Bars shorter than a day are expected daily."""
    steps = np.diff(np.unique(days))
    return float(steps.max() / (1 if intraday else np.median(steps))) if steps.size else 0.0


def _choose_order(
    texts: list[str],
    days: np.ndarray,
    intraday: bool,
    day_first: bool | None,
    locate: Callable[[int], str],
    report: Report,
) -> int:
    misfits = np.isnan(days)
    fits = ~misfits.any(axis=1)
    # Read with the year at the wrong end, consecutive days leap a year at a time.
    leaps = [np.abs(np.diff(row[~np.isnan(row)])).mean() if (~np.isnan(row)).sum() > 1 else np.inf for row in days]
    if fits[2] and (misfits[:2].all() or 1.5 * leaps[2] < min(leaps[:2])):
        order = 2
    elif day_first is not None:
        order = 0 if day_first else 1
        if not fits[order]:
            raise report.error(
                f"{locate(misfits[order].argmax())} is no date with the {ORDERS[order]}. "
                f"For the other order of day and month, use {'--no-day-first' if day_first else '--day-first'}."
            )
    elif fits[0] != fits[1]:
        order = 0 if fits[0] else 1
        report.settled.setdefault("day_first", order == 0)
    elif not fits[0]:
        raise report.error(
            f"dates mix two orders: {locate(misfits[0].argmax())} cannot have the day first, and "
            f"{locate(misfits[1].argmax())} cannot have the month first. Write them all one way."
        )
    elif (days[0] == days[1]).all():
        order = 0
    elif "day_first" in report.settled:
        order = 0 if report.settled["day_first"] else 1
    elif (
        all(re.fullmatch(r"\d+\. ?\d+\. ?\d+", text) for text in texts)
        and _longest_gap(days[0], intraday) <= CALM_GAP
        and _longest_gap(days[1], intraday) >= WILD_GAP
    ):
        order = 0
        report.note(
            "dates with dots are read as day.month.year, since the other order would leave long gaps between the bars. "
            "If the month is first, use --no-day-first."
        )
    else:
        raise Undecided(
            f"{report.name}: cannot tell whether the day or the month comes first in dates such as "
            f"{locate((days[0] != days[1]).argmax())}. Say which with --day-first or --no-day-first "
            "(in Python, day_first=True or False)."
        )
    report.layout["date_order"] = ORDERS[order]
    return order


def _readings(text: str) -> tuple[date | None, date | None, date | None]:
    """The date under each of ORDERS. One that spells out its order is the same under all."""
    text = _FILLER.sub(" ", fold(text)).strip()
    if re.fullmatch(r"\d{8}", text):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}" if _date(text[:4], text[4:6], text[6:]) else text
    if re.fullmatch(r"\d{6}|\d{8}", text):
        text = f"{text[:2]}-{text[2:4]}-{text[4:]}"
    fields = re.findall(r"\d+|[^\W\d]+", text)
    words = [field for field in fields if not field.isdecimal()]
    numbers = [field for field in fields if field.isdecimal()]
    if re.search(r"[^\w\s,./'-]", text) or len(words) > 1 or (words and words[0] not in _MONTHS):
        return None, None, None
    if words:
        if len(numbers) == 1 and len(numbers[0]) == 4:
            numbers.append("1")
        numbers.insert(1, str(_MONTHS[words[0]]))
    elif re.fullmatch(r"\d{4}[-/]\d\d?", text):
        numbers.append("1")
    if len(numbers) != 3:
        return None, None, None
    first, middle, last = numbers
    if len(first) == 4:
        return (_date(first, middle, last),) * 3
    day_first = _date(last, middle, first)
    month_first = day_first if words else _date(last, first, middle)
    if len(last) == 4:
        return day_first, month_first, day_first if words else None
    return day_first, month_first, _date(first, middle, last)


def _date(year: str, month: str, day: str) -> date | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    number = int(year)
    if len(year) == 2:
        number += 2000 if 2000 + number <= date.today().year + 1 else 1900
    try:
        return date(number, int(month), int(day)) if FIRST_YEAR <= number <= LAST_YEAR else None
    except ValueError:
        return None

"""Recognises and parses a single date, time of day or time zone that is written as text."""

import re
from datetime import date, tzinfo
from functools import lru_cache
from typing import NamedTuple

from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.reading.notation.names import fold_text
from tradesim.market.settings import find_zone

# The years that 64 bits of nanoseconds can hold.
FIRST_YEAR = 1678
LAST_YEAR = 2261
MAX_DATE_CHARS = 60
MAX_TIME_CHARS = 100

PLAIN_NUMBER = r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?"
YEAR_MONTH = r"(19|20)\d\d(0[1-9]|1[0-2])"  # 202001
THOUSANDS_MARK = "[,.' \u00a0\u202f]"
GROUPED_UNIX_TIME = rf"\d{{1,3}}({THOUSANDS_MARK}\d{{3}}){{3,}}"  # as a spreadsheet may show it
# These two split a time into its date and its time of day. The first needs a date that is written in digits.
NUMERIC_DATE = r"^(?P<day>\d{8}|\d{1,4}[-/.]\d\d?[-/.]\d{1,4})[ T_,;.-]*(?P<clock>.*)$"
ANY_DATE = r"^(?P<day>.*?)(?:[ T_,;@-]+(?P<clock>\d\d?:\d\d.*|\d\d?[- ]?[AaPp][Mm]\b.*))?$"
DATE_FIRST_REWRITES = (  # each is a pattern and a replacement that put the whole date before the time of day
    (r"^(\d\d?:\d\d\S*(?: [AaPp][Mm])?),? (.*\d[-/. ,].*\d.*)$", r"\2 \1"),  # 09:30 31/01/2024
    (r"^(\D+\d\d?) (\d\d?:\d\d.*) (\d{4})$", r"\1 \3 \2"),  # Wed Jan 31 09:30:00 2024
)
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
MONTH_NUMBERS = {
    name[:letters]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for letters in range(3, len(name) + 1)
}
_FILLER_WORDS = re.compile(  # weekdays, the endings of ordinals, and other words that do not change a date
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|(?<=\d)(st|nd|rd|th)\b|\b(de|of|at)\b|[年月日]"
)
_CLOCK = re.compile(
    r"(?:(?P<hour>\d\d?)(?:[:.h-]?(?P<minute>\d\d)(?:[:.-]?(?P<second>\d\d)(?:[.,: ]?(?P<fraction>\d{1,9})\d*)?)?)?)?"
    r"[- ]?(?:(?P<half>[ap])\.? ?m\b\.?)?\s*(?P<zone>[-+a-z(\[].*)?",
    re.IGNORECASE,
)
# CST, IST and BST are left out: each names several zones.
_ZONE_ABBREVIATIONS = {
    "EST": "-5", "EDT": "-4", "CDT": "-5", "MST": "-7", "MDT": "-6", "PST": "-8", "PDT": "-7",
    "CEST": "+2", "EEST": "+3", "MSK": "+3", "JST": "+9", "KST": "+9", "HKT": "+8", "SGT": "+8",
    "AEST": "+10", "AEDT": "+11", "ET": "America/New_York", "CT": "America/Chicago", "PT": "America/Los_Angeles",
}  # fmt: skip
_ZONE_NAME = r"(?:UTC|GMT) ?[+-]\d\d?(?::?\d\d)?|[A-Z][A-Za-z]+(?:/[A-Z][A-Za-z_]+)+|\b[A-Z]{1,3}T\b|\bMSK\b"


class Clock(NamedTuple):
    """A time of day that was parsed from text."""

    time_ns: int  # since midnight
    zone_text: str  # whatever followed the time, such as "Z" or "EST". It may be empty


class DateReadings(NamedTuple):
    """The dates that text like 01/02/03 means if read day first, month first or year first; None if invalid."""

    day_first: date | None = None
    month_first: date | None = None
    year_first: date | None = None


@lru_cache(maxsize=256)
def parse_zone_suffix(text: str) -> tzinfo | None:
    """Return the time zone that the text after a time names, or None if it names no known zone.

    It may be written as Z, -05:00, GMT+0100 (Central European Time), EST or US/Eastern.
    """
    name = re.sub(r"(?<=\d)\s*[(\[].*|(?<=\d) [A-Z]{3,4}$", "", text).strip("()[] ")
    return find_zone(_ZONE_ABBREVIATIONS.get(name, name))


def zone_in_label(label: str) -> str | None:
    """Return the name of the time zone that a column name or a title states, as "Gmt time" does, or None."""
    candidates = re.findall(_ZONE_NAME, label) + re.findall(r"(?<![a-z])(?:utc|gmt)(?![a-z])", label.lower())
    names = (_ZONE_ABBREVIATIONS.get(candidate, candidate) for candidate in candidates)
    return next(filter(find_zone, names), None)


def looks_like_time(text: str) -> bool:
    """Return whether the text could be a timestamp: a date, with or without a time of day, or a Unix time."""
    text = text.strip().lstrip("'")
    if re.fullmatch(PLAIN_NUMBER, text):
        is_unix_time = bool(re.fullmatch(r"-?\d{9,19}(\.\d+)?", text))
        return is_unix_time or (len(text) == len("yyyymmdd") and is_date(text))
    if len(text) > MAX_TIME_CHARS:
        return False
    if re.fullmatch(GROUPED_UNIX_TIME, text):
        return True
    for pattern, replacement in DATE_FIRST_REWRITES:
        text = re.sub(pattern, replacement, text)
    parts = re.match(NUMERIC_DATE, text) or re.match(ANY_DATE, text)
    return bool(parts and is_date(parts["day"]) and parse_clock(parts["clock"] or ""))


def looks_like_clock(text: str) -> bool:
    """Return whether the text is a time of day without a date, such as 09:30 or 4 PM."""
    starts_as_clock = re.match(r"\d\d?(:\d\d| ?[AaPp][Mm])", text)
    return bool(starts_as_clock and parse_clock(text)) and not looks_like_time(text)


def parse_clock(text: str) -> Clock | None:
    """Return the time of day in a text such as "9:30 AM EST", or None if it holds none. Empty text is midnight."""
    parts = _CLOCK.fullmatch(" ".join(text.split()))
    if not parts:
        return None
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    if parts["half"] and hour <= 12:
        is_afternoon = parts["half"] in "pP"
        hour = hour % 12 + (12 if is_afternoon else 0)
    seconds = (hour * 60 + minute) * 60 + second
    fraction_ns = int((parts["fraction"] or "").ljust(9, "0"))
    time_ns = seconds * SECOND_NS + fraction_ns
    if minute > 59 or second > 59 or time_ns > DAY_NS:
        return None
    return Clock(time_ns, parts["zone"] or "")


def is_date(text: str) -> bool:
    """Return whether the text is a date, without a time of day, under some order of day, month and year."""
    return len(text) < MAX_DATE_CHARS and any(date_readings(text))


def date_readings(text: str) -> DateReadings:
    """Return the date that the text means if its day, its month or its year comes first.

    A text whose order is plain, such as 2024-01-31 or 31 Jan 2024, gives the same date for all three.
    """
    text = _separate_digits(_FILLER_WORDS.sub(" ", fold_text(text)).strip())
    fields = re.findall(r"\d+|[^\W\d]+", text)
    words = [field for field in fields if not field.isdecimal()]
    numbers = [field for field in fields if field.isdecimal()]
    has_odd_characters = re.search(r"[^\w\s,./'-]", text)
    if has_odd_characters or len(words) > 1 or (words and words[0] not in MONTH_NUMBERS):
        return DateReadings()

    # A month without a day, such as Jan 2024 or 2024-01, stands for its first day.
    if words:
        if len(numbers) == 1 and len(numbers[0]) == 4:
            numbers.append("1")
        numbers.insert(1, str(MONTH_NUMBERS[words[0]]))
    elif re.fullmatch(r"\d{4}[-/]\d\d?", text):
        numbers.append("1")
    if len(numbers) != 3:
        return DateReadings()

    first, middle, last = numbers
    if len(first) == 4:
        year_first = make_date(first, middle, last)
        return DateReadings(year_first, year_first, year_first)
    day_first = make_date(last, middle, first)
    month_first = day_first if words else make_date(last, first, middle)
    if len(last) == 4:
        return DateReadings(day_first, month_first, day_first if words else None)
    return DateReadings(day_first, month_first, make_date(first, middle, last))


def _separate_digits(text: str) -> str:
    """Return a date of six or eight bare digits with dashes between its fields. Return other text as it is."""
    if re.fullmatch(r"\d{8}", text) and make_date(text[:4], text[4:6], text[6:]):
        return f"{text[:4]}-{text[4:6]}-{text[6:]}"
    if re.fullmatch(r"\d{6}|\d{8}", text):
        return f"{text[:2]}-{text[2:4]}-{text[4:]}"
    return text


def make_date(year: str, month: str, day: str) -> date | None:
    """Return the date with these fields, or None if there is none. A two-digit year is put no later than next year."""
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    full_year = int(year)
    if len(year) == 2:
        century = 2000 if 2000 + full_year <= date.today().year + 1 else 1900
        full_year += century
    if not FIRST_YEAR <= full_year <= LAST_YEAR:
        return None
    try:
        return date(full_year, int(month), int(day))
    except ValueError:
        return None

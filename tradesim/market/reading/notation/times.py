"""One date, time of day or zone, as text."""

import re
from datetime import date, tzinfo
from functools import lru_cache

from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.reading.notation.names import fold
from tradesim.market.settings import find_zone

FIRST_YEAR, LAST_YEAR = 1678, 2261  # what nanoseconds in 64 bits can hold

DIGITS = r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d+)?"
YEAR_MONTH = r"(19|20)\d\d(0[1-9]|1[0-2])"  # 202001
GROUP_MARK = "[,.' \u00a0\u202f]"
GROUPED = rf"\d{{1,3}}({GROUP_MARK}\d{{3}}){{3,}}"  # a Unix time, as a spreadsheet may show it
NUMERIC_DATE = r"^(?P<day>\d{8}|\d{1,4}[-/.]\d\d?[-/.]\d{1,4})[ T_,;.-]*(?P<clock>.*)$"
ANY_DATE = r"^(?P<day>.*?)(?:[ T_,;@-]+(?P<clock>\d\d?:\d\d.*|\d\d?[- ]?[AaPp][Mm]\b.*))?$"
REORDER = (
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
MONTHS = {
    name[:letters]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for letters in range(3, len(name) + 1)
}
_FILLER = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|(?<=\d)(st|nd|rd|th)\b|\b(de|of|at)\b|[年月日]"
)
_CLOCK = re.compile(
    r"(?:(?P<hour>\d\d?)(?:[:.h-]?(?P<minute>\d\d)(?:[:.-]?(?P<second>\d\d)(?:[.,: ]?(?P<fraction>\d{1,9})\d*)?)?)?)?"
    r"[- ]?(?:(?P<half>[ap])\.? ?m\b\.?)?\s*(?P<zone>[-+a-z(\[].*)?",
    re.IGNORECASE,
)
# CST, IST and BST are left out: each names several zones.
_ABBREVIATIONS = {
    "EST": "-5", "EDT": "-4", "CDT": "-5", "MST": "-7", "MDT": "-6", "PST": "-8", "PDT": "-7",
    "CEST": "+2", "EEST": "+3", "MSK": "+3", "JST": "+9", "KST": "+9", "HKT": "+8", "SGT": "+8",
    "AEST": "+10", "AEDT": "+11", "ET": "America/New_York", "CT": "America/Chicago", "PT": "America/Los_Angeles",
}  # fmt: skip
_ZONE = r"(?:UTC|GMT) ?[+-]\d\d?(?::?\d\d)?|[A-Z][A-Za-z]+(?:/[A-Z][A-Za-z_]+)+|\b[A-Z]{1,3}T\b|\bMSK\b"


@lru_cache(maxsize=256)
def zone_after_time(text: str) -> tzinfo | None:
    """The zone in what follows a time: Z, -05:00, GMT+0100 (Central European Time), EST, US/Eastern."""
    text = re.sub(r"(?<=\d)\s*[(\[].*|(?<=\d) [A-Z]{3,4}$", "", text).strip("()[] ")
    return find_zone(_ABBREVIATIONS.get(text, text))


def zone_in_label(label: str) -> str | None:
    """The zone that a column's name or a title states: Gmt time, Time (EET), Europe/Berlin."""
    stated = [*re.findall(_ZONE, label), *re.findall(r"(?<![a-z])(?:utc|gmt)(?![a-z])", label.lower())]
    return next((name for name in (_ABBREVIATIONS.get(name, name) for name in stated) if find_zone(name)), None)


def looks_like_time(text: str) -> bool:
    text = text.strip().lstrip("'")
    if re.fullmatch(DIGITS, text):
        return bool(re.fullmatch(r"-?\d{9,19}(\.\d+)?", text)) or (len(text) == 8 and is_date(text))
    if len(text) > 100:
        return False
    if re.fullmatch(GROUPED, text):
        return True
    for pattern, replacement in REORDER:
        text = re.sub(pattern, replacement, text)
    parts = re.match(NUMERIC_DATE, text) or re.match(ANY_DATE, text)
    return bool(parts and is_date(parts["day"]) and read_clock(parts["clock"] or ""))


def looks_like_clock(text: str) -> bool:
    return bool(re.match(r"\d\d?(:\d\d| ?[AaPp][Mm])", text) and read_clock(text)) and not looks_like_time(text)


def read_clock(text: str) -> tuple[int, str] | None:
    """Nanoseconds since midnight, and whatever follows to name the zone."""
    parts = _CLOCK.fullmatch(" ".join(text.split()))
    if not parts:
        return None
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    if parts["half"] and hour <= 12:
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    clock = ((hour * 60 + minute) * 60 + second) * SECOND_NS + int((parts["fraction"] or "").ljust(9, "0"))
    if minute > 59 or second > 59 or clock > DAY_NS:
        return None
    return clock, parts["zone"] or ""


def is_date(text: str) -> bool:
    return len(text) < 60 and any(date_readings(text))


def date_readings(text: str) -> tuple[date | None, date | None, date | None]:
    """The date with the day, the month and the year first. One that spells out its order is the same under all."""
    text = _FILLER.sub(" ", fold(text)).strip()
    if re.fullmatch(r"\d{8}", text):
        text = f"{text[:4]}-{text[4:6]}-{text[6:]}" if make_date(text[:4], text[4:6], text[6:]) else text
    if re.fullmatch(r"\d{6}|\d{8}", text):
        text = f"{text[:2]}-{text[2:4]}-{text[4:]}"
    fields = re.findall(r"\d+|[^\W\d]+", text)
    words = [field for field in fields if not field.isdecimal()]
    numbers = [field for field in fields if field.isdecimal()]
    if re.search(r"[^\w\s,./'-]", text) or len(words) > 1 or (words and words[0] not in MONTHS):
        return None, None, None
    if words:
        if len(numbers) == 1 and len(numbers[0]) == 4:
            numbers.append("1")
        numbers.insert(1, str(MONTHS[words[0]]))
    elif re.fullmatch(r"\d{4}[-/]\d\d?", text):
        numbers.append("1")
    if len(numbers) != 3:
        return None, None, None
    first, middle, last = numbers
    if len(first) == 4:
        return (make_date(first, middle, last),) * 3
    day_first = make_date(last, middle, first)
    month_first = day_first if words else make_date(last, first, middle)
    if len(last) == 4:
        return day_first, month_first, day_first if words else None
    return day_first, month_first, make_date(first, middle, last)


def make_date(year: str, month: str, day: str) -> date | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    number = int(year)
    if len(year) == 2:
        number += 2000 if 2000 + number <= date.today().year + 1 else 1900
    try:
        return date(number, int(month), int(day)) if FIRST_YEAR <= number <= LAST_YEAR else None
    except ValueError:
        return None

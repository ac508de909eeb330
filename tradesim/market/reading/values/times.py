"""A column of times, in any form, as nanoseconds in UTC."""

import re
from collections.abc import Sequence
from datetime import UTC, tzinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.reading.notation import times as notation
from tradesim.market.reading.notation.numbers import (
    as_text,
    examples,
    is_numeric,
    mostly,
    parse_numbers,
    sample,
    to_numpy,
)
from tradesim.market.reading.notation.times import FIRST_YEAR, LAST_YEAR
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import utc_times
from tradesim.market.reading.values.dates import TIME_CURE, read_dates
from tradesim.market.reading.values.zones import name_of, to_utc, zone_with
from tradesim.market.settings import ReadSettings, find_zone

EXCEL_1970 = 25_569  # days since 1899-12-30
LATEST_SECOND = 9.2e9
INTRADAY_BARS = 4  # a day; daily bars may show a few times of day too
_UNITS = {"seconds": SECOND_NS, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d([0-5]\d(\d{3})?)?)?)?"


class _LocalTimes(NamedTuple):
    """Times as a clock showed them. Row i is in zones[zone_of[i]], or zones[0]; None is a zone not named."""

    local: np.ndarray
    zones: list[tzinfo | None]
    zone_of: np.ndarray | None = None
    counted: bool = False  # from 1970 in UTC, which says nothing of the market's zone


def read_times(
    dates: pd.Series, clocks: pd.Series | None, symbols: pd.Categorical, settings: ReadSettings, report: ReadReport
) -> tuple[pd.Series, list[str | None], bool]:
    """The times in UTC, the zone that each symbol's were given in, and whether the times of day were needed."""
    report.refuse("the time is missing at {first}. Correct or remove it.", dates, dates.isna().to_numpy())
    count = len(symbols.categories)
    if isinstance(dates.dtype, pd.DatetimeTZDtype):
        report.layout.update(time_format="timestamps", timezone="as the data says")
        utc = dates.dt.tz_convert("UTC")
        if dates.dtype.unit != "ns":
            utc = utc_times(_read_column(dates, None, settings, report).local, dates.index)
        return utc, [name_of(dates.dtype.tz)] * count, False
    times, used_clocks = _read_column(dates, clocks, settings, report), False
    if clocks is not None and times.zones == [None] and not (times.local % DAY_NS).any():
        midnights, times, used_clocks = times.local, _read_clock_column(clocks, settings, report), True
        times = times._replace(local=times.local + midnights)

    report.layout["timezone"] = "as the data says"
    if None in times.zones:
        report.layout["timezone"] = settings.timezone or "none given, read as UTC"
        if len(times.zones) > 1 and not settings.timezone:
            report.note("some times name a zone and some do not. Those are read as UTC; --timezone gives another.")
    zones = [zone or find_zone(settings.timezone or "UTC") or UTC for zone in times.zones]
    if times.zone_of is None:
        utc_ns = to_utc(times.local, zones[0], symbols.codes, dates.index, report)
        name = settings.timezone if times.counted else name_of(zones[0])
        return utc_times(utc_ns, dates.index), [name] * count, used_clocks
    for code, zone in enumerate(zones):
        rows = times.zone_of == code
        times.local[rows] = to_utc(times.local[rows], zone, symbols.codes[rows], dates.index[rows], report)
    names: list[str | None] = [None] * count
    for code, rows in pd.Series(symbols.codes).groupby(symbols.codes).indices.items():
        names[code] = zone_with(zones, times.zone_of[rows], times.local[rows], likely=names[code - 1])
    return utc_times(times.local, dates.index), names, used_clocks


def _unreadable(column: pd.Series, position: int | np.integer, report: ReadReport, why: str = "") -> InputError:
    return report.error(f"cannot read the time {report.quote(column, position)}{why}. {TIME_CURE}")


def _read_column(
    column: pd.Series, clocks: pd.Series | None, settings: ReadSettings, report: ReadReport
) -> _LocalTimes:
    if column.dtype.kind == "M":
        report.layout["time_format"] = "timestamps"
        stamps = pd.DatetimeIndex(column)
        scale = int(np.timedelta64(1, stamps.unit) / np.timedelta64(1, "ns"))
        return _LocalTimes(_scaled(stamps.asi8, scale, column, report), [UTC if stamps.tz else None])
    if is_numeric(column):
        numbers = column.to_numpy(np.int64 if column.dtype.kind in "iu" else float)
        return _read_numbers(numbers, column, settings, report)
    text = as_text(column)
    if all(re.fullmatch(notation.GROUPED, example) for example in examples(column)):
        text = pc.replace_substring_regex(text, notation.GROUP_MARK, "")
        column = pd.Series(pd.arrays.ArrowExtensionArray(text), index=column.index)
    if not mostly(re.compile(notation.DIGITS).fullmatch, examples(column)):
        return _read_text(text, column, clocks, settings, report)
    try:
        numbers = to_numpy(pc.utf8_trim_whitespace(text).cast(pa.int64()), np.int64)
    except pa.ArrowInvalid:
        mark = "," if any("," in example for example in examples(column)) else "."
        numbers = parse_numbers(column, mark)[0].to_numpy()
    return _read_numbers(numbers, column, settings, report)


def _scaled(counts: np.ndarray, scale: int | np.ndarray, column: pd.Series, report: ReadReport) -> np.ndarray:
    limit = LATEST_SECOND * SECOND_NS / scale
    if max(-int(counts.min()), int(counts.max())) > np.min(limit) and (beyond := np.abs(counts) > limit).any():
        raise _unreadable(column, beyond.argmax(), report, f": it is not between {FIRST_YEAR} and {LAST_YEAR}")
    if counts.dtype.kind != "f":
        return counts * scale
    # A float holds about a microsecond of today's date, so finer digits are noise.
    return np.round(counts * (scale / 1_000)).astype(np.int64) * 1_000


def _read_numbers(numbers: np.ndarray, column: pd.Series, settings: ReadSettings, report: ReadReport) -> _LocalTimes:
    if not np.isfinite(numbers).all():
        raise _unreadable(column, np.isfinite(numbers).argmin(), report)
    low, high = numbers.min(), numbers.max()
    if numbers.dtype.kind == "f" and max(-low, high) < 2**53 and not (numbers % 1).any():
        numbers = numbers.astype(np.int64)
    if low > LAST_YEAR and high < 80_000:
        report.layout["time_format"] = "spreadsheet day numbers"
        local = np.round((numbers - EXCEL_1970) * 86_400).astype(np.int64) * SECOND_NS
        report.note(f"times are read as a spreadsheet's day numbers: {numbers[0]} is {pd.Timestamp(local[0])}.")
        return _LocalTimes(local, [None])
    if numbers.dtype.kind == "i" and low > 0:
        spread = numbers[:: max(len(numbers) // 100, 1)]
        if 80_000 <= high < 10**8 or all(re.fullmatch(_COMPACT, str(number)) for number in spread):
            text = pc.utf8_lpad(pa.chunked_array([numbers]).cast(pa.string()), 6 if high < 10**6 else 8, "0")
            return _read_text(text, column, None, settings, report)
    if max(-low, high) < 10**8:
        raise _unreadable(column, 0, report, ": the numbers are too small to be dates or Unix times")

    unit = next((name for name, scale in _UNITS.items() if max(-low, high) < 1e20 / scale), "nanoseconds")
    scales: int | np.ndarray = _UNITS[unit]
    if low > 0 and high / low > 100:
        # An exchange may change its unit from one file to the next. From 1989 to 2096 the size gives it away.
        each = 1_000 ** (3 - np.searchsorted([1e11, 1e14, 1e17], numbers))
        seconds = numbers * (each / SECOND_NS)
        if seconds.min() > 6e8 and seconds.max() < 4e9:
            unit, scales = "time in mixed units", each
    report.layout["time_format"] = f"Unix {unit}"
    return _LocalTimes(_scaled(numbers, scales, column, report), [UTC], counted=True)


def _read_text(
    text: pa.ChunkedArray, column: pd.Series, clock_cells: pd.Series | None, settings: ReadSettings, report: ReadReport
) -> _LocalTimes:
    report.layout["time_format"] = f"text like {text[0].as_py().strip()}"
    if (times := _read_iso(text)) is not None:
        return times
    text = pc.utf8_trim(text, " \t\n\u00a0'\"=")
    for pattern, replacement in notation.REORDER:
        if re.match(pattern, text[0].as_py()):
            text = pc.replace_substring_regex(text, pattern, replacement)
    days, clocks = _split(text)
    distinct, day_of = _distinct(days)

    def locate(day: int) -> str:
        return report.quote(column, (day_of == day).argmax())

    clock_texts, clock_of = _distinct(clocks)
    clocks_seen = len(clock_texts) if clock_cells is None else sample(clock_cells).nunique()
    intraday = min(clocks_seen, len(day_of) / len(distinct)) >= INTRADAY_BARS
    midnights = read_dates(distinct, intraday, settings.day_first, locate, report)
    times = _read_clocks(clock_texts, clock_of, column, settings, report)
    times.local[:] += midnights[day_of]
    return times


def _read_iso(text: pa.ChunkedArray) -> _LocalTimes | None:
    """The fast way, for ISO 8601 throughout."""
    least, most = pc.min_max(text).as_py().values()
    if not str(FIRST_YEAR) <= least[:4] <= most[:4] <= str(LAST_YEAR):  # Arrow may wrap other years round
        return None
    for zone in (None, UTC):
        try:
            kind = pa.timestamp("ns", tz=zone)
            text.slice(0, 1).cast(kind)
            times = to_numpy(text.cast(kind).cast(pa.int64()), np.int64)
        except pa.ArrowInvalid:
            continue
        if zone is None or pc.all(pc.ends_with(text, "Z")).as_py():
            return _LocalTimes(times, [zone])
        endings, ending_of = _distinct(pc.utf8_slice_codeunits(text, -6))
        stated = [find_zone(re.sub(r".*(?=[-+Z])", "", ending)) or UTC for ending in endings]
        times += np.array([pd.Timedelta(offset.utcoffset(None)).value for offset in stated])[ending_of]
        return _in_zones(times, stated, ending_of)
    return None


def _split(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """The date and the rest."""
    first = re.match(notation.NUMERIC_DATE, text[0].as_py())
    if first and first.string.isascii():
        # Cutting at a fixed place is several times faster than capturing, and most files pad their fields.
        day, gap = re.sub(r"\d", r"\\d", re.escape(first["day"])), first.string[first.end("day") : first.start("clock")]
        rest = r"\d" if first["clock"] else "$"
        if pc.all(pc.match_substring_regex(text, f"^{day}[{re.escape(gap) or 'T'}]{{{len(gap)}}}{rest}")).as_py():
            cuts = (0, first.end("day")), (first.start("clock"), 200)
            days, clocks = (pc.utf8_slice_codeunits(text, *cut) for cut in cuts)
            return days, clocks
    parts = pc.extract_regex(text, notation.NUMERIC_DATE) if first else None
    if parts is None or parts.null_count:
        parts = pc.extract_regex(text, "(?s)" + notation.ANY_DATE)
    return pc.struct_field(parts, "day"), pc.struct_field(parts, "clock")


def _distinct(text: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """The distinct values in order of appearance, and which one each row has."""
    encoded = text.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _read_clock_column(column: pd.Series, settings: ReadSettings, report: ReadReport) -> _LocalTimes:
    report.refuse("the time of day is missing at {first}. Correct or remove it.", column, column.isna().to_numpy())
    if column.dtype.kind == "m":
        return _LocalTimes(column.to_numpy("m8[ns]").view(np.int64), [None])
    texts, text_of = _distinct(as_text(column))
    texts = [text.strip() for text in texts]
    if all(re.fullmatch(r"0([.,]\d+)?", text) for text in texts):  # a spreadsheet's fractions of a day
        seconds = np.array([round(float(text.replace(",", ".")) * 86_400) for text in texts])
        return _LocalTimes(seconds[text_of] * SECOND_NS, [None])
    if all(re.fullmatch(r"\d+(\.0)?", text) for text in texts):  # 930 or 93000, its leading zero lost
        texts = [text.removesuffix(".0") for text in texts]
        longest = max(map(len, texts))
        texts = [text.zfill(9 if longest > 6 else longest + longest % 2) for text in texts]
    return _read_clocks(texts, text_of, column, settings, report)


def _read_clocks(
    texts: list[str], text_of: np.ndarray, column: pd.Series, settings: ReadSettings, report: ReadReport
) -> _LocalTimes:
    clocks, stated = np.zeros(len(texts), np.int64), []
    for position, text in enumerate(texts):
        if not (clock := notation.read_clock(text)):
            raise _unreadable(column, (text_of == position).argmax(), report)
        clocks[position], label = clock
        stated.append(notation.zone_after_time(label) if label else None)
        if label and not stated[-1] and not (settings.timezone and label.isalpha()):
            where = report.quote(column, (text_of == position).argmax())
            raise report.error(f"cannot tell which time zone {label!r} is, in {where}. Give it with --timezone.")
    return _in_zones(clocks[text_of], stated, text_of)


def _in_zones(local: np.ndarray, stated: Sequence[tzinfo | None], stated_of: np.ndarray) -> _LocalTimes:
    zones = list(dict.fromkeys(stated))
    zone_of = np.array([*map(zones.index, stated)], np.int16)[stated_of] if len(zones) > 1 else None
    return _LocalTimes(local, zones, zone_of)

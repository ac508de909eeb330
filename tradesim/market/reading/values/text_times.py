"""Parses columns of timestamps and times of day that are written as text."""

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
from tradesim.market.reading.notation.cells import sample_rows, to_arrow_text, to_numpy
from tradesim.market.reading.notation.times import (
    ANY_DATE,
    DATE_FIRST_REWRITES,
    FIRST_YEAR,
    LAST_YEAR,
    NUMERIC_DATE,
    parse_clock,
    parse_zone_suffix,
)
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.values.dates import TIME_CURE, read_dates
from tradesim.market.settings import ReadSettings, find_zone

DAY_SECONDS = DAY_NS // SECOND_NS
MIN_INTRADAY_BARS = 4  # in a day. Daily bars may show a few different times of day too
MAX_TIMESTAMP_CHARS = 200


class LocalTimes(NamedTuple):
    """Times as a clock showed them, with the time zone that each was written in."""

    local_ns: np.ndarray  # (rows,) int64, since 1970 on that clock
    zones: list[tzinfo | None]  # the distinct zones, with None for times that name none
    zone_codes: np.ndarray | None = None  # (rows,) positions in `zones`, or None if there is only one
    is_unix: bool = False  # Unix times are in UTC, but say nothing about the market's zone


def unreadable_time(cells: pd.Series, position: int | np.integer, report: ReadReport, why: str = "") -> InputError:
    """Return the error that quotes a cell which cannot be read as a time. `why` is inserted after the quotation."""
    return report.error(f"cannot read the time {report.quote(cells, position)}{why}. {TIME_CURE}")


def read_text_times(
    text: pa.ChunkedArray, cells: pd.Series, clock_cells: pd.Series | None, settings: ReadSettings, report: ReadReport
) -> LocalTimes:
    """Parse dates or timestamps in any supported notation. Each distinct date and time of day is parsed only once.

    `cells` is the column as it was written, for messages. `clock_cells` is any separate column of times of day, and is
    used only to tell whether the bars are intraday.
    """
    report.layout["time_format"] = f"text like {text[0].as_py().strip()}"
    times = _read_iso(text)
    if times is not None:
        return times

    text = pc.utf8_trim(text, " \t\n\u00a0'\"=")
    for pattern, replacement in DATE_FIRST_REWRITES:
        if re.match(pattern, text[0].as_py()):
            text = pc.replace_substring_regex(text, pattern, replacement)
    dates, clocks = _split_date_from_clock(text)
    date_texts, date_codes = _distinct(dates)
    clock_texts, clock_codes = _distinct(clocks)

    def quote_date(code: int) -> str:
        """Quote, for an error message, the first cell that holds distinct date number `code`, and say where it is."""
        return report.quote(cells, (date_codes == code).argmax())

    distinct_clocks = len(clock_texts) if clock_cells is None else sample_rows(clock_cells).nunique()
    rows_per_date = len(date_codes) / len(date_texts)
    intraday = min(distinct_clocks, rows_per_date) >= MIN_INTRADAY_BARS
    midnights = read_dates(date_texts, intraday, settings.day_first, quote_date, report)
    times = _read_clocks(clock_texts, clock_codes, cells, settings, report)
    times.local_ns[:] += midnights[date_codes]
    return times


def read_clock_column(cells: pd.Series, settings: ReadSettings, report: ReadReport) -> LocalTimes:
    """Parse a column of times of day, such as 09:30, 93000 or a spreadsheet's 0.396, as nanoseconds since midnight."""
    report.refuse_rows("the time of day is missing at {first}. Correct or remove it.", cells, cells.isna().to_numpy())
    if cells.dtype.kind == "m":
        return LocalTimes(cells.to_numpy("m8[ns]").view(np.int64), [None])
    texts, codes = _distinct(to_arrow_text(cells))
    texts = [text.strip() for text in texts]
    if all(re.fullmatch(r"0([.,]\d+)?", text) for text in texts):  # a spreadsheet's fractions of a day
        seconds = np.array([round(float(text.replace(",", ".")) * DAY_SECONDS) for text in texts])
        return LocalTimes(seconds[codes] * SECOND_NS, [None])
    if all(re.fullmatch(r"\d+(\.0)?", text) for text in texts):  # 930 or 93000, with its leading zero lost
        texts = [text.removesuffix(".0") for text in texts]
        longest = max(map(len, texts))
        width = len("hhmmssfff") if longest > len("hhmmss") else longest + longest % 2
        texts = [text.zfill(width) for text in texts]
    return _read_clocks(texts, codes, cells, settings, report)


def _read_iso(text: pa.ChunkedArray) -> LocalTimes | None:
    """Parse timestamps with Arrow, which is fast, if every one is in ISO 8601. Otherwise return None."""
    extremes = pc.min_max(text).as_py()
    first_year = extremes["min"][:4]
    last_year = extremes["max"][:4]
    if not str(FIRST_YEAR) <= first_year <= last_year <= str(LAST_YEAR):  # Arrow may overflow on other years
        return None
    naive_ns = _cast_to_nanoseconds(text, zone=None)
    if naive_ns is not None:
        return LocalTimes(naive_ns, [None])
    times_ns = _cast_to_nanoseconds(text, zone=UTC)
    if times_ns is None:
        return None
    if pc.all(pc.ends_with(text, "Z")).as_py():
        return LocalTimes(times_ns, [UTC])

    # Arrow has converted the times to UTC. Their offsets are put back, since those show the market's zone.
    endings, ending_codes = _distinct(pc.utf8_slice_codeunits(text, -len("+00:00")))
    zones = [find_zone(re.sub(r".*(?=[-+Z])", "", ending)) or UTC for ending in endings]
    offsets_ns = np.array([pd.Timedelta(zone.utcoffset(None)).value for zone in zones])
    times_ns += offsets_ns[ending_codes]
    return _with_zones(times_ns, zones, ending_codes)


def _cast_to_nanoseconds(text: pa.ChunkedArray, zone: tzinfo | None) -> np.ndarray | None:
    """Return ISO 8601 text as int64 nanoseconds, or None if Arrow refuses it.

    Arrow accepts times with an offset only if `zone` is given, and times without one only if it is None.
    """
    timestamp_type = pa.timestamp("ns", tz=zone)
    try:
        text.slice(0, 1).cast(timestamp_type)  # if the first is refused, the rest need not be tried
        return to_numpy(text.cast(timestamp_type).cast(pa.int64()), np.int64)
    except pa.ArrowInvalid:
        return None


def _split_date_from_clock(text: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Return the date in each timestamp, and the text after it, which holds any time of day and zone."""
    first = re.match(NUMERIC_DATE, text[0].as_py())
    if first and _all_have_same_shape(text, first):
        # Cutting at a fixed place is several times faster than capturing, and most files pad their fields.
        dates = pc.utf8_slice_codeunits(text, 0, first.end("day"))
        clocks = pc.utf8_slice_codeunits(text, first.start("clock"), MAX_TIMESTAMP_CHARS)
        return dates, clocks
    parts = pc.extract_regex(text, NUMERIC_DATE) if first else None
    if parts is None or parts.null_count:
        parts = pc.extract_regex(text, "(?s)" + ANY_DATE)
    return pc.struct_field(parts, "day"), pc.struct_field(parts, "clock")


def _all_have_same_shape(text: pa.ChunkedArray, first: re.Match[str]) -> bool:
    """Return whether every timestamp has its date and the start of its time at the same character offsets as the first.

    `first` is the regex match of the first timestamp in `text`.
    """
    if not first.string.isascii():
        return False
    date_pattern = re.sub(r"\d", r"\\d", re.escape(first["day"]))
    gap = first.string[first.end("day") : first.start("clock")]
    gap_pattern = f"[{re.escape(gap) or 'T'}]{{{len(gap)}}}"
    clock_pattern = r"\d" if first["clock"] else "$"
    return pc.all(pc.match_substring_regex(text, f"^{date_pattern}{gap_pattern}{clock_pattern}")).as_py()


def _distinct(text: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts in order of appearance, and each row's position among them."""
    encoded = text.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _read_clocks(
    texts: list[str], codes: np.ndarray, cells: pd.Series, settings: ReadSettings, report: ReadReport
) -> LocalTimes:
    """Return each row's time of day and zone, given the distinct `texts` and each row's position among them."""
    clocks_ns = np.zeros(len(texts), np.int64)
    zones = []
    for code, text in enumerate(texts):
        clock = parse_clock(text)
        if clock is None:
            raise unreadable_time(cells, (codes == code).argmax(), report)
        clocks_ns[code] = clock.time_ns
        zone = parse_zone_suffix(clock.zone_text) if clock.zone_text else None
        # The `timezone` setting stands in for an abbreviation that names several zones, such as CST.
        user_names_zone = settings.timezone and clock.zone_text.isalpha()
        if clock.zone_text and zone is None and not user_names_zone:
            cell = report.quote(cells, (codes == code).argmax())
            raise report.error(
                f"cannot tell which time zone {clock.zone_text!r} is, in {cell}. Give it with --timezone."
            )
        zones.append(zone)
    return _with_zones(clocks_ns[codes], zones, codes)


def _with_zones(local_ns: np.ndarray, zones: Sequence[tzinfo | None], codes: np.ndarray) -> LocalTimes:
    """Return LocalTimes in which row i is in the zone `zones[codes[i]]`, with repeated zones merged."""
    distinct = list(dict.fromkeys(zones))
    if len(distinct) == 1:
        return LocalTimes(local_ns, distinct)
    merged_codes = np.array([distinct.index(zone) for zone in zones], np.int16)
    return LocalTimes(local_ns, distinct, merged_codes[codes])

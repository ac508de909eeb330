"""Parses a column of times into UTC, whether it holds timestamps, text, Unix times or a spreadsheet's day numbers."""

import re
from datetime import UTC
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.reading.notation.cells import example_texts, is_numeric, to_arrow_text, to_numpy, true_for_most
from tradesim.market.reading.notation.numbers import parse_numbers
from tradesim.market.reading.notation.times import (
    FIRST_YEAR,
    GROUPED_UNIX_TIME,
    LAST_YEAR,
    PLAIN_NUMBER,
    THOUSANDS_MARK,
)
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import utc_times
from tradesim.market.reading.values.text_times import (
    DAY_SECONDS,
    LocalTimes,
    read_clock_column,
    read_text_times,
    unreadable_time,
)
from tradesim.market.reading.values.zones import to_utc, zone_matching_offsets, zone_name
from tradesim.market.settings import ReadSettings, find_zone

SPREADSHEET_1970 = 25_569  # a spreadsheet counts days from 1899-12-30, and this is its number for 1970-01-01
SPREADSHEET_LIMIT = 80_000  # its day numbers are below this, which is in 2119
MIN_UNIX_TIME = 10**8  # in seconds, this is in 1973. Smaller numbers may be dates such as 20240131
MAX_SECONDS_FROM_1970 = 9.2e9  # that 64 bits of nanoseconds can hold
UNIX_UNITS_NS = {"seconds": SECOND_NS, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
UNIX_UNIT_LIMITS = (1e11, 1e14, 1e17)  # Unix times in each unit but the last are below these
MIXED_UNITS_RATIO = 100  # if the largest Unix time is this many times the smallest, their units may differ
MIXED_UNITS_SECONDS = (6e8, 4e9)  # from 1989 to 2096, a Unix time's size shows its unit
_COMPACT_TIME = re.compile(  # 20240131, and then perhaps the hour, minute, second and millisecond
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d([0-5]\d(\d{3})?)?)?)?"
)


class ParsedTimes(NamedTuple):
    """A table's timestamps in UTC, with each symbol's original time zone and whether a time-of-day column was used."""

    utc: pd.Series
    zones: list[str | None]  # the zone that each symbol's times were written in, by symbol code. None is UTC
    used_clocks: bool  # whether the separate column of times of day was needed


def read_times(
    dates: pd.Series, clocks: pd.Series | None, symbols: pd.Categorical, settings: ReadSettings, report: ReadReport
) -> ParsedTimes:
    """Parse a column of dates or timestamps into UTC. A column of `clocks` is added to them if they are bare dates."""
    report.refuse_rows("the time is missing at {first}. Correct or remove it.", dates, dates.isna().to_numpy())
    if isinstance(dates.dtype, pd.DatetimeTZDtype):
        report.layout.update(time_format="timestamps", timezone="as the data says")
        if dates.dtype.unit == "ns":
            utc = dates.dt.tz_convert("UTC")
        else:
            utc = utc_times(_read_datetimes(dates, report).local_ns, dates.index)
        return ParsedTimes(utc, [zone_name(dates.dtype.tz)] * len(symbols.categories), used_clocks=False)

    times = _read_local_times(dates, clocks, settings, report)
    used_clocks = clocks is not None and times.zones == [None] and not (times.local_ns % DAY_NS).any()
    if used_clocks:
        times_of_day = read_clock_column(clocks, settings, report)
        times = times_of_day._replace(local_ns=times_of_day.local_ns + times.local_ns)

    report.layout["timezone"] = "as the data says"
    if None in times.zones:
        report.layout["timezone"] = settings.timezone or "none given, read as UTC"
        if len(times.zones) > 1 and not settings.timezone:
            report.note("some times name a zone and some do not. Those are read as UTC; --timezone gives another.")
    utc_ns, zone_names = _convert_to_utc(times, symbols, dates.index, settings, report)
    return ParsedTimes(utc_times(utc_ns, dates.index), zone_names, used_clocks)


def _convert_to_utc(
    times: LocalTimes, symbols: pd.Categorical, rows: pd.Index, settings: ReadSettings, report: ReadReport
) -> tuple[np.ndarray, list[str | None]]:
    """Return local times as nanoseconds since 1970 UTC, and the name of each symbol's time zone.

    Times that name no zone are taken to be in the `timezone` setting's, or else in UTC.
    """
    default_zone = find_zone(settings.timezone or "UTC") or UTC
    zones = [zone or default_zone for zone in times.zones]
    if times.zone_codes is None:
        (zone,) = zones
        name = settings.timezone if times.is_unix else zone_name(zone)
        return to_utc(times.local_ns, zone, symbols.codes, rows, report), [name] * len(symbols.categories)

    utc_ns = times.local_ns  # converted in place, to save memory
    for zone_code, zone in enumerate(zones):
        in_zone = times.zone_codes == zone_code
        utc_ns[in_zone] = to_utc(utc_ns[in_zone], zone, symbols.codes[in_zone], rows[in_zone], report)
    names: list[str | None] = [None] * len(symbols.categories)
    for code, positions in pd.Series(symbols.codes).groupby(symbols.codes).indices.items():
        previous_symbols_zone = names[code - 1]
        names[code] = zone_matching_offsets(
            zones, times.zone_codes[positions], utc_ns[positions], previous_symbols_zone
        )
    return utc_ns, names


def _read_local_times(
    cells: pd.Series, clocks: pd.Series | None, settings: ReadSettings, report: ReadReport
) -> LocalTimes:
    """Parse a column of timestamps, numbers or text into the times that a local clock showed, with any zones named."""
    if cells.dtype.kind == "M":
        return _read_datetimes(cells, report)
    if is_numeric(cells):
        numbers = cells.to_numpy(np.int64 if cells.dtype.kind in "iu" else float)
        return _read_numeric_times(numbers, cells, settings, report)

    text = to_arrow_text(cells)
    examples = example_texts(cells)
    if all(re.fullmatch(GROUPED_UNIX_TIME, example) for example in examples):
        text = pc.replace_substring_regex(text, THOUSANDS_MARK, "")
        cells = pd.Series(pd.arrays.ArrowExtensionArray(text), index=cells.index)
        examples = example_texts(cells)
    if not true_for_most(re.compile(PLAIN_NUMBER).fullmatch, examples):
        return read_text_times(text, cells, clocks, settings, report)
    try:
        numbers = to_numpy(pc.utf8_trim_whitespace(text).cast(pa.int64()), np.int64)
    except pa.ArrowInvalid:
        decimal_mark = "," if any("," in example for example in examples) else "."
        values, _ = parse_numbers(cells, decimal_mark)
        numbers = values.to_numpy()
    return _read_numeric_times(numbers, cells, settings, report)


def _read_datetimes(cells: pd.Series, report: ReadReport) -> LocalTimes:
    """Convert a column of datetime type to nanoseconds since 1970, marked as UTC if it has a time zone."""
    report.layout["time_format"] = "timestamps"
    times = pd.DatetimeIndex(cells)
    unit_ns = int(np.timedelta64(1, times.unit) / np.timedelta64(1, "ns"))
    return LocalTimes(_to_nanoseconds(times.asi8, unit_ns, cells, report), [UTC if times.tz else None])


def _read_numeric_times(
    numbers: np.ndarray, cells: pd.Series, settings: ReadSettings, report: ReadReport
) -> LocalTimes:
    """Parse numbers as a spreadsheet's day numbers, dates such as 20240131, or Unix times, according to their size."""
    if not np.isfinite(numbers).all():
        raise unreadable_time(cells, np.isfinite(numbers).argmin(), report)
    lowest = numbers.min()
    highest = numbers.max()
    magnitude = max(-lowest, highest)
    if numbers.dtype.kind == "f" and magnitude < 2**53 and not (numbers % 1).any():  # exact whole numbers
        numbers = numbers.astype(np.int64)

    if lowest > LAST_YEAR and highest < SPREADSHEET_LIMIT:  # smaller numbers may be years
        report.layout["time_format"] = "spreadsheet day numbers"
        local_ns = np.round((numbers - SPREADSHEET_1970) * DAY_SECONDS).astype(np.int64) * SECOND_NS
        report.note(f"times are read as a spreadsheet's day numbers: {numbers[0]} is {pd.Timestamp(local_ns[0])}.")
        return LocalTimes(local_ns, [None])

    is_positive_integer = numbers.dtype.kind == "i" and lowest > 0
    if is_positive_integer and (SPREADSHEET_LIMIT <= highest < MIN_UNIX_TIME or _are_compact_times(numbers)):
        width = len("yymmdd") if highest < 10**6 else len("yyyymmdd")  # leading zeros have been lost
        text = pc.utf8_lpad(pa.chunked_array([numbers]).cast(pa.string()), width, "0")
        return read_text_times(text, cells, None, settings, report)

    if magnitude < MIN_UNIX_TIME:
        raise unreadable_time(cells, 0, report, ": the numbers are too small to be dates or Unix times")
    unit = list(UNIX_UNITS_NS)[sum(magnitude >= limit for limit in UNIX_UNIT_LIMITS)]
    unit_ns: int | np.ndarray = UNIX_UNITS_NS[unit]
    if lowest > 0 and highest / lowest > MIXED_UNITS_RATIO:
        row_units_ns = _unit_of_each(numbers)
        if row_units_ns is not None:
            unit = "time in mixed units"
            unit_ns = row_units_ns
    report.layout["time_format"] = f"Unix {unit}"
    return LocalTimes(_to_nanoseconds(numbers, unit_ns, cells, report), [UTC], is_unix=True)


def _are_compact_times(numbers: np.ndarray) -> bool:
    """Return whether about 100 evenly spaced integers of a column all spell a date, as 202401310930 does."""
    sample = numbers[:: max(len(numbers) // 100, 1)]
    return all(_COMPACT_TIME.fullmatch(str(number)) for number in sample)


def _unit_of_each(unix_times: np.ndarray) -> np.ndarray | None:
    """Return the length in nanoseconds of each Unix time's unit (s, ms, µs or ns), judged by the time's size.

    Return None if that gives implausible dates. Units can be mixed in one column when users join files from an exchange
    that changed its format.
    """
    units_ns = np.array(list(UNIX_UNITS_NS.values()))[np.searchsorted(UNIX_UNIT_LIMITS, unix_times)]
    seconds = unix_times * (units_ns / SECOND_NS)
    earliest, latest = MIXED_UNITS_SECONDS
    return units_ns if seconds.min() > earliest and seconds.max() < latest else None


def _to_nanoseconds(counts: np.ndarray, unit_ns: int | np.ndarray, cells: pd.Series, report: ReadReport) -> np.ndarray:
    """Return counts of a unit since 1970 as int64 nanoseconds. Raise an InputError if any would overflow."""
    limit = MAX_SECONDS_FROM_1970 * SECOND_NS / unit_ns
    magnitude = max(-int(counts.min()), int(counts.max()))
    if magnitude > np.min(limit):
        overflows = np.abs(counts) > limit
        if overflows.any():
            why = f": it is not between {FIRST_YEAR} and {LAST_YEAR}"
            raise unreadable_time(cells, overflows.argmax(), report, why)
    if counts.dtype.kind != "f":
        return counts * unit_ns
    # A float holds today's date to about a microsecond, so finer digits are noise.
    microseconds = np.round(counts * (unit_ns / 1_000)).astype(np.int64)
    return microseconds * 1_000

"""Reads dated tables that are not bars, such as macro series, fundamentals or the returns of factors.

They take the same formats, dates and numbers as bars do.
"""

import os
import re
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list
from tradesim.market.periods import stamps, wall_clock
from tradesim.market.reading.columns.column import Column, columns_for_role, describe_columns
from tradesim.market.reading.columns.returns import drop_later_tables
from tradesim.market.reading.columns.times import find_time_columns
from tradesim.market.reading.files.finding import find_files
from tradesim.market.reading.notation.cells import MISSING_TEXTS, is_numeric, true_for_most
from tradesim.market.reading.notation.decimal_mark import find_decimal_mark
from tradesim.market.reading.notation.numbers import looks_like_number, parse_booleans, parse_numbers
from tradesim.market.reading.notation.times import looks_like_time, zone_in_label
from tradesim.market.reading.report import AmbiguityError, ReadReport
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.tables.frames import as_pandas, tables_from_frame
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.values.prices import footer_rows
from tradesim.market.reading.values.symbols import clean_symbol
from tradesim.market.reading.values.times import read_times
from tradesim.market.settings import ReadSettings, find_zone

MISSING_TIME = np.iinfo(np.int64).min  # pandas reads this as NaT


class Times(NamedTuple):
    """A column of dates or times."""

    ns: np.ndarray  # (rows,) since 1970 UTC or, without `has_zone`, as the clock showed. A blank is MISSING_TIME
    zone: str | None  # the zone that they were written in. None is UTC
    has_zone: bool  # whether the table or the `timezone` setting says what that zone is

    @property
    def clock_ns(self) -> np.ndarray:
        """The times as they were written, in nanoseconds since 1970 on their own clock."""
        return wall_clock(self.ns, self.zone)

    def utc(self, zone: str | None) -> pd.DatetimeIndex:
        """Return the times in UTC. If they name no zone, they are read in `zone`."""
        if self.has_zone:
            return stamps(self.ns)
        return stamps(from_clock(self.ns, zone))


class DatedTable(NamedTuple):
    """One table's numbers and the date of each row. The rows keep their order, and those with no number are dropped."""

    values: pd.DataFrame  # of float64, with NaN for a blank. Its index has the row numbers that `report` knows
    times: Times
    available_at: Times | None  # when each row was published, if the table says so
    symbols: np.ndarray | None  # (rows,) text, with "" for a blank; None if the table names no symbol
    path: PurePath  # of the table's file
    report: ReadReport  # has the notices for the user, and names a row's line in a message

    def utc(self, zone: str | None) -> pd.DatetimeIndex:
        """Return each row's time in UTC. If the times name no zone, they are read in `zone`."""
        return self.times.utc(zone)


def from_clock(clock_ns: np.ndarray, zone: str | None) -> np.ndarray:
    """Convert times on a zone's clock to UTC, both in nanoseconds. A time that comes twice is taken as the later."""
    clock = pd.DatetimeIndex(clock_ns.view("M8[ns]"))
    return clock.tz_localize(find_zone(zone or "UTC"), ambiguous=False, nonexistent="shift_forward").asi8


def read_dated_tables(source: Any, settings: ReadSettings, name: str) -> list[DatedTable]:
    """Read a file, a folder, a glob, a DataFrame or a Series, and return a table for each file.

    `name` is the setting that gave the source, for messages. Of `settings`, `timezone` and `encoding` apply. So do
    `day_first` and `decimal`, but only to a table that does not show them itself, since they describe the bars.
    """
    source = as_pandas(source)
    if isinstance(source, pd.Series):
        source = source.to_frame("value" if source.name is None else source.name)
    if isinstance(source, pd.DataFrame):
        return [_parse(table, PurePath(), settings) for table in tables_from_frame(source, name, "DataFrame")]
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name} must be a path, a DataFrame or a Series, not {type(source).__name__}.")

    report = ReadReport(os.fspath(source))
    with ExitStack() as stack:
        try:
            files = find_files(report, stack)
            found = [(file.path, table) for file in files for table in read_tables(file, settings.encoding, report)]
        except InputError as error:
            raise InputError(f"Cannot read {name}. {error}") from None
    tables = [_parse(table, path, settings) for path, table in found]
    for notice in report.notices():
        tables[0].report.note(notice.removeprefix(f"{report.name}: "))
    return tables


def _parse(table: RawTable, path: PurePath, settings: ReadSettings) -> DatedTable:
    """Parse a table by what it shows itself, and by the `day_first` and `decimal` settings only if it is ambiguous."""
    given = {name: getattr(settings, name) for name in ("day_first", "decimal") if getattr(settings, name) is not None}
    try:
        try:
            return _parse_as(table, path, ReadSettings(timezone=settings.timezone))
        except AmbiguityError:
            if not given:
                raise
            return _parse_as(table, path, ReadSettings(timezone=settings.timezone, **given))
    except InputError as error:
        # The shared messages suggest --columns, which names only the bars' columns.
        raise InputError(re.sub(r", or name the right column with --columns [^.]*", "", str(error))) from None


def _parse_as(table: RawTable, path: PurePath, settings: ReadSettings) -> DatedTable:
    """Find a table's columns of dates, symbols and numbers, and parse them under these settings."""
    report = ReadReport(table.name)
    if not len(table):
        raise report.error("it has no rows.")
    table = drop_later_tables(table, report)
    rows = report.number_rows(table.name, table.first_line, len(table), len(table))
    named_cells = enumerate(zip(table.names, table.columns, strict=True))
    columns = [Column(position, name, cells.set_axis(rows)) for position, (name, cells) in named_cells]

    published = next(iter(columns_for_role(columns, "available_at")), None)
    time_columns = _find_times(columns, published, table.index_columns, report)
    others = [column for column in columns if column is not published and column not in time_columns.values()]
    symbol_column = _find_symbols(others)
    others = [column for column in others if column is not symbol_column]
    values = _read_values(others, time_columns["timestamp"].cells, table.separator, settings, report)

    def times_of(dates: Column, clocks: Column | None = None) -> Times:
        zone = zone_in_label(f"{dates.name} {clocks.name if clocks else ''}") or table.zone or settings.timezone
        clock_cells = clocks.cells[values.index] if clocks else None
        return _read_times(
            dates.cells[values.index], clock_cells, settings.model_copy(update={"timezone": zone}), report
        )

    times = times_of(time_columns["timestamp"], time_columns.get("time"))
    report.refuse_rows("the date is missing at {first}. Correct or remove it.", values, times.ns == MISSING_TIME)
    symbols = None
    if symbol_column is not None:
        symbols = _read_symbols(symbol_column.cells[values.index])
    elif table.symbol is not None:
        symbols = np.full(len(values), table.symbol, object)
    available_at = None if published is None else times_of(published)
    return DatedTable(values, times, available_at, symbols, path, report)


def read_time_columns(columns: list[Column], dates: Column, settings: ReadSettings, report: ReadReport) -> Times:
    """Return the times in the column `dates`, joined with any separate column of the time of day among `columns`."""
    found = find_time_columns(list(columns), columns, [dates], 0, report)
    clocks = found.get("time")
    zone = zone_in_label(f"{dates.name} {clocks.name if clocks else ''}") or settings.timezone

    def read(**given: Any) -> Times:
        table_settings = ReadSettings(timezone=zone, **given)
        return _read_times(found["timestamp"].cells, clocks.cells if clocks else None, table_settings, report)

    try:
        return read()
    except AmbiguityError:
        return read(day_first=settings.day_first)


def _find_times(
    columns: list[Column], published: Column | None, index_columns: int, report: ReadReport
) -> dict[str, Column]:
    """Return the column of dates as "timestamp", and any separate time of day as "time".

    A table whose only dates say when each row was `published` is dated by those.
    """
    candidates = [column for column in columns if column is not published]
    try:
        return find_time_columns(list(columns), candidates, [], index_columns, report)
    except InputError:
        if published is not None:
            return {"timestamp": published}
        raise report.error(f"found no dates among {describe_columns(columns)}. Name their column date.") from None


def _find_symbols(columns: list[Column]) -> Column | None:
    """Return the column that says which symbol each row is for, or None if there is none."""
    vaguely_named = [
        column
        for column in columns_for_role(columns, "possible_symbol")
        if column.holds_codes() or not _holds_numbers(column)
    ]
    return next(iter(columns_for_role(columns, "symbol") + vaguely_named), None)


def _holds_numbers(column: Column) -> bool:
    """Return whether a column is meant to hold numbers or booleans, though a few of its cells may be other text."""
    if column.cells.dtype.kind in "Mmc":  # timestamps, durations and complex numbers
        return False
    if is_numeric(column.cells) or parse_booleans(column.cells) is not None:
        return True
    texts = [text for text in column.examples if text.lower() not in MISSING_TEXTS]
    are_dates = true_for_most(re.compile(r"\d+([-/.])\d+\1\d+").fullmatch, texts) and column.holds_times()
    return not texts or (any(map(looks_like_number, texts)) and not are_dates)


def _read_values(
    columns: list[Column], dates: pd.Series, separator: str, settings: ReadSettings, report: ReadReport
) -> pd.DataFrame:
    """Return the named columns of numbers as float64, without blank rows, repeated headers or a footer."""
    numeric = [column for column in columns if column.name and _holds_numbers(column)]
    if not numeric:
        raise report.error("it has no named column of numbers. Give it a header, such as date,inflation.")
    names = pd.Index([column.name for column in numeric])
    if names.has_duplicates:
        raise report.error(f"two columns are named {names[names.duplicated()][0]!r}. Rename or remove one.")
    left_out = [column.name for column in columns if column.name and column not in numeric]
    if left_out:
        report.note(f"left out {format_list(left_out, 8)}, for holding no numbers.")

    mark = settings.decimal or find_decimal_mark([column.cells for column in numeric], [], separator, report)
    parsed = {column.name: _read_numbers(column.cells, mark) for column in numeric}
    values = pd.DataFrame({name: numbers for name, (numbers, _) in parsed.items()})
    is_empty = values.isna().all(axis=1).to_numpy()
    is_footer = footer_rows(dates, is_empty) & ~is_empty
    report.note_rows("dropped {rows}, as a summary below the table.", dates, is_footer)

    for column in numeric:
        numbers, is_text = parsed[column.name]
        for row in np.flatnonzero(is_text & ~is_footer):
            is_header_or_remark = is_empty[row] and not looks_like_time(str(dates.iloc[row]))
            if not is_header_or_remark:
                cell = report.quote(column.cells, row)
                raise report.error(f"{column.name} is {cell}, which is not a number. Correct it, or leave it blank.")
        message = f"{column.name} is infinite in {{rows}}. Correct it, or leave it blank."
        report.refuse_rows(message, numbers, np.isinf(numbers.to_numpy()))
    if is_empty.all():
        raise report.error("none of its rows has a number.")
    return values[~is_empty & ~is_footer]


def _read_numbers(cells: pd.Series, decimal_mark: str) -> tuple[pd.Series, np.ndarray]:
    """Return a column as float64, with true and false as 1 and 0, and a mask of the cells that hold other text."""
    numbers, is_text = parse_numbers(cells, decimal_mark)
    booleans = parse_booleans(cells) if is_text.any() else None
    if booleans is None:
        return numbers, is_text
    return booleans.astype(np.float64), np.zeros(len(cells), bool)


def _read_times(dates: pd.Series, clocks: pd.Series | None, settings: ReadSettings, report: ReadReport) -> Times:
    """Parse a column of dates or times, some of which may be blank."""
    is_blank = dates.isna().to_numpy()
    if dates.dtype.kind != "M" and not is_numeric(dates):
        is_blank = is_blank | dates.astype("str").str.strip().str.lower().isin(MISSING_TEXTS).to_numpy(bool)
    times_ns = np.full(len(dates), MISSING_TIME)
    if is_blank.all():
        return Times(times_ns, None, has_zone=False)

    one_symbol = pd.Categorical.from_codes(np.zeros(np.count_nonzero(~is_blank), np.int8), [""])
    times = read_times(dates[~is_blank], None if clocks is None else clocks[~is_blank], one_symbol, settings, report)
    times_ns[~is_blank] = times.utc.array.asi8
    has_zone = times.zones[0] is not None or not report.layout["timezone"].startswith("none given")
    return Times(times_ns, times.zones[0], has_zone)


def _read_symbols(cells: pd.Series) -> np.ndarray:
    """Return each row's symbol as text, with "" for a blank."""
    codes, labels = pd.factorize(cells)
    names = np.array([*map(clean_symbol, labels), ""], object)
    return names[codes]  # a blank has the code -1

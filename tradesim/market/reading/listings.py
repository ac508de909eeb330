"""Reads a table that a broker exports, such as a list of holdings or of fills, by the names of its columns.

Unlike bars, such a table may be mostly text and have a single row, so its header is found by its names alone.
"""

import csv
import io
import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list
from tradesim.market.reading.columns.column import Column
from tradesim.market.reading.dated import Times, read_time_columns
from tradesim.market.reading.files import encoding as encodings
from tradesim.market.reading.files.finding import find_files
from tradesim.market.reading.files.opening import ZIP_SIGNATURE, BarFile, explaining_read_errors, read_start
from tradesim.market.reading.notation.cells import is_numeric
from tradesim.market.reading.notation.decimal_mark import find_decimal_mark
from tradesim.market.reading.notation.names import normalize_name, without_unit
from tradesim.market.reading.notation.numbers import looks_like_number, parse_numbers
from tradesim.market.reading.report import AmbiguityError, ReadReport
from tradesim.market.reading.tables.arrow import ARROW_SIGNATURES, read_arrow
from tradesim.market.reading.tables.frames import as_pandas, tables_from_frame
from tradesim.market.reading.tables.header import HEAD_LINES, SEPARATORS, split_line
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.tables.workbook import workbook_as_csv
from tradesim.market.reading.values.symbols import clean_symbol
from tradesim.market.settings import ReadSettings

MAX_BYTES = 2**28

# For each kind of column that a table must or may have, the names that it goes by. An earlier name is preferred.
Names = Mapping[str, str]


class TableKind(NamedTuple):
    """What a table lists, and how its columns are found."""

    what: str  # its name in messages, such as "holdings"
    required: Names
    optional: Names
    section: str  # its title in an Interactive Brokers statement, which holds many tables


@dataclass
class Listing:
    """The rows of a broker's table, with its cells not yet parsed."""

    columns: list[Column]
    by_kind: dict[str, Column]
    separator: str
    settings: ReadSettings
    report: ReadReport

    def texts(self, kind: str) -> pd.Series:
        """Return a column as stripped text, with "" for a blank."""
        return texts_of(self.by_kind[kind])

    def numbers(self, kind: str, rows: pd.Index, cells: pd.Series | None = None) -> pd.Series:
        """Return these rows of a column as floats, with NaN for a blank. Any other text is an error.

        `cells`, if given, are parsed in place of the column's own.
        """
        column = self.by_kind[kind]
        cells = (column.cells if cells is None else cells)[rows]
        numbers, is_text = parse_numbers(cells, self._decimal_mark(cells))
        is_percentage = cells.astype("str").str.contains("%", na=False).to_numpy(bool)
        is_bad = is_text | is_percentage | np.isinf(numbers.to_numpy())
        if is_bad.any():
            cell = self.report.quote(cells, is_bad.argmax())
            raise self.report.error(f"{column.name} is {cell}, which is not a plain number. Correct it.")
        return numbers

    def times(self, rows: pd.Index) -> Times:
        """Return the time of each of these rows."""
        columns = [Column(column.position, column.name, column.cells[rows]) for column in self.columns]
        dates = columns[self.by_kind["time"].position]
        if pd.api.types.is_string_dtype(dates.cells):  # Schwab writes a late booking as "03/02/2026 as of 02/27/2026".
            dates.cells = dates.cells.str.replace(r"^.* as of ", "", regex=True)
        return read_time_columns(columns, dates, self.settings, self.report)

    def _decimal_mark(self, cells: pd.Series) -> str:
        """Return the table's decimal mark. The `decimal` setting, which describes the bars, only settles a doubt."""
        of_numbers = [
            column.cells
            for column in self.columns
            if not is_numeric(column.cells)
            and not column.holds_times()
            and any(map(looks_like_number, column.examples))
        ]
        try:
            return find_decimal_mark([], [cells, *of_numbers], self.separator, self.report)
        except AmbiguityError:
            if self.settings.decimal is None:
                raise
            return self.settings.decimal


def texts_of(column: Column) -> pd.Series:
    """Return a column's cells as stripped text, with "" for a blank."""
    cells = column.cells
    return cells.astype(object).where(cells.notna(), "").map(clean_symbol).astype(object)


def read_listing(source: Any, table_kind: TableKind, settings: ReadSettings) -> Listing:
    """Read a file or a DataFrame that holds a table of this kind."""
    what, required, optional, _ = table_kind
    source = as_pandas(source)
    if isinstance(source, pd.DataFrame):
        table = tables_from_frame(source, what, "DataFrame")[0]
    elif isinstance(source, str | os.PathLike):
        table = _read_file(os.fspath(source), table_kind)
    else:
        raise InputError(f"Give the {what} as a file or a DataFrame, not as {type(source).__name__}.")

    report = ReadReport(table.name)
    rows = report.number_rows(table.name, table.first_line, len(table), len(table))
    named_cells = enumerate(zip(table.names, table.columns, strict=True))
    columns = [Column(position, name, cells.set_axis(rows)) for position, (name, cells) in named_cells]
    positions = {kind: _find_name(table.names, names) for kind, names in {**required, **optional}.items()}
    if any(positions[kind] is None for kind in required):
        raise _no_header_error(table.name, required, table.names)
    by_kind = {kind: columns[position] for kind, position in positions.items() if position is not None}
    for column in by_kind.values():
        if table.names.count(column.name) > 1:
            raise report.error(f"two columns are named {column.name!r}. Rename or remove one.")
    return Listing(columns, by_kind, table.separator, settings, report)


def _find_name(header: list[str], names: str) -> int | None:
    """Return the position in the header of the first of these names that it has, or None."""
    plain_header = [normalize_name(without_unit(cell)) for cell in header]
    found = (name for name in map(normalize_name, names.split()) if name in plain_header)
    return next(map(plain_header.index, found), None)


def _no_header_error(name: str, required: Names, header: list[str]) -> InputError:
    """Return the error for a table whose likeliest header lacks a required column."""
    wanted = [names.split()[0] for names in required.values()]
    missing = [names.split()[0] for names in required.values() if _find_name(header, names) is None]
    found = f" Found {format_list([cell for cell in header if cell], 12)}." if any(header) else ""
    if len(missing) < len(wanted):
        return InputError(f"{name} has no column named {' or '.join(missing)}.{found} Rename the one that holds it.")
    return InputError(f"{name} needs a header line that names its columns, such as {','.join(wanted)}.{found}")


def _read_file(path: str, table_kind: TableKind) -> RawTable:
    """Return the table in a file of delimited text, JSON, parquet, Feather or xlsx."""
    what, required, _, section = table_kind
    report = ReadReport(path)
    if not os.path.exists(os.path.expanduser(path)) or os.path.isdir(os.path.expanduser(path)):
        raise InputError(f"There is no file {path!r}, which should hold the {what}.")
    with ExitStack() as stack, explaining_read_errors(path):
        file, *others = find_files(report, stack)
        if others:
            raise InputError(f"{path} holds several files. Give the {what} in one.")
        content = read_start(file, MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a file of {what}.")
        if content.startswith(ARROW_SIGNATURES):
            return read_arrow(file, content)[0]
        text = _as_text(file, content, report)
    if text.lstrip().startswith(("[", "{")):
        return _read_json(text, path, required)
    if re.match(r'[^,\n]*,"?Header"?,', text):
        return _read_section(text, path, section)
    return _read_delimited(text, path, required)


def _as_text(file: BarFile, content: bytes, report: ReadReport) -> str:
    """Return a text file's characters, or a workbook's first sheet as CSV."""
    if content.startswith(ZIP_SIGNATURE):
        return workbook_as_csv(file, report).read()
    with io.TextIOWrapper(io.BytesIO(content), encodings.find_encoding(content), errors="replace") as text:
        return text.read().removeprefix("\ufeff").rstrip("\x1a")


def _read_json(text: str, name: str, required: Names) -> RawTable:
    """Return the table in a JSON list of objects, or in one object whose names and values are the two columns."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    if isinstance(content, dict) and len(required) == 2:
        columns = [names.split()[0] for names in required.values()]
        content = [dict(zip(columns, item, strict=True)) for item in content.items()]
        frame = pd.DataFrame(content, columns=columns)
    elif isinstance(content, list) and all(isinstance(row, dict) for row in content):
        frame = pd.DataFrame(content, columns=None if content else [names.split()[0] for names in required.values()])
    else:
        raise InputError(f"{name} must hold a JSON list with an object for each row.")
    return tables_from_frame(frame.map(str, na_action="ignore"), name, "JSON")[0]


def _read_section(text: str, name: str, section: str) -> RawTable:
    """Return one table of an Interactive Brokers statement, with a blank row for each of the file's other lines.

    Each line begins with its table's title, and with "Header", "Data" or "Total". A table has a header for each class
    of asset, and their columns may differ.
    """
    header: list[str] = []
    rows = []
    for line in text.split("\n"):
        title, role, *cells = [*split_line(line, ","), "", ""]
        if (title, role) == (section, "Header"):
            header = cells
        is_data = (title, role) == (section, "Data")
        rows.append({column: cell or None for column, cell in zip(header, cells, strict=False) if is_data and column})
    if not any(rows):
        raise InputError(f"{name} is a statement with no section named {section}. Export it with that, in English.")
    frame = pd.DataFrame(rows, dtype="string")
    return RawTable(name, list(frame), [frame[column] for column in frame], {"separator": ","}, 1)


def _read_delimited(text: str, name: str, required: Names) -> RawTable:
    """Return the table below the first line that names every required column."""
    lines = text.split("\n")
    header_line, separator = _find_header(lines[:HEAD_LINES], name, required)
    header = split_line(lines[header_line], separator)
    first_line = header_line + 2
    reader = csv.reader(lines[header_line + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str | None]] = []
    try:
        for row in reader:
            if any(row[len(header) :]):
                raise InputError(
                    f"{name}: line {first_line + len(rows)} has {len(row)} fields where {len(header)} are expected. "
                    f"A value that holds {separator!r} needs quotes around it."
                )
            repeats_header = [cell.strip() for cell in row] == header
            rows.append([] if repeats_header else [cell.strip() or None for cell in row[: len(header)]])
            rows.extend([] for _ in range(reader.line_num - len(rows)))  # so that a row's position gives its line
    except csv.Error:
        raise InputError(f"{name}: a quote at line {first_line + len(rows)} is not closed properly.") from None
    padded = [row + [None] * (len(header) - len(row)) for row in rows]
    columns = [pd.Series([row[position] for row in padded], dtype="string") for position in range(len(header))]
    return RawTable(name, header, columns, {"separator": separator}, first_line)


def _find_header(lines: list[str], name: str, required: Names) -> tuple[int, str]:
    """Return the position of the first line that names every required column, and the separator between its names."""
    first_line = next(filter(str.strip, lines), "")
    likeliest = max((split_line(first_line, mark) for mark in SEPARATORS), key=len)
    most_found = 0
    for position, line in enumerate(lines):
        for separator in (*SEPARATORS, " "):
            cells = split_line(line, separator)
            if separator == " " and _find_name(cells[:1], " ".join(required.values())) is None:
                continue  # a sentence
            found = sum(_find_name(cells, names) is not None for names in required.values())
            if found == len(required):
                return position, separator
            if found > most_found:
                likeliest, most_found = cells, found
    raise _no_header_error(name, required, likeliest)

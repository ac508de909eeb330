"""Delimited text as a table of strings. What the strings mean is decided later, for the file as a whole."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from tradesim.errors import InputError
from tradesim.market.reading import limits
from tradesim.market.reading.notation.times import zone_in_label
from tradesim.market.reading.report import NoRows, ReadReport
from tradesim.market.reading.tables.header import HEAD_LINES, TextShape, find_shape, is_value, split_line
from tradesim.market.reading.tables.last_line import field_is_cut, line_is_cut, starts_as_bar
from tradesim.market.reading.tables.raw import RawTable, split_by_symbol

CHUNK_CHARS = 4_000_000


def read_text(text: IO[str], name: str, report: ReadReport) -> list[RawTable]:
    chunks = _chunks(text, name)
    first = next(chunks, "").removeprefix("\ufeff")
    lines = first.split("\n", HEAD_LINES)[:HEAD_LINES]
    if not first.strip():
        raise NoRows(f"{name} is empty.")
    if "\0" in first[:4_000].rstrip("\0") or not first.strip("\0"):
        raise InputError(f"{name} is not a file of bars that can be read: CSV, JSON, parquet, Feather or xlsx.")
    # A spreadsheet that took the file for one column saves each line in quotes.
    wrapped = all(len(split_line(line, ",")) == 1 and line[0] == line[-1] == '"' for line in lines[1:20] if line)
    wrapped = wrapped and all(len(split_line(line, mark)) <= 1 for line in lines[1:20] for mark in ";\t| ")
    if wrapped:
        lines = _unwrap("\n".join(lines)).split("\n")
    shape = find_shape(lines, name)

    pieces = []
    line = shape.start + 1
    for chunk in itertools.chain([first.split("\n", shape.start)[-1]], chunks):
        above, line_break, last = chunk.rpartition("\n")
        if line_break and line_is_cut(above, last, shape.separator):
            report.note_cut(line + chunk.count("\n"), name)
            chunk, last = above + line_break, ""
        chunk = _unwrap(chunk) if wrapped else chunk
        if shape.separator == " ":
            chunk = re.sub(r"(?m)^ +| +$|(?<= ) +", "", chunk)
        pieces.append(_parse_even(chunk, shape) or _parse_ragged(chunk, shape, line, name))
        line += pieces[-1].num_rows
        limits.check_size(name, line)
    columns = [pd.Series(pd.arrays.ArrowExtensionArray(column)) for column in pa.concat_tables(pieces).columns]
    ends_in_bar = starts_as_bar(last, shape.separator) and shape.usual_fields == len(columns)
    last_field = len(columns) - 1 if ends_in_bar else None
    if last_field is not None and field_is_cut(columns[last_field]):
        report.note_cut(line - 1, name)
        columns, last_field = [column.iloc[:-1] for column in columns], None
    layout = {
        "format": "text",
        "separator": shape.separator,
        "title_lines": len(shape.titles),
        "header_lines": len(shape.levels) if any(shape.levels[0]) else 0,
    }
    zones = [zone_in_label(title) for title in shape.titles if re.search(r"time ?zone|times\b", title.lower())]
    zone = next(filter(None, zones), None)
    table = RawTable(name, shape.levels[0], columns, layout, shape.start + 1, zone=zone, last_field=last_field)
    return split_by_symbol(table, shape.levels)


def _unwrap(text: str) -> str:
    return re.sub(r'(?m)^"(.*)"$', r"\1", text).replace('""', '"')


def _chunks(text: IO[str], name: str) -> Iterator[str]:
    """Whole lines, a few megabytes at a time, without the blank ones at the end of the file."""
    total, longest = 0, limits.MAX_LINE_CHARS
    chunk = text.read(CHUNK_CHARS)
    while chunk:
        chunk += text.readline(longest + 1)
        quotes = chunk.count('"')
        for _ in range(100):  # a quoted field may hold line breaks
            if quotes % 2 == 0:
                break
            line = text.readline(longest + 1)
            chunk, quotes = chunk + line, quotes + line.count('"')
        start = 0
        while len(chunk) - start > longest:
            start = chunk.rfind("\n", start, start + longest + 1) + 1
            if not start:
                raise InputError(f"{name} has a line of over {longest:,} characters. A bar should be a line.")
        if (total := total + len(chunk)) > limits.MAX_TEXT_BYTES:
            raise InputError(f"{name} is over the limit of {limits.MAX_TEXT_BYTES >> 30} GB of text. Split it up.")
        following = text.read(CHUNK_CHARS)
        if not following and (end := len(chunk.rstrip("\n \x1a"))) < len(chunk):
            chunk = chunk[:end] + "\n"
        yield chunk
        chunk = following


def _padded(columns: list[pa.Array], rows: int, shape: TextShape) -> pa.Table:
    width = len(shape.levels[0])
    columns = columns[:width] + [pa.nulls(rows, pa.string())] * (width - len(columns))
    return pa.table(columns, names=[str(at) for at in range(width)])


def _parse_even(chunk: str, shape: TextShape) -> pa.Table | None:
    """The fast way, for lines that all have as many fields."""
    if f'{shape.separator} "' in chunk[:10_000]:
        return None
    names = [str(at) for at in range(shape.usual_fields)]
    data = chunk.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=shape.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    swallowed_lines = b'"' in data and table.num_rows != data.count(b"\n") + (not data.endswith(b"\n"))
    if swallowed_lines or any(column.null_count < len(column) for column in table.columns[len(shape.levels[0]) :]):
        return None
    return _padded(table.columns, table.num_rows, shape)


def _parse_ragged(chunk: str, shape: TextShape, first_line: int, name: str) -> pa.Table:
    """One row for each line, so that a message can name the line."""
    width = len(shape.levels[0])
    reader = csv.reader(io.StringIO(chunk), delimiter=shape.separator, skipinitialspace=True)
    rows: list[list[str]] = []
    try:
        for row in reader:
            line = first_line + len(rows)
            if reader.line_num > len(rows) + 1 and _holds_bars(row, shape):
                raise csv.Error
            if any(row[width:]) and sum(map(is_value, row)) > len(row) / 2:
                raise InputError(
                    f"{name}: line {line} has {len(row)} fields where {width} are expected. "
                    f"A value that holds {shape.separator!r} needs quotes around it."
                )
            rows.append(row)
            rows.extend([] for _ in range(reader.line_num - len(rows)))
    except csv.Error:
        raise InputError(f"{name}: a quote opened at line {first_line + len(rows)} is not closed there.") from None
    cells = itertools.islice(itertools.zip_longest(*rows), width)
    return _padded([pa.array([cell or None for cell in column], pa.string()) for column in cells], len(rows), shape)


def _holds_bars(row: list[str], shape: TextShape) -> bool:
    """Whether a field of several lines has swallowed bars, as one after a stray quote does."""
    inner = (split_line(line, shape.separator) for cell in row for line in cell.split("\n")[1:3])
    return any(sum(map(is_value, cells)) >= 2 for cells in inner)

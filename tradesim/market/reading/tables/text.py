"""Reads delimited text as a table of strings. What the strings mean is decided later, for the file as a whole."""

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
from tradesim.market.reading.report import NoRowsError, ReadReport
from tradesim.market.reading.tables.header import HEAD_LINES, TextLayout, find_layout, is_value, split_line
from tradesim.market.reading.tables.json_bars import looks_like_json
from tradesim.market.reading.tables.last_line import is_last_field_truncated, is_line_truncated, starts_as_bar
from tradesim.market.reading.tables.raw import RawTable, split_by_symbol

CHUNK_CHARS = 4_000_000
BINARY_TEST_CHARS = 4_000  # a NUL among this many first characters shows a binary file
QUOTING_TEST_LINES = 20
QUOTING_TEST_CHARS = 10_000
MAX_QUOTED_LINES = 100  # that a chunk is extended by, to reach the end of a quoted field


def read_text(text: IO[str], name: str, report: ReadReport) -> list[RawTable]:
    """Parse CSV or other delimited text, and return a list of tables of strings. `name` is the file's, for messages.

    There is one table, unless a multi-row header groups the columns by symbol, when there is one for each symbol. A
    last line that seems to be cut short is dropped, with a notice.
    """
    chunks = _read_chunks(text, name)
    first_chunk = next(chunks, "").removeprefix("\ufeff")
    _refuse_empty_or_binary(first_chunk, name)
    head = first_chunk.split("\n", HEAD_LINES)[:HEAD_LINES]
    lines_are_quoted = _are_whole_lines_quoted(head)
    if lines_are_quoted:
        head = _unquote_lines("\n".join(head)).split("\n")
    layout = find_layout(head, name)
    first_line = layout.lines_above_bars + 1
    if looks_like_json(head[layout.lines_above_bars]):
        raise InputError(
            f"{name} holds JSON from line {first_line}, below other text such as a comment or a code fence. "
            "Remove everything but the JSON."
        )

    parsed_chunks = []
    next_line = first_line
    first_chunk = first_chunk.split("\n", layout.lines_above_bars)[-1]
    for chunk in itertools.chain([first_chunk], chunks):
        text_above, line_break, unterminated_line = chunk.rpartition("\n")
        if line_break and is_line_truncated(text_above, unterminated_line, layout.separator):
            report.note_truncated_line(next_line + chunk.count("\n"), name)
            chunk = text_above + line_break
            unterminated_line = ""
        if lines_are_quoted:
            chunk = _unquote_lines(chunk)
        parsed_chunks.append(_parse_chunk(chunk, layout, next_line, name))
        next_line += parsed_chunks[-1].num_rows
        limits.check_size(name, next_line)
    columns = [pd.Series(pd.arrays.ArrowExtensionArray(cells)) for cells in pa.concat_tables(parsed_chunks).columns]

    unterminated_column = None
    if starts_as_bar(unterminated_line, layout.separator) and layout.bar_fields == len(columns):
        if is_last_field_truncated(columns[-1]):
            report.note_truncated_line(next_line - 1, name)
            columns = [cells.iloc[:-1] for cells in columns]
        else:
            unterminated_column = len(columns) - 1
    table = RawTable(
        name,
        layout.levels[0],
        columns,
        _describe_layout(layout),
        first_line,
        zone=_zone_in_titles(layout.titles),
        unterminated_column=unterminated_column,
    )
    return split_by_symbol(table, layout.levels)


def _refuse_empty_or_binary(first_chunk: str, name: str) -> None:
    """Raise an InputError if a file's first characters are blank, or hold the NULs of a binary format."""
    if not first_chunk.strip():
        raise NoRowsError(f"{name} is empty.")
    if "\0" in first_chunk[:BINARY_TEST_CHARS].rstrip("\0") or not first_chunk.strip("\0"):
        raise InputError(f"{name} is not a file of bars that can be read: CSV, JSON, parquet, Feather or xlsx.")


def _describe_layout(layout: TextLayout) -> dict[str, str | int]:
    """Return the facts about a text file's layout that `tradesim data inspect` shows."""
    return {
        "format": "text",
        "separator": layout.separator,
        "title_lines": len(layout.titles),
        "header_lines": len(layout.levels) if any(layout.levels[0]) else 0,
    }


def _zone_in_titles(titles: list[str]) -> str | None:
    """Return the time zone that a line above the table states, as "All times are EST" does, or None."""
    zones = (zone_in_label(title) for title in titles if re.search(r"time ?zone|times\b", title.lower()))
    return next(filter(None, zones), None)


def _are_whole_lines_quoted(lines: list[str]) -> bool:
    """Return whether each line is one quoted field, as a spreadsheet saves a file that it took for a single column."""
    sample = [line for line in lines[1:QUOTING_TEST_LINES] if line]
    if not all(line.startswith('"') and line.endswith('"') for line in sample):
        return False
    return all(len(split_line(line, separator)) <= 1 for line in sample for separator in ",;\t| ")


def _unquote_lines(text: str) -> str:
    """Return the text without the quotes that enclose each whole line, and with its doubled quotes made single."""
    return re.sub(r'(?m)^"(.*)"$', r"\1", text).replace('""', '"')


def _read_chunks(text: IO[str], name: str) -> Iterator[str]:
    """Yield the text a few megabytes at a time, in whole lines, without any blank lines at the end of the file."""
    total_chars = 0
    chunk = text.read(CHUNK_CHARS)
    while chunk:
        chunk += _read_to_end_of_row(text, chunk.count('"'))
        _check_line_lengths(chunk, name)
        total_chars += len(chunk)
        if total_chars > limits.MAX_TEXT_BYTES:
            raise InputError(f"{name} is over the limit of {limits.MAX_TEXT_BYTES >> 30} GB of text. Split it up.")
        next_chunk = text.read(CHUNK_CHARS)
        if not next_chunk:
            content_length = len(chunk.rstrip("\n \x1a"))  # DOS ends a file with \x1a
            if content_length < len(chunk):
                chunk = chunk[:content_length] + "\n"
        yield chunk
        chunk = next_chunk


def _read_to_end_of_row(text: IO[str], quotes_so_far: int) -> str:
    """Read and return the rest of the current line, and further lines while a quoted field is still open."""
    lines = []
    for _ in range(1 + MAX_QUOTED_LINES):
        line = text.readline(limits.MAX_LINE_CHARS + 1)
        lines.append(line)
        quotes_so_far += line.count('"')
        if quotes_so_far % 2 == 0:
            break
    return "".join(lines)


def _check_line_lengths(chunk: str, name: str) -> None:
    """Raise an InputError if any line of this text is longer than the reader's limit."""
    limit = limits.MAX_LINE_CHARS
    start = 0
    while len(chunk) - start > limit:
        last_break = chunk.rfind("\n", start, start + limit + 1)
        if last_break < 0:
            raise InputError(f"{name} has a line of over {limit:,} characters. A bar should be a line.")
        start = last_break + 1


def _parse_chunk(chunk: str, layout: TextLayout, first_line: int, name: str) -> pa.Table:
    """Return whole lines of delimited text as an Arrow table of strings, with one row for each line."""
    if layout.separator == " ":
        chunk = re.sub(r"(?m)^ +| +$|(?<= ) +", "", chunk)  # a run of spaces is one separator
    return _parse_regular(chunk, layout) or _parse_ragged(chunk, layout, first_line, name)


def _parse_regular(chunk: str, layout: TextLayout) -> pa.Table | None:
    """Parse lines with Arrow's fast CSV reader, or return None unless they all have the same number of fields."""
    if f'{layout.separator} "' in chunk[:QUOTING_TEST_CHARS]:  # Arrow does not see a quote that follows a space
        return None
    names = [str(position) for position in range(layout.bar_fields)]
    data = chunk.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in data:
        line_count = data.count(b"\n") + (0 if data.endswith(b"\n") else 1)
        if table.num_rows != line_count:  # a quoted field spans lines
            return None
    has_surplus_values = any(cells.null_count < len(cells) for cells in table.columns[layout.width :])
    return None if has_surplus_values else _table_of_width(table.columns, table.num_rows, layout.width)


def _parse_ragged(chunk: str, layout: TextLayout, first_line: int, name: str) -> pa.Table:
    """Parse lines that may have different numbers of fields, with Python's slower CSV reader.

    A row that spans several lines is followed by blank rows, so that a row's position still gives its line.
    """
    reader = csv.reader(io.StringIO(chunk), delimiter=layout.separator, skipinitialspace=True)
    width = layout.width
    rows: list[list[str]] = []
    try:
        for row in reader:
            spans_lines = reader.line_num > len(rows) + 1
            if spans_lines and _has_swallowed_bars(row, layout.separator):
                raise csv.Error
            if any(row[width:]) and sum(map(is_value, row)) > len(row) / 2:
                raise InputError(
                    f"{name}: line {first_line + len(rows)} has {len(row)} fields where {width} are expected. "
                    f"A value that holds {layout.separator!r} needs quotes around it."
                )
            rows.append(row)
            rows.extend([] for _ in range(reader.line_num - len(rows)))
    except csv.Error:
        raise InputError(f"{name}: a quote opened at line {first_line + len(rows)} is not closed there.") from None
    cells_by_column = itertools.islice(itertools.zip_longest(*rows), width)
    columns = [pa.array([cell or None for cell in cells], pa.string()) for cells in cells_by_column]
    return _table_of_width(columns, len(rows), width)


def _has_swallowed_bars(row: list[str], separator: str) -> bool:
    """Return whether a multi-line cell of this CSV row seems to contain further rows of data.

    That happens when a stray quote makes the parser read the lines after it as one quoted field.
    """
    inner_lines = (line for cell in row for line in cell.split("\n")[1:3])
    return any(sum(map(is_value, split_line(line, separator))) >= 2 for line in inner_lines)


def _table_of_width(columns: list[pa.Array], rows: int, width: int) -> pa.Table:
    """Return these columns as an Arrow table of exactly `width` columns, dropping extra ones or adding null ones."""
    padding = [pa.nulls(rows, pa.string())] * (width - len(columns))
    return pa.table(columns[:width] + padding, names=[str(position) for position in range(width)])

"""Reads the first sheet of an .xlsx workbook as the CSV text that saving it would give, with every digit kept."""

import csv
import io
import re
import warnings
from dataclasses import replace
from datetime import timedelta
from itertools import chain, islice
from typing import IO, Any

from tradesim.errors import InputError, format_list
from tradesim.market.reading import limits
from tradesim.market.reading.files.opening import BarFile, open_decompressed
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.tables.header import HEAD_LINES
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.tables.text import read_text

MAX_SHEET_ROWS = 2**20  # Excel's own limit


def read_workbook(file: BarFile, report: ReadReport) -> list[RawTable]:
    """Return the tables in the first visible sheet of an .xlsx workbook."""
    tables = read_text(workbook_as_csv(file, report), file.name, report)
    return [replace(table, layout=table.layout | {"format": "workbook", "separator": None}) for table in tables]


def workbook_as_csv(file: BarFile, report: ReadReport) -> IO[str]:
    """Return the first visible sheet of an .xlsx workbook as a stream of CSV text."""
    with open_decompressed(file) as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions that it skips
                return _sheet_as_csv(_first_sheet(stream, report), file.name)
        except InputError:
            raise
        except (KeyError, ValueError, TypeError, IndexError, SyntaxError, OSError) as error:
            message = f"{file.name} is no spreadsheet that can be read ({error}). Save the sheet as CSV."
            raise InputError(message) from None


def _first_sheet(stream: IO[bytes], report: ReadReport) -> Any:
    """Return a workbook's first visible sheet, and add a notice that names any other sheets with rows in them."""
    import openpyxl

    book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    first, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    unread = [sheet.title for sheet in others if not sheet.max_row or sheet.max_row > 1]
    if unread:
        report.note(f"only the first sheet, {first.title}, is read, and not {format_list(unread, 4)}.")
    return first


def _sheet_as_csv(sheet: Any, name: str) -> IO[str]:
    """Return an openpyxl sheet as a stream of CSV text. `name` is the workbook's, for messages."""
    sheet.reset_dimensions()  # some writers misstate them
    rows = islice(sheet.iter_rows(), MAX_SHEET_ROWS)
    first_rows = list(islice(rows, HEAD_LINES))
    width = max(map(len, first_rows), default=0)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in chain(first_rows, rows):
        limits.check_size(name, columns=len(row))
        padding = [""] * (width - len(row))  # a row ends at its last cell that holds something
        writer.writerow([*map(_cell_text, row), *padding])
        if text.tell() > limits.MAX_JSON_BYTES:
            raise InputError(f"{name} is over the limit of {limits.MAX_JSON_BYTES >> 30} GB. Save it as CSV.")
    text.seek(0)
    return text


def _cell_text(cell: Any) -> str:
    """Return a spreadsheet cell's value as one line of text, keeping the leading zeros that its format shows."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):  # a code such as 005930
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, timedelta):  # a time of day, formatted as a duration
        _days, _, clock = str(value).rpartition(" ")
        return clock
    return " ".join(str(value).split())

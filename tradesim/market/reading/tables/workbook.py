"""The first sheet of an .xlsx workbook, as the text that saving it as CSV would give with every digit kept."""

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
from tradesim.market.reading.files import BarFile, unpacked
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.tables.header import HEAD_LINES
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.tables.text import read_text

SHEET_ROWS = 2**20  # that a sheet can hold


def read_workbook(file: BarFile, report: ReadReport) -> list[RawTable]:
    with unpacked(file) as stream:
        tables = read_text(_sheet_as_text(stream, file.name, report), file.name, report)
    return [replace(table, layout=table.layout | {"format": "workbook", "separator": None}) for table in tables]


def _sheet_as_text(stream: IO[bytes], name: str, report: ReadReport) -> IO[str]:
    import openpyxl

    text = io.StringIO()
    lines = csv.writer(text, lineterminator="\n")
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            sheet, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            if others := [other.title for other in others if (other.max_row or 2) > 1]:
                report.note(f"only the first sheet, {sheet.title}, is read, and not {format_list(others, 4)}.")
            sheet.reset_dimensions()  # some writers misstate them
            rows = islice(sheet.iter_rows(), SHEET_ROWS)
            first = list(islice(rows, HEAD_LINES))
            width = max(map(len, first), default=0)  # a row ends at its last cell that holds something
            for row in chain(first, rows):
                limits.check_size(name, columns=len(row))
                lines.writerow([*map(_shown, row), *[""] * (width - len(row))])
                if text.tell() > limits.MAX_JSON_BYTES:
                    raise InputError(f"{name} is over the limit of {limits.MAX_JSON_BYTES >> 30} GB. Save it as CSV.")
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, SyntaxError, OSError) as error:
        raise InputError(f"{name} is no spreadsheet that can be read ({error}). Save the sheet as CSV.") from None
    text.seek(0)
    return text


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):  # a code such as 005930
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, timedelta):  # a time of day, formatted as a duration
        return str(value).rpartition(" ")[2]
    return "" if value is None else " ".join(str(value).split())

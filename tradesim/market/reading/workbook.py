"""The first sheet of an .xlsx workbook, as the text that saving it as CSV would give with every digit kept."""

import csv
import io
import re
import warnings
from datetime import timedelta
from itertools import chain, islice
from typing import IO, Any

from tradesim.errors import InputError
from tradesim.market.reading.header import HEAD_LINES
from tradesim.market.reading.table import MAX_JSON_BYTES, Report, check_size, listing

SHEET_ROWS = 2**20  # that a sheet can hold


def sheet_as_text(stream: IO[bytes], name: str, report: Report) -> str:
    import openpyxl

    text = io.StringIO()
    lines = csv.writer(text, lineterminator="\n")
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it leaves out
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            sheet, *others = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            if others := [other.title for other in others if (other.max_row or 2) > 1]:
                report.note(f"only the first sheet, {sheet.title}, is read, and not {listing(others, 4)}.")
            sheet.reset_dimensions()  # some writers misstate them
            rows = islice(sheet.iter_rows(), SHEET_ROWS)
            first = list(islice(rows, HEAD_LINES))
            width = max(map(len, first), default=0)  # a row ends at its last cell that holds something
            for row in chain(first, rows):
                check_size(name, 0, len(row))
                lines.writerow([*map(_shown, row), *[""] * (width - len(row))])
                if text.tell() > MAX_JSON_BYTES:
                    raise InputError(f"{name} is over the limit of {MAX_JSON_BYTES >> 30} GB. Save it as CSV.")
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, IndexError, SyntaxError, OSError) as error:
        raise InputError(f"{name} is no spreadsheet that can be read ({error}). Save the sheet as CSV.") from None
    return text.getvalue()


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):  # a code such as 005930
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, timedelta):  # a time of day, formatted as a duration
        return str(value).rpartition(" ")[2]
    return "" if value is None else " ".join(str(value).split())

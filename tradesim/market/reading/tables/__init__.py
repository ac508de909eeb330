"""Splits a file of bars into columns of unparsed cells, whatever its format. This is stage 2 of 5 in reading bars.

`read_tables` picks the parser.
"""

import codecs
import io
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import unquote

import pandas as pd

from tradesim.market.reading.files import encoding as encodings
from tradesim.market.reading.files.opening import (
    HEAD_BYTES,
    ZIP_SIGNATURE,
    BarFile,
    explaining_read_errors,
    open_decompressed,
    read_start,
)
from tradesim.market.reading.notation.names import matches_role, normalize_name
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.tables.arrow import ARROW_SIGNATURES, read_arrow
from tradesim.market.reading.tables.json_bars import looks_like_json, read_json
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.tables.text import read_text
from tradesim.market.reading.tables.workbook import read_workbook


def read_tables(file: BarFile, encoding: str | None, report: ReadReport) -> list[RawTable]:
    """Return a file's cells as one table, or as one for each symbol if the file keeps its symbols apart.

    The format is recognised from the file's first bytes. If it is text and `encoding` is None, that is detected too.
    """
    with explaining_read_errors(file.name):
        head = read_start(file, HEAD_BYTES)
        if head.startswith(ARROW_SIGNATURES):
            tables = read_arrow(file, head)
        elif head.startswith(ZIP_SIGNATURE):  # any other zip archive has been split into its members
            tables = read_workbook(file, report)
        else:
            encoding = encoding or encodings.find_encoding(read_start(file, encodings.SAMPLE_BYTES))
            tables = _read_json_or_text(file, head, encoding, report)
    return [_add_partition_values(table, file.path) for table in tables]


def _read_json_or_text(file: BarFile, head: bytes, encoding: str, report: ReadReport) -> list[RawTable]:
    """Return the tables in a text file, which its first bytes, `head`, show to be either JSON or delimited text."""
    try:
        head_text = codecs.getincrementaldecoder(encoding)().decode(head)
        with open_decompressed(file) as stream:
            if looks_like_json(head_text):
                tables = read_json(stream, encoding, file.name)
            else:
                with io.TextIOWrapper(stream, encoding) as text:
                    tables = read_text(text, file.name, report)
    except UnicodeError as error:
        raise encodings.decoding_error(file.name, encoding, error) from None
    return [replace(table, layout=table.layout | {"encoding": encoding}) for table in tables]


def _add_partition_values(table: RawTable, path: PurePath) -> RawTable:
    """Return the table with any symbol or date that its file's folders name, as in symbol=SPY/date=2024-01-31/."""
    for folder in path.parts[:-1]:
        name, equals, value = folder.partition("=")
        if not equals or normalize_name(name) in map(normalize_name, table.names):
            continue
        if matches_role(name, "symbol", "possible_symbol"):
            table = replace(table, symbol=table.symbol or unquote(value))
        elif normalize_name(name) == "date" and any(table.names):
            dates = pd.Series(unquote(value), index=range(len(table)), dtype="category")
            table = replace(table, names=[*table.names, "trading_day"], columns=[*table.columns, dates])
    return table

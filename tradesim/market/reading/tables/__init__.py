"""Stage 2, table: a file's cells in columns, whatever its format. `read_tables` picks the reader."""

import codecs
import io
from dataclasses import replace
from pathlib import PurePath
from urllib.parse import unquote

import pandas as pd

from tradesim.market.reading import files
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.tables.frames import ARROW_MARKS, read_arrow
from tradesim.market.reading.tables.json_bars import looks_like_json, read_json
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.tables.text import read_text
from tradesim.market.reading.tables.workbook import read_workbook


def read_tables(file: files.BarFile, encoding: str | None, report: ReadReport) -> list[RawTable]:
    """One table, or one for each symbol where the file keeps them apart."""
    with files.naming_damage(file.name):
        head = files.read_start(file, files.HEAD_BYTES)
        if head.startswith(ARROW_MARKS):
            tables = read_arrow(file, head)
        elif head.startswith(files.ZIP):
            tables = read_workbook(file, report)
        else:
            encoding = encoding or files.find_encoding(files.read_start(file, files.SAMPLE_BYTES))
            tables = _read_encoded(file, head, encoding, report)
    return [_with_partitions(table, file.path) for table in tables]


def _read_encoded(file: files.BarFile, head: bytes, encoding: str, report: ReadReport) -> list[RawTable]:
    try:
        with files.unpacked(file) as stream:
            if looks_like_json(codecs.getincrementaldecoder(encoding)().decode(head)):
                tables = read_json(stream, encoding, file.name)
            else:
                with io.TextIOWrapper(stream, encoding) as text:
                    tables = read_text(text, file.name, report)
    except UnicodeError as error:
        raise files.not_text(file.name, encoding, error) from None
    return [replace(table, layout=table.layout | {"encoding": encoding}) for table in tables]


def _with_partitions(table: RawTable, path: PurePath) -> RawTable:
    """Folders such as symbol=SPY or date=2024-01-31 hold a column that their files leave out."""
    for folder in path.parts[:-1]:
        name, equals, value = folder.partition("=")
        if not equals or key(name) in map(key, table.names):
            continue
        if fits(name, "symbol", "maybe_symbol"):
            table = replace(table, symbol=table.symbol or unquote(value))
        elif key(name) == "date" and any(table.names):
            dates = pd.Series(unquote(value), index=range(len(table)), dtype="category")
            table = replace(table, names=[*table.names, "trading_day"], columns=[*table.columns, dates])
    return table

"""DataFrames, parquet and Feather as tables, whatever they keep in their index or in levels of column names."""

import io
import json
import os
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tradesim.market.reading import limits
from tradesim.market.reading.files import BarFile, read_whole, unpacked
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.notation.times import YEAR_MONTH
from tradesim.market.reading.schema import ZONE
from tradesim.market.reading.tables.raw import RawTable, clean_name, split_by_symbol


def from_frame(frame: pd.DataFrame, name: str, form: str) -> list[RawTable]:
    check_size(name, *frame.shape)
    index = _index_columns(frame)
    columns = [*index.values(), *(_plain(column.reset_index(drop=True)) for _, column in frame.items())]
    top, *lower = ([*map(_label, frame.columns.get_level_values(at))] for at in range(frame.columns.nlevels))
    if all(isinstance(label, int | np.integer) and label < 1000 for label in frame.columns):  # larger ones are codes
        top, lower = [""] * len(top), []
    zones = frame.attrs.get(ZONE)
    table = RawTable(name, [*index, *top], columns, {"format": form}, remembered_zones=zones, index_columns=len(index))
    table = replace(table, remembered=frame.attrs)
    return split_by_symbol(table, [table.names, *([""] * len(index) + level for level in lower)])


def _label(label: Any) -> str:
    return "" if label is None or label != label else clean_name(str(label))


def _index_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The levels of the index that say something: times, symbols, or anything with a name."""
    columns = {}
    for at, label in enumerate(frame.index.names):
        level = frame.index.get_level_values(at)
        name = _label(label)
        if not name and level.dtype.kind in "iu" and (not len(level) or _is_row_number(level[0])):
            continue
        column = _plain(pd.Series(level, copy=False))
        if not name and frame.index.nlevels > 1 and column.dtype.kind == "O":
            name = "instrument"  # as pd.concat(frames, keys=symbols) leaves it
        if name not in columns and not (name and name in frame.columns):
            columns[name] = column
    return columns


def _is_row_number(label: int) -> bool:
    return abs(label) < 10**7 and not re.fullmatch(YEAR_MONTH, str(label))


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
        return column.array.__arrow_array__().to_pandas(date_as_object=False)
    if isinstance(column.dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    return column.infer_objects() if column.dtype == object else column


ARROW_MARKS = (b"PAR1", b"ARROW1", b"FEA1", b"\xff\xff\xff\xff")


def read_arrow(file: BarFile, head: bytes) -> list[RawTable]:
    from pyarrow import feather, parquet

    with (
        unpacked(file) as stream,
        pa.OSFile(os.fsencode(stream.name))
        if isinstance(stream, io.BufferedReader)
        else pa.BufferReader(read_whole(stream, limits.MAX_TEXT_BYTES, file.name)) as source,
    ):
        if head.startswith(b"PAR1"):
            metadata = parquet.read_metadata(source)
            limits.check_size(file.name, metadata.num_rows, metadata.num_columns)
            # As dictionaries, a symbol repeated on millions of rows takes a few bytes each.
            symbols = [name for name in metadata.schema.names if fits(name, "symbol")]
            form, table = "parquet", parquet.ParquetFile(source, metadata=metadata, read_dictionary=symbols).read()
        else:
            form = "Feather"
            table = pa.ipc.open_stream(source).read_all() if head[0] == 0xFF else feather.read_table(source)
        attributes = json.loads((table.schema.metadata or {}).get(b"PANDAS_ATTRS", b"{}"))
        frame = table.to_pandas(date_as_object=False, split_blocks=True, self_destruct=True, use_threads=False)
    frame.attrs = attributes
    del table
    for at, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "iufbM":
            frame.isetitem(at, column.copy())  # Arrow's memory is read-only, and the user may want to edit
    pa.default_memory_pool().release_unused()
    return from_frame(frame, file.name, form)

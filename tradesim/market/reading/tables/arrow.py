"""Reads parquet and Feather files, and Arrow streams, as tables."""

import io
import json
import os
from typing import IO

import pyarrow as pa

from tradesim.market.reading import limits
from tradesim.market.reading.files.opening import BarFile, open_decompressed, read_whole
from tradesim.market.reading.notation.names import matches_role
from tradesim.market.reading.tables.frames import tables_from_frame
from tradesim.market.reading.tables.raw import RawTable

_PARQUET = b"PAR1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
ARROW_SIGNATURES = (_PARQUET, b"ARROW1", b"FEA1", _ARROW_STREAM)
MIN_RELEASED_ROWS = 100_000  # Memory is given back after each column that is this long.


def read_arrow(file: BarFile, head: bytes) -> list[RawTable]:
    """Return the tables in a parquet or Feather file, whose first bytes are `head`."""
    from pyarrow import feather

    is_parquet = head.startswith(_PARQUET)
    with open_decompressed(file) as stream, _as_arrow_file(stream, file.name) as source:
        if is_parquet:
            table = _read_parquet(source, file.name)
        elif head.startswith(_ARROW_STREAM):
            table = pa.ipc.open_stream(source).read_all()
        else:
            table = feather.read_table(source)
        attrs = json.loads((table.schema.metadata or {}).get(b"PANDAS_ATTRS", b"{}"))
        frame = table.to_pandas(date_as_object=False, split_blocks=True, self_destruct=True, use_threads=False)
    frame.attrs = attrs
    del table
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "iufbM":  # Arrow's memory is read-only, and the user may want to edit.
            frame.isetitem(position, frame.iloc[:, position].copy())
        if len(frame) >= MIN_RELEASED_ROWS:  # The next column's copy can then take this one's place.
            pa.default_memory_pool().release_unused()
    pa.default_memory_pool().release_unused()
    return tables_from_frame(frame, file.name, "parquet" if is_parquet else "Feather")


def _as_arrow_file(stream: IO[bytes], name: str) -> pa.NativeFile:
    """Return a stream as a file that Arrow can seek in. Anything but a plain file on disk is read into memory."""
    if isinstance(stream, io.BufferedReader):
        return pa.OSFile(os.fsencode(stream.name))
    return pa.BufferReader(read_whole(stream, limits.MAX_TEXT_BYTES, name))


def _read_parquet(source: pa.NativeFile, name: str) -> pa.Table:
    """Return a parquet file's table, after checking from its metadata that it is not too large to read."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(source)
    limits.check_size(name, metadata.num_rows, metadata.num_columns)
    # Read as a dictionary, a symbol that is repeated on millions of rows takes a few bytes in each.
    symbol_columns = [column for column in metadata.schema.names if matches_role(column, "symbol")]
    # Buffering would hold a second copy of the whole file, which pays only for one on a network.
    return parquet.ParquetFile(source, metadata=metadata, read_dictionary=symbol_columns, pre_buffer=False).read()

"""Parquet and Feather files."""

import io
import json
import os

import pyarrow as pa

from tradesim.market.reading import limits
from tradesim.market.reading.files.content import BarFile, read_whole, unpacked
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.schema import ZONE
from tradesim.market.reading.tables.frames import from_frame
from tradesim.market.reading.tables.raw import RawTable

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
    frame.attrs = {ZONE: attributes.get(ZONE)}
    del table
    for at, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "iufbM":
            frame.isetitem(at, column.copy())  # Arrow's memory is read-only, and the user may want to edit
    pa.default_memory_pool().release_unused()
    return from_frame(frame, file.name, form)

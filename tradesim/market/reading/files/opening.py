"""Opens a file of bars as a stream of bytes, decompressing it if need be."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import PurePath
from typing import IO, NamedTuple

import pyarrow as pa

from tradesim.errors import InputError

HEAD_BYTES = 65_536  # a file's format is recognised from this many of its first bytes
BLOCK_BYTES = 2**24
ZIP_SIGNATURE = b"PK\x03\x04"
UNREADABLE_SPREADSHEET = "a spreadsheet in a form that is not read, or with a password. Save it as .xlsx or CSV"

_DECOMPRESSORS: dict[bytes, Callable] = {  # by the bytes that a compressed file starts with
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    b"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
}
_REFUSED_FORMATS = {  # by the bytes that such a file may start with. Each text completes "The file is ..."
    (b"\xd0\xcf\x11\xe0",): UNREADABLE_SPREADSHEET,
    (b"\x80\x04\x95", b"\x80\x05\x95"): "a pickle, which could run code when opened. Save the bars with to_parquet",
    (b"\x89HDF",): "an HDF5 file. Save the bars as parquet or CSV",
    (b"SQLite format",): "a database. Export the bars as parquet or CSV",
    (b"DBN",): "in Databento's binary form. Export it as CSV or parquet",
    (b"<!doctype", b"<html"): "a web page, as a failed download leaves. Download the bars again",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with git lfs pull",
}


class BarFile(NamedTuple):
    """One file of bars, which may be on disk, inside a zip archive or in memory."""

    name: str  # for messages
    path: PurePath  # its folders may name a partition or a symbol
    open: Callable[[], IO[bytes]]  # gives the bytes as they are stored, which may be compressed


@contextmanager
def explaining_read_errors(name: str) -> Iterator[None]:
    """Turn any failure to read or decompress a file inside this block into an InputError that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).strip()[:200]})"
        raise InputError(f"Cannot read {name}: {reason}.") from None
    except NotImplementedError as error:  # a compression method that zipfile lacks
        raise InputError(f"Cannot read {name}: {error}. Unpack it first.") from None


@contextmanager
def open_decompressed(file: BarFile) -> Iterator[IO[bytes]]:
    """Open a file as a stream of bytes, decompressing it if it is gzip, bzip2, xz, zstd or lz4."""
    with file.open() as stored:
        start = stored.read(max(map(len, _DECOMPRESSORS)))
        stored.seek(0)
        matching = (decompress for signature, decompress in _DECOMPRESSORS.items() if start.startswith(signature))
        decompress = next(matching, nullcontext)
        with decompress(stored) as stream:
            yield stream


def read_start(file: BarFile, size: int) -> bytes:
    """Return a file's first `size` bytes, decompressed. Raise if they show an unsupported format, such as a pickle."""
    with open_decompressed(file) as stream:
        start = stream.read(size)
    start_as_text = start[:HEAD_BYTES].lstrip().lower()
    for signatures, description in _REFUSED_FORMATS.items():
        if start.startswith(signatures) or start_as_text.startswith(signatures):
            raise InputError(f"{file.name} is {description}.")
    return start


def read_whole(stream: IO[bytes], limit: int, name: str) -> bytes:
    """Return all of a stream's bytes, or raise an InputError that names it as soon as they pass `limit`."""
    content = io.BytesIO()
    while block := stream.read(BLOCK_BYTES):
        if content.tell() + len(block) > limit:
            raise InputError(f"{name} is over the limit of {limit >> 30} GB for its form. Save it as parquet or CSV.")
        content.write(block)
    return content.getvalue()

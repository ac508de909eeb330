"""A file's bytes, unpacked, and the encoding that they are in. Both are told by the content, not by the name."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import PurePath
from typing import IO, NamedTuple

import pyarrow as pa

from tradesim.errors import InputError
from tradesim.market.reading.notation.names import has_role

HEAD_BYTES = 65_536
SAMPLE_BYTES = 2**26  # that an encoding is chosen by; any later byte that does not fit it is an error
_UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1254", "gb18030", "cp932", "cp949", "big5")
_GARBLED = 0.9  # more chaos than the tidiest reading has, as charset-normalizer scores it
ZIP = b"PK\x03\x04"
_UNPACKERS: dict[bytes, Callable] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    b"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
}
SPREADSHEET = "a spreadsheet in a form that is not read, or with a password. Save it as .xlsx or CSV"
_REFUSED = {
    (b"\xd0\xcf\x11\xe0",): SPREADSHEET,
    (b"\x80\x04\x95", b"\x80\x05\x95"): "a pickle, which could run code when opened. Save the bars with to_parquet",
    (b"\x89HDF",): "an HDF5 file. Save the bars as parquet or CSV",
    (b"SQLite format",): "a database. Export the bars as parquet or CSV",
    (b"DBN",): "in Databento's binary form. Export it as CSV or parquet",
    (b"<!doctype", b"<html"): "a web page, as a failed download leaves. Download the bars again",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with git lfs pull",
}


class BarFile(NamedTuple):
    name: str  # for messages
    path: PurePath  # its folders may name a partition or a symbol
    open: Callable[[], IO[bytes]]


@contextmanager
def naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).strip()[:200]})"
        raise InputError(f"Cannot read {name}: {reason}.") from None
    except NotImplementedError as error:  # a method of packing that zipfile lacks
        raise InputError(f"Cannot read {name}: {error}. Unpack it first.") from None


@contextmanager
def unpacked(file: BarFile) -> Iterator[IO[bytes]]:
    with file.open() as packed:
        start = packed.read(8)
        packed.seek(0)
        unpack = next((unpack for mark, unpack in _UNPACKERS.items() if start.startswith(mark)), nullcontext)
        with unpack(packed) as stream:
            yield stream


def read_start(file: BarFile, size: int) -> bytes:
    """Refuses the forms that are known by their first bytes, and are not read."""
    with unpacked(file) as stream:
        start = stream.read(size)
    for marks, form in _REFUSED.items():
        if start.startswith(marks) or start[:HEAD_BYTES].lstrip().lower().startswith(marks):
            raise InputError(f"{file.name} is {form}.")
    return start


def read_whole(stream: IO[bytes], limit: int, name: str) -> bytes:
    content = io.BytesIO()
    while block := stream.read(2**24):
        if content.tell() + len(block) > limit:
            raise InputError(f"{name} is over the limit of {limit >> 30} GB for its form. Save it as parquet or CSV.")
        content.write(block)
    return content.getvalue()


def find_encoding(sample: bytes) -> str:
    """Of the encodings in which the bytes are valid, the one in which most of the column names mean something."""
    from charset_normalizer import CharsetMatch, from_bytes

    whole = sample.rstrip(bytes(range(128, 256)))  # it may stop inside a character
    matches = from_bytes(whole, cp_isolation=[*_UNICODE, *_CODE_PAGES], threshold=math.inf, preemptive_behaviour=False)

    def merit(match: CharsetMatch) -> tuple[bool, int, bool, bool]:
        names = sum(map(has_role, re.split("[,;\t|\r\n]", str(match)[:2_000])))
        tidy = match.chaos < matches[0].chaos + _GARBLED
        return tidy and match.encoding in _UNICODE, names, tidy, "cp1252" in match.could_be_from_charset

    best = max(matches, key=merit, default=None)
    return "utf-8" if best is None else "cp1252" if merit(best)[-1] else best.encoding.replace("_", "-")


def not_text(name: str, encoding: str, error: UnicodeError) -> InputError:
    return InputError(
        f"{name} is not a file of bars in the encoding {encoding} ({getattr(error, 'reason', error)}). If it is text, "
        "name its encoding, as in --encoding cp1251, or save it as UTF-8."
    )

"""Find the files that a path, a folder or a glob stands for, and open each by its content, not by its name."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa

from tradesim.errors import InputError, suggest
from tradesim.market.reading.aliases import key, rank
from tradesim.market.reading.frames import from_frame
from tradesim.market.reading.json_bars import looks_like_json, read_json
from tradesim.market.reading.table import MAX_FILES, MAX_JSON_BYTES, MAX_TEXT_BYTES, Report, Table, check_size
from tradesim.market.reading.text import SAMPLE_BYTES, find_encoding, read_text
from tradesim.market.reading.workbook import sheet_as_text
from tradesim.market.reading.zones import ZONE

HEAD_BYTES = 65_536
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".feather", ".arrow")
WORKBOOKS = (".xlsx", ".xlsm")
PACKED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_ZIP = b"PK\x03\x04"
_UNPACKERS: dict[bytes, Callable] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    b"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
}
_SPREADSHEET = "a spreadsheet in a form that is not read, or with a password. Save it as .xlsx or CSV"
_REFUSED = {
    b"\xd0\xcf\x11\xe0": _SPREADSHEET,
    b"\x80\x04\x95": "a pickle, which could run code when opened. Save the bars with to_parquet",
    b"\x80\x05\x95": "a pickle, which could run code when opened. Save the bars with to_parquet",
    b"\x89HDF": "an HDF5 file. Save the bars as parquet or CSV",
    b"SQLite format": "a database. Export the bars as parquet or CSV",
    b"DBN": "in Databento's binary form. Export it as CSV or parquet",
    b"<!doctype": "a web page, as a failed download leaves. Download the bars again",
    b"<html": "a web page, as a failed download leaves. Download the bars again",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@dataclass
class File:
    name: str  # for messages
    path: PurePath  # its folders may name a partition or a symbol
    open: Callable[[], IO[bytes]]


def find_files(source: str, stack: ExitStack) -> list[File]:
    """The stack holds zip archives open while their files are read."""
    if not source.strip():
        raise InputError("The path of the bars is empty. Give a file, a folder or a glob; . is the current folder.")
    if "://" in source:
        raise InputError(f"{source} is a web address. Download the file, and give its path.")
    path = Path(os.path.expanduser(source))
    with _reading(source):
        if path.exists():
            paths, root = (_walk(path), path) if path.is_dir() else ([path], None)
        else:
            matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
            if not matches:
                nearby = os.listdir(path.parent) if path.parent.is_dir() else []
                raise InputError(f"No such file or folder: {source}.{suggest(path.name, nearby)}")
            paths = list(
                dict.fromkeys(file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
            )
            paths = [path for path in paths if _is_data(PurePath(path.name))] or paths
            root = Path(os.path.commonpath([match.parent for match in matches]))
        files = []
        for path in paths:
            files += _open_archive(path, source if root is None else str(path.relative_to(root)), stack)
    if not files:
        raise InputError(f"{source} holds no files of bars: CSV, TSV, JSON, parquet, Feather or xlsx.")
    if len(files) > MAX_FILES:
        raise InputError(f"{source} holds more than the limit of {MAX_FILES:,} files. Choose some with a glob.")
    if len(files) == 1:
        files[0].name = source
    return files


def without_notes(files: list[File]) -> list[File]:
    """Beside other files of bars, a workbook is more likely someone's notes on them."""
    return [file for file in files if file.path.suffix.lower() not in WORKBOOKS] or files


def read_tables(file: File, encoding: str | None, report: Report) -> list[Table]:
    with _reading(file.name):
        with _unpacked(file) as stream:
            head = stream.read(HEAD_BYTES)
        for mark, what in _REFUSED.items():
            if head.startswith(mark) or head.lstrip().lower().startswith(mark):
                raise InputError(f"{file.name} is {what}.")
        with _unpacked(file) as stream:
            if head.startswith((b"PAR1", b"ARROW1", b"FEA1", b"\xff\xff\xff\xff")):
                tables = _read_columnar(stream, head, file.name)
            elif head.startswith(_ZIP):
                tables = read_text(io.StringIO(sheet_as_text(stream, file.name, report)), file.name, report)
                tables[0].layout.update(format="workbook", separator=None)
            else:
                tables = _read_encoded(file, encoding or find_encoding(stream.read(SAMPLE_BYTES)), head, report)
    for table in tables:
        _add_partitions(table, file.path)
    return tables


def _read_encoded(file: File, encoding: str, head: bytes, report: Report) -> list[Table]:
    try:
        with _unpacked(file) as stream:
            if looks_like_json(codecs.getincrementaldecoder(encoding)().decode(head)):
                tables = read_json(_whole(stream, MAX_JSON_BYTES, file.name).decode(encoding), file.name)
            else:
                with io.TextIOWrapper(stream, encoding) as text:
                    tables = read_text(text, file.name, report)
    except UnicodeError as error:
        raise not_text(file.name, encoding, error) from None
    for table in tables:
        table.layout["encoding"] = encoding
    return tables


def not_text(name: str, encoding: str, error: UnicodeError) -> InputError:
    return InputError(
        f"{name} is not a file of bars in the encoding {encoding} ({getattr(error, 'reason', error)}). If it is text, "
        "name its encoding, as in --encoding cp1251, or save it as UTF-8."
    )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).strip()[:200]})"
        raise InputError(f"Cannot read {name}: {reason}.") from None


def _is_data(path: PurePath) -> bool:
    """Whether a file in a folder is meant to be read. Tools leave markers and notes beside their data."""
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    note = path.stem.lower() in ("readme", "license", "manifest", "metadata", "condition", "symbology")
    return not hidden and not note and path.suffix.lower() in SUFFIXES + PACKED + WORKBOOKS


def _walk(folder: Path) -> list[Path]:
    paths: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        paths += [Path(parent, name) for name in names if _is_data(PurePath(name))]
        if len(paths) > MAX_FILES:
            break
    return sorted(paths)


def _open_archive(path: Path, name: str, stack: ExitStack) -> list[File]:
    if not path.is_file():  # a pipe can be read only once
        with path.open("rb") as pipe:
            return [File(name, path, partial(io.BytesIO, _whole(pipe, MAX_JSON_BYTES, name)))]
    with path.open("rb") as file:
        if file.read(4) != _ZIP:
            return [File(name, path, lambda: path.open("rb"))]
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    names = {member.filename for member in members}
    if "xl/workbook.xml" in names:
        if sum(member.file_size for member in members) > MAX_JSON_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_JSON_BYTES >> 30} GB. Save it as CSV.")
        return [File(name, path, lambda: path.open("rb"))]
    if names & {"[Content_Types].xml", "content.xml"}:
        raise InputError(f"{name} is {_SPREADSHEET}.")
    members = [member for member in members if _is_data(PurePath(member.filename)) or len(members) == 1]
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{name} needs a password. Unpack it first.")
    if sum(member.file_size for member in members) > MAX_TEXT_BYTES:
        raise InputError(f"{name} unpacks to more than the limit of {MAX_TEXT_BYTES >> 30} GB. Split it up.")
    if len(members) == 1:
        return [File(name, path, partial(_open_member, path, members[0]))]
    shared = stack.enter_context(zipfile.ZipFile(path))
    members.sort(key=lambda member: member.filename)
    return [File(member.filename, path / member.filename, partial(shared.open, member)) for member in members]


def _open_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)  # which keeps the file open until it is closed itself


@contextmanager
def _unpacked(file: File) -> Iterator[IO[bytes]]:
    try:
        opened = file.open()
    except NotImplementedError as error:
        raise InputError(f"Cannot read {file.name}: {error}. Unpack it first.") from None
    with opened as stream:
        start = stream.read(8)
        stream.seek(0)
        unpack = next((unpack for mark, unpack in _UNPACKERS.items() if start.startswith(mark)), None)
        if unpack is None:
            yield stream
        else:
            with unpack(stream) as unpacked:
                yield unpacked


def _whole(stream: IO[bytes], limit: int, name: str) -> bytes:
    content = io.BytesIO()
    while block := stream.read(2**24):
        if content.tell() + len(block) > limit:
            raise InputError(f"{name} is over the limit of {limit >> 30} GB for its form. Save it as parquet or CSV.")
        content.write(block)
    return content.getvalue()


def _read_columnar(stream: IO[bytes], head: bytes, name: str) -> list[Table]:
    from pyarrow import feather, parquet

    on_disk = isinstance(stream, io.BufferedReader)
    with (
        pa.OSFile(os.fsencode(stream.name))
        if on_disk
        else pa.BufferReader(_whole(stream, MAX_TEXT_BYTES, name)) as source
    ):
        if head.startswith(b"PAR1"):
            metadata = parquet.read_metadata(source)
            check_size(name, metadata.num_rows, metadata.num_columns)
            # As dictionaries, a symbol repeated on millions of rows takes a few bytes each.
            symbols = [column for column in metadata.schema.names if rank(column, "symbol") is not None]
            kind, table = "parquet", parquet.ParquetFile(source, metadata=metadata, read_dictionary=symbols).read()
        else:
            kind = "Feather"
            table = pa.ipc.open_stream(source).read_all() if head[0] == 0xFF else feather.read_table(source)
    attributes = json.loads((table.schema.metadata or {}).get(b"PANDAS_ATTRS", b"{}"))
    frame = table.to_pandas(date_as_object=False, split_blocks=True, self_destruct=True, use_threads=False)
    frame.attrs = {ZONE: attributes.get(ZONE)}
    del table
    for at, (_, column) in enumerate(frame.items()):
        if not isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.kind in "iufbM":
            frame.isetitem(at, column.copy())  # Arrow's memory is read-only, and the user may want to edit
    pa.default_memory_pool().release_unused()
    return from_frame(frame, name, {"format": kind})


def _add_partitions(table: Table, path: PurePath) -> None:
    """Folders such as symbol=SPY or date=2024-01-31 hold a column that their files leave out."""
    for folder in path.parts[:-1]:
        name, equals, value = folder.partition("=")
        if not equals or key(name) in map(key, table.names):
            continue
        if rank(name, "symbol") is not None or rank(name, "maybe_symbol") is not None:
            table.symbol = table.symbol or unquote(value)
        elif key(name) == "date" and any(table.names):
            table.names.append("trading_day")
            table.columns.append(pd.Series(unquote(value), index=range(len(table)), dtype="category"))

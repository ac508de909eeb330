"""Stage 1, bytes: the files that a source stands for, unpacked, and their encoding. The content tells, not the name."""

import bz2
import glob
import gzip
import io
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path, PurePath
from typing import IO, NamedTuple

import pyarrow as pa

from tradesim.errors import InputError, format_list, suggest
from tradesim.market.reading import limits
from tradesim.market.reading.notation.names import has_role
from tradesim.market.reading.report import ReadReport

WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (
    ".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".feather", ".arrow", *WORKBOOKS,
    ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip",
)  # fmt: skip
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


def find_files(report: ReadReport, stack: ExitStack) -> list[BarFile]:
    """Of the source that the report names. The stack holds zip archives open while their files are read."""
    if not (source := report.name).strip():
        raise InputError("The path of the bars is empty. Give a file, a folder or a glob; . is the current folder.")
    if "://" in source:
        raise InputError(f"{source} is a web address. Download the file, and give its path.")
    with naming_damage(source):
        files = [file for name, path in _paths(source) for file in _files_in(path, name, stack)]
    if not files:
        raise InputError(f"{source} holds no files of bars: CSV, TSV, JSON, parquet, Feather or xlsx.")
    if len(files) > limits.MAX_FILES:
        raise InputError(f"{source} holds more than the limit of {limits.MAX_FILES:,} files. Choose some with a glob.")
    # Beside other files of bars, a workbook is more likely someone's notes on them.
    others = [file for file in files if file.path.suffix.lower() not in WORKBOOKS]
    if others and (workbooks := [file.name for file in files if file.path.suffix.lower() in WORKBOOKS]):
        report.note(f"passed over {format_list(workbooks, 4)}: workbooks are not read beside other files of bars.")
    return (others or files) if len(files) > 1 else [files[0]._replace(name=source)]


def _paths(source: str) -> list[tuple[str, Path]]:
    """Each with its name for messages. A path that exists is never taken for a glob."""
    path = Path(os.path.expanduser(source))
    if path.exists():
        return [(str(file.relative_to(path)) if path.is_dir() else source, file) for file in _walk(path)]
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    if not matches:
        nearby = os.listdir(path.parent) if path.parent.is_dir() else []
        raise InputError(f"No such file or folder: {source}.{suggest(path.name, nearby)}")
    paths = list(dict.fromkeys(file for match in matches for file in _walk(match)))
    root = os.path.commonpath([match.parent for match in matches])
    return [(str(file.relative_to(root)), file) for file in [p for p in paths if _is_data(PurePath(p.name))] or paths]


def _is_data(path: PurePath) -> bool:
    """Whether a file in a folder is meant to be read. Tools leave markers and notes beside their data."""
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    note = path.stem.lower() in ("readme", "license", "manifest", "metadata", "condition", "symbology")
    return not hidden and not note and path.suffix.lower() in SUFFIXES


def _walk(top: Path) -> list[Path]:
    paths = [] if top.is_dir() else [top]
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        paths += [Path(parent, name) for name in names if _is_data(PurePath(name))]
        if len(paths) > limits.MAX_FILES:
            break
    return sorted(paths)


def _files_in(path: Path, name: str, stack: ExitStack) -> list[BarFile]:
    """The members of a zip archive, or else the file itself."""
    itself = [BarFile(name, path, lambda: path.open("rb"))]
    with path.open("rb") as stream:
        if not path.is_file():  # a pipe can be read only once
            return [BarFile(name, path, partial(io.BytesIO, read_whole(stream, limits.MAX_JSON_BYTES, name)))]
        if stream.read(len(ZIP)) != ZIP:
            return itself
    with zipfile.ZipFile(path) as archive:
        members = sorted((member for member in archive.infolist() if not member.is_dir()), key=lambda m: m.filename)
    if "xl/workbook.xml" in archive.namelist():
        _check_unpacked(name, members, limits.MAX_JSON_BYTES, "Save it as CSV.")
        return itself
    if {"[Content_Types].xml", "content.xml"} & set(archive.namelist()):
        raise InputError(f"{name} is {SPREADSHEET}.")
    members = [member for member in members if _is_data(PurePath(member.filename)) or len(members) == 1]
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{name} needs a password. Unpack it first.")
    _check_unpacked(name, members, limits.MAX_TEXT_BYTES, "Split it up.")
    if len(members) == 1:  # a folder may hold more such archives than can be open at once
        return [BarFile(name, path, partial(_open_member, path, members[0]))]
    shared = stack.enter_context(zipfile.ZipFile(path))
    return [BarFile(member.filename, path / member.filename, partial(shared.open, member)) for member in members]


def _check_unpacked(name: str, members: list[zipfile.ZipInfo], limit: int, cure: str) -> None:
    if sum(member.file_size for member in members) > limit:
        raise InputError(f"{name} unpacks to more than the limit of {limit >> 30} GB. {cure}")


def _open_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)  # which keeps the file open until it is closed itself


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

"""Stage 1, bytes: the files that a path, a folder, a glob or a zip archive stands for."""

import glob
import io
import os
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePath
from typing import IO

from tradesim.errors import InputError, suggest
from tradesim.market.reading import limits
from tradesim.market.reading.files.content import SPREADSHEET, ZIP, BarFile, naming_damage, read_whole
from tradesim.market.reading.report import ReadReport, listing

WORKBOOKS = (".xlsx", ".xlsm")
SUFFIXES = (
    ".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".feather", ".arrow", *WORKBOOKS,
    ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip",
)  # fmt: skip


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
        report.note(f"passed over {listing(workbooks, 4)}: workbooks are not read beside other files of bars.")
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

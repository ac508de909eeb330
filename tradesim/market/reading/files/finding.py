"""Lists the files of bars in a path, which may be a file, a folder, a glob or a zip archive."""

import glob
import io
import os
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from tradesim.errors import InputError, format_list, suggest
from tradesim.market.reading import limits
from tradesim.market.reading.files.opening import (
    UNREADABLE_SPREADSHEET,
    ZIP_SIGNATURE,
    BarFile,
    explaining_read_errors,
    read_whole,
)
from tradesim.market.reading.report import ReadReport

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DATA_SUFFIXES = (
    ".csv", ".tsv", ".txt", ".dat", ".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".feather", ".arrow",
    *WORKBOOK_SUFFIXES, ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip",
)  # fmt: skip
_NOTE_FILES = ("readme", "license", "manifest", "metadata", "condition", "symbology")
_ZIP_ENCRYPTED_FLAG = 1


def find_files(report: ReadReport, stack: ExitStack) -> list[BarFile]:
    """Return the files of bars in the path that `report.name` holds. Raise an InputError if there are none.

    Zip archives are added to `stack`, which must stay open while their members are read.
    """
    source = report.name
    if not source.strip():
        raise InputError("The path of the bars is empty. Give a file, a folder or a glob; . is the current folder.")
    if "://" in source:
        raise InputError(f"{source} is a web address. Download the file, and give its path.")
    with explaining_read_errors(source):
        files = [file for name, path in _named_paths(source) for file in _files_at(path, name, stack)]
    if not files:
        raise InputError(f"{source} holds no files of bars: CSV, TSV, JSON, parquet, Feather or xlsx.")
    if len(files) > limits.MAX_FILES:
        raise InputError(f"{source} holds more than the limit of {limits.MAX_FILES:,} files. Choose some with a glob.")
    if len(files) == 1:
        return [files[0]._replace(name=source)]

    # Beside other files of bars, a workbook is more likely someone's notes on them.
    workbooks = [file.name for file in files if file.path.suffix.lower() in WORKBOOK_SUFFIXES]
    others = [file for file in files if file.path.suffix.lower() not in WORKBOOK_SUFFIXES]
    if others and workbooks:
        report.note(f"passed over {format_list(workbooks, 4)}: workbooks are not read beside other files of bars.")
    return others or files


class FileVersion(NamedTuple):
    """The facts about a file on disk that change when it is written to or replaced."""

    size: int
    modified_ns: int
    inode: int


def version_on_disk(path: PurePath) -> FileVersion:
    """Return the size, modification time and inode of a file, or of the zip archive that holds it."""
    on_disk = next(candidate for candidate in map(Path, (path, *path.parents)) if candidate.exists())
    status = on_disk.stat()
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)


def _named_paths(source: str) -> list[tuple[str, Path]]:
    """Return a (display name, path) pair for each file in `source`, which is a file, a folder or a glob pattern.

    If a path of that exact name exists, `source` is not treated as a pattern.
    """
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return [(str(file.relative_to(path)), file) for file in data_files_in(path)]
    if path.exists():
        return [(source, path)]

    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    if not matches:
        nearby = os.listdir(path.parent) if path.parent.is_dir() else []
        raise InputError(f"No such file or folder: {source}.{suggest(path.name, nearby)}")
    files = list(dict.fromkeys(file for match in matches for file in data_files_in(match)))
    data_files = [file for file in files if _is_data_file(PurePath(file.name))]
    root = os.path.commonpath([match.parent for match in matches])
    return [(str(file.relative_to(root)), file) for file in data_files or files]


def _is_data_file(path: PurePath) -> bool:
    """Return whether a file in a folder or archive should be read as bars, judged by its path.

    It must have a data extension such as .csv, and must not be hidden, a marker such as _SUCCESS, or documentation.
    """
    is_hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    is_note = path.stem.lower() in _NOTE_FILES
    return not is_hidden and not is_note and path.suffix.lower() in DATA_SUFFIXES


def data_files_in(top: Path) -> list[Path]:
    """Return the data files in a folder and its subfolders, sorted. If `top` is a file, return only that."""
    paths = [] if top.is_dir() else [top]
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        paths += [Path(parent, name) for name in names if _is_data_file(PurePath(name))]
        if len(paths) > limits.MAX_FILES:
            break
    return sorted(paths)


def _files_at(path: Path, name: str, stack: ExitStack) -> list[BarFile]:
    """Return the members of the zip archive at this path, or the file itself if it is anything else."""
    plain_file = BarFile(name, path, lambda: path.open("rb"))
    with path.open("rb") as stream:
        if not path.is_file():  # a pipe can be read only once
            content = read_whole(stream, limits.MAX_JSON_BYTES, name)
            return [BarFile(name, path, partial(io.BytesIO, content))]
        if stream.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE:
            return [plain_file]

    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    member_names = {member.filename for member in members}
    if "xl/workbook.xml" in member_names:  # an .xlsx workbook is a zip archive too
        _check_unpacked_size(name, members, limits.MAX_JSON_BYTES, "Save it as CSV.")
        return [plain_file]
    if "[Content_Types].xml" in member_names or "content.xml" in member_names:
        raise InputError(f"{name} is {UNREADABLE_SPREADSHEET}.")
    return _archive_files(path, name, members, stack)


def _archive_files(path: Path, name: str, members: list[zipfile.ZipInfo], stack: ExitStack) -> list[BarFile]:
    """Return the data files in a zip archive, sorted by name. A sole member is returned whatever its name."""
    if len(members) > 1:
        members = [member for member in members if _is_data_file(PurePath(member.filename))]
        members.sort(key=lambda member: member.filename)
    if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
        raise InputError(f"{name} needs a password. Unpack it first.")
    _check_unpacked_size(name, members, limits.MAX_TEXT_BYTES, "Split it up.")
    if len(members) == 1:  # a folder may hold more such archives than can be open at once
        return [BarFile(name, path, partial(_open_member, path, members[0]))]
    archive = stack.enter_context(zipfile.ZipFile(path))
    return [BarFile(member.filename, path / member.filename, partial(archive.open, member)) for member in members]


def _check_unpacked_size(name: str, members: list[zipfile.ZipInfo], limit: int, cure: str) -> None:
    """Raise an InputError, with the advice in `cure`, if a zip archive's members unpack to over `limit` bytes."""
    if sum(member.file_size for member in members) > limit:
        raise InputError(f"{name} unpacks to more than the limit of {limit >> 30} GB. {cure}")


def _open_member(path: Path, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open one member of a zip archive. The archive's file stays open until the member is closed."""
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)

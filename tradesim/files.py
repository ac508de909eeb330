"""Atomic writes: a reader sees the old file or the new one, never a part."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tradesim.errors import InputError

PARTIAL = ".partial"
FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def together(folder: Path, names: Sequence[str]) -> Iterator[list[Path]]:
    """Yield a scratch path for each name. They replace the files once the block ends without an error.

    An old file never stands beside a new one. Any but the first may be left unwritten, which removes it.
    """
    paths = [folder / name for name in names]
    scratches = [folder / f".{name}.{os.getpid()}{PARTIAL}" for name in names]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        remove_leftovers(folder)
        try:
            for scratch in scratches:
                remove_link(scratch)
            yield scratches
            written = {scratch: path for scratch, path in zip(scratches, paths, strict=True) if scratch.exists()}
            written = {scratches[0]: paths[0]} | written
            for scratch in written:
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            for path in paths[1:]:
                path.unlink(missing_ok=True)
            for scratch, path in written.items():
                scratch.replace(path)
        finally:
            for scratch in scratches:
                scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {folder if paths[1:] else paths[0]}: {error.strerror or error}.") from error
    _sync(folder)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    with together(path.parent, [path.name]) as (scratch,):
        yield scratch


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, as_json(value))


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def storable(text: str) -> str:
    """File names and arguments that are not UTF-8 reach Python as lone surrogates, which no format can hold."""
    return text.encode(errors="backslashreplace").decode()


def to_parquet(table: Any, scratch: Path) -> None:
    """Given a path as text, Arrow would refuse one that is not UTF-8."""
    import pyarrow

    with pyarrow.OSFile(os.fsencode(scratch), "wb") as file:
        table.to_parquet(file, index=False)


def to_csv(table: Any, scratch: Path) -> None:
    """Write a DataFrame as CSV. Text that a spreadsheet would take for a formula gets a ' in front."""
    texts = table.select_dtypes(["object", "string", "category"])
    table = table.assign(**{name: column.map(_inert) for name, column in texts.items()})
    table.rename(columns=_inert).to_csv(scratch, index=False)


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell


def remove_link(path: Path) -> None:
    """Remove it if it is a symbolic link, so that writing there cannot reach whatever it points to."""
    if path.is_symlink():
        path.unlink()


def remove_leftovers(folder: Path) -> None:
    """The scratch files of writers that were killed."""
    for path in folder.glob(f".*.*{PARTIAL}"):
        import psutil

        with suppress(OSError, ValueError, OverflowError):
            if not psutil.pid_exists(int(path.stem.rpartition(".")[2])):
                path.unlink()


def _sync(folder: Path) -> None:
    """Until its folder is synced, a power cut can undo a rename. Windows and some network disks cannot do it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Writes files atomically, so that a reader sees the old file or the new one and never a part."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tradesim.errors import InputError

PARTIAL = ".partial"
FORMULA_STARTS = ("=", "+", "-", "@")


@contextmanager
def together(folder: Path, names: Sequence[str]) -> Iterator[list[Path]]:
    """Yield a temporary path for each named file of a folder, and replace all the files when the `with` block succeeds.

    A reader never sees a mix of old and new files. The first temporary path must be written. If any other is left
    unwritten, the old file of that name is deleted.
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
            _put_in_place(scratches, paths)
        finally:
            for scratch in scratches:
                scratch.unlink(missing_ok=True)
    except OSError as error:
        target = folder if len(paths) > 1 else paths[0]
        raise InputError(f"Cannot write {target}: {error.strerror or error}.") from error
    _sync_folder(folder)


def _put_in_place(scratches: list[Path], paths: list[Path]) -> None:
    """Flush the temporary files `scratches` to disk, and rename them to `paths`.

    Every old file but the first is deleted before any renaming, so that old and new files never coexist.
    """
    moves = {scratches[0]: paths[0]}
    moves |= {scratch: path for scratch, path in zip(scratches, paths, strict=True) if scratch.exists()}
    for scratch in moves:
        _sync_file(scratch)
    for path in paths[1:]:
        path.unlink(missing_ok=True)
    for scratch, path in moves.items():
        scratch.replace(path)


def _sync_file(path: Path) -> None:
    """Wait until the file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces the file at `path` once the block ends without an error."""
    with together(path.parent, [path.name]) as (scratch,):
        yield scratch


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    """Write a value to a JSON file atomically."""
    write_bytes(path, as_json(value))


def as_json(value: Any) -> bytes:
    """Encode a value as indented JSON. NaN and infinity are errors, since JSON has neither."""
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def storable(text: str) -> str:
    """Return the text with any lone surrogates escaped, so that it can be stored as UTF-8.

    Python puts lone surrogates in file names and command-line arguments that are not valid UTF-8.
    """
    return text.encode(errors="backslashreplace").decode()


def to_parquet(table: Any, scratch: Path) -> None:
    """Write a DataFrame as parquet. The path is passed as bytes, since Arrow refuses text that is not UTF-8."""
    import pyarrow

    with pyarrow.OSFile(os.fsencode(scratch), "wb") as file:
        table.to_parquet(file, index=False)


def parts_to_parquet(parts: Iterable[Any], scratch: Path, attrs: dict[str, Any]) -> None:
    """Write DataFrames with the same columns as one parquet file, which pandas reads with these `attrs`."""
    import pyarrow
    from pyarrow import parquet

    remaining = iter(parts)
    first = pyarrow.Table.from_pandas(next(remaining), preserve_index=False, nthreads=1)
    schema = first.schema.with_metadata(first.schema.metadata | {b"PANDAS_ATTRS": json.dumps(attrs)})
    # Amounts seldom repeat, and looking for repeats would take most of the time.
    repeating = [field.name for field in schema if not pyarrow.types.is_floating(field.type)]
    with (
        pyarrow.OSFile(os.fsencode(scratch), "wb") as file,
        parquet.ParquetWriter(file, schema, use_dictionary=repeating, write_batch_size=2**14) as writer,
    ):
        writer.write_table(first)
        for part in remaining:
            writer.write_table(pyarrow.Table.from_pandas(part, schema, preserve_index=False, nthreads=1))
    _sync_file(scratch)  # Waiting for the disk here lets other threads work meanwhile.


def to_csv(table: Any, scratch: Path) -> None:
    """Write a DataFrame as CSV. Text that a spreadsheet would take for a formula gets a ' in front."""
    texts = table.select_dtypes(["object", "string", "category"])
    table = table.assign(**{name: column.map(_escape_formula) for name, column in texts.items()})
    table.rename(columns=_escape_formula).to_csv(scratch, index=False)


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_STARTS) else cell


def remove_link(path: Path) -> None:
    """Remove the path if it is a symbolic link, so that writing there cannot reach what it points to."""
    if path.is_symlink():
        path.unlink()


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files that were left in this folder by writers that were killed."""
    for path in folder.glob(f".*.*{PARTIAL}"):
        import psutil

        with suppress(OSError, ValueError, OverflowError):
            writer_pid = int(path.stem.rpartition(".")[2])
            if not psutil.pid_exists(writer_pid):
                path.unlink()


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that a power cut cannot undo a rename.

    Windows and some network disks cannot do this, and it is then skipped.
    """
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

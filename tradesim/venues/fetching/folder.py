"""A folder of fetched bars, with a parquet file for each symbol.

A symbol's record is stored inside its file, and the file is replaced atomically. So the record always describes the
bars, whenever a fetch is killed. `_fetched.json` is only a copy of all the records, for people to read.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import parquet

from tradesim.errors import InputError
from tradesim.files import atomic, write_json
from tradesim.market.reading.files.finding import data_files_in
from tradesim.market.reading.schema import TRUSTED
from tradesim.storage import check_version, damaged
from tradesim.venues.fetching.record import FORMAT_VERSION, Record
from tradesim.venues.sources.base import FUNDING, SymbolError, labelled

SUMMARY = "_fetched.json"  # The reader passes over names that start with _ or a dot.
LOCK = ".fetching.lock"
RECORD_KEY = b"tradesim.fetched"
MAX_NAME_CHARACTERS = 60
# The reader takes no name this short for documentation, as it does README. Windows keeps a few for its devices.
_PLAIN_NAME = re.compile(r"(?!(CON|PRN|AUX|NUL|COM\d|LPT\d)$)[A-Z0-9]{1,5}")


def file_name(symbol: str) -> str:
    """Return the name of a symbol's file, which is safe on every system and differs from every other symbol's."""
    if _PLAIN_NAME.fullmatch(symbol):
        return f"{symbol}.parquet"
    readable = "-".join(re.findall(r"[A-Za-z0-9]+", symbol))[:MAX_NAME_CHARACTERS] or "symbol"
    return f"{readable}-{hashlib.sha256(symbol.encode()).hexdigest()[:8]}.parquet"


class Folder:
    """The fetched files in a folder. Get one from `locked_folder`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, Record] = {}
        self._files: dict[str, Path] = {}
        files = data_files_in(path)
        for file in files:
            record = _read_record(file) if file.suffix == ".parquet" else None
            if record is not None and record.symbol in self.records:
                raise InputError(f"{file} and {self._files[record.symbol]} both hold {record.symbol}. Remove one.")
            if record is not None:
                self.records[record.symbol] = record
                self._files[record.symbol] = file
        if files and not self.records:
            raise InputError(f"{path} holds other files of bars, such as {files[0].name}. Give --out a new folder.")

    def read(self, symbol: str) -> pd.DataFrame | None:
        """Return a symbol's stored bars, indexed by their times in nanoseconds, or None if there are none."""
        file = self._file(symbol)
        if symbol not in self.records:
            if file.exists():
                raise SymbolError(f"{file} was changed or written by another program. Move it out of the folder.")
            return None
        with _reading(file) as source:
            table = source.read()
        bars = table.drop_columns(["timestamp", "symbol"]).replace_schema_metadata().to_pandas()
        return bars.set_axis(table["timestamp"].cast(pa.int64()).to_numpy())

    def write(self, record: Record, bars: pd.DataFrame, zone: str | None = None) -> None:
        """Replace a symbol's file. Without a `zone` for its timestamps, it keeps the one that it has."""
        file = self._file(record.symbol)
        if zone is None:
            with _reading(file) as source:
                zone = source.schema_arrow.field("timestamp").type.tz
        table = pa.Table.from_pandas(labelled(bars, record.symbol, zone), preserve_index=False)
        metadata = {RECORD_KEY: record.model_dump_json().encode()}
        if FUNDING in bars:  # The same rate may truly be paid in bar after bar, which the reader would question.
            metadata[b"PANDAS_ATTRS"] = json.dumps({TRUSTED: "funding"}).encode()
        with atomic(file) as scratch, pa.OSFile(os.fsencode(scratch), "wb") as sink:
            parquet.write_table(table.replace_schema_metadata(metadata), sink)
        self.records[record.symbol] = record.model_copy(deep=True)
        self._files[record.symbol] = file

    def write_summary(self) -> None:
        """Copy every symbol's record into one JSON file."""
        symbols = {
            symbol: {"file": self._files[symbol].name, **record.model_dump(exclude={"format_version", "symbol"})}
            for symbol, record in sorted(self.records.items())
        }
        write_json(self.path / SUMMARY, {"format_version": FORMAT_VERSION, "survivors_only": True, "symbols": symbols})

    def _file(self, symbol: str) -> Path:
        return self._files.get(symbol, self.path / file_name(symbol))


@contextmanager
def locked_folder(path: Path) -> Iterator[Folder]:
    """Yield a folder of fetched bars, which is made if need be, and which no other fetch can use meanwhile."""
    lock = FileLock(path / LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another fetch is writing to {path}. Wait until it has finished.") from None
    except OSError as error:
        raise InputError(f"Cannot use {path} as a folder: {error.strerror or error}.") from None
    try:
        folder = Folder(path)
        try:
            yield folder
        finally:
            if folder.records:
                folder.write_summary()
    finally:
        lock.release()


@contextmanager
def _reading(file: Path) -> Iterator[parquet.ParquetFile]:
    """Yield a parquet file to read, and turn any failure to read it into an InputError."""
    try:
        with pa.OSFile(os.fsencode(file)) as source:
            yield parquet.ParquetFile(source)
    except (pa.ArrowException, OSError) as error:
        raise damaged(file, error) from None


def _read_record(file: Path) -> Record | None:
    """Return the record in a parquet file, or None if it has none, as after another program has saved it."""
    with _reading(file) as source:
        stored = (source.schema_arrow.metadata or {}).get(RECORD_KEY)
    if stored is None:
        return None
    try:
        fields = json.loads(stored)
        check_version(file, fields["format_version"], FORMAT_VERSION)
        return Record.model_validate(fields)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise damaged(file, "its record of what was fetched cannot be read") from None

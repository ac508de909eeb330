"""What the stages of reading hand to each other: a table as it was found, and a report of what was done to it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.files import storable
from tradesim.market.settings import find_zone

UNNAMED_SYMBOL = "asset"

MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
MAX_FILES = 100_000
MAX_LINE_CHARS = 1_000_000
MAX_TEXT_BYTES = 16 * 2**30
MAX_JSON_BYTES = 2**30


class Undecided(InputError):
    """The file reads two ways. Another file of the same folder may settle which."""


class NoRows(InputError):
    """A file without bars, which a folder may hold among others."""


@dataclass
class Table:
    """Columns under the file's own names ("" where it gives none), before any is understood."""

    name: str
    names: list[str]
    columns: list[pd.Series]  # each indexed by row number, from 0
    first_line: int | None = None  # the line that holds row 0, in a text file
    symbol: str | None = None  # named outside the rows: in a header line, a JSON key or a partition folder
    zone: str | None = None  # named outside the rows, in a title
    kept_zones: Any = None  # that bars which were read before remember
    index_columns: int = 0  # how many of the first columns were a DataFrame's index
    layout: dict[str, Any] = field(default_factory=dict)
    stacked: int = 0  # in a wide table whose columns were put one under another, how many rows it had
    last_field: int | None = None  # the column in which text ends without a line break, and so may be cut short

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


@dataclass
class Report:
    """Knows where each row came from, and gathers the notices so that a kind of repair is told once.

    Rows are numbered through all the tables of a source, and frames carry that number as their index.
    """

    name: str
    layout: dict[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)  # read settings that some table has proved
    rows: int = 0
    zone: str | None = None  # that messages give times in
    _starts: list[int] = field(default_factory=list)
    _origins: list[tuple[str, int | None, int]] = field(default_factory=list)
    _notes: dict[str, tuple[int, str]] = field(default_factory=dict)

    def admit(self, table: Table) -> pd.RangeIndex:
        """Number the table's rows."""
        start = self.rows
        self.rows += len(table)
        check_size(self.name, self.rows, len(table.names))
        self._starts.append(start)
        self._origins.append((table.name, table.first_line, table.stacked or len(table)))
        return pd.RangeIndex(start, self.rows)

    def tables_of(self, rows: np.ndarray) -> np.ndarray:
        """A number for the table that each row came from."""
        return np.searchsorted(self._starts, rows, side="right")

    def where(self, row: int) -> str:
        part = bisect_right(self._starts, row) - 1
        name, first_line, rows = self._origins[part]
        row = (row - self._starts[part]) % rows
        place = f"row {row}" if first_line is None else f"line {first_line + row}"
        return place if name == self.name else f"{place} of {name}"

    def first(self, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> str:
        """Where the first marked row is in its file, with its time once that is known."""
        row = int(rows.index[marked].min())
        timed = isinstance(rows, pd.DataFrame) and "timestamp" in rows
        return self.where(row) + (f" ({show_time(rows.at[row, 'timestamp'], self.zone)})" if timed else "")

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")

    def note(self, message: str) -> None:
        self._notes.setdefault(message, (0, ""))

    def count(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Note something about the marked rows, if there are any. `{rows}` stands for how many, and where."""
        if found := int(np.count_nonzero(marked)):
            total, first = self._notes.get(message) or (0, self.first(rows, marked))
            self._notes[message] = (total + found, first)

    def notices(self) -> list[str]:
        return [
            f"{self.name}: " + message.replace("{rows}", rows_at(total, first))
            for message, (total, first) in self._notes.items()
        ]


def rows_at(count: int, first: str) -> str:
    return f"1 row, at {first}" if count == 1 else f"{count:,} rows, first at {first}"


def show_time(time: pd.Timestamp, zone: str | None) -> str:
    return str(time.tz_convert(find_zone(zone or "UTC")).tz_localize(None)).removesuffix(" 00:00:00")


def listing(names: Sequence[Any], most: int = 24) -> str:
    shown = ", ".join(str(name)[:60] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def check_size(name: str, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Read a part of it at a time.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. A bar should be a row.")


def nanoseconds(bars: pd.DataFrame) -> np.ndarray:
    """The timestamps of read bars as int64, without a copy."""
    return bars["timestamp"].array.asi8


def utc_times(times_ns: np.ndarray, index: pd.Index | None = None) -> pd.Series:
    return pd.Series(times_ns, index=index, dtype="datetime64[ns, UTC]", copy=False)


def one_symbol(name: str, index: pd.Index) -> pd.Series:
    codes = np.zeros(len(index), np.int8)
    return pd.Series(
        pd.Categorical.from_codes(codes, pd.Index([storable(name)], dtype="str"), validate=False), index=index
    )


def symbol_codes(bars: pd.DataFrame) -> np.ndarray:
    return bars["symbol"].array.codes


def symbol_starts(bars: pd.DataFrame) -> np.ndarray:
    """The first row of each symbol in sorted bars."""
    codes = symbol_codes(bars)
    return np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)

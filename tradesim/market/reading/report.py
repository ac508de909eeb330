"""What the stages tell the user: where a row came from, what was repaired, and why a source is refused."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.settings import find_zone


class Undecided(InputError):
    """The file reads two ways. Another file of the same folder may settle which."""


class NoRows(InputError):
    """A file without bars, which a folder may hold among others."""


@dataclass
class ReadReport:
    """Knows where each row came from, and gathers the notices so that a kind of repair is told once.

    Rows are numbered through all the tables of a source, and frames carry that number as their index.
    """

    name: str
    layout: dict[str, Any] = field(default_factory=dict)
    settled: dict[str, Any] = field(default_factory=dict)  # read settings that some table has proved
    zone: str | None = None  # that messages give times in
    trusted: set[str] = field(default_factory=set)  # the `trust` setting, and what earlier readings were given
    stamps: set[str | None] = field(default_factory=set)  # what each table shows of which end its times mark
    _starts: list[int] = field(default_factory=lambda: [0])
    _origins: list[tuple[str, int | None, int]] = field(default_factory=list)
    _notes: dict[str, tuple[int, str]] = field(default_factory=dict)

    def number_rows(self, name: str, first_line: int | None, table_rows: int, rows: int) -> pd.RangeIndex:
        """A wide table has more `rows` than `table_rows`, once its columns are put one under another."""
        self._starts.append(self._starts[-1] + rows)
        self._origins.append((name, first_line, table_rows))
        return pd.RangeIndex(*self._starts[-2:])

    def tables_of(self, rows: np.ndarray) -> np.ndarray:
        """A number for the table that each row came from."""
        return np.searchsorted(self._starts, rows, side="right")

    def where(self, row: int) -> str:
        table = bisect_right(self._starts, row) - 1
        name, first_line, rows = self._origins[table]
        row = (row - self._starts[table]) % rows
        place = f"row {row}" if first_line is None else f"line {first_line + row}"
        return place if name == self.name else f"{place} of {name}"

    def first(self, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> str:
        """Where the first marked row is in its file, with its time once that is known."""
        row = int(rows.index[marked].min())
        timed = isinstance(rows, pd.DataFrame) and "timestamp" in rows
        return self.where(row) + (f" ({format_time(rows.at[row, 'timestamp'], self.zone)})" if timed else "")

    def quote(self, cells: pd.Series, position: int | np.integer, link: str = " at") -> str:
        """A cell, and where it is."""
        return f"{str(cells.iloc[position])[:60]!r}{link} {self.where(cells.index[position])}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}")

    def refuse(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Raise if any row is marked. `{rows}` stands for how many and where, and `{first}` for where alone."""
        if count := int(np.count_nonzero(marked)):
            first = self.first(rows, marked)
            raise self.error(message.replace("{rows}", _rows_at(count, first)).replace("{first}", first))

    def note(self, message: str) -> None:
        self._notes.setdefault(message, (0, ""))

    def count(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Note something about the marked rows, if there are any. `{rows}` stands for how many, and where."""
        if count := int(np.count_nonzero(marked)):
            total, first = self._notes.get(message) or (0, self.first(rows, marked))
            self._notes[message] = (total + count, first)

    def note_cut(self, line: int, name: str) -> None:
        place = f"line {line}" if name == self.name else f"line {line} of {name}"
        self.note(f"dropped 1 row, at {place}, which is cut short. If it is whole, end it with a line break.")

    def notices(self) -> list[str]:
        return [f"{self.name}: " + text.replace("{rows}", _rows_at(*rows)) for text, rows in self._notes.items()]


def _rows_at(count: int, first: str) -> str:
    return f"1 row, at {first}" if count == 1 else f"{count:,} rows, first at {first}"


def format_time(time: pd.Timestamp, zone: str | None) -> str:
    return str(time.tz_convert(find_zone(zone or "UTC")).tz_localize(None)).removesuffix(" 00:00:00")

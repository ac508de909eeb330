"""One column of a table, and the tests that show what it holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.notation.cells import example_texts, sample_rows, true_for_most
from tradesim.market.reading.notation.names import matches_role, role_rank
from tradesim.market.reading.notation.numbers import parse_numbers
from tradesim.market.reading.notation.times import YEAR_MONTH, looks_like_time

_FLAG_TEXTS = {"true", "false", "yes", "no", "0", "1"}


@dataclass(eq=False)
class Column:
    """One column of a table, with its cells not yet parsed. Columns are compared by identity."""

    position: int  # from 0
    name: str  # "" if it has none
    cells: pd.Series

    @property
    def examples(self) -> list[str]:
        """Return a few of the column's cells as text, leaving out missing ones."""
        return example_texts(self.cells)

    def holds_times(self) -> bool:
        """Return whether the column holds timestamps, dates or months, in any notation."""
        return self.cells.dtype.kind == "M" or true_for_most(looks_like_time, self.examples) or self.holds_months()

    def holds_months(self) -> bool:
        """Return whether this is the table's first column and holds months written as YYYYMM, such as 202001.

        In any other column, such numbers are taken to be futures contract months.
        """
        if self.position > 0 or matches_role(self.name, "symbol", "possible_symbol"):
            return False
        texts = self.examples
        return len(set(texts)) > 1 and true_for_most(re.compile(YEAR_MONTH).fullmatch, texts)

    def holds_flags(self) -> bool:
        """Return whether the column holds only true and false, yes and no, or 1 and 0."""
        return set(map(str.lower, self.examples)) <= _FLAG_TEXTS and self.cells.count() > 0

    def holds_codes(self) -> bool:
        """Return whether the column holds an exchange's numeric codes for its symbols, such as 005930.

        Leading zeros or the column's name must show that they are not ordinary numbers.
        """
        texts = self.examples
        if not texts or not all(re.fullmatch(r"\d{4,6}", text) for text in texts):
            return False
        return any(text.startswith("0") for text in texts) or bool(re.search("code|코드|コード", self.name.lower()))


def columns_for_role(columns: Iterable[Column], role: str) -> list[Column]:
    """Return the columns whose names suit a role such as "close", with the best match first."""
    matching = (column for column in columns if matches_role(column.name, role))
    return sorted(matching, key=lambda column: role_rank(column.name, role) or 0)


def describe_columns(columns: list[Column]) -> str:
    """Return the columns' names as a list for a message. A column without a name is shown by its position."""
    return format_list([column.name or f"{column.position + 1} (no name)" for column in columns])


def sample_numbers(columns: list[Column]) -> np.ndarray:
    """Return a sample of the columns as a (columns, rows) array, read with the decimal mark that parses more cells."""
    readings = [np.array([parse_numbers(sample_rows(column.cells), mark)[0] for column in columns]) for mark in ".,"]
    return min(readings, key=lambda numbers: np.isnan(numbers).sum())


def fraction_outside_range(open_: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> float:
    """Return the fraction of bars whose open or close lies outside the range from low to high.

    A price of 0 is ignored, since it may be a placeholder.
    """

    def is_outside(price: np.ndarray) -> np.ndarray:
        """Return whether each of these prices lies outside its bar's range."""
        return (price != 0) & (high != 0) & ((price > high) | (price < low))

    return float(np.mean(is_outside(open_) | is_outside(close)))

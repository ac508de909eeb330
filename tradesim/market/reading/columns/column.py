"""A column of a table, and the questions that tell what it holds."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.notation.names import fits, rank
from tradesim.market.reading.notation.numbers import examples, mostly, parse_numbers, sample
from tradesim.market.reading.notation.times import YEAR_MONTH, looks_like_time


@dataclass(eq=False)
class Column:
    position: int
    name: str
    cells: pd.Series

    @property
    def examples(self) -> list[str]:
        return examples(self.cells)

    def holds_times(self) -> bool:
        return self.cells.dtype.kind == "M" or mostly(looks_like_time, self.examples) or self.holds_months()

    def holds_months(self) -> bool:
        """Return whether this is a first column of months written as 202001. Elsewhere such numbers are contracts."""
        if self.position or fits(self.name, "symbol", "maybe_symbol"):
            return False
        texts = self.examples
        return len(set(texts)) > 1 and mostly(re.compile(YEAR_MONTH).fullmatch, texts)

    def holds_flags(self) -> bool:
        return set(map(str.lower, self.examples)) <= {"true", "false", "yes", "no", "0", "1"} and self.cells.count() > 0

    def holds_codes(self) -> bool:
        """An exchange's numeric codes, such as 005930."""
        texts = self.examples
        named = any(text.startswith("0") for text in texts) or re.search("code|코드|コード", self.name.lower())
        return bool(named and texts) and all(re.fullmatch(r"\d{4,6}", text) for text in texts)


def ranked(columns: Iterable[Column], role: str) -> list[Column]:
    """Those whose name fits the role, likeliest first."""
    return sorted((c for c in columns if fits(c.name, role)), key=lambda column: rank(column.name, role) or 0)


def described(columns: list[Column]) -> str:
    return format_list([column.name or f"{column.position + 1} (no name)" for column in columns])


def sampled_numbers(columns: list[Column]) -> np.ndarray:
    """A row for each column, under the decimal mark that reads more of them."""
    readings = [np.array([parse_numbers(sample(column.cells), mark)[0] for column in columns]) for mark in ".,"]
    return min(readings, key=lambda numbers: np.isnan(numbers).sum())


def share_outside(open_: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> float:
    # A zero may be a placeholder, and says nothing about the order.
    outside = [(price != 0) & ((price > high) | (price < low)) & (high != 0) for price in (open_, close)]
    return float(np.mean(outside[0] | outside[1]))

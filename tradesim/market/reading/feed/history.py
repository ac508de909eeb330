"""The interface through which a live feed's validation reads the bars that paper trading has already accepted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from tradesim.market.adjustment import CORRECTION
from tradesim.market.settings import DELISTED

RECENT_BARS = 1_000  # the accepted bars of a symbol that its new ones are compared with

# What a feed wrote in its columns of events, which later bars are compared with. Each is named as the reader knows it.
WRITTEN_COLUMNS = {
    name: f" written {name}"
    for name in (
        "adj_close",
        "dividend",
        "split",
        "capital_gains",
        "adj_factor",
        "pre_close",
        "funding_rate",
        "funding_interval_hours",
    )
}
# The columns that a history keeps for bar validation. Registries store them in this order, so add new ones last.
FEED_COLUMNS = (CORRECTION, *WRITTEN_COLUMNS.values())


class SymbolBars(Protocol):
    """A protocol for one symbol's price bars, as an array of `times` and a (bars, columns) array of `values`."""

    @property
    def times(self) -> np.ndarray:
        """Return the times of the bars' opens, in nanoseconds since 1970 UTC."""

    @property
    def values(self) -> np.ndarray:
        """Return the bars' prices and other numbers, with a row for each bar and NaN where a value is missing."""


class BarHistory(Protocol):
    """Every bar that a paper-trading session has accepted so far, with which newly arrived bars are compared."""

    zones: dict[str, str | None]  # each symbol's time zone, or None for UTC. Bar validation adds new symbols

    @property
    def columns(self) -> Sequence[str]:
        """Return the column names, in order, of the (bars, columns) array that is kept for each symbol.

        They include extra columns for validating later bars, such as splits and dividends as the feed wrote them.
        """

    @property
    def series(self) -> Mapping[str, SymbolBars]:
        """Return the accepted bars of each symbol, oldest first."""

    def values_of(self, bars: pd.DataFrame) -> np.ndarray:
        """Return a DataFrame of bars as a (bars, columns) numeric array, in the stored history's column order."""


class BarArrays(NamedTuple):
    """One symbol's price bars, as an array of timestamps and a (bars, columns) array of prices and other numbers."""

    times: np.ndarray  # (bars,) int64, nanoseconds since 1970 UTC
    values: np.ndarray  # (bars, columns) float64, laid out as in the history

    def select(self, rows: np.ndarray | slice | list[int]) -> "BarArrays":
        """Return the bars at these rows, which may be a mask, a slice or a list of positions."""
        return BarArrays(self.times[rows], self.values[rows])

    def followed_by(self, later: "BarArrays") -> "BarArrays":
        """Return new arrays that hold these bars and then the `later` ones."""
        return BarArrays(np.concatenate([self.times, later.times]), np.concatenate([self.values, later.values]))


class ColumnIndex(NamedTuple):
    """The column numbers of the high, low, close, delisting flag and price adjustments in an array of bars."""

    high: int
    low: int
    close: int
    delisted: int
    split: int  # as written
    adj_factor: int
    pre_close: int

    @classmethod
    def of(cls, history: BarHistory) -> "ColumnIndex":
        """Look up the column numbers of the high, low, close, delisting flag and price adjustments in `history`."""
        written = [WRITTEN_COLUMNS[name] for name in ("split", "adj_factor", "pre_close")]
        return cls(*map(history.columns.index, ("high", "low", "close", DELISTED, *written)))

    def total_losses(self, values: np.ndarray) -> np.ndarray:
        """Return whether each bar, a row of `values`, is a delisting with a close of 0, as in a bankruptcy."""
        return (values[:, self.delisted] == 1) & (values[:, self.close] == 0)

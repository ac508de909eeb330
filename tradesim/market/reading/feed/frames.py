"""Converts a live feed's arrays of bars to DataFrames, so that they are checked and adjusted as a file's bars are."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tradesim.market.periods import stamps
from tradesim.market.reading.feed.history import BarArrays, BarHistory
from tradesim.market.reading.report import ReadReport, format_time
from tradesim.market.reading.schema import remember_zones, zones_by_symbol
from tradesim.market.settings import SPLIT


class FeedReport(ReadReport):
    """A collector of a live feed's data warnings, which names each row by its symbol and time instead of its line.

    Rows marked in `is_traded` are earlier bars that are included only for comparison, and are never reported.
    """

    def __init__(self, bars: pd.DataFrame, trusted: set[str], is_traded: np.ndarray | None = None) -> None:
        super().__init__("The feed", trusted=trusted)
        self._bars = bars
        self._is_traded = np.zeros(len(bars), bool) if is_traded is None else is_traded

    def where(self, row: int) -> str:
        """Return a phrase that names the row, such as "a bar of SPY (2024-03-15)"."""
        symbol = self._bars["symbol"][row]
        zone = zones_by_symbol(self._bars)[symbol]
        return f"a bar of {symbol} ({format_time(self._bars['timestamp'][row], zone)})"

    def note_rows(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Record a warning about the bars in `rows` where `marked` is True, except those already traded."""
        super().note_rows(message, rows, marked & ~self._is_traded[rows.index])

    def refuse_rows(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Raise an InputError with this message if `marked` is True for any bar in `rows` not yet traded."""
        super().refuse_rows(message, rows, marked & ~self._is_traded[rows.index])


def to_frame(history: BarHistory, by_symbol: Mapping[str, BarArrays]) -> pd.DataFrame:
    """Concatenate the symbols' arrays of bars into one DataFrame, with timestamp and symbol columns.

    `history` supplies the other columns' names and the time zones. Columns that are all NaN are left out.
    """
    lengths = [len(arrays.times) for arrays in by_symbol.values()]
    codes = np.repeat(np.arange(len(by_symbol)), lengths)
    columns = {
        "timestamp": stamps(np.concatenate([arrays.times for arrays in by_symbol.values()])),
        "symbol": pd.Categorical.from_codes(codes, list(by_symbol)),
    }
    values = np.concatenate([arrays.values for arrays in by_symbol.values()])
    for name, column in zip(history.columns, values.T, strict=False):
        if not np.isnan(column).all():
            columns[name] = column
    bars = pd.DataFrame(columns)
    if SPLIT in bars:
        bars[SPLIT] = bars[SPLIT].fillna(1)
    remember_zones(bars, {symbol: history.zones.get(symbol) for symbol in by_symbol})
    return bars

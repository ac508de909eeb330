"""Joins side data, such as macro series, fundamentals or carry, to bars as of the moment that each value was known.

`releases` works out when that was, and `joining` finds the value that each bar may see.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list
from tradesim.market.intervals import bar_length_ns
from tradesim.market.periods import DAY_NS, most_common, stamp
from tradesim.market.reading.dated import read_dated_tables
from tradesim.market.reading.notation.names import normalize_name
from tradesim.market.reading.schema import (
    LIKELY_CLOSE,
    SIDE_COLUMNS,
    SIDE_DELAY,
    STAMPS,
    UNNAMED_SYMBOL,
    nanoseconds,
    standard_frame,
    symbol_codes,
    zones_by_symbol,
    zones_of,
)
from tradesim.market.reading.side_data.joining import Deadlines, as_of
from tradesim.market.reading.side_data.releases import EVERY_SYMBOL, Releases, parse_delay, release_tables
from tradesim.market.settings import ReadSettings
from tradesim.usercode import Code

MAX_STALENESS = 2  # A series has stopped if it is silent for this many times as long as it ever was before.
MIN_RELEASES = 8  # to tell that


class SideData:
    """The tables that the `side_data` setting names, read and checked."""

    def __init__(self, settings: ReadSettings, symbols: Collection[str]) -> None:
        """Read the side data for bars of these symbols."""
        source = settings.side_data
        if isinstance(source, Code):
            if source.value is None:
                raise InputError("side_data was a DataFrame, which is never stored. Give it again.")
            source = source.value
        delay = parse_delay(settings.side_delay)
        self._tables = release_tables(read_dated_tables(source, settings, "side_data"), delay, symbols)
        if "periods" not in (settings.trust or ()):
            for table in self._tables:
                table.refuse_unfinished_periods()
        self.features = list(dict.fromkeys(name for table in self._tables for name in table.columns))
        self.symbols = sorted({name for table in self._tables for name in table.rows_by_symbol} - {EVERY_SYMBOL})
        self._misspelt = _near_misses(self.symbols, symbols)
        self._stopped: dict[str, str] = {}  # the date of the last release, for each feature that has stopped

    def columns_for(self, bars: pd.DataFrame, bar_ns: int) -> dict[str, np.ndarray]:
        """Return each feature's value for each of these bars, which may be in any order. NaN means none yet."""
        times = nanoseconds(bars)
        codes = symbol_codes(bars)
        order = np.lexsort((times, codes))
        may_be_closes = bars.attrs.get(STAMPS) == LIKELY_CLOSE
        zones = zones_of(bars)
        columns = {name: np.full(len(bars), np.nan) for name in self.features}
        for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            code = codes[rows[0]]
            symbol = bars["symbol"].cat.categories[code]
            if symbol == UNNAMED_SYMBOL and len(self.symbols) == 1:
                (symbol,) = self.symbols
            steps = np.diff(times[rows])
            length_ns = min(bar_ns, most_common(steps[steps > 0]) or bar_ns)
            deadlines = Deadlines.of(times[rows], length_ns, zones[code], may_be_closes)
            for name, column in columns.items():
                parts = [table.releases(name, symbol, zones[code]) for table in self._tables if name in table.columns]
                releases = Releases(*map(np.concatenate, zip(*parts, strict=True)))
                column[rows] = as_of(releases, deadlines)
                self._note_if_stopped(name, releases.known, int(times[rows[-1]]))
        return columns

    def notices(self) -> list[str]:
        """Return what the user should know about the tables, and about the bars that they have been joined to."""
        notices = [notice for table in self._tables for notice in table.table.report.notices()]
        if self._misspelt:
            pairs = format_list([f"{name!r} is not {symbol!r}" for name, symbol in self._misspelt.items()], 4)
            notices.append(f"Some rows of side_data are not used, because {pairs}. Spell symbols as the bars do.")
        if self._stopped:
            stopped = format_list([f"{name} on {date}" for name, date in self._stopped.items()], 4)
            notices.append(f"side_data stops long before the bars do: {stopped}. Later bars keep the last value.")
        return notices

    def _note_if_stopped(self, name: str, known: np.ndarray, last_bar: int) -> None:
        """Remember a feature whose last release is much older than a symbol's last bar."""
        if len(known) >= MIN_RELEASES and last_bar > known.max():
            longest_silence = np.diff(np.sort(known)).max()
            if last_bar - known.max() > MAX_STALENESS * longest_silence:
                self._stopped.setdefault(name, f"{stamp(known.max()):%Y-%m-%d}")


def _near_misses(names: list[str], symbols: Collection[str]) -> dict[str, str]:
    """Return the names that differ from one of the symbols only in case or punctuation, each with that symbol."""
    by_letters = {normalize_name(symbol): symbol for symbol in symbols}
    others = sorted(set(names).difference(symbols))
    return {name: by_letters[normalize_name(name)] for name in others if normalize_name(name) in by_letters}


def join_side_data(bars: pd.DataFrame, settings: ReadSettings) -> tuple[pd.DataFrame, list[str]]:
    """Return sorted bars with a `feature_*` column for each series of the side data, and the notices for the user."""
    symbols = list(bars["symbol"].cat.categories)
    side_data = SideData(settings, symbols)
    columns = side_data.columns_for(bars, bar_length_ns(nanoseconds(bars), symbol_codes(bars)) or DAY_NS)
    notices = side_data.notices()

    is_blank = {name: np.isnan(column) for name, column in columns.items()}
    has_values = np.bincount(symbol_codes(bars), ~np.logical_and.reduce(list(is_blank.values())), len(symbols)) > 0
    if not has_values.any():
        raise _nothing_joined_error(side_data, symbols)
    if not has_values.all():
        lacking = [symbol for symbol, found in zip(symbols, has_values, strict=True) if not found]
        notices.append(f"side_data has no value for {format_list(lacking, 8)}, whose features are left blank.")

    for name, column in columns.items():
        # Users often pass the result of `load_bars` in again, with the settings that made it.
        if name in bars and not np.array_equal(bars[name].to_numpy(), column, equal_nan=True):
            raise InputError(f"The bars already have a {name}, and side_data would give it other values. Rename one.")
    joined = standard_frame(dict(bars.assign(**columns).items()), zones_by_symbol(bars))
    joined.attrs = bars.attrs | {SIDE_COLUMNS: list(columns), SIDE_DELAY: settings.side_delay}
    return joined, notices


def _nothing_joined_error(side_data: SideData, symbols: list[str]) -> InputError:
    """Return the error for side data that gives no bar a value."""
    if side_data.symbols and set(symbols).isdisjoint(side_data.symbols):
        return InputError(
            f"side_data is for the symbols {format_list(side_data.symbols, 8)}, and the bars are of "
            f"{format_list(symbols, 8)}. Name them alike. If those are names of series, give each its own column."
        )
    return InputError("No value of side_data was known by the last bar. Check its dates, and side_delay.")

"""Chooses which of a backtest's bars and fills the explorer holds, when there is no room for them all.

A "time index" counts all the account's bars. A symbol's bars and fills are placed by the time index of the account's
bar that includes them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tradesim.report.contents import Report, SymbolRows
from tradesim.report.drawdowns import Drawdown
from tradesim.report.panes import Pane
from tradesim.report.thinning import bars_to_keep

ACCOUNT_SHARE = 0.35  # of the room, which the account's own panes may take however many symbols there are
VALUES_PER_BAR = 5  # of one symbol, roughly
VALUES_PER_FILL = 5


class Symbol(NamedTuple):
    """Some or all of one symbol's bars and fills, and where they lie on the account's time axis."""

    rows: SymbolRows
    bars: np.ndarray  # numbers among all the symbol's bars
    bar_indices: np.ndarray  # their time indices
    fills: np.ndarray  # numbers among all the symbol's fills
    fill_indices: np.ndarray  # their time indices
    numbers: np.ndarray  # each bar's place among those that could be shown, which shows where some were left out

    @property
    def name(self) -> str:
        """The symbol's name."""
        return self.rows.name

    @property
    def value_count(self) -> int:
        """About how many numbers the page needs for these bars and fills."""
        return VALUES_PER_BAR * len(self.bars) + VALUES_PER_FILL * len(self.fills)

    def only(self, kept: np.ndarray) -> "Symbol":
        """Return the symbol with only the bars that `kept` selects, and their fills."""
        indices = self.bar_indices[kept]
        if len(indices) == len(self.bars):
            return self
        has_bar = _is_among(self.fill_indices, indices)
        fills = self.fills[has_bar]
        return Symbol(self.rows, self.bars[kept], indices, fills, self.fill_indices[has_bar], self.numbers[kept])


class Selection(NamedTuple):
    """Some or all of the account's bars, with the symbols' bars and fills at those times."""

    indices: np.ndarray  # the time indices of the account's bars
    symbols: list[Symbol]

    def value_count(self, panes: Sequence[Pane]) -> int:
        """Return about how many numbers the page needs for these bars and fills."""
        return len(self.indices) * _line_count(panes) + sum(symbol.value_count for symbol in self.symbols)


def select_all(report: Report, times: np.ndarray) -> Selection:
    """Return every bar and fill of the report, placed on the account's `times`.

    Where markets stamp the same day hours apart, the account's bar has the latest of their stamps.
    """
    symbols = []
    counting = np.arange(0)
    bar_times = None
    for rows in report.symbols:
        if bar_times is None or not np.array_equal(rows.times, bar_times):  # Symbols with the same times share these.
            bar_times = rows.times
            all_indices = times.searchsorted(bar_times).clip(max=len(times) - 1).astype(np.int32)
            # Of the symbol's bars in one bar of the account, only the latest is shown.
            bars = np.flatnonzero(np.diff(all_indices, append=len(times)) > 0)
            bar_indices = all_indices[bars]
        fill_indices = all_indices[rows.fill_bars]
        if len(counting) < max(len(bars), len(fill_indices)):
            counting = np.arange(max(len(bars), len(fill_indices)))
        fills = counting[: len(fill_indices)]
        symbols.append(Symbol(rows, bars, bar_indices, fills, fill_indices, counting[: len(bars)]))
    return Selection(np.arange(len(times)), symbols)


def select(
    whole: Selection,
    panes: Sequence[Pane],
    drawdowns: Sequence[Drawdown],
    featured: set[str],
    max_values: int,
) -> Selection:
    """Return the part of the `whole` that best shows it in about `max_values` numbers.

    It always has the ends of the listed drawdowns, and each symbol's first and last bar. The `featured` symbols,
    which a reader will look at first, keep more of their bars than the others.
    """
    wanted = whole.value_count(panes)
    if wanted <= max_values:
        return whole
    fall = range(drawdowns[0].peak, drawdowns[0].trough + 1) if drawdowns else range(0)
    max_bars = len(whole.indices) * max_values // wanted
    has_several = len(whole.symbols) > 1
    if has_several:
        max_bars = max(max_bars, int(ACCOUNT_SHARE * max_values) // _line_count(panes))

    series = [line.values for pane in panes for line in pane.lines]
    has_fills = np.zeros(len(whole.indices), bool)
    for symbol in whole.symbols:
        has_fills[symbol.fill_indices] = True
    traded = np.flatnonzero(has_fills)
    drawdown_ends = [index for drawdown in drawdowns for index in drawdown[1:] if index is not None]
    symbol_ends = [symbol.bar_indices[[0, -1]] for symbol in whole.symbols]
    ends = joined([np.array(drawdown_ends, np.int64), *symbol_ends])
    is_kept = np.zeros(len(whole.indices), bool)
    is_kept[bars_to_keep(series, traded, fall, max_bars)] = True
    is_kept[ends] = True

    indices = np.flatnonzero(is_kept)
    symbols = [symbol.only(is_kept[symbol.bar_indices]) for symbol in whole.symbols]
    if has_several:
        symbols = _thin_symbols(symbols, featured, fall, max(max_values - len(indices) * len(series), 0))
    return Selection(indices, symbols)


def _thin_symbols(symbols: list[Symbol], featured: set[str], fall: range, max_values: int) -> list[Symbol]:
    """Return the symbols with only those of their bars that fit in `max_values` numbers.

    If they must be thinned, the `featured` symbols get up to half of the room.
    """
    wanted = sum(symbol.value_count for symbol in symbols)
    if wanted <= max_values:
        return symbols

    wanted_by_featured = sum(symbol.value_count for symbol in symbols if symbol.name in featured)
    wanted_by_others = wanted - wanted_by_featured
    for_featured = min(wanted_by_featured, max(max_values // 2, max_values * wanted_by_featured // wanted))
    featured_share = for_featured / max(wanted_by_featured, 1)
    others_share = (max_values - for_featured) / max(wanted_by_others, 1)

    thinned = []
    for symbol in symbols:
        share = featured_share if symbol.name in featured else others_share
        traded = np.flatnonzero(_is_among(symbol.bar_indices, symbol.fill_indices))
        own_fall = range(*symbol.bar_indices.searchsorted([fall.start, fall.stop]))
        series = [symbol.rows.closes[symbol.bars], symbol.rows.positions[symbol.bars]]
        thinned.append(symbol.only(bars_to_keep(series, traded, own_fall, int(share * len(symbol.bars)))))
    return thinned


def _is_among(indices: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each of some sorted time indices is among other sorted ones, as the slower `np.isin` does."""
    if not len(indices) or not len(others):
        return np.zeros(len(indices), bool)
    is_other = np.zeros(max(indices[-1], others[-1]) + 1, bool)
    is_other[others] = True
    return is_other[indices]


def _line_count(panes: Sequence[Pane]) -> int:
    """Return how many numbers the account's panes need for each bar."""
    return sum(len(pane.lines) for pane in panes)


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of integers, of which there may be none."""
    return np.concatenate([np.zeros(0, np.int64), *parts])

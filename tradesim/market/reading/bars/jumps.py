"""Large gaps between bars, and those of them that no holder can have earned: new listings and changes of unit."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.periods import DAY_NS, Period
from tradesim.market.reading.bars.checks import BLOCK_ROWS
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.units import has_event, unit_steps
from tradesim.market.reading.report import ReadReport, format_time
from tradesim.market.reading.schema import delisted_rows, nanoseconds, symbol_codes, symbol_starts, zones_of

MIN_JUMP = 1.45  # as a ratio; a little under 3-for-2
NEIGHBOURS, MIN_NEIGHBOURS = 20, 10  # bars that show what an ordinary move is: on each side, and in all
MAX_JUMPS = 5_000  # of one symbol. Prices that jump more often are not calm, so their jumps show nothing
MIN_SILENT_BARS, MIN_SILENT_DAYS = 50, 14  # between two listings
RELISTING_RATIOS = (2, 5)  # a price may move less than the first in any silence, and more than the second in none
MAX_SILENT_ROWS = 100_000
TRUST = "If the move is real, give --trust jumps."


class Jump(NamedTuple):
    row: int  # the first bar after it
    symbol_rows: range

    @property
    def around(self) -> slice:
        rows = self.symbol_rows
        return slice(max(rows.start, self.row - NEIGHBOURS), min(rows.stop, self.row + NEIGHBOURS))


def refuse_breaks(bars: pd.DataFrame, jumps: list[Jump], report: ReadReport) -> None:
    """Refuse the jumps that look like a reused ticker or a change of unit."""
    all_times = cache(lambda: np.unique(nanoseconds(bars)))  # sorted once, and only if a jump needs them
    unexplained = [jump for jump in jumps if not is_explained(bars, jump)]
    if places := [place(bars, jump, report) for jump in unexplained if _is_relisting(bars, jump, all_times)]:
        raise report.error(
            "a symbol comes back from a long silence at a very different price, so it may be a new listing: "
            f"{format_list(places, 8)}. If so, give the later rows another symbol. {TRUST}"
        )
    if places := [place(bars, jump, report) for jump in unexplained if _changes_unit(bars, jump, all_times)]:
        raise report.error(
            "the price changes about 100 or 1,000 times, as in a change of unit or an unadjusted split: "
            f"{format_list(places, 8)}. Convert the prices to one unit, "
            f"or mark a split in a column named split. {TRUST}"
        )


def jump_rows(bars: pd.DataFrame) -> np.ndarray:
    """Return the rows that open at a large gap from their symbol's last close."""
    open_, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    found = [np.empty(0, int)]
    for start in range(1, len(bars), BLOCK_ROWS):
        opens = open_[start : start + BLOCK_ROWS]
        with np.errstate(all="ignore"):
            gap = close[start - 1 : start - 1 + len(opens)] / opens
        found.append(start + np.flatnonzero((gap > MIN_JUMP) | (gap < 1 / MIN_JUMP)))
    rows = np.setdiff1d(np.concatenate(found), symbol_starts(bars))
    return rows[(open_[rows] > 0) & (close[rows - 1] > 0) & ~delisted_rows(bars)[rows]]


def jumps_within(bars: pd.DataFrame, rows: np.ndarray, period: Period) -> list[Jump]:
    """Return the jumps at those of these rows that a position could be held through in the period."""
    if not len(rows):
        return []
    zones, codes, times = zones_of(bars), symbol_codes(bars), nanoseconds(bars)
    bounds = np.append(symbol_starts(bars), len(bars)).tolist()
    jumps = []
    for (start, stop), own in zip(pairwise(bounds), np.split(rows, rows.searchsorted(bounds[1:-1])), strict=True):
        local = period.local(zones[codes[start]])
        own = own[(local.start <= times[own - 1]) & (times[own] <= local.end)]
        jumps += [Jump(row, range(start, stop)) for row in own[:MAX_JUMPS].tolist()]
    return jumps


def is_explained(bars: pd.DataFrame, jump: Jump) -> bool:
    """Return whether a column that has not been applied would take the jump away."""
    row, close = jump.row, bars["close"].to_numpy()
    if "adj_close" in bars:
        before, after = bars["adj_close"].to_numpy()[row - 1 : row + 1]
        if before / MIN_JUMP < after < before * MIN_JUMP:
            return True
    pre_close = column_for(bars, "pre_close")
    if pre_close and close[row] / MIN_JUMP < bars[pre_close].iloc[row] < close[row] * MIN_JUMP:
        return True
    return bool(has_event(bars.iloc[row - 1 : row + 1], np.array([1]))[0])


def moves_around(bars: pd.DataFrame, jump: Jump) -> np.ndarray | None:
    """Return the sizes of the log moves around the jump, without the gap itself, if there are enough to judge by."""
    closes = bars["close"].to_numpy()[jump.around]
    if len(closes) < MIN_NEIGHBOURS or closes.min() <= 0:
        return None
    at = jump.row - jump.around.start
    moves = np.abs(np.diff(np.log(closes)))
    moves[at - 1] = abs(np.log(closes[at] / bars["open"].to_numpy()[jump.row]))
    return moves


def gap_ratio(bars: pd.DataFrame, jump: Jump) -> float:
    return float(bars["open"].to_numpy()[jump.row] / bars["close"].to_numpy()[jump.row - 1])


def _changes_unit(bars: pd.DataFrame, jump: Jump, all_times: Callable[[], np.ndarray]) -> bool:
    ratio = gap_ratio(bars, jump)
    if not unit_steps(np.array(ratio)) or (moves := moves_around(bars, jump)) is None:
        return False
    times = nanoseconds(bars)
    fails_and_stops = ratio < 1 and jump.row == jump.symbol_rows[-1] and times[jump.row] < all_times()[-1]
    off_by = abs(np.log(ratio / 10 ** round(np.log10(ratio))))
    return not fails_and_stops and moves.max() < np.log(MIN_JUMP) and off_by <= max(0.05, 5 * moves.mean())


def _is_relisting(bars: pd.DataFrame, jump: Jump, all_times: Callable[[], np.ndarray]) -> bool:
    """Return whether the price moved far more in a long silence than its volatility allows."""
    row, times = jump.row, nanoseconds(bars)
    close, volume = bars["close"].to_numpy(), bars["volume"].to_numpy()
    last = row - 1
    if volume[row] > 0 and volume[last] == 0:  # some files fill a silence with the last price
        earlier = slice(max(jump.symbol_rows.start, row - MAX_SILENT_ROWS), row)
        live = np.flatnonzero((volume[earlier] > 0) | (close[earlier] != close[last]))
        last = earlier.start + live[-1] if len(live) else last
    silence_ns = times[row] - times[last]
    if silence_ns < MIN_SILENT_DAYS * DAY_NS:
        return False
    silent_bars = silence_ns / np.median(np.diff(times[jump.around]))
    if silent_bars < MIN_SILENT_BARS and silence_ns < 365 * DAY_NS:
        return False
    before = close[max(jump.symbol_rows.start, last - NEIGHBOURS) : last + 1]
    usual_move = np.diff(np.log(before)).std() if len(before) > 2 and before.min() > 0 else 0
    limit = np.clip(3 * usual_move * np.sqrt(silent_bars), *np.log(RELISTING_RATIOS))
    if silent_bars < 3 or abs(np.log(gap_ratio(bars, jump))) <= limit:
        return False
    # If the file has other symbols and they are silent too, it only lacks those dates.
    others_trade = all_times().searchsorted(times[row]) > all_times().searchsorted(times[last], "right")
    return bool(others_trade or len(jump.symbol_rows) == len(bars))


def show_when(bars: pd.DataFrame, row: int) -> str:
    return format_time(bars["timestamp"].iloc[row], zones_of(bars)[symbol_codes(bars)[row]])


def show_symbol(bars: pd.DataFrame, row: int) -> str:
    return f"{bars['symbol'].iloc[row]} " if len(bars["symbol"].cat.categories) > 1 else ""


def place(bars: pd.DataFrame, jump: Jump, report: ReadReport) -> str:
    row = jump.row
    prices = f"from {bars['close'].iloc[row - 1]:g} to {bars['open'].iloc[row]:g}"
    return f"{show_symbol(bars, row)}{prices} at {report.where(bars.index[row])} ({show_when(bars, row)})"

"""Finds large price jumps between bars, and rejects those that are data errors: reused tickers and changes of unit."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.periods import DAY_NS, Period
from tradesim.market.ranking import distinct
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.ranges import BLOCK_ROWS
from tradesim.market.reading.bars.units import has_split_or_roll, unit_powers
from tradesim.market.reading.report import ReadReport, format_time
from tradesim.market.reading.schema import delisted_rows, nanoseconds, symbol_codes, symbol_starts, zones_of

MIN_JUMP = 1.45  # as a ratio of prices: a little under a 3-for-2 split
NEIGHBOURS = 20  # bars on each side of a jump, which show how much the price usually moves
MIN_NEIGHBOURS = 10  # on both sides together
MAX_JUMPS = 5_000  # of one symbol. Prices that jump more often are not calm, so their jumps show nothing
MIN_POWER_TOLERANCE = 0.05  # a jump is a power of ten if its log is within this much of one,
POWER_TOLERANCE_MOVES = 5  # or within this many usual moves

# A reused ticker shows as a long silence, followed by a very different price.
MIN_SILENT_DAYS = 14
MIN_SILENT_BARS = 50
LONG_SILENCE_DAYS = 365  # this is long enough with fewer bars,
MIN_BARS_IN_LONG_SILENCE = 3  # though not with under this many
RELISTING_DEVIATIONS = 3  # of the move that the symbol's volatility allows in the silence
RELISTING_RATIOS = (2, 5)  # a price may move by less than the first in any silence, and by more than the second in none
MAX_SILENT_ROWS = 100_000  # that are searched, in a file that fills its silences with the last price

TRUST_JUMPS = "If the move is real, give --trust jumps."


class Jump(NamedTuple):
    """A large gap between one bar's close and the next bar's open, in sorted bars."""

    row: int  # the position of the first bar after the gap
    symbol_rows: range  # the positions of all its symbol's bars

    @property
    def neighbourhood(self) -> slice:
        """Return the positions of the same symbol's bars shortly before and after the jump."""
        start = max(self.symbol_rows.start, self.row - NEIGHBOURS)
        stop = min(self.symbol_rows.stop, self.row + NEIGHBOURS)
        return slice(start, stop)


def find_jump_rows(bars: pd.DataFrame) -> np.ndarray:
    """Return the positions of the sorted bars that open at a large gap from their symbol's previous close."""
    open_ = bars["open"].to_numpy()
    close = bars["close"].to_numpy()
    found = [np.empty(0, int)]
    for start in range(1, len(bars), BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, len(bars))
        with np.errstate(all="ignore"):
            ratios = close[start - 1 : stop - 1] / open_[start:stop]
        found.append(start + np.flatnonzero((ratios > MIN_JUMP) | (ratios < 1 / MIN_JUMP)))
    rows = np.setdiff1d(np.concatenate(found), symbol_starts(bars))
    return rows[(open_[rows] > 0) & (close[rows - 1] > 0) & ~delisted_rows(bars)[rows]]


def jumps_within(bars: pd.DataFrame, rows: np.ndarray, period: Period) -> list[Jump]:
    """Return a `Jump` for each large price gap that lies wholly within `period`, up to 5,000 for a symbol.

    `rows` holds the sorted positions of the bars that open at such a gap from the previous close.
    """
    if not len(rows):
        return []
    zones = zones_of(bars)
    codes = symbol_codes(bars)
    times = nanoseconds(bars)
    bounds = np.append(symbol_starts(bars), len(bars)).tolist()
    rows_by_symbol = np.split(rows, rows.searchsorted(bounds[1:-1]))
    jumps = []
    for (start, stop), candidates in zip(pairwise(bounds), rows_by_symbol, strict=True):
        local_period = period.local(zones[codes[start]])
        is_inside = (local_period.start <= times[candidates - 1]) & (times[candidates] <= local_period.end)
        jumps += [Jump(row, range(start, stop)) for row in candidates[is_inside][:MAX_JUMPS].tolist()]
    return jumps


def refuse_relistings_and_unit_changes(bars: pd.DataFrame, jumps: list[Jump], report: ReadReport) -> None:
    """Raise an InputError if any of these jumps looks like a reused ticker, or like a lasting change of unit."""
    all_times = cache(lambda: distinct(nanoseconds(bars)))  # sorted once, and only if a jump needs them
    unexplained = [jump for jump in jumps if not is_explained(bars, jump)]
    relistings = [jump for jump in unexplained if _is_relisting(bars, jump, all_times)]
    if relistings:
        raise report.error(
            "a symbol comes back from a long silence at a very different price, so it may be a new listing: "
            f"{describe_jumps(bars, relistings, report)}. If so, give the later rows another symbol. {TRUST_JUMPS}"
        )
    unit_changes = [jump for jump in unexplained if _is_unit_change(bars, jump, all_times)]
    if unit_changes:
        raise report.error(
            "the price changes about 100 or 1,000 times, as in a change of unit or an unadjusted split: "
            f"{describe_jumps(bars, unit_changes, report)}. Convert the prices to one unit, "
            f"or mark a split in a column named split. {TRUST_JUMPS}"
        )


def is_explained(bars: pd.DataFrame, jump: Jump) -> bool:
    """Return whether the data itself accounts for a price jump, as a corporate action or a futures roll.

    It does if the adjusted close or the stated previous close shows no jump, or if a column marks a split, a new
    contract or a new adjustment factor.
    """
    row = jump.row
    if "adj_close" in bars:
        before, after = bars["adj_close"].to_numpy()[row - 1 : row + 1]
        if before / MIN_JUMP < after < before * MIN_JUMP:
            return True
    pre_close = column_for(bars, "pre_close")
    if pre_close:
        close = bars["close"].to_numpy()[row]
        if close / MIN_JUMP < bars[pre_close].iloc[row] < close * MIN_JUMP:
            return True
    both_bars = bars.iloc[row - 1 : row + 1]
    return bool(has_split_or_roll(both_bars, np.array([1])).any())


def moves_around(bars: pd.DataFrame, jump: Jump) -> np.ndarray | None:
    """Return the sizes of the log price moves near a jump, without the gap itself, or None if there are too few."""
    closes = bars["close"].to_numpy()[jump.neighbourhood]
    if len(closes) < MIN_NEIGHBOURS or closes.min() <= 0:
        return None
    moves = np.abs(np.diff(np.log(closes)))
    position = jump.row - jump.neighbourhood.start
    # The move into the bar after the gap is measured from that bar's open.
    moves[position - 1] = abs(np.log(closes[position] / bars["open"].to_numpy()[jump.row]))
    return moves


def gap_ratio(bars: pd.DataFrame, jump: Jump) -> float:
    """Return the open after a jump divided by the close before it."""
    return float(bars["open"].to_numpy()[jump.row] / bars["close"].to_numpy()[jump.row - 1])


def power_of_ten_tolerance(usual_moves: np.ndarray) -> float:
    """Return the tolerance, in log price, within which a price jump counts as a power of ten, such as pounds to pence.

    It grows with `usual_moves`, the absolute log returns of the nearby bars.
    """
    return max(MIN_POWER_TOLERANCE, POWER_TOLERANCE_MOVES * usual_moves.mean())


def _is_unit_change(bars: pd.DataFrame, jump: Jump, all_times: Callable[[], np.ndarray]) -> bool:
    """Return whether a jump multiplies or divides an otherwise calm price by almost exactly 100 or 1,000."""
    ratio = gap_ratio(bars, jump)
    if not unit_powers(np.array(ratio)):
        return False
    moves = moves_around(bars, jump)
    if moves is None:
        return False
    # A fall in a symbol's last bar, while other symbols trade on, is a real collapse.
    if ratio < 1 and jump.row == jump.symbol_rows[-1] and nanoseconds(bars)[jump.row] < all_times()[-1]:
        return False
    distance_from_power = abs(np.log(ratio / 10 ** round(np.log10(ratio))))
    return moves.max() < np.log(MIN_JUMP) and distance_from_power <= power_of_ten_tolerance(moves)


def _is_relisting(bars: pd.DataFrame, jump: Jump, all_times: Callable[[], np.ndarray]) -> bool:
    """Return whether a price jump suggests that the ticker was reused for another security.

    Such a jump follows a long time without trading, and is too large for the symbol's volatility.

    `all_times` returns the distinct times of all the symbols, sorted.
    """
    times = nanoseconds(bars)
    last_row = _last_traded_row(bars, jump)
    silence_ns = times[jump.row] - times[last_row]
    if silence_ns < MIN_SILENT_DAYS * DAY_NS:
        return False
    silent_bars = silence_ns / np.median(np.diff(times[jump.neighbourhood]))
    is_long_silence = silence_ns >= LONG_SILENCE_DAYS * DAY_NS
    if silent_bars < (MIN_BARS_IN_LONG_SILENCE if is_long_silence else MIN_SILENT_BARS):
        return False

    first_row = max(jump.symbol_rows.start, last_row - NEIGHBOURS)
    closes = bars["close"].to_numpy()[first_row : last_row + 1]
    volatility = np.diff(np.log(closes)).std() if len(closes) > 2 and closes.min() > 0 else 0
    allowed_move = np.clip(RELISTING_DEVIATIONS * volatility * np.sqrt(silent_bars), *np.log(RELISTING_RATIOS))
    if abs(np.log(gap_ratio(bars, jump))) <= allowed_move:
        return False

    # If the file has other symbols and they are silent too, it only lacks those dates.
    others_trade = all_times().searchsorted(times[jump.row]) > all_times().searchsorted(times[last_row], "right")
    is_only_symbol = len(jump.symbol_rows) == len(bars)
    return bool(others_trade or is_only_symbol)


def _last_traded_row(bars: pd.DataFrame, jump: Jump) -> int:
    """Return the position of the last traded bar before a price jump, skipping repeated prices with no volume."""
    volume = bars["volume"].to_numpy()
    previous = jump.row - 1
    if not (volume[jump.row] > 0 and volume[previous] == 0):
        return previous
    close = bars["close"].to_numpy()
    earlier = slice(max(jump.symbol_rows.start, jump.row - MAX_SILENT_ROWS), jump.row)
    traded = np.flatnonzero((volume[earlier] > 0) | (close[earlier] != close[previous]))
    return earlier.start + traded[-1] if len(traded) else previous


def format_bar_time(bars: pd.DataFrame, row: int) -> str:
    """Return the time of the bar at this position, in its symbol's own time zone, for a message."""
    zone = zones_of(bars)[symbol_codes(bars)[row]]
    return format_time(bars["timestamp"].iloc[row], zone)


def symbol_prefix(bars: pd.DataFrame, row: int) -> str:
    """Return the symbol of the bar at this position and a space, for a message, or "" if there is only one symbol."""
    return f"{bars['symbol'].iloc[row]} " if len(bars["symbol"].cat.categories) > 1 else ""


def describe_jumps(bars: pd.DataFrame, jumps: list[Jump], report: ReadReport) -> str:
    """Return a list of jumps for a message, each as in "SPY from 100 to 1 at line 12 (2024-01-31)"."""
    descriptions = []
    for row, _ in jumps:
        move = f"from {bars['close'].iloc[row - 1]:g} to {bars['open'].iloc[row]:g}"
        place = report.where(bars.index[row])
        descriptions.append(f"{symbol_prefix(bars, row)}{move} at {place} ({format_bar_time(bars, row)})")
    return format_list(descriptions, 8)

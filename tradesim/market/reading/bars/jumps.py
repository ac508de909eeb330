"""Refuse jumps that would count as a gain or a loss, where the file gives reason to doubt that anyone made one."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.periods import DAY_NS, Period
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.units import has_event, unit_steps
from tradesim.market.reading.report import ReadReport, listing, show_time
from tradesim.market.reading.schema import delisted_rows, nanoseconds, symbol_codes, symbol_starts, zones_of
from tradesim.market.restating import restated
from tradesim.market.settings import SPLIT, ReadSettings

MIN_JUMP = 1.45  # as a ratio; a little under 3-for-2
SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
NEIGHBOURS, MIN_NEIGHBOURS = 20, 10  # bars that show what an ordinary move is: on each side, and in all
MAX_JUMPS = 5_000
NEWS_VOLUME = 4  # times the usual, at which a jump is taken for news
MIN_SILENT_BARS, MIN_SILENT_DAYS = 50, 14  # between two listings
RELISTING_RATIOS = (2, 5)  # a price may move less than the first in any silence, and more than the second in none
MAX_SILENT_ROWS = 100_000
TRUST = "If the move is real, give --trust jumps."


class SuspectedSplit(NamedTuple):
    row: int  # the first bar after it
    ratio: str


class _Jump(NamedTuple):
    row: int  # the first bar after it
    symbol_rows: range

    @property
    def around(self) -> slice:
        rows = self.symbol_rows
        return slice(max(rows.start, self.row - NEIGHBOURS), min(rows.stop, self.row + NEIGHBOURS))


def suspected_splits(bars: pd.DataFrame) -> list[SuspectedSplit]:
    """Return the gaps by a round ratio between bars that are otherwise calm."""
    return [SuspectedSplit(jump.row, ratio) for jump in _jumps(bars) if (ratio := _split_ratio(bars, jump))]


def check_jumps(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, read_before: bool) -> None:
    """Refuse changes of unit, reused tickers and, in bars that are to be traded, unadjusted splits."""
    if "jumps" in report.trusted:
        return
    bars = restated(bars)
    jumps = _in_period(bars, _jumps(bars), Period.of(settings))
    unexplained = [jump for jump in jumps if not _is_explained(bars, jump)]
    for test, fault in (
        (
            _is_relisting,
            "a symbol comes back from a long silence at a very different price, so it may be a new listing: {}. "
            "If so, give the later rows another symbol.",
        ),
        (
            _changes_unit,
            "the price changes about 100 or 1,000 times, as in a change of unit or an unadjusted split: {}. "
            "Convert the prices to one unit, or mark a split in a column named split.",
        ),
    ):
        if found := [_place(bars, jump, report) for jump in unexplained if test(bars, jump)]:
            raise report.error(f"{fault.format('; '.join(found[:8]))} {TRUST}")

    splits = {jump: ratio for jump in jumps if (ratio := _split_ratio(bars, jump))}
    is_traded = hasattr(settings, "start") and settings.adjust
    is_vouched = "splits" in (getattr(settings, "vouch", None) or ())
    likely = {jump: ratio for jump, ratio in splits.items() if _is_likely_split(bars, jump)}
    if likely and is_traded and not is_vouched:
        raise report.error(
            f"{_describe(bars, likely)}. A backtest would count a split as a gain or a loss. Use adjusted prices, "
            f"mark splits in a column named split, or leave those dates out with --start or --end. {TRUST}"
        )
    if splits and not read_before:
        can_adjust = "adj_close" in bars or column_for(bars, "pre_close") or column_for(bars, "adj_factor")
        can_adjust = can_adjust or (SPLIT not in bars and column_for(bars, "split"))
        cure = "Read it with adjust=True" if can_adjust else "Use adjusted prices, or leave those dates out"
        report.note(f"{_describe(bars, splits)}. A backtest counts a split as a gain or a loss. {cure}.")


def _jumps(bars: pd.DataFrame) -> list[_Jump]:
    """Return the large gaps from a close to its symbol's next open."""
    open_, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    with np.errstate(all="ignore"):
        gap = close[:-1] / open_[1:]
    starts = symbol_starts(bars)
    ends = np.append(starts[1:], len(bars))
    rows = np.setdiff1d(np.flatnonzero((gap > MIN_JUMP) | (gap < 1 / MIN_JUMP)) + 1, starts)
    rows = rows[(open_[rows] > 0) & (close[rows - 1] > 0) & ~delisted_rows(bars)[rows]][:MAX_JUMPS]
    symbols = starts.searchsorted(rows, "right") - 1
    return [_Jump(int(row), range(starts[at], ends[at])) for row, at in zip(rows, symbols, strict=True)]


def _in_period(bars: pd.DataFrame, jumps: list[_Jump], period: Period) -> list[_Jump]:
    """Return the jumps that a position could be held through."""
    zones, codes, times = zones_of(bars), symbol_codes(bars), nanoseconds(bars)
    periods = (period.local(zones[codes[jump.row]]) for jump in jumps)
    return [
        jump
        for jump, local in zip(jumps, periods, strict=True)
        if local.start <= times[jump.row - 1] and times[jump.row] <= local.end
    ]


def _is_explained(bars: pd.DataFrame, jump: _Jump) -> bool:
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


def _moves(bars: pd.DataFrame, jump: _Jump) -> np.ndarray | None:
    """Return the sizes of the log moves around the jump, without the gap itself, if there are enough to judge by."""
    closes = bars["close"].to_numpy()[jump.around]
    if len(closes) < MIN_NEIGHBOURS or closes.min() <= 0:
        return None
    at = jump.row - jump.around.start
    moves = np.abs(np.diff(np.log(closes)))
    moves[at - 1] = abs(np.log(closes[at] / bars["open"].to_numpy()[jump.row]))
    return moves


def _ratio(bars: pd.DataFrame, jump: _Jump) -> float:
    return float(bars["open"].to_numpy()[jump.row] / bars["close"].to_numpy()[jump.row - 1])


def _changes_unit(bars: pd.DataFrame, jump: _Jump) -> bool:
    ratio = _ratio(bars, jump)
    if not unit_steps(np.array(ratio)) or (moves := _moves(bars, jump)) is None:
        return False
    times = nanoseconds(bars)
    fails_and_stops = ratio < 1 and jump.row == jump.symbol_rows[-1] and times[jump.row] < times.max()
    off_by = abs(np.log(ratio / 10 ** round(np.log10(ratio))))
    return not fails_and_stops and moves.max() < np.log(MIN_JUMP) and off_by <= max(0.05, 5 * moves.mean())


def _is_relisting(bars: pd.DataFrame, jump: _Jump) -> bool:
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
    if silent_bars < 3 or abs(np.log(_ratio(bars, jump))) <= limit:
        return False
    # If the file has other symbols and they are silent too, it only lacks those dates.
    others_trade = ((times > times[last]) & (times < times[row])).any()
    return bool(others_trade or len(jump.symbol_rows) == len(bars))


def _split_ratio(bars: pd.DataFrame, jump: _Jump) -> str | None:
    """A split is a gap by a round ratio, between bars that are otherwise calm. A crash has wild neighbours."""
    gap = -np.log(_ratio(bars, jump))
    nearest = SPLITS[np.abs(np.log(SPLITS) - abs(gap)).argmin()]
    # Bad news often takes off about a third, so three-for-two has to match more closely.
    if abs(np.log(nearest) - abs(gap)) > (0.015 if nearest == 1.5 else 0.05):
        return None
    moves = _moves(bars, jump)
    if moves is None or moves.max() > abs(gap) / 2 or moves.mean() > abs(gap) / 15:
        return None
    more, fewer = (3, 2) if nearest == 1.5 else (int(nearest), 1)
    return f"{more}-for-{fewer}" if gap > 0 else f"{fewer}-for-{more}"


def _is_likely_split(bars: pd.DataFrame, jump: _Jump) -> bool:
    """A split takes effect while the market is closed, in a share that trades on, and brings no rush of orders."""
    row, around = jump.row, jump.around
    times, volume = nanoseconds(bars), bars["volume"].to_numpy()
    step_ns = times[row] - times[row - 1]
    follows_a_break = step_ns >= 0.9 * DAY_NS or step_ns > np.median(np.diff(times[around]))
    is_priced_by_a_market = np.count_nonzero(np.diff(bars["close"].to_numpy()[around])) >= MIN_NEIGHBOURS / 2
    usual_volume = np.median(volume[around.start : row]) * max(1, 1 / _ratio(bars, jump))
    is_news = volume[row] > NEWS_VOLUME * usual_volume > 0
    return bool(follows_a_break and is_priced_by_a_market and not is_news and row < jump.symbol_rows[-1])


def _when(bars: pd.DataFrame, row: int) -> str:
    return show_time(bars["timestamp"].iloc[row], zones_of(bars)[symbol_codes(bars)[row]])


def _name(bars: pd.DataFrame, row: int) -> str:
    return f"{bars['symbol'].iloc[row]} " if len(bars["symbol"].cat.categories) > 1 else ""


def _place(bars: pd.DataFrame, jump: _Jump, report: ReadReport) -> str:
    row = jump.row
    prices = f"from {bars['close'].iloc[row - 1]:g} to {bars['open'].iloc[row]:g}"
    return f"{_name(bars, row)}{prices} at {report.where(bars.index[row])} ({_when(bars, row)})"


def _describe(bars: pd.DataFrame, splits: dict[_Jump, str]) -> str:
    places = [f"{_name(bars, jump.row)}{ratio} on {_when(bars, jump.row)}" for jump, ratio in splits.items()]
    many = f"{len(places):,} jumps look like unadjusted splits"
    return f"{many if len(places) > 1 else '1 jump looks like an unadjusted split'}: {listing(places, 8)}"

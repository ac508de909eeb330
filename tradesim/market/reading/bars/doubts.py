"""What looks wrong in valid bars. These are guesses, so they give a notice and change nothing."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.periods import Period
from tradesim.market.reading.bars.adjusting import pre_close_name
from tradesim.market.reading.bars.checks import SWAPPED
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.notation.names import fold
from tradesim.market.reading.report import ReadReport, listing, show_time
from tradesim.market.reading.schema import symbol_codes, symbol_starts, zones_of
from tradesim.market.restating import restated
from tradesim.market.settings import SPLIT, ReadSettings

SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
NEIGHBOURS, FEWEST_NEIGHBOURS = 20, 10  # bars that show what an ordinary move is: on each side, and in all
MOST_SUSPECTS = 5_000
FEWEST_BARS, SAMPLE_BARS = 30, 2_000


class SuspectedSplit(NamedTuple):
    row: int  # the first bar after it
    ratio: str


def note_doubts(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    _note_splits(restated(bars), Period.of(settings), report)
    symbols = bars["symbol"].cat.categories

    # Most bytes are valid in several code pages, and only known column names tell those apart.
    encoding, guessed = report.layout.get("encoding", "utf"), [name for name in symbols if not name.isascii()]
    if guessed and not settings.encoding and not encoding.startswith("utf"):
        such = listing(guessed, 3)
        report.note(f"the text is read as {encoding}, with symbols such as {such}. --encoding gives another.")

    # Swapped open and close pass every range check, but each bar then ends where the one before it began.
    open_, close = (bars[name].to_numpy()[:SAMPLE_BARS] for name in ("open", "close"))
    forward, backward = np.abs(open_[1:] - close[:-1]), np.abs(close[1:] - open_[:-1])
    if len(close) >= FEWEST_BARS and np.mean(4 * backward < forward) > 0.6:
        report.note(f"each bar closes where the one before it opened, which suggests a wrong open and close. {SWAPPED}")

    # Twins are not merged, since some exchanges tell shares apart by a small letter.
    spellings: dict[str, list[str]] = {}
    for name in symbols:
        spellings.setdefault(fold(name).rstrip("."), []).append(name)
    if twins := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        report.note(f"{listing(twins, 4)} are read as different symbols. If they are the same, spell them alike.")


def suspected_splits(bars: pd.DataFrame) -> list[SuspectedSplit]:
    open_, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    with np.errstate(all="ignore"):
        gap = close[:-1] / open_[1:]
    starts = symbol_starts(bars)
    ends = np.append(starts[1:], len(bars))
    splits = []
    for row in np.setdiff1d(np.flatnonzero((gap > 1.45) | (gap < 1 / 1.45)) + 1, starts)[:MOST_SUSPECTS]:
        symbol = np.searchsorted(starts, row, side="right") - 1
        first = max(starts[symbol], row - NEIGHBOURS)
        around = close[first : min(ends[symbol], row + NEIGHBOURS)]
        if ratio := _split_ratio(open_[row], around, row - first):
            splits.append(SuspectedSplit(int(row), ratio))
    return splits


def _note_splits(bars: pd.DataFrame, traded: Period, report: ReadReport) -> None:
    zones, codes, splits = zones_of(bars), symbol_codes(bars), []
    for row, ratio in suspected_splits(bars):
        time, zone = bars["timestamp"].iloc[row], zones[codes[row]]
        if traded.local(zone).overlaps(Period(time.value, time.value)):
            name = f"{bars['symbol'].iloc[row]} " if len(zones) > 1 else ""
            splits.append(f"{name}{ratio} on {show_time(time, zone)}")
    if splits:
        many = f"{len(splits):,} jumps look like unadjusted splits"
        jumps = many if len(splits) > 1 else "1 jump looks like an unadjusted split"
        can_adjust = "adj_close" in bars or pre_close_name(bars) or (SPLIT not in bars and column_for(bars, "split"))
        cure = "Read it with adjust=True" if can_adjust else "Use adjusted prices, or leave those dates out"
        report.note(f"{jumps}: {listing(splits, 8)}. A backtest counts a split as a gain or a loss. {cure}.")


def _split_ratio(open_: float, closes: np.ndarray, row: int) -> str | None:
    """A split is a gap by a round ratio, between bars that are otherwise calm. A crash has wild neighbours."""
    if len(closes) < FEWEST_NEIGHBOURS or open_ <= 0 or closes.min() <= 0:
        return None
    gap = np.log(closes[row - 1] / open_)
    nearest = SPLITS[np.abs(np.log(SPLITS) - abs(gap)).argmin()]
    # Bad news often takes off about a third, so three-for-two has to match more closely.
    if abs(np.log(nearest) - abs(gap)) > (0.015 if nearest == 1.5 else 0.05):
        return None
    moves = np.abs(np.diff(np.log(closes)))
    moves[row - 1] = abs(np.log(closes[row] / open_))
    if moves.max() > abs(gap) / 2 or moves.mean() > abs(gap) / 15:
        return None
    more, fewer = (3, 2) if nearest == 1.5 else (int(nearest), 1)
    return f"{more}-for-{fewer}" if gap > 0 else f"{fewer}-for-{more}"

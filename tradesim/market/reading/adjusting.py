"""Splits and dividends: apply the adjusted or ex-rights close, and point out jumps that no column explains."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.periods import Period
from tradesim.market.reading.aliases import rank
from tradesim.market.reading.checks import ROUNDING
from tradesim.market.reading.table import Report, listing, rows_at, show_time, symbol_codes, symbol_starts
from tradesim.market.reading.zones import zones_of
from tradesim.market.settings import PRICES

SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
NEIGHBOURS = 20  # bars on each side that show what an ordinary move is
FEWEST_BARS = 10
MOST_SUSPECTS = 5_000
FEW_EVENTS, EVENT_SHARE = 3, 0.1  # of a symbol's bars, the most that can be days on which something goes


class Split(NamedTuple):
    row: int  # the first bar after it
    ratio: str


def adjusted(bars: pd.DataFrame, report: Report, live: bool = False) -> pd.DataFrame:
    """With `live`, the bars before these have been traded already, and cannot be restated."""
    return _by_adj_close(bars, report) if "adj_close" in bars else _by_pre_close(bars, report, live)


def _by_adj_close(bars: pd.DataFrame, report: Report) -> pd.DataFrame:
    """Scale each bar by adj_close / close, and its volume the other way, so that the value traded stays true."""
    close, stated = bars["close"].to_numpy(), bars["adj_close"].to_numpy()
    codes = symbol_codes(bars)
    # A symbol with no adjusted close at all, from another file perhaps, stays as it is.
    changed = np.isin(codes, np.unique(codes[~np.isnan(stated)])) & (stated != close)
    bars = bars.drop(columns="adj_close")
    if not changed.any():
        return bars
    unusable = changed & ~(np.sign(stated) * np.sign(close) > 0)
    if unusable.any():
        raise report.error(
            "the adjusted close is missing, 0 or of another sign than the close in "
            f"{rows_at(int(unusable.sum()), report.first(bars, unusable))}. "
            "Correct it, or use the prices as they are with --no-adjust."
        )
    return _scaled(bars, np.where(changed, close, 1.0), np.where(changed, stated, 1.0), "Adj Close", report)


def _by_pre_close(bars: pd.DataFrame, report: Report, live: bool) -> pd.DataFrame:
    """Chinese vendors give each bar the close before it, restated on the day that a right or a dividend goes."""
    if (name := _pre_close(bars)) is None:
        return bars
    codes, before = symbol_codes(bars), bars.groupby("symbol", observed=True)["close"].shift().to_numpy()
    stated = bars[name].to_numpy(np.float64)
    known = (stated > 0) & (before > 0)
    ratio = np.divide(stated, before, out=np.ones(len(bars)), where=known)
    restated = np.abs(ratio - 1) > ROUNDING
    compared, events = np.bincount(codes, known), np.bincount(codes, restated)
    # Intraday bars may all name yesterday's close, and adjusted ones a raw close.
    unfit = ((events > np.maximum(FEW_EVENTS, EVENT_SHARE * compared)) | (events > (compared + 1) / 2))[codes]
    report.count(f"{name} is seldom the close of the bar before, so it adjusts nothing in {{rows}}.", bars, unfit)
    restated &= ~unfit
    if live:
        report.count(f"{name} shows a split or a dividend in {{rows}}. In a feed it counts as a loss.", bars, restated)
    if live or not restated.any():
        return bars
    steps = np.append(np.where(restated, ratio, 1.0)[1:], 1.0)
    factor = pd.Series(steps[::-1]).groupby(codes[::-1]).cumprod().to_numpy()[::-1]
    return _scaled(bars, np.ones(len(bars)), factor, name, report)


def _pre_close(bars: pd.DataFrame) -> str | None:
    return next((name for name in bars if rank(name, "pre_close") is not None), None)


def _scaled(bars: pd.DataFrame, old: np.ndarray, new: np.ndarray, source: str, report: Report) -> pd.DataFrame:
    report.note(
        f"adjusted {(old != new).sum():,} of {len(bars):,} bars for splits and dividends, by {source}. "
        "Use --no-adjust for the prices as traded."
    )
    # Dividing first keeps a price that equalled the close exactly equal to it.
    prices = {name: bars[name].to_numpy() / old * new for name in PRICES}
    bars = bars.assign(**prices, volume=bars["volume"].to_numpy() * (old / new))
    return bars.drop(columns=_pre_close(bars) or [])  # or they would be adjusted again when next read


def suspected_splits(bars: pd.DataFrame) -> list[Split]:
    open_, close = bars["open"].to_numpy(), bars["close"].to_numpy()
    with np.errstate(all="ignore"):
        gap = close[:-1] / open_[1:]
    starts = symbol_starts(bars)
    ends = np.append(starts[1:], len(bars))
    found = []
    for row in np.setdiff1d(np.flatnonzero((gap > 1.45) | (gap < 1 / 1.45)) + 1, starts)[:MOST_SUSPECTS]:
        symbol = np.searchsorted(starts, row, side="right") - 1
        first = max(starts[symbol], row - NEIGHBOURS)
        around = close[first : min(ends[symbol], row + NEIGHBOURS)]
        if ratio := _split_ratio(open_[row], around, row - first):
            found.append(Split(int(row), ratio))
    return found


def note_splits(bars: pd.DataFrame, traded: Period, report: Report) -> None:
    zones, codes, found = zones_of(bars), symbol_codes(bars), []
    for row, ratio in suspected_splits(bars):
        time, zone = bars["timestamp"].iloc[row], zones[codes[row]]
        if traded.local(zone).overlaps(Period(time.value, time.value)):
            name = f"{bars['symbol'].iloc[row]} " if len(zones) > 1 else ""
            found.append(f"{name}{ratio} on {show_time(time, zone)}")
    if found:
        jumps = (
            "1 jump looks like an unadjusted split"
            if len(found) == 1
            else f"{len(found):,} jumps look like unadjusted splits"
        )
        can_adjust = "adj_close" in bars or _pre_close(bars)
        cure = "Read it with adjust=True" if can_adjust else "Use adjusted prices, or leave those dates out"
        report.note(f"{jumps}: {listing(found, 8)}. A backtest counts a split as a gain or a loss. {cure}.")


def _split_ratio(open_: float, closes: np.ndarray, row: int) -> str | None:
    """A split is a gap by a round ratio, between bars that are otherwise calm. A crash has wild neighbours."""
    if len(closes) < FEWEST_BARS or open_ <= 0 or closes.min() <= 0:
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

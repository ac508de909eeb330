"""Splits and dividends: apply the adjusted close, and point out jumps that no column explains."""

import numpy as np
import pandas as pd

from tradesim.market.reading.table import Report, listing, rows_at, show_time, symbol_codes, symbol_starts
from tradesim.market.settings import PRICES

SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
NEIGHBOURS = 20  # bars on each side that show what an ordinary move is
FEWEST_BARS = 10
MOST_SUSPECTS = 5_000


def adjust_prices(bars: pd.DataFrame, report: Report) -> pd.DataFrame:
    """Scale each bar by adj_close / close, and its volume the other way, so that the value traded stays true."""
    close, adjusted = bars["close"].to_numpy(), bars["adj_close"].to_numpy()
    codes = symbol_codes(bars)
    # A symbol with no adjusted close at all, from another file perhaps, stays as it is.
    changed = np.isin(codes, np.unique(codes[~np.isnan(adjusted)])) & (adjusted != close)
    bars = bars.drop(columns="adj_close")
    if not changed.any():
        return bars
    unusable = changed & ~(np.sign(adjusted) * np.sign(close) > 0)
    if unusable.any():
        raise report.error(
            "the adjusted close is missing, 0 or of another sign than the close in "
            f"{rows_at(int(unusable.sum()), report.first(bars, unusable))}. "
            "Correct it, or use the prices as they are with --no-adjust."
        )
    old, new = np.where(changed, close, 1.0), np.where(changed, adjusted, 1.0)
    report.note(
        f"adjusted {changed.sum():,} of {len(bars):,} bars for splits and dividends, by Adj Close. "
        "Use --no-adjust for the prices as traded."
    )
    # Dividing first keeps a price that equalled the close exactly equal to it.
    prices = {name: bars[name].to_numpy() / old * new for name in PRICES}
    return bars.assign(**prices, volume=bars["volume"].to_numpy() * (old / new))


def note_splits(bars: pd.DataFrame, report: Report) -> None:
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
            name = f"{bars['symbol'].iloc[row]} " if len(starts) > 1 else ""
            found.append(f"{name}{ratio} on {show_time(bars['timestamp'].iloc[row])}")
    if found:
        jumps = (
            "1 jump looks like an unadjusted split"
            if len(found) == 1
            else f"{len(found):,} jumps look like unadjusted splits"
        )
        cure = "Read it with adjust=True" if "adj_close" in bars else "Use adjusted prices, or leave those dates out"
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

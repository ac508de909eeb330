"""Splits and dividends: apply the adjusted or the ex-rights close."""

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.checks import ROUNDING
from tradesim.market.reading.bars.events import with_events
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import delisted_rows, in_symbol_with, symbol_codes
from tradesim.market.settings import PRICES, REAL_CLOSE, ReadSettings

FEW_EVENTS, EVENT_SHARE = 3, 0.1  # of a symbol's bars, the most that can be days on which something goes


def adjusted(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, live: bool = False) -> pd.DataFrame:
    """With `live`, the bars before these have been traded already, and cannot be restated."""
    bars = _by_adj_close(bars, report) if "adj_close" in bars else _by_pre_close(bars, report, live)
    return with_events(bars, settings, report, live)


def _by_adj_close(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Scale each bar by adj_close / close, and its volume the other way, so that the value traded stays true."""
    close, stated = bars["close"].to_numpy(), bars["adj_close"].to_numpy()
    if (lost := delisted_rows(bars) & (close == 0)).any():  # such a bar is adjusted as the one before it is
        close, stated = (np.where(lost, np.roll(prices, 1), prices) for prices in (close, stated))
    # A symbol with no adjusted close at all, from another file perhaps, stays as it is.
    changed = in_symbol_with(bars, ~np.isnan(stated)) & (stated != close)
    bars = bars.drop(columns="adj_close")
    if not changed.any():
        return bars
    fault = "the adjusted close is missing, 0 or of another sign than the close in {rows}."
    cure = "Correct it, or use the prices as they are with --no-adjust."
    report.refuse(f"{fault} {cure}", bars, changed & ~(np.sign(stated) * np.sign(close) > 0))
    return _scaled(bars, np.where(changed, close, 1.0), np.where(changed, stated, 1.0), "Adj Close", report)


def _by_pre_close(bars: pd.DataFrame, report: ReadReport, live: bool) -> pd.DataFrame:
    """Chinese vendors give each bar the close before it, restated on the day that a right or a dividend goes."""
    if (name := pre_close_name(bars)) is None:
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


def pre_close_name(bars: pd.DataFrame) -> str | None:
    return next((name for name in bars if fits(name, "pre_close")), None)


def _scaled(bars: pd.DataFrame, old: np.ndarray, new: np.ndarray, source: str, report: ReadReport) -> pd.DataFrame:
    report.note(
        f"adjusted {(old != new).sum():,} of {len(bars):,} bars for splits and dividends, by {source}. "
        "Use --no-adjust for the prices as traded."
    )
    # Dividing first keeps a price that equalled the close exactly equal to it.
    prices = {name: bars[name].to_numpy() / old * new for name in PRICES}
    prices[REAL_CLOSE] = np.where(in_symbol_with(bars, old != new), bars["close"], np.nan)
    bars = bars.assign(**prices, volume=bars["volume"].to_numpy() * (old / new))
    return bars.drop(columns=pre_close_name(bars) or [])  # or they would be adjusted again when next read

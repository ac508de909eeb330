"""Splits and dividends: apply the adjusted close, a factor or the ex-rights close, and then the file's own events."""

import numpy as np
import pandas as pd

from tradesim.market.adjustment import rolls
from tradesim.market.reading.bars.checks import ROUNDING
from tradesim.market.reading.bars.dividends import with_dividends
from tradesim.market.reading.bars.events import column_for, with_rolls, with_splits
from tradesim.market.reading.bars.gaps import (
    DECISIVE_LOG_ODDS,
    drop_odds,
    factor_steps,
    later_product,
    log_gaps,
    real_close,
    rescaled_before,
)
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import delisted_rows, in_symbol_with, last_rows, symbol_codes
from tradesim.market.settings import DIVIDEND, PRICES, REAL_CLOSE, SPLIT, ReadSettings

FEW_EVENTS, EVENT_SHARE = 3, 0.1  # of a symbol's bars, the most that can be days on which something goes
MIN_SEAM = 0.002  # a smaller change of the factor may be rounding
MIN_SPLIT = 1.4  # a smaller change of the factor may be a dividend
VOLUME_BARS = 20  # on each side of a split
VOLUME_DRIFT = 0.35  # the usual change of the log of their median volume, without a split


def adjusted(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, live: bool = False) -> pd.DataFrame:
    """With `live`, the bars before these have been traded already, and cannot be restated."""
    adjusted_before = REAL_CLOSE in bars or SPLIT in bars
    if "adj_close" in bars:
        bars = _by_adj_close(bars, report)
    elif column_for(bars, "adj_factor"):
        bars = _by_factor(bars, report, live)
    else:
        bars = _by_pre_close(bars, report, live)
    bars = with_rolls(bars, report)
    if REAL_CLOSE in bars and not live:
        raw = bars[REAL_CLOSE].isna().to_numpy()
        report.refuse(
            "some bars of a symbol were adjusted before they were joined, and {rows} were not. Join them unadjusted.",
            bars,
            raw & in_symbol_with(bars, ~raw),
        )
        bars = _without_seams(bars, report)
    bars = with_splits(bars, report, live)
    if not live and not adjusted_before:
        bars = _with_volume_adjusted_once(bars, report)
    return with_dividends(bars, settings, report, live)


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
    if (name := column_for(bars, "pre_close")) is None:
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
    return _by_steps(bars, np.where(restated, 1 / ratio, 1.0), name, report, live)


def _by_factor(bars: pd.DataFrame, report: ReadReport, live: bool) -> pd.DataFrame:
    """A cumulative factor multiplies the prices, as Tushare's does, unless the gaps show that it divides them."""
    name = str(column_for(bars, "adj_factor"))
    codes, factors = symbol_codes(bars), bars[name].astype(np.float64)
    wrong = ((factors <= 0) | np.isinf(factors)).to_numpy()
    report.refuse(f"{name} is 0, negative or infinite in {{rows}}. Correct it, or give --no-adjust.", bars, wrong)
    drops = np.log(factors).groupby(codes).ffill().groupby(codes).diff().fillna(0).to_numpy()
    gaps = log_gaps(bars)
    multiplies, divides = (drop_odds(bars, gaps, sign * drops).sum() for sign in (1, -1))
    if divides > max(multiplies, DECISIVE_LOG_ODDS):
        drops = -drops
    elif multiplies < -DECISIVE_LOG_ODDS:
        report.count(f"the prices are already adjusted by {name}, which changes in {{rows}}.", bars, drops != 0)
        return bars
    return _by_steps(bars, np.exp(drops), name, report, live)


def _by_steps(bars: pd.DataFrame, steps: np.ndarray, source: str, report: ReadReport, live: bool) -> pd.DataFrame:
    """Adjust by the ratio by which each bar's events lower the price.

    A feed takes that ratio as a split, unless it has a column of splits or dividends, which is then used instead.
    """
    if not live:
        changes = (steps != 1).any()
        return _scaled(bars, np.ones(len(bars)), 1 / later_product(bars, steps), source, report) if changes else bars
    if column_for(bars, "split") or column_for(bars, "dividend"):
        return bars
    report.count(f"{source} shows a split or a dividend in {{rows}}, which is allowed for.", bars, steps != 1)
    return bars.assign(**{SPLIT: steps})


def _without_seams(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Carry the adjustment on through files that were each adjusted to their own last price, and then joined.

    At such a seam the factor falls from exactly 1, while the real price shows no reverse split.
    """
    steps = np.nan_to_num(factor_steps(bars))
    is_real = np.abs(bars["close"] / bars[REAL_CLOSE] - 1).to_numpy() < ROUNDING
    seams = np.roll(is_real, 1) & (steps < -MIN_SEAM) & in_symbol_with(bars, is_real & last_rows(bars)) & ~rolls(bars)
    if seams.any():
        odds = drop_odds(bars, log_gaps(bars), steps * seams)
        seams &= odds < np.where(steps < -np.log(MIN_SPLIT), 0, DECISIVE_LOG_ODDS)
    if not seams.any():
        return bars
    report.count("the adjustment starts anew in {rows}, as where files were joined, and is carried on.", bars, seams)
    steps = np.exp(steps * seams)
    paid = {DIVIDEND: bars[DIVIDEND] * later_product(bars, steps)} if DIVIDEND in bars else {}
    return rescaled_before(bars, steps).assign(**paid)


def _with_volume_adjusted_once(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Some vendors adjust the volume for splits and leave the prices. Their volume then does not change at a split."""
    if SPLIT not in bars and REAL_CLOSE not in bars:
        return bars
    sizes = np.log(bars[SPLIT].to_numpy()) if SPLIT in bars else factor_steps(bars)
    sizes = np.where((np.abs(sizes) > np.log(MIN_SPLIT)) & ~rolls(bars), sizes, 0)
    if not sizes.any():
        return bars
    codes = symbol_codes(bars)
    as_written = (bars["volume"] * bars["close"] / real_close(bars)).to_numpy()
    evidence = np.zeros(len(bars))
    for row in np.flatnonzero(sizes).tolist():
        near = np.arange(max(row - VOLUME_BARS, 0), min(row + VOLUME_BARS, len(bars)))
        near = near[(codes[near] == codes[row]) & (as_written[near] > 0)]
        before, after = as_written[near[near < row]], as_written[near[near >= row]]
        if len(before) and len(after):
            change = np.log(np.median(after) / np.median(before))
            evidence[row] = ((change - sizes[row]) ** 2 - change**2) / (2 * VOLUME_DRIFT**2)
    own = np.bincount(codes, evidence)[codes]
    twice = (sizes != 0) & (np.where(np.abs(own) > DECISIVE_LOG_ODDS, own, evidence.sum()) > 1)
    report.count("the volume is already adjusted for the splits in {rows}, and is not adjusted again.", bars, twice)
    return bars.assign(volume=bars["volume"] / later_product(bars, np.exp(sizes * twice))) if twice.any() else bars


def _scaled(bars: pd.DataFrame, old: np.ndarray, new: np.ndarray, source: str, report: ReadReport) -> pd.DataFrame:
    report.note(
        f"adjusted {(old != new).sum():,} of {len(bars):,} bars for splits and dividends, by {source}. "
        "Use --no-adjust for the prices as traded."
    )
    # Dividing first keeps a price that equalled the close exactly equal to it.
    prices = {name: bars[name].to_numpy() / old * new for name in PRICES}
    prices[REAL_CLOSE] = np.where(in_symbol_with(bars, old != new), bars["close"], np.nan)
    bars = bars.assign(**prices, volume=bars["volume"].to_numpy() * (old / new))
    # Left in, these would adjust the bars again when they are next read.
    return bars.drop(columns=[name for name in bars if fits(name, "pre_close", "adj_factor")])

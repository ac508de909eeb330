"""Adjusts a file's bars for splits, dividends and futures rolls.

First the prices are adjusted by the file's adjusted close, its adjustment factor or its ex-rights close, whichever it
has. Then its columns of contracts, splits and dividends are converted to the standard columns that the simulator uses.
"""

import numpy as np
import pandas as pd

from tradesim.market.adjustment import rolls
from tradesim.market.reading.bars.dividends import add_dividends
from tradesim.market.reading.bars.events import add_contract_ids, add_splits, column_for, read_amounts
from tradesim.market.reading.bars.gaps import (
    DECISIVE_LOG_ODDS,
    SUGGESTIVE_LOG_ODDS,
    correct_later_bars,
    drop_log_odds,
    log_factor_changes,
    log_gaps,
    previous_unadjusted_close,
    product_of_later,
    rescale_earlier_bars,
    split_ratios,
    unadjusted_close,
)
from tradesim.market.reading.bars.ranges import ROUNDING
from tradesim.market.reading.notation.names import matches_role
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import any_in_symbol, delisted_rows, last_rows, sum_by_symbol, symbol_codes
from tradesim.market.settings import DIVIDEND, PRICES, SPLIT, UNADJUSTED_CLOSE, ReadSettings

MAX_EVENT_FRACTION = 0.1  # at most this fraction of a symbol's bars can be ex-rights days,
FEW_EVENTS = 3  # or this many in a short file
MIN_RESTART = 0.002  # a smaller fall in the log of the adjustment factor may be rounding
MIN_SPLIT = 1.4  # a smaller ratio between two adjustment factors may be a dividend
MIN_SHARE_ISSUE = 0.01  # a smaller part of a ratio that the dividend beside it does not explain may be rounding
VOLUME_BARS = 20  # on each side of a split, whose median volumes are compared
VOLUME_DRIFT = 0.35  # the standard deviation of the log of the ratio of those medians, where there is no split


def apply_adjustments(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return the bars with their prices adjusted by the file's adjusted close, adjustment factor or ex-rights close.

    Any futures contracts, splits and dividends that the file lists are converted to the columns that the simulator
    reads.
    """
    adjusted_before = UNADJUSTED_CLOSE in bars or SPLIT in bars
    if "adj_close" in bars:
        bars = adjust_by_adj_close(bars, report)
    else:
        source, ratios = _event_ratios(bars, report)
        if (ratios != 1).any():
            bars = _rescale(bars, np.ones(len(bars)), 1 / product_of_later(bars, ratios), source, report)
    bars = add_contract_ids(bars, report)
    if UNADJUSTED_CLOSE in bars:
        _refuse_partly_adjusted(bars, report)
        bars = _join_separate_adjustments(bars, report, live=False)
    bars = add_splits(bars, report, live=False)
    if not adjusted_before:
        bars = _avoid_adjusting_volume_twice(bars, report)
    return add_dividends(bars, settings, report, live=False)


def add_feed_events(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return a live feed's sorted bars with standard columns of splits, dividends and corrections to adjusted prices.

    No price is changed here, because the feed's earlier bars have already been traded.
    """
    source, ratios = _event_ratios(bars, report)
    if UNADJUSTED_CLOSE in bars:
        bars = _join_separate_adjustments(bars, report, live=True)
    bars = add_splits(bars, report, live=True)
    bars = _add_ratios_as_splits(bars, ratios, source, report)
    return add_dividends(bars, settings, report, live=True)


def adjust_by_adj_close(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with each one's prices scaled by adj_close / close, and without the `adj_close` column."""
    close = bars["close"].to_numpy()
    adj_close = bars["adj_close"].to_numpy()
    is_total_loss = delisted_rows(bars) & (close == 0)
    if is_total_loss.any():  # such a bar has no ratio of its own, so it takes the previous bar's
        close = np.where(is_total_loss, np.roll(close, 1), close)
        adj_close = np.where(is_total_loss, np.roll(adj_close, 1), adj_close)
    # A symbol with no adjusted close at all, perhaps from another file, stays as it is.
    differs = any_in_symbol(bars, ~np.isnan(adj_close)) & (adj_close != close)
    bars = bars.drop(columns="adj_close")
    if not differs.any():
        return bars
    has_same_sign = np.sign(adj_close) * np.sign(close) > 0
    report.refuse_rows(
        "the adjusted close is missing, 0 or of another sign than the close in {rows}. "
        "Correct it, or use the prices as they are with --no-adjust.",
        bars,
        differs & ~has_same_sign,
    )
    return _rescale(bars, np.where(differs, close, 1.0), np.where(differs, adj_close, 1.0), "Adj Close", report)


def read_factors(bars: pd.DataFrame, name: str, report: ReadReport) -> pd.Series:
    """Return the named column of cumulative adjustment factors. Raise if one is not a positive, finite number."""
    factors = bars[name].astype(np.float64)
    is_invalid = ((factors <= 0) | np.isinf(factors)).to_numpy()
    message = f"{name} is 0, negative or infinite in {{rows}}. Correct it, or give --no-adjust."
    report.refuse_rows(message, bars, is_invalid)
    return factors


def _event_ratios(bars: pd.DataFrame, report: ReadReport) -> tuple[str, np.ndarray]:
    """Return the name of the adjustment-factor or ex-rights-close column, and the split ratio it implies for each bar.

    The ratio is 2 where a corporate action halves the price, and 1 where there is none. Without such a column, the name
    is empty and every ratio is 1.
    """
    if name := column_for(bars, "adj_factor"):
        return name, _factor_ratios(bars, name, report)
    if name := column_for(bars, "pre_close"):
        return name, _pre_close_ratios(bars, name, report)
    return "", np.ones(len(bars))


def _pre_close_ratios(bars: pd.DataFrame, name: str, report: ReadReport) -> np.ndarray:
    """Return each bar's previous close divided by its ex-rights reference price, which is 1 without a corporate action.

    The named column holds that price, as Chinese vendors give it: the previous close, reduced on each ex-date.
    """
    codes = symbol_codes(bars)
    previous_close = bars.groupby("symbol", observed=True)["close"].shift().to_numpy()
    pre_close = bars[name].to_numpy(np.float64)
    is_comparable = (pre_close > 0) & (previous_close > 0)
    ratio = np.divide(pre_close, previous_close, out=np.ones(len(bars)), where=is_comparable)
    differs = np.abs(ratio - 1) > ROUNDING

    # It may differ too often to mark events: intraday bars may all give yesterday's close, and adjusted ones a raw one.
    comparable_count = np.bincount(codes, is_comparable)
    max_events = np.minimum(np.maximum(FEW_EVENTS, MAX_EVENT_FRACTION * comparable_count), (comparable_count + 1) / 2)
    is_unusable = (np.bincount(codes, differs) > max_events)[codes]
    message = f"{name} is seldom the close of the bar before, so it adjusts nothing in {{rows}}."
    report.note_rows(message, bars, is_unusable)
    return np.where(differs & ~is_unusable, 1 / ratio, 1.0)


def _factor_ratios(bars: pd.DataFrame, name: str, report: ReadReport) -> np.ndarray:
    """Return each bar's implied split ratio, from the bar-to-bar change in the named cumulative adjustment factor.

    Adjusted prices are assumed to be price × factor, unless the opening gaps fit price / factor better. If the gaps
    show that the prices are already adjusted, every ratio is 1.
    """
    codes = symbol_codes(bars)
    factors = read_factors(bars, name, report)
    drops = np.log(factors).groupby(codes).ffill().groupby(codes).diff().fillna(0).to_numpy()
    gaps = log_gaps(bars)
    odds_it_multiplies = drop_log_odds(bars, gaps, drops).sum()
    odds_it_divides = drop_log_odds(bars, gaps, -drops).sum()
    if odds_it_divides > max(odds_it_multiplies, DECISIVE_LOG_ODDS):
        drops = -drops
    elif odds_it_multiplies < -DECISIVE_LOG_ODDS:
        report.note_rows(f"the prices are already adjusted by {name}, which changes in {{rows}}.", bars, drops != 0)
        return np.ones(len(bars))
    return np.exp(drops)


def _add_ratios_as_splits(bars: pd.DataFrame, ratios: np.ndarray, source: str, report: ReadReport) -> pd.DataFrame:
    """Return a live feed's bars with a split for each price adjustment that no listed split or dividend explains.

    `ratios` holds each bar's adjustment as a split ratio. `source` names the column it came from, for the notice.
    """
    dividends = read_amounts(bars, column_for(bars, "dividend"), report)
    with np.errstate(all="ignore"):
        splits = ratios / (1 + ratios * dividends / previous_unadjusted_close(bars))
    is_explained = (split_ratios(bars) != 1) | ((dividends > 0) & (splits < 1 + MIN_SHARE_ISSUE))
    is_split = (ratios != 1) & ~is_explained
    report.note_rows(f"{source} shows a split or a dividend in {{rows}}, which is allowed for.", bars, is_split)
    return bars.assign(**{SPLIT: np.where(is_split, splits, split_ratios(bars))})


def _rescale(bars: pd.DataFrame, old: np.ndarray, new: np.ndarray, source: str, report: ReadReport) -> pd.DataFrame:
    """Return the bars with their prices multiplied by new / old, and the unadjusted close kept beside them.

    The volume is scaled the other way, so that the value traded stays the same.
    """
    changes = old != new
    report.note(
        f"adjusted {changes.sum():,} of {len(bars):,} bars for splits and dividends, by {source}. "
        "Use --no-adjust for the prices as traded."
    )
    # Dividing first keeps a price that equalled the close exactly equal to it.
    columns = {name: bars[name].to_numpy() / old * new for name in PRICES}
    columns[UNADJUSTED_CLOSE] = np.where(any_in_symbol(bars, changes), bars["close"], np.nan)
    columns["volume"] = bars["volume"].to_numpy() * (old / new)
    # If these were kept, they would adjust the bars again when they are next read.
    used_up = [name for name in bars if matches_role(name, "pre_close", "adj_factor")]
    return bars.assign(**columns).drop(columns=used_up)


def _refuse_partly_adjusted(bars: pd.DataFrame, report: ReadReport) -> None:
    """Raise an InputError if a symbol has both adjusted and unadjusted bars, as it can after files are joined."""
    is_unadjusted = bars[UNADJUSTED_CLOSE].isna().to_numpy()
    report.refuse_rows(
        "some bars of a symbol were adjusted before they were joined, and {rows} were not. Join them unadjusted.",
        bars,
        is_unadjusted & any_in_symbol(bars, ~is_unadjusted),
    )


def _join_separate_adjustments(bars: pd.DataFrame, report: ReadReport, live: bool) -> pd.DataFrame:
    """Return the bars with the false price jumps removed where separately back-adjusted files were joined.

    At such a join, the adjustment factor falls from exactly 1 while the unadjusted price shows no reverse split.
    Earlier prices are rescaled. With `live` they have been traded, so a correction to later prices is recorded instead.
    """
    changes = np.nan_to_num(log_factor_changes(bars))
    factor_is_one = np.abs(bars["close"] / unadjusted_close(bars) - 1).to_numpy() < ROUNDING
    is_adjusted_backward = any_in_symbol(bars, factor_is_one & last_rows(bars)) | live
    restarts = np.roll(factor_is_one, 1) & (changes < -MIN_RESTART) & is_adjusted_backward & ~rolls(bars)
    if restarts.any():
        odds_of_real_event = drop_log_odds(bars, log_gaps(bars), changes * restarts)
        is_split_sized = changes < -np.log(MIN_SPLIT)
        restarts &= odds_of_real_event < np.where(is_split_sized, 0, DECISIVE_LOG_ODDS)
    if not restarts.any():
        return bars
    message = "the adjustment starts anew in {rows}, as where files were joined, and is carried on."
    report.note_rows(message, bars, restarts)
    ratios = np.exp(changes * restarts)
    if live:
        return correct_later_bars(bars, ratios)
    if DIVIDEND in bars:
        bars = bars.assign(**{DIVIDEND: bars[DIVIDEND] * product_of_later(bars, ratios)})
    return rescale_earlier_bars(bars, ratios)


def _avoid_adjusting_volume_twice(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with the volume restored to its traded size, at splits for which the vendor had adjusted it.

    Some vendors adjust the volume but not the prices, which shows as a volume that stays level across a split.
    Adjusting their bars for that split would otherwise scale the volume twice.
    """
    if SPLIT not in bars and UNADJUSTED_CLOSE not in bars:
        return bars
    log_splits = np.log(bars[SPLIT].to_numpy()) if SPLIT in bars else log_factor_changes(bars)
    is_split = (np.abs(log_splits) > np.log(MIN_SPLIT)) & ~rolls(bars)
    if not is_split.any():
        return bars
    log_splits = np.where(is_split, log_splits, 0)
    odds = _adjusted_volume_log_odds(bars, log_splits)
    # A symbol whose own splits do not decide follows all the symbols together.
    symbol_odds = sum_by_symbol(bars, odds)
    odds = np.where(np.abs(symbol_odds) > DECISIVE_LOG_ODDS, symbol_odds, odds.sum())
    already_adjusted = is_split & (odds > SUGGESTIVE_LOG_ODDS)
    if not already_adjusted.any():
        return bars
    message = "the volume is already adjusted for the splits in {rows}, and is not adjusted again."
    report.note_rows(message, bars, already_adjusted)
    return bars.assign(volume=bars["volume"] / product_of_later(bars, np.exp(log_splits * already_adjusted)))


def _adjusted_volume_log_odds(bars: pd.DataFrame, log_splits: np.ndarray) -> np.ndarray:
    """Return, at each split, the log odds that the vendor has already adjusted the volume for it.

    Adjusted volume stays level across a split, while unadjusted volume is multiplied by the split's ratio.
    """
    codes = symbol_codes(bars)
    volume_as_written = (bars["volume"] * bars["close"] / unadjusted_close(bars)).to_numpy()
    odds = np.zeros(len(bars))
    for row in np.flatnonzero(log_splits).tolist():
        nearby = np.arange(max(row - VOLUME_BARS, 0), min(row + VOLUME_BARS, len(bars)))
        nearby = nearby[(codes[nearby] == codes[row]) & (volume_as_written[nearby] > 0)]
        before = volume_as_written[nearby[nearby < row]]
        after = volume_as_written[nearby[nearby >= row]]
        if len(before) and len(after):
            change = np.log(np.median(after) / np.median(before))
            odds[row] = ((change - log_splits[row]) ** 2 - change**2) / (2 * VOLUME_DRIFT**2)
    return odds

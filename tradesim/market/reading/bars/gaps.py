"""Weighs what the opening gap, from one close to the next open, shows about a dividend or a split.

Vendors do not say whether their prices are adjusted for the events beside them. Unadjusted prices drop at the event,
and adjusted ones do not, so the gap is evidence. It is measured as log odds, which can be added up over events.
"""

import numpy as np
import pandas as pd

from tradesim.market.adjustment import CORRECTION, price_corrections
from tradesim.market.reading.schema import symbol_codes
from tradesim.market.settings import PRICES, SPLIT, UNADJUSTED_CLOSE

DECISIVE_LOG_ODDS = 3.0  # about 20 to 1
SUGGESTIVE_LOG_ODDS = 1.0  # about 3 to 1
GAP_DEGREES_OF_FREEDOM = 4  # ordinary gaps are modelled by Student's t distribution, which has heavy tails
SCALE_OVER_MEDIAN_GAP = 1.5  # the scale of that distribution, over the median size of a gap
MIN_GAP_SCALE = 1e-4  # for prices that stand still
MAX_YIELD = 0.999  # keeps the log of the remaining price finite


def unadjusted_close(bars: pd.DataFrame) -> pd.Series:
    """Return each bar's close as it was traded. That is the close itself unless the bars have been adjusted."""
    return bars[UNADJUSTED_CLOSE].fillna(bars["close"]) if UNADJUSTED_CLOSE in bars else bars["close"]


def has_adjusted_close(bars: pd.DataFrame) -> np.ndarray:
    """Return whether each bar's prices have been adjusted, so that it has its unadjusted close beside them."""
    return bars[UNADJUSTED_CLOSE].notna().to_numpy() if UNADJUSTED_CLOSE in bars else np.zeros(len(bars), bool)


def previous_unadjusted_close(bars: pd.DataFrame) -> np.ndarray:
    """Return the close, as traded, of the symbol's previous bar, or NaN for a symbol's first bar."""
    return unadjusted_close(bars).groupby(symbol_codes(bars)).shift().to_numpy()


def split_ratios(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's split ratio (new shares per old share) from the standard split column, or 1 for no split."""
    return bars[SPLIT].to_numpy() if SPLIT in bars else np.ones(len(bars))


def log_gaps(bars: pd.DataFrame) -> np.ndarray:
    """Return the log of each bar's open over the previous close, in prices as traded, with any known split undone."""
    with np.errstate(all="ignore"):
        opens = (bars["open"] / bars["close"] * unadjusted_close(bars) * split_ratios(bars)).to_numpy()
        return np.log(opens / previous_unadjusted_close(bars))


def log_drops(yields: np.ndarray) -> np.ndarray:
    """Return the fall in the log price that each dividend should cause, as a positive number.

    `yields` holds each dividend as a fraction of the price, so 0.02 gives −log(0.98).
    """
    return -np.log1p(-np.minimum(yields, MAX_YIELD))


def drop_log_odds(bars: pd.DataFrame, gaps: np.ndarray, drops: np.ndarray) -> np.ndarray:
    """Return, for each bar, the log odds that its opening gap includes the log price drop in `drops`, against no drop.

    A positive value favours the drop. Ordinary gaps are modelled as Student's t, scaled to the symbol's other bars.
    """
    ordinary_sizes = pd.Series(np.abs(gaps)).where(drops == 0)
    median_size = ordinary_sizes.groupby(symbol_codes(bars)).transform("quantile", 0.5, "lower").fillna(0).to_numpy()
    scale = np.maximum(SCALE_OVER_MEDIAN_GAP * median_size, MIN_GAP_SCALE)
    misfit_without_drop = np.log(GAP_DEGREES_OF_FREEDOM + np.square(gaps / scale))
    misfit_with_drop = np.log(GAP_DEGREES_OF_FREEDOM + np.square((gaps + drops) / scale))
    return np.nan_to_num((GAP_DEGREES_OF_FREEDOM + 1) / 2 * (misfit_without_drop - misfit_with_drop))


def log_factor_changes(bars: pd.DataFrame) -> np.ndarray:
    """Return the change from the previous bar in the log of the adjusted close over the unadjusted one.

    It is 0 except at an event that the prices are adjusted for, and NaN for a symbol's first bar.
    """
    with np.errstate(all="ignore"):
        log_factors = np.log((bars["close"] / unadjusted_close(bars)).abs())
    return log_factors.groupby(symbol_codes(bars)).diff().to_numpy() + np.log(price_corrections(bars))


def dividend_factor_changes(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's dividend adjustment: the change in log(adjusted close / unadjusted close), excluding splits."""
    return np.nan_to_num(log_factor_changes(bars) - np.log(split_ratios(bars)))


def product_of_later(bars: pd.DataFrame, ratios: np.ndarray) -> np.ndarray:
    """Return, for each row, the product of `ratios` over all the later rows of the same symbol."""
    codes = symbol_codes(bars)
    from_here_on = pd.Series(ratios[::-1]).groupby(codes[::-1]).cumprod().to_numpy()[::-1]
    return from_here_on / ratios


def correct_later_bars(bars: pd.DataFrame, ratios: np.ndarray) -> pd.DataFrame:
    """Return a live feed's bars with a column which records that prices must be divided by `ratios`.

    Each row's ratio applies to that bar and to its symbol's later ones, when the prices are adjusted. That gives the
    same returns as multiplying the earlier prices, which have been traded and cannot change.
    """
    return bars.assign(**{CORRECTION: price_corrections(bars) / ratios})


def rescale_earlier_bars(bars: pd.DataFrame, ratios: np.ndarray) -> pd.DataFrame:
    """Return the bars back-adjusted by `ratios`, which has one entry for each row, and 1 where nothing changes.

    A row's ratio multiplies all its symbol's earlier prices and divides their volumes, as 0.5 does for a 2-for-1 split.
    """
    if (ratios == 1).all():
        return bars
    factors = product_of_later(bars, ratios)
    return bars.assign(**{name: bars[name] * factors for name in PRICES}, volume=bars["volume"] / factors)

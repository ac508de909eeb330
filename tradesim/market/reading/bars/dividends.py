"""Turns a file's column of dividends into payments, each of which is counted once.

A vendor's prices may be as traded, or already adjusted for the dividends beside them, and files do not say which.
Paying a dividend that the prices already include would count it twice, so the opening gaps are used to decide.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.adjustment import is_dividend_unadjusted
from tradesim.market.reading.bars.capital_gains import gains_included_in_dividends, undo_double_counted_gains
from tradesim.market.reading.bars.events import column_for, distinct_events, read_amounts
from tradesim.market.reading.bars.gaps import (
    DECISIVE_LOG_ODDS,
    dividend_factor_changes,
    drop_log_odds,
    has_adjusted_close,
    log_drops,
    log_gaps,
    previous_unadjusted_close,
    rescale_earlier_bars,
    split_ratios,
    unadjusted_close,
)
from tradesim.market.reading.notation.names import normalize_name
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import AMBIGUOUS_DIVIDEND, MISSTATED_DIVIDEND, sum_by_symbol, symbol_codes
from tradesim.market.settings import DIVIDEND, UNADJUSTED_CLOSE, ReadSettings

SYMBOL_LOG_ODDS = 7.0  # about 1,000 to 1, at which one symbol's gaps decide for it, whatever the others' show
POOLED_LOG_ODDS = 4.6  # 100 to 1, at which all the symbols' gaps together decide
LARGE_YIELD = 0.05  # one payment of this fraction of the price must show in its gap
NEGLIGIBLE_YIELD = 0.001  # if all of a symbol's payments come to less, the user is not asked about them
CENTS = 100  # in one unit of money
_QUESTION = (
    "the gaps do not show whether the prices already hold {name}, in {{rows}}. "
    "Say so with --dividends-in-prices or --no-dividends-in-prices."
)


class _Payments(NamedTuple):
    """The distributions that a file lists, as arrays with an element for each bar."""

    is_paid: np.ndarray  # bool
    amounts: np.ndarray  # money for one unit, at the time
    yields: np.ndarray  # as a fraction of the previous close, or 0 where that close is unknown
    included_gains: np.ndarray  # the part of each amount that the file also lists as a capital gain


def add_dividends(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, live: bool) -> pd.DataFrame:
    """Return the bars with a standard column of cash dividends per share, if the file lists dividends.

    Dividends that the prices already include are not paid again. One that may be included, or whose size is
    implausible, raises an InputError. With `live`, such a dividend is only flagged for the caller to check, and earlier
    bars are never rescaled.
    """
    name = None if DIVIDEND in bars else column_for(bars, "dividend")
    if name is None:
        return bars
    dividends = read_amounts(bars, name, report)
    gains = read_amounts(bars, column_for(bars, "capital_gain"), report)
    if not live and not (dividends + gains).any():
        return bars
    payments = _combine_payments(bars, name, dividends, gains, report)
    if not settings.dividends_in_prices or UNADJUSTED_CLOSE in bars:
        message = f"{name} is as large as the price in {{rows}}. Give it in money, for one unit."
        report.refuse_rows(message, bars, payments.yields >= 1)
    if payments.included_gains.any():
        bars = undo_double_counted_gains(bars, payments.amounts, payments.included_gains, report, live)

    odds = drop_log_odds(bars, log_gaps(bars), log_drops(payments.yields))
    in_prices, is_uncertain = _are_in_prices(bars, payments.yields, odds, settings)
    # yfinance adjusts its prices unless it gives an Adj Close. A feed's prices are as they were traded.
    assume_in_prices = not live and _is_yfinance(bars, name) and odds.sum() < DECISIVE_LOG_ODDS
    user_has_answered = "dividends" in report.trusted or (settings.dividends_in_prices and in_prices.all())
    if not user_has_answered:
        is_misstated = _are_misstated(bars, payments.yields, odds, in_prices | is_uncertain)
        is_material = sum_by_symbol(bars, payments.yields) > NEGLIGIBLE_YIELD
        is_ambiguous = is_uncertain & is_material & (not assume_in_prices)
        if live:
            bars = bars.assign(**{MISSTATED_DIVIDEND: is_misstated, AMBIGUOUS_DIVIDEND: is_ambiguous})
        else:
            refuse_dividends(bars, name, is_misstated, is_ambiguous, report)
    report.note_rows(_QUESTION.format(name=name), bars, is_uncertain)
    in_prices = np.where(is_uncertain, assume_in_prices, in_prices)

    # An adjusted close usually includes the dividends, and paying one then only turns that gain into cash. Some include
    # only the splits. Their dividends must be added, unless the unadjusted prices include them already.
    factor_changes = dividend_factor_changes(bars)
    is_left_out = has_adjusted_close(bars) & is_dividend_unadjusted(factor_changes, payments.yields)
    shows_no_drops = sum_by_symbol(bars, odds * is_left_out) < -DECISIVE_LOG_ODDS
    in_prices |= is_left_out & (bool(settings.dividends_in_prices) | shows_no_drops)
    is_left_out &= ~in_prices
    report.note_rows(f"the adjusted close does not hold {name} in {{rows}}, so it is added.", bars, is_left_out)
    if not live:  # for a feed, `adjusted_prices` raises the later prices instead
        bars = rescale_earlier_bars(bars, np.exp((factor_changes - log_drops(payments.yields)) * is_left_out))

    report.note_rows(f"paid the dividends of {name}, in {{rows}}.", bars, payments.is_paid & ~in_prices)
    message = f"the prices already hold the dividends of {name}, so none is paid in {{rows}}."
    report.note_rows(message, bars, payments.is_paid & in_prices)
    adjustment_factors = (bars["close"] / unadjusted_close(bars)).fillna(1)
    return bars.assign(**{DIVIDEND: payments.amounts * ~in_prices * adjustment_factors})


def refuse_dividends(
    bars: pd.DataFrame, name: str, is_misstated: np.ndarray, is_ambiguous: np.ndarray, report: ReadReport
) -> None:
    """Raise an InputError if any dividend is flagged as not matching its ex-date price drop, or as ambiguous.

    An ambiguous dividend is one for which the prices may or may not have been adjusted already.
    """
    report.refuse_rows(
        f"{name} does not fit the price's gap in {{rows}}. It may be in another unit, such as cents, or on the "
        "wrong date. Correct it, or give --trust dividends to take it as written.",
        bars,
        is_misstated,
    )
    report.refuse_rows(_QUESTION.format(name=name), bars, is_ambiguous)


def refuse_misstated_payments(bars: pd.DataFrame, report: ReadReport) -> None:
    """Raise an InputError if a large dividend in the standard column, as in fetched bars, does not fit its gap."""
    if DIVIDEND in bars and UNADJUSTED_CLOSE not in bars and "dividends" not in report.trusted:
        refuse_dividends(bars, DIVIDEND, misstated_payments(bars), np.zeros(len(bars), bool), report)


def misstated_payments(bars: pd.DataFrame) -> np.ndarray:
    """Return a mask of the bars that pay a large dividend which does not match the price's drop at their open."""
    amounts = bars[DIVIDEND] * unadjusted_close(bars) / bars["close"]
    yields = np.nan_to_num(amounts.to_numpy() * split_ratios(bars) / previous_unadjusted_close(bars))
    odds = drop_log_odds(bars, log_gaps(bars), log_drops(yields))
    return _are_misstated(bars, yields, odds, may_be_in_prices=np.zeros(len(bars), bool))


def _combine_payments(
    bars: pd.DataFrame, name: str, dividends: np.ndarray, gains: np.ndarray, report: ReadReport
) -> _Payments:
    """Return each bar's total distribution: its dividend, plus any capital gain that the dividend does not include."""
    is_paid = distinct_events(bars, name, dividends + gains > 0, "dividends", report)
    yield_per_amount = np.nan_to_num(is_paid * split_ratios(bars) / previous_unadjusted_close(bars))
    is_included = gains_included_in_dividends(bars, dividends * yield_per_amount, gains * yield_per_amount)
    message = f"{name} already holds the capital gains in {{rows}}, which are not paid again."
    report.note_rows(message, bars, is_included)
    amounts = (dividends + gains * ~is_included) * is_paid
    return _Payments(is_paid, amounts, amounts * yield_per_amount, gains * is_included)


def _is_yfinance(bars: pd.DataFrame, dividend_name: str) -> bool:
    """Return whether the bars have yfinance's pair of columns, Dividends and Stock Splits."""
    return normalize_name(dividend_name) == "dividends" and "stocksplits" in map(normalize_name, bars.columns)


def _large_without_drop(yields: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Return a mask of the large dividends at which the price clearly did not drop, given the log odds that it did."""
    return (yields >= LARGE_YIELD) & (odds < -DECISIVE_LOG_ODDS)


def _are_in_prices(
    bars: pd.DataFrame, yields: np.ndarray, odds: np.ndarray, settings: ReadSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the rows whose prices are already dividend-adjusted, and of dividends where that is unclear.

    The `dividends_in_prices` setting decides if it is given. Otherwise `odds`, the log odds that the price dropped on
    each ex-date, are summed for each symbol and for the whole file.
    """
    is_plain_close = ~has_adjusted_close(bars)
    if settings.dividends_in_prices is not None:
        return is_plain_close & settings.dividends_in_prices, np.zeros(len(bars), bool)
    # One large payment that is misstated must not outvote the others.
    is_outlier = _large_without_drop(yields, odds)
    others_show_drops = sum_by_symbol(bars, odds * ~is_outlier) > DECISIVE_LOG_ODDS
    odds = np.where(is_outlier & others_show_drops, 0, odds)

    symbol_odds = sum_by_symbol(bars, odds)
    pooled_odds = odds.sum()
    symbol_decides = np.abs(symbol_odds) > SYMBOL_LOG_ODDS
    symbol_disagrees = symbol_odds * np.sign(pooled_odds) <= -POOLED_LOG_ODDS
    pool_decides = (abs(pooled_odds) > POOLED_LOG_ODDS) & ~symbol_disagrees
    in_prices = np.where(symbol_decides, symbol_odds, pooled_odds) < 0
    is_uncertain = (yields > 0) & ~symbol_decides & ~pool_decides
    return is_plain_close & in_prices, is_plain_close & is_uncertain


def _are_misstated(
    bars: pd.DataFrame, yields: np.ndarray, odds: np.ndarray, may_be_in_prices: np.ndarray
) -> np.ndarray:
    """Return a mask of the large dividends that the price move on their ex-date contradicts, as if given in cents.

    Such a move fits neither unadjusted nor dividend-adjusted prices. `yields` are the dividends as fractions of the
    price, and `odds` the log odds that the price dropped by that much. `may_be_in_prices` marks rows whose prices may
    be adjusted already.
    """
    is_large = yields >= LARGE_YIELD
    if not is_large.any():
        return is_large
    gaps = log_gaps(bars)
    # Prices that were adjusted for too large a dividend rise at it.
    price_rises = drop_log_odds(bars, gaps, -np.log1p(yields * is_large)) > DECISIVE_LOG_ODDS
    odds_of_cents = sum_by_symbol(bars, drop_log_odds(bars, gaps, log_drops(yields / CENTS) * is_large))
    usual_yield = pd.Series(yields).where(yields > 0).groupby(symbol_codes(bars)).transform("median").to_numpy()
    is_usually_huge = usual_yield >= 2 * LARGE_YIELD
    is_in_cents = (odds_of_cents > DECISIVE_LOG_ODDS) | (is_usually_huge & (odds_of_cents > -DECISIVE_LOG_ODDS))
    lacks_its_drop = _large_without_drop(yields, odds) & (~may_be_in_prices | is_in_cents)
    return is_large & (price_rises | lacks_its_drop)

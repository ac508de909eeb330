"""Counts a fund's capital gains distributions once, though vendors often include them in its dividends as well."""

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.gaps import (
    DECISIVE_LOG_ODDS,
    SUGGESTIVE_LOG_ODDS,
    correct_later_bars,
    dividend_factor_changes,
    drop_log_odds,
    has_adjusted_close,
    log_drops,
    log_gaps,
    previous_unadjusted_close,
    rescale_earlier_bars,
)
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import sum_by_symbol, symbol_codes

MIN_DIVIDEND_OVER_GAIN = 0.99  # a dividend that includes a gain is at least as large, apart from rounding
_NEEDS_TRADED_CLOSE = (
    "the prices seem to be adjusted twice for the capital gain in {rows}, as Yahoo's can be. A feed can correct that "
    "only from the close as traded. Give it both Close and Adj Close (auto_adjust=False in yfinance). If the "
    "price really rose there, give --trust dividends."
)


def gains_included_in_dividends(bars: pd.DataFrame, dividend_yields: np.ndarray, gain_yields: np.ndarray) -> np.ndarray:
    """Return a mask of the capital gains that are already part of the dividend in the same row.

    They usually are, so they count as separate only where the price's gap is better explained by the sum of the two.
    """
    could_be_included = (gain_yields > 0) & (dividend_yields >= MIN_DIVIDEND_OVER_GAIN * gain_yields)
    if not could_be_included.any():
        return could_be_included
    gaps = log_gaps(bars)
    odds_of_sum = drop_log_odds(bars, gaps, log_drops(dividend_yields + gain_yields) * could_be_included)
    odds_of_dividend = drop_log_odds(bars, gaps, log_drops(dividend_yields) * could_be_included)
    odds_separate = odds_of_sum - np.maximum(odds_of_dividend, 0)
    # A payment whose own gap does not decide follows its symbol's other payments.
    is_decisive = np.abs(odds_separate) > DECISIVE_LOG_ODDS
    odds_separate = np.where(is_decisive, odds_separate, sum_by_symbol(bars, odds_separate))
    return could_be_included & (odds_separate < SUGGESTIVE_LOG_ODDS)


def undo_double_counted_gains(
    bars: pd.DataFrame, payments: np.ndarray, included_gains: np.ndarray, report: ReadReport, live: bool
) -> pd.DataFrame:
    """Return the bars with adjusted prices corrected where the vendor deducted a fund's capital gain twice.

    `payments` holds each bar's distribution per share, and `included_gains` the part that is a capital gain. Yahoo
    makes this error. With `live`, later prices are corrected instead of earlier ones. An affected live feed that lacks
    unadjusted closes raises an InputError, because the size of the error then depends on future distributions.
    """
    codes = symbol_codes(bars)
    previous_close = previous_unadjusted_close(bars)
    is_adjusted = has_adjusted_close(bars)
    true_drops = np.zeros(len(bars))  # in the log price
    extra_drops = np.zeros(len(bars))  # that counting the gain twice would add
    later_factors = np.ones(codes.max() + 1)  # by which each symbol's later payments would have lowered its prices
    for row in np.flatnonzero((payments > 0) & (previous_close > 0))[::-1]:
        symbol = codes[row]
        taken_off = payments[row] + included_gains[row]
        # If the file has only adjusted prices, work out what the price was from the adjustment that is suspected.
        price = previous_close[row] if is_adjusted[row] else previous_close[row] / later_factors[symbol] + taken_off
        if price > taken_off:
            later_factors[symbol] *= 1 - taken_off / price
            true_drops[row] = np.log(price / (price - payments[row]))
            extra_drops[row] = np.log(price / (price - taken_off)) - true_drops[row]

    twice_in_adjusted_close = dividend_factor_changes(bars) > true_drops + extra_drops / 2
    twice_in_prices = sum_by_symbol(bars, drop_log_odds(bars, log_gaps(bars), -extra_drops)) > SUGGESTIVE_LOG_ODDS
    is_counted_twice = (extra_drops > 0) & np.where(is_adjusted, twice_in_adjusted_close, twice_in_prices)
    if live:
        if "dividends" not in report.trusted:
            report.refuse_rows(_NEEDS_TRADED_CLOSE, bars, is_counted_twice & ~is_adjusted)
        is_counted_twice &= is_adjusted
    message = "the adjusted prices count capital gains twice in {rows}, and are corrected."
    report.note_rows(message, bars, is_counted_twice)
    correct = correct_later_bars if live else rescale_earlier_bars
    return correct(bars, np.exp(extra_drops * is_counted_twice))

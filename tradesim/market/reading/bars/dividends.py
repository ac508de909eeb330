"""A file's own dividends, paid once.

Vendors give them beside prices as traded or prices that already hold them, and do not say which. The gaps tell.
"""

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.events import column_for, counted_once
from tradesim.market.reading.bars.gaps import (
    DECISIVE_LOG_ODDS,
    close_before,
    drop_odds,
    factor_steps,
    log_gaps,
    real_close,
    rescaled_before,
)
from tradesim.market.reading.notation.names import key
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import MISSTATED, UNDECIDED, symbol_codes
from tradesim.market.settings import DIVIDEND, REAL_CLOSE, SPLIT, ReadSettings

SURE_ALONE = 7.0  # the log of the odds at which one symbol's gaps decide for it, whatever the others' show
SURE_TOGETHER = 4.6  # 100 to 1
LARGE_YIELD = 0.05  # one payment of this fraction of the price must show in its gap
NEGLIGIBLE_YIELD = 0.001  # of all of a symbol's payments together
QUESTION = (
    "the gaps do not show whether the prices already hold {name}, in {{rows}}. "
    "Say so with --dividends-in-prices or --no-dividends-in-prices."
)


def with_dividends(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, live: bool) -> pd.DataFrame:
    """Return the bars with the cash that each pays. With `live` the earlier bars cannot be restated, and doubtful
    dividends are marked instead of refused."""
    if DIVIDEND in bars or not (name := column_for(bars, "dividend")):
        return bars
    dividends = _amounts(bars, name, report)
    gains = _amounts(bars, column_for(bars, "capital_gain"), report)
    if not live and not (dividends + gains).any():
        return bars
    marked = counted_once(bars, name, dividends + gains > 0, "dividends", report)
    per_price = np.nan_to_num(marked * np.asarray(bars.get(SPLIT, 1)) / close_before(bars))
    included = _gains_are_included(bars, dividends * per_price, gains * per_price)
    report.count(f"{name} already holds the capital gains in {{rows}}, which are not paid again.", bars, included)
    stated = (dividends + gains * ~included) * marked
    yields = stated * per_price
    if not settings.dividends_in_prices or REAL_CLOSE in bars:
        cure = "Give it in money, for one unit."
        report.refuse(f"{name} is as large as the price in {{rows}}. {cure}", bars, yields >= 1)
    if included.any() and not live:
        bars = _with_gains_counted_once(bars, stated, gains * included, report)

    odds = drop_odds(bars, log_gaps(bars), _drops(yields))
    held, doubted = _are_in_prices(bars, yields, odds, settings)
    # yfinance adjusts its prices unless it gives an Adj Close. A feed's prices are as they were traded.
    is_yfinance = key(name) == "dividends" and any(key(each) == "stocksplits" for each in bars)
    usually_held = is_yfinance and odds.sum() < DECISIVE_LOG_ODDS and not live
    if "dividends" not in report.trusted and not (settings.dividends_in_prices and held.all()):
        misstated = _are_misstated(bars, yields, odds, held | doubted)
        undecided = doubted & (_summed(bars, yields) > NEGLIGIBLE_YIELD) & (not usually_held)
        if live:
            # The bar before may have been read too long ago to show a gap.
            no_gap = marked & (yields == 0) & ~_has_adjusted_close(bars) & (settings.dividends_in_prices is None)
            bars = bars.assign(**{MISSTATED: misstated, UNDECIDED: undecided | no_gap})
        else:
            refuse_dividends(bars, name, misstated, undecided, report)
    report.count(QUESTION.format(name=name), bars, doubted)
    held = np.where(doubted, usually_held, held)

    # An adjusted close holds the dividends, which only turn its gain into cash. Some hold only the splits.
    steps = _dividend_steps(bars)
    lacking = _has_adjusted_close(bars) & (np.abs(steps) < 0.1 * yields)
    held |= lacking & (live or settings.dividends_in_prices or _summed(bars, odds * lacking) < -DECISIVE_LOG_ODDS)
    lacking &= ~held
    report.count(f"the adjusted close does not hold {name} in {{rows}}, so it is added.", bars, lacking)
    bars = rescaled_before(bars, np.exp((steps - _drops(yields)) * lacking))

    report.count(f"paid the dividends of {name}, in {{rows}}.", bars, marked & ~held)
    report.count(f"the prices already hold the dividends of {name}, so none is paid in {{rows}}.", bars, marked & held)
    return bars.assign(**{DIVIDEND: stated * ~held * (bars["close"] / real_close(bars)).fillna(1)})


def refuse_dividends(
    bars: pd.DataFrame, name: str, misstated: np.ndarray, undecided: np.ndarray, report: ReadReport
) -> None:
    report.refuse(
        f"{name} does not fit the price's gap in {{rows}}. It may be in another unit, such as cents, or on the "
        "wrong date. Correct it, or give --trust dividends to take it as written.",
        bars,
        misstated,
    )
    report.refuse(QUESTION.format(name=name), bars, undecided)


def _has_adjusted_close(bars: pd.DataFrame) -> np.ndarray:
    return bars[REAL_CLOSE].notna().to_numpy() if REAL_CLOSE in bars else np.zeros(len(bars), bool)


def _dividend_steps(bars: pd.DataFrame) -> np.ndarray:
    """Return the log of the drop that the adjusted close allows for in each bar, apart from splits."""
    return np.nan_to_num(factor_steps(bars) - np.log(np.asarray(bars.get(SPLIT, 1))))


def _amounts(bars: pd.DataFrame, name: str | None, report: ReadReport) -> np.ndarray:
    if name is None:
        return np.zeros(len(bars))
    amounts = np.nan_to_num(bars[name].to_numpy(np.float64), posinf=-1)
    report.refuse(f"{name} is negative or infinite in {{rows}}. Correct it.", bars, amounts < 0)
    return amounts


def _drops(yields: np.ndarray) -> np.ndarray:
    """Return the fall of the log price that each yield should cause."""
    return -np.log1p(-np.minimum(yields, 0.999))


def _summed(bars: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum over its symbol."""
    codes = symbol_codes(bars)
    return np.bincount(codes, values)[codes]


def _gains_are_included(bars: pd.DataFrame, dividends: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Mark the capital gains that are part of the dividend beside them, as they usually are. Both come as yields."""
    possible = (gains > 0) & (dividends >= 0.99 * gains)
    if not possible.any():
        return possible
    gaps = log_gaps(bars)
    separate = drop_odds(bars, gaps, _drops(dividends + gains) * possible)
    included = drop_odds(bars, gaps, _drops(dividends) * possible)
    odds = separate - np.maximum(included, 0)
    return possible & (np.where(np.abs(odds) > DECISIVE_LOG_ODDS, odds, _summed(bars, odds)) < DECISIVE_LOG_ODDS / 3)


def _with_gains_counted_once(
    bars: pd.DataFrame, paid: np.ndarray, gains: np.ndarray, report: ReadReport
) -> pd.DataFrame:
    """Correct adjusted prices that take off these gains a second time, as Yahoo's do, though `paid` holds them."""
    codes, before = symbol_codes(bars), close_before(bars)
    has_adjusted_close = _has_adjusted_close(bars)
    drops, surplus = np.zeros((2, len(bars)))
    factors = np.ones(codes.max() + 1)  # by which each symbol's later payments would have lowered its prices
    for row in np.flatnonzero((paid > 0) & (before > 0))[::-1]:
        taken_off = paid[row] + gains[row]
        real = before[row] if has_adjusted_close[row] else before[row] / factors[codes[row]] + taken_off
        if real > taken_off:
            factors[codes[row]] *= 1 - taken_off / real
            drops[row] = np.log(real / (real - paid[row]))
            surplus[row] = np.log(real / (real - taken_off)) - drops[row]
    in_adjusted_close = _dividend_steps(bars) > drops + surplus / 2
    in_prices = _summed(bars, drop_odds(bars, log_gaps(bars), -surplus)) > DECISIVE_LOG_ODDS / 3
    twice = (surplus > 0) & np.where(has_adjusted_close, in_adjusted_close, in_prices)
    report.count("the adjusted prices count capital gains twice in {rows}, and are corrected.", bars, twice)
    return rescaled_before(bars, np.exp(surplus * twice))


def _are_unseen(yields: np.ndarray, odds: np.ndarray) -> np.ndarray:
    return (yields >= LARGE_YIELD) & (odds < -DECISIVE_LOG_ODDS)


def _are_in_prices(
    bars: pd.DataFrame, yields: np.ndarray, odds: np.ndarray, settings: ReadSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the rows whose symbol's close already holds the dividends, and the payments for which that is in doubt."""
    may_hold = ~_has_adjusted_close(bars)
    if settings.dividends_in_prices is not None:
        return may_hold & settings.dividends_in_prices, np.zeros(len(bars), bool)
    # One large payment that is misstated must not outvote the others.
    unseen = _are_unseen(yields, odds)
    votes = np.where(unseen & (_summed(bars, odds * ~unseen) > DECISIVE_LOG_ODDS), 0, odds)
    own, together = _summed(bars, votes), votes.sum()
    sure_alone = np.abs(own) > SURE_ALONE
    sure_together = (abs(together) > SURE_TOGETHER) & (own * np.sign(together) > -SURE_TOGETHER)
    held = np.where(sure_alone, own, together) < 0
    return may_hold & held, may_hold & (yields > 0) & ~sure_alone & ~sure_together


def _are_misstated(bars: pd.DataFrame, yields: np.ndarray, odds: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Mark the large dividends whose gaps fit neither prices as traded nor prices that hold them."""
    large = yields >= LARGE_YIELD
    if not large.any():
        return large
    gaps = log_gaps(bars)
    raised = drop_odds(bars, gaps, -np.log1p(yields * large)) > DECISIVE_LOG_ODDS  # prices adjusted by the wrong amount
    as_cents = _summed(bars, drop_odds(bars, gaps, _drops(yields / 100) * large))
    usual_yield = pd.Series(yields).where(yields > 0).groupby(symbol_codes(bars)).transform("median").to_numpy()
    in_cents = (as_cents > DECISIVE_LOG_ODDS) | ((usual_yield >= 2 * LARGE_YIELD) & (as_cents > -DECISIVE_LOG_ODDS))
    return large & (raised | (_are_unseen(yields, odds) & (~held | in_cents)))

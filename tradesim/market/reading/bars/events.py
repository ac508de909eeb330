"""A file's own dividends, splits and contracts, as events that each count once.

Vendors give them beside prices as traded or prices that already hold them, and do not say which. The gaps tell.
"""

import zlib

import numpy as np
import pandas as pd

from tradesim.market.reading.notation.names import fits, key, rank
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import in_symbol_with, symbol_codes
from tradesim.market.restating import rolls
from tradesim.market.settings import CONTRACT, CONTRACT_ID, DIVIDEND, PRICES, REAL_CLOSE, SPLIT, ReadSettings

SURE = 3.0  # the log of the odds at which the gaps have settled it
LEAST_GAP = 1e-4  # that is usual, for prices that stand still


def column_for(bars: pd.DataFrame, role: str) -> str | None:
    names = [name for name in bars if fits(name, role) and bars[name].dtype.kind in "fiu"]
    return min(names, key=lambda name: rank(name, role) or 0, default=None)


def with_events(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, live: bool) -> pd.DataFrame:
    """Prices that have no real close beside them come back as they were traded, as far as the file tells."""
    if REAL_CLOSE in bars and not live:
        report.refuse(
            "some bars of a symbol were adjusted before they were joined, and {rows} were not. Join them unadjusted.",
            bars,
            (raw := bars[REAL_CLOSE].isna().to_numpy()) & in_symbol_with(bars, ~raw),
        )
    if CONTRACT in bars and CONTRACT_ID not in bars:
        codes, names = pd.factorize(bars[CONTRACT])
        ids = [zlib.crc32(str(name).removesuffix(".0").encode(errors="replace")) for name in names]
        known = pd.Series(np.array([*ids, np.nan])[codes]).groupby(symbol_codes(bars)).ffill()
        rolled = rolls(bars := bars.assign(**{CONTRACT_ID: known.to_numpy()}))
        report.count("the contract rolls in {rows}. Each gap is no profit, and costs a round trip.", bars, rolled)
    if SPLIT not in bars and (name := column_for(bars, "split")):
        bars = _with_splits(bars, name, report, live)
    if DIVIDEND not in bars and (name := column_for(bars, "dividend")):
        bars = _with_dividends(bars, name, settings, report, live)
    return bars


def _real_close(bars: pd.DataFrame) -> pd.Series:
    return bars[REAL_CLOSE].fillna(bars["close"]) if REAL_CLOSE in bars else bars["close"]


def _before(bars: pd.DataFrame) -> np.ndarray:
    return _real_close(bars).groupby(symbol_codes(bars)).shift().to_numpy()


def _gaps(bars: pd.DataFrame) -> np.ndarray:
    """In logs, of the real prices, less any split that is known."""
    with np.errstate(all="ignore"):
        opens = (bars["open"] / bars["close"] * _real_close(bars) * bars.get(SPLIT, 1)).to_numpy()
        return np.log(opens / _before(bars))


def _odds(bars: pd.DataFrame, gaps: np.ndarray, drops: np.ndarray) -> np.ndarray:
    """For each row, the log of the odds that its gap holds this drop, and not none. Tails are heavy."""
    codes, sizes = symbol_codes(bars), pd.Series(np.abs(gaps)).where(drops == 0)
    usual = np.maximum(1.5 * sizes.groupby(codes).transform("median").fillna(0).to_numpy(), LEAST_GAP)
    without, within = (np.log(4 + np.square(each / usual)) for each in (gaps, gaps + drops))
    return np.nan_to_num(2.5 * (without - within))


def _events(bars: pd.DataFrame, name: str, marked: np.ndarray, what: str, report: ReadReport) -> np.ndarray:
    """Of those that are marked. One that is copied to all of a day's bars counts once, and one that lasts for days is
    something else, such as a yearly figure."""
    codes, values = symbol_codes(bars), bars[name]
    days = bars["timestamp"].groupby(codes).diff() / pd.Timedelta(days=1)
    repeats = marked & (values == values.groupby(codes).shift()).to_numpy() & (days < 25).to_numpy()  # not each month's
    lasting = days.where(repeats, 0).groupby(np.cumsum(~repeats)).transform("sum").to_numpy() > 0.99
    unfit = np.isin(codes, codes[lasting])
    report.count(f"{name} repeats from day to day, so it is not taken for {what} in {{rows}}.", bars, unfit & marked)
    return marked & ~unfit & ~repeats


def _with_splits(bars: pd.DataFrame, name: str, report: ReadReport, live: bool) -> pd.DataFrame:
    stated = bars[name].to_numpy(np.float64)
    report.refuse(f"{name} is negative or infinite in {{rows}}. Correct it.", bars, (stated < 0) | np.isinf(stated))
    if not live and not ((stated > 0) & (stated != 1)).any():
        return bars
    marked = _events(bars, name, (stated > 0) & (stated != 1), "splits", report)
    drops, gaps = np.log(np.where(marked, stated, 1)), _gaps(bars)
    # Some vendors write a 4-for-1 split as 0.25.
    odds, inverse_odds = _odds(bars, gaps, drops), _odds(bars, gaps, -drops)
    ratios = np.where(marked, stated, 1) ** np.where(inverse_odds > np.maximum(odds, SURE), -1, 1)
    odds = np.maximum(odds, inverse_odds * (inverse_odds > SURE))
    held = marked & (np.where(np.abs(odds) > SURE, odds, odds.sum()) <= 0) & np.isfinite(gaps)
    report.count(f"allowed for the splits of {name}, in {{rows}}.", bars, marked & ~held)
    report.count(f"the prices already hold the splits of {name}, in {{rows}}.", bars, held)
    if live:  # the bars before these have been traded
        return bars.assign(**{SPLIT: np.where(held, 1, ratios)})
    codes, undone = symbol_codes(bars), np.where(held, ratios, 1)
    later = pd.Series(undone[::-1]).groupby(codes[::-1]).cumprod().to_numpy()[::-1] / undone
    is_real = bars[REAL_CLOSE].isna().to_numpy() if REAL_CLOSE in bars else np.ones(len(bars), bool)
    changed = {each: bars[each] * np.where(is_real, later, 1) for each in PRICES}
    changed |= {
        each: bars[each] * later
        for each in (REAL_CLOSE, column_for(bars, "dividend"), column_for(bars, "capital_gain"))
        if each and each in bars
    }
    return bars.assign(**changed, **{"volume": bars["volume"] / np.where(is_real, later, 1), SPLIT: ratios})


def _with_dividends(
    bars: pd.DataFrame, name: str, settings: ReadSettings, report: ReadReport, live: bool
) -> pd.DataFrame:
    paid = bars[[name, *filter(None, [column_for(bars, "capital_gain")])]]
    stated = np.nan_to_num(paid.sum(axis=1).to_numpy(np.float64), posinf=-1)
    report.refuse(f"{name} is negative or infinite in {{rows}}. Correct it.", bars, stated < 0)
    if not live and not stated.any():
        return bars
    marked, codes = _events(bars, name, stated > 0, "dividends", report), symbol_codes(bars)
    shares = stated * marked * np.asarray(bars.get(SPLIT, 1)) / _before(bars)
    report.refuse(f"{name} is as large as the price in {{rows}}. Give it in money, for one unit.", bars, shares >= 1)
    odds = np.bincount(codes, _odds(bars, _gaps(bars), -np.log1p(-np.nan_to_num(shares))))
    odds = np.where(np.abs(odds) > SURE, odds, odds.sum())[codes]
    # yfinance adjusts its prices unless it gives an Adj Close, and other vendors do not.
    usual = key(name) == "dividends" and any(key(each) == "stocksplits" for each in bars) and not live
    held, doubted = np.where(np.abs(odds) > SURE, odds < 0, usual), np.abs(odds) <= SURE
    if settings.dividends_in_prices is not None:
        held[:], doubted[:] = settings.dividends_in_prices, False
    if REAL_CLOSE in bars:  # an adjusted close holds them, and they only turn its gain into cash
        steps = np.log((bars["close"] / bars[REAL_CLOSE]).abs()).groupby(codes).diff().to_numpy()
        lost = marked & (np.abs(steps) < 0.1 * shares)
        report.count(
            f"the adjusted close does not hold {name}, which is lost in {{rows}}. Leave that close out.", bars, lost
        )
        marked &= ~lost
        held, doubted = (each & bars[REAL_CLOSE].isna().to_numpy() for each in (held, doubted))
    report.count(f"paid the dividends of {name}, in {{rows}}.", bars, marked & ~held)
    report.count(f"the prices already hold the dividends of {name}, so none is paid in {{rows}}.", bars, marked & held)
    if (doubted & marked).any():
        report.note(
            "the gaps do not show whether the prices already hold the dividends. Say so with --dividends-in-prices or "
            "--no-dividends-in-prices."
        )
    return bars.assign(**{DIVIDEND: stated * (marked & ~held) * (bars["close"] / _real_close(bars)).fillna(1)})

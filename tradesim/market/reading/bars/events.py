"""A file's own splits and contracts, as events that each count once.

Vendors give them beside prices as traded or prices that already hold them, and do not say which. The gaps tell.
"""

import zlib

import numpy as np
import pandas as pd

from tradesim.market.adjustment import rolls
from tradesim.market.reading.bars.gaps import DECISIVE_LOG_ODDS, drop_odds, later_product, log_gaps
from tradesim.market.reading.notation.names import fits, rank
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, symbol_codes
from tradesim.market.settings import CONTRACT, CONTRACT_ID, PRICES, REAL_CLOSE, SPLIT

CONTINUOUS_SYMBOL = r"\.[cnv]\.\d+$"  # Databento's NQ.v.0
MIN_CONTRACT_DAYS = 15


def column_for(bars: pd.DataFrame, role: str) -> str | None:
    names = [name for name in bars if fits(name, role) and bars[name].dtype.kind in "fiu"]
    return min(names, key=lambda name: rank(name, role) or 0, default=None)


def with_rolls(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with a number for each one's contract, if the file names them."""
    if CONTRACT_ID in bars or (contracts := _contracts(bars)) is None:
        return bars
    codes, names = pd.factorize(contracts)
    ids = [zlib.crc32(str(name).removesuffix(".0").encode(errors="replace")) for name in names]
    known = pd.Series(np.array([*ids, np.nan])[codes]).groupby(symbol_codes(bars)).ffill()
    rolled = rolls(bars := bars.assign(**{CONTRACT_ID: known.to_numpy()}))
    report.count("the contract rolls in {rows}. Each gap is no profit, and costs a round trip.", bars, rolled)
    return bars


def _contracts(bars: pd.DataFrame) -> pd.Series | None:
    """In a continuous future only the instrument's number may mark a roll. A share's number can change daily."""
    if CONTRACT in bars:
        return bars[CONTRACT]
    if not (name := column_for(bars, "instrument_id")):
        return None
    symbols, numbers = bars["symbol"].cat.categories, bars[name]
    is_continuous = symbols.str.contains(CONTINUOUS_SYMBOL)
    if list(symbols) == [UNNAMED_SYMBOL]:
        changes = bars["timestamp"][numbers.diff().abs() > 0]
        days = (bars["timestamp"].max() - bars["timestamp"].min()) / pd.Timedelta(days=1)
        is_continuous[0] = 0 < len(changes) <= days / MIN_CONTRACT_DAYS
    return numbers.where(is_continuous[symbol_codes(bars)]) if is_continuous.any() else None


def counted_once(bars: pd.DataFrame, name: str, marked: np.ndarray, what: str, report: ReadReport) -> np.ndarray:
    """Of those that are marked. One that is copied to all of a day's bars counts once, and one that lasts for days is
    something else, such as a yearly figure."""
    codes, values = symbol_codes(bars), bars[name]
    days = bars["timestamp"].groupby(codes).diff() / pd.Timedelta(days=1)
    repeats = marked & (values == values.groupby(codes).shift()).to_numpy() & (days < 25).to_numpy()  # not each month's
    lasting = days.where(repeats, 0).groupby(np.cumsum(~repeats)).transform("sum").to_numpy() > 0.99
    unfit = np.isin(codes, codes[lasting])
    report.count(f"{name} repeats from day to day, so it is not taken for {what} in {{rows}}.", bars, unfit & marked)
    return marked & ~unfit & ~repeats


def with_splits(bars: pd.DataFrame, report: ReadReport, live: bool) -> pd.DataFrame:
    """Prices that have no real close beside them come back as they were traded, as far as the file tells."""
    if SPLIT in bars or not (name := column_for(bars, "split")):
        return bars
    stated = bars[name].to_numpy(np.float64)
    report.refuse(f"{name} is negative or infinite in {{rows}}. Correct it.", bars, (stated < 0) | np.isinf(stated))
    if not live and not ((stated > 0) & (stated != 1)).any():
        return bars
    marked = counted_once(bars, name, (stated > 0) & (stated != 1), "splits", report)
    drops, gaps = np.log(np.where(marked, stated, 1)), log_gaps(bars)
    # Some vendors write a 4-for-1 split as 0.25.
    odds, inverse_odds = drop_odds(bars, gaps, drops), drop_odds(bars, gaps, -drops)
    ratios = np.where(marked, stated, 1) ** np.where(inverse_odds > np.maximum(odds, DECISIVE_LOG_ODDS), -1, 1)
    odds = np.maximum(odds, inverse_odds * (inverse_odds > DECISIVE_LOG_ODDS))
    held = marked & (np.where(np.abs(odds) > DECISIVE_LOG_ODDS, odds, odds.sum()) <= 0) & np.isfinite(gaps)
    report.count(f"allowed for the splits of {name}, in {{rows}}.", bars, marked & ~held)
    report.count(f"the prices already hold the splits of {name}, in {{rows}}.", bars, held)
    if live:  # the bars before these have been traded
        return bars.assign(**{SPLIT: np.where(held, 1, ratios)})
    later = later_product(bars, np.where(held, ratios, 1))
    is_real = bars[REAL_CLOSE].isna().to_numpy() if REAL_CLOSE in bars else np.ones(len(bars), bool)
    changed = {each: bars[each] * np.where(is_real, later, 1) for each in PRICES}
    changed |= {
        each: bars[each] * later
        for each in (REAL_CLOSE, column_for(bars, "dividend"), column_for(bars, "capital_gain"))
        if each and each in bars
    }
    return bars.assign(**changed, **{"volume": bars["volume"] / np.where(is_real, later, 1), SPLIT: ratios})

"""Prices from returns: a bar's own return, and the return on delisting."""

import numpy as np
import pandas as pd

from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import BAR_RETURN, GROWTH_ONLY, delisted_rows, last_rows, nanoseconds, symbol_codes
from tradesim.market.settings import DELISTED, DELISTING_RETURN, PRICES

START_PRICE = 100.0  # of a symbol that has only returns, before the first of them


def has_returns(bars: pd.DataFrame) -> bool:
    return BAR_RETURN in bars or DELISTING_RETURN in bars


def priced(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars with their columns of returns turned into prices."""
    if BAR_RETURN in bars:
        bars = _compounded(bars, report)
    if DELISTING_RETURN in bars:
        bars = _with_delisting_returns(bars, report)
    return bars


def _compounded(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Returns beside prices become the adjusted close. Returns alone become the close."""
    codes = symbol_codes(bars)
    stated = bars[BAR_RETURN]
    total_loss = (stated == -1).to_numpy()
    report.refuse(
        "a return is -100% in {rows}, yet the symbol has later rows. Correct it, or remove those.",
        bars,
        total_loss & ~last_rows(bars),
    )
    growth_only = bars[GROWTH_ONLY].notna() if GROWTH_ONLY in bars else np.zeros(len(bars), bool)
    price = bars["close"].mask(growth_only | total_loss)
    price_growth = price / price.groupby(codes).ffill().groupby(codes).shift()
    index = START_PRICE * (1 + stated).fillna(price_growth).fillna(1).groupby(codes).cumprod()

    # A missing price moves with the index.
    price_over_index = (price / index).groupby(codes).ffill().groupby(codes).bfill().fillna(1)
    close = price.fillna(index * price_over_index)
    changed = {name: bars[name].where(price.notna(), close) for name in PRICES}
    if price.notna().any():
        changed["adj_close"] = index * price_over_index.groupby(codes).transform("last")
        report.note("the returns are compounded into the adjusted close.")
    else:
        report.note(f"the returns are compounded into closes, from {START_PRICE:g} before each symbol's first row.")
    if total_loss.any():
        changed[DELISTED] = pd.Series(total_loss | delisted_rows(bars), bars.index)
    return bars.drop(columns=[BAR_RETURN, GROWTH_ONLY], errors="ignore").assign(**changed)


def _with_delisting_returns(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """A symbol's last close becomes what its holders got."""
    codes = symbol_codes(bars)
    stated = bars[DELISTING_RETURN]
    is_last = last_rows(bars)
    # A table of delistings that was joined by symbol repeats the value in each of the symbol's rows.
    misplaced = stated.notna() & (stated != 0) & (stated != stated.where(is_last).groupby(codes).transform("last"))
    report.refuse(
        "there is a delisting return in {rows}, yet the symbol has later rows. Remove those, or give them another "
        "symbol if they are a new listing.",
        bars,
        misplaced.to_numpy(),
    )
    # A 0 is a delisting without a loss, unless the column is filled with 0 and the symbol lasts to the end.
    times = nanoseconds(bars)
    is_filler = (stated == 0) & stated.groupby(codes).shift().notna() & (times == times.max())
    delisted = is_last & stated.notna() & ~is_filler
    bars = bars.drop(columns=DELISTING_RETURN)
    if not delisted.any():
        return bars
    report.count("applied the delisting return to the last close in {rows}.", bars, delisted.to_numpy())

    growth = (1 + stated).where(delisted, 1)
    changed = {}
    for name in bars.columns.intersection(["close", "adj_close"]):
        last_price = bars[name].fillna(bars[name].groupby(codes).shift().where(delisted))
        changed[name] = last_price * growth
    close = changed["close"]
    has_range = bars["high"] > bars["low"]
    changed["open"] = bars["open"].mask(delisted & ~has_range, close)
    changed["high"] = bars["high"].mask(delisted, np.maximum(bars["high"], close).where(has_range, close))
    changed["low"] = bars["low"].mask(delisted, np.minimum(bars["low"], close).where(has_range, close))
    changed[DELISTED] = delisted | (bars.get(DELISTED, 0) == 1)
    return bars.assign(**changed)

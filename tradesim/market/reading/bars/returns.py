"""Converts columns of per-bar returns and of delisting returns into prices."""

import numpy as np
import pandas as pd

from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import BAR_RETURN, GROWTH_ONLY, delisted_rows, last_rows, nanoseconds, symbol_codes
from tradesim.market.settings import DELISTED, DELISTING_RETURN, PRICES

START_PRICE = 100.0  # of a symbol that has only returns, before the first of them


def has_returns(bars: pd.DataFrame) -> bool:
    """Return whether the bars have a column of returns or delisting returns that has yet to be turned into prices."""
    return BAR_RETURN in bars or DELISTING_RETURN in bars


def returns_to_prices(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars with any per-bar returns and delisting returns compounded into their prices.

    The columns that held those returns are dropped.
    """
    if BAR_RETURN in bars:
        bars = _compound_returns(bars, report)
    if DELISTING_RETURN in bars:
        bars = _apply_delisting_returns(bars, report)
    return bars


def _compound_returns(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with their column of per-bar returns compounded into a price series, and then dropped.

    The series becomes the adjusted close if the bars already have prices, and otherwise all four OHLC prices.
    """
    codes = symbol_codes(bars)
    returns = bars[BAR_RETURN]
    is_total_loss = (returns == -1).to_numpy()
    report.refuse_rows(
        "a return is -100% in {rows}, yet the symbol has later rows. Correct it, or remove those.",
        bars,
        is_total_loss & ~last_rows(bars),
    )
    has_only_return = bars[GROWTH_ONLY].notna() if GROWTH_ONLY in bars else np.zeros(len(bars), bool)
    price = bars["close"].mask(has_only_return | is_total_loss)
    previous_price = price.groupby(codes).ffill().groupby(codes).shift()
    # Where a return is missing, the change in price stands in for it.
    growth = (1 + returns).fillna(price / previous_price).fillna(1)
    total_return_index = START_PRICE * growth.groupby(codes).cumprod()

    # Where a price is missing, it moves with the index.
    price_over_index = (price / total_return_index).groupby(codes).ffill().groupby(codes).bfill().fillna(1)
    close = price.fillna(total_return_index * price_over_index)
    columns = {name: bars[name].where(price.notna(), close) for name in PRICES}
    if price.notna().any():
        columns["adj_close"] = total_return_index * price_over_index.groupby(codes).transform("last")
        report.note("the returns are compounded into the adjusted close.")
    else:
        report.note(f"the returns are compounded into closes, from {START_PRICE:g} before each symbol's first row.")
    if is_total_loss.any():
        columns[DELISTED] = pd.Series(is_total_loss | delisted_rows(bars), bars.index)
    return bars.drop(columns=[BAR_RETURN, GROWTH_ONLY], errors="ignore").assign(**columns)


def _apply_delisting_returns(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with each delisting return applied to its symbol's last close, and that bar flagged."""
    codes = symbol_codes(bars)
    returns = bars[DELISTING_RETURN]
    is_last = last_rows(bars)
    # A table of delistings that was joined by symbol repeats the last row's value in each of the symbol's rows.
    last_return = returns.where(is_last).groupby(codes).transform("last")
    is_misplaced = returns.notna() & (returns != 0) & (returns != last_return)
    report.refuse_rows(
        "there is a delisting return in {rows}, yet the symbol has later rows. Remove those, or give them another "
        "symbol if they are a new listing.",
        bars,
        is_misplaced.to_numpy(),
    )
    # A 0 is a delisting without a loss, unless the column is filled with 0 and the symbol lasts to the end.
    times = nanoseconds(bars)
    is_filler = (returns == 0) & returns.groupby(codes).shift().notna() & (times == times.max())
    is_delisted = is_last & returns.notna() & ~is_filler
    bars = bars.drop(columns=DELISTING_RETURN)
    if not is_delisted.any():
        return bars
    report.note_rows("applied the delisting return to the last close in {rows}.", bars, is_delisted.to_numpy())

    growth = (1 + returns).where(is_delisted, 1)
    columns = {}
    for name in bars.columns.intersection(["close", "adj_close"]):
        # The row of a delisting may have no price, and then the previous one is used.
        previous_price = bars[name].groupby(codes).shift()
        columns[name] = bars[name].fillna(previous_price.where(is_delisted)) * growth
    # A bar that has a range is widened to hold its new close. One that has none takes the close for all its prices.
    close = columns["close"]
    has_range = bars["high"] > bars["low"]
    columns["open"] = bars["open"].mask(is_delisted & ~has_range, close)
    columns["high"] = bars["high"].mask(is_delisted, np.maximum(bars["high"], close).where(has_range, close))
    columns["low"] = bars["low"].mask(is_delisted, np.minimum(bars["low"], close).where(has_range, close))
    columns[DELISTED] = is_delisted | delisted_rows(bars)
    return bars.assign(**columns)

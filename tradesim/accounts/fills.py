"""Reads a broker's file of fills."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.accounts.columns import SYMBOL_NAMES, signed_units
from tradesim.accounts.symbols import check_unmatched, match_symbols
from tradesim.errors import notify
from tradesim.market.panel import Panel
from tradesim.market.reading.dated import MISSING_TIME
from tradesim.market.reading.listings import Listing, read_listing
from tradesim.market.settings import ReadSettings

_REQUIRED = {
    "time": """
        timestamp filled_at transaction_time execution_time exec_time fill_time datetime date_time trade_date date
        trade_time time datum
    """,
    "units": "units filled_qty filled_quantity exec_qty executed quantity qty shares size amount anzahl stück",
    "price": """
        price filled_avg_price filled_price fill_price exec_price trade_price t_price avg_price average_price kurs
    """,
}
_OPTIONAL = {
    "symbol": SYMBOL_NAMES,
    "side": "side direction action buy_sell",
    "fee": "fee fees commission commissions comm_fee ib_commission fees_comm trading_fee exec_fee gebühr gebühren",
    "fee_currency": "fee_coin fee_currency fee_asset commission_asset",
    "quote": "quote mid arrival_price",
}
# A number with its currency in one cell, as Binance writes 0.002BTC.
_WITH_CURRENCY = r"^(?P<number>.*?\d)\s*(?P<currency>[A-Z]{2,10})?$"
_MONEY = ("USD", "USDT", "USDC", "EUR", "GBP")


def read_fills(source: Any, panel: Panel, settings: ReadSettings) -> pd.DataFrame:
    """Return the fills of the panel's symbols in a file or a DataFrame, oldest first.

    The columns are `time` in nanoseconds, `symbol`, signed `units`, `price`, the `fee` in money, and `quote`, which is
    the market's price when the order was sent, or NaN.
    """
    listing = read_listing(source, "fills", _REQUIRED, _OPTIONAL, settings)
    report = listing.report
    symbols = _symbols(listing, panel.symbols)
    rows = symbols.index
    units = signed_units(listing, rows, _split_currency(listing, "units")["number"])
    rows = rows[(units != 0).to_numpy()]  # an order that was cancelled
    if rows.empty:
        raise report.error("it has no fills.")
    if "side" not in listing.by_kind and len(rows) > 1 and (units > 0).all():
        report.note("it has no column named side and no negative units, so every fill is taken as a purchase.")

    prices = listing.numbers("price", rows)
    report.refuse_rows("the price is blank in {rows}. Fill it in.", prices, prices.isna().to_numpy())
    times = listing.times(rows)
    report.refuse_rows("the time is missing at {first}. Fill it in.", prices, times.ns == MISSING_TIME)
    fills = pd.DataFrame(
        {
            "time": times.utc(panel.zone).asi8,
            "symbol": symbols[rows],
            "units": units[rows],
            "price": prices,
            "fee": _fees(listing, symbols[rows], prices),
            "quote": listing.numbers("quote", rows) if "quote" in listing.by_kind else np.nan,
        },
        index=rows,
    )
    for notice in report.notices():
        notify(notice)
    return fills.sort_values("time", kind="stable", ignore_index=True)


def _symbols(listing: Listing, known: Sequence[str]) -> pd.Series:
    """Return the bars' symbol for each row that is a fill of one of them. Other rows, such as a total, are left out."""
    report = listing.report
    is_fill = listing.texts("units").str.contains(r"\d").astype(bool)
    is_fill &= ~listing.texts("time").str.match(r"(?i)(grand |sub)?total|sum").astype(bool)
    if "symbol" not in listing.by_kind:
        if len(known) > 1:
            raise report.error("it has no column named symbol, but the bars have several symbols.")
        return pd.Series(known[0], is_fill.index[is_fill], dtype=object)

    names = listing.texts("symbol")
    has_time = listing.texts("time") != ""
    report.refuse_rows(
        "the symbol is missing at {first}. Fill it in.", names, (is_fill & has_time & (names == "")).to_numpy()
    )
    matched = match_symbols(names.unique(), known)
    is_matched = names.isin(matched)
    check_unmatched(list(names[is_fill & ~is_matched].unique()), bool(matched), known, report)
    return names[is_matched & (is_fill | has_time)].map(matched)


def _split_currency(listing: Listing, kind: str) -> pd.DataFrame:
    """Return a column's cells as the text of a `number`, and any `currency` that follows it."""
    cells = listing.by_kind[kind].cells.astype("string")
    parts = cells.str.extract(_WITH_CURRENCY)
    return parts.assign(number=parts["number"].fillna(cells), currency=parts["currency"].fillna(""))


def _fees(listing: Listing, symbols: pd.Series, prices: pd.Series) -> pd.Series:
    """Return what each fill paid in fees, in money. A fee that was taken in the coin that was traded is converted."""
    report = listing.report
    rows = symbols.index
    if "fee" not in listing.by_kind:
        report.note("it has no column named fee, so the fills are taken to have been free.")
        return pd.Series(0.0, rows)

    parts = _split_currency(listing, "fee")
    fees = listing.numbers("fee", rows, parts["number"]).fillna(0.0)
    if (fees <= 0).all() and (fees < 0).any():
        report.note("every fee is negative, so they are taken as money paid, and not as rebates.")
        fees = -fees

    currencies = (listing.texts("fee_currency") if "fee_currency" in listing.by_kind else parts["currency"])[rows]
    pairs = list(zip(symbols.str.upper(), currencies.str.upper(), strict=True))
    is_money = np.array([currency in _MONEY or symbol.endswith(currency) for symbol, currency in pairs])
    is_coin = np.array([symbol.startswith(currency) for symbol, currency in pairs]) & ~is_money
    is_other = ~is_money & ~is_coin & (fees != 0).to_numpy()
    if is_other.any():
        currency = report.quote(currencies, is_other.argmax())
        raise report.error(f"a fee was paid in {currency}. Convert such fees to the currency of the prices.")
    return fees.mask(is_coin, fees * prices)

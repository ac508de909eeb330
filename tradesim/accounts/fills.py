"""Reads a broker's file of fills."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.accounts.columns import (
    SCOPE_NAMES,
    SYMBOL_NAMES,
    check_one_account,
    rows_at_one_level,
    signed_units,
    signs_of,
)
from tradesim.accounts.symbols import check_unmatched, match_symbols
from tradesim.errors import notify
from tradesim.market.panel import Panel
from tradesim.market.reading.dated import MISSING_TIME
from tradesim.market.reading.listings import Listing, TableKind, read_listing, texts_of
from tradesim.market.settings import ReadSettings

_REQUIRED = {
    "time": """
        timestamp filled_at transaction_time execution_time exec_time fill_time datetime date_time trade_date date
        run_date activity_date trade_time time datum
    """,
    "units": "units filled_qty filled_quantity exec_qty executed quantity qty shares size amount anzahl stück",
    "price": """
        price filled_avg_price filled_price fill_price exec_price trade_price t_price avg_price average_price kurs
    """,
}
_OPTIONAL = {
    "symbol": SYMBOL_NAMES,
    "side": "side direction action buy_sell",
    "fee": "fee fees fees_comm trading_fee exec_fee gebühr gebühren",
    "commission": "commission commissions provision",
    "fee_as_cash_flow": "comm_fee ib_commission",  # Interactive Brokers' fees are negative, and its rebates positive.
    "fee_currency": "fee_coin fee_currency fee_asset commission_asset",
    "quote": "quote mid arrival_price",
    **SCOPE_NAMES,
}
_FILLS = TableKind("fills", _REQUIRED, _OPTIONAL, section="Trades")
_FEE_KINDS = ("fee", "commission", "fee_as_cash_flow")
_PLAIN_SIDES = ("buy", "sell", "bought", "sold", "kauf", "verkauf")
_EVENTS = r"(?i)dividend|split"  # The bars have these, so an account's history need not.
# A number with its currency in one cell, as Binance writes 0.002BTC.
_WITH_CURRENCY = r"^(?P<number>.*?\d)\s*(?P<currency>[A-Z]{2,10})?$"
_MONEY = ("USD", "USDT", "USDC", "EUR", "GBP")


def read_fills(source: Any, panel: Panel, settings: ReadSettings) -> pd.DataFrame:
    """Return the fills of the panel's symbols in a file or a DataFrame, oldest first.

    The columns are `time` in nanoseconds, `symbol`, signed `units`, `price`, the `fee` in money, and `quote`, which is
    the market's price when the order was sent, or NaN.
    """
    listing = read_listing(source, _FILLS, settings)
    report = listing.report
    _find_side_by_its_words(listing)
    symbols = _symbols(listing, _trade_rows(listing), panel.symbols)
    rows = symbols.index
    check_one_account(listing, rows)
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


def _find_side_by_its_words(listing: Listing) -> None:
    """If no column is named as the side, take the first other one that says buy or sell. Its name may be "Type"."""
    if "side" in listing.by_kind:
        return
    for column in listing.columns:
        if column not in listing.by_kind.values() and texts_of(column).str.lower().isin(_PLAIN_SIDES).any():
            listing.by_kind["side"] = column
            return


def _trade_rows(listing: Listing) -> pd.Index:
    """Return the rows that may be trades, without totals, repeats, and the dividends and deposits of a history."""
    is_trade = rows_at_one_level(listing, ("execution", "order", "trade"))
    is_trade &= ~listing.texts("time").str.match(r"(?i)(grand |sub)?total|sum").astype(bool)
    if "side" in listing.by_kind:
        sides = listing.texts("side")
        moves_units = listing.texts("units").str.contains(r"[1-9]").astype(bool)
        is_event = sides.str.contains(_EVENTS).astype(bool)
        is_trade &= ~np.isnan(signs_of(sides)) | (moves_units & ~is_event)
    return is_trade.index[is_trade]


def _symbols(listing: Listing, rows: pd.Index, known: Sequence[str]) -> pd.Series:
    """Return the bars' symbol for each of these rows that is a fill of one of them."""
    report = listing.report
    is_fill = listing.texts("units")[rows].str.contains(r"\d").astype(bool)
    if "symbol" not in listing.by_kind:
        if len(known) > 1:
            raise report.error("it has no column named symbol, but the bars have several symbols.")
        return pd.Series(known[0], is_fill.index[is_fill], dtype=object)

    names = listing.texts("symbol")[rows]
    has_time = listing.texts("time")[rows] != ""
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
    """Return what each fill paid in fees and commissions together, in money."""
    kinds = [kind for kind in _FEE_KINDS if kind in listing.by_kind]
    if not kinds:
        listing.report.note("it has no column named fee, so the fills are taken to have been free.")
    return sum((_fees_in(listing, kind, symbols, prices) for kind in kinds), pd.Series(0.0, symbols.index))


def _fees_in(listing: Listing, kind: str, symbols: pd.Series, prices: pd.Series) -> pd.Series:
    """Return one column of fees, in money. A fee that was taken in the coin that was traded is converted."""
    report = listing.report
    rows = symbols.index
    parts = _split_currency(listing, kind)
    fees = listing.numbers(kind, rows, parts["number"]).fillna(0.0)
    if kind == "fee_as_cash_flow":
        fees = -fees
    elif (fees <= 0).all() and (fees < 0).any():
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

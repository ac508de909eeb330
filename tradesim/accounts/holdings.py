"""Reads what a real account holds."""

from collections.abc import Mapping, Sequence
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
from tradesim.market.reading.listings import Listing, TableKind, read_listing
from tradesim.market.settings import ReadSettings

_REQUIRED = {
    "symbol": SYMBOL_NAMES,
    "units": "units quantity qty shares position_amt position contracts size holdings holding anzahl stück",
}
_OPTIONAL = {
    "side": "side direction long_short position_side",
    "trade": "action buy_sell trans_code",
    "held_after": "held_after",
    **SCOPE_NAMES,
}
_HOLDINGS = TableKind("holdings", _REQUIRED, _OPTIONAL, section="Open Positions")
_IF_NONE_MATCH = " If the account holds none of the bars' symbols, give --holdings none (holdings={})."


def read_holdings(source: Any, symbols: Sequence[str], settings: ReadSettings) -> np.ndarray:
    """Return the units held of each of the bars' symbols, which are negative for a short position.

    `source` is a dict or a Series of units by symbol, or a file or a DataFrame with a row for each position.
    """
    if isinstance(source, Mapping | pd.Series):
        texts = [(str(symbol), str(units)) for symbol, units in source.items()]
        source = pd.DataFrame(texts, columns=["symbol", "units"], dtype=object)
    listing = read_listing(source, _HOLDINGS, settings)
    report = listing.report
    _check_lists_positions(listing)

    names = listing.texts("symbol")[rows_at_one_level(listing, ("summary", "lot"))]
    has_number = listing.texts("units")[names.index].str.contains(r"\d").astype(bool)
    report.refuse_rows("the symbol is missing at {first}. Fill it in.", names, (has_number & (names == "")).to_numpy())
    matched = match_symbols(names.unique(), symbols)
    is_matched = names.isin(matched)
    unmatched = list(names[has_number & ~is_matched].unique())
    check_unmatched(unmatched, bool(matched), symbols, report, _IF_NONE_MATCH)
    check_one_account(listing, names.index[is_matched])

    units = signed_units(listing, names.index[is_matched])
    by_symbol = units.groupby(names[is_matched].map(matched).to_numpy())
    report.note_rows("added up a symbol that is listed again, in {rows}.", units, by_symbol.cumcount().to_numpy() > 0)
    for notice in report.notices():
        notify(notice)
    return by_symbol.sum().reindex(list(symbols), fill_value=0.0).to_numpy(np.float64)


def _check_lists_positions(listing: Listing) -> None:
    """Raise an InputError if the table lists trades or orders, which have a symbol and units too."""
    has_trades = "trade" in listing.by_kind and (np.abs(signs_of(listing.texts("trade"))) == 1).any()
    if has_trades or "held_after" in listing.by_kind:
        raise listing.report.error("it lists trades or orders. Give the account's positions, with one row for each.")

"""Reads what a real account holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.accounts.columns import SYMBOL_NAMES, signed_units
from tradesim.accounts.symbols import check_unmatched, match_symbols
from tradesim.errors import notify
from tradesim.market.reading.listings import read_listing
from tradesim.market.settings import ReadSettings

_REQUIRED = {
    "symbol": SYMBOL_NAMES,
    "units": "units quantity qty shares position_amt position contracts size holdings holding anzahl stück",
}
_OPTIONAL = {"side": "side direction long_short position_side"}


def read_holdings(source: Any, symbols: Sequence[str], settings: ReadSettings) -> np.ndarray:
    """Return the units held of each of the bars' symbols, which are negative for a short position.

    `source` is a dict or a Series of units by symbol, or a file or a DataFrame with a row for each position.
    """
    if isinstance(source, Mapping | pd.Series):
        texts = [(str(symbol), str(units)) for symbol, units in source.items()]
        source = pd.DataFrame(texts, columns=["symbol", "units"], dtype=object)
    listing = read_listing(source, "holdings", _REQUIRED, _OPTIONAL, settings)
    report = listing.report

    names = listing.texts("symbol")
    has_number = listing.texts("units").str.contains(r"\d").astype(bool)
    report.refuse_rows("the symbol is missing at {first}. Fill it in.", names, (has_number & (names == "")).to_numpy())
    matched = match_symbols(names.unique(), symbols)
    is_matched = names.isin(matched)
    unmatched = list(names[has_number & ~is_matched].unique())
    check_unmatched(unmatched, bool(matched), symbols, report)

    units = signed_units(listing, names.index[is_matched])
    by_symbol = units.groupby(names[is_matched].map(matched).to_numpy())
    report.note_rows("added up a symbol that is listed again, in {rows}.", units, by_symbol.cumcount().to_numpy() > 0)
    for notice in report.notices():
        notify(notice)
    return by_symbol.sum().reindex(list(symbols), fill_value=0.0).to_numpy(np.float64)

"""Reads the columns that brokers' lists of holdings and of fills have in common."""

import pandas as pd

from tradesim.market.reading.listings import Listing

SYMBOL_NAMES = "symbol ticker financial_instrument instrument pair market contract contracts asset code security"

_POSITIVE_SIDES = r"b|bot|bought|buy.*|long|open long|close short|cover|you bought.*|kauf"
_NEGATIVE_SIDES = r"s|sld|sold|sell.*|short.*|open short|close long|you sold.*|verkauf"
_NO_SIDES = r"|both|none|net"


def signed_units(listing: Listing, rows: pd.Index, cells: pd.Series | None = None) -> pd.Series:
    """Return the units in these rows, as negative numbers where a column of sides says "sell" or "short".

    `cells`, if given, are parsed in place of the column of units.
    """
    report = listing.report
    units = listing.numbers("units", rows, cells)
    name = listing.by_kind["units"].name
    report.refuse_rows(f"{name} is blank in {{rows}}. Fill it in.", units, units.isna().to_numpy())
    if "side" not in listing.by_kind:
        return units

    sides = listing.texts("side")[rows].astype("str").str.lower().str.replace("_", " ")
    is_positive = sides.str.fullmatch(_POSITIVE_SIDES).to_numpy(bool)
    is_negative = sides.str.fullmatch(_NEGATIVE_SIDES).to_numpy(bool)
    is_unknown = ~(is_positive | is_negative | sides.str.fullmatch(_NO_SIDES).to_numpy(bool))
    if is_unknown.any():
        cell = report.quote(listing.by_kind["side"].cells[rows], is_unknown.argmax())
        raise report.error(f"the side is {cell}. Write buy, sell, long or short.")
    message = f"the side is buy or long, but {name} is negative, in {{rows}}. Correct one of them."
    report.refuse_rows(message, units, is_positive & (units < 0).to_numpy())
    return units.mask(is_negative, -units.abs())

"""Reads the columns that brokers' lists of holdings and of fills have in common."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.listings import Listing

SYMBOL_NAMES = "symbol ticker financial_instrument instrument pair market contract contracts asset code security"
# The optional columns that say whose a row is, and whether it sums up other rows.
SCOPE_NAMES = {
    "account": "account_number account_id client_account_id account",
    "level": "level_of_detail data_discriminator",
}

_POSITIVE_SIDES = r"b|bot|bought|buy.*|long|open long|close short|cover|you bought.*|reinvest(ment.*| shares)|kauf"
_NEGATIVE_SIDES = r"s|sld|sold|sell.*|short.*|open short|close long|you sold.*|verkauf"
_NO_SIDES = r"|both|none|net"


def rows_at_one_level(listing: Listing, levels: Sequence[str]) -> pd.Series:
    """Return whether each row is at the first of these levels of detail that the table has.

    Interactive Brokers lists a position again as its lots, and an order again as its executions.
    """
    if "level" in listing.by_kind:
        row_levels = listing.texts("level").str.lower()
        for level in levels:
            if (row_levels == level).any():
                return row_levels == level
    return pd.Series(True, listing.by_kind["units"].cells.index)


def check_one_account(listing: Listing, rows: pd.Index) -> None:
    """Raise an InputError if these rows belong to several accounts, as in an export of all that a person has."""
    if "account" not in listing.by_kind:
        return
    accounts = [account for account in listing.texts("account")[rows].unique() if account]
    if len(accounts) > 1:
        raise listing.report.error(
            f"it lists {len(accounts)} accounts ({format_list(accounts, 4)}). Keep the rows of one or, to add them "
            f"up, remove the column {listing.by_kind['account'].name}."
        )


def signs_of(sides: pd.Series) -> np.ndarray:
    """Return 1 for each text that means buy or long, −1 for sell or short, 0 for no side, and NaN for any other."""
    sides = sides.astype("str").str.lower().str.replace("_", " ")
    matches = [sides.str.fullmatch(words).to_numpy(bool) for words in (_POSITIVE_SIDES, _NEGATIVE_SIDES, _NO_SIDES)]
    return np.select(matches, [1.0, -1.0, 0.0], np.nan)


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

    signs = signs_of(listing.texts("side")[rows])
    is_unknown = np.isnan(signs)
    if is_unknown.any():
        cell = report.quote(listing.by_kind["side"].cells[rows], is_unknown.argmax())
        raise report.error(f"the side is {cell}. Write buy, sell, long or short, or remove the row.")
    message = f"the side is buy or long, but {name} is negative, in {{rows}}. Correct one of them."
    report.refuse_rows(message, units, (signs > 0) & (units < 0).to_numpy())
    return units.mask(signs < 0, -units.abs())

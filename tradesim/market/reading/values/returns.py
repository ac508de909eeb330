"""Parses columns of returns into fractions."""

import numpy as np
import pandas as pd

from tradesim.market.reading.columns.column import Column
from tradesim.market.reading.notation.numbers import parse_numbers
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.values.prices import refuse_unreadable
from tradesim.market.settings import RETURN_ROLES, RETURNS, ReadSettings

# The codes for a missing return, by unit. Ken French's library writes the first two, and CRSP writes the others.
MISSING_CODES = {"percent": (-99.99, -999), "fraction": (-99.99, -999, -44, -55, -66, -77, -88, -99)}
MAX_USUAL_RETURN = 0.5  # a median size above this shows percentages,
MIN_RETURNS_TO_JUDGE = 10  # if there are this many returns


def read_returns(
    assigned: dict[str, Column], decimal_mark: str, settings: ReadSettings, report: ReadReport
) -> dict[str, pd.Series]:
    """Parse a table's columns of bar returns and delisting returns into fractions, with NaN where a value is missing.

    `assigned` maps each standard column name to the table's column for it, and the result has the same names as keys.
    """
    unit = settings.returns or "fraction"
    returns = {
        role: _read_fractions(assigned[role].cells, unit, decimal_mark, report)
        for role in RETURN_ROLES
        if role in assigned
    }
    if RETURNS in returns and unit == "fraction":
        sizes = returns[RETURNS].dropna().abs()
        if len(sizes) >= MIN_RETURNS_TO_JUDGE and sizes.median() > MAX_USUAL_RETURN:
            raise report.error(
                f"the usual return is {sizes.median():.3g}, which is too large for a fraction. "
                "If these are percentages, give --returns percent. If they are prices, leave --returns out."
            )
    return returns


def _read_fractions(cells: pd.Series, unit: str, decimal_mark: str, report: ReadReport) -> pd.Series:
    """Return a column of returns, whose `unit` is "fraction" or "percent", as fractions. Raise if one is impossible."""
    values, unreadable = parse_numbers(cells, decimal_mark)
    if unreadable.any():
        # A letter stands for a missing return. Text with digits in it is a mistyped number.
        unreadable[unreadable] = cells[unreadable].astype("str").str.contains(r"\d").to_numpy(bool)
        refuse_unreadable(cells, unreadable, "the return", report)
    values = values.mask(values.isin(MISSING_CODES[unit]))
    if unit == "percent":
        # A cell with a percent sign was divided by 100 when it was parsed.
        is_text = cells.dtype.kind not in "fiu"
        has_percent_sign = is_text and cells.astype("str").str.contains("%", na=False).to_numpy(bool)
        values = values / np.where(has_percent_sign, 1, 100)
    cure = "If these are percentages, give --returns percent." if unit == "fraction" else "Correct it."
    is_impossible = ((values < -1) | np.isinf(values)).to_numpy()
    report.refuse_rows(f"a return is infinite or below -100% in {{rows}}. {cure}", cells, is_impossible)
    return values

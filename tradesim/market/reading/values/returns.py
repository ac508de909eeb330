"""Columns of returns, as fractions."""

import numpy as np
import pandas as pd

from tradesim.market.reading.columns.column import Column
from tradesim.market.reading.notation.numbers import parse_numbers
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.values.prices import refuse_text
from tradesim.market.settings import RETURN_ROLES, RETURNS, ReadSettings

# Ken French's library writes the first two for a missing return, and CRSP writes the others.
MISSING_CODES = {"percent": (-99.99, -999), "fraction": (-99.99, -999, -44, -55, -66, -77, -88, -99)}
MAX_USUAL_RETURN = 0.5  # a median size above this shows percentages


def read_returns(
    sure: dict[str, Column], mark: str, settings: ReadSettings, report: ReadReport
) -> dict[str, pd.Series]:
    """Return each column of returns by its role, with NaN where a return is missing."""
    unit = settings.returns or "fraction"
    columns = {role: _fractions(sure[role], unit, mark, report) for role in RETURN_ROLES if role in sure}
    if RETURNS in columns and unit == "fraction":
        sizes = columns[RETURNS].dropna().abs()
        if len(sizes) >= 10 and sizes.median() > MAX_USUAL_RETURN:
            raise report.error(
                f"the usual return is {sizes.median():.3g}, which is too large for a fraction. "
                "If these are percentages, give --returns percent. If they are prices, leave --returns out."
            )
    return columns


def _fractions(column: Column, unit: str, mark: str, report: ReadReport) -> pd.Series:
    cells = column.cells
    values, unreadable = parse_numbers(cells, mark)
    if unreadable.any():
        # A letter stands for a missing return. Text with digits in it is a number gone wrong.
        unreadable[unreadable] = cells[unreadable].astype("str").str.contains(r"\d").to_numpy(bool)
        refuse_text(cells, unreadable, "the return", report)
    values = values.mask(values.isin(MISSING_CODES[unit]))
    if unit == "percent":
        # A cell with a percent sign has been divided already.
        has_sign = cells.dtype.kind not in "fiu" and cells.astype("str").str.contains("%", na=False).to_numpy(bool)
        values = values / np.where(has_sign, 1, 100)
    cure = "If these are percentages, give --returns percent." if unit == "fraction" else "Correct it."
    impossible = ((values < -1) | np.isinf(values)).to_numpy()
    report.refuse(f"a return is infinite or below -100% in {{rows}}. {cure}", cells, impossible)
    return values

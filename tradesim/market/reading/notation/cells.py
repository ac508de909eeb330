"""Samples a column's cells, and converts columns between pandas, Arrow and NumPy."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa

MISSING_TEXTS = (  # in lower case
    "", "null", "nan", "na", "n/a", "#n/a", "#n/a n/a", "#nv", "<na>", "none", "nil", "nat", "nd", "\\n",
    "-", "--", "–", "—", ".", "?",
)  # fmt: skip
SAMPLE_ROWS = 2_000
EXAMPLE_ROWS = 30


def is_numeric(cells: pd.Series) -> bool:
    """Return whether a column's type is a number or a boolean, as opposed to text that may hold numbers."""
    return cells.dtype.kind in "iufb" or pd.api.types.is_numeric_dtype(cells.dtype)


def to_arrow_text(cells: pd.Series) -> pa.ChunkedArray:
    """Return a column's cells as an Arrow array of strings."""
    is_arrow_text = isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "U"
    text = pa.array(cells if is_arrow_text else cells.astype("str"))
    return text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text])


def to_numpy(values: pa.ChunkedArray, dtype: type) -> np.ndarray:
    """Return an Arrow array as a writable NumPy array of this type, with NaN for each null."""
    return np.require(values.to_numpy(), dtype, "W")


def sample_rows(cells: pd.Series, rows: int = SAMPLE_ROWS) -> pd.Series:
    """Return at most `rows` cells of a column, in three unbroken runs from its start, its middle and its end."""
    if len(cells) <= rows:
        return cells
    run = rows // 3
    starts = (0, len(cells) // 2, len(cells) - run)
    return pd.concat([cells.iloc[start : start + run] for start in starts])


def example_texts(cells: pd.Series) -> list[str]:
    """Return a few of a column's cells as stripped text, leaving out blanks and marks such as "n/a" where it can."""
    texts = [str(value).strip() for value in sample_rows(cells, EXAMPLE_ROWS).dropna().tolist()]
    present = [text for text in texts if text.lower() not in MISSING_TEXTS]
    return present or [str(value).strip() for value in cells.dropna().iloc[:EXAMPLE_ROWS].tolist()]


def true_for_most(test: Callable[[str], object], texts: list[str]) -> bool:
    """Return whether more than half of the texts pass the test."""
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)

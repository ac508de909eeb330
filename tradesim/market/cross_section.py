"""Features that compare a symbol with the others that have a bar at the same time."""

import numpy as np
import pandas as pd

from tradesim.market.feature_names import RANK
from tradesim.market.pool import Pool


def compared(name: str, pool: Pool, values: np.ndarray) -> np.ndarray:
    """Each row's rank from −1 to 1, or its distance from the mean. A row that is NaN takes no part, and gets 0."""
    table = pool.calendar.table(pool, values)
    counts = np.count_nonzero(~np.isnan(table), axis=1, keepdims=True).clip(min=1)
    if name.startswith(RANK):
        table = (2 * pd.DataFrame(table, copy=False).rank(axis=1).to_numpy() - 1) / counts - 1
    else:
        table = table - np.nansum(table, axis=1, keepdims=True) / counts
    return np.nan_to_num(pool.calendar.by_row(pool, table))

"""Features that compare a symbol with the others that have a bar at the same time."""

import numpy as np
import pandas as pd

from tradesim.market.feature_names import RANK
from tradesim.market.panel import Panel


def compared(name: str, panel: Panel, values: np.ndarray) -> np.ndarray:
    """Each row's rank from −1 to 1, or its distance from the mean. A row that is NaN takes no part, and gets 0."""
    table = panel.calendar.table(panel, values)
    counts = np.count_nonzero(~np.isnan(table), axis=1, keepdims=True).clip(min=1)
    if name.startswith(RANK):
        table = (2 * pd.DataFrame(table, copy=False).rank(axis=1).to_numpy() - 1) / counts - 1
    else:
        table = table - np.nansum(table, axis=1, keepdims=True) / counts
    return np.nan_to_num(panel.calendar.by_row(panel, table))


def hedged(panel: Panel, *names: str) -> list[np.ndarray]:
    """These prices over an equally weighted index of the closes: what a position that is hedged with the rest earns."""
    close, slots = panel.column("close"), panel.calendar.time_indices
    with np.errstate(all="ignore"):
        moves = np.log(close / np.roll(close, 1))
    moves[panel.bounds[:-1]] = np.nan
    known = np.isfinite(moves)
    count = np.bincount(slots, known).clip(min=1)
    index = np.exp((np.bincount(slots, np.where(known, moves, 0)) / count).cumsum())
    return [panel.column(name) / (index[slots] if name == "close" else np.r_[1, index][slots]) for name in names]

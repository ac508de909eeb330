"""Counts how many independent bars several symbols' bars are worth."""

import numpy as np
import pandas as pd
from scipy import sparse

from tradesim.market.panel import Panel
from tradesim.market.periods import Period


def independent_bars(panel: Panel, period: Period) -> int:
    """Return the number of one symbol's bars that would tell as much about a signal as these do.

    The evidence for a signal is a sum of feature × next return. Where two symbols' returns have a correlation of r, so
    do their features, and those products have r². So each symbol's bars are divided by 1 + Σr² over the others.
    """
    rows = [panel.rows(symbol, period) for symbol in range(len(panel.symbols))]
    counts = np.array([len(each) for each in rows])
    symbols = np.repeat(np.arange(len(rows)), counts)
    every_row = np.concatenate([np.arange(each.start, each.stop) for each in rows])

    # Ranks, so that a few jumps do not set the correlation.
    moves = pd.Series(panel.column("close")[every_row]).groupby(symbols).pct_change(fill_method=None)
    ranks = moves.groupby(symbols).rank()
    scores = ((ranks - ranks.groupby(symbols).transform("mean")) / ranks.groupby(symbols).transform("std")).fillna(0)

    places = pd.factorize(panel.aligned_times[every_row])[0], symbols
    shape = len(every_row), len(rows)
    table = sparse.csr_array((scores.to_numpy(), places), shape)
    present = sparse.csr_array((np.ones(len(every_row)), places), shape)
    products = (table.T @ table).toarray()
    shared_bars = (present.T @ present).toarray()

    # Each is r² times the bars that two symbols share. Chance alone makes that 1, which is taken off.
    repeated = products**2 / shared_bars.clip(min=1) - (shared_bars > 0)
    np.fill_diagonal(repeated, 0)
    copies = 1 + repeated.sum(axis=1).clip(min=0) / counts.clip(min=1)
    return round(float((counts / copies).sum()))

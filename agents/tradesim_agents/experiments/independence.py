"""Counts how many independent bars the bars of several correlated symbols amount to."""

import numpy as np
import pandas as pd
from scipy import sparse

from tradesim.market import Panel, Period


def independent_bars(panel: Panel, period: Period) -> int:
    """Return the effective sample size of the panel's bars in this period, allowing for correlated symbols.

    The evidence for a signal is a sum of feature × next return. If two symbols' returns have a correlation of r, their
    features are assumed to as well, so those products have a correlation of r². Each symbol's bar count is therefore
    divided by 1 + Σr², summed over the other symbols.
    """
    ranges = [panel.rows(symbol, period) for symbol in range(len(panel.symbols))]
    bar_counts = np.array([len(each) for each in ranges])
    rows = np.concatenate([np.arange(each.start, each.stop) for each in ranges])
    symbols = np.repeat(np.arange(len(ranges)), bar_counts)
    time_indices, _ = pd.factorize(panel.aligned_times[rows])

    shape = (len(rows), len(ranges))  # times by symbols; there are no more times than rows
    ranks = _standardised_return_ranks(panel.column("close")[rows], symbols)
    rank_table = sparse.csr_array((ranks, (time_indices, symbols)), shape)
    has_bar = sparse.csr_array((np.ones(len(rows)), (time_indices, symbols)), shape)
    products = (rank_table.T @ rank_table).toarray()
    shared_bars = (has_bar.T @ has_bar).toarray()

    # Each is r² times the bars that two symbols share. Chance alone makes that 1, which is taken off.
    repeated_bars = products**2 / shared_bars.clip(min=1) - (shared_bars > 0)
    np.fill_diagonal(repeated_bars, 0)
    redundancy = 1 + repeated_bars.sum(axis=1).clip(min=0) / bar_counts.clip(min=1)
    return round(float((bar_counts / redundancy).sum()))


def _standardised_return_ranks(closes: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """Return each bar's rank among its symbol's returns, as a z-score, so that a few jumps do not set a correlation."""
    returns = pd.Series(closes).groupby(symbols).pct_change(fill_method=None)
    ranks = returns.groupby(symbols).rank()
    by_symbol = ranks.groupby(symbols)
    return ((ranks - by_symbol.transform("mean")) / by_symbol.transform("std")).fillna(0).to_numpy()

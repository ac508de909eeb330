"""Averages the separate accounts of several symbols into one equal-weight series on a common time axis."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from tradesim.backtesting.record import Record


class CombinedAccounts:
    """Averages the series of several accounts, whose bars may fall at different times, over all of their times."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._count = len(records)
        self.times = records[0].times  # of the total, in nanoseconds
        if self._count > 1:
            aligned_times = records[0].simulation.panel.aligned_times
            self._account_times = [aligned_times[record.rows.start : record.rows.stop] for record in records]
            # The total must start before anything is traded, so an account's first two bars cannot share a time.
            if any(times[0] == times[1] for times in self._account_times):
                self._account_times = [record.times for record in records]
            self.times = np.sort(pd.unique(np.concatenate(self._account_times)))

    def level(self, curves: Iterable[np.ndarray]) -> np.ndarray:
        """Return the mean across accounts of a curve such as equity, at each time in `self.times`.

        Each account's curve is extended with its first value before its first bar, and its last value after its last
        bar.
        """
        if self._count == 1:
            return next(iter(curves))
        total = np.zeros(len(self.times))
        for curve, times in zip(curves, self._account_times, strict=True):
            latest = np.maximum(times.searchsorted(self.times, "right") - 1, 0)
            total += curve[latest]
        return total / self._count

    def flow(self, amounts: Iterable[np.ndarray]) -> np.ndarray:
        """Return the mean across accounts of a per-bar amount such as a reward, for each interval of `self.times`."""
        if self._count == 1:
            return next(iter(amounts))
        total = np.zeros(len(self.times) - 1)
        for amount, times in zip(amounts, self._account_times, strict=True):
            steps = self.times.searchsorted(times[:-1]).clip(max=len(total) - 1)
            total += np.bincount(steps, amount, len(total))
        return total / self._count

    def equity(self, records: Sequence[Record]) -> np.ndarray:
        """Return the mean equity curve of `records`, which must cover the same bars as the constructor's records."""
        return self.level(record.equity for record in records)

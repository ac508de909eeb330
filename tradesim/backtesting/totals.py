"""Several symbols' accounts as one: their mean, bar by bar."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from tradesim.backtesting.episode import Episode


class CombinedAccounts:
    def __init__(self, replays: Sequence[Episode]) -> None:
        self.replays, self.times = replays, replays[0].times
        if len(replays) > 1:
            clock = replays[0].simulation.panel.aligned_times
            self._clocks = [clock[replay.rows.start : replay.rows.stop] for replay in replays]
            if any(times[0] == times[1] for times in self._clocks):  # the total must start before anything is traded
                self._clocks = [replay.times for replay in replays]
            self.times = np.sort(pd.unique(np.concatenate(self._clocks)))

    def level(self, curves: Iterable[np.ndarray]) -> np.ndarray:
        """Of a value at each close. A symbol waits at its first before its first bar, and keeps its last after."""
        if len(self.replays) == 1:
            return next(iter(curves))
        rows = (np.maximum(clock.searchsorted(self.times, "right") - 1, 0) for clock in self._clocks)
        return np.divide(
            sum(curve[symbol_rows] for curve, symbol_rows in zip(curves, rows, strict=True)), len(self.replays)
        )

    def flow(self, amounts: Iterable[np.ndarray]) -> np.ndarray:
        """Of an amount at each close but the last."""
        if len(self.replays) == 1:
            return next(iter(amounts))
        count = len(self.times) - 1
        rows = (self.times.searchsorted(clock[:-1]).clip(max=count - 1) for clock in self._clocks)
        spread = (np.bincount(symbol_rows, amount, count) for amount, symbol_rows in zip(amounts, rows, strict=True))
        return np.divide(sum(spread), len(self.replays))

    def equity(self, replays: Sequence[Episode]) -> np.ndarray:
        """Of any replays of the same bars."""
        return self.level(replay.tape.equity for replay in replays)

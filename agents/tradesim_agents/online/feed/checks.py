"""The reader's checks, for bars that arrive a few at a time.

New bars are judged together with those that were taken before them, so a restart changes nothing. A bar that has been
taken is never changed. Where a backtest would refuse the bars, the session stops before it trades them.
"""

import time

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.reading.bars.dividends import refuse_dividends
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.jumps import MIN_JUMP
from tradesim.market.reading.bars.rates import FUNDING, MAX_PLAUSIBLE_RATE
from tradesim.market.reading.growing import FeedReport, checked_after
from tradesim.market.reading.schema import FINAL_ZERO, MISSTATED, UNDECIDED, nanoseconds
from tradesim.market.settings import PRICES, SPLIT
from tradesim_agents.online.book.history import CLOSE, HIGH, LOW, History, Series, total_losses
from tradesim_agents.online.feed.faults import Faults
from tradesim_agents.online.settings import OnlineSettings

RECENT_BARS = 1_000  # that new bars are compared with
LIVE_NS = 7 * DAY_NS  # a bar that closed this recently has its prices as traded, whatever a vendor does to older ones
SILENT_NS = 7 * DAY_NS  # a symbol that sends nothing for this long after a close of 0 has ended


class FeedChecks:
    def __init__(self, history: History, bar_ns: int, settings: OnlineSettings, faults: Faults) -> None:
        self.history = history
        self.bar_ns = bar_ns
        self.settings = settings
        self.faults = faults
        self.trusted = set[str](settings.trust or ())
        self.zeros: dict[str, int] = {}  # the time of each symbol's latest close of 0, which was not traded
        self.latest = {name: int(series.times[-1]) for name, series in history.series.items()}

    def arrived(self, bars: pd.DataFrame) -> pd.DataFrame:
        """Refuse doubtful dividends in these read bars, and return the bars without their doubtful closes of 0."""
        if column_for(bars, "funding_hours"):  # the history does not keep this column
            self.trusted.add("funding")
        if UNDECIDED in bars:
            self._refuse_dividends(bars)
        if FINAL_ZERO not in bars:
            return bars
        zero = (bars[FINAL_ZERO] == 1).to_numpy()
        for name, time_ns in zip(bars["symbol"][zero], nanoseconds(bars)[zero].tolist(), strict=True):
            if self._is_wanted(name, time_ns):
                self.zeros[name] = time_ns
                self.faults.add("malformed", 1, f"Skipped the bar of {name} at {stamp(time_ns)}, whose close is 0.")
        return bars[~zero]

    def admitted(self, name: str, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a symbol's next bars as a backtest would repair them, or refuse them as it would."""
        if not len(times):
            return times, values
        known = self.history.series.get(name) or Series(values.shape[1])
        count = min(known.count, RECENT_BARS)
        all_times = np.r_[known.times[-RECENT_BARS:], times]
        all_values = np.r_[known.values[-RECENT_BARS:], values]
        if (lost := total_losses(all_values)).any():
            stop = int(lost.argmax()) + 1
            if all_values[stop:, CLOSE].any():
                raise InputError(
                    f"{name} was a total loss at {stamp(all_times[stop - 1])}, and has prices again. "
                    "If it is a new listing, give the later rows another symbol."
                )
            all_times, all_values = all_times[:stop], all_values[:stop]
        if self._is_unusual(all_values, count):
            self._repair(name, all_times, all_values, count)
        self.latest[name] = int(all_times[-1])
        return all_times[count:], all_values[count:]

    def refuse_final_zeros(self, ended: bool = False) -> None:
        """Refuse a close of 0 that no price has followed, once its symbol has long been silent or the feed ends."""
        zeros = {name: time_ns for name, time_ns in self.zeros.items() if time_ns > self.latest.get(name, time_ns)}
        if not zeros:
            return
        now = max(self.latest.values())
        is_holiday = len(zeros) > 1 and min(zeros.values()) > now
        for name, time_ns in zeros.items():
            if (ended and not is_holiday) or now - time_ns > SILENT_NS + self.bar_ns:
                raise InputError(
                    f"The last bar of {name}, at {stamp(time_ns)}, closes at 0, which could be a total loss or a "
                    "missing price. If it is a loss, give --trust zeros. If not, remove that row."
                )

    def _is_wanted(self, name: str, time_ns: int) -> bool:
        """Return whether a bar at this time is yet to be traded."""
        end = Period.from_settings(self.settings).local(self.history.zones.get(name)).end
        return self.latest.get(name, Period.start) < time_ns <= end

    def _refuse_dividends(self, bars: pd.DataFrame) -> None:
        bars = bars.reset_index(drop=True)
        bars = bars[(bars[UNDECIDED] == 1) | (bars[MISSTATED] == 1)]
        times = nanoseconds(bars)
        wanted = np.array(list(map(self._is_wanted, bars["symbol"], times.tolist())), bool)
        is_live = np.abs(times - time.time_ns()) < LIVE_NS + self.bar_ns
        misstated = wanted & (bars[MISSTATED] == 1).to_numpy()
        refuse_dividends(bars, "the dividend", misstated, wanted & ~is_live, FeedReport(bars, self.trusted))

    def _is_unusual(self, values: np.ndarray, known: int) -> bool:
        """Return whether the rows after the `known` ones have anything for the checks to judge. This test is quick."""
        new = values[known:]
        before = np.r_[values[:1, CLOSE], values[:-1, CLOSE]][known:]
        funding, rate = (new[:, self.history.columns.index(name)] for name in (FUNDING, self.settings.rate_column))
        jumps = np.maximum(new[:, HIGH], before) > MIN_JUMP * np.minimum(new[:, LOW], before)
        return bool((jumps | (np.abs(funding) > 0) | (np.abs(rate) >= MAX_PLAUSIBLE_RATE)).any())

    def _repair(self, name: str, times: np.ndarray, values: np.ndarray, known: int) -> None:
        """Check the rows after the `known` ones, and write their repairs into `values`."""
        bars = self.history.bars_of(name, times, values)
        report = FeedReport(bars, self.trusted)
        bars = checked_after(bars, known, self.settings, report)
        for column in bars.columns.intersection([*PRICES, SPLIT]):
            values[known:, self.history.columns.index(column)] = bars[column].to_numpy()[known:]
        for notice in report.notices():
            self.faults.tell(notice)

"""Moves a feed's timestamps from each bar's close to its open."""

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.bars.stamps import are_stamped_at_close, open_times, round_up_closes
from tradesim.market.reading.schema import (
    CONVERTED,
    LIKELY_CLOSE,
    STAMPS,
    nanoseconds,
    symbol_codes,
    utc_times,
    zones_by_symbol,
)
from tradesim.market.settings import ReadSettings

RECENT_BARS = 30  # of each symbol are remembered, since a bar's open depends on the closes before it


class FeedStamps:
    """Moves a feed's timestamps from each bar's close to its open, if the `stamps` setting asks for that.

    It is given the bars' length in nanoseconds, since a single bar does not show it.
    """

    def __init__(self, settings: ReadSettings, length_ns: int) -> None:
        self.settings = settings
        self.length_ns = length_ns
        self._recent_closes: dict[str, np.ndarray] = {}  # the times of each symbol's latest closes

    def at_open(self, bars: pd.DataFrame) -> pd.DataFrame:
        """Return these newly arrived bars in the same order, with each timestamp at its bar's open."""
        if bars.attrs.get(STAMPS) == CONVERTED:
            return bars
        if self.settings.stamps is None:
            self._refuse_likely_closes(bars)
        if self.settings.stamps != "close":
            return bars
        times = round_up_closes(nanoseconds(bars)).copy()
        zones = zones_by_symbol(bars)
        for symbol, rows in bars.groupby("symbol", observed=True).indices.items():
            closes = np.union1d(self._recent_closes.get(symbol, times[:0]), times[rows])
            opens = open_times(closes, self.length_ns, zones[symbol], self.settings)
            times[rows] = opens[closes.searchsorted(times[rows])]
            self._recent_closes[symbol] = closes[-RECENT_BARS:]
        return bars.assign(timestamp=utc_times(times, bars.index))

    def _refuse_likely_closes(self, bars: pd.DataFrame) -> None:
        """Raise an error that asks for the `stamps` setting if these bars seem to be stamped at their close.

        They are not converted automatically, because a feed's next batch might be judged differently.
        """
        if not getattr(self.settings, "has_hours", False):
            return
        sorted_bars = bars.take(np.lexsort((nanoseconds(bars), symbol_codes(bars))))
        layout_suggests_closes = bars.attrs.get(STAMPS) == LIKELY_CLOSE
        if are_stamped_at_close(sorted_bars, self.settings, layout_suggests_closes):
            raise InputError("The feed's times seem to mark each bar's close. Give --stamps close or --stamps open.")

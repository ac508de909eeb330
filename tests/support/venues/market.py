"""A symbol's bars, as a venue knows them at the time on its clock."""

from bisect import bisect_left, bisect_right
from decimal import Decimal

import numpy as np
import pandas as pd

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
NEW_YORK = "America/New_York"
LATE_TRADES_MS = 1000  # A bar that closed less than this long ago still lacks its last trades.


def _ms(times):
    return pd.DatetimeIndex(times).as_unit("ms").asi8


def _events(bars, times_ms, names, nothing):
    """Return (time, value) for each bar that has a value in one of the named columns."""
    columns = [bars[name].to_numpy(float) for name in names if name in bars]
    return [
        (times_ms[row], float(values[row]))
        for values in columns
        for row in np.flatnonzero(~np.isnan(values) & ~np.isin(values, nothing))
    ]


class Listing:
    """One symbol's bars, events and trading rules. Prices are as traded, and times are in milliseconds.

    With a `zone` it is a stock. Its daily bars then start at local midnight, and trade from 09:30 to 16:00.
    """

    def __init__(self, bars, clock, length_ms, zone, lot, min_notional):
        self.clock = clock
        self.length_ms = length_ms
        self.zone = zone
        self.lot = Decimal(str(lot))
        self.min_notional = min_notional
        self.max_units = Decimal(10**9)  # of one market order
        self.shortable = True
        self.fractionable = True
        self.kept_bars = None  # If set, the venue serves only this many of the latest bars.

        bars = bars.sort_values("timestamp")
        times = pd.DatetimeIndex(pd.to_datetime(bars["timestamp"], utc=True))
        opens_ms = _ms(times)
        closes_ms = opens_ms + length_ms
        if zone and length_ms == DAY_MS:
            is_dated_in_utc = (times == times.normalize()).all()
            dates = (times if is_dated_in_utc else times.tz_convert(zone)).tz_localize(None).normalize()
            times = dates.tz_localize(zone)
            opens_ms = _ms((dates + pd.Timedelta("9h30min")).tz_localize(zone))
            closes_ms = _ms((dates + pd.Timedelta("16h")).tz_localize(zone))
        self.times = _ms(times).tolist()
        self.opens = opens_ms.tolist()
        self.closes = closes_ms.tolist()
        self.values = bars[["open", "high", "low", "close", "volume"]].to_numpy(float).tolist()
        self.funding = _events(bars, self.times, ["funding_rate"], [0])
        self.dividends = _events(bars, self.opens, ["dividend", "event_dividend"], [0])
        self.capital_gains = _events(bars, self.opens, ["capital_gain"], [0])
        self.splits = _events(bars, self.opens, ["split", "event_split"], [0, 1])

    def begun(self):
        """Return how many bars have opened."""
        return bisect_right(self.opens, self.clock.ms)

    def rows(self, start_ms=0, end_ms=2**62):
        """Return the positions of the bars that have opened and whose times are from `start_ms` to `end_ms`."""
        begun = self.begun()
        oldest = 0 if self.kept_bars is None else begun - self.kept_bars
        return range(max(bisect_left(self.times, start_ms), oldest), min(bisect_right(self.times, end_ms), begun))

    def bar(self, row):
        """Return a bar's open, high, low, close and volume. One that is not final shows only its first trade."""
        values = self.values[row]
        if self.clock.ms < self.closes[row] + LATE_TRADES_MS:
            return [*[values[0]] * 4, values[4] / 10]
        return values

    def price(self, at_ms=None):
        """Return the open of the bar that is forming, or the last close if there is none."""
        at_ms = self.clock.ms if at_ms is None else at_ms
        row = max(bisect_right(self.opens, at_ms) - 1, 0)
        return self.values[row][0 if at_ms < self.closes[row] else 3]

    def next_trading_ms(self, at_ms):
        """Return the first moment from `at_ms` on at which the symbol trades, or None if there is none."""
        row = bisect_right(self.closes, at_ms)
        return max(self.opens[row], at_ms) if row < len(self.opens) else None

    def funding_between(self, start_ms, end_ms):
        """Return (time, rate) for the payments that have been made from `start_ms` to `end_ms`."""
        first = bisect_left(self.funding, (start_ms, -np.inf))
        return self.funding[first : bisect_right(self.funding, (min(end_ms, self.clock.ms), np.inf))]

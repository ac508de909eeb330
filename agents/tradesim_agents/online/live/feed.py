"""Asks a venue for each symbol's bars as they close."""

from collections.abc import Mapping, Sequence

import pandas as pd

from tradesim.errors import notify
from tradesim.market import MINUTE_NS, SECOND_NS, FeedFaults, Period, ReadSettings, read_arrivals, stamp
from tradesim.venues import Source, VenueError, venue_errors
from tradesim_agents.online.live.brokers.base import current_session

# Bars close on the half hour or more often. A bar that has not come is asked for less and less often after that.
CLOSES_EVERY_NS = 30 * MINUTE_NS
PATIENCE = 4  # the time since a bar could have closed, over the time between requests
_UNKNOWN_SYMBOL_KINDS = ("BadSymbol", "BadRequest")  # ccxt's names for Binance's refusal, and for Bybit's


class VenueFeed:
    """A feed of a venue's final bars. `last_times` has, for each symbol, the time after which its bars are wanted."""

    def __init__(self, source: Source, last_times: Mapping[str, int], settings: ReadSettings) -> None:
        self.bar_ns = source.length_ns
        self.faults = FeedFaults()
        self.arrivals = 0  # how many times bars have come
        self.pause_ns = MINUTE_NS  # after which it is worth polling again
        self._source = source
        self._settle_ns = int(source.settle_s * SECOND_NS)
        self._last_times = dict(last_times)
        self._settings = settings
        self._polled_at = 0
        self._tables: dict[str, pd.DataFrame] = {}  # of the poll in progress
        self._began_at = 0  # that poll

    def poll(self, sessions: Sequence[Period], now: int) -> pd.DataFrame | None:
        """Return the bars that have become final since the last call, or None if there are none.

        If a request fails, no bar is given, since a portfolio would go on without that symbol's. The next call carries
        on from there, up to the same time.
        """
        pause_ns = max((now - self._settle_ns) % min(self.bar_ns, CLOSES_EVERY_NS) // PATIENCE, SECOND_NS)
        if not self._tables:
            self._began_at = now
        due = self._due_symbols(sessions, self._began_at) if self._polled_at else list(self._last_times)
        tables = self._download(due) if due and now - self._polled_at >= pause_ns else {}

        if self._due_symbols(sessions, now):
            self.pause_ns = pause_ns
        else:
            waits = (self._final_at(time) - now for time in self._last_times.values())
            self.pause_ns = min((wait for wait in waits if wait > 0), default=MINUTE_NS)
        if not tables:
            return None
        self.arrivals += 1
        return read_arrivals(self._source.name, pd.concat(tables.values()), self._settings, self.faults)

    def _download(self, symbols: Sequence[str]) -> dict[str, pd.DataFrame]:
        """Return the new bars of those of these symbols that have any."""
        for symbol in symbols:
            if symbol not in self._tables:
                self._tables[symbol] = self._new_bars(symbol)
        tables = {symbol: table for symbol, table in self._tables.items() if len(table)}
        self._last_times |= {symbol: table["timestamp"].max().value for symbol, table in tables.items()}
        self._tables = {}
        self._polled_at = self._began_at
        return tables

    def _new_bars(self, symbol: str) -> pd.DataFrame:
        """Return one symbol's new bars. One that the venue has dropped has none, so that the others can go on."""
        source = self._source
        try:
            with venue_errors(source.name):
                table = source.final_bars(symbol, stamp(self._last_times[symbol] + 1), stamp(self._began_at))
        except VenueError as error:
            if error.kind not in _UNKNOWN_SYMBOL_KINDS:
                raise
            notify(f"{symbol} may have been delisted. {error}")
            return pd.DataFrame()
        return table.assign(timestamp=table["timestamp"].dt.tz_convert(source.zone(symbol)))

    def _due_symbols(self, sessions: Sequence[Period], now: int) -> list[str]:
        """Return the symbols that may have a new bar by now. While the market is closed, that ends with its last."""
        is_open = current_session(sessions, now) is not None
        return [
            symbol
            for symbol, time in self._last_times.items()
            if now >= self._final_at(time)
            and (is_open or not is_latest_bar(time + self.bar_ns, self.bar_ns, sessions, now))
        ]

    def _final_at(self, last_time: int) -> int:
        """Return the earliest time at which the bar after this one can be final."""
        return last_time + 2 * self.bar_ns + self._settle_ns


def is_latest_bar(bar_end: int, bar_ns: int, sessions: Sequence[Period], now: int) -> bool:
    """Return whether the market has finished no bar since the one that ended at `bar_end`.

    It has finished one if it has since been open for the length of a bar, or has been open and has closed.
    """
    later = [session for session in sessions if session.end > bar_end and session.start <= now]
    return all(now < session.end and now - max(session.start, bar_end) < bar_ns for session in later)

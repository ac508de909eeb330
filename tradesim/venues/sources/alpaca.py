"""US stocks' bars from Alpaca, with their dividends and splits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.periods import DAY_NS, HOUR_NS, MINUTE_NS, SECOND_NS
from tradesim.venues.clock import Clock
from tradesim.venues.failures import VenueError
from tradesim.venues.sources.base import Batch, Event, Source, bar_table, with_events

ZONE = "America/New_York"
FEEDS = ("sip", "iex")  # all US exchanges together, and the exchange IEX alone
PAGE_BARS = 10_000
PAGE_ACTIONS = 1000
EARLIEST_NS = pd.Timestamp("2000-01-01").value
FREE_SIP_DELAY_NS = 15 * MINUTE_NS
TRADING_ENDS_NS = 20 * HOUR_NS  # after midnight. Trades after the close add to a daily bar's volume until then.
MAX_PROCESSING_DELAY = pd.Timedelta(days=180)  # between an action's ex-date and the date by which Alpaca lists it
TIMEFRAMES = {
    **{count * MINUTE_NS: f"{count}Min" for count in (1, 2, 3, 5, 10, 15, 20, 30)},
    **{count * HOUR_NS: f"{count}Hour" for count in (1, 2, 4)},
    DAY_NS: "1Day",
}
# These move value out of a share's price, and the bars have no column for them.
UNHANDLED_ACTIONS = {"spin_offs": "spin-off", "rights_distributions": "rights issue"}


class AlpacaSource(Source):
    """Alpaca's bars. Those shorter than a day include the hours before the open and after the close."""

    settle_s = 35.0  # Alpaca adds late trades to a minute's bar half a minute after its end.
    has_sessions = True
    keeps_history = True

    def __init__(self, name: str, client: Any, length_ns: int, clock: Clock, patient: bool, feed: str) -> None:
        super().__init__(name, client, length_ns, clock, patient)
        if feed not in FEEDS:
            raise InputError(f"Alpaca has no feed {feed!r}. Give sip for all US exchanges, or iex for that one alone.")
        self.feed = feed
        self._timeframe = self._name_of_length(TIMEFRAMES)
        self._delay_ns: int | None = None

    def now(self) -> pd.Timestamp:
        """Return Alpaca's time, to the second."""
        return self._date_of_reply(lambda: self.client.get("/stocks/meta/exchanges"))

    def zone(self, symbol: str) -> str:
        """Return New York's zone, in which Alpaca's days begin."""
        return ZONE

    def batches(self, symbol: str, start_ns: int, end_ns: int, now: pd.Timestamp) -> Iterator[Batch]:
        """Yield the final bars in a range, a page at a time."""
        start_ns = max(start_ns, EARLIEST_NS)
        duration_ns = TRADING_ENDS_NS if self.is_daily else self.length_ns
        last_final_ns = now.value - self.delay_ns(symbol, now) - int(self.settle_s * SECOND_NS) - duration_ns
        end_ns = min(end_ns, last_final_ns + 1)
        if start_ns >= end_ns:
            yield Batch(with_events(bar_table([], []), [], start_ns), end_ns)
            return

        events = self.events(symbol, pd.Timestamp(start_ns, tz="UTC"), pd.Timestamp(end_ns, tz="UTC"))
        for page in self._pages("/stocks/bars", self._bars_query(symbol, start_ns, end_ns - 1), "v2"):
            rows = [row for rows in (page["bars"] or {}).values() for row in rows]
            times = pd.to_datetime([row["t"] for row in rows], utc=True, format="ISO8601").as_unit("ns")
            bars = bar_table(times.asi8, [[row[name] for name in "ohlcv"] for row in rows]).loc[start_ns : end_ns - 1]
            until_ns = int(bars.index[-1]) + 1 if len(bars) else start_ns
            yield Batch(with_events(bars, events, start_ns), until_ns if page.get("next_page_token") else end_ns)
            start_ns = until_ns

    def delay_ns(self, symbol: str, now: pd.Timestamp) -> int:
        """Return how old a bar must be before this account may see it: 15 minutes for `sip` without a subscription."""
        if self._delay_ns is None:
            query = self._bars_query(symbol, now.value - MINUTE_NS, now.value)
            try:
                if self.feed == "sip":
                    self._read(lambda: self.client.get("/stocks/bars", query))
                self._delay_ns = 0
            except VenueError as error:
                if "subscription" not in str(error):
                    raise
                notify("Your Alpaca plan gives the sip feed 15 minutes late, so the newest bars may be missing.")
                self._delay_ns = FREE_SIP_DELAY_NS
        return self._delay_ns

    def events(self, symbol: str, start: pd.Timestamp, end: pd.Timestamp) -> list[Event]:
        """Return the dividends and splits whose ex-dates begin from `start` to just before `end`, oldest first."""
        query = {
            "symbols": symbol,
            "start": f"{start - MAX_PROCESSING_DELAY:%Y-%m-%d}",
            "end": f"{end + MAX_PROCESSING_DELAY:%Y-%m-%d}",
            "limit": PAGE_ACTIONS,
        }
        actions = [
            (kind, action, pd.Timestamp(action["ex_date"], tz=ZONE))
            for page in self._pages("/corporate-actions", query, "v1")
            for kind, listed in page["corporate_actions"].items()
            for action in listed
            if "ex_date" in action
        ]
        events = []
        for kind, action, ex_date in actions:
            if not start <= ex_date < end:
                continue
            if kind == "cash_dividends":
                events.append(Event(ex_date.value, dividend=action["rate"]))
            elif kind in ("forward_splits", "reverse_splits"):
                events.append(Event(ex_date.value, split=action["new_rate"] / action["old_rate"]))
            elif kind == "stock_dividends":
                rate = action["rate"]  # Alpaca documents 5% as 0.05, and its users have met it as 1.05.
                events.append(Event(ex_date.value, split=rate if rate > 1 else 1 + rate))
            elif kind in UNHANDLED_ACTIONS and action["source_symbol"] == symbol.upper():
                notify(
                    f"{symbol} had a {UNHANDLED_ACTIONS[kind]} on {ex_date:%Y-%m-%d}. The bars do not record what "
                    "holders received, so a backtest counts that day's fall in price as a loss.",
                    kind="unhandled action",
                    about=symbol,
                )
        return sorted(events)

    def _bars_query(self, symbol: str, first_ns: int, last_ns: int) -> dict[str, Any]:
        first, last = (f"{pd.Timestamp(time_ns):%Y-%m-%dT%H:%M:%SZ}" for time_ns in (first_ns, last_ns))
        options = {"timeframe": self._timeframe, "feed": self.feed, "adjustment": "raw", "limit": PAGE_BARS}
        return {"symbols": symbol, "start": first, "end": last, **options}

    def _pages(self, path: str, query: dict[str, Any], version: str) -> Iterator[dict[str, Any]]:
        """Yield each page of a reply. Only the lack of a token for the next page ends it, however short a page is."""
        token = None
        while True:
            page = self._read(partial(self.client.get, path, query | {"page_token": token}, api_version=version))
            yield page
            token = page.get("next_page_token")
            if not token:
                return

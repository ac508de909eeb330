"""Bars from Yahoo Finance, with their dividends and splits, and with Yahoo's adjustment for splits undone."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd

from tradesim.errors import notify
from tradesim.market.intervals import show_length
from tradesim.market.periods import DAY_NS, HOUR_NS, MINUTE_NS, SECOND_NS
from tradesim.market.reading.bars.capital_gains import MIN_DIVIDEND_OVER_GAIN
from tradesim.market.settings import PRICES
from tradesim.venues.clock import Clock
from tradesim.venues.extras import import_extra
from tradesim.venues.routing import last_reply
from tradesim.venues.sources.base import OHLCV, Batch, Event, Source, UnknownSymbolError, bar_table, with_events

CLOCK_URL = "https://query2.finance.yahoo.com/v1/test/getcrumb"  # any small reply with a date would do
INTERVALS = {**{count * MINUTE_NS: f"{count}m" for count in (1, 2, 5, 15, 30)}, HOUR_NS: "1h", DAY_NS: "1d"}
KEPT_DAYS = {"1m": 30, "2m": 60, "5m": 60, "15m": 60, "30m": 60, "1h": 730}
MARGIN_NS = HOUR_NS  # Yahoo's limit moves on while we fetch.
PAGE_BARS = 7 * 24 * 60  # Yahoo gives at most about a week of minutes at once.
EARLIEST_NS = pd.Timestamp("1900-01-01").value
MIN_VISIBLE_SPLIT = 1.4  # A smaller split cannot be told from an ordinary overnight move.


class _History(NamedTuple):
    """One reply of Yahoo's."""

    table: pd.DataFrame  # as yfinance gives it, and empty if Yahoo has no bars in the range
    facts: Mapping[str, Any]


class YahooSource(Source):
    """Yahoo's bars of regular trading hours."""

    settle_s = 1800.0  # Yahoo's prices from many exchanges come 15 to 30 minutes late.
    has_sessions = True
    rounding = 1e-5  # Its prices have single precision, and are rounded anew after each split.

    def __init__(self, name: str, client: Any, length_ns: int, clock: Clock, patient: bool) -> None:
        super().__init__(name, client, length_ns, clock, patient)
        self._interval = self._name_of_length(INTERVALS)
        self._zones: dict[str, str] = {}
        self.keeps_history = self.is_daily

    def now(self) -> pd.Timestamp:
        """Return Yahoo's time, to the second."""
        return self._date_of_reply(lambda: self.client.get(CLOCK_URL))

    def zone(self, symbol: str) -> str:
        """Return the time zone of a symbol's exchange."""
        if symbol not in self._zones:
            self._zones[symbol] = self._history(symbol, interval="1d", period="5d").facts["exchangeTimezoneName"]
        return self._zones[symbol]

    def batches(self, symbol: str, start_ns: int, end_ns: int, now: pd.Timestamp) -> Iterator[Batch]:
        """Yield the final bars in a range, at the prices that traded."""
        start_ns = max(start_ns, EARLIEST_NS)
        first_ns = start_ns if self.is_daily else max(start_ns, self._oldest_kept_ns(symbol, start_ns, now))
        # The daily bars run to the present whatever the range, since every later split has changed the prices in it.
        history = self._history(symbol, interval="1d", start=_utc(min(start_ns, now.value) - 7 * DAY_NS))
        days, events = _as_traded(history.table)
        settled_ns = now.value - int(self.settle_s * SECOND_NS)
        if self.is_daily:
            end_ns = min(end_ns, _first_unfinished_day_ns(history.facts, self.zone(symbol), settled_ns))
            yield Batch(with_events(days.loc[start_ns : end_ns - 1], events, start_ns), end_ns)
            return

        end_ns = min(end_ns, settled_ns - self.length_ns + 1)
        while True:
            until_ns = min(first_ns + PAGE_BARS * self.length_ns, end_ns)
            bars = _intraday_as_traded(self._intraday(symbol, first_ns, until_ns), days, events)
            yield Batch(with_events(bars, events, start_ns), until_ns)
            if until_ns >= end_ns:
                return
            first_ns = until_ns
            start_ns = int(bars.index[-1]) + 1 if len(bars) else start_ns

    def _oldest_kept_ns(self, symbol: str, start_ns: int, now: pd.Timestamp) -> int:
        """Return the time of the oldest bars shorter than a day that Yahoo keeps, and say if older ones are wanted."""
        days = KEPT_DAYS[self._interval]
        oldest_ns = now.value - days * DAY_NS + MARGIN_NS
        if start_ns < oldest_ns:
            notify(f"Yahoo keeps bars of {show_length(self.length_ns)} for only {days} days.")
        return oldest_ns

    def _intraday(self, symbol: str, start_ns: int, end_ns: int) -> pd.DataFrame:
        """Return the bars that open in a range, as Yahoo gives them."""
        if start_ns >= end_ns:
            return bar_table([], [])
        # Yahoo cuts the last bar short at the end of the range, so the range takes in one more.
        dates = {"start": _utc(start_ns), "end": _utc(end_ns + self.length_ns)}
        return _bars_of(self._history(symbol, interval=self._interval, **dates).table).loc[start_ns : end_ns - 1]

    def _history(self, symbol: str, **query: Any) -> _History:
        """Return Yahoo's reply to a query. One without bars is believed only the second time."""
        history = self._read(lambda: self._ask(symbol, query))
        return self._read(lambda: self._ask(symbol, query)) if history.table.empty else history

    def _ask(self, symbol: str, query: dict[str, Any]) -> _History:
        """Ask yfinance once. By default it would turn a failure into an empty table, and remember a faulty reply."""
        yfinance = import_extra("yfinance")
        errors = import_extra("yfinance.exceptions")
        import_extra("yfinance.data").YfData.cache_get.cache_clear()
        hid_errors = yfinance.config.debug.hide_exceptions
        yfinance.config.debug.hide_exceptions = False
        try:
            ticker = yfinance.Ticker(quote(symbol, safe="^=&"), session=self.client)
            try:
                table = ticker.history(**query, auto_adjust=False, actions=True)
            except (errors.YFPricesMissingError, errors.YFTzMissingError) as error:
                reply = last_reply.get()
                if reply is None or reply.status == 404 or isinstance(error, errors.YFTzMissingError):
                    hint = " It writes a class of shares as in BRK-B." if {".", "/", " "} & set(symbol) else ""
                    raise UnknownSymbolError(f"yahoo does not list {symbol!r}.{hint}") from None
                if reply.status != 200 and b"Data doesn't exist" not in reply.content:
                    raise
                table = pd.DataFrame()
            return _History(table, ticker.history_metadata)
        finally:
            yfinance.config.debug.hide_exceptions = hid_errors


def _utc(time_ns: int) -> pd.Timestamp:
    return pd.Timestamp(time_ns, tz="UTC").floor("s")


def _bars_of(table: pd.DataFrame) -> pd.DataFrame:
    """Return the prices and volumes of one of yfinance's tables."""
    if table.empty:
        return bar_table([], [])
    return bar_table(table.index.as_unit("ns").asi8, table[[name.title() for name in OHLCV]])


def _first_unfinished_day_ns(facts: Mapping[str, Any], zone: str, settled_ns: int) -> int:
    """Return a time that parts the daily bars that had closed by `settled_ns` from those that had not."""
    today = pd.Timestamp(settled_ns, tz=zone).date()
    midnight_ns = pd.Timestamp(today).tz_localize(zone, ambiguous=True, nonexistent="shift_forward").value
    close = facts.get("currentTradingPeriod", {}).get("regular", {}).get("end")
    close_ns = close.value if isinstance(close, pd.Timestamp) else (close or 0) * SECOND_NS
    has_closed_today = midnight_ns < close_ns <= settled_ns
    return midnight_ns + 1 if has_closed_today else midnight_ns


def _as_traded(table: pd.DataFrame) -> tuple[pd.DataFrame, list[Event]]:
    """Return the bars and the events of Yahoo's daily table, with its adjustment for later splits undone."""
    bars = _bars_of(table)
    if table.empty:
        return bars, []
    times_ns = table.index.as_unit("ns").asi8
    amounts = table.reindex(columns=["Stock Splits", "Dividends", "Capital Gains"]).fillna(0).to_numpy(np.float64)
    ratios, dividends, gains = amounts.T
    # Yahoo's dividend of a fund usually includes the capital gain that it lists beside it.
    payments = np.where(dividends >= MIN_DIVIDEND_OVER_GAIN * gains, dividends, dividends + gains)

    splits = [Event(int(times_ns[row]), split=float(ratios[row])) for row in np.flatnonzero(ratios)]
    factors = np.ones(len(bars))
    for split in splits:
        payments[times_ns < split.time_ns] *= split.split
        row = bars.index.searchsorted(split.time_ns)
        if not _shows_split(bars, row, split.split):
            factors[:row] *= split.split
    paid = [Event(int(times_ns[row]), dividend=float(payments[row])) for row in np.flatnonzero(payments)]
    return _multiplied(bars, factors), [*splits, *paid]


def _shows_split(bars: pd.DataFrame, row: int, ratio: float) -> bool:
    """Return whether the price jumps at a row as it does at this split, which means that Yahoo has not adjusted it."""
    if not 0 < row < len(bars) or 1 / MIN_VISIBLE_SPLIT < ratio < MIN_VISIBLE_SPLIT:
        return False
    before = bars["close"].iloc[row - 1]
    after = bars["open"].iloc[row]
    if not (before > 0 and after > 0):
        return False
    return bool(abs(np.log(before / after / ratio)) < abs(np.log(before / after)))


def _intraday_as_traded(bars: pd.DataFrame, days: pd.DataFrame, events: list[Event]) -> pd.DataFrame:
    """Return bars shorter than a day at the prices that traded, given the daily bars at those prices.

    Yahoo adjusts such bars for some later splits and not for others. So each day takes the factor that brings its last
    close nearest to the daily close.
    """
    splits = sorted(event for event in events if event.split != 1)
    if not splits:
        return bars
    factors = np.ones(len(bars))
    day_rows = np.maximum(days.index.searchsorted(bars.index, side="right") - 1, 0)
    for day_row, rows in pd.Series(day_rows).groupby(day_rows).indices.items():
        later = [split.split for split in splits if split.time_ns > bars.index[rows[-1]]]
        candidates = np.array([1, *np.cumprod(later), *np.cumprod(later[::-1])])
        needed = abs(days["close"].iloc[day_row] / bars["close"].iloc[rows[-1]])
        factors[rows] = candidates[np.abs(np.log(candidates / needed)).argmin()]
    return _multiplied(bars, factors)


def _multiplied(bars: pd.DataFrame, factors: np.ndarray) -> pd.DataFrame:
    """Return the bars with their prices multiplied by the factors, and their volumes divided by them."""
    prices = {name: bars[name] * factors for name in PRICES}
    return bars.assign(**prices, volume=bars["volume"] / factors)

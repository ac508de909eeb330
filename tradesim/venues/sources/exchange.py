"""Bars and funding from any exchange that ccxt supports. Times here are in milliseconds, as in ccxt."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify, suggest
from tradesim.market.periods import SECOND_NS
from tradesim.venues.clock import Clock
from tradesim.venues.sources.base import FUNDING, Batch, Source, UnknownSymbolError, bar_table

MILLISECOND_NS = 10**6
MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
EARLIEST_MS = 1_230_768_000_000  # 2009, before which no exchange of coins existed
MAX_PAGE_BARS = 1000
DEFAULT_PAGE_BARS = 100  # where ccxt does not know the exchange's limit
PAGE_PAYMENTS = 100
FUNDING_PAGE_MS = PAGE_PAYMENTS * 8 * HOUR_MS  # at the usual time between payments

Rows = dict[int, Any]  # by time


class ExchangeSource(Source):
    """An exchange's bars. A perpetual future's have a `funding_rate`, which is NaN in a bar without a payment."""

    settle_s = 3.0

    def __init__(self, name: str, client: Any, length_ns: int, clock: Clock, patient: bool) -> None:
        super().__init__(name, client, length_ns, clock, patient)
        if client.has.get("fetchOHLCV") is not True:
            raise InputError(f"ccxt cannot fetch bars from {name}.")
        self._length_ms = length_ns // MILLISECOND_NS
        self._timeframe = self._name_of_length(_timeframes_by_length(client))

    def now(self) -> pd.Timestamp:
        """Return the exchange's time."""
        if not self.client.has.get("fetchTime"):
            return self._date_of_reply(self.client.fetch_markets)
        return pd.Timestamp(self._read(self.client.fetch_time) * MILLISECOND_NS, tz="UTC")

    def zone(self, symbol: str) -> str:
        """Return UTC, which every exchange uses."""
        return "UTC"

    def batches(self, symbol: str, start_ns: int, end_ns: int, now: pd.Timestamp) -> Iterator[Batch]:
        """Yield the final bars in a range, a page at a time. ccxt's own paging can silently leave bars out."""
        market = self._market(symbol)
        start_ms = max(_divide_up(start_ns, MILLISECOND_NS), EARLIEST_MS)
        last_final_ms = now.value // MILLISECOND_NS - int(1000 * self.settle_s) - self._length_ms
        end_ms = min(_divide_up(end_ns, MILLISECOND_NS), last_final_ms + 1)
        page_bars = min(self.client.feature_value(symbol, "fetchOHLCV", "limit") or DEFAULT_PAGE_BARS, MAX_PAGE_BARS)
        funding = self._funding_of(market, start_ms, end_ms)
        ask = partial(self._candles, symbol)

        while True:
            until_ms = min(start_ms + page_bars * self._length_ms, end_ms)
            candles = read_range(ask, start_ms, until_ms, self._length_ms)
            if not candles and until_ms < end_ms:
                # Many exchanges answer with the next bar that they have, which saves walking through the years to it.
                following_ms = min(ask(until_ms, until_ms + self._length_ms), default=until_ms)
                until_ms = min(max(following_ms, until_ms), end_ms)
            bars = bar_table([time_ms * MILLISECOND_NS for time_ms in candles], list(candles.values()))
            if funding is not None:
                bars[FUNDING] = funding.paid_in(bars.index.to_numpy() // MILLISECOND_NS)
            yield Batch(bars, until_ms * MILLISECOND_NS)
            if until_ms >= end_ms:
                return
            start_ms = until_ms

    def _market(self, symbol: str) -> dict[str, Any]:
        """Return ccxt's description of a symbol. An exchange's own id is refused, as it can mean several markets."""
        markets = self._read(self.client.load_markets)
        if symbol in markets:
            return markets[symbol]
        with_this_id = [repr(market["symbol"]) for market in self.client.markets_by_id.get(symbol.upper(), [])]
        hint = f" Did you mean {' or '.join(with_this_id)}?" if with_this_id else suggest(symbol.upper(), markets)
        hint = hint or " Write a pair as BTC/USDT, and a perpetual future as BTC/USDT:USDT."
        raise UnknownSymbolError(f"{self.name} does not list {symbol!r}.{hint}")

    def _candles(self, symbol: str, start_ms: int, end_ms: int) -> Rows:
        """Return one page of candles for a range. It may lack some of them, and may hold later ones."""
        count = _divide_up(end_ms - start_ms, self._length_ms)
        candles = self._read(lambda: self.client.fetch_ohlcv(symbol, self._timeframe, start_ms, count))
        return {candle[0]: candle[1:6] for candle in candles}

    def _funding_of(self, market: dict[str, Any], start_ms: int, end_ms: int) -> "_Funding | None":
        """Return the funding payments of a perpetual future's bars in a range, or None for any other market."""
        symbol = market["symbol"]
        if not market["swap"]:
            return None
        if not self.client.has.get("fetchFundingRateHistory"):
            message = f"ccxt cannot fetch funding from {self.name}, so a backtest of {symbol} will not pay any."
            notify(message, kind="no funding", about=symbol)
            return None
        return _Funding(partial(self._payments, symbol), start_ms, end_ms, self._length_ms)

    def _payments(self, symbol: str, start_ms: int, end_ms: int) -> Rows:
        """Return one page of funding rates. A payment's time can be a moment late, so it is cut to the minute."""
        until = {"until": _divide_up(end_ms, MINUTE_MS) * MINUTE_MS - 1}
        payments = self._read(lambda: self.client.fetch_funding_rate_history(symbol, start_ms, PAGE_PAYMENTS, until))
        known = (payment for payment in payments if payment["fundingRate"] is not None)
        return {payment["timestamp"] // MINUTE_MS * MINUTE_MS: payment["fundingRate"] for payment in known}


class _Funding:
    """Reads a symbol's funding payments ahead of its bars, and hands each one out once."""

    def __init__(self, ask: Callable[[int, int], Rows], start_ms: int, end_ms: int, length_ms: int) -> None:
        self._ask = ask
        self._start_ms = start_ms
        self._end_ms = end_ms - 1 + length_ms
        self._length_ms = length_ms
        self._read_until_ms: int | None = None
        self._unpaid: Rows = {}

    def paid_in(self, opens_ms: np.ndarray) -> np.ndarray:
        """Return the sum of the rates paid in each of the next bars, given their times, or NaN where there are none.

        The time between payments differs by symbol and changes over time, so nothing is assumed about it. A payment
        that falls in a gap between bars goes to the bar after the gap.
        """
        sums = np.full(len(opens_ms), np.nan)
        if not len(opens_ms):
            return sums
        bar_ends_ms = opens_ms + self._length_ms
        if self._read_until_ms is None:
            # The range may begin in a gap, whose payments count, or years before the listing, when there were none.
            skipped_bars = min(opens_ms[0] - self._start_ms, FUNDING_PAGE_MS) // self._length_ms
            self._read_until_ms = int(opens_ms[0] - skipped_bars * self._length_ms)
        while self._read_until_ms < bar_ends_ms[-1]:
            until_ms = min(self._read_until_ms + FUNDING_PAGE_MS, self._end_ms)
            self._unpaid |= read_range(self._ask, self._read_until_ms, until_ms, HOUR_MS)
            self._read_until_ms = until_ms
        for time_ms in sorted(time_ms for time_ms in self._unpaid if time_ms < bar_ends_ms[-1]):
            row = np.searchsorted(bar_ends_ms, time_ms, side="right")
            rate = self._unpaid.pop(time_ms)
            sums[row] = rate if np.isnan(sums[row]) else sums[row] + rate
        return sums


def read_range(ask: Callable[[int, int], Rows], start_ms: int, end_ms: int, step_ms: int) -> Rows:
    """Return every row from `start_ms` to just before `end_ms`, where rows are at least `step_ms` apart.

    A page may hold only the oldest rows that were asked for, or only the newest. So whatever lies before or after it is
    asked for again. An empty page is believed only the second time.
    """

    def rows_within(start: int, end: int) -> Rows:
        return {time_ms: row for time_ms, row in ask(start, end).items() if start <= time_ms < end}

    found: Rows = {}
    ranges = [(start_ms, end_ms)]
    while ranges:
        start, end = ranges.pop()
        if start >= end:
            continue
        rows = rows_within(start, end) or rows_within(start, end)
        if rows:
            found |= rows
            ranges += [(start, min(rows) - step_ms + 1), (max(rows) + step_ms, end)]
    return found


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def _timeframes_by_length(client: Any) -> dict[int, str]:
    """Return ccxt's names for the lengths of bar that an exchange has, such as "15m", by their nanoseconds."""
    names = [name for name in client.timeframes or () if name[:-1].isdecimal() and name[-1] in "smhd"]
    return {client.parse_timeframe(name) * SECOND_NS: name for name in names}

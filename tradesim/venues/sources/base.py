"""What every source of bars offers, and the table in which it gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list
from tradesim.market.intervals import show_length
from tradesim.market.periods import DAY_NS
from tradesim.market.settings import DIVIDEND, PRICES, SPLIT
from tradesim.venues.clock import Clock
from tradesim.venues.failures import RETRY_WAITS_S, Answer, retrying, sent_at
from tradesim.venues.routing import last_reply

OHLCV = (*PRICES, "volume")
FUNDING = "funding_rate"
FIRST_CONTACT_WAITS_S = (1, 2)  # A user who is offline, or gave a wrong address, should hear of it soon.
NO_END_NS = np.iinfo(np.int64).max


class SymbolError(InputError):
    """A fault with one symbol, which need not stop the others from being fetched."""


class UnknownSymbolError(SymbolError):
    """A symbol that the source does not list, either because it is misspelt or because it was delisted."""


class Batch(NamedTuple):
    """Some of a symbol's bars. With the batches before it, it holds all that open before `until_ns`."""

    bars: pd.DataFrame  # as `bar_table` makes it, with any columns of events
    until_ns: int


class Source(ABC):
    """A vendor or an exchange that gives bars of one length."""

    feed: str | None = None
    settle_s: float  # how long after its end a bar may still change
    has_sessions = False  # whether its markets may close for nights and weekends
    keeps_history = False  # whether it still has every bar that it once had for a symbol
    rounding = 1e-12  # Two of its values that differ by less than this fraction are the same.

    def __init__(self, name: str, client: Any, length_ns: int, clock: Clock, patient: bool) -> None:
        self.name = name
        self.client = client
        self.length_ns = length_ns
        self._clock = clock
        self._patient = patient
        self._has_answered = False

    @property
    def is_daily(self) -> bool:
        """Whether each bar is a day."""
        return self.length_ns == DAY_NS

    @abstractmethod
    def now(self) -> pd.Timestamp:
        """Return the time by the source's own clock."""

    @abstractmethod
    def zone(self, symbol: str) -> str:
        """Return the name of the time zone in which a symbol's days begin."""

    @abstractmethod
    def batches(self, symbol: str, start_ns: int, end_ns: int, now: pd.Timestamp) -> Iterator[Batch]:
        """Yield, oldest first, the bars that open from `start_ns` to just before `end_ns` and are final at `now`.

        There is always at least one batch. An event from `start_ns` on is in the first bar that it affects.
        """

    def final_bars(self, symbol: str, since: pd.Timestamp, now: pd.Timestamp | None = None) -> pd.DataFrame:
        """Return a symbol's final bars from `since` on, with UTC timestamps.

        To follow a symbol, let `since` be just after the time of the last bar that you have. Pass the result of `now`
        to save asking for it again with each symbol.
        """
        batches = self.batches(symbol, since.as_unit("ns").value, NO_END_NS, self.now() if now is None else now)
        return labelled(pd.concat([batch.bars for batch in batches]), symbol, "UTC")

    def _read(self, request: Callable[[], Answer]) -> Answer:
        """Return the result of a request to the library, or raise a `VenueError`."""
        waits_s = RETRY_WAITS_S if self._has_answered else FIRST_CONTACT_WAITS_S
        answer = retrying(self.name, request, self._clock, waits_s if self._patient else ())
        self._has_answered = True
        return answer

    def _date_of_reply(self, request: Callable[[], object]) -> pd.Timestamp:
        """Make a request, and return the time in the Date header of its reply."""

        def dated() -> float:
            request()
            reply = last_reply.get()
            assert reply is not None
            return sent_at(reply)

        return pd.Timestamp(int(self._read(dated)), unit="s", tz="UTC").as_unit("ns")

    def _name_of_length(self, names: dict[int, str]) -> str:
        """Return the source's name for this length of bar, given its names by length. Raise if it has none."""
        if self.length_ns not in names:
            offered = format_list([show_length(length) for length in sorted(names) if length <= DAY_NS])
            raise InputError(f"{self.name} has no bars of {show_length(self.length_ns)}. It has {offered or 'none'}.")
        return names[self.length_ns]


def bar_table(times_ns: Any, values: Any) -> pd.DataFrame:
    """Return rows of open, high, low, close and volume, sorted and indexed by their opening times in nanoseconds.

    Rows without a close are left out, and of two rows for one time the later is kept.
    """
    index = pd.Index(np.asarray(times_ns, np.int64))
    bars = pd.DataFrame(np.asarray(values, np.float64).reshape(-1, len(OHLCV)), index, OHLCV)
    return bars[bars["close"].notna() & ~index.duplicated(keep="last")].sort_index()


def labelled(bars: pd.DataFrame, symbol: str, zone: str) -> pd.DataFrame:
    """Return a table from `bar_table` as the reader expects it, with columns for the timestamp and the symbol."""
    table = bars.reset_index(drop=True)
    table.insert(0, "timestamp", pd.DatetimeIndex(bars.index.to_numpy("M8[ns]"), tz="UTC").tz_convert(zone))
    table.insert(1, "symbol", symbol)
    return table


class Event(NamedTuple):
    """A stock's dividend or split. If both come at one time, the dividend is for each new share."""

    time_ns: int  # the midnight that begins its ex-date, which is the first day on which the shares trade without it
    dividend: float = 0.0  # in money for one share
    split: float = 1.0  # new shares for each old one


def with_events(bars: pd.DataFrame, events: Iterable[Event], start_ns: int) -> pd.DataFrame:
    """Return the bars with each event from `start_ns` on in the first bar at or after it, if there is one yet."""
    dividends = np.zeros(len(bars))
    splits = np.ones(len(bars))
    for event in sorted(events):  # At one time, a split sorts before a dividend.
        row = bars.index.searchsorted(event.time_ns)
        if event.time_ns >= start_ns and row < len(bars):
            dividends[row] = dividends[row] / event.split + event.dividend
            splits[row] *= event.split
    return bars.assign(**{DIVIDEND: dividends, SPLIT: splits})

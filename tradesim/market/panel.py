"""Clean bars, indexed by symbol and time."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from tradesim.market.adjustment import adjusted_prices
from tradesim.market.calendar import Calendar
from tradesim.market.hours import Sessions, find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.periods import DAY_NS, Period, most_common, period_numbers, stamp, trading_days
from tradesim.market.reading import Source, read_bars
from tradesim.market.reading.schema import zones_of
from tradesim.market.settings import ADJUSTMENTS, DELISTED, OPEN_UNKNOWN, PRICES, REAL_CLOSE, ReadSettings

ODD_SHARE = 0.02  # of the bars, that may be off their symbols' common grid


class Panel:
    """One or more symbols' bars. Each symbol's rows lie together, oldest first, and its prices are adjusted."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.as_read, self.frame = frame, adjusted_prices(frame)
        self._sessions: dict[tuple[str | None, str | None], Sessions] = {}
        self.symbols: tuple[str, ...] = tuple(frame["symbol"].cat.categories)
        codes = frame["symbol"].array.codes
        firsts = np.searchsorted(codes, np.arange(len(self.symbols), dtype=codes.dtype))
        self.bounds: list[int] = [*firsts.tolist(), len(frame)]
        self.times: np.ndarray = frame["timestamp"].array.asi8
        self.zones = zones_of(frame)  # for each symbol; None is UTC
        self.zone = Counter(self.zones).most_common(1)[0][0]  # for dates that are about all symbols

    @classmethod
    def read(cls, source: Source, settings: ReadSettings) -> Self:
        return cls(read_bars(source, settings))

    def __len__(self) -> int:
        return len(self.frame)

    def column(self, name: str) -> np.ndarray:
        """Read-only float64, so that each kernel is compiled once whatever pandas hands over."""
        values = np.ascontiguousarray(self.frame[name].to_numpy(dtype=np.float64, na_value=np.nan)).view()
        values.flags.writeable = False
        return values

    def slices(self) -> Iterator[slice]:
        return map(slice, self.bounds[:-1], self.bounds[1:])

    def rows(self, symbol: int, period: Period) -> range:
        first, period = self.bounds[symbol], period.local(self.zones[symbol])
        times = self.times[first : self.bounds[symbol + 1]]
        return range(
            first + int(times.searchsorted(period.start)), first + int(times.searchsorted(period.end, "right"))
        )

    def describe_row(self, row: int) -> str:
        symbol = bisect_right(self.bounds, row) - 1
        name = f" of {self.symbols[symbol]}" if len(self.symbols) > 1 else ""
        return f"the bar{name} at {stamp(self.times[row], self.zones[symbol]):%Y-%m-%d %H:%M:%S}"

    def describe_time(self, slot: int, symbol: int | None = None) -> str:
        """Of the `calendar`."""
        name = "the bars" if symbol is None else self.symbols[symbol]
        return f"{name} at {stamp(self.calendar.times[slot], self.zone):%Y-%m-%d %H:%M:%S}"

    @cached_property
    def span(self) -> Period:
        return Period(int(self.times.min()), int(self.times.max()), self.zone)

    @cached_property
    def bar_ns(self) -> int:
        """The usual length of a bar: the commonest step among each symbol's first bars."""
        return most_common(np.concatenate([np.diff(self.times[rows][:1000]) for rows in self.slices()])) or DAY_NS

    @property
    def is_daily(self) -> bool:
        """Or slower."""
        return self.bar_ns >= 0.9 * DAY_NS

    @property
    def days(self) -> np.ndarray:
        """The local date of each daily or slower bar, in days since 1970."""
        symbols = zip(self.slices(), self.zones, strict=True)
        return np.concatenate([trading_days(self.times[rows], zone) for rows, zone in symbols])

    @cached_property
    def calendar(self) -> Calendar:
        """Unlike `clock`, it refuses bars that cannot be traded together."""
        return Calendar.of(self)

    @cached_property
    def aligned_times(self) -> np.ndarray:
        """For each row, the time at which it meets the other symbols' bars: the latest stamp among those of its date,
        or within the day, of its interval. By their stamps, bars a few hours apart would seem to move independently."""
        if len(self.symbols) == 1:
            return self.times
        slots = period_numbers(self.days, self.bar_ns) if self.is_daily else self.times // self.bar_ns
        codes, distinct = pd.factorize(slots, sort=True)
        uneven = np.count_nonzero(np.diff(codes) == 0) > 1 + ODD_SHARE * len(self)  # they keep to no grid
        if uneven or len(pd.unique(self.times)) <= (1 + ODD_SHARE) * len(distinct):
            return self.times
        latest = np.full(len(distinct), Period.start)
        np.maximum.at(latest, codes, self.times)
        return np.maximum.accumulate(latest)[codes]  # one market's Monday may be stamped after another's Tuesday

    def sessions(self, hours: HoursSettings) -> Sessions:
        if (named := (hours.session, hours.calendar)) not in self._sessions:
            self._sessions[named] = find_sessions(self.times, np.diff(self.bounds), self.zones, hours)
        return self._sessions[named]

    @cached_property
    def factors(self) -> np.ndarray:
        """For each row, its prices over the real ones."""
        ratios = (self.frame["close"] / self.frame.get(REAL_CLOSE, np.nan)).groupby(self.frame["symbol"].array.codes)
        return ratios.ffill().fillna(1).to_numpy()

    def _still(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of these rows shows no new price: it stands at the last close, or repeats the last bar."""
        prices = [self.column(name) for name in PRICES]
        before = prices[-1][rows - 1]
        flat = np.logical_and.reduce([column[rows] == before for column in prices])
        repeats = np.logical_and.reduce([column[rows] == column[rows - 1] for column in prices])
        return (flat | repeats) & ~np.isin(rows, self.bounds)

    @cached_property
    def halted(self) -> np.ndarray:
        """For each row, whether it is still and has no volume, in a symbol that has had some."""
        idle, halted = self.column("volume") == 0, np.zeros(len(self), bool)
        if idle.any():
            for symbol_rows in self.slices():
                idle[symbol_rows] &= np.logical_or.accumulate(~idle[symbol_rows])
            rows = np.flatnonzero(idle)
            halted[rows] = self._still(rows)
        return halted

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.symbols, self.bounds)).encode())
        digest.update(np.ascontiguousarray(self.times).data)
        for name, column in self.as_read.items():
            if name not in ("timestamp", OPEN_UNKNOWN, DELISTED, *ADJUSTMENTS) and column.dtype != "category":
                digest.update(str(name).encode())
                digest.update(np.ascontiguousarray(column.to_numpy(np.float64, na_value=np.nan)).data)
        return digest.hexdigest()

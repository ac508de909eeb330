"""The panel: clean, adjusted bars of one or more symbols, indexed by symbol and time."""

import copy
import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from tradesim.errors import notify
from tradesim.market.adjustment import adjusted_prices, warn_of_standing_events
from tradesim.market.calendar import Calendar
from tradesim.market.hours import Sessions, find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.periods import DAY_NS, MIN_DAILY_NS, Period, most_common, period_numbers, stamp, trading_days
from tradesim.market.reading import Source, read_with_report
from tradesim.market.reading.schema import SIDE_COLUMNS, SIDE_DELAY, zones_of
from tradesim.market.settings import (
    ADJUSTMENTS,
    DELISTED,
    OPEN_UNKNOWN,
    POLICY_TARGETS,
    PRICES,
    UNADJUSTED_CLOSE,
    ReadSettings,
)

if TYPE_CHECKING:
    from tradesim.strategies.causality import Causality

MAX_OFF_GRID_SHARE = 0.02  # of the bars, that may lie off their symbols' common grid of times
BAR_LENGTH_SAMPLE = 1000  # the first bars of each symbol, from which the bar length is measured


def _as_floats(column: pd.Series) -> np.ndarray:
    """Return a column as a contiguous float64 array. A float64 column needs no search for missing values."""
    values = column.to_numpy() if column.dtype == np.float64 else column.to_numpy(np.float64, na_value=np.nan)
    return np.ascontiguousarray(values)


class Panel:
    """Clean bars of one or more symbols, with adjusted prices. Each symbol's rows lie together, oldest first."""

    def __init__(self, frame: pd.DataFrame, last_visible: pd.Timestamp | None = None) -> None:
        self.as_read = frame
        self.last_visible = last_visible  # the latest time that a bar may have, if it was read under a holdout
        self.frame = adjusted_prices(frame)
        self.symbols: tuple[str, ...] = tuple(frame["symbol"].cat.categories)
        codes = frame["symbol"].array.codes
        first_rows = np.searchsorted(codes, np.arange(len(self.symbols), dtype=codes.dtype))
        self.bounds: list[int] = [*first_rows.tolist(), len(frame)]  # Symbol i has rows bounds[i] to bounds[i + 1].
        self.times: np.ndarray = frame["timestamp"].array.asi8  # (rows,) nanoseconds since 1970 UTC
        self.zones = zones_of(frame)  # each symbol's time zone; None is UTC
        self.zone = Counter(self.zones).most_common(1)[0][0]  # the time zone of dates that concern all symbols
        self.side_columns: tuple[str, ...] = tuple(frame.attrs.get(SIDE_COLUMNS, ()))  # joined from `side_data`
        self.side_delay: str | None = frame.attrs.get(SIDE_DELAY)  # by which they were joined
        self.computed: tuple[str, ...] = ()  # the columns that the user's `feature_fn` gave
        self.computed_causality: Causality | None = None  # what the check of that function found
        self.needed_from = Period.start  # Earlier bars only warm up the later ones, and need no risk model.
        self._sessions: dict[tuple[str | None, str | None], Sessions] = {}

    @classmethod
    def read(cls, source: Source, settings: ReadSettings) -> Self:
        """Read and check the bars of a file, a folder or a DataFrame."""
        frame, report = read_with_report(source, settings)
        for notice in report.notices():
            notify(notice)
        if not settings.adjust:
            warn_of_standing_events(frame)
        return cls(frame, report.last_visible)

    def with_computed(self, columns: dict[str, np.ndarray], causality: "Causality") -> Self:
        """Return a copy with the columns that a `feature_fn` computed. Its `digest` is still that of the bars."""
        panel = copy.copy(self)
        panel.digest = self.digest
        panel.as_read = self.as_read.assign(**columns)
        panel.frame = self.frame.assign(**columns)
        panel.computed = tuple(columns)
        panel.computed_causality = causality
        return panel

    def __len__(self) -> int:
        return len(self.frame)

    def column(self, name: str) -> np.ndarray:
        """Return a column as a read-only float64 array, so that kernels see one type whatever pandas stores."""
        values = _as_floats(self.frame[name]).view()
        values.flags.writeable = False
        return values

    def slices(self) -> Iterator[slice]:
        """Yield the slice of rows that belongs to each symbol."""
        return map(slice, self.bounds[:-1], self.bounds[1:])

    def rows(self, symbol: int, period: Period) -> range:
        """Return the rows of this symbol that fall in the period."""
        period = period.local(self.zones[symbol])
        first_row = self.bounds[symbol]
        times = self.times[first_row : self.bounds[symbol + 1]]
        start = int(times.searchsorted(period.start))
        stop = int(times.searchsorted(period.end, "right"))
        return range(first_row + start, first_row + stop)

    def describe_row(self, row: int) -> str:
        """Return a phrase that names a row in a message, such as "the bar of SPY at 2024-01-31 09:30:00"."""
        symbol = bisect_right(self.bounds, row) - 1
        name = f" of {self.symbols[symbol]}" if len(self.symbols) > 1 else ""
        return f"the bar{name} at {stamp(self.times[row], self.zones[symbol]):%Y-%m-%d %H:%M:%S}"

    def describe_time(self, time_index: int, symbol: int | None = None) -> str:
        """Return a phrase that names a time of the calendar in a message, such as "SPY at 2024-01-31 09:30:00"."""
        name = "the bars" if symbol is None else self.symbols[symbol]
        return f"{name} at {stamp(self.calendar.times[time_index], self.zone):%Y-%m-%d %H:%M:%S}"

    @cached_property
    def span(self) -> Period:
        """The period from the first bar of any symbol to the last."""
        return Period(int(self.times.min()), int(self.times.max()), self.zone)

    @cached_property
    def bar_ns(self) -> int:
        """The length of a bar in nanoseconds, taken as the most common step between each symbol's first bars."""
        steps = [np.diff(self.times[rows][:BAR_LENGTH_SAMPLE]) for rows in self.slices()]
        return most_common(np.concatenate(steps)) or DAY_NS

    @property
    def is_daily(self) -> bool:
        """Whether the bars are daily or longer."""
        return self.bar_ns >= MIN_DAILY_NS

    @property
    def days(self) -> np.ndarray:
        """The local trading date of each daily or longer bar, in days since 1970."""
        days = np.empty(len(self), np.int64)
        rows_before, zone_before = slice(0), None
        for rows, zone in zip(self.slices(), self.zones, strict=True):
            is_alike = zone == zone_before and np.array_equal(self.times[rows], self.times[rows_before])  # Most are.
            days[rows] = days[rows_before] if is_alike else trading_days(self.times[rows], zone)
            rows_before, zone_before = rows, zone
        return days

    @cached_property
    def calendar(self) -> Calendar:
        """The common timeline on which a portfolio trades these symbols. Bars that do not fit one are an error."""
        return Calendar.of(self)

    @cached_property
    def aligned_times(self) -> np.ndarray:
        """Each row's timestamp, replaced by the latest timestamp among all symbols' bars of the same date or interval.

        This lines up markets whose bars are stamped hours apart, which would otherwise look uncorrelated. If the bars
        fit no common time grid, the timestamps are returned unchanged.
        """
        calendar = vars(self).get("calendar")  # A portfolio has already found whether each date has only one stamp.
        if len(self.symbols) == 1 or (calendar and self.is_daily and calendar.fill_groups is None):
            return self.times
        intervals = period_numbers(self.days, self.bar_ns) if self.is_daily else self.times // self.bar_ns
        codes, distinct = pd.factorize(intervals, sort=True)
        repeats = np.count_nonzero(np.diff(codes) == 0)
        is_off_grid = repeats > 1 + MAX_OFF_GRID_SHARE * len(self)
        if is_off_grid:
            return self.times
        is_aligned = len(pd.unique(self.times)) <= (1 + MAX_OFF_GRID_SHARE) * len(distinct)
        if is_aligned:
            return self.times
        latest = np.full(len(distinct), Period.start)
        np.maximum.at(latest, codes, self.times)
        # One market's Monday may be stamped after another's Tuesday, and the times must not fall.
        return np.maximum.accumulate(latest)[codes]

    def sessions(self, hours: HoursSettings) -> Sessions:
        """Return the trading session in which each row opens, under these trading hours."""
        key = (hours.session, hours.calendar)
        if key not in self._sessions:
            self._sessions[key] = find_sessions(self.times, np.diff(self.bounds), self.zones, hours)
        return self._sessions[key]

    @cached_property
    def factors(self) -> np.ndarray:
        """Each row's adjustment factor: its adjusted price over its unadjusted price."""
        ratios = self.frame["close"] / self.frame.get(UNADJUSTED_CLOSE, np.nan)
        return ratios.groupby(self.frame["symbol"].array.codes).ffill().fillna(1).to_numpy()

    @cached_property
    def halted(self) -> np.ndarray:
        """Whether each row is a trading halt: it has no new price and no volume, in a symbol that has had volume."""
        no_volume = self.column("volume") == 0
        halted = np.zeros(len(self), bool)
        if not no_volume.any():
            return halted
        for symbol_rows in self.slices():
            has_had_volume = np.logical_or.accumulate(~no_volume[symbol_rows])
            no_volume[symbol_rows] &= has_had_volume
        rows = np.flatnonzero(no_volume)
        halted[rows] = self._has_no_new_price(rows)
        return halted

    def _has_no_new_price(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of these rows stays at the previous close, or repeats the previous bar."""
        prices = [self.column(name) for name in PRICES]
        previous_close = self.column("close")[rows - 1]
        stays = np.logical_and.reduce([column[rows] == previous_close for column in prices])
        repeats = np.logical_and.reduce([column[rows] == column[rows - 1] for column in prices])
        begins_symbol = np.isin(rows, self.bounds)
        return (stays | repeats) & ~begins_symbol

    @cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the bars, used to check that a resumed run has the same data."""
        digest = hashlib.sha256(repr((self.symbols, self.bounds)).encode())
        digest.update(np.ascontiguousarray(self.times).data)
        left_out = ("timestamp", OPEN_UNKNOWN, DELISTED, POLICY_TARGETS, *ADJUSTMENTS)
        for name, column in self.as_read.items():
            if name not in left_out and column.dtype != "category":
                digest.update(str(name).encode())
                digest.update(_as_floats(column).data)
        return digest.hexdigest()

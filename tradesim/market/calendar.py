"""Aligns a portfolio's symbols on one common timeline, and rejects bars that overlap or differ in length."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.intervals import show_length
from tradesim.market.periods import DAY_NS, Period, period_numbers, wall_clock
from tradesim.market.settings import DELISTED, OPEN_UNKNOWN

if TYPE_CHECKING:
    from tradesim.market.panel import Panel

MAX_CELLS = 200_000_000  # times × symbols
MIN_STEPS = 8  # A symbol needs this many steps between bars before they are tested.
LENGTH_SAMPLE = 1000  # the first bars of each symbol, whose lengths are compared
MAX_LENGTH_RATIO = 1.4  # of the longest bars to the shortest
MIN_CLOSES = 50  # This many bars without any range show that a symbol has closes only.
MAX_GAP_VARIANCE = 0.02  # as a share of the variance of its returns, in a symbol that trades round the clock
MAX_OVERLAP = 0.05  # of a daily bar, which allows for summer time
_ADVICE = "A portfolio needs bars of one length, on one grid. Make them so with `tradesim data convert --resample`."


class Calendar(NamedTuple):
    """All the times at which any symbol of a panel has a bar. A time index is a position in this timeline.

    Daily and longer bars of one local date share a time index, even if their timestamps differ.
    """

    times: np.ndarray  # (times,) the latest timestamp of the bars at each time index
    days: np.ndarray  # (times,) the local date, in days since 1970
    time_indices: np.ndarray  # (rows,) the time index of each row of the panel
    # (rows,) a number that the bars of one time index share if their orders fill at the same moment; None if all do
    fill_groups: np.ndarray | None

    @classmethod
    def of(cls, panel: "Panel") -> Self:
        """Build the timeline that a panel's symbols share, or raise an error if bars overlap or differ in length."""
        _check_lengths(panel)
        return cls._of_daily_bars(panel) if panel.is_daily else cls._of_intraday_bars(panel)

    @classmethod
    def _of_intraday_bars(cls, panel: "Panel") -> Self:
        time_indices, times = _index_times(panel, panel.times)
        _check_grid(panel, times, time_indices)
        return cls(
            times=times,
            days=wall_clock(times, panel.zone) // DAY_NS,
            time_indices=time_indices,
            fill_groups=_fill_groups(panel, times, time_indices),
        )

    @classmethod
    def _of_daily_bars(cls, panel: "Panel") -> Self:
        dates = panel.days
        time_indices, periods = _index_times(panel, period_numbers(dates, panel.bar_ns))
        days = np.empty_like(periods)
        days[time_indices] = dates

        latest = np.full(len(periods), panel.times.min())
        np.maximum.at(latest, time_indices, panel.times)
        # One market's Monday may be stamped after another's Tuesday. The times must still rise, if only by 1 ns.
        offsets = np.arange(len(periods))
        times = np.maximum.accumulate(latest - offsets) + offsets
        return cls(times, days, time_indices, _fill_groups(panel, latest, time_indices))

    def stamps(self, panel: "Panel") -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct timestamps of the panel's bars, and the time index of each."""
        if not panel.is_daily:
            return self.times, np.arange(len(self.times))
        stamp_codes, stamps = pd.factorize(panel.times)
        stamp_indices = np.zeros(len(stamps), int)
        np.maximum.at(stamp_indices, stamp_codes, self.time_indices)
        return stamps, stamp_indices

    def table(self, panel: "Panel", values: np.ndarray) -> np.ndarray:
        """Pivot a value for each row of the panel into a (times, symbols) table, with NaN where there is no bar."""
        table = np.full((len(panel.symbols), len(self.times)), np.nan)
        for line, rows in zip(table, panel.slices(), strict=True):
            line[self.time_indices[rows]] = values[rows]
        return table.T

    def by_row(self, panel: "Panel", table: np.ndarray) -> np.ndarray:
        """Unpivot a (times, symbols) table into a value for each row of the panel."""
        values = np.empty(len(panel), table.dtype)
        for line, rows in zip(table.T, panel.slices(), strict=True):
            values[rows] = line[self.time_indices[rows]]
        return values

    def latest_rows(self, panel: "Panel", first_rows: list[int], patience: float) -> np.ndarray:
        """Return a (times, symbols) table of each symbol's latest panel row, or −1 at times when it is not tradable.

        A symbol is tradable from its row in `first_rows` to its last bar. If that bar is within `patience` time steps
        of the calendar's end and is not a delisting, the symbol may only be suspended, so it stays listed to the end.
        """
        delistings = set(delisting_rows(panel).tolist())
        table = np.full((len(panel.symbols), len(self.times)), -1, np.int32)
        for line, first, stop in zip(table, first_rows, panel.bounds[1:], strict=True):
            if first >= stop:
                continue
            line[self.time_indices[first:stop]] = np.arange(first, stop)
            last_row = stop - 1
            listed_until = self.time_indices[last_row] + 1
            may_return = len(line) - listed_until <= patience and last_row not in delistings
            listed = line if may_return else line[:listed_until]
            np.maximum.accumulate(listed, out=listed)
        return np.ascontiguousarray(table.T)


def delisting_rows(panel: "Panel") -> np.ndarray:
    """Return the rows that are delistings: a symbol's last bar, if it is marked as one or its close falls to 0.

    The close of such a bar is what shareholders were paid for each share.
    """
    bounds = np.array(panel.bounds)
    last_rows = bounds[1:][np.diff(bounds) > 1] - 1
    close = panel.column("close")
    is_delisting = (close[last_rows] == 0) & (close[last_rows - 1] > 0)
    if DELISTED in panel.frame:
        is_delisting |= panel.frame[DELISTED].to_numpy()[last_rows] == 1
    return last_rows[is_delisting]


def check_daily_overlap(panel: "Panel") -> None:
    """Raise an InputError if a daily or longer bar opens before another symbol's bar of the previous date has closed.

    Such an overlap would allow look-ahead. Closing times are known only for 24-hour markets, whose bars last until the
    next timestamp. Other markets' timestamps count only as opening times, and only if they are not local midnight.
    """
    calendar = panel.calendar
    if calendar.fill_groups is None:
        return
    ends = np.full(len(panel), Period.start)
    opens = np.full(len(panel), Period.end)
    for rows, zone in zip(panel.slices(), panel.zones, strict=True):
        times = panel.times[rows]
        if _trades_round_the_clock(panel.column("open")[rows], panel.column("close")[rows]):
            ends[rows] = np.minimum(times + panel.bar_ns, np.r_[times[1:], Period.end])
            opens[rows] = times
        elif zone is not None and (wall_clock(times, zone) % DAY_NS != 0).all():
            opens[rows] = times

    previous_ends = np.full(len(calendar.times) + 1, Period.start)
    np.maximum.at(previous_ends, calendar.time_indices + 1, ends)
    earliest_opens = previous_ends[calendar.time_indices].clip(min=panel.times.min()) - int(MAX_OVERLAP * panel.bar_ns)
    overlaps = opens < earliest_opens
    if overlaps.any():
        opening = int(overlaps.argmax())
        is_date_before = calendar.time_indices == calendar.time_indices[opening] - 1
        running = int(np.where(is_date_before, ends, Period.start).argmax())
        raise InputError(
            f"The symbols' bars overlap: {panel.describe_row(opening)} opens before {panel.describe_row(running)} has "
            "closed, so an order could be decided on a later price. Make all the symbols' bars from shorter ones, "
            "with `tradesim data convert --resample` and one --timezone."
        )


def _index_times(panel: "Panel", keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Build a timeline shared by all symbols from `keys`, which holds each panel row's date or timestamp.

    Return each row's position on the timeline, and the timeline itself: the sorted distinct keys. Raise an InputError
    if a symbol has two bars with one key, or if times × symbols is too large.
    """
    time_indices, distinct = pd.factorize(keys, sort=True)
    cells = len(distinct) * len(panel.symbols)
    if cells > MAX_CELLS:
        raise InputError(
            f"{len(distinct):,} times × {len(panel.symbols):,} symbols make {cells:,} weights, and a portfolio "
            f"takes up to {MAX_CELLS:,}. Use fewer symbols, or longer bars."
        )
    repeats = _index_steps(panel, time_indices) == 0
    if repeats.any():
        raise InputError(
            f"In {panel.describe_row(int(repeats.argmax()) + 1)}, a symbol has its second bar of one date, "
            f"though the bars are of {show_length(panel.bar_ns)}. {_ADVICE}"
        )
    return time_indices, distinct


def _index_steps(panel: "Panel", time_indices: np.ndarray) -> np.ndarray:
    """Return the number of steps on the symbols' shared timeline from each row of the panel to the next.

    `time_indices` is each row's position on that timeline. The result is −1 where the next row is another symbol's.
    """
    steps = np.diff(time_indices)
    steps[np.array(panel.bounds[1:-1], int) - 1] = -1
    return steps


def _fill_groups(panel: "Panel", times: np.ndarray, time_indices: np.ndarray) -> np.ndarray | None:
    """Return a group number for each row, shared by bars of one time index whose orders fill at the same moment.

    Orders fill together if their bars have the same timestamp, and either all or none of those bars have an opening
    price. Return None if that holds for all the symbols at every time.
    """
    has_no_open = np.zeros(len(panel), bool)
    high = panel.column("high")
    low = panel.column("low")
    for rows in panel.slices():
        if len(high[rows]) >= MIN_CLOSES and np.array_equal(high[rows], low[rows]):
            has_no_open[rows] = np.ptp(high[rows]) > 0
    if OPEN_UNKNOWN in panel.frame:
        has_no_open |= panel.column(OPEN_UNKNOWN) > 0
    early_by_ns = times[time_indices] - panel.times
    if not early_by_ns.any() and has_no_open.min() == has_no_open.max():
        return None
    return pd.factorize(2 * early_by_ns + has_no_open)[0]


def _trades_round_the_clock(open_: np.ndarray, close: np.ndarray) -> bool:
    """Return whether each bar opens at about the previous close, as in a market that never shuts."""
    if len(close) < MIN_STEPS:
        return False
    with np.errstate(all="ignore"):
        gaps = open_[1:] / close[:-1] - 1
        returns = close[1:] / close[:-1] - 1
        return bool(np.nansum(gaps**2) < MAX_GAP_VARIANCE * np.nansum(returns**2))


def _check_lengths(panel: "Panel") -> None:
    """Raise an InputError if the symbols have different bar lengths, such as hourly and daily.

    A symbol's bar length is the 20th percentile of the times between its bars, so missing bars do not inflate it.
    """
    length_by_first_row = {}
    for rows in panel.slices():
        steps = np.sort(np.diff(panel.times[rows][:LENGTH_SAMPLE]))
        if len(steps) >= MIN_STEPS:
            length_by_first_row[rows.start] = int(steps[len(steps) // 5])
    if not length_by_first_row:
        return
    short_row, shortest = min(length_by_first_row.items(), key=lambda item: item[1])
    long_row, longest = max(length_by_first_row.items(), key=lambda item: item[1])
    if longest > MAX_LENGTH_RATIO * shortest:
        raise InputError(
            f"The symbols have mixed bar lengths: {show_length(shortest)} from {panel.describe_row(short_row)}, and "
            f"{show_length(longest)} from {panel.describe_row(long_row)}. {_ADVICE}"
        )


def _check_grid(panel: "Panel", times: np.ndarray, time_indices: np.ndarray) -> None:
    """Raise an InputError if one symbol's intraday bar opens before another symbol's earlier bar has closed.

    An order filled at that open could have been decided on a later price. `times` is the symbols' shared timeline, and
    `time_indices` is each row's position on it.
    """
    overlaps_next = np.r_[np.diff(times) < panel.bar_ns, False]
    # A bar that its own symbol follows at the next time is only a short one, such as a session's first.
    overlaps_next[time_indices[:-1][_index_steps(panel, time_indices) == 1]] = False
    if overlaps_next.any():
        time_index = overlaps_next.argmax()
        running = int((time_indices == time_index).argmax())
        opening = int((time_indices == time_index + 1).argmax())
        raise InputError(
            f"The symbols' bars overlap: {panel.describe_row(opening)} opens before {panel.describe_row(running)} has "
            f"closed. {_ADVICE}"
        )

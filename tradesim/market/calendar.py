"""The one calendar that a portfolio's symbols share."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, Period, period_numbers, wall_clock
from tradesim.market.resample import show_length
from tradesim.market.settings import DELISTED, OPEN_UNKNOWN

if TYPE_CHECKING:
    from tradesim.market.panel import Panel

MAX_CELLS = 200_000_000  # times × symbols
MIN_STEPS = 8  # that tell a symbol's bar length
MIN_CLOSES = 50  # bars without a range, that show a symbol to have closes only
MAX_GAP_VARIANCE = 0.02  # as a share of its moves' variance, in a symbol that trades round the clock
MAX_OVERLAP = 0.05  # of a daily bar, which allows for summer time
_ALIKE = "A portfolio needs bars of one length, on one grid. Make them so with `tradesim data convert --resample`."


class Calendar(NamedTuple):
    """A slot is a time at which some symbol has a bar. Daily and slower bars meet by their local date."""

    times: np.ndarray  # (slots,) the latest stamp in each
    days: np.ndarray  # (slots,) its local date, in days since 1970
    time_indices: np.ndarray  # (rows,) of each of the panel's rows
    stamps: np.ndarray  # the bars' distinct stamps
    stamp_indices: np.ndarray  # and the slot of each
    fill_groups: (
        np.ndarray | None
    )  # (rows,) equal within a slot where orders fill at the same time; None if they all do

    @classmethod
    def of(cls, panel: "Panel") -> Self:
        _check_lengths(panel)
        dates = panel.days if panel.is_daily else None
        keys = panel.times if dates is None else period_numbers(dates, panel.bar_ns)
        slots, distinct = pd.factorize(keys, sort=True)
        if (cells := len(distinct) * len(panel.symbols)) > MAX_CELLS:
            raise InputError(
                f"{len(distinct):,} times × {len(panel.symbols):,} symbols make {cells:,} weights, and a portfolio "
                f"takes up to {MAX_CELLS:,}. Use fewer symbols, or longer bars."
            )
        follows = np.diff(slots)
        follows[np.array(panel.bounds[1:-1], int) - 1] = -1  # not from one symbol into the next
        if not follows.all():
            raise InputError(
                f"In {panel.describe_row(int((follows == 0).argmax()) + 1)}, a symbol has its second bar of one date, "
                f"though the bars are of {show_length(panel.bar_ns)}. {_ALIKE}"
            )
        if dates is None:
            _check_grid(panel, distinct, slots, follows)
            days = wall_clock(distinct, panel.zone) // DAY_NS
            return cls(distinct, days, slots, distinct, np.arange(len(distinct)), _moments(panel, distinct, slots))
        latest, days, order = (
            np.full(len(distinct), panel.times.min()),
            np.empty_like(distinct),
            np.arange(len(distinct)),
        )
        np.maximum.at(latest, slots, panel.times)
        days[slots] = dates
        # One market's Monday may be stamped after another's Tuesday, and the times must still rise.
        times, (codes, stamps) = np.maximum.accumulate(latest - order) + order, pd.factorize(panel.times)
        stamp_indices = np.zeros(len(stamps), int)
        np.maximum.at(stamp_indices, codes, slots)
        return cls(times, days, slots, stamps, stamp_indices, _moments(panel, latest, slots))

    def table(self, panel: "Panel", values: np.ndarray) -> np.ndarray:
        """(slots, symbols), from a value for each of the panel's rows."""
        table = np.full((len(panel.symbols), len(self.times)), np.nan)
        for line, rows in zip(table, panel.slices(), strict=True):
            line[self.time_indices[rows]] = values[rows]
        return table.T

    def by_row(self, panel: "Panel", table: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [line[self.time_indices[rows]] for line, rows in zip(table.T, panel.slices(), strict=True)]
        )

    def latest_rows(self, panel: "Panel", ready: list[int], patience: float) -> np.ndarray:
        """(slots, symbols): each symbol's latest row, or −1 before it is `ready` and after its last bar. One that
        lacks no more than `patience` of the last slots has not ended, unless its last bar is a delisting."""
        delistings = set(delisting_rows(panel).tolist())
        table = np.full((len(panel.symbols), len(self.times)), -1, np.int32)
        for line, first, stop in zip(table, ready, panel.bounds[1:], strict=True):
            if first < stop:
                line[self.time_indices[first:stop]] = np.arange(first, stop)
                until = self.time_indices[stop - 1] + 1
                may_return = len(line) - until <= patience and stop - 1 not in delistings
                listed = line[: None if may_return else until]
                np.maximum.accumulate(listed, out=listed)
        return np.ascontiguousarray(table.T)


def delisting_rows(panel: "Panel") -> np.ndarray:
    """Return the symbols' last rows whose close is what holders were paid: those marked so, or that fall to 0."""
    bounds = np.array(panel.bounds)
    last = bounds[1:][np.diff(bounds) > 1] - 1
    close = panel.column("close")
    is_delisting = (close[last] == 0) & (close[last - 1] > 0)
    if DELISTED in panel.frame:
        is_delisting |= panel.frame[DELISTED].to_numpy()[last] == 1
    return last[is_delisting]


def _moments(panel: "Panel", times: np.ndarray, slots: np.ndarray) -> np.ndarray | None:
    """Return `Calendar.fill_groups`. Orders fill together if their bars have one stamp, and all or none have opens."""
    no_open = np.zeros(len(panel), bool)
    high, low = panel.column("high"), panel.column("low")
    for rows in panel.slices():
        if len(high[rows]) >= MIN_CLOSES and np.array_equal(high[rows], low[rows]):
            no_open[rows] = np.ptp(high[rows]) > 0
    if OPEN_UNKNOWN in panel.frame:
        no_open |= panel.column(OPEN_UNKNOWN) > 0
    early_by = times[slots] - panel.times
    if not early_by.any() and no_open.min() == no_open.max():
        return None
    return pd.factorize(2 * early_by + no_open)[0]


def check_daily_overlap(panel: "Panel") -> None:
    """Refuse daily or slower bars that open while another symbol's bar of the date before is still running.

    Only a market that trades round the clock is known to run until its next stamp. A share's stamp does not say when it
    closes and, if it is a local midnight, does not say when it opens either.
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
    last_ends = np.full(len(calendar.times) + 1, Period.start)
    np.maximum.at(last_ends, calendar.time_indices + 1, ends)
    overlaps = opens < last_ends[calendar.time_indices].clip(min=panel.times.min()) - int(MAX_OVERLAP * panel.bar_ns)
    if overlaps.any():
        opening = int(overlaps.argmax())
        running = int(
            np.where(calendar.time_indices == calendar.time_indices[opening] - 1, ends, Period.start).argmax()
        )
        raise InputError(
            f"The symbols' bars overlap: {panel.describe_row(opening)} opens before {panel.describe_row(running)} has "
            "closed, so an order could be decided on a later price. Make all the symbols' bars from shorter ones, "
            "with `tradesim data convert --resample` and one --timezone."
        )


def _trades_round_the_clock(open_: np.ndarray, close: np.ndarray) -> bool:
    """Return whether each open is the close before it, or nearly."""
    if len(close) < MIN_STEPS:
        return False
    with np.errstate(all="ignore"):
        gaps = open_[1:] / close[:-1] - 1
        moves = close[1:] / close[:-1] - 1
        return bool(np.nansum(gaps**2) < MAX_GAP_VARIANCE * np.nansum(moves**2))


def _check_lengths(panel: "Panel") -> None:
    """A symbol that misses many bars still has some that follow each other, so its shorter steps tell."""
    steps = {rows.start: np.sort(np.diff(panel.times[rows][:1000])) for rows in panel.slices()}
    lengths = {first: int(each[len(each) // 5]) for first, each in steps.items() if len(each) >= MIN_STEPS}
    if lengths and max(lengths.values()) > 1.4 * min(lengths.values()):
        short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise InputError(
            f"The symbols have mixed bar lengths: {show_length(lengths[short])} from {panel.describe_row(short)}, and "
            f"{show_length(lengths[long])} from {panel.describe_row(long)}. {_ALIKE}"
        )


def _check_grid(panel: "Panel", times: np.ndarray, slots: np.ndarray, follows: np.ndarray) -> None:
    """If a bar opened while another symbol's was still running, its order could be decided on a later price."""
    overlaps = np.r_[np.diff(times) < panel.bar_ns, False]
    overlaps[slots[:-1][follows == 1]] = False  # a short bar, such as a session's first
    if overlaps.any():
        running, opening = (int((slots == overlaps.argmax() + later).argmax()) for later in (0, 1))
        raise InputError(
            f"The symbols' bars overlap: {panel.describe_row(opening)} opens before {panel.describe_row(running)} has "
            f"closed. {_ALIKE}"
        )

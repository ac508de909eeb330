"""The one calendar that a portfolio's symbols share."""

from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, calendar_slots, wall_clock
from tradesim.market.resample import show_length

if TYPE_CHECKING:
    from tradesim.market.pool import Pool

MOST_CELLS = 200_000_000  # times × symbols
FEWEST_STEPS = 8  # that tell a symbol's bar length
_ALIKE = "A portfolio needs bars of one length, on one grid. Make them so with `tradesim data convert --resample`."


class Calendar(NamedTuple):
    """A slot is a time at which some symbol has a bar. Daily and slower bars meet by their local date."""

    times: np.ndarray  # (slots,) the latest stamp in each
    days: np.ndarray  # (slots,) its local date, in days since 1970
    slots: np.ndarray  # (rows,) of each of the pool's rows
    stamps: np.ndarray  # the bars' distinct stamps
    stamp_slots: np.ndarray  # and the slot of each

    @classmethod
    def of(cls, pool: "Pool") -> Self:
        _check_lengths(pool)
        dates = pool.days if pool.is_daily else None
        keys = pool.times if dates is None else calendar_slots(dates, pool.bar_ns)
        slots, distinct = pd.factorize(keys, sort=True)
        if (cells := len(distinct) * len(pool.symbols)) > MOST_CELLS:
            raise InputError(
                f"{len(distinct):,} times × {len(pool.symbols):,} symbols make {cells:,} weights, and a portfolio "
                f"takes up to {MOST_CELLS:,}. Use fewer symbols, or longer bars."
            )
        follows = np.diff(slots)
        follows[np.array(pool.bounds[1:-1], int) - 1] = -1  # not from one symbol into the next
        if not follows.all():
            raise InputError(
                f"In {pool.describe_row(int((follows == 0).argmax()) + 1)}, a symbol has its second bar of one date, "
                f"though the bars are of {show_length(pool.bar_ns)}. {_ALIKE}"
            )
        if dates is None:
            _check_grid(pool, distinct, slots, follows)
            return cls(distinct, wall_clock(distinct, pool.zone) // DAY_NS, slots, distinct, np.arange(len(distinct)))
        latest, days, order = (
            np.full(len(distinct), pool.times.min()),
            np.empty_like(distinct),
            np.arange(len(distinct)),
        )
        np.maximum.at(latest, slots, pool.times)
        days[slots] = dates
        # One market's Monday may be stamped after another's Tuesday, and the times must still rise.
        times, (codes, stamps) = np.maximum.accumulate(latest - order) + order, pd.factorize(pool.times)
        stamp_slots = np.zeros(len(stamps), int)
        np.maximum.at(stamp_slots, codes, slots)
        return cls(times, days, slots, stamps, stamp_slots)

    def table(self, pool: "Pool", values: np.ndarray) -> np.ndarray:
        """(slots, symbols), from a value for each of the pool's rows."""
        table = np.full((len(pool.symbols), len(self.times)), np.nan)
        for line, rows in zip(table, pool.slices(), strict=True):
            line[self.slots[rows]] = values[rows]
        return table.T

    def by_row(self, pool: "Pool", table: np.ndarray) -> np.ndarray:
        return np.concatenate([line[self.slots[rows]] for line, rows in zip(table.T, pool.slices(), strict=True)])

    def latest_rows(self, pool: "Pool", ready: list[int], patience: float) -> np.ndarray:
        """(slots, symbols): each symbol's latest row, or −1 before it is `ready` and after its last bar. One that
        lacks no more than `patience` of the last slots has not ended."""
        table = np.full((len(pool.symbols), len(self.times)), -1, np.int32)
        for line, first, stop in zip(table, ready, pool.bounds[1:], strict=True):
            if first < stop:
                line[self.slots[first:stop]] = np.arange(first, stop)
                until = self.slots[stop - 1] + 1
                listed = line[: None if len(line) - until <= patience else until]
                np.maximum.accumulate(listed, out=listed)
        return np.ascontiguousarray(table.T)


def _check_lengths(pool: "Pool") -> None:
    """A symbol that misses many bars still has some that follow each other, so its shorter steps tell."""
    steps = {rows.start: np.sort(np.diff(pool.times[rows][:1000])) for rows in pool.slices()}
    lengths = {first: int(each[len(each) // 5]) for first, each in steps.items() if len(each) >= FEWEST_STEPS}
    if lengths and max(lengths.values()) > 1.4 * min(lengths.values()):
        short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise InputError(
            f"The symbols have mixed bar lengths: {show_length(lengths[short])} from {pool.describe_row(short)}, and "
            f"{show_length(lengths[long])} from {pool.describe_row(long)}. {_ALIKE}"
        )


def _check_grid(pool: "Pool", times: np.ndarray, slots: np.ndarray, follows: np.ndarray) -> None:
    """If a bar opened while another symbol's was still running, its order could be decided on a later price."""
    overlaps = np.r_[np.diff(times) < pool.bar_ns, False]
    overlaps[slots[:-1][follows == 1]] = False  # a short bar, such as a session's first
    if overlaps.any():
        running, opening = (int((slots == overlaps.argmax() + later).argmax()) for later in (0, 1))
        raise InputError(
            f"The symbols' bars overlap: {pool.describe_row(opening)} opens before {pool.describe_row(running)} has "
            f"closed. {_ALIKE}"
        )

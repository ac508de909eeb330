"""Adds up returns in blocks of a few bars, from which correlations are estimated.

Markets that close hours apart share news across two daily bars, so their one-bar returns understate their correlation.
Blocks and refreshes follow the clock, and not a count of bars, so they do not depend on where the bars start.
"""

from typing import NamedTuple, Self

import numpy as np

from tradesim.market.panel import Panel
from tradesim.market.periods import (
    DAY_NS,
    HOUR_NS,
    MIN_DAILY_NS,
    MIN_WEEKLY_NS,
    WEEK_NS,
    YEAR_NS,
    period_numbers,
)
from tradesim.market.volatility import bar_returns

BLOCK_BARS = 4  # of intraday bars
MIN_BLOCK_NS = HOUR_NS
DAILY_BLOCK_NS = WEEK_NS // 2  # From 1970-01-01, these run from Thursday to Sunday and from Monday to Wednesday.
REFRESH_BLOCKS = 8


def block_numbers(times_ns: np.ndarray, bar_ns: int) -> np.ndarray:
    """Return the number of the block that each time is in. A weekly or monthly bar is a block by itself."""
    if bar_ns >= MIN_WEEKLY_NS:
        return period_numbers(times_ns // DAY_NS, bar_ns)
    return times_ns // _block_ns(bar_ns)


def refresh_blocks(bar_ns: int) -> int:
    """Return the number of blocks from one estimate of the correlations to the next, which is at least a day."""
    return max(REFRESH_BLOCKS, DAY_NS // _block_ns(bar_ns))


def _block_ns(bar_ns: int) -> int:
    return DAILY_BLOCK_NS if bar_ns >= MIN_DAILY_NS else max(BLOCK_BARS * bar_ns, MIN_BLOCK_NS)


class Blocks(NamedTuple):
    """Each symbol's returns, summed over every block in which any symbol has a bar, as (symbols, blocks) tables."""

    numbers: np.ndarray  # (blocks,) as `block_numbers` gives them
    of_time: np.ndarray  # (times,) the number of the block that each of the calendar's times is in
    returns: np.ndarray  # in units of the symbol's volatility; 0 if it did not move, or has no estimate yet
    surprises: np.ndarray  # the sum of squared returns, each over the yearly variance that was predicted for it
    years: np.ndarray  # the time that those returns cover, which is what their sum would be if the predictions held

    @classmethod
    def of(cls, panel: Panel, volatility: np.ndarray) -> Self:
        """Return the blocks of a panel, given the yearly volatility at each row, which is NaN where it is unknown."""
        calendar = panel.calendar
        of_time = block_numbers(calendar.days * DAY_NS if panel.is_daily else calendar.times, panel.bar_ns)
        numbers, block_of_time = np.unique(of_time, return_inverse=True)
        returns, surprises, years = np.zeros((3, len(panel.symbols), len(numbers)))
        close = panel.column("close")
        for symbol, rows in enumerate(panel.slices()):
            blocks = block_of_time[calendar.time_indices[rows][1:]]
            changes = bar_returns(close[rows])[1:]
            leverage = np.fmax(1 / volatility[rows], 0)  # 0 where the volatility is unknown
            before, after = leverage[:-1], leverage[1:]
            # The volatility after a return includes it, and so limits how large a jump can look.
            returns[symbol] = np.bincount(blocks, changes * after, len(numbers))
            surprises[symbol] = np.bincount(blocks, np.square(changes * before), len(numbers))
            years[symbol] = np.bincount(blocks, np.diff(panel.times[rows]) * (before > 0), len(numbers)) / YEAR_NS
        years[surprises == 0] = 0  # a halt
        return cls(numbers, of_time, returns, surprises, years)

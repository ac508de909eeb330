"""The data that a forecast is fitted to: future returns in units of ATR over the close, cut into folds by time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tradesim.compiler import threads
from tradesim.engine import Event, Simulation

HORIZONS = (1, 4, 16, 64)  # in bars
FOLDS = 8
# A block is a short span of time, and counts as one piece of evidence however many symbols have bars in it.
BLOCKS_PER_FOLD = 512
MIN_ROWS = 200  # with fewer, no forecast is fitted
MAX_RETURN = 5.0  # in volatility units. Returns are clipped to this, so that one crash cannot decide the model
BARS_PER_PASS = 2**13  # whose returns are computed at a time, so that the bars stay in the CPU's cache

Progress = Callable[[float], None]  # is told the share of the work that is done


@dataclass(frozen=True)
class Sample:
    """The bars that a forecast is fitted to, in time order, with their future returns and cross-validation folds."""

    rows: np.ndarray  # (rows,) indices into the panel
    returns: np.ndarray  # (horizons, rows) float32: the mean return per bar over each of `HORIZONS`
    block_bounds: np.ndarray  # (FOLDS × BLOCKS_PER_FOLD + 1,) where each block begins in `rows`, and the last one ends
    fold_starts: np.ndarray  # (FOLDS − 1,) the time at which each fold after the first begins

    @classmethod
    def of(cls, simulation: Simulation, ranges: list[range], relative: bool = False) -> Self:
        """Return the tradable bars in these ranges, with their future returns and their cross-validation folds.

        Future returns are cut off at the end of their range or fold. With `relative`, each return has the mean over the
        symbols at its time subtracted.
        """
        rows = tradable_rows(simulation, ranges)
        returns = next_returns(simulation, rows)
        if relative:
            returns = subtract_cross_sectional_mean(returns, simulation, rows)

        times = simulation.panel.aligned_times[rows]
        order = np.argsort(times, kind="stable")
        sorted_times = times[order]
        blocks = FOLDS * BLOCKS_PER_FOLD
        block_starts = sorted_times[np.arange(blocks) * len(rows) // blocks]
        block_bounds = np.r_[sorted_times.searchsorted(block_starts), len(rows)]
        fold_starts = block_starts[BLOCKS_PER_FOLD::BLOCKS_PER_FOLD]

        horizon_returns = _purged_horizon_returns(returns, rows, fold_starts.searchsorted(times, "right"))
        threads.for_each(lambda each: np.copyto(each, each.take(order)), list(horizon_returns))
        return cls(rows[order], horizon_returns, block_bounds, fold_starts)

    @property
    def fold_bounds(self) -> np.ndarray:
        """Return the offset in the sample at which each cross-validation fold begins, then where the last one ends."""
        return self.block_bounds[::BLOCKS_PER_FOLD]

    def chunks(self, fold: int, size: int) -> list[slice]:
        """Return slices of up to `size` rows, which together cover one fold of the sample in order."""
        first, stop = self.fold_bounds[fold : fold + 2].tolist()
        return [slice(start, min(start + size, stop)) for start in range(first, stop, size)]

    def blocks_in(self, chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the blocks that have rows in this slice of the sample, and the offset in it at which each begins."""
        first, last = self.block_bounds.searchsorted((chunk.start, chunk.stop - 1), "right") - 1
        bounds = np.maximum(self.block_bounds[first : last + 2] - chunk.start, 0)
        has_rows = np.flatnonzero(bounds[1:] > bounds[:-1])
        return first + has_rows, bounds[has_rows]


def for_each_fold(work: Callable[[int], None], progress: Progress | None = None) -> None:
    """Call `work` with each fold's number, on all the cores. A fold has one thread, so no sum depends on the cores."""
    lock = threading.Lock()
    finished = []

    def work_and_report(fold: int) -> None:
        work(fold)
        with lock:
            finished.append(fold)
            if progress is not None:
                progress(len(finished) / FOLDS)

    threads.for_each(work_and_report, range(FOLDS))


def _purged_horizon_returns(returns: np.ndarray, rows: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return, for each horizon h in `HORIZONS`, the sum of the h one-bar returns that start at each row, divided by h.

    A sum stops at a gap in the rows and at the end of its fold, so that no return leaks from one fold into another.
    """
    run_starts = np.flatnonzero((np.diff(rows) != 1) | (np.diff(folds) != 0)) + 1
    run_bounds = np.r_[0, run_starts, len(rows)]
    run_ends = run_bounds[1:].repeat(np.diff(run_bounds))
    cumulative = np.r_[0, returns.cumsum(), np.zeros(max(HORIZONS))]
    horizon_returns = np.empty((len(HORIZONS), len(rows)), np.float32)
    for start in range(0, len(rows), BARS_PER_PASS):
        stop = min(start + BARS_PER_PASS, len(rows))
        bars_left = run_ends[start:stop] - np.arange(start, stop)
        at_run_end = cumulative[run_ends[start:stop]]
        for horizon, sums in zip(HORIZONS, horizon_returns, strict=True):
            at_horizon = np.where(horizon <= bars_left, cumulative[start + horizon : stop + horizon], at_run_end)
            sums[start:stop] = (at_horizon - cumulative[start:stop]) * (1 / horizon)
    return horizon_returns


def decision_rows(ranges: list[range]) -> np.ndarray:
    """Return the indices of all but the last two bars of each range.

    A decision at a close earns the return between the next two opens, so those two bars must be in the range too.
    """
    return np.concatenate([np.arange(rows.start, rows.stop - 2) for rows in ranges])


def tradable_rows(simulation: Simulation, ranges: list[range]) -> np.ndarray:
    """Return the indices of the bars in these ranges at whose close an order could be placed and its return measured.

    That leaves out the last two bars of each range, any bar whose next bar is outside trading hours, and any bar that
    is outside a portfolio's universe.
    """
    rows = decision_rows(ranges)
    if simulation.member_rows is not None:
        rows = rows[simulation.member_rows[rows]]
    if not simulation.settings.has_hours:
        return rows
    outside_hours = simulation.panel.sessions(simulation.settings).outside
    return rows[~outside_hours[rows + 1]]


def next_returns(simulation: Simulation, rows: np.ndarray, until_close: bool = False) -> np.ndarray:
    """Return the clipped one-bar return of a long position ordered at each bar's close, in units of ATR over the close.

    It runs from the next open, where the order fills, to the open after that. It ends at the close before that
    open if `until_close` is set, or at the end of a session under `flat_overnight`. It is 0 if the next bar is halted.
    """
    bars = simulation.raw_bars
    returns = np.empty(len(rows))
    for start in range(0, len(rows), BARS_PER_PASS):
        part = slice(start, start + BARS_PER_PASS)
        returns[part] = _next_returns(simulation, bars, rows[part], until_close)
    return returns


def variance_drag(volatility_unit: Any, returns: np.ndarray) -> Any:
    """Return the growth that variance takes in a bar from a position as large as the equity: half its variance.

    The `returns`, and the result, are in units of ATR over the close. `volatility_unit` is one such unit or an array.
    """
    return volatility_unit * returns.var() / 2


def _next_returns(simulation: Simulation, bars: np.ndarray, rows: np.ndarray, until_close: bool) -> np.ndarray:
    """Return `next_returns` at a few rows, given the simulation's raw bars."""
    next_rows = rows + 1
    entry_price = bars["open"][next_rows]
    exit_price = bars["close"][next_rows] if until_close else bars["open"][rows + 2]
    if simulation.settings.flat_overnight:
        ends_session = simulation.market.extras["events"][rows + 2] & Event.NEW_SESSION
        exit_price = np.where(ends_session, bars["close"][next_rows], exit_price)
    with np.errstate(all="ignore"):
        returns = (exit_price - entry_price) / (np.abs(bars["close"][rows]) * bars["vol"][rows])
    returns[np.isnan(returns) | simulation.market.halted[next_rows]] = 0
    return returns.clip(-MAX_RETURN, MAX_RETURN)


def cross_sectional_mean(values: np.ndarray, simulation: Simulation, rows: np.ndarray) -> np.ndarray:
    """Return the mean of `values` across symbols at each time of the shared calendar, or 0 at a time without any.

    `values[i]` belongs to the bar whose index is `rows[i]`.
    """
    time_indices = simulation.panel.calendar.time_indices[rows]
    return np.bincount(time_indices, values) / np.bincount(time_indices).clip(min=1)


def subtract_cross_sectional_mean(values: np.ndarray, simulation: Simulation, rows: np.ndarray) -> np.ndarray:
    """Return each row's value less the mean of all the symbols' values at the same time."""
    return values - cross_sectional_mean(values, simulation, rows)[simulation.panel.calendar.time_indices[rows]]


def leave_each_fold_out(by_fold: np.ndarray) -> np.ndarray:
    """Turn per-fold sums into training-set sums for cross-validation, along the first axis.

    Entry k of the result sums every fold except k, and one extra last entry sums all the folds.
    """
    total = by_fold.sum(axis=0, keepdims=True)
    return np.concatenate([total - by_fold, total])

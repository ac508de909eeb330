"""What a forecast is fitted to: later returns in ordinary moves, cut into folds by time, and what trading costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from tradesim.backtesting.run import follow
from tradesim.backtesting.spans import SymbolSpan
from tradesim.engine.packing import bar_table
from tradesim.engine.portfolio.weights import equal_share
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Event

HORIZONS = (1, 4, 16, 64)  # bars
FOLDS, BLOCKS = 8, 512  # blocks of time in each fold: bars of one time are one piece of evidence, whatever their symbol
MAX_MOVES = 5.0  # a return is clipped to this many ordinary moves, so that one crash cannot write the model
CHUNK = 4096  # rows
TRIAL_ORDERS = 200


@dataclass(frozen=True)
class Sample:
    rows: np.ndarray  # of the panel, in the order of its clock
    returns: np.ndarray  # (horizons, rows) float32: the mean a bar over each horizon
    bounds: np.ndarray  # (FOLDS × BLOCKS + 1,) of the blocks, in `rows`
    edges: np.ndarray  # (FOLDS − 1,) the time at which each fold but the first begins

    @classmethod
    def of(cls, simulation: Simulation, pieces: list[range], relative: bool = False) -> Self:
        """Nothing is read beyond the end of a piece."""
        panel, rows = simulation.panel, tradable_rows(simulation, pieces)
        moves = next_returns(simulation, rows)
        if relative:
            slots = panel.calendar.time_indices[rows]
            moves -= (np.bincount(slots, moves) / np.bincount(slots).clip(min=1))[slots]
        order = np.argsort(times := panel.aligned_times[rows], kind="stable")
        starts = times[order[np.arange(FOLDS * BLOCKS) * len(rows) // (FOLDS * BLOCKS)]]
        edges = starts[BLOCKS::BLOCKS]
        # Purged: a horizon stops at its fold's end, so no return is both fitted to and scored on.
        cuts = np.flatnonzero((np.diff(rows) != 1) | (np.diff(edges.searchsorted(times, "right")) != 0)) + 1
        places, sums = np.arange(len(rows)), np.r_[0, moves.cumsum()]
        ends = np.r_[cuts, len(rows)][cuts.searchsorted(places, "right")]
        returns = [((sums[np.minimum(places + h, ends)] - sums[:-1]) / h)[order].astype("f4") for h in HORIZONS]
        return cls(rows[order], np.array(returns), np.r_[times[order].searchsorted(starts), len(rows)], edges)

    def chunks(self) -> Iterator[tuple[int, slice]]:
        """A few rows at a time, with their fold."""
        for fold, (first, stop) in enumerate(pairwise(self.bounds[::BLOCKS].tolist())):
            for start in range(first, stop, CHUNK):
                yield fold, slice(start, min(start + CHUNK, stop))


def decision_rows(pieces: list[range]) -> np.ndarray:
    """Those whose next move ends within their piece."""
    return np.concatenate([np.arange(piece.start, piece.stop - 2) for piece in pieces])


def tradable_rows(simulation: Simulation, pieces: list[range]) -> np.ndarray:
    """The `decision_rows` whose orders would reach a session."""
    rows, settings = decision_rows(pieces), simulation.settings
    return rows[~simulation.panel.sessions(settings).outside[rows + 1]] if settings.has_hours else rows


def next_returns(simulation: Simulation, rows: np.ndarray) -> np.ndarray:
    """From the open at which an order decided at each row would fill to the next open, in ordinary moves."""
    bars = bar_table(simulation.panel)
    until = bars["open"][rows + 2]
    if simulation.settings.flat_overnight:
        until = np.where(
            simulation.market.extras["events"][rows + 2] & Event.NEW_SESSION, bars["close"][rows + 1], until
        )
    with np.errstate(all="ignore"):
        moves = (until - bars["open"][rows + 1]) / (np.abs(bars["close"][rows]) * bars["vol"][rows])
    moves = np.nan_to_num(moves).clip(-MAX_MOVES, MAX_MOVES)
    return moves * ~simulation.market.halted[rows + 1]


def trading_cost(simulation: Simulation, rows: np.ndarray) -> float:
    """Of an order, in ordinary moves of its value, as the step charges it for round trips at some of these rows."""
    panel, costs = simulation.panel, []
    vol, target = bar_table(panel)["vol"], max(simulation.settings.positions, key=abs)
    if simulation.settings.portfolio:
        target = equal_share(simulation.settings, len(panel.symbols))
    for row in rows[:: max(len(rows) // TRIAL_ORDERS, 1)].tolist():
        symbol = int(np.searchsorted(panel.bounds, row, "right")) - 1
        replay = follow(SymbolSpan(simulation, symbol, range(row, row + 3)), np.array([target, 0, 0]))
        fills = replay.fills
        if value := np.abs(fills["units"] * fills["price"]).sum() * replay.rules.multiplier:
            costs.append((fills["fee"] + fills["slippage"]).sum() / (value * vol[row]))
    # A price that has stood still has next to no ordinary move, and must not speak for the rest.
    return float(np.minimum(costs, np.quantile(costs, 0.9)).mean()) if costs else 0.0

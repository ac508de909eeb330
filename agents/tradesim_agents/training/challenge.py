"""Whether a checkpoint has shown itself better than the forecast's rule, on a validation period that is mostly noise.

What the forecast says a position is worth, and what it costs, are known almost exactly. The rest of its return is luck
unless it is large. So waiting out high costs counts in full at once, and a lucky run of trades does not.
"""

from collections.abc import Iterable

import numpy as np

from tradesim.engine.packing import bar_table
from tradesim.evaluation.metrics import log_returns, returns_of
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.trades import cost_shares
from tradesim_agents.learners.problem import Problem

BLOCKS = 64  # of time, whose sums are taken as independent
KNOWN_ERRORS, REST_ERRORS = 1.5, 2.5  # standard errors that are put down to luck: the best of 20 has plenty


class Challenge:
    def __init__(self, problem: Problem, rule: Iterable[Replay]) -> None:
        """`rule` has the replays of the validation period by the policy to beat. With no forecast, none is known."""
        simulation, (start, end) = problem.simulation, (problem.validation.start, problem.validation.end)
        bars, times = bar_table(simulation.pool), simulation.pool.times
        with np.errstate(invalid="ignore"):  # at a price of 0
            moves = np.nan_to_num(np.abs(bars["close"]) * bars["vol"])
        # In points of price.
        self._forecasts = problem.fitted.slope * simulation.market.forecast * moves if problem.fitted else None
        times = np.unique(times[(start <= times) & (times <= end)])
        self._edges = times[np.arange(1, BLOCKS) * len(times) // BLOCKS]
        self._rule = self._sums(rule)

    def gain_bps(self, replays: Iterable[Replay]) -> float:
        """Over the rule, a bar, less what could be luck."""
        sums = self._sums(replays)
        known, rest, _ = sums - self._rule
        doubt, luck = np.sqrt(BLOCKS) * KNOWN_ERRORS * known.std(), np.sqrt(BLOCKS) * REST_ERRORS * rest.std()
        return float(1e4 * (known.sum() - doubt + rest.sum() - np.clip(rest.sum(), -luck, luck)) / sums[2].sum())

    def _sums(self, replays: Iterable[Replay]) -> np.ndarray:
        """(3, BLOCKS): the known part of the growth, the rest, and the bars."""
        sums = np.zeros((3, BLOCKS))
        for replay in replays:
            equity, blocks = replay.tape.equity, self._edges.searchsorted(replay.times[:-1], "right")
            rest = returns_of(equity) - self._known(replay)
            for total, values in zip(sums, (log_returns(equity) - rest, rest, None), strict=True):
                total += np.bincount(blocks, values, BLOCKS)
        return sums

    def _known(self, replay: Replay) -> np.ndarray | float:
        if self._forecasts is None:
            return 0.0
        rows, equity = replay.rows, replay.tape.equity[:-1]
        money = replay.per_bar("held")[1:] * replay.rules.multiplier * self._forecasts[rows.start : rows.stop - 1]
        return np.divide(money, equity, out=np.zeros(len(money)), where=equity > 0) - cost_shares(replay)

"""Whether a checkpoint has shown itself better than the forecast's rule, on a validation period that is mostly noise.

What the forecast says a position is worth, and what it costs, are known almost exactly. The rest of its return is luck
unless it is large. So waiting out high costs counts in full at once, and a lucky run of trades does not.
"""

import math
from collections.abc import Iterable

import numpy as np

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.metrics import log_returns, simple_returns
from tradesim.backtesting.record import Record
from tradesim.engine.packing import bar_table
from tradesim_agents.learners.problem import Problem

BLOCKS = 64  # of time, whose sums are taken as independent
KNOWN_ERRORS, REST_ERRORS = 1.5, 2.5  # standard errors that are put down to luck: the best of 20 has plenty


class PairedTest:
    def __init__(self, problem: Problem, rule: Iterable[Record], by_risk: bool = False) -> None:
        """`rule` has the replays of the validation period by the policy to beat. With no forecast, none is known.
        `by_risk` sizes each challenger to that policy's risk, so that only a higher Sharpe ratio can win."""
        simulation, (start, end) = problem.simulation, (problem.validation.start, problem.validation.end)
        bars, times = bar_table(simulation.panel), simulation.panel.times
        with np.errstate(invalid="ignore"):  # at a price of 0
            moves = np.nan_to_num(np.abs(bars["close"]) * bars["vol"])
        # In points of price.
        self._forecasts = problem.fitted.slope * simulation.market.forecast * moves if problem.fitted else None
        times = np.unique(times[(start <= times) & (times <= end)])
        self._edges = times[np.arange(1, BLOCKS) * len(times) // BLOCKS]
        self._rule, self._by_risk = self._sums(rule), by_risk

    def gain_bps(self, replays: Iterable[Record]) -> float:
        """Over the rule, a bar, less what could be luck."""
        sums = self._sums(replays)
        risks = self._rule[3].sum(), sums[3].sum()
        known, rest = (
            sums[:2] * (math.sqrt(risks[0] / risks[1]) if self._by_risk and all(risks) else 1) - self._rule[:2]
        )
        doubt, luck = np.sqrt(BLOCKS) * KNOWN_ERRORS * known.std(), np.sqrt(BLOCKS) * REST_ERRORS * rest.std()
        return float(1e4 * (known.sum() - doubt + rest.sum() - np.clip(rest.sum(), -luck, luck)) / sums[2].sum())

    def _sums(self, replays: Iterable[Record]) -> np.ndarray:
        """(4, BLOCKS): the known part of the growth, the rest, the bars, and the squares of their returns."""
        sums = np.zeros((4, BLOCKS))
        for replay in replays:
            equity, blocks = replay.excess, self._edges.searchsorted(replay.times[:-1], "right")
            rest = simple_returns(equity) - self._known(replay)
            for total, values in zip(
                sums, (log_returns(equity) - rest, rest, None, np.square(simple_returns(equity))), strict=True
            ):
                total += np.bincount(blocks, values, BLOCKS)
        return sums

    def _known(self, replay: Record) -> np.ndarray | float:
        if self._forecasts is None:
            return 0.0
        money, equity = replay.over_legs(self._forecast_money)[1:], replay.equity[:-1]
        return np.divide(money, equity, out=np.zeros(len(money)), where=equity > 0) - replay.cost_shares()

    def _forecast_money(self, leg: LegRecord) -> np.ndarray:
        assert self._forecasts is not None
        return leg.held * leg.rules.multiplier * np.r_[0, self._forecasts[leg.rows.start : leg.rows.stop - 1]]

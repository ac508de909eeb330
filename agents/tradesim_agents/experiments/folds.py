"""Walk-forward folds, and the one account that is handed from each fold's policy to the next."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.evaluation.backtest import evaluate
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.result import BacktestResult
from tradesim.market.periods import Period
from tradesim.market.splits import FEWEST_BARS, Splits, split_at
from tradesim.policies.policy import Policy
from tradesim_agents.experiments.settings import WalkForwardSettings
from tradesim_agents.training.problem import divide, tradable_times

Leg = tuple[Period, Sequence[Policy]]  # a test period, and its policy for each seed


def plan_folds(simulation: Simulation, settings: WalkForwardSettings) -> list[Splits]:
    """The first fold is an ordinary split, with its test period cut short. Each later one moves all of it forward."""
    times, whole = tradable_times(simulation, settings), divide(simulation, settings)
    validation_from, test_from = times.searchsorted([whole.validation.start, whole.test.start]).tolist()
    if (test_bars := len(times) - test_from) < settings.folds * FEWEST_BARS:
        raise InputError(
            f"Too few bars: {settings.folds:,} folds would share {test_bars:,} test bars, and each needs "
            f"{FEWEST_BARS}. Use fewer folds or more bars."
        )
    folds = []
    for shift, stop in pairwise(fold * test_bars // settings.folds for fold in range(settings.folds + 1)):
        first = shift if settings.rolling else 0
        edges = validation_from + shift - first, test_from + shift - first
        folds.append(split_at(times[first : test_from + stop], *edges, settings.split.gap_bars))
    return [fold.shown_in(simulation.pool.zone) for fold in folds]


class Relay(Replay):
    """One unbroken episode whose policy changes on the way. Each inherits the position, and pays to change it."""

    def leg(self, simulation: Simulation, policy: Policy, period: Period) -> None:
        """The policy decides at the close of each bar in the period, seeing the market as `simulation` scales it."""
        rows = simulation.pool.rows(self.symbol, period)
        start, stop = max(rows.start - self.rows.start, 0), min(rows.stop, self.rows[-1]) - self.rows.start
        if start < stop and not self.ended:
            self.simulation, self.in_sample = simulation, self.in_sample or any(map(period.overlaps, policy.seen))
            self._steps(start, stop, np.zeros(0), policy.network)


def join(simulation: Simulation, usable: dict[int, range], legs: Sequence[Leg]) -> list[BacktestResult]:
    """A backtest for each seed."""
    seeds = [{symbol: Relay(simulation, symbol, rows) for symbol, rows in usable.items()} for _ in legs[0][1]]
    for period, policies in legs:
        # A fold's seeds were all scaled on the same training bars.
        scaled = Simulation.build(simulation.pool, simulation.settings, policies[0].layout)
        for relays, policy in zip(seeds, policies, strict=True):
            for relay in relays.values():
                relay.leg(scaled, policy, period)

    def result(relays: dict[int, Relay]) -> BacktestResult:
        return evaluate(simulation, usable, lambda unplayed: relays[unplayed.symbol])

    return list(map(result, seeds))

"""Walk-forward folds, and the one account that is handed from each fold's policy to the next."""

from collections.abc import Sequence
from itertools import pairwise

from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.evaluation.backtest import result_with_warnings
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.result import BacktestResult
from tradesim.market.periods import Period
from tradesim.market.splits import FEWEST_BARS, Splits, split_at
from tradesim.policies.policy import Policy
from tradesim_agents.experiments.settings import WalkForwardSettings
from tradesim_agents.training.preparing import divide, tradable_times

Turn = tuple[Period, Sequence[Policy]]  # a test period, and its policy for each seed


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


def join(simulation: Simulation, usable: dict[int, range], turns: Sequence[Turn]) -> list[BacktestResult]:
    """A backtest for each seed: one unbroken episode. Each policy inherits the position, and pays to change it."""
    seeds = [[Replay(simulation, symbol, rows) for symbol, rows in usable.items()] for _ in turns[0][1]]
    for period, policies in turns:
        # A fold's seeds were all scaled on the same training bars.
        scaled = Simulation.build(simulation.pool, simulation.settings, policies[0].layout)
        for replays, policy in zip(seeds, policies, strict=True):
            for replay in replays:
                rows, first = scaled.pool.rows(replay.symbol, period), replay.rows.start
                start, stop = max(rows.start - first, 0), min(rows.stop, replay.rows[-1]) - first
                if start < stop:
                    replay.simulation = scaled
                    replay.run(policy, start, stop)
    return list(map(result_with_warnings, seeds))

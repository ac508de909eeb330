"""`walk-forward`: train on each fold's past with several seeds, and judge the joined test periods."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.metrics import simple_returns
from tradesim.backtesting.notices import warn_of_problems
from tradesim.backtesting.run import run_in_turns
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, collecting_notices
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.result import build_result
from tradesim.market.periods import Period
from tradesim.market.splits import MIN_BARS, Splits, split_at
from tradesim_agents.experiments.experiment import Experiment, Progress
from tradesim_agents.experiments.outcome import conclude
from tradesim_agents.experiments.settings import WalkForwardSettings
from tradesim_agents.training.preparing import split_periods, tradable_times

_KEPT = ("best_step", "validation", "forecast")


def walk_forward(experiment: Experiment[WalkForwardSettings], progress: Progress) -> dict[str, Any]:
    settings, simulation = experiment.settings, experiment.simulation
    folds = plan_folds(simulation, settings)
    names = [[f"fold-{number}-seed-{seed}" for seed in settings.seed_range] for number in range(1, len(folds) + 1)]
    whole = Period(folds[0].test.start, folds[-1].test.end)
    jobs = {
        name: experiment.job({"seed": seed}, fold, {fold.test: whole})
        for fold, fold_names in zip(folds, names, strict=True)
        for seed, name in zip(settings.seed_range, fold_names, strict=True)
    }
    with collecting_notices(experiment.warnings):
        usable = simulation.require(whole, "test")

    with experiment.open(len(jobs), progress):
        experiment.run(jobs)
        trained = {name: experiment.read(name) for name in jobs}
        turns = [
            (fold.test, [trained[name].policy for name in fold_names])
            for fold, fold_names in zip(folds, names, strict=True)
        ]
        with collecting_notices(experiment.warnings):
            comparison = join(experiment.simulation_for, usable, turns)

        returns = np.array([_fold_returns(result.equity, folds) for result in comparison.policy.results]).T
        fold_records, spread, table = [], [], []
        for number, (fold, fold_names, earned) in enumerate(zip(folds, names, returns.tolist(), strict=True), 1):
            each = [
                {"seed": seed, "total_return": value} | {k: v for k, v in trained[name].record.items() if k in _KEPT}
                for seed, name, value in zip(settings.seed_range, fold_names, earned, strict=True)
            ]
            fold_records.append({"fold": number, **fold.plain(), "runs": each})
            spread += [{"fold": number, **run} for run in each]
            table.append({"fold": str(number)} | {name: str(period) for name, period in fold._asdict().items()})
        periods = [(f"fold {number}", fold.test) for number, fold in enumerate(folds, 1)]
        tables = {"Folds": pd.DataFrame(table)}
        findings = {"folds": fold_records, **experiment.fit_to_all_bars(settings.training(), folds[-1])}
        return conclude(experiment, comparison, trained, periods, findings, tables, pd.DataFrame(spread))


def _fold_returns(equity: pd.Series, folds: list[Splits]) -> np.ndarray:
    """From a fold's first decision to the next fold's, so that they compound to the whole."""
    firsts = equity.index.asi8.searchsorted([fold.test.start for fold in folds]).clip(max=len(equity) - 1)
    return simple_returns(equity.to_numpy()[[*firsts, -1]])


Turn = tuple[Period, Sequence[Any]]  # a test period, and its policy for each seed


def plan_folds(simulation: Simulation, settings: WalkForwardSettings) -> list[Splits]:
    """The first fold is an ordinary split, with its test period cut short. Each later one moves all of it forward."""
    times, whole = tradable_times(simulation, settings), split_periods(simulation, settings)
    validation_from, test_from = times.searchsorted([whole.validation.start, whole.test.start]).tolist()
    if (test_bars := len(times) - test_from) < settings.folds * MIN_BARS:
        raise InputError(
            f"Too few bars: {settings.folds:,} folds would share {test_bars:,} test bars, and each needs "
            f"{MIN_BARS}. Use fewer folds or more bars."
        )
    folds = []
    for shift, stop in pairwise(fold * test_bars // settings.folds for fold in range(settings.folds + 1)):
        first = shift if settings.rolling else 0
        edges = validation_from + shift - first, test_from + shift - first
        folds.append(split_at(times[first : test_from + stop], *edges, settings.split.gap_bars))
    return [fold.shown_in(simulation.panel.zone) for fold in folds]


def join(simulation_for: Callable[[Any], Simulation], usable: dict[int, range], turns: Sequence[Turn]) -> Comparison:
    """Of one unbroken episode for each seed. Each policy inherits the position, and pays to change it."""
    count, has_forecast = len(turns[0][1]), turns[0][1][0].forecast_rule is not None
    # A fold's seeds were all scaled on the same training bars, and so have the same forecast too.
    folds = (
        (period, simulation_for(policies[0]), [*filter(None, (*policies, policies[0].forecast_rule))])
        for period, policies in turns
    )
    played = run_in_turns(usable, folds)
    for replays in played[:count]:
        warn_of_problems(replays)
    return Comparison([*map(build_result, played[:count])], forecast=build_result(played[-1]) if has_forecast else None)

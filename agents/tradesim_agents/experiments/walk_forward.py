"""`walk-forward`: train on each fold's past with several seeds, and judge the joined test periods."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import noting
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.metrics import returns_of
from tradesim.market.periods import Period
from tradesim.market.splits import Splits
from tradesim_agents.experiments.experiment import Experiment, Progress
from tradesim_agents.experiments.folds import join, plan_folds
from tradesim_agents.experiments.jobs import Job
from tradesim_agents.experiments.outcome import conclude
from tradesim_agents.experiments.settings import WalkForwardSettings

_KEPT = ("best_step", "validation")


def walk_forward(experiment: Experiment[WalkForwardSettings], progress: Progress) -> dict[str, Any]:
    settings, simulation = experiment.settings, experiment.simulation
    folds = plan_folds(simulation, settings)
    names = [[f"fold-{number}-seed-{seed}" for seed in settings.seed_range] for number in range(1, len(folds) + 1)]
    jobs = {
        name: Job(settings.training({"seed": seed}), fold.train, fold.validation)
        for fold, fold_names in zip(folds, names, strict=True)
        for seed, name in zip(settings.seed_range, fold_names, strict=True)
    }
    with noting(experiment.warnings):
        usable = simulation.require(Period(folds[0].test.start, folds[-1].test.end), "test")

    with experiment.open(len(jobs), progress):
        experiment.run(jobs)
        trained = {name: experiment.read(name) for name in jobs}
        turns = [
            (fold.test, [trained[name].policy for name in fold_names])
            for fold, fold_names in zip(folds, names, strict=True)
        ]
        with noting(experiment.warnings):
            comparison = Comparison(join(simulation, usable, turns))

        returns = np.array([_fold_returns(result.equity, folds) for result in comparison.policy.results]).T
        fold_records, spread, table = [], [], []
        for number, (fold, fold_names, earned) in enumerate(zip(folds, names, returns.tolist(), strict=True), 1):
            each = [
                {"seed": seed, "total_return": value} | {key: trained[name].record[key] for key in _KEPT}
                for seed, name, value in zip(settings.seed_range, fold_names, earned, strict=True)
            ]
            fold_records.append({"fold": number, **fold.plain(), "runs": each})
            spread += [{"fold": number, **run} for run in each]
            table.append({"fold": str(number)} | {name: str(period) for name, period in fold._asdict().items()})
        periods = [(f"fold {number}", fold.test) for number, fold in enumerate(folds, 1)]
        tables = {"Folds": pd.DataFrame(table)}
        return conclude(experiment, comparison, trained, periods, {"folds": fold_records}, tables, pd.DataFrame(spread))


def _fold_returns(equity: pd.Series, folds: list[Splits]) -> np.ndarray:
    """From a fold's first decision to the next fold's, so that they compound to the whole."""
    firsts = equity.index.asi8.searchsorted([fold.test.start for fold in folds]).clip(max=len(equity) - 1)
    return returns_of(equity.to_numpy()[[*firsts, -1]])

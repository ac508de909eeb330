"""`walk_forward` and `sweep`, as Python and the command line call them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from tradesim import runs
from tradesim.config import merge, shows_settings
from tradesim.errors import notify
from tradesim.evaluation.comparison import mean_curve
from tradesim.evaluation.stored import stored_equity, stored_history
from tradesim.market.panel import Source
from tradesim.report.summary import summary_html
from tradesim_agents import migrations
from tradesim_agents.experiments import sweep as sweeps
from tradesim_agents.experiments import walk_forward as walks
from tradesim_agents.experiments.custom.fold import Fold
from tradesim_agents.experiments.experiment import Experiment
from tradesim_agents.experiments.settings import SweepSettings, WalkForwardSettings, is_regressor
from tradesim_agents.keywords import SweepKeywords, WalkForwardKeywords
from tradesim_agents.progress import progress_bar
from tradesim_agents.training.settings import RunOptions

COMMANDS: dict[str, tuple[Any, Callable[..., dict[str, Any]]]] = {
    "walk-forward": (WalkForwardSettings, walks.walk_forward),
    "sweep": (SweepSettings, sweeps.sweep),
}


@dataclass(frozen=True)
class Study:
    """A finished walk-forward or sweep. Its figures are of the test bars."""

    path: Path
    summary: dict[str, Any] = field(repr=False)  # as `--json` gives it

    @property
    def verdict(self) -> str:
        """One of edge, no-edge and inconclusive. `summary` has its reasons."""
        return str(self.summary["verdict"])

    @property
    def metrics(self) -> dict[str, Any]:
        return self.summary["metrics"]

    @property
    def report(self) -> Path:
        return self.path / runs.REPORT

    @property
    def equity(self) -> pd.Series:
        """At each close, as the seeds' interquartile mean."""
        seeds = stored_equity(self.path)
        return pd.Series(mean_curve([*seeds.to_numpy().T]), seeds.index, name="equity")

    @property
    def history(self) -> pd.DataFrame:
        """A row for each seed, symbol and bar."""
        return stored_history(self.path)

    @property
    def baselines(self) -> pd.DataFrame:
        return pd.DataFrame.from_dict(self.summary["baselines"], orient="index")

    @property
    def seeds(self) -> pd.DataFrame:
        return pd.DataFrame(self.summary["seeds"])

    @property
    def folds(self) -> pd.DataFrame:
        """A row for each fold and seed of a walk-forward."""
        folds = self.summary.get("folds", ())
        return pd.json_normalize(
            [{k: v for k, v in each.items() if k != "runs"} | run for each in folds for run in each["runs"]]
        )

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each trial of a sweep. `summary["best"]` has the winner."""
        return sweeps.table(self.summary["trials"]) if "trials" in self.summary else pd.DataFrame()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Study in {self.path}. {self.summary['summary']}>"

    def _repr_html_(self) -> str:
        rows = {self.summary["algo"]: self.metrics, **self.summary["baselines"]}
        return summary_html(self.summary, rows, self.equity, self.report)


@shows_settings(WalkForwardSettings)
def walk_forward(
    bars: Source = None,
    *,
    fit: Callable[[Fold], Any] | Any = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    **settings: Unpack[WalkForwardKeywords],
) -> Study:
    """Fit on each fold's past, and judge the joined test periods. `bars` is a path or a DataFrame.

    `fit` is a scikit-learn style regressor, or a function from a `Fold` to a policy. Without it, an agent is trained.
    """
    once = {"seeds": 1} if is_regressor(fit) and not resume else {}  # most regressors give the same for any seed
    return carry_out("walk-forward", bars, merge(once, settings, _given(fit)), out, resume, overwrite, progress)


@shows_settings(SweepSettings)
def sweep(
    bars: Source = None,
    *,
    fit: Callable[[Fold], Any] | Any = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
    **settings: Unpack[SweepKeywords],
) -> Study:
    """Try the settings in `search` on validation bars, and test the winner once.

    `fit` is as for `walk_forward`. `search={"fit.alpha": [1, 100]}` sets a regressor's parameter, or `fold.params`.
    """
    return carry_out("sweep", bars, merge(settings, _given(fit)), out, resume, overwrite, progress)


def _given(fit: Any) -> dict[str, Any]:
    return {} if fit is None else {"fit": fit}


def carry_out(
    command: str,
    bars: Source,
    given: dict[str, Any],
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    progress: bool | None,
) -> Study:
    kind, work = COMMANDS[command]
    options = RunOptions.parse({"resume": resume, "overwrite": overwrite, "progress": progress})
    folder = None if out is None else Path(out)
    experiment = Experiment(command, kind, bars, given, folder, options.resume, options.overwrite)
    if experiment.result:
        notify(f"{experiment.folder} has already finished, so there is nothing to resume.")
        return Study(experiment.folder, migrations.upgrade_result(experiment.result))
    with progress_bar(options.progress) as advance:
        return Study(experiment.folder, work(experiment, advance))

"""What a walk-forward and a sweep share: their bars, their run folder, and the running of their training jobs.

Each job's result is saved to a file as it finishes, so an interrupted study keeps its finished jobs.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from tradesim import runs
from tradesim.backtesting import RecordedDecisions
from tradesim.engine import Simulation
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.files import write_bytes
from tradesim.market import Panel, Period, Source, Splits
from tradesim.policies import Policy
from tradesim.progress import ReportProgress
from tradesim.strategies import with_features
from tradesim.usercode import Code
from tradesim.validation import Reference, warn_of_data_problems
from tradesim_agents import signals
from tradesim_agents.experiments import jobs
from tradesim_agents.experiments.custom.resuming import check_same_code, fingerprint_custom_code
from tradesim_agents.experiments.jobs import CustomFit, Job, JobResult
from tradesim_agents.experiments.settings import PLACEMENT, ExperimentSettings, fit_parameters
from tradesim_agents.run_folder import RunFolder
from tradesim_agents.training.devices import choose_device
from tradesim_agents.training.preparing import final_periods, prepare_simulation
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.unused import check_unused
from tradesim_agents.workers.pool import Outcome, WorkerLost, WorkerPool, Workers, available_cores

StudySettings = TypeVar("StudySettings", bound=ExperimentSettings)


class Experiment(Generic[StudySettings]):
    """A walk-forward or a sweep, new or resumed. Making one checks its settings, bars and code, and writes nothing."""

    def __init__(self, folder: RunFolder, kind: type[StudySettings], bars: Source, given: dict[str, Any]) -> None:
        self.folder = folder
        self.warnings: list[str] = []  # for the result and the report
        self._bars = bars
        self._runs_done = 0

        if folder.is_resumed:
            self.settings = folder.resumed_settings(kind, given, may_change=("fit", *PLACEMENT))
        else:
            self.settings = kind.parse(given)
        settings = self.settings
        self._device: str = settings.device  # of the runs. A cluster's workers each resolve `auto` for themselves
        if isinstance(settings.fit, Code) and settings.fit.value is None and not folder.is_finished:
            raise InputError(f"Code is never stored. To go on with {folder.path}, give its fit= or --policy again.")

        with collecting_notices(self.warnings):
            panel = folder.resumed_bars(bars, settings) if folder.is_resumed else Panel.read(bars, settings)
            self.simulation = prepare_simulation(with_features(panel, settings), settings)
            warn_of_data_problems(self.simulation, settings)
            self._fingerprint = fingerprint_custom_code(settings)
            if folder.is_resumed:
                check_same_code(folder, settings, self._fingerprint)
            else:
                check_unused(settings, getattr(settings, "search", None), has_fit=bool(settings.fit))

    def reference_for(self, usable: dict[int, range]) -> Reference | None:
        """Read any benchmark and factors, and check that they cover the test bars, whose rows are in `usable`."""
        panel = self.simulation.panel
        with collecting_notices(self.warnings):
            reference = Reference.read(self.settings, panel, self.folder.source_of(self._bars))
            if reference is not None:
                reference.check(panel, usable)
        return reference

    @contextmanager
    def running(self, run_count: int, progress: ReportProgress) -> Iterator[None]:
        """Hold the workers and the folder's lock for a `with` block that makes `run_count` training runs."""
        self._run_count = run_count + int(self.settings.final)
        self._progress = progress
        if not self.settings.scheduler:
            # It is chosen here for all the runs, since workers that share the cores would time each other.
            began_on = self.folder.manifest.get("device")
            self._device = choose_device(self.settings.training({}), self.simulation, began_on).device
        with closing(self._connect()) as self._workers, self.folder.locked(), signals.deferred() as self._signals:
            if not self.folder.is_resumed:
                self._begin()
            yield

    def job(
        self, changes: dict[str, Any], splits: Splits, traded: dict[Period, Period], chosen_on: tuple[Period, ...] = ()
    ) -> Job:
        """Return the job that fits one policy on these splits, under the study's settings with these `changes`.

        The keys of `traded` are the periods that the policy will be backtested on. Each value is the full backtest
        period that contains its key, such as all of a walk-forward's test periods joined. `chosen_on` lists later
        periods that are used to select among policies, and so are not out of sample.
        """
        job = Job(self.settings.training(changes), splits.train, splits.validation, chosen_on)
        if not isinstance(self.settings.fit, Code):
            return job
        has_default_reward = job.settings.reward == TrainSettings().reward and not self.settings.reward_fn
        return replace(job, custom=CustomFit(self.settings.fit, fit_parameters(changes), traded, has_default_reward))

    def run_jobs(self, named_jobs: dict[str, Job], keep_going: bool = False) -> dict[str, InputError]:
        """Run these training jobs on the workers, and save each result in the study's folder as it arrives.

        A job whose result is already saved is skipped. With `keep_going`, a job's `InputError` does not stop the
        others. Such errors are returned, by the job's name.
        """
        waiting = {name for name in named_jobs if not self._result_path(name).exists()}
        self._runs_done += len(named_jobs) - len(waiting)
        for name, job in named_jobs.items():
            if name in waiting:
                job = replace(job, settings=job.settings.model_copy(update={"device": self._device}))
                self._workers.submit(name, job, job.user_code)

        failures: dict[str, InputError] = {}
        while waiting:
            self._progress(self._runs_done, self._run_count, f"{self._runs_done} of {self._run_count} runs")
            # Results come first, so that a failure does not cost a run that finished beside it.
            for outcome in sorted(self._workers.collect(), key=lambda outcome: outcome.error is not None):
                if outcome.error is None:
                    write_bytes(self._result_path(outcome.name), outcome.value)
                elif keep_going and isinstance(outcome.error, InputError):
                    failures[outcome.name] = outcome.error
                else:
                    self._raise_failure(outcome)
                waiting.remove(outcome.name)
                self._runs_done += 1
            if self._signals:
                raise signals.Interrupted(f"Stopped. {self._how_to_resume()}", self._signals[0])
        return failures

    def read_result(self, name: str) -> JobResult:
        """Load a finished training job's policy and record from disk, and show the user any warnings that it gave."""
        result = JobResult.read(self._result_path(name))
        for notice in result.record["notices"]:
            self.warn(notice)
        return result

    def simulation_for(self, policy: Policy | RecordedDecisions) -> Simulation:
        """Return a simulation of all the study's bars, with this policy's market settings and scaled features."""
        settings = policy.settings.model_copy(update={"reward_fn": self.settings.reward_fn})
        if policy.layout is None:  # it observes nothing, but its features are still checked for look-ahead
            return Simulation.observed(self.simulation.panel, settings)
        return Simulation.build(self.simulation.panel, settings, policy.layout)

    def fit_to_all_bars(self, settings: TrainSettings, splits: Splits) -> dict[str, str]:
        """If the `final` setting is on, retrain on all the bars and save that policy.

        Return the entry that names the saved file in the study's result, or {} if `final` is off.
        """
        if not self.settings.final:
            return {}
        name = f"final-fit-seed-{settings.seed}"
        periods = final_periods(self.simulation, settings, splits)
        self.run_jobs({name: Job(settings, periods.train, periods.validation, chosen_on=(periods.whole,))})
        policy = self.read_result(name).policy
        assert isinstance(policy, Policy)  # `final` cannot go with a custom fit
        policy.save(self.folder.path / runs.FINAL)
        return {"final": runs.FINAL}

    def warn(self, message: str) -> None:
        """Give the user a notice, once, and keep it for the result and the report."""
        if message not in self.warnings:
            self.warnings.append(message)
            notify(message)

    def _begin(self) -> None:
        """Clear the output folder for a new study, and save its settings, its device and a hash of any user's code."""
        stored_settings = self.settings.model_copy(update=dict.fromkeys(PLACEMENT))
        facts: dict[str, Any] = {"captured": self._fingerprint._asdict()} if self._fingerprint else {}
        if self._device != "auto":
            facts["device"] = self._device
        self.folder.begin(stored_settings, self._bars, self.simulation.panel, **facts)

    def _connect(self) -> Workers:
        """Return the workers to run jobs on: the cluster's, if there is a scheduler, or else local processes."""
        bars = self.simulation.panel.frame
        if self.settings.scheduler:
            from tradesim_agents.workers.cluster import ClusterWorkers

            return ClusterWorkers(bars, self.settings.scheduler)
        default_count = self._default_worker_count()
        return WorkerPool(self.settings.workers or default_count, (bars,), preload=jobs.__name__)

    def _default_worker_count(self) -> int:
        """Return the number of GPUs if the runs will train on them, or else the number of cores."""
        if self._device != "cuda":
            return available_cores()
        import torch

        return max(torch.cuda.device_count(), 1)

    def _result_path(self, name: str) -> Path:
        return self.folder.path / runs.POLICIES / f"{name}.safetensors"

    def _raise_failure(self, outcome: Outcome) -> None:
        """Raise a failed job's error, with the job's name or instructions for resuming added to it."""
        error = outcome.error
        assert error is not None
        if isinstance(error, WorkerLost):
            raise InputError(f"{error} {self._how_to_resume()}")
        if isinstance(error, InputError):
            raise InputError(f"In {outcome.name}: {error}") from error
        error.add_note(f"In {outcome.name}. {self._how_to_resume()}")
        raise error

    def _how_to_resume(self) -> str:
        return f"{self._runs_done} of {self._run_count} runs are done. {self.folder.how_to_resume}"

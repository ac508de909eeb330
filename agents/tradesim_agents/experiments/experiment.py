"""An experiment's folder, and the running of its jobs. Each finished job is a file, so stopping loses none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import safetensors.numpy

import tradesim
from tradesim import runs, storage
from tradesim.config import read_toml
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.files import remove_link, write_bytes
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import Period
from tradesim.market.reading import describe_source
from tradesim.market.splits import Splits
from tradesim.policies.policy import FORMAT_VERSION, Policy
from tradesim.storage import damaged
from tradesim.usercode import Code
from tradesim_agents import migrations, signals
from tradesim_agents.experiments.custom.captured import Captured, captured_by, captured_by_network
from tradesim_agents.experiments.custom.recorded import Recorded
from tradesim_agents.experiments.jobs import Job, Trained
from tradesim_agents.experiments.settings import PARAMETER, PLACEMENT, ExperimentSettings, is_regressor
from tradesim_agents.experiments.workers import LocalWorkers, Lost, Workers, default_count
from tradesim_agents.training import plan
from tradesim_agents.training.preparing import final_periods, note_doubts, prepare_simulation
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.unused import check_unused

POLICIES, EQUITY, TRIALS, BEST = "policies", "equity.parquet", "trials.parquet", "best.toml"
FILES = (POLICIES, EQUITY, TRIALS, BEST)
START_AGAIN = "Choose another --out, or replace it with --overwrite."

Progress = Callable[[int, int, str], None]  # runs done, of how many, and a remark
Chosen = TypeVar("Chosen", bound=ExperimentSettings)


class Experiment(Generic[Chosen]):
    """Making one checks everything and writes nothing. `result` is set if it had already finished."""

    def __init__(
        self,
        command: str,
        kind: type[Chosen],
        bars: Source,
        given: dict[str, Any],
        out: Path | None,
        resume: bool,
        overwrite: bool,
    ) -> None:
        if resume and (out is None or overwrite):
            raise InputError("--resume needs --out DIR, the work to go on with, and cannot be used with --overwrite.")
        self.command, self._overwrite = command, overwrite
        self.folder = folder = plan.unused_folder(command) if out is None else out.expanduser()
        stored = runs.read_manifest(folder) if resume or ((folder / runs.MANIFEST).exists() and not overwrite) else {}
        if stored.get("status") == "starting":  # killed before its first run, so there is nothing to keep
            if resume:
                raise InputError(f"{folder} was stopped before it began. Run the command again without --resume.")
            stored, self._overwrite = {}, True
        # The same command again goes on with unfinished work, since that replaces nothing.
        self._resumed = stored.get("command") == command and (resume or stored.get("status") != "finished")
        if stored and stored.get("command") != command:
            raise InputError(f"{folder} holds no {command}, but other work. Choose another --out.")
        if not self._resumed:
            self._check_vacant()

        before = read_toml(folder / runs.CONFIG) if self._resumed else {}
        if self._resumed and plan.fingerprint(before) != stored.get("config_sha256"):
            raise InputError(
                f"{folder / runs.CONFIG} has changed since the work began. Put it back, or use --overwrite."
            )
        if before and not resume and migrations.predates_forecast(before):
            notify(f"{folder} was started under other defaults, so it goes on with its stored settings.")
            resume = True
        before = before and migrations.upgrade_config(before)
        self.settings: Chosen = kind.parse(before if resume else {}, given)
        self.result: dict[str, Any] | None = stored.get("result")
        self.warnings: list[str] = []
        try:
            source, digest = (stored["data"]["source"], stored["data"]["sha256"]) if self._resumed else ("", "")
        except (KeyError, TypeError) as error:
            raise damaged(folder / runs.MANIFEST, error) from None
        if resume and bars is None and source == "DataFrame":
            raise InputError(f"{folder} was started on a DataFrame. Give the same bars again to resume it.")
        if self.settings.fit and self.result is None and not getattr(self.settings.fit, "value", None):
            raise InputError(f"Code is never stored. To go on with {folder}, give its fit= again, from Python.")
        with collecting_notices(self.warnings):
            wanted = source if resume and bars is None and source != "sample" else bars
            if self._resumed:
                panel = migrations.read_stored_bars(wanted, self.settings, digest, str(stored["versions"]["tradesim"]))
            else:
                panel = Panel.read(wanted, self.settings)
            self.simulation: Simulation = prepare_simulation(panel, self.settings)
            note_doubts(self.simulation, self.settings)
            if not self._resumed:
                check_unused(self.settings, getattr(self.settings, "search", None), bool(self.settings.fit))
        self.manifest: dict[str, Any] = stored if self._resumed else _new_manifest(command, bars, panel)
        self._captured = _captured_by(self.settings)
        self._must_repeat = False  # whether finished runs are kept only if `fit` gives them again
        if self._resumed:
            self._check_same(kind.parse(before), digest, source)
            self._check_same_code(kind.parse(before).fit, resume)
        self._done = 0

    @contextmanager
    def open(self, total: int, progress: Progress) -> Iterator[None]:
        """Take the folder and reach the workers, for `total` runs and any final fit."""
        self._total, self._progress = total + self.settings.final, progress
        with ExitStack() as stack:
            self._workers = stack.enter_context(closing(self._connect()))
            stack.enter_context(runs.sole_writer(self.folder))
            self._received = stack.enter_context(signals.deferred())
            if not self._resumed:
                self._begin()
            yield
            if self._must_repeat and self._captured:
                self.record(captured=self._captured._asdict())

    def job(self, changes: dict[str, Any], splits: Splits, traded: dict[Period, Period], *chosen_by: Period) -> Job:
        """`traded` has the periods that its policy will trade, each with the whole episode that it is part of."""
        settings = self.settings
        job = Job(settings.training(changes), splits.train, splits.validation, chosen_by)
        if not isinstance(settings.fit, Code):
            return job
        params = {name.removeprefix(PARAMETER): value for name, value in changes.items() if name.startswith(PARAMETER)}
        plain = job.settings.reward == TrainSettings().reward and not settings.reward_fn
        return replace(job, fit=settings.fit, params=params, traded=traded, plain_reward=plain)

    def simulation_for(self, policy: Policy | Recorded) -> Simulation:
        settings = policy.settings.model_copy(update={"reward_fn": self.settings.reward_fn})
        if policy.layout is None:  # its features are still checked for look-ahead
            return Simulation.observed(self.simulation.panel, settings)
        return Simulation.build(self.simulation.panel, settings, policy.layout)

    def run(self, jobs: dict[str, Job], forgiving: bool = False) -> dict[str, InputError]:
        """Do those jobs that have no file yet. With `forgiving`, jobs' own failures are returned, not raised."""
        finished = {name: job for name, job in jobs.items() if self.path(name).exists()}
        if self._must_repeat:
            self._perform(finished, self._check_repeats, forgiving=False)
        else:
            self._done += len(finished)
        rest = {name: job for name, job in jobs.items() if name not in finished}
        return self._perform(rest, lambda name, content: write_bytes(self.path(name), content), forgiving)

    def _perform(
        self, jobs: dict[str, Job], on_done: Callable[[str, bytes], None], forgiving: bool
    ) -> dict[str, InputError]:
        """Have the workers do these jobs, and give each one's name and file content to `on_done`."""
        failed: dict[str, InputError] = {}
        waiting = set(jobs)
        for name, job in jobs.items():
            self._workers.submit(name, job)
        while waiting:
            self._progress(self._done, self._total, f"{self._done} of {self._total} runs")
            # Files first: a failure must not cost a run that finished beside it.
            for name, outcome in sorted(self._workers.collect(), key=lambda pair: not isinstance(pair[1], bytes)):
                if isinstance(outcome, bytes):
                    on_done(name, outcome)
                elif isinstance(outcome, Lost):
                    raise InputError(f"{outcome} {self._how_to_resume()}")
                elif not isinstance(outcome, InputError):
                    outcome.add_note(f"In {name}. {self._how_to_resume()}")
                    raise outcome
                elif forgiving:
                    failed[name] = outcome
                else:
                    raise InputError(f"In {name}: {outcome}") from outcome
                waiting.remove(name)
                self._done += 1
            if self._received:
                raise signals.Interrupted(f"Stopped. {self._how_to_resume()}", self._received[0])
        return failed

    def fit_to_all_bars(self, settings: TrainSettings, splits: Splits) -> dict[str, str]:
        """If `final` asks for it. Returns what the result should say of it."""
        if not self.settings.final:
            return {}
        name, (train, validation, whole) = (
            f"final-fit-seed-{settings.seed}",
            final_periods(self.simulation, settings, splits),
        )
        self.run({name: Job(settings, train, validation, (whole,))})
        write_bytes(self.folder / runs.FINAL, storage.pack(*self.read(name).policy.parts(), FORMAT_VERSION))
        return {"final": runs.FINAL}

    def read(self, name: str) -> Trained:
        trained = Trained.read(self.path(name))
        for notice in trained.record["notices"]:
            self.warn(notice)
        return trained

    def path(self, name: str) -> Path:
        return self.folder / POLICIES / f"{name}.safetensors"

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            notify(message)

    def record(self, **changes: Any) -> None:
        self.manifest |= changes
        runs.write_manifest(self.folder, self.manifest)

    def _how_to_resume(self) -> str:
        return f"{self._done} of {self._total} runs are done. Go on with --resume --out {self.folder}."

    def _connect(self) -> Workers:
        settings, bars = self.settings, self.simulation.panel.frame
        if settings.scheduler:
            from tradesim_agents.experiments.cluster import ClusterWorkers

            return ClusterWorkers(bars, settings.scheduler)
        fitting = default_count(
            settings.device, settings.parallel_legs(len(self.simulation.panel.symbols))
        )  # also refuses a GPU that is not there
        return LocalWorkers(bars, settings.workers or fitting)

    def _check_vacant(self) -> None:
        runs.check_vacant(self.folder, self._overwrite)
        ours = (self.folder / runs.MANIFEST).exists() and "command" in runs.read_manifest(self.folder)
        if not ours and (taken := [name for name in FILES if (self.folder / name).exists()]):
            raise InputError(f"A {self.command} would replace {self.folder / taken[0]}. Choose another --out.")

    def _check_same(self, before: ExperimentSettings, digest: str, source: object) -> None:
        for name, _ in type(before).leaves():
            old, asked = before.lookup(name), self.settings.lookup(name)
            if old != asked and name not in ("fit", *PLACEMENT, *plan.FREE_ON_RESUME):
                raise InputError(f"{self.folder} was started with {name} = {old}, not {asked}. {START_AGAIN}")
        if self.simulation.panel.digest != digest:
            raise InputError(f"These are not the bars that {self.folder} was started on ({source}). {START_AGAIN}")

    def _check_same_code(self, old: str | None, resume: bool) -> None:
        """Refuse code that reads other data. A `fit` may be mended, as after an error, until the work is done."""
        new, captured = self.settings.fit, self._captured
        before = Captured(**self.manifest["captured"]) if "captured" in self.manifest else None
        is_function = not is_regressor(getattr(new, "value", None))
        same_function = isinstance(old, Code) and isinstance(new, Code) and old.name == new.name and is_function
        if old != new and not (same_function and captured):
            raise InputError(f"{self.folder} was started with fit = {old}, not {new}. {START_AGAIN}")
        if captured is None or captured == before:
            return

        if before is None:
            # 0.2.0's fingerprint left data out, and took in those of tradesim's own functions that `fit` calls. So
            # only the runs themselves can show that nothing has changed.
            if old == new or self.result is not None:
                if new and (captured.data or old != new):
                    self._must_repeat = True
                    self.result = None
                return
        elif changed := captured.changed_since(before):
            raise InputError(
                f"{'fit' if new else 'network'} has changed since {self.folder} began: it now reads other data in "
                f"{', '.join(changed)}. {START_AGAIN}"
            )
        elif not same_function or self.result is not None:
            started = f"fit = {old}" if new else f"network = {self.settings.network}"
            raise InputError(f"{self.folder} was started with {started}, and its code has changed. {START_AGAIN}")

        if not resume:
            raise InputError(
                f"fit has changed since {self.folder} began. Keep its finished runs with resume=True, or start "
                "again with overwrite=True."
            )
        self.warn("fit was changed while the work was under way, so the earlier runs were made by other code.")

    def _check_repeats(self, name: str, content: bytes) -> None:
        stored, again = safetensors.numpy.load(self.path(name).read_bytes()), safetensors.numpy.load(content)
        same_rows = np.array_equal(stored["rows"], again["rows"])
        if not same_rows or not np.allclose(stored["targets"], again["targets"], equal_nan=True):
            raise InputError(
                f"fit has changed since {self.folder} began: it no longer makes the decisions of {name}. {START_AGAIN}"
            )

    def _begin(self) -> None:
        self._check_vacant()  # again, now that no other process can get in between
        runs.remove_export(self.folder)
        self.record(status="starting")  # until the old runs are gone, nothing may resume with them
        runs.clear(self.folder)
        remove_link(self.folder / POLICIES)
        policies = (self.folder / POLICIES).glob("*-*-seed-*.safetensors")
        for path in (*policies, *(self.folder / name for name in FILES if name != POLICIES)):
            path.unlink(missing_ok=True)
        kept = self.settings.model_copy(update=dict.fromkeys(PLACEMENT))
        write_bytes(self.folder / runs.CONFIG, kept.toml().encode())
        if self._captured:
            self.manifest["captured"] = self._captured._asdict()
        self.record(status="running", config_sha256=plan.fingerprint(kept.plain()))


def _captured_by(settings: ExperimentSettings) -> Captured | None:
    """Return the fingerprints of the user's `fit` or `network`, if either has been given. They never go together."""
    if (fit := getattr(settings.fit, "value", None)) is not None:
        return captured_by(fit)
    if (network := getattr(settings.network, "value", None)) is not None:
        return captured_by_network(network)
    return None


def _new_manifest(command: str, bars: Source, panel: Panel) -> dict[str, Any]:
    return {
        "command": command,
        "data": {"source": describe_source(bars), "sha256": panel.digest},
        "versions": {"tradesim": tradesim.__version__} | {name: version(name) for name in ("numpy", "torch", "optuna")},
    }

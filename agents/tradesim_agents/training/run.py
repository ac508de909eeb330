"""`train`: a training run kept in a folder, from its first checkpoint to its test backtest."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from tradesim import runs
from tradesim.backtesting.scoring import MAX_EPISODE_BARS, score_policy
from tradesim.config import merge, shows_settings
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.evaluation.backtest import evaluate
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report, source_name
from tradesim.evaluation.result import write_result
from tradesim.evaluation.stored import stored_equity
from tradesim.files import write_bytes
from tradesim.market.panel import Source
from tradesim.policies.loading import load_policy
from tradesim.policies.policy import Policy
from tradesim.report import write_report
from tradesim.report.summary import summary_html
from tradesim.report.tables import figure
from tradesim.usercode import Code
from tradesim.validation.verdict import describe_buy_and_hold
from tradesim_agents import migrations, signals
from tradesim_agents.control.bus import Bus
from tradesim_agents.keywords import TrainKeywords
from tradesim_agents.learners.problem import Problem
from tradesim_agents.progress import progress_bar
from tradesim_agents.ranks import joined, take_own_gpu
from tradesim_agents.training import checkpoint, plan
from tradesim_agents.training.diagnosis import findings, stall
from tradesim_agents.training.forecasting import FitProgress, ignore_progress, with_forecast
from tradesim_agents.training.logs import Log, wants_tensorboard
from tradesim_agents.training.modes import torch_defaults
from tradesim_agents.training.preparing import final_periods, prepare_simulation
from tradesim_agents.training.settings import RunOptions, TrainSettings
from tradesim_agents.training.trainer import Diverged, Trainer, choose_device

SHOWN = ("flat", "buy-and-hold", "equal-weight", "inverse-volatility", "trend", "forecast")  # baselines, in the summary


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever a run folder can, as in `tradesim.backtest(bars, policy=run)`."""

    path: Path
    summary: dict[str, Any]  # the manifest's `result`; empty on all but the first rank of a `torchrun`

    @property
    def metrics(self) -> dict[str, Any]:
        """Of the test period."""
        return self.summary["test"]

    @property
    def verdict(self) -> str:
        """On the test period: edge, no-edge or inconclusive. `summary` has its reasons."""
        return str(self.summary["verdict"])

    @property
    def equity(self) -> pd.Series:
        """At each close of the test period."""
        return stored_equity(self.path).iloc[:, 0].rename("equity")

    def _repr_html_(self) -> str | None:
        if not self.summary:
            return None
        rows = {self.summary["algo"]: self.metrics, **self.summary["baselines"]}
        return summary_html(self.summary, rows, self.equity, self.path / runs.REPORT)

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Update:
    """What `on_update` is given after each update."""

    log: dict[str, Any]  # the line just written to log.jsonl
    steps: int  # the run's budget
    bus: Bus


OnUpdate = Callable[[Update], None]


@shows_settings(TrainSettings)
def train(
    bars: Source = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    on_update: OnUpdate | None = None,
    progress: bool | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Fit a forecast and train on the early bars, keep the policy that does best, and backtest it once on the last.

    `bars` is a path or a DataFrame, and the sample by default. Nested settings are dicts: `reward={"pnl": 4}`.
    A `progress` bar is shown in a notebook, unless that says otherwise.
    """
    options = RunOptions.parse({"resume": resume, "overwrite": overwrite, "progress": progress, "on_update": on_update})
    return train_watched(bars, merge(settings), out, options.resume, options.overwrite, on_update, options.progress)


def train_watched(
    bars: Source,
    given: dict[str, Any],
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    on_update: OnUpdate | None,
    progress: bool | None,
) -> Run:
    validation, began = "not yet", dict[str, float]()

    def watch(update: Update) -> None:
        nonlocal validation
        if "validation_return" in (line := update.log):
            validation = figure(line["validation_return"], "+,.2%")
        rate = line["step"] / max(line["seconds"], 1e-3)
        report(line["step"], update.steps, f"{rate:,.0f} steps/s  validation {validation}")
        if on_update is not None:
            on_update(update)

    def on_fit(share: float, remark: str) -> None:
        # A quick fit needs no bar, nor its ten lines in a log.
        if time.monotonic() > began.setdefault(remark, time.monotonic()) + 1:
            report(round(1000 * share), 1000, remark)

    with progress_bar(progress) as report:
        return train_with(bars, given, out, resume, overwrite, watch, on_fit)


@torch_defaults()
def train_with(
    bars: Source,
    given: dict[str, Any],
    out: str | Path | None,
    resume: bool,
    overwrite: bool,
    on_update: OnUpdate | None,
    on_fit: FitProgress = ignore_progress,
) -> Run:
    if resume and (out is None or overwrite):
        raise InputError("--resume needs --out RUN, the run to go on with, and cannot be used with --overwrite.")
    folder = Path(out).expanduser() if out is not None else plan.unused_folder(plan.inherit(given)[0].algo)
    if not resume:
        runs.check_vacant(folder, overwrite)
    if (resume or (folder / runs.MANIFEST).exists()) and "command" in (manifest := runs.read_manifest(folder)):
        raise InputError(f"{folder} holds a {manifest['command']}, not a training run. Choose another --out.")
    if resume and manifest.get("status") == "finished":
        plan.stored_settings(folder, given)
        load_policy(folder)
        notify(f"{folder} has already finished, so there is nothing to resume.")
        return Run(folder, migrations.upgrade_result(manifest["result"]))

    said: list[str] = []
    with collecting_notices(said):
        chosen = plan.resumed(folder, bars, given) if resume else plan.new(bars, given)
    tensorboard = wants_tensorboard(chosen.settings.tensorboard)
    take_own_gpu()
    device = choose_device(chosen.settings, chosen.problem)
    with joined(device.device) as ranks, signals.deferred() as received, ExitStack() as stack:
        stored = folder / runs.FORECAST if resume and (folder / runs.FORECAST).exists() else None
        chosen = replace(chosen, problem=with_forecast(chosen.problem, chosen.settings, on_fit, stored))
        trainer = Trainer(chosen.problem, chosen.settings.model_copy(update={"device": device.device}), ranks)
        log = None
        if ranks.is_leader:
            stack.enter_context(runs.sole_writer(folder))
            if resume:
                runs.remove_links(folder)
            else:
                _begin(folder, chosen, trainer, overwrite)
        if resume and (folder / runs.STATE).exists():
            checkpoint.restore(trainer, folder / runs.STATE)
        elif resume:
            notify(f"{folder} has no checkpoint ({runs.STATE}), so it trains from the start.")
        if ranks.is_leader:
            log = stack.enter_context(closing(Log(folder, trainer.updates, trainer.step, tensorboard)))
        _train(trainer, folder, log, received, on_update)
        if log is None:
            return Run(folder, {})
        summary = _conclude(folder, chosen, trainer, log, said)
        summary |= {"device": device.device, "device_reason": device.reason}
        if isinstance(chosen.settings.network, Code) and trainer.best and not (folder / runs.ONNX).exists():
            from tradesim.policies.export import to_onnx

            write_bytes(folder / runs.ONNX, to_onnx(trainer.best.policy))
            summary["onnx"] = runs.ONNX
        if chosen.settings.final:
            _fit_to_all_bars(folder, chosen, trainer, received, on_fit)
            summary["final"] = runs.FINAL
        runs.write_manifest(folder, chosen.manifest | {"status": "finished", "result": summary})
    for finding in summary["findings"]:
        notify(finding)
    return Run(folder, summary)


def _begin(folder: Path, chosen: plan.Plan, trainer: Trainer, overwrite: bool) -> None:
    runs.check_vacant(folder, overwrite)  # again, now that no other process can get in between
    resolved = trainer.settings.model_copy(update={"device": chosen.settings.device})
    chosen.manifest["config_sha256"] = plan.fingerprint(resolved.plain())
    runs.clear(folder)
    runs.write_manifest(folder, chosen.manifest)
    write_bytes(folder / runs.CONFIG, resolved.toml().encode())
    if chosen.problem.parent is not None:
        chosen.problem.parent.save(folder / runs.PARENT)
    if chosen.problem.fitted is not None:
        chosen.problem.fitted.save(folder / runs.FORECAST)


def _train(trainer: Trainer, folder: Path, log: Log | None, received: list[int], on_update: OnUpdate | None) -> None:
    save_at, saved_step, saved_best = -float("inf"), trainer.step, None
    while not trainer.finished:
        due = time.monotonic() >= save_at
        try:
            line = trainer.advance(stop=bool(received), save=due)
        except Diverged as error:
            kept = f"{folder} keeps its last good state, from step {saved_step:,}."
            unsaved = f"Nothing was learned, so start again with --overwrite --out {folder}."
            raise Diverged(f"{error} {kept if saved_step else unsaved}") from None
        if log is not None:
            log.add(line)
        if trainer.best is not None and trainer.best is not saved_best and trainer.ranks.is_leader:
            (saved_best := trainer.best).policy.save(folder / runs.POLICY)
        if on_update is not None:
            on_update(Update(line, trainer.settings.steps, trainer.bus))
        if trainer.finished or any(trainer.votes.values()):
            began, wait = time.monotonic(), trainer.settings.checkpoint_seconds
            checkpoint.save(trainer, folder / runs.STATE)
            # A replay of gigabytes takes seconds to save, which must stay a small share of the run.
            save_at, saved_step = began + (wait and max(wait, 10 * (time.monotonic() - began))), trainer.step
        if trainer.votes["stop"] and not trainer.finished:
            message = f"Stopped and saved at step {trainer.step:,}. Go on with --resume --out {folder}."
            raise signals.Interrupted(message, received[0] if received else signal.SIGTERM)


def _conclude(folder: Path, chosen: plan.Plan, trainer: Trainer, log: Log, said: list[str]) -> dict[str, Any]:
    """The one use of the test bars."""
    best, simulation, fitted = trainer.best, chosen.problem.simulation, chosen.problem.fitted
    assert best is not None
    best.policy.save(folder / runs.POLICY)
    with collecting_notices(said):
        usable = simulation.require(chosen.splits.test, "test")
        result = evaluate(simulation, usable, best.policy)
    comparison, training = Comparison([result]), score_policy(best.policy, simulation, chosen.splits.train)
    doubts = findings(best, log.lines, training, result.metrics, fitted) + describe_buy_and_hold(comparison.records[0])
    if trainer.stalled:
        doubts.append(stall(trainer.step, trainer.settings.steps, trainer.improved_at))
    write_result(result, folder / runs.TEST)
    _report(folder, chosen, best.policy, comparison, log, [*doubts, *said])
    return {
        **comparison.verdict,
        "findings": doubts,
        "beats_flat": best.beats_flat,
        "out_of_sample": not any(replay.in_sample for replay in comparison.records[0]),
        "bars": source_name(chosen.manifest["data"]["source"]),
        "algo": trainer.settings.algo,
        "steps": trainer.step,
        "stalled": trainer.stalled,
        "updates": trainer.updates,
        "seconds": trainer.seconds,
        "steps_per_second": trainer.step / trainer.seconds,
        "splits": chosen.splits.plain(),
        "best_step": best.step,
        "training": training,
        "validation": best.validation,
        "test": result.metrics,
        "forecast": fitted and fitted.summary(),
        "baselines": {name: seeds.results[0].metrics for name, seeds in comparison.baselines.items() if name in SHOWN},
    }


def _fit_to_all_bars(
    folder: Path, chosen: plan.Plan, tested: Trainer, received: list[int], on_fit: FitProgress
) -> None:
    settings, parent = tested.settings, chosen.problem.parent
    with collecting_notices([], repeat=False):  # they have been given
        simulation = prepare_simulation(chosen.problem.simulation.panel, settings, parent)
        train, validation, whole = final_periods(simulation, settings, chosen.splits)
        problem = Problem.of(simulation, train, validation, parent)
    trainer = Trainer(with_forecast(problem, settings), settings)
    while not trainer.finished:
        if received:
            message = f"Stopped in the final fit, which will start again. Go on with --resume --out {folder}."
            raise signals.Interrupted(message, received[0])
        on_fit(trainer.advance()["step"] / settings.steps, "fitting to all the bars")
    assert trainer.best is not None
    replace(trainer.best.policy, seen=(*(parent.seen if parent else ()), whole)).save(folder / runs.FINAL)


def _report(
    folder: Path, chosen: plan.Plan, policy: Policy, comparison: Comparison, log: Log, warnings: list[str]
) -> None:
    simulation = chosen.problem.simulation

    in_sample = []
    for period in (chosen.splits.train, chosen.splits.validation):
        usable = {symbol: rows[-MAX_EPISODE_BARS:] for symbol, rows in simulation.usable(period).items()}
        with suppress(InputError):  # equity overflowed, which must not cost the run its result
            in_sample.append(evaluate(simulation, usable, policy, quiet=True).equity)

    title = f"{policy.algo.upper()} on {source_name(chosen.manifest['data']['source'])}"
    report = build_report(comparison, policy.algo, title, list(chosen.splits._asdict().items()))
    report = replace(
        report,
        subtitle=f"The test period: {report.subtitle} This is one seed on one split; walk-forward tries several.",
        warnings=warnings,
        in_sample=in_sample,
        log=pd.DataFrame(log.lines),
    )
    write_report(folder / runs.REPORT, report)

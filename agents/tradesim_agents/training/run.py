"""`train`: a training run kept in a folder, from its first checkpoint to its test backtest."""

import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from tradesim import runs
from tradesim.config import merge, shows_settings
from tradesim.errors import collecting_notices, notify
from tradesim.evaluation import load_policy, stored_equity
from tradesim.files import write_bytes
from tradesim.market import Source
from tradesim.progress import ReportProgress, progress_bar
from tradesim.report import figure, summary_html
from tradesim.usercode import Code
from tradesim_agents import signals
from tradesim_agents.control.bus import Bus
from tradesim_agents.keywords import TrainKeywords
from tradesim_agents.learners.problem import Problem
from tradesim_agents.ranks import process_group, select_local_gpu
from tradesim_agents.run_folder import TRAIN, RunFolder, unused_path
from tradesim_agents.training import checkpoint, plan
from tradesim_agents.training.devices import choose_device
from tradesim_agents.training.evaluation import evaluate_run
from tradesim_agents.training.forecasting import FitProgress, with_forecast
from tradesim_agents.training.logs import Log, wants_tensorboard
from tradesim_agents.training.modes import torch_defaults
from tradesim_agents.training.preparing import final_periods, prepare_simulation
from tradesim_agents.training.selection import BestCheckpoint
from tradesim_agents.training.settings import RunOptions, TrainSettings
from tradesim_agents.training.trainer import Diverged, Trainer

# A replay buffer of gigabytes takes seconds to save, which must stay a small share of the run.
MIN_TRAINING_PER_SAVING = 10
QUIET_FIT_SECONDS = 1  # a quicker fit needs no progress bar, nor its ten lines in a log
FIT_PROGRESS_STEPS = 1000
STOPPING = "Stopping as soon as the run can be saved. To stop at once, press Ctrl-C twice more."


@dataclass(frozen=True)
class Run:
    """A finished training run. It is accepted in place of its folder, as in `tradesim.backtest(bars, policy=run)`.

    Attributes:
        path: The run's folder, which holds its policy and report.html.
        summary: A dict of everything that `--json` prints, with the verdict's reasons and the baselines' metrics.
            Under `torchrun`, it is empty on all ranks but the first.
    """

    path: Path
    summary: dict[str, Any]  # the manifest's `result`; empty on all but the first rank of a `torchrun`

    @property
    def metrics(self) -> dict[str, Any]:
        """The backtest metrics of the run's best policy on the test period."""
        return self.summary["test"]

    @property
    def verdict(self) -> str:
        """The verdict on the test period: edge, no-edge or inconclusive. `summary` has its reasons."""
        return str(self.summary["verdict"])

    @property
    def equity(self) -> pd.Series:
        """The account's equity at each close of the test period."""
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
    """The state of training that the `on_update` callback is given after each update.

    Attributes:
        log: A dict of the line that was just written to log.jsonl. Its `step` counts the env steps so far.
        steps: The run's budget of env steps.
        bus: The controllers' values, by name. The callback may set them, as in `update.bus["entropy_coef"] = 0.01`.
    """

    log: dict[str, Any]  # the line just written to log.jsonl
    steps: int  # the run's budget of env steps
    bus: Bus  # the controllers' values, which the callback may set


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
    """Train an agent on the early bars, and backtest it on the last bars, which it has never seen.

    A forecast of returns is fitted first, and the agent starts from the rule that trades it. The validation bars, which
    lie between the training and the test bars, choose which checkpoint is kept.

    Args:
        bars: A file, a folder, a glob or a DataFrame. The default is the sample of five US stocks.
        out: The folder to write. The default is a new one in runs/.
        resume: Whether to go on with the stopped work in `out`.
        overwrite: Whether to replace finished work in `out`.
        on_update: A function that is called with an `Update` after each update of the network.
        progress: Whether to show a progress bar. By default, only a notebook shows one.
        **settings: The learner's and the market's settings, such as `algo="dqn"`, `steps=1_000_000` or `fee_bps=2`.
            A group of settings is a dict, as in `reward={"pnl": 4}`.

    Returns:
        A `Run`, which `tradesim.backtest` accepts as a policy.

    Raises:
        InputError: If the bars or a setting is wrong, or if `out` already holds a run.

    Example:
        >>> run = tradesim_agents.train(algo="ppo", steps=100_000, symbol="IBM", fee_bps=2)
        >>> verdict, sharpe = run.verdict, run.metrics["sharpe"]
    """
    options = RunOptions.parse({"resume": resume, "overwrite": overwrite, "progress": progress, "on_update": on_update})
    return run_training(bars, merge(settings), out, options)


@torch_defaults()
def run_training(
    bars: Source, given: dict[str, Any], out: str | Path | None, options: RunOptions, compile_ahead: bool = False
) -> Run:
    """Start or resume a training run in the folder `out`, under the `given` settings, and return it finished.

    Set `compile_ahead` while another process is compiling the simulator's kernels. See `plan.new`.
    """
    if out is None and not options.resume:
        settings, _ = plan.settings_and_parent(given)
        out = unused_path(settings.algo)
    folder = RunFolder(TRAIN, out, options.resume, options.overwrite)
    if folder.is_finished:
        folder.resumed_settings(TrainSettings, given)  # refuses other settings
        load_policy(folder.path)  # refuses a damaged policy
        return Run(folder.path, folder.stored_result())

    with progress_bar(options.progress) as report:
        summary = _train_and_test(folder, bars, given, _Progress(report, options.on_update), compile_ahead)
    for finding in summary.get("findings", ()):
        notify(finding)
    return Run(folder.path, summary)


class _Progress:
    """Passes a run's progress on to its progress bar, and to the user's `on_update` callback."""

    def __init__(self, report: ReportProgress, on_update: OnUpdate | None) -> None:
        self._report = report
        self._on_update = on_update
        self._validation_return = "not yet"
        self._fit_began: dict[str, float] = {}  # by the name of the stage

    def updated(self, update: Update) -> None:
        """Report that the learner has made an update."""
        line = update.log
        if "validation_return" in line:
            self._validation_return = figure(line["validation_return"], "+,.2%")
        speed = line["step"] / max(line["seconds"], 1e-3)
        self._report(line["step"], update.steps, f"{speed:,.0f} steps/s  validation {self._validation_return}")
        if self._on_update is not None:
            self._on_update(update)

    def fitting(self, share_done: float, stage: str) -> None:
        """Report how far a stage outside the training loop has come, such as the fitting of the forecast."""
        began = self._fit_began.setdefault(stage, time.monotonic())
        if time.monotonic() > began + QUIET_FIT_SECONDS:
            self._report(round(FIT_PROGRESS_STEPS * share_done), FIT_PROGRESS_STEPS, stage)


def _train_and_test(
    folder: RunFolder, bars: Source, given: dict[str, Any], progress: _Progress, compile_ahead: bool
) -> dict[str, Any]:
    """Fit the return forecast, train an agent, and backtest its best checkpoint on the test period.

    `given` holds the user's settings. Return the run's summary. Under `torchrun`, every process but rank 0 returns {}.
    """
    notices: list[str] = []
    with collecting_notices(notices):
        run_plan = plan.resumed(folder, bars, given) if folder.is_resumed else plan.new(bars, given, compile_ahead)
    settings = run_plan.settings
    tensorboard = wants_tensorboard(settings.tensorboard)
    select_local_gpu()
    began_on = folder.manifest.get("device") if folder.is_resumed else None
    device = choose_device(settings, run_plan.problem.simulation, began_on)
    with process_group(device.device) as ranks, signals.deferred(STOPPING if ranks.is_leader else "") as received:
        forecast_file = folder.path / runs.FORECAST
        stored_forecast = forecast_file if folder.is_resumed and forecast_file.exists() else None
        problem = with_forecast(run_plan.problem, settings, progress.fitting, stored_forecast)
        run_plan = replace(run_plan, problem=problem)  # frees the market that had no forecast
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: problem.simulation.panel.digest)  # A spare core hashes the bars for the manifest.
            trainer = Trainer(problem, settings.model_copy(update={"device": device.device}), ranks, progress.fitting)
        if not ranks.is_leader:
            _restore(trainer, folder)
            _train(trainer, folder, None, received, progress)
            return {}

        with folder.locked():
            if not folder.is_resumed:
                _begin(folder, bars, run_plan, trainer)
            _restore(trainer, folder)
            with closing(Log(folder.path, trainer.updates, trainer.step, tensorboard)) as log:
                _train(trainer, folder, log, received, progress)
            trainer.best_policy.save(folder.path / runs.POLICY)
            summary = evaluate_run(folder, trainer, run_plan, log.lines, notices)
            summary |= {"device": device.device, "device_reason": device.reason}
            summary |= _export_custom_network(trainer, folder)
            if settings.final:
                _fit_to_all_bars(folder, run_plan, trainer.settings, received, progress.fitting)
                summary["final"] = runs.FINAL
            folder.finish(summary)
    return summary


def _begin(folder: RunFolder, bars: Source, run_plan: plan.Plan, trainer: Trainer) -> None:
    """Write a new run's first files: its settings, its manifest, and any `init_from` policy and fitted forecast."""
    problem = trainer.problem
    # The device is stored as it was asked for, so that `auto` can resume on a machine without the GPU.
    settings = trainer.settings.model_copy(update={"device": run_plan.settings.device})
    facts = {"algo": settings.algo, "seed": settings.seed, "device": trainer.device, "splits": run_plan.splits.plain()}
    if run_plan.is_parent_set_aside:
        facts["parent_set_aside"] = True
    folder.begin(settings, bars, problem.simulation.panel, **facts)
    if run_plan.parent is not None:
        run_plan.parent.save(folder.path / runs.PARENT)
    if problem.fitted is not None:
        problem.fitted.save(folder.path / runs.FORECAST)


def _restore(trainer: Trainer, folder: RunFolder) -> None:
    """If the run is being resumed, bring the trainer to its last checkpoint."""
    if not folder.is_resumed:
        return
    if (folder.path / runs.STATE).exists():
        checkpoint.restore(trainer, folder.path / runs.STATE)
    else:
        notify(f"{folder.path} has no checkpoint ({runs.STATE}), so it trains from the start.")


def _train(trainer: Trainer, folder: RunFolder, log: Log | None, received: list[int], progress: _Progress) -> None:
    """Run the training loop to its end, saving checkpoints. Save and stop early if an OS signal is `received`.

    Under `torchrun`, only rank 0 has a `log`, and all processes save and stop together when any one of them asks to.
    """
    next_save_time = -math.inf
    saved_step = trainer.step
    saved_best = None
    if trainer.problem.forecast:  # Its rule can be traded before any update.
        saved_best = _save_best_policy(trainer, folder, saved_best)
    while not trainer.finished:
        try:
            line = trainer.advance(stop=bool(received), save=time.monotonic() >= next_save_time)
        except Diverged as error:
            if saved_step:
                raise Diverged(f"{error} {folder.path} keeps its last good state, from step {saved_step:,}.") from None
            raise Diverged(
                f"{error} Nothing was learned, so start again with --overwrite --out {folder.path}."
            ) from None

        if log is not None:
            log.add(line)
        saved_best = _save_best_policy(trainer, folder, saved_best)
        progress.updated(Update(line, trainer.settings.steps, trainer.bus))

        if trainer.finished or trainer.requests["save"] or trainer.requests["stop"]:
            next_save_time = _save_checkpoint(trainer, folder)
            saved_step = trainer.step
        if trainer.requests["stop"] and not trainer.finished:
            signal_number = received[0] if received else signal.SIGTERM  # otherwise another rank got the signal
            message = f"Stopped and saved at step {trainer.step:,}. {folder.how_to_resume}"
            raise signals.Interrupted(message, signal_number)


def _save_best_policy(trainer: Trainer, folder: RunFolder, saved: BestCheckpoint | None) -> BestCheckpoint | None:
    """Save the policy of the best checkpoint so far, unless that is the one already `saved`. Return that checkpoint."""
    if trainer.ranks.is_leader and trainer.best is not saved:
        trainer.best_policy.save(folder.path / runs.POLICY)
    return trainer.best


def _save_checkpoint(trainer: Trainer, folder: RunFolder) -> float:
    """Save the trainer's state, and return the `time.monotonic` at which the next checkpoint is due."""
    began = time.monotonic()
    checkpoint.save(trainer, folder.path / runs.STATE)
    saving_seconds = time.monotonic() - began
    interval = trainer.settings.checkpoint_seconds
    if interval == 0:  # the user wants one after every update, whatever it costs
        return began
    return began + max(interval, MIN_TRAINING_PER_SAVING * saving_seconds)


def _export_custom_network(trainer: Trainer, folder: RunFolder) -> dict[str, str]:
    """Write the best policy into the run's folder as ONNX, if it has a user-defined network and no such file yet.

    Return `{"onnx": file name}` for the run's summary, or {} if nothing was written.
    """
    path = folder.path / runs.ONNX
    if not isinstance(trainer.settings.network, Code) or path.exists():
        return {}
    from tradesim.policies import to_onnx

    write_bytes(path, to_onnx(trainer.best_policy))
    return {"onnx": runs.ONNX}


def _fit_to_all_bars(
    folder: RunFolder, run_plan: plan.Plan, settings: TrainSettings, received: list[int], on_progress: FitProgress
) -> None:
    """Train a second policy on all the bars, the test bars included, and save it in `folder` for live trading.

    `received` collects OS signals, such as Ctrl-C's. If one arrives, this stops without saving.
    """
    parent = run_plan.problem.parent
    with collecting_notices([], repeat=False):  # the user has had these notices already
        simulation = prepare_simulation(run_plan.problem.simulation.panel, settings, parent)
        periods = final_periods(simulation, settings, run_plan.splits)
        problem = Problem.of(simulation, periods.train, periods.validation, parent)
    del simulation  # the problem has a scaled copy of its features

    trainer = Trainer(with_forecast(problem, settings), settings)
    while not trainer.finished:
        if received:
            message = f"Stopped in the final fit, which will start again. {folder.how_to_resume}"
            raise signals.Interrupted(message, received[0])
        trainer.advance()
        on_progress(trainer.step / settings.steps, "fitting to all the bars")

    seen_by_parent = run_plan.parent.seen if run_plan.parent else ()
    replace(trainer.best_policy, seen=(*seen_by_parent, periods.whole)).save(folder.path / runs.FINAL)

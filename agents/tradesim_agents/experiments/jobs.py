"""One training run of an experiment, as a worker does it: bars in, the bytes of a policy file out."""

import getpass
import os
import tempfile
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from tradesim import storage
from tradesim.errors import collecting_notices
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.policies import policy
from tradesim.policies.loading import load_policy
from tradesim.report.thinning import evenly
from tradesim.usercode import Code
from tradesim_agents.experiments.custom.fold import between
from tradesim_agents.experiments.custom.recorded import Recorded
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import prepare_simulation
from tradesim_agents.training.settings import TrainSettings

RECORD_VERSION = 1
MAX_LOG_LINES = 200  # besides those of validations

# Thread counts and warning filters belong to the process, so a worker with several threads still runs one job.
_alone = threading.Lock()


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    train: Period
    validation: Period
    chosen_by: tuple[Period, ...] = ()  # later bars on which its policy will be picked among others
    # With the user's own `fit`:
    fit: Code | None = None
    params: dict[str, Any] = field(default_factory=dict)
    traded: dict[Period, Period] = field(default_factory=dict)  # what it must decide on, each in its whole episode
    plain_reward: bool = False  # whether the user left the reward to us


class Trained(NamedTuple):
    """A job's file is an ordinary policy file, with this record added to its description."""

    policy: policy.Policy | Recorded
    record: dict[str, Any]  # notices and, of an agent, best_step, validation and log

    @classmethod
    def read(cls, path: Path) -> Self:
        arrays, about = storage.read(path, policy.FORMAT_VERSION)
        storage.check_version(path, about.get("record", {}).get("format_version"), RECORD_VERSION)
        own = about.get("kind") == Recorded.kind
        return cls(Recorded.from_parts(arrays, about) if own else load_policy(path), about["record"])

    def to_bytes(self) -> bytes:
        arrays, about = self.policy.parts()
        record = {"format_version": RECORD_VERSION, **self.record}
        return storage.pack(arrays, about | {"record": record}, policy.FORMAT_VERSION)


def perform(bars: pd.DataFrame, job: Job) -> bytes:
    """The same bytes on any worker with the same hardware, since a run has one thread and records no time."""
    import numba
    import torch

    from tradesim_agents.experiments.custom.fitting import fit_own

    notices: list[str] = []
    with _alone, collecting_notices(notices, repeat=False):
        numba.set_num_threads(1)  # first, since starting numba's threads resets torch's count
        torch.set_num_threads(1)
        if job.settings.device != "cpu" and torch.cuda.is_available():
            gpus = tuple(str(torch.cuda.get_device_properties(at).uuid) for at in range(torch.cuda.device_count()))
            torch.cuda.set_device(claim(gpus, Path(tempfile.gettempdir()))[0])
        # Later bars are cut off, so that no fault in a learner or a feature could let them in.
        past = between(bars, Period(end=job.validation.end))
        made, record = fit_own(bars, past, job) if job.fit else _train(past, job)
    return Trained(made, record | {"notices": notices}).to_bytes()


def _train(past: pd.DataFrame, job: Job) -> tuple[policy.Policy, dict[str, Any]]:
    from tradesim_agents.training.trainer import fit

    best, log = fit(Problem.of(prepare_simulation(Panel(past), job.settings), job.train, job.validation), job.settings)
    kept = set(evenly(len(log), MAX_LOG_LINES).tolist())
    log = [line | {"seconds": None} for at, line in enumerate(log) if at in kept or "validation_return" in line]
    record = {"best_step": best.step, "validation": best.validation, "log": log}
    return best.policy.having_seen(job.chosen_by), record


@cache
def claim(gpus: tuple[str, ...], folder: Path) -> tuple[int, Any]:
    """The first GPU that no other worker on this machine holds, and the lock that holds it until this process ends.

    A worker that replaces a dead one thus gets the GPU that fell free. With more workers than GPUs, they share.
    """
    from filelock import FileLock, Timeout

    for index, name in enumerate(gpus):
        lock = FileLock(folder / f"tradesim-{getpass.getuser()}-{name}.lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        return index, lock
    return os.getpid() % len(gpus), None

"""One training run of an experiment, as a worker does it: bars in, the bytes of a policy file out."""

import getpass
import os
import tempfile
import threading
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from tradesim import storage
from tradesim.errors import noting
from tradesim.market.periods import Period, stamp
from tradesim.market.pool import Pool
from tradesim.policies import policy
from tradesim.report.thinning import evenly
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import observed
from tradesim_agents.training.settings import TrainSettings

RECORD_VERSION = 1
MOST_LOG_LINES = 200  # besides those of validations

# Thread counts and warning filters belong to the process, so a worker with several threads still runs one job.
_alone = threading.Lock()


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    train: Period
    validation: Period
    chosen_by: tuple[Period, ...] = ()  # later bars on which its policy will be picked among others


class Trained(NamedTuple):
    """A job's file is an ordinary policy file, with this record added to its description."""

    policy: policy.Policy
    record: dict[str, Any]  # best_step, validation, log, notices

    @classmethod
    def read(cls, path: Path) -> Self:
        _, about = storage.read(path, policy.FORMAT_VERSION)
        storage.check_version(path, about.get("record", {}).get("format_version"), RECORD_VERSION)
        return cls(policy.load_policy(path), about["record"])

    def to_bytes(self) -> bytes:
        arrays, about = self.policy.parts()
        record = {"format_version": RECORD_VERSION, **self.record}
        return storage.pack(arrays, about | {"record": record}, policy.FORMAT_VERSION)


def perform(bars: pd.DataFrame, job: Job) -> bytes:
    """The same bytes on any worker with the same hardware, since a run has one thread and records no time."""
    import numba
    import torch

    from tradesim_agents.training.trainer import fit

    notices: list[str] = []
    with _alone, noting(notices, repeat=False):
        numba.set_num_threads(1)  # first, since starting numba's threads resets torch's count
        torch.set_num_threads(1)
        if job.settings.device != "cpu" and torch.cuda.is_available():
            gpus = tuple(str(torch.cuda.get_device_properties(at).uuid) for at in range(torch.cuda.device_count()))
            torch.cuda.set_device(claim(gpus, Path(tempfile.gettempdir()))[0])
        # Later bars are cut off, so that no fault in a learner or a feature could let them in.
        past = bars[bars["timestamp"] <= stamp(job.validation.end)].reset_index(drop=True)
        pool = Pool(past.assign(symbol=past["symbol"].cat.remove_unused_categories()))
        best, log = fit(Problem.of(observed(pool, job.settings), job.train, job.validation), job.settings)

    kept = set(evenly(len(log), MOST_LOG_LINES).tolist())
    log = [line | {"seconds": None} for at, line in enumerate(log) if at in kept or "validation_return" in line]
    record = {"best_step": best.step, "validation": best.validation, "log": log, "notices": notices}
    return Trained(replace(best.policy, seen=(*best.policy.seen, *job.chosen_by)), record).to_bytes()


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

"""Times a job briefly on the CPU and on the GPU, and remembers the two speeds, so that later runs choose alike."""

import gc
import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import binding

import tradesim
from tradesim import files
from tradesim.engine.simulation import Simulation

FORMAT_VERSION = 1
TRIAL_SECONDS = 0.3  # for which each device repeats its work, after one run that is not timed


class Trial(NamedTuple):
    """A short run of a user's job, by which `device="auto"` finds which device is faster for it."""

    simulation: Simulation
    details: dict[str, Any]  # whatever else decides the job's speed, as values that JSON can hold
    # Given "cpu" or "cuda", it returns a function that does a little work, waits for it, and returns the steps taken.
    prepare: Callable[[str], Callable[[], int]]


class Speeds(NamedTuple):
    """A job's env steps a second on each device."""

    cpu: float
    cuda: float


_known_speeds: dict[str, Speeds] = {}  # by the job's key. They hold for this process even if no file can be written


def speeds_of(trial: Trial, legs: int, gpu_name: str) -> Speeds:
    """Return the job's speed on each device: as it was first measured on this machine, or else from a new trial."""
    job = _describe(trial, legs, gpu_name)
    key = hashlib.sha256(files.as_json(job)).hexdigest()[:16]
    if key not in _known_speeds:
        speeds = _read(key)
        if speeds is None:
            speeds = Speeds(*(_best_speed(trial.prepare(device)) for device in Speeds._fields))
            gc.collect()  # so that the job itself can have the memory that its trial took on the GPU
            _write(key, job, speeds)
        _known_speeds[key] = speeds
    return _known_speeds[key]


def _describe(trial: Trial, legs: int, gpu_name: str) -> dict[str, Any]:
    """Return all that decides a job's speeds. Jobs of nearly the same size count as one."""
    simulation = trial.simulation
    return {
        "tradesim": tradesim.__version__,
        "cpu": binding.get_host_cpu_name() or platform.machine(),
        "threads": numba.config.NUMBA_NUM_THREADS,
        "gpu": gpu_name,
        "legs": _nearest_power_of_two(legs),
        "symbols": _nearest_power_of_two(math.prod(simulation.symbols_shape)),
        "observation_size": simulation.observation_size,
        "kernel": [int(option) for option in simulation.variant],
        **trial.details,
    }


def _nearest_power_of_two(count: int) -> int:
    return 2 ** round(math.log2(count))


def _best_speed(work: Callable[[], int]) -> float:
    """Return the steps a second of the fastest of some runs. Other programs can only slow a run down."""
    work()  # which may compile
    best = 0.0
    deadline = time.perf_counter() + TRIAL_SECONDS
    while True:
        began = time.perf_counter()
        steps = work()
        ended = time.perf_counter()
        best = max(best, steps / (ended - began))
        if ended >= deadline:
            return best


def _path(key: str) -> Path:
    """Return the file of one job's speeds. Each job has its own, so processes never overwrite each other's."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "tradesim", "devices", f"{key}.json")


def _read(key: str) -> Speeds | None:
    """Return a job's stored speeds, or None if its file is missing, damaged or of another version."""
    with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):  # RuntimeError: there is no home folder
        stored = json.loads(_path(key).read_bytes())
        speeds = Speeds(**stored["steps_per_second"])
        if stored["format_version"] == FORMAT_VERSION and all(0 < speed < math.inf for speed in speeds):
            return speeds
    return None


def _write(key: str, job: dict[str, Any], speeds: Speeds) -> None:
    """Store a job's speeds if that can be done. If not, the next process only measures them again."""
    with suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_json(path, {"format_version": FORMAT_VERSION, "job": job, "steps_per_second": speeds._asdict()})

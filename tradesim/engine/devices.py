"""Chooses between the CPU and the GPU, and says why."""

import importlib.metadata
import os
from functools import cache
from typing import NamedTuple

import numba
import numpy as np

from tradesim.engine.batch import Batch, Device
from tradesim.engine.buffers import Autoreset
from tradesim.engine.cpu import Cpu
from tradesim.engine.device_trial import Trial, speeds_of
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal

MIN_LEGS = 1024  # with fewer, a CPU's step takes less time than a GPU's launches
MIN_SPEEDUP = 1.2  # for which `auto` takes the GPU. A smaller one could be the timing's noise
DRIVER = "/dev/nvidiactl"
MAX_ERROR_CHARACTERS = 300  # that are quoted from an exception
# How far each buffer may differ between devices. The GPU fuses multiply and add, so the last bits may differ.
_TOLERANCES = {
    "cursor": 0,
    "flags": 0,
    "observations": 1e-5,
    "ledger": 1e-9,
    "values": 1e-9,
    "legs": 1e-9,
    "terms": 1e-9,
}


class DeviceChoice(NamedTuple):
    """The device that will be used, and why."""

    device: str  # "cpu" or "cuda"
    reason: str


class Unusable(NamedTuple):
    """The reason that no GPU can be used, and whether a GPU is nevertheless present."""

    reason: str
    gpu_present: bool


def select_device(
    asked: str, needs_torch: bool = False, legs: int = MIN_LEGS, trial: Trial | None = None
) -> DeviceChoice:
    """Return the device to run a batch of envs on, and the reason, given the setting "auto", "cpu" or "cuda".

    `legs` is the batch's size: the number of envs times the symbols in each. A GPU is chosen only after a short test
    shows that its results match the CPU's. Given a `trial` of the job, "auto" takes it only if it is also faster.
    """
    if asked == "cpu":
        return DeviceChoice("cpu", "asked for")
    if asked not in ("auto", "cuda"):
        raise InputError(f"Bad setting device = {asked!r}: choose auto, cpu or cuda.")
    if asked == "auto" and legs < MIN_LEGS:
        reason = f"with under {MIN_LEGS:,} envs, a step takes less time than a GPU's launches"
        if os.path.exists(DRIVER):
            notify(f"Using the CPU, not the GPU: {reason}. Give device cuda to use it anyway.")
        return DeviceChoice("cpu", f"{reason}, so no GPU was looked for")
    problem = _gpu_problem() or (_torch_problem() if needs_torch else None)
    if problem is None:
        if asked == "auto" and trial:
            return _faster_device(trial, legs, _gpu_name())
        return DeviceChoice("cuda", f"{_gpu_name()} agrees with the CPU")
    if asked == "cuda":
        raise InputError(f"device is cuda, but no GPU can be used: {problem.reason}. Use device cpu or auto.")
    if problem.gpu_present:
        notify(f"Using the CPU, not the GPU: {problem.reason}.")
    return DeviceChoice("cpu", problem.reason)


def _faster_device(trial: Trial, legs: int, gpu_name: str) -> DeviceChoice:
    """Return the GPU if it is clearly faster than the CPU at this job, and otherwise the CPU, with a notice."""
    try:
        speeds = speeds_of(trial, legs, gpu_name)
    except Exception as error:  # such as too little memory on the GPU. A fault of the job's own will show in the job
        reason = f"a trial of this job failed ({_quote(error)})"
    else:
        speedup = speeds.cuda / speeds.cpu
        reason = f"{gpu_name} ran a trial of this job {speedup:.1f} times as fast as the CPU"
        if speedup >= MIN_SPEEDUP:
            return DeviceChoice("cuda", reason)
    notify(f"Using the CPU, not the GPU: {reason}. Give device cuda to use it anyway.")
    return DeviceChoice("cpu", reason)


def _gpu_name() -> str:
    from tradesim.engine import cuda

    return cuda.gpu_name()


def _quote(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:MAX_ERROR_CHARACTERS]}"


def open_device(name: str) -> Device:
    """Return the device that is called "cpu" or "cuda"."""
    if name == "cpu":
        return Cpu()
    from tradesim.engine.cuda import Cuda

    return Cuda()


def disagreement(
    simulation: Simulation, device: Device, envs: int, steps: int, autoreset: Autoreset = Autoreset.SAME_STEP
) -> str:
    """Run the same random episodes on the CPU and on `device`. Return their first difference in words, or ""."""
    settings = simulation.settings
    spans = simulation.spans(simulation.usable())
    on_cpu = Batch(simulation, spans, envs, autoreset, Cpu())
    on_device = Batch(simulation, spans, envs, autoreset, device)
    random = np.random.default_rng(0)
    for batch in (on_cpu, on_device):
        batch.seed(0)
        batch.reset()
    for step in range(steps):
        actions = random.integers(len(settings.positions), size=envs).astype(float)
        if settings.action_type == "continuous":
            actions = random.uniform(min(settings.positions), max(settings.positions), on_cpu.actions.shape)
        for batch in (on_cpu, on_device):
            batch.device.write(actions, batch.actions)
            batch.step()
        differing = _first_differing_buffer(on_cpu, on_device)
        if differing:
            return f"its {differing} differ from the CPU's at step {step}"
    return ""


def _first_differing_buffer(on_cpu: Batch, on_device: Batch) -> str | None:
    """Compare two batches of envs, and return the name of the first state or output array that differs, or None.

    Differences as small as rounding errors are ignored.
    """
    expected = on_cpu.state._asdict() | on_cpu.out._asdict()
    found = on_device.state._asdict() | on_device.out._asdict()
    for name, tolerance in _TOLERANCES.items():
        is_ledger = name == "ledger"  # it holds money, and NaN where no order is pending
        slack = tolerance * on_cpu.settings.cash if is_ledger else tolerance
        values = on_device.device.get(found[name])
        if not np.allclose(values, expected[name], rtol=tolerance, atol=slack, equal_nan=is_ledger):
            return name
    return None


@cache
def _gpu_problem() -> Unusable | None:
    """Return why no GPU can run the simulator, or None if a GPU's results match the CPU's in a short test."""
    try:
        importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        if not os.path.exists(DRIVER):
            return Unusable("no NVIDIA driver was found, and the cuda extra is not installed", False)
        return Unusable("numba-cuda is not installed; install tradesim with its cuda extra", True)
    if numba.config.ENABLE_CUDASIM:
        return Unusable("NUMBA_ENABLE_CUDASIM is set, and Numba's simulator of a GPU cannot run tradesim", False)
    try:
        from tradesim.engine import cuda

        reason = cuda.missing_gpu()
        if reason:
            return Unusable(f"no CUDA GPU was found ({reason})", False)
        settings = MarketSettings.parse({"episode_bars": 5, "impact_bps": 9, "stop_loss": 0.005, "reward.pnl": 1})
        simulation = Simulation.observed(Panel(planted_signal(200, strength=0.1, seed=0)), settings)
        reason = disagreement(simulation, cuda.Cuda(), envs=300, steps=12)
        if reason:
            return Unusable(f"the GPU failed the parity check: {reason}", True)
    except Exception as error:  # a broken driver or toolkit fails in many ways, and the CPU still works
        return Unusable(f"the CUDA kernels did not run ({_quote(error)})", True)
    return None


def _torch_problem() -> Unusable | None:
    """Return why torch cannot use the GPU, or None if it can."""
    # Reached only for torch outputs, so the caller is about to load torch anyway.
    if importlib.import_module("torch").cuda.is_available():
        return None
    return Unusable("this build of torch cannot use CUDA; install one that can", True)

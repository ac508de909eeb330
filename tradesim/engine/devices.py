"""Chooses between the CPU and the GPU, and says why."""

import importlib.metadata
import os
from functools import cache
from typing import NamedTuple

import numpy as np

from tradesim.engine.batch import Batch, Device
from tradesim.engine.cpu import Cpu
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Autoreset
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal

MIN_LEGS = 1024
DRIVER = "/dev/nvidiactl"


class Choice(NamedTuple):
    device: str  # "cpu" or "cuda"
    reason: str


class Unusable(NamedTuple):
    reason: str
    gpu_present: bool


def choose(asked: str, needs_torch: bool = False, legs: int = MIN_LEGS) -> Choice:
    """For a batch of so many envs, times their symbols."""
    if asked == "cpu":
        return Choice("cpu", "asked for")
    if asked not in ("auto", "cuda"):
        raise InputError(f"Bad setting device = {asked!r}: choose auto, cpu or cuda.")
    if asked == "auto" and legs < MIN_LEGS:
        reason = f"with under {MIN_LEGS:,} envs, a step takes less time than a GPU's launches"
        if os.path.exists(DRIVER):
            notify(f"Using the CPU, not the GPU: {reason}. Give device cuda to use it anyway.")
        return Choice("cpu", f"{reason}, so no GPU was looked for")
    problem = _gpu_problem() or (_torch_problem() if needs_torch else None)
    if problem is None:
        from tradesim.engine import cuda

        if cuda.SIMULATED and asked == "auto":
            return Choice("cpu", "the CUDA simulator is on, and is used only when device is cuda")
        return Choice("cuda", f"{cuda.gpu_name()} agrees with the CPU")
    if asked == "cuda":
        raise InputError(f"device is cuda, but no GPU can be used: {problem.reason}. Use device cpu or auto.")
    if problem.gpu_present:
        notify(f"Using the CPU, not the GPU: {problem.reason}.")
    return Choice("cpu", problem.reason)


def open_device(name: str) -> Device:
    if name == "cpu":
        return Cpu()
    from tradesim.engine.cuda import Cuda

    return Cuda()


def disagreement(
    simulation: Simulation, device: Device, envs: int, steps: int, autoreset: Autoreset = Autoreset.SAME_STEP
) -> str:
    """Run the same random episodes on the CPU and on `device`. Describes the first difference; empty if none."""
    spans, positions = simulation.spans(simulation.usable()), simulation.settings.positions
    batches = [Batch(simulation, spans, envs, autoreset, where) for where in (Cpu(), device)]
    random = np.random.default_rng(0)
    for batch in batches:
        batch.seed(0)
        batch.reset()
    for step in range(steps):
        actions = random.integers(len(positions), size=envs).astype(float)
        if simulation.settings.action_type == "continuous":
            actions = random.uniform(min(positions), max(positions), batches[0].actions.shape)
        for batch in batches:
            batch.device.write(actions, batch.actions)
            batch.step()
        ours, theirs = ({**batch.state._asdict(), **batch.out._asdict()} for batch in batches)
        # The GPU fuses multiply and add, so the last bits may differ.
        close = {"cursor": 0, "flags": 0, "observations": 1e-5} | dict.fromkeys(
            ("ledger", "values", "legs", "terms"), 1e-9
        )
        for name, tolerance in close.items():
            slack = tolerance * (simulation.settings.cash if name == "ledger" else 1)
            if not np.allclose(
                device.get(theirs[name]), ours[name], rtol=tolerance, atol=slack, equal_nan=name == "ledger"
            ):
                return f"its {name} differ from the CPU's at step {step}"
    return ""


@cache
def _gpu_problem() -> Unusable | None:
    try:
        importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        if not os.path.exists(DRIVER):
            return Unusable("no NVIDIA driver was found, and the cuda extra is not installed", False)
        return Unusable("numba-cuda is not installed; install tradesim with its cuda extra", True)
    try:
        from tradesim.engine import cuda

        if reason := cuda.missing_gpu():
            return Unusable(f"no CUDA GPU was found ({reason})", False)
        settings = MarketSettings.parse({"episode_bars": 5, "impact_bps": 9, "stop_loss": 0.005, "reward.pnl": 1})
        simulation = Simulation.observed(Panel(planted_signal(200, strength=0.1, seed=0)), settings)
        if reason := disagreement(simulation, cuda.Cuda(), envs=8 if cuda.SIMULATED else 300, steps=12):
            return Unusable(f"the GPU failed the parity check: {reason}", True)
    except Exception as error:  # a broken driver or toolkit fails in many ways, and the CPU still works
        return Unusable(f"the CUDA kernels did not run ({type(error).__name__}: {str(error)[:300]})", True)
    return None


def _torch_problem() -> Unusable | None:
    from tradesim.engine.cuda import SIMULATED

    # Reached only for torch outputs, so the caller is about to load torch anyway.
    if SIMULATED or importlib.import_module("torch").cuda.is_available():
        return None
    return Unusable("this build of torch cannot use CUDA; install one that can", True)

"""Compiles the CUDA kernels without a GPU, and prints their registers, spills and stack, and a step's memory traffic.

python -m benchmarks.kernel_resources [WORD]

Given a word, it shows only the kernels whose names have it.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support import stand_in_gpu
from tests.support.bars import several
from tests.support.learners import make_trainer
from tests.support.panels import EVERY_LIMIT, ragged, with_members
from tradesim import load_bars
from tradesim.engine import cuda
from tradesim.engine.batch import AllActions
from tradesim.engine.buffers import Cursor, Value
from tradesim.envs.vector import PortfolioVectorEnv, TradingVectorEnv
from tradesim.market.synthetic import planted_signal
from tradesim_agents.control import rules
from tradesim_agents.control.slots import Slot
from tradesim_agents.learners.fused.gpu import kernels as learner_kernels
from tradesim_agents.learners.fused.gpu import portfolio_kernels

ARCHITECTURES = {"sm_80": (8, 0, ""), "sm_90a": (9, 0, "a")}  # as numba-cuda names an A100 and an H100
RULES = {"defaults": {}, "stops": {"stop_loss": 0.1}, "brokers' terms": {"limit_bps": 1}}
CONTROLLERS = (
    *(rules.smooth_noise, rules.control_rollout, rules.control_diversity),
    *(rules.constrain_diversity, rules.control_entropy, rules.control_kl),
)


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    stack_bytes: int


def default_batch(envs=4, device="cuda", **settings):
    bars = planted_signal(100, strength=0, seed=0).drop(columns="feature_signal")
    return TradingVectorEnv(envs, bars, device=device, autoreset_mode="SameStep", fee_bps=1, **settings).batch


def single_kernel(name, settings):
    batch = default_batch(**settings)
    if name == "try_actions":
        AllActions(batch)
    return getattr(cuda.kernels(batch.variant), name)


def portfolio_kernel(name, settings):
    batch = PortfolioVectorEnv(4, with_members(ragged()), device="cuda", fee_bps=1, **settings).batch
    return getattr(cuda.kernels(batch.variant), name)


def learner_kernel(name, action_type):
    learner = make_trainer(device="cuda", action_type=action_type, num_envs=32).learner
    if name != "rollout":
        return getattr(learner_kernels, f"{name}_kernel")(learner._head)
    learner.collect(1)
    return learner_kernels.rollout_kernel(learner._head, learner.collector.envs.batch.variant)


def portfolio_learner_kernel(name):
    bars = several(**{f"S{seed}": planted_signal(600, 0.5, seed) for seed in range(3)})
    learner = make_trainer(load_bars(bars), device="cuda", portfolio=True, num_envs=8, **RULES["stops"]).learner
    learner.collect(1)
    return portfolio_kernels.decide_kernel(learner._head) if name == "decide" else portfolio_kernels.record_kernel()


def controller_kernel(controller):
    device = cuda.Cuda()
    device.run_once(controller, device.put(np.zeros(len(Slot), np.float32)))
    return cuda.one_thread_kernel(controller)


def kernels():
    """Return, by name, a function that compiles each kernel and returns it."""
    named = {"reset": partial(single_kernel, "reset", {})}
    for name in ("step", "try_actions"):
        named |= {f"{name}, {sort}": partial(single_kernel, name, settings) for sort, settings in RULES.items()}
    named["portfolio reset"] = partial(portfolio_kernel, "reset", RULES["stops"])
    portfolios = {"stops": RULES["stops"], "brokers' terms": RULES["brokers' terms"], "limits": EVERY_LIMIT}
    named |= {f"portfolio step, {sort}": partial(portfolio_kernel, "step", given) for sort, given in portfolios.items()}
    for name in ("rollout", "sample", "gradient"):
        for actions in ("discrete", "continuous"):
            named[f"{name}, {actions}"] = partial(learner_kernel, name, actions)
    named |= {f"legs, {name}": partial(portfolio_learner_kernel, name) for name in ("decide", "record")}
    return named | {rule.__name__: partial(controller_kernel, rule) for rule in CONTROLLERS}


def assemble(ptx, architecture):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
        said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill", r"(\d+) bytes stack frame")
    return Resources(*(max(map(int, re.findall(pattern, said))) for pattern in patterns))


def step_bytes(batch):
    """What one env reads and writes in a step that ends no episode, with the default settings.

    Counted from the buffers' layouts. The rules and positions are shared by all envs, and are left out.
    """
    market, ledger, observation = batch.market, batch.state.ledger[0].nbytes, batch.out.observations[0, 0].nbytes
    cursor = len((Cursor.ROW, Cursor.STOP, Cursor.SYMBOL, Cursor.ENDED)) * batch.state.cursor.itemsize
    bars = market.bars.itemsize + market.bars["vol"].itemsize  # the next bar, and this one's volatility
    values = (
        2 * batch.variant.terms.bit_count() + len(Value) - len((Value.FINAL_EQUITY, Value.FINAL_POSITION))
    ) * batch.out.values.itemsize
    return {
        "read": batch.actions.itemsize + ledger + cursor + bars + market.features[0].nbytes,
        "written": ledger + batch.state.cursor.itemsize + observation + values + batch.out.flags[:, 0].nbytes,
    }


def main(word=""):
    if not shutil.which("ptxas"):
        raise SystemExit("ptxas was not found. It comes with the CUDA toolkit.")
    stand_in_gpu.install()
    print("| kernel | architecture | registers | spilled bytes | stack bytes |\n| --- | --- | --- | --- | --- |")
    for name, compile_kernel in kernels().items():
        if word not in name:
            continue
        *_, compiled = compile_kernel().overloads.values()  # with limits, a kernel is compiled again
        for architecture, capability in ARCHITECTURES.items():
            used = assemble(compiled.library.get_asm_str(capability), architecture)
            print(f"| {name} | {architecture} | {' | '.join(map(str, used))} |", flush=True)
    moved = step_bytes(default_batch(device="cpu"))
    print(f"\nOne env step reads {moved['read']} bytes and writes {moved['written']}: {sum(moved.values())} in all.")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Start-up times and memory, each in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

TRADESIM = ("-P", "-m", "tradesim_agents")
ENVS = """
import gymnasium, numpy as np, tradesim
envs = gymnasium.make_vec("tradesim/Trading-v0", {envs}, device="cpu", copy=False)
envs.reset(seed=0)
actions = np.random.default_rng(0).integers(3, size={envs})
for _ in range({steps}):
    envs.step(actions)
"""
PEAK = "print([line for line in open('/proc/self/status') if line.startswith('VmHWM')][0].split()[1])"
LONG_RUN = """
import tradesim_agents
def resident(update):
    sizes.append(int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6)
sizes = []
tradesim_agents.train(out={out!r}, steps=10_000_000, num_envs=256, patience=0, on_update=resident)
print(sizes[len(sizes) // 10], sizes[-1], len(sizes))
"""
WALK = """
import tradesim_agents
from tradesim.market.synthetic import planted_signal
bars = planted_signal({bars}, 0.1, 0)
tradesim_agents.walk_forward(bars, folds=3, seeds=1, workers=1, steps={steps}, patience=0, out={out!r})
"""


def timed(*arguments, **variables):
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # Python's own cache is part of a warm start
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, check=True, env=os.environ | variables)
    return time.perf_counter() - began, done.stdout.split()


def compiling(scratch, variables):
    """A short run with an empty cache, less the same run again."""
    short_run = (*TRADESIM, "train", "--steps", "200000", "--num-envs", "1024", "--out", f"{scratch}/a", "--overwrite")
    cache = tempfile.mkdtemp(dir=scratch)
    first, second = (timed(*short_run, NUMBA_CACHE_DIR=cache, **variables)[0] for _ in range(2))
    return first - second


def report(scratch, release):
    """`release` has the variables that make Python import 0.1.0."""
    ours, theirs = zip(*([compiling(scratch, side) for side in ({}, release)] for _ in range(3)), strict=True)
    ratios = ", ".join(f"{one / other:.2f}" for one, other in zip(ours, theirs, strict=True))
    print(f"Compiling all that training needs: {median(ours):.1f} s, and {median(theirs):.1f} s in 0.1.0 ({ratios})")
    for name, command in {
        "--help": ("--help",),
        "backtest of the sample": ("backtest", "--policy", "momentum"),
    }.items():
        print(f"{name}: {median(timed(*TRADESIM, *command)[0] for _ in range(7)):.2f} s")
    if sys.platform == "linux":
        peak_kb = int(timed("-c", ENVS.format(envs=1_000_000, steps=600) + PEAK)[1][0])
        print(f"A million envs: {peak_kb / 1e3:.0f} MB at the peak, for the whole process")
        early, late, updates = map(int, timed("-c", LONG_RUN.format(out=f"{scratch}/b"))[1])
        print(f"A run of {updates} updates: {early} MB after a tenth of them, {late} MB at the end", flush=True)
        for scale in (1, 10):
            code = WALK.format(bars=20_000 * scale, steps=500_000 * scale, out=f"{scratch}/walk{scale}")
            seconds, (peak_kb,) = timed("-c", code + PEAK)
            print(f"Walk-forward, {20_000 * scale:,} bars: {seconds:.0f} s, {int(peak_kb) / 1e3:.0f} MB", flush=True)

"""Start-up times and memory, each in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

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
tradesim_agents.train(out={out!r}, steps=10_000_000, num_envs=256, on_update=resident)
print(sizes[len(sizes) // 10], sizes[-1], len(sizes))
"""


def timed(*arguments, **variables):
    variables["PYTHONDONTWRITEBYTECODE"] = ""  # Python's own cache is part of a warm start
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, check=True, env=os.environ | variables)
    return time.perf_counter() - began, done.stdout.split()


def report(scratch):
    tradesim, cold = ("-m", "tradesim_agents"), {"NUMBA_CACHE_DIR": f"{scratch}/cache"}
    short_run = (*tradesim, "train", "--steps", "200000", "--num-envs", "1024", "--out", f"{scratch}/a", "--overwrite")
    first, second = (timed(*short_run, **cold)[0] for _ in range(2))
    print(f"Compiling all that training needs: {first - second:.1f} s")
    for name, command in {
        "--help": ("--help",),
        "backtest of the sample": ("backtest", "--policy", "momentum"),
    }.items():
        print(f"{name}: {median(timed(*tradesim, *command)[0] for _ in range(7)):.2f} s")
    if sys.platform == "linux":
        peak_kb = int(timed("-c", ENVS.format(envs=1_000_000, steps=600) + PEAK)[1][0])
        print(f"A million envs: {peak_kb / 1e3:.0f} MB at the peak, for the whole process")
        early, late, updates = map(int, timed("-c", LONG_RUN.format(out=f"{scratch}/b"))[1])
        print(f"A run of {updates} updates: {early} MB after a tenth of them, {late} MB at the end", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report(folder)

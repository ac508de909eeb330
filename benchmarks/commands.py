"""Times whole commands beside the last release's: a large portfolio's backtest, and a machine's first training run.

Each runs in a fresh process on two cores, and the two releases take turns. `make bench` runs these rows on Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import NamedTuple

TRADESIM = ("-P", "-m", "tradesim_agents")
SYMBOLS = 3000
BARS = 2500
# The column `weight` follows the planted signal, and wins. Momentum finds nothing in these bars, and loses.
MAKE_BARS = """
from tradesim.market.synthetic import relative_signal
bars = relative_signal({symbols}, {bars}, 0.02, seed=0)
signal = bars["feature_signal"] - bars.groupby("timestamp")["feature_signal"].transform("mean")
bars["weight"] = signal / signal.abs().groupby(bars["timestamp"]).transform("sum")
bars.to_parquet({path!r})
"""
BACKTESTS = {
    "large backtest, with its report: a losing policy": ("--policy", "momentum"),
    "large backtest, with its report: a winning policy": ("--policy", "column:weight", "--fee-bps", "1"),
}
FIRST_RUN = "first run: `make train` with an empty kernel cache"
ROWS = (*BACKTESTS, FIRST_RUN)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(arguments, variables):
    """Run Python with these arguments on two cores, and return what that cost."""
    # Importing tradesim here has set OpenMP's wait policy, which each release must choose for itself.
    clean = {name: value for name, value in os.environ.items() if name not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=output,
            stderr=output,
            env=clean | {"PYTHONDONTWRITEBYTECODE": ""} | variables,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{output.read()[-3000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)


def make_bars(scratch, symbols):
    """Write the bars in another process, whose memory then counts in no row. Return their path."""
    path = f"{scratch}/panel-of-{symbols}.parquet"
    if not os.path.exists(path):
        measure(["-c", MAKE_BARS.format(symbols=symbols, bars=BARS, path=path)], {})
    return path


def backtest(bars, policy, variables):
    with tempfile.TemporaryDirectory() as out:
        return measure([*TRADESIM, "backtest", bars, "--portfolio", *policy, "--out", out], variables)


def first_run(variables):
    with tempfile.TemporaryDirectory() as folder:
        empty_cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"}
        return measure([*TRADESIM, "train", "--algo", "ppo", "--out", f"{folder}/run"], variables | empty_cache)


def show(name, target, rounds):
    """Print a row from each round's pair of costs: ours, and then the release's."""
    ours, theirs = (Cost(*map(median, zip(*side, strict=True))) for side in zip(*rounds, strict=True))
    ratios = [old.seconds / new.seconds for new, old in rounds]
    costs = [f"{cost.seconds:.1f} s ({cost.cpu_seconds:.1f} CPU s), {cost.peak_mb:,.0f} MB" for cost in (ours, theirs)]
    print(
        f"| {name} | {' | '.join(costs)} | {theirs.seconds / ours.seconds:.2f}× | {min(ratios):.2f} to "
        f"{max(ratios):.2f} | {ours.peak_mb / theirs.peak_mb:.2f} | {target} |",
        flush=True,
    )


def report(scratch, release, rounds, wanted):
    """Print the `wanted` rows. `release` has the variables that make Python import the last release."""
    sides = ({}, release)
    print("| work | tradesim | last release | as fast | round by round | share of its memory | target |")
    if wanted(FIRST_RUN):
        for variables in sides:  # Python's own cache is written when a package is installed.
            measure(["-P", "-c", "import tradesim_agents.cli, tradesim_agents.training.run"], variables)
        show(FIRST_RUN, "1.7×", [[first_run(variables) for variables in sides] for _ in range(rounds)])
    for name, policy in BACKTESTS.items():
        if wanted(name):
            for variables in sides:  # This compiles the kernels, including those that only a large portfolio uses.
                backtest(make_bars(scratch, 400), policy, variables)
            bars = make_bars(scratch, SYMBOLS)
            costs = [[backtest(bars, policy, variables) for variables in sides] for _ in range(rounds)]
            show(name, "3×, in 0.5 of the memory", costs)

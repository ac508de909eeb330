"""Trades through the real libraries on loopback venues, under faults and crashes, and checks the venues' own books.

python -m benchmarks.live_faults               1,000 seeded runs, shared among the three venues
python -m benchmarks.live_faults --whole --runs 60         runs through the feed and the runner too, with restarts
python -m benchmarks.live_faults --unprotected --runs 60   the same check, without each of the desk's protections
"""

import argparse
import os
import time
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext

from tests.support.live_faults import PROTECTIONS, Rig, rig_for, whole_rig_for, without
from tests.support.network import connecting_only_to
from tests.support.venues import ENVIRONMENT
from tradesim.errors import Notice
from tradesim_agents.online.live.options import BROKERS


def measure(rigs: list[Rig], seeds: range, removed: str | None) -> None:
    """Run each seed on one of the venues in turn, and print what went wrong and which faults struck."""
    problems: Counter[str] = Counter()
    faults: Counter[str] = Counter()
    failed_seeds = []
    orders = 0
    cancelled = 0
    start = time.process_time()
    for seed in seeds:
        rig = rigs[seed % len(rigs)]
        with without(removed, rig) if removed else nullcontext():
            trial = rig.run(seed)
        problems.update(trial.problems)
        faults.update(trial.faults)
        orders += trial.orders
        cancelled += trial.cancelled
        if trial.problems:
            failed_seeds.append(seed)
    seconds = (time.process_time() - start) / len(seeds)
    print(f"Without {removed}:" if removed else "With every protection:")
    print(f"  {len(failed_seeds)} of {len(seeds)} runs failed: {dict(problems)}, first at seeds {failed_seeds[:5]}")
    print(f"  {orders} orders, of which {cancelled} were cancelled, and {seconds:.2f} CPU seconds a run")
    print(f"  faults: {dict(faults.most_common())}", flush=True)


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--whole", action="store_true")
    kinds.add_argument("--unprotected", action="store_true")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)

    os.environ.update(ENVIRONMENT)
    warnings.simplefilter("ignore", Notice)
    with connecting_only_to(), ExitStack() as stack:
        open_rig = whole_rig_for if arguments.whole else rig_for
        rigs = [stack.enter_context(open_rig(name)) for name in BROKERS]
        for removed in PROTECTIONS if arguments.unprotected else [None]:
            measure(rigs, seeds, removed)


if __name__ == "__main__":
    main()

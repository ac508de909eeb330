"""Times the step, training, backtests and the verdict beside an earlier commit's. Run it on an idle machine.

The two take turns, each in a process of its own, so that a noisy host affects them alike.
"""

import argparse
import tempfile
from statistics import median

import bench

from tradesim.market.synthetic import planted_signal, relative_signal

# The strength and the autocorrelation of each market's signal. Only an apparent edge is checked for artefacts.
MARKETS = {"noise": (0.0, 0.95), "a lasting signal": (0.05, 0.95), "a signal of one bar": (0.05, 0.0)}


def workloads(folder, commit):
    """Write the bars into the folder. Return, for each row's name, its case in run_tradesim.py and the arguments."""
    noise = bench.minute_bars(1_000_000, f"{folder}/noise.parquet")
    panel = f"{folder}/panel.parquet"
    relative_signal(100, 5000, 0, seed=0).to_parquet(panel)
    run = f"{folder}/run"
    bench.run("release", "busy_policy", commit=commit, bars=noise, out=run)

    every_step = {"forecast.mode": "off", "patience": 0}  # The bars are noise, so a run would otherwise stop early.
    rows = {
        "envs.step, 4,096 envs": ("step", {"bars": noise, "envs": 4096}),
        "envs.step, 40 portfolios of 100 symbols": ("step_legs", {"bars": panel, "envs": 40, "portfolio": True}),
        "PPO": ("train", {"bars": noise, "settings": every_step | {"steps": 8_000_000}}),
        "DQN": ("train", {"bars": noise, "settings": every_step | {"algo": "dqn", "steps": 1_500_000}}),
        "backtest of a column": ("column", {"bars": noise}),
        "backtest of a policy": ("policy", {"bars": noise, "run": run, "rows": 300_000}),
        "backtest of a portfolio's weights": ("weights", {"bars": panel}),
    }
    for number, (name, (strength, phi)) in enumerate(MARKETS.items()):
        path = f"{folder}/market{number}.parquet"
        planted_signal(1_000_000, strength, seed=0, phi=phi).to_parquet(path)
        rows[f"the verdict on {name}"] = ("verdict", {"bars": path})
    return rows


def rate(side, case, commit, arguments):
    result = bench.run(side, case, commit=commit, **arguments)
    return result["rate"] if "rate" in result else 1 / result["seconds"]


def compare(name, case, arguments, commit, rounds):
    ours = []
    theirs = []
    for number in range(rounds):
        sides = [("tradesim", ours), ("release", theirs)]
        for side, rates in sides if number % 2 == 0 else reversed(sides):
            rates.append(rate(side, case, commit, arguments))
    ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
    print(
        f"| {name} | {median(ours):,.3g} | {median(theirs):,.3g} | {median(ratios):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=bench.LAST_RELEASE)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose names hold one of these words")
    given = parser.parse_args()
    print(f"| work | a second | {given.commit}, a second | ratio of speeds | round by round |")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (case, arguments) in workloads(scratch, given.commit).items():
            if any(word in name for word in given.only):
                compare(name, case, arguments, given.commit, given.rounds)

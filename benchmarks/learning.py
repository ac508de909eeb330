"""Do the agents learn where the answer is known? Prints the tables of docs/learning.md.

Finished runs are kept in --results, so a stopped benchmark goes on where it was, and two can share the work.
"""

import argparse
import json
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path
from statistics import median

import planted
import torch

from tradesim_agents.control.settings import FEWEST_ROLLOUT_STEPS, MOST_ROLLOUT_STEPS
from tradesim_agents.training.forecasting import with_forecast
from tradesim_agents.training.trainer import Trainer, fit

ALGOS = ("ppo", "dqn")
SEEDS = range(11, 16)
PLAIN = {"forecast.mode": "off"}
# Ablations get a smaller budget, where differences show, and three seeds.
SHORT = {"ppo": 2_000_000, "dqn": 1_000_000}
REWARDS = {
    "default (v6 1, pnl 8)": {},
    "pure v6": {"reward.pnl": 0},
    "v6 1, pnl 1": {"reward.pnl": 1},
    "v6 1, pnl 4": {"reward.pnl": 4},
    "pure pnl": {"reward.v6": 0},
}
CONTROLS = {
    "diversity off": {"diversity.mode": "off"},
    "diversity Lagrangian": {"diversity.mode": "lagrangian"},
    "entropy homeostasis off": {"entropy.adaptive": False},
    "hold bias off": {"ppo.hold_bias": 0, "dqn.hold_bias": 0},
    **{f"rollout fixed at {steps}": {"rollout.fixed_steps": steps} for steps in (256, 2048, 8192)},
}


def remembered(work, *arguments):
    key = json.dumps([work.__name__, *arguments])
    done = dict(map(json.loads, RESULTS.read_text().splitlines())) if RESULTS.exists() else {}
    if key not in done:
        done[key] = work(*arguments)
        with RESULTS.open("a") as file:
            file.write(json.dumps([key, done[key]]) + "\n")
    return done[key]


def learn(market, algo, seed, changes):
    best, log = fit(*planted.prepare(market, algo, seed, **changes))
    lengths = [line["rollout_steps"] for line in log]
    bound = [steps <= 1.05 * FEWEST_ROLLOUT_STEPS or steps >= 0.95 * MOST_ROLLOUT_STEPS for steps in lengths]
    return planted.score(market, best.policy) | {
        "at_bound": sum(bound) / len(log),
        "lengths": [min(lengths), max(lengths)],
    }


def disturb(algo, seed, deviations):
    """Add noise to the rewards through the middle third of a default run; `rollout_steps` at each update, by third."""
    problem, settings = planted.prepare("0.15", algo, seed, **PLAIN)
    trainer, thirds = Trainer(problem, settings), [[], [], []]
    collector, generator = trainer.learner.collector, torch.Generator().manual_seed(seed)
    collect = collector.collect

    def noisy(*arguments):
        rollout = collect(*arguments)
        if 3 * trainer.step // settings.steps == 1:
            rollout.rewards.add_(deviations * collector.unit * torch.randn(rollout.rewards.shape, generator=generator))
        return rollout

    collector.collect = noisy
    while not trainer.finished:
        thirds[3 * trainer.step // settings.steps].append(round(trainer.advance()["rollout_steps"]))
    return thirds


def fine_tune(seed):
    """Train at strength 0.15, then go on from that policy where the signal is reversed."""
    parent = fit(*planted.prepare("0.15", "ppo", seed, steps=500_000, **PLAIN))[0].policy
    flip, outcomes = parent.layout.columns.index("feature_signal"), {}
    # A policy that reads the signal backwards is in the position of one whose market has flipped.
    state = parent.learner_state["weights"].copy()
    state[1 : 1 + parent.model.layers[0][0].size].reshape(parent.model.layers[0][0].shape)[:, flip] *= -1
    stale = replace(parent, learner_state=parent.learner_state | {"weights": state})
    for start, policy in {"same": parent, "flipped": stale}.items():
        for name, changes in {"tuned": {}, "fixed": {"kl.adaptive": False}, "off": {"kl.coef": 0}}.items():
            best, _ = fit(*planted.prepare("0.15", "ppo", seed + 10, policy, steps=500_000, **changes))
            outcomes[f"{name} {start}"] = planted.score("0.15", best.policy)["share"]
    return outcomes


def cell(market, algo, seeds, changes):
    runs = [remembered(learn, market, algo, seed, changes) for seed in seeds]
    if "noise" in market:
        costs = [run["cost_bps"] for run in runs]
        return f"{median(costs):.3f} ({max(costs):.3f}) bp"
    shares = [run["share"] for run in runs]
    return f"{median(shares):.0%} ({min(shares):.0%})"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def few():
    algos = ("forecast", *ALGOS)
    row("market", "band rule", *algos)
    for market in ("one", "many", "product", "short noise", "costs"):
        row(market, f"{planted.fresh(market)[1]:.2f} bp", *(cell(market, algo, SEEDS, {}) for algo in algos))


def plain():
    for kept, average in {"best checkpoint": False, "mean of the checkpoints": True}.items():
        row(f"one, ppo, {kept}", cell("one", "ppo", SEEDS, PLAIN | {"average": average}))
    row("300,000 bars, grpo", cell("300,000", "grpo", SEEDS, PLAIN))


def forecast():
    """The fit's time and its peak memory, once its kernels are compiled."""
    for bars in (10_000, 10_000, 100_000, 1_000_000):
        planted.MARKETS["timed"] = (planted.MARKETS["product"][0], 3, bars)
        problem, settings = planted.prepare("timed", "forecast", 1, **{"split.test": 0.002})
        began = time.perf_counter()
        with_forecast(problem, settings)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        with_forecast(problem, settings)
        row(f"{bars:,} bars", f"{seconds:.1f} s", f"{tracemalloc.get_traced_memory()[1] / 1e6:,.0f} MB")
        tracemalloc.stop()


def million():
    markets = ("0.15", "0.05", "fast", "noise")
    row("market", "band rule", *ALGOS)
    for market in markets:
        row(market, f"{planted.fresh(market)[1]:.2f} bp", *(cell(market, algo, SEEDS, {}) for algo in ALGOS))
    for algo in ALGOS:
        runs = [remembered(learn, market, algo, seed, {}) for market in markets for seed in SEEDS]
        lengths = [steps for run in runs for steps in run["lengths"]]
        print(f"{algo}: rollout_steps from {min(lengths):.0f} to {max(lengths):.0f};", end=" ")
        print(f"at most {max(run['at_bound'] for run in runs):.0%} of a run's updates near a bound")


def ablation():
    row("change", *(f"{algo} {market}" for market in ("0.05", "noise") for algo in ALGOS))
    for name, changes in (REWARDS | CONTROLS).items():
        cells = []
        for market in ("0.05", "noise"):
            for algo in ALGOS:
                in_doubt = market == "0.05" or name in ("default (v6 1, pnl 8)", "pure v6", "pure pnl", "hold bias off")
                applies = in_doubt and not (algo == "dqn" and "entropy.adaptive" in changes)
                cells.append(
                    cell(market, algo, SEEDS[:3], {"steps": SHORT[algo], **PLAIN, **changes}) if applies else ""
                )
        row(name, *cells)
    runs = [remembered(fine_tune, seed) for seed in SEEDS[:3]]
    row("KL penalty", "same market", "flipped signal")
    for name in ("tuned", "fixed", "off"):
        row(name, *(f"{median(run[f'{name} {start}'] for run in runs):.0%}" for start in ("same", "flipped")))


def controller():
    for algo in ALGOS:
        before, during, after = remembered(disturb, algo, SEEDS[0], 3)
        print(f"{algo}: before {before[-3:]}, with noise {during}, after {after[:14]} ... {after[-1]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["few", "plain", "forecast", "million", "ablation", "controller"])
    parser.add_argument("--results", type=Path, default=Path("runs/learning.jsonl"))
    given = parser.parse_args()
    RESULTS = given.results
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    globals()[given.part]()

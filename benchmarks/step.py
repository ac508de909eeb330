"""Env steps per second through the public API: default features and costs, random actions, resets, copy=False."""

import argparse
import json
import statistics
import time

import gymnasium
import numpy as np

from tradesim.market.synthetic import planted_signal

ENV = "tradesim:tradesim/Trading-v0"


def median_rate(step, work, seconds, rounds=7):
    """`step` does `work` steps; it is called for `seconds` in all."""
    rates = []
    for _ in range(rounds):
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds / rounds:
            step()
            calls += 1
        rates.append(calls * work / elapsed)
    return round(statistics.median(rates))


def vector_rate(bars, num_envs, seconds, device="cpu", **settings):
    output = "torch" if device == "cuda" else "numpy"
    envs = gymnasium.make_vec(ENV, num_envs, bars=bars, device=device, output=output, copy=False, **settings)
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(3, size=(61, num_envs))
    if device == "cuda":
        import torch

        actions = torch.from_numpy(actions).cuda()

    def step():
        for row in actions:
            envs.step(row)
        envs.batch.check()  # waits for the GPU

    step()
    return median_rate(step, len(actions) * num_envs, seconds)


def single_rate(bars, seconds):
    env = gymnasium.make(ENV, bars=bars)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(3, size=1000).tolist()

    def step():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return median_rate(step, len(actions), seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bars", nargs="?", help="default: 20,000 synthetic bars")
    parser.add_argument("--envs", type=int, nargs="+", default=[1, 4096, 65536], help="1 is gymnasium.make")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    bars = given.bars or planted_signal(20_000, 0, seed=0).drop(columns="feature_signal")
    rates = {
        count: single_rate(bars, given.seconds) if count == 1 else vector_rate(bars, count, given.seconds, given.device)
        for count in given.envs
    }
    print(json.dumps({"device": given.device, "steps_per_second": rates}))

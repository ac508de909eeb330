"""A signal seen only through heavy noise: PPO with and without a GRU, beside a band rule on its Kalman filter.

python benchmarks/memory.py --seeds 11 12 13
"""

import argparse
import json
import math
import tempfile
import time
import warnings
from statistics import median

import numpy as np
from scipy.signal import lfilter

import tradesim
import tradesim_agents
from tradesim.market.synthetic import band_rule, planted_signal

PHI, STRENGTH, NOISE, BARS, FRESH_BARS = 0.98, 0.1, 4.0, 300_000, 100_000
MARKET = {"fee_bps": 3, "features": ["feature_signal", "gap"]}


def noisy(bars, seed, strength=STRENGTH):
    frame = planted_signal(bars, strength, seed, phi=PHI)
    return frame.assign(
        feature_signal=frame["feature_signal"] + np.random.default_rng([seed, 1]).normal(0, NOISE, bars)
    )


def kalman(seen):
    """In its steady state, and in its own standard deviations."""
    doubt = 1.0
    for _ in range(1000):
        doubt = PHI**2 * doubt * NOISE**2 / (doubt + NOISE**2) + 1 - PHI**2
    gain = doubt / (doubt + NOISE**2)
    estimates = lfilter([gain], [1, -PHI * (1 - gain)], seen)
    return estimates / estimates.std()


def share_of_the_rule(policy, fresh):
    def growth(policy):
        return math.log1p(tradesim.backtest(fresh, policy, start="2000-01-05", fee_bps=3).metrics["total_return"])

    estimates = kalman(fresh["feature_signal"].to_numpy())
    return growth(policy) / max(growth(band_rule(estimates, edge)) for edge in np.arange(0, 1.3, 0.1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--network", nargs="+", default=["gru", "mlp"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(11, 14))
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON: {"ppo.memory": 16}')
    given = parser.parse_args()
    warnings.simplefilter("ignore", tradesim.Notice)
    for network in given.network:
        shares = []
        for seed in given.seeds:
            began, settings = time.monotonic(), MARKET | {"network": network, "seed": seed} | given.settings
            with tempfile.TemporaryDirectory() as folder:
                run = tradesim_agents.train(noisy(BARS, seed), out=folder, tensorboard=False, **settings)
                shares.append(share_of_the_rule(run, noisy(FRESH_BARS, 1000 + seed)))
            print(f"{network}, seed {seed}: {shares[-1]:.0%} in {time.monotonic() - began:.0f} s", flush=True)
        print(f"{network}: median {median(shares):.0%}, worst {min(shares):.0%} of the rule's return")

"""What every contestant shares: the bars, the fee, the targets to replay, and how a rate is taken.

It needs only NumPy and pandas, since it also runs in the peers' own environments.
"""

import json
import statistics
import sys
import time

import numpy as np
import pandas as pd

FEE = 5e-4
ENV_BARS = 20_000
EPISODE_BARS = 512
CASH = 1e6
OHLCV = ["open", "high", "low", "close", "volume"]


def read(path, rows=None):
    return pd.read_parquet(path).iloc[:rows]


def indexed(path, rows=None):
    bars = read(path, rows)
    return bars.set_index(bars["timestamp"].dt.tz_localize(None))


def panel(path):
    """Its bars, and weights that change at every bar. They leave a tenth in cash, within which vectorbt agrees."""
    bars = read(path)
    tilts = bars.pivot(index="timestamp", columns="symbol", values="feature_signal").rank(axis=1)
    return bars, 0.9 * tilts.div(tilts.sum(axis=1), axis=0)


def median_rate(work, amount, seconds=2.0, rounds=5):
    """`work` does `amount` of something. It runs once untimed, then for about `seconds` in all."""
    work()
    rates = []
    for _ in range(rounds):
        calls, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds / rounds:
            work()
            calls += 1
        rates.append(calls * amount / elapsed)
    return statistics.median(rates)


def single_env_rate(env):
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(3, size=1000).tolist()

    def work():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return median_rate(work, len(actions))


def serve(*cases):
    """Run the case that the command line names, with its JSON arguments, and print its result."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps({case.__name__: case for case in cases}[name](**arguments)))

"""What the limits on a whole portfolio cost the step, in CPU time for each symbol and bar.

python benchmarks/limits.py
"""

import time

import numpy as np
import pandas as pd

import tradesim
from tradesim.backtesting.episode_kinds import lean_episode
from tradesim.backtesting.spans import account_span
from tradesim.engine import MarketSettings, Simulation
from tradesim.market import Panel

SYMBOLS = 100
BARS = 2000
REPEATS = 15
CASES = {
    "none": {},
    "max_net": {"max_net": 0},
    "max_net and max_beta": {"max_net": 0, "max_beta": 0},
    "max_turnover": {"max_turnover": 0.1},
    "portfolio_vol": {"portfolio_vol": 0.1},
    "all of these": {"max_net": 0, "max_beta": 0, "max_turnover": 0.1, "portfolio_vol": 0.1},
}


def one_factor_panel(random):
    betas = random.uniform(0.5, 1.5, (SYMBOLS, 1))
    returns = betas * random.normal(0, 0.01, BARS) + random.normal(0, 0.01, (SYMBOLS, BARS))
    close = 100 * np.exp(returns.cumsum(axis=1)).ravel()
    times = np.tile(pd.date_range("2010", periods=BARS), SYMBOLS)
    symbols = np.repeat([f"S{symbol:03}" for symbol in range(SYMBOLS)], BARS)
    prices = {"open": 1.001 * close, "high": 1.01 * close, "low": 0.99 * close, "close": close}
    return Panel(tradesim.load_bars(pd.DataFrame({"timestamp": times, "symbol": symbols, **prices})))


def cpu_seconds(span, weights):
    began = time.process_time()
    lean_episode(span, keep_fills=False).follow(weights)
    return time.process_time() - began


if __name__ == "__main__":
    random = np.random.default_rng(0)
    panel = one_factor_panel(random)
    weights = random.normal(0, 0.008, (BARS, SYMBOLS))
    for name, limits in CASES.items():
        settings = MarketSettings.parse({"portfolio": True, "max_gross": 5}, limits)
        span = account_span(Simulation.build(panel, settings, None), 0, range(BARS))
        seconds = np.median([cpu_seconds(span, weights) for _ in range(REPEATS)])
        print(f"{name:22} {1e9 * seconds / weights.size:4.0f} ns")

"""A portfolio's equity beside cvxportfolio's on real bars, and its time and memory at ten times the symbols.

python benchmarks/portfolio_books.py ledger BARS...
python benchmarks/portfolio_books.py scaling
"""

import sys
import tempfile
import time
import tracemalloc
import warnings

import bench
import gymnasium
import numpy as np
import pandas as pd

import tradesim
from tradesim.market.synthetic import relative_signal

CASH, FEE = 1e6, 5e-4


def ledger(path):
    """On the symbols that have every bar, short and at up to twice the equity. Compared at each open."""
    bars = tradesim.load_bars(path)
    opens = bars.pivot(index="timestamp", columns="symbol", values="open").dropna(axis=1).rename(columns=str)
    bars, opens.columns = bars[bars["symbol"].isin(opens.columns)], list(opens.columns)
    weights = pd.DataFrame(np.random.default_rng(0).normal(0.3, 1, opens.shape), opens.index, opens.columns)
    weights = 2 * weights.div(weights.abs().sum(axis=1), axis=0)
    result = tradesim.backtest(bars, weights, portfolio=True, max_gross=2, cash=CASH, fee_bps=1e4 * FEE)
    closes = bars.pivot(index="timestamp", columns="symbol", values="close").to_numpy()
    gaps = opens.to_numpy()[1:] / closes[:-1] - 1
    ours = result.equity.to_numpy()[:-1] * (1 + (result.weights.to_numpy()[:-1] * gaps).sum(axis=1))
    with tempfile.TemporaryDirectory() as folder:
        opens.to_parquet(f"{folder}/opens"), weights.to_parquet(f"{folder}/weights")
        theirs = bench.run("cvxportfolio", "replay", opens=f"{folder}/opens", weights=f"{folder}/weights", fee=FEE)
    error = np.abs(ours[: len(theirs["equities"])] / theirs["equities"] - 1).max()
    print(
        f"{path}: {opens.shape[1]} symbols, {len(theirs['equities']):,} bars, greatest relative difference {error:.1e}"
    )


def measured(work):
    """Seconds at best, and the peak of the memory allocated."""
    work()
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{min(seconds):.3f} s, {peak / 1e6:,.0f} MB"


def scaling(symbols):
    bars = relative_signal(symbols, 2000, 0, seed=0)
    weights = bars.pivot(index="timestamp", columns="symbol", values="feature_signal") / (5 * symbols)

    def stepping():
        envs = gymnasium.make_vec("tradesim/Portfolio-v0", 64, bars=bars, device="cpu", copy=False)
        actions = envs.reset(seed=0)[0][..., 0] / symbols
        for _ in range(200):
            envs.step(actions)

    print(
        symbols,
        "symbols: backtest",
        measured(lambda: tradesim.backtest(bars, weights, portfolio=True).metrics),
        end="; ",
    )
    print("with its fills", measured(lambda: tradesim.backtest(bars, weights, portfolio=True).fills), end="; ")
    print("64 envs made and stepped 200 times", measured(stepping), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", tradesim.Notice)
    if sys.argv[1:2] == ["scaling"]:
        for count in (100, 1000):
            scaling(count)
    elif sys.argv[1:2] == ["ledger"]:
        for name in sys.argv[2:]:
            ledger(name)
    else:
        sys.exit(__doc__)

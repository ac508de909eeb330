"""What the learners make of panels where the answer is known: the figures of docs/figures/portfolios.md.

python benchmarks/portfolios.py signal --algo direct ppo --seeds 11 12 13 14 15
python benchmarks/portfolios.py factors --algo forecast direct ppo
python benchmarks/portfolios.py noise --algo direct --seeds $(seq 101 120)
"""

import argparse
import json
import tempfile
import time
import warnings
from statistics import median

import tradesim
import tradesim_agents
from tradesim.market.synthetic import factor_market, relative_signal

MARKET = {"portfolio": True, "fee_bps": 3}
SYMBOLS, OTHER_SYMBOLS, BARS, FRESH_BARS, STRENGTH = 30, 45, 3000, 10_000, 0.03
FACTOR_SYMBOLS = 40
RISK_WARM_UP = 250  # bars before the test begins


def best_sharpe(bars, start):
    """Of weights in proportion to the true forecast."""
    feature = bars.pivot(index="timestamp", columns="symbol", values="feature_signal")
    forecast = feature.sub(feature.mean(axis=1), axis=0)
    return tradesim.backtest(bars, forecast / forecast.shape[1], start=start, max_gross=2, **MARKET).metrics["sharpe"]


def trained(strength, algo, seed, settings, folder):
    bars = relative_signal(SYMBOLS, BARS, strength, seed)
    return tradesim_agents.train(bars, algo=algo, seed=seed, out=folder, tensorboard=False, **MARKET, **settings)


def signal(algo, seed, settings, folder):
    run, others = (
        trained(STRENGTH, algo, seed, settings, folder),
        relative_signal(OTHER_SYMBOLS, FRESH_BARS, STRENGTH, 1000 + seed),
    )
    metrics = tradesim.backtest(others, run).metrics
    share = (metrics["sharpe"] or 0) / best_sharpe(others, metrics["start"])
    return {
        "figure": share,
        "verdict": run.verdict,
        "kept_step": run.summary["best_step"],
        "forecast": run.summary["forecast"],
    }


def factors(algo, seed, settings, folder):
    """Train on a market with factors, and trade another one, without costs, beside its true optimum."""
    market = MARKET | {"fee_bps": 0}
    bars = factor_market(FACTOR_SYMBOLS, BARS, STRENGTH, seed).bars
    run = tradesim_agents.train(bars, algo=algo, seed=seed, out=folder, tensorboard=False, **market | settings)
    other = factor_market(FACTOR_SYMBOLS, FRESH_BARS, STRENGTH, 1000 + seed)
    start = other.best_weights.index[RISK_WARM_UP]

    def sharpe(policy):
        return tradesim.backtest(other.bars, policy, start=start, **market).metrics["sharpe"] or 0

    best = sharpe(other.best_weights)
    uncorrelated = other.best_weights * 0 + other.expected / other.covariance.diagonal() / 1000
    return {
        "figure": sharpe(run) / best,
        "without_correlations": sharpe(uncorrelated) / best,
        "kept_step": run.summary["best_step"],
        "forecast": run.summary["forecast"],
    }


def noise(algo, seed, settings, folder):
    run = trained(0, algo, seed, settings, folder)
    return {"figure": run.verdict == "edge", "verdict": run.verdict, "trades": run.metrics["trades"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("market", choices=["signal", "factors", "noise"])
    parser.add_argument("--algo", nargs="+", default=["direct", "ppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(11, 16))
    parser.add_argument("--settings", type=json.loads, default={}, help='as JSON: {"forecast.mode": "off"}')
    given = parser.parse_args()
    warnings.simplefilter("ignore", tradesim.Notice)
    for algo in given.algo:
        figures = []
        for seed in given.seeds:
            with tempfile.TemporaryDirectory() as folder:
                began, result = time.monotonic(), globals()[given.market](algo, seed, given.settings, folder)
            print(algo, seed, result, f"{time.monotonic() - began:.0f} s", flush=True)
            figures.append(result["figure"])
        if given.market != "noise":
            print(f"{algo}: median {median(figures):.0%}, worst {min(figures):.0%} of the best net Sharpe ratio")
        else:
            print(f"{algo}: edge in {sum(figures)} of {len(figures)}")

"""How often the verdict says `edge` where there is none, and how often it finds one that is planted.

python benchmarks/verdicts.py scripted      fixed policies on noise
python benchmarks/verdicts.py trained       `tradesim walk-forward` on noise and on a planted signal
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.evaluation.backtest import evaluate
from tradesim.evaluation.comparison import Comparison
from tradesim.market.panel import Panel
from tradesim.market.synthetic import band_rule, planted_signal
from tradesim.policies.actor import Targets


def noise(bars: int, seed: int) -> pd.DataFrame:
    """Every second market drifts up 2 bp a bar."""
    return planted_signal(bars, 0, seed, drift_bps=2.0 * (seed % 2))


def policies(bars: pd.DataFrame) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each policy's targets, for each of its seeds."""
    signal, close = bars["feature_signal"].to_numpy(), bars["close"]
    trend = close.diff(20).fillna(0).to_numpy()
    yield "band rule", [band_rule(signal, 0.3)]
    yield "momentum", [np.sign(trend)]
    yield "long or flat, by the trend", [1.0 * (trend > 0)]
    yield "long 90%, else short", [np.where(signal > -1.28, 1.0, -1.0)]
    yield "long 90%, else flat", [1.0 * (signal > -1.28)]
    yield "long 99.5%, else flat", [1.0 * (signal > -2.58)]
    yield "long, doubled in dips", [1.0 + (close < 0.9 * close.cummax()).to_numpy()]
    yield "long unless 2,000 bars rose much", [1.0 * (close.pct_change(2000).fillna(0) < 0.3).to_numpy()]
    yield "twice long after one bar", [np.r_[0.0, np.full(len(bars) - 1, 2.0)]]
    yield "five alike seeds, mostly long", [1.0 * (signal > low) for low in np.linspace(-1.2, -0.8, 5)]


def run_scripted(markets: int, bars: int, fee_bps: float) -> None:
    edges: Counter[str] = Counter()
    for seed in range(markets):
        frame = noise(bars, seed)
        simulation = Simulation.build(Panel(frame), MarketSettings.parse({"fee_bps": fee_bps}), None)
        for name, seeds in policies(frame):
            results = [evaluate(simulation, simulation.usable(), Targets(targets), quiet=True) for targets in seeds]
            edges[name] += Comparison(results).verdict["verdict"] == "edge"
    print(f"`edge` on {markets} noise markets of {bars:,} bars, at a fee of {fee_bps:g} bp:")
    for name, count in edges.items():
        print(f"{count:5}  {name}")


def run_trained(flags: list[str]) -> None:
    markets = {
        "noise": [noise(20_000, seed) for seed in range(1000, 1020)],
        "strength 0.15": [planted_signal(20_000, 0.15, seed) for seed in range(2000, 2010)],
    }
    for name, frames in markets.items():
        verdicts, alphas = Counter[str](), []
        for frame in frames:
            with tempfile.TemporaryDirectory() as folder:
                frame.to_parquet(path := Path(folder, "bars.parquet"))
                command = [sys.executable, "-m", "tradesim_agents", "walk-forward", path, "--out", Path(folder, "out")]
                result = json.loads(
                    subprocess.run([*command, *flags, "--json"], capture_output=True, check=True).stdout
                )
            verdicts[result["verdict"]] += 1
            alphas.append(result["alpha"]["bps"])
        print(f"{name}, {result['bars']:,} bars out of sample: {dict(verdicts)}")
        print(
            f"  mean alpha {np.mean(alphas):+.2f} bp a bar, ± {np.std(alphas, ddof=1) / len(alphas) ** 0.5:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    fixed = kinds.add_parser("scripted")
    fixed.add_argument("--markets", type=int, default=400)
    fixed.add_argument("--bars", type=int, default=8000)
    fixed.add_argument("--fee-bps", type=float, default=0, help="none by default, as fees only make luck rarer")
    kinds.add_parser("trained", help="further flags go to walk-forward")
    arguments, rest = parser.parse_known_args()
    if arguments.kind == "trained":
        run_trained(rest)
    else:
        parser.parse_args()  # refuses unknown flags
        run_scripted(arguments.markets, arguments.bars, arguments.fee_bps)

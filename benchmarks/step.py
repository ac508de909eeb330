"""Env steps per second: default features and costs, random actions, resets, copy=False. Needs no peers."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "peers"))

import run_tradesim

from tradesim.market.synthetic import planted_signal

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, nargs="+", default=[4096, 65536])
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bars = f"{folder}/bars.parquet"
        planted_signal(20_000, 0, seed=0).drop(columns="feature_signal").to_parquet(bars)
        for envs in given.envs:
            rate = run_tradesim.step(bars, envs, device=given.device)["rate"]
            print(f"{given.device}, {envs:,} envs: {rate:,.0f} steps/s")

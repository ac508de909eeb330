"""The step's speed and a million-bar verdict's time, beside those of release 0.2.0. Run it on an idle machine.

The two take turns, each in a process of its own, so that a noisy host affects them alike.
"""

import argparse
import tempfile
from statistics import median

import bench

from tradesim.market.synthetic import planted_signal

RELEASE = "f202df5"
# The strength and the autocorrelation of each market's signal. Only an apparent edge is checked for artefacts.
MARKETS = {"noise": (0.0, 0.95), "a lasting signal": (0.05, 0.95), "a signal of one bar": (0.05, 0.0)}


def compare(name: str, case: str, figure: str, rounds: int, **arguments) -> None:
    pairs = [
        [bench.run(side, case, commit=RELEASE, **arguments)[figure] for side in ("tradesim", "release")]
        for _ in range(rounds)
    ]
    ratios = [ours / theirs for ours, theirs in pairs]
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    print(
        f"{name}, {figure}: {ours:,.3g} beside {theirs:,.3g}; "
        f"median ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/bars.parquet"
        planted_signal(20_000, 0, seed=0).drop(columns="feature_signal").to_parquet(path)
        compare("envs.step, 4,096 envs", "step", "rate", 3 * rounds, bars=path, envs=4096)
        for name, (strength, phi) in MARKETS.items():
            planted_signal(1_000_000, strength, seed=0, phi=phi).to_parquet(path)
            compare(f"the verdict on {name}", "verdict", "seconds", rounds, bars=path)

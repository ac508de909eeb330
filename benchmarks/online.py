"""The learning loop on control markets, with default settings but no forecast.

python benchmarks/online.py flip       a signal that reverses half-way: frozen, learning, and the band rule
python benchmarks/online.py stages     the band rule and its inverse, put through a rollout
python benchmarks/online.py noise      a policy trained on a signal, started on pure noise
python benchmarks/online.py speed      frozen replay, and the wait for a decision in follow mode
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import tradesim_agents
from tradesim.engine.settings import MarketSettings
from tradesim.errors import Notice
from tradesim.market.features import Layout, Scaling
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal
from tradesim.policies.models import Perceptron
from tradesim.policies.policy import Policy
from tradesim.validation.oracle import best_band_bps
from tradesim_agents.online import manage, session

BARS = 200_000
HOUR_NS = 3600 * 10**9
NO_RETRAINING = {"retrain.every_bars": 10**9}


def trained(folder, seed):
    """On a market of its own, with dates that end before the others begin."""
    bars = planted_signal(100_000, 0.15, 1000 + seed)
    bars["timestamp"] -= pd.Timedelta(hours=len(bars))
    return tradesim_agents.train(bars, seed=seed, steps=1_000_000, forecast={"mode": "off"}, out=folder / "run").path


def band_policy(path, side):
    """Long above 0.3, short below −0.3, and otherwise hold; with side −1, the reverse."""
    weight = np.float32([[-side, 0, 0, 0], [0, 0, 0, 0], [side, 0, 0, 0]])
    layout = Layout(("feature_signal",), 1, None, HOUR_NS, Scaling(np.float32([0]), np.float32([1])))
    Policy(Perceptron([(weight, np.float32([0, -0.3, 0]))], 0.6), layout, MarketSettings.parse(), "ppo", (), {}).save(
        path
    )
    return path


def loop(bars, policy, folder, **given):
    """The summary, the book's equity, and the wall and CPU seconds taken."""
    began = time.perf_counter(), time.process_time()
    summary = session.run(bars, given, policy, folder / "registry", folder / "out")
    seconds = f"{time.perf_counter() - began[0]:.0f} s wall, {time.process_time() - began[1]:.0f} s CPU"
    return summary, pd.read_parquet(folder / "out" / "equity.parquet")["equity"].to_numpy(), seconds


def bps(equity, bars):
    return 1e4 * np.log(equity[-1] / equity[-bars]) / (bars - 1)


def flip(folder, seed):
    bars, run = planted_signal(BARS, 0.15, seed, flip_at=0.5), trained(folder, seed)
    last = bars[-BARS // 4 :].reset_index(drop=True)
    flipped = Panel(last.assign(feature_signal=-last["feature_signal"]))
    band = best_band_bps(flipped, MarketSettings.parse(), np.arange(0, 1.21, 0.05))
    frozen = loop(bars, run, folder / "frozen", frozen=True)[1]
    summary, equity, seconds = loop(bars, run, folder)
    earned = bps(equity, BARS // 4)
    return (
        f"frozen after the flip {bps(frozen, BARS // 2):+.2f} bp a bar; last quarter: loop {earned:.2f}, band rule "
        f"{band:.2f}, {earned / band:.0%}; "
        f"{summary['promotions']} promotions, {summary['rollbacks']} rollbacks; {seconds}"
    )


def noise(folder, seed):
    summary, equity, seconds = loop(planted_signal(BARS, 0, seed), trained(folder, seed), folder)
    fills, history = (pd.read_parquet(folder / "out" / f"{name}.parquet") for name in ("fills", "equity"))
    before = equity[history["timestamp"].searchsorted(fills["timestamp"]) - 1]
    costs = 1e4 * ((fills["fee"] + fills["slippage"]) / before).sum() / len(equity)
    return (
        f"costs {costs:.4f} bp a bar; ends with {summary['holders']}, position {history['position'].iloc[-1]:g}; "
        f"{summary['promotions']} promotions, {summary['rollbacks']} rollbacks; {seconds}"
    )


def rollout(folder, bars, candidate, stage, production):
    """Trade 400 bars, bring the candidate in, if any, and trade on. Returns its events since, and the equity."""
    registry = folder / "registry"
    session.run(bars[:400], NO_RETRAINING, band_policy(folder / "first", 1.001), registry)
    if not production:
        manage.rollback(registry, None, "")
    if candidate:
        manage.promote(registry, str(band_policy(folder / "candidate", candidate)), stage, "")
    equity = loop(bars[400:], None, folder)[1][400 - 65 :]
    return manage.show(registry, "2")["events"][1:] if candidate else [], equity


def stages(folder, seed):
    bars, lines = planted_signal(2500, 0.15, seed), []
    for production in (True, False):
        place = folder / str(production)
        events, equity = rollout(place / "inverted", bars, -1, "5%", production)
        first = events[0]
        age = int(bars["timestamp"].searchsorted(pd.Timestamp(first["timestamp"]))) - 399
        without = rollout(place / "without", bars, None, None, production)[1]
        cost = 1 - equity[age + 1] / without[age + 1]
        passed = any(event["kind"] == "promotion" for event in rollout(place / "true", bars, 1, None, production)[0])
        lines.append(
            f"beside {'the band rule' if production else 'flat'}: inverted {first['kind']} after {age} bars, "
            f"costing {cost:.3%}, true rule {'passed' if passed else 'FAILED'}"
        )
    return "; ".join(lines)


def speed(folder, seed):
    bars, run = planted_signal(BARS, 0.15, seed), trained(folder, seed)
    seconds = loop(bars, run, folder, frozen=True)[2]
    lines, waits = bars[:3000].to_csv(index=False).splitlines(keepends=True), []
    command = [sys.executable, "-m", "tradesim_agents", "online", "-", "--follow", "--policy", run]
    command += ["--registry", folder / "live", "--set", "retrain.every_bars=1500", "--set", "gate.bars=500"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        process.stdin.write("".join(lines[:1065]))
        for _ in range(1000):
            process.stdout.readline()
        for line in lines[1065:]:
            began = time.perf_counter()
            process.stdin.write(line)
            json.loads(process.stdout.readline())
            waits.append(1000 * (time.perf_counter() - began))
    median, most, worst = np.quantile(waits, [0.5, 0.99, 1])
    return (
        f"frozen replay of {BARS:,} bars: {seconds}; a decision in follow mode, with retraining beside it: "
        f"median {median:.0f} ms, 99th percentile {most:.0f} ms, longest {worst:.0f} ms"
    )


def main():
    cases = {"flip": (flip, 5), "stages": (stages, 10), "noise": (noise, 3), "speed": (speed, 1)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--seeds", type=int, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    case, seeds = cases[arguments.case]
    warnings.simplefilter("ignore", Notice)
    for seed in range(arguments.first_seed, arguments.first_seed + (arguments.seeds or seeds)):
        with tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}: {case(Path(folder), seed)}", flush=True)


if __name__ == "__main__":
    main()

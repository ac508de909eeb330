"""The learning loop on control markets, with default settings unless stated. Single symbols have no forecast.

python benchmarks/online.py flip               a signal that reverses half-way: frozen, learning, and the band rule
python benchmarks/online.py stages             the band rule and its inverse, each put through the stages
python benchmarks/online.py noise              a policy trained on a signal, started on pure noise
python benchmarks/online.py speed              a frozen replay, and the wait for a decision in follow mode
python benchmarks/online.py portfolio-flip     a portfolio whose signal reverses: frozen and learning
python benchmarks/online.py portfolio-stages   a portfolio's true rule and its inverse, each put through the stages
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import tradesim_agents
from tradesim.engine.settings import MarketSettings
from tradesim.errors import Notice
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.indicators import WARM_UP
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, HOUR_NS
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim.policies.models import BandedPerceptron, Perceptron
from tradesim.policies.policy import Policy
from tradesim.validation.oracle import best_band_bps
from tradesim_agents.online import manage, session

BARS = 200_000
STRENGTH = 0.15
BARS_BEFORE_CANARY = 400
SYMBOLS = 10
PORTFOLIO_BARS = 1600
PORTFOLIO_STRENGTH = 0.1
# A short training, since the forecast does most of the work, and a window that forgets the old regime in two years.
PORTFOLIO_TRAINING = {"portfolio": True, "algo": "direct", "steps": 30_000, "direct.updates": 10, "validations": 2}
PORTFOLIO_RETRAINING = {"window_bars": 500, "steps": 30_000}
NO_RETRAINING = {"retrain.every_bars": 10**9}
UNSCALED = Scaling(np.float32([0]), np.float32([1]))


class LoopRun(NamedTuple):
    """A finished run of the loop."""

    summary: dict[str, Any]
    equity: np.ndarray  # of all the capital, at each time
    took: str  # the wall and CPU seconds, in words

    def bps(self, bars):
        """Return the mean log return over the last so many bars, in basis points a bar."""
        return 1e4 * np.log(self.equity[-1] / self.equity[-bars]) / (bars - 1)

    def __str__(self):
        return f"{self.summary['promotions']} promotions, {self.summary['rollbacks']} rollbacks; {self.took}"


def run_loop(bars, policy, folder, **given):
    """Run the loop with its registry and its results in the folder."""
    wall = time.perf_counter()
    cpu = time.process_time()
    summary = session.run(bars, given, policy, folder / "registry", folder / "out")
    took = f"{time.perf_counter() - wall:.0f} s wall, {time.process_time() - cpu:.0f} s CPU"
    history = pd.read_parquet(folder / "out" / "equity.parquet")
    is_whole = history["symbol"] == history["symbol"].iloc[-1]  # a total's rows come last
    return LoopRun(summary, history["equity"][is_whole].to_numpy(), took)


def trained(folder, seed):
    """Return a run that is trained on a market of its own, whose dates end before the others begin."""
    bars = planted_signal(100_000, STRENGTH, 1000 + seed)
    bars["timestamp"] -= pd.Timedelta(hours=len(bars))
    return tradesim_agents.train(bars, seed=seed, steps=1_000_000, forecast={"mode": "off"}, out=folder / "run").path


def band_policy(path, side):
    """Save a policy that goes long above 0.3 and short below −0.3, and otherwise holds. Side −1 is the reverse."""
    weight = np.float32([[-side, 0, 0, 0], [0, 0, 0, 0], [side, 0, 0, 0]])
    layout = Layout(("feature_signal",), 1, None, HOUR_NS, UNSCALED)
    Policy(Perceptron([(weight, np.float32([0, -0.3, 0]))], 0.6), layout, MarketSettings.parse(), "ppo").save(path)
    return path


def relative_policy(path, side):
    """Save a portfolio that holds each symbol by its signal less the mean. Side −1 is the reverse."""
    layout = Layout(("relative_feature_signal",), 1, None, DAY_NS, UNSCALED, portfolio=True)
    weight = np.zeros((1, 2 * len(layout.observed)), np.float32)
    weight[0, len(layout.observed)] = side  # the mean of all the symbols' observations comes first
    model = BandedPerceptron([(weight, np.float32([0]))], 0.0, 0.3)
    Policy(model, layout, MarketSettings.parse({"portfolio": True}), "direct").save(path)
    return path


def flip(folder, seed):
    bars = planted_signal(BARS, STRENGTH, seed, flip_at=0.5)
    run = trained(folder, seed)
    last_quarter = bars[-BARS // 4 :].reset_index(drop=True)
    flipped = Panel(last_quarter.assign(feature_signal=-last_quarter["feature_signal"]))
    band = best_band_bps(flipped, MarketSettings.parse(), np.arange(0, 1.21, 0.05))
    frozen = run_loop(bars, run, folder / "frozen", frozen=True)
    learning = run_loop(bars, run, folder)
    earned = learning.bps(BARS // 4)
    return (
        f"frozen after the flip {frozen.bps(BARS // 2):+.2f} bp a bar; last quarter: loop {earned:.2f}, "
        f"band rule {band:.2f}, {earned / band:.0%}; {learning}"
    )


def portfolio_flip(folder, seed):
    past = relative_signal(SYMBOLS, 2000, PORTFOLIO_STRENGTH, 1000 + seed)
    past["timestamp"] -= pd.Timedelta(weeks=500)
    run = tradesim_agents.train(past, seed=seed, out=folder / "run", **PORTFOLIO_TRAINING).path
    bars = relative_signal(SYMBOLS, PORTFOLIO_BARS, PORTFOLIO_STRENGTH, seed, flip_at=0.15)
    frozen = run_loop(bars, run, folder / "frozen", frozen=True)
    learning = run_loop(bars, run, folder, retrain=PORTFOLIO_RETRAINING)
    true_rule = run_loop(bars, relative_policy(folder / "reversed", -1), folder / "true", frozen=True)
    last = PORTFOLIO_BARS // 4
    return (
        f"last quarter, in bp a bar: frozen {frozen.bps(last):+.1f}, loop {learning.bps(last):+.1f}, "
        f"true rule {true_rule.bps(last):+.1f}; {learning}"
    )


def noise(folder, seed):
    learning = run_loop(planted_signal(BARS, 0, seed), trained(folder, seed), folder)
    fills = pd.read_parquet(folder / "out" / "fills.parquet")
    history = pd.read_parquet(folder / "out" / "equity.parquet")
    equity_before = learning.equity[history["timestamp"].searchsorted(fills["timestamp"]) - 1]
    costs = 1e4 * ((fills["fee"] + fills["slippage"]) / equity_before).sum() / len(learning.equity)
    return (
        f"costs {costs:.4f} bp a bar; ends with {learning.summary['holders']}, "
        f"position {history['position'].iloc[-1]:g}; {learning}"
    )


def with_canary(folder, bars, make_policy, side, stage, has_production):
    """Trade some bars, bring in a canary on this `side` unless it is None, and trade on.

    Return the canary's events since, and the equity from the bar at which it came.
    """
    registry = folder / "registry"
    is_early = bars["timestamp"] < bars["timestamp"].iloc[BARS_BEFORE_CANARY]
    session.run(bars[is_early], NO_RETRAINING, make_policy(folder / "first", 1.001), registry)
    if not has_production:
        manage.rollback(registry, None, "")
    if side is not None:
        manage.promote(registry, str(make_policy(folder / "candidate", side)), stage, "")
    equity = run_loop(bars[~is_early], None, folder).equity[BARS_BEFORE_CANARY - WARM_UP - 1 :]
    return [] if side is None else manage.show(registry, "2")["events"][1:], equity


def compare_canaries(folder, bars, make_policy):
    """Return what becomes of the inverted rule in the 5% stage, and of the true rule from the shadow stage."""
    lines = []
    times = bars["timestamp"].drop_duplicates()
    for has_production in (True, False):
        place = folder / str(has_production)
        events, equity = with_canary(place / "inverted", bars, make_policy, -1, "5%", has_production)
        _, without = with_canary(place / "without", bars, make_policy, None, None, has_production)
        true_events, _ = with_canary(place / "true", bars, make_policy, 1, None, has_production)
        age = int(times.searchsorted(pd.Timestamp(events[0]["timestamp"]))) - BARS_BEFORE_CANARY + 1
        cost = 1 - equity[age + 1] / without[age + 1]
        passed = any(event["kind"] == "promotion" for event in true_events)
        lines.append(
            f"beside {'the true rule' if has_production else 'flat'}: inverted {events[0]['kind']} after {age} bars, "
            f"costing {cost:.3%}, true rule {'passed' if passed else 'FAILED'}"
        )
    return "; ".join(lines)


def stages(folder, seed):
    return compare_canaries(folder, planted_signal(2500, STRENGTH, seed), band_policy)


def portfolio_stages(folder, seed):
    return compare_canaries(folder, relative_signal(SYMBOLS, 660, PORTFOLIO_STRENGTH, seed), relative_policy)


def speed(folder, seed):
    bars = planted_signal(BARS, STRENGTH, seed)
    run = trained(folder, seed)
    replay = run_loop(bars, run, folder, frozen=True)

    lines = bars[:3000].to_csv(index=False).splitlines(keepends=True)
    untimed_decisions = 1000
    untimed_lines = 1 + WARM_UP + untimed_decisions
    command = [sys.executable, "-m", "tradesim_agents", "online", "-", "--follow", "--policy", run]
    command += ["--registry", folder / "live", "--set", "retrain.every_bars=1500", "--set", "gate.bars=500"]
    waits_ms = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        process.stdin.write("".join(lines[:untimed_lines]))
        for _ in range(untimed_decisions):
            process.stdout.readline()
        for line in lines[untimed_lines:]:
            began = time.perf_counter()
            process.stdin.write(line)
            json.loads(process.stdout.readline())
            waits_ms.append(1000 * (time.perf_counter() - began))
    median, most, worst = np.quantile(waits_ms, [0.5, 0.99, 1])
    return (
        f"frozen replay of {BARS:,} bars: {replay.took}; a decision in follow mode, with retraining beside it: "
        f"median {median:.0f} ms, 99th percentile {most:.0f} ms, longest {worst:.0f} ms"
    )


# Each case's function, and its default number of seeds.
CASES = {
    "flip": (flip, 5),
    "stages": (stages, 10),
    "noise": (noise, 3),
    "speed": (speed, 1),
    "portfolio-flip": (portfolio_flip, 3),
    "portfolio-stages": (portfolio_stages, 5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seeds", type=int, help="how many")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    case, default_seeds = CASES[arguments.case]
    warnings.simplefilter("ignore", Notice)
    for seed in range(arguments.first_seed, arguments.first_seed + (arguments.seeds or default_seeds)):
        with tempfile.TemporaryDirectory() as folder:
            print(f"seed {seed}: {case(Path(folder), seed)}", flush=True)


if __name__ == "__main__":
    main()

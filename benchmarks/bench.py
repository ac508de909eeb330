"""tradesim beside its peers, in turn, on the same bars and cores. Run it on an idle machine; it takes an hour.

The peers are installed under .peers/, and are never dependencies: backtesting.py is AGPL, cvxportfolio GPL, and
vectorbt carries the Commons Clause.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import commands
import numpy as np
import pandas as pd
import startup

from tradesim.engine.settings import MarketSettings
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim.validation.oracle import best_band_bps

HERE = Path(__file__).parent
RELEASE = "95c13eb"
LAST_RELEASE = "f202df5"
PANELS = (30, 500)  # symbols, of 5,000 bars each
SB3 = {"n_steps": 64, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
# For each strength, the bars, and Stable-Baselines3's best set-ups out of seven that were tried on other seeds.
RACES = {0.15: (200_000, [SB3, SB3 | {"n_steps": 32, "n_epochs": 2, "learning_rate": 3e-3}]), 0.05: (1_000_000, [SB3])}
# For each row that times the forecast: the least ratio wanted, its case in run_tradesim.py, and what makes its bars.
FITS = {
    "fitting the forecast to a million bars": (
        4,
        "fit_forecast",
        lambda: planted_signal(1_000_000, 0.1, seed=1, shape="product", phi=0.93, volatility=0.003),
    ),
    "training the forecast on 3,000 symbols": (3, "train_portfolio", lambda: relative_signal(3000, 2500, 0.05, seed=0)),
}
# torch is installed first and alone, so that pip takes a CPU build where there is one.
PEERS = {
    "torchtrade": [["torch==2.13.0"], ["torchtrade==0.1.0", "pyarrow"]],
    "sb3": [["torch==2.13.0"], ["gym-trading-env==0.3.5", "stable-baselines3==2.9.2", "pyarrow"]],
    "backtesters": [["vectorbt[rust]==1.2.0", "backtesting==0.6.6", "pyarrow"]],
    "rejax": [["rejax==0.1.3", "gymnax==0.0.9", "pandas"]],
    "cvxportfolio": [["cvxportfolio==1.5.1", "pyarrow"]],
    "skfolio": [["skfolio==1.12.2"]],
}


def python_of(peer):
    if peer in ("tradesim", "release"):
        return sys.executable
    peer = {"orders": "backtesters"}.get(peer, peer)
    home = HERE.parent / ".peers" / peer
    python, receipt = home / "bin" / "python", home / "installed.json"
    if not receipt.exists() or json.loads(receipt.read_text()) != PEERS[peer]:
        print(f"Installing {peer} ...", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        for packages in PEERS[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        receipt.write_text(json.dumps(PEERS[peer]))
    return python


def release(commit=RELEASE):
    """Return the variables that make Python import an earlier release, from this repository's history."""
    home = HERE.parent / ".peers" / commit
    if not home.exists():
        home.parent.mkdir(exist_ok=True)
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", HERE.parent, home], check=True)
        subprocess.run(["git", "-C", home, "checkout", "--quiet", commit], check=True)
    return {"PYTHONPATH": os.pathsep.join([str(home), str(home / "agents")])}


def run(peer, case, commit=RELEASE, **arguments):
    # Importing tradesim here has set OpenMP's wait policy, which the peers must not inherit.
    clean = {name: value for name, value in os.environ.items() if name not in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")}
    script, variables = ("tradesim", release(commit)) if peer == "release" else (peer, {})
    command = [python_of(peer), HERE / "peers" / f"run_{script}.py", case, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=clean | variables)
    if done.returncode:
        sys.exit(f"{peer} failed in {case}:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"  {peer} {case} {arguments.get('envs', '')} {result!s:.200}", file=sys.stderr)
    return result


def minute_bars(count, path):
    bars = planted_signal(count, 0, seed=0, volatility=5e-4).drop(columns=["feature_signal", "symbol"])
    random = np.random.default_rng(0)
    # A target of −1, 0 or 1 unit, redrawn on 5% of the bars, and flat at both ends.
    target = pd.Series(np.where(random.random(count) < 0.05, random.integers(-1, 2, count), np.nan)).ffill().fillna(0)
    target.iloc[[0, -3, -2, -1]] = 0
    bars.assign(timestamp=pd.date_range("2020", periods=count, freq="min", tz="UTC"), target=target).to_parquet(path)
    return str(path)


def comparisons(bars, long_bars, panels, run):
    """Name: (the least ratio wanted, tradesim's cases, the peer's cases). Each side counts at its best case."""
    threads, sizes = sorted({1, os.cpu_count()}), (4096, 16384, 65536)
    ppo = {"n_steps": 64, "batch_size": 4096}
    dqn = {"batch_size": 512, "train_freq": 1, "gradient_steps": 1, "buffer_size": 100_000}

    plain = {"forecast.mode": "off", "patience": 0}  # the bars are noise, and every step is to be taken
    our_dqn = plain | {"algo": "dqn", "dqn.replay_ratio": 8, "steps": 750_000, "num_envs": 768}
    our_dqn |= {"dqn.batch_size": 3072}

    def ours(case, **arguments):
        return ("tradesim", case, {"bars": bars, **arguments})

    def torchtrade(envs):
        return ("torchtrade", "step", {"bars": bars, "envs": envs})

    def sb3(algo, envs, steps, settings, threads, **more):
        arguments = {"bars": bars, "algo": algo, "envs": envs, "steps": steps, "settings": settings, **more}
        return [("sb3", "train", arguments | {"threads": count}) for count in threads]

    def equal_ppo(epochs):
        updates = 48 // epochs + 2
        same = {"num_envs": 2048, "rollout.fixed_steps": 2048, "ppo.minibatches": 32, "ppo.epochs": epochs}
        same |= plain | {"ppo.learning_rate": 3e-4, "ppo.target_kl": 1e9, "steps": updates * 131_072}
        theirs = sb3("ppo", 2048, 131_072 * (updates // 2), ppo | {"n_epochs": epochs}, threads[-1:], free=True)
        return 1.5, [ours("train", settings=same)], theirs

    def beside_rejax(envs, target):
        same = plain | {"num_envs": envs, "rollout.fixed_steps": 2048, "ppo.target_kl": 1e9, "steps": 2**22}
        return target, [ours("train", settings=same)], [("rejax", "train", {"envs": envs, "steps": 2**22})]

    def beside_release(target, case, **arguments):
        return target, [ours(case, **arguments)], [("release", *ours(case, **arguments)[1:])]

    return {
        "`envs.step`, 4,096 envs": (15, [ours("step", envs=4096)], [torchtrade(4096)]),
        "`envs.step`, best batch": (6, [ours("step", envs=n) for n in sizes], [torchtrade(n) for n in sizes]),
        "`envs.step`, 1.4M bars": (7, [ours("step", envs=4096, bars=long_bars, rows=None)], [torchtrade(4096)]),
        "one env": (3, [ours("single")], [("sb3", "single", {"bars": bars})]),
        "PPO, defaults": (30, [ours("train", settings=plain)], sb3("ppo", 256, 49_152, ppo | {"n_epochs": 1}, threads)),
        "PPO, equal work, 1 epoch": equal_ppo(1),
        "PPO, equal work, 4 epochs": equal_ppo(4),
        **{f"PPO beside rejax, {envs:,} envs": beside_rejax(envs, least) for envs, least in ((256, 2.2), (1024, 2.5))},
        "DQN, replay ratio 8": (
            8,
            [ours("train", settings=our_dqn)],
            sb3("dqn", 64, 24_576, dqn, threads),
        ),
        "DQN, replay ratio 8, equal batches too": (
            12,
            [ours("train", settings=our_dqn)],
            sb3("dqn", 768, 49_152, dqn | {"batch_size": 3072, "gradient_steps": 2}, threads),
        ),
        "backtest of a column": (
            2,
            [ours("column")],
            [("backtesters", "vectorbt", {"bars": bars, "engine": engine}) for engine in ("numba", "rust")],
        ),
        "backtest of a policy": (2, [ours("policy", run=run)], [("backtesters", "backtesting", {"bars": bars})]),
        "`envs.step` beside 0.1.0": beside_release(1, "step", envs=4096),
        "backtest of a policy beside 0.1.0": beside_release(3, "policy", run=run, rows=300_000),
        "portfolio: weights of 500 symbols": (
            1.5,
            [ours("weights", bars=panels[500])],
            [("backtesters", "vectorbt_weights", {"bars": panels[500], "engine": name}) for name in ("numba", "rust")],
        ),
        **{
            f"portfolio: legs of {symbols} symbols, beside Trading-v0's envs": (
                0.5,
                *([ours("step_legs", bars=panel, envs=4096 // symbols, portfolio=side)] for side in (True, False)),
            )
            for symbols, panel in panels.items()
        },
    }


def fit_comparisons(folder, wanted):
    """Return the wanted rows of `FITS` in the form of `comparisons`, and write their bars into the folder."""
    rows = {}
    for name, (target, case, make_bars) in FITS.items():
        if wanted(name):
            bars = f"{folder}/{case}.parquet"
            make_bars().to_parquet(bars)
            released = ("release", case, {"bars": bars, "commit": LAST_RELEASE})
            rows[name] = (target, [("tradesim", case, {"bars": bars})], [released])
    return rows


def compare(chosen, rounds):
    results = {}  # a case's result in each round; rounds interleave the contestants, so that drift hits all alike
    for _ in range(rounds):
        for key in dict.fromkeys(json.dumps(case) for _, *sides in chosen.values() for side in sides for case in side):
            peer, case, arguments = json.loads(key)
            results.setdefault(key, []).append(run(peer, case, **arguments))
    for key in ("weights_equity", "equity"):
        equities = [rounds[0][key] for rounds in results.values() if key in rounds[0]]
        if equities and np.ptp(equities) > 1e-3:
            sys.exit(f"The backtests disagree on the final equity: {equities}")
    print("| work | tradesim, a second | peer, a second | ratio | round by round | target |")
    for name, (target, *sides) in chosen.items():
        best = [max(([r["rate"] for r in results[json.dumps(case)]] for case in side), key=median) for side in sides]
        (ours, theirs), ratios = map(median, best), np.divide(*best)
        spread = f"{ratios.min():.1f} to {ratios.max():.1f}"
        print(
            f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.{1 + (target <= 3)}f}× | {spread} | {target}× |",
            flush=True,
        )
    for rounds in results.values():
        if rounds[0].get("stopped_early"):
            print(f"A PPO run stopped {rounds[0]['stopped_early']:.0%} of its updates early, at its target KL.")
        if "trades" in rounds[0]:
            print(f"The backtested policy made {rounds[0]['trades']:,} trades.")
    if equities:
        print(f"Every backtest of the column ends at {equities[0]:,.4f}.")


def race(folder, rounds):
    files = {"bars": f"{folder}/signal.parquet", "fresh": f"{folder}/fresh.parquet"}
    print("| strength | contestant | seconds to 80% of the band rule | seed by seed | sooner than the peer | target |")
    for strength, (bars, set_ups) in RACES.items():
        planted_signal(bars, strength, seed=1).to_parquet(files["bars"])
        (fresh := planted_signal(100_000, strength, seed=2)).to_parquet(files["fresh"])
        goal = 0.8 * best_band_bps(Panel(fresh), MarketSettings(), np.arange(0, 1.21, 0.05))

        def times(peer, seeds, goal=goal, **arguments):
            return [run(peer, "teach", **files, goal_bps=goal, seed=seed, **arguments)["seconds"] for seed in seeds]

        seeds = range(max(rounds, 5))
        theirs = min((times("sb3", seeds, most_seconds=15, envs=64, settings=each) for each in set_ups), key=median)
        ours = {"forecast off": times("tradesim", seeds, forecast="off")}
        ours["default settings"] = times("tradesim", seeds, forecast="auto")
        for name, each in {"Stable-Baselines3": theirs, **ours}.items():
            spread, ratio = f"{min(each):.2f} to {max(each):.2f}", median(theirs) / median(each)
            print(f"| {strength} | {name} | {median(each):.2f} | {spread} | {ratio:.2f}× | 3× |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="rows whose names hold one of these, or 'race' or 'startup'")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = [*comparisons("", "", dict.fromkeys(PANELS), ""), *FITS, *commands.ROWS, "race", "startup"]
    for word in given.only or []:
        if not any(word in name for name in names):
            parser.error(f"no row's name holds {word!r}. They are: {'; '.join(names)}")

    def wanted(name):
        return not given.only or any(word in name for word in given.only)

    print(f"{platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, medians of {given.rounds}")
    with tempfile.TemporaryDirectory() as scratch:
        # These come first, since a process starts with its parent's peak of memory.
        if sys.platform == "linux" and any(map(wanted, commands.ROWS)):
            commands.report(scratch, release(LAST_RELEASE), given.rounds, wanted)
        if wanted("startup"):
            startup.report(scratch, release())
        million = minute_bars(1_000_000, f"{scratch}/bars.parquet")
        real = Path(os.environ.get("TRADESIM_REAL_DATA", scratch), "bars/nq_front_1m.parquet")
        long_bars = str(real) if real.exists() else minute_bars(1_400_000, f"{scratch}/long.parquet")
        print(f"The 1.4M bars are {real.stem if real.exists() else 'synthetic'}.")
        panels = {symbols: f"{scratch}/panel{symbols}.parquet" for symbols in PANELS}
        for symbols, path in panels.items():
            relative_signal(symbols, 5000, 0, seed=0).to_parquet(path)
        rows = comparisons(million, long_bars, panels, f"{scratch}/run") | fit_comparisons(scratch, wanted)
        if any(wanted(name) and "policy" in name for name in rows):
            run("release", "busy_policy", bars=million, out=f"{scratch}/run")
        compare({name: row for name, row in rows.items() if wanted(name)}, given.rounds)
        if wanted("race"):
            race(scratch, given.rounds)

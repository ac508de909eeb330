"""Pins a release: writes `VERSION/` beside this file, which the tests here then hold all later code to.

    PYTHONPATH=RELEASE:RELEASE/agents python tests/releases/record.py

RELEASE is a checkout of the release, with its manual. First add what is new in that manual to the lists below.
Each case is written with its inputs, so changing a list leaves earlier releases' tests as they are.

    stored/       files that the release wrote, less its reports, which are large and never read back
    surface.json  names, signatures, settings and flags
    cases.json    calls of `probes.py` in a copy of `stored`, and what the release answered
"""

import importlib
import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import probes
from probes import BARS, set_flags

import tradesim
import tradesim_agents

MANUAL = Path(tradesim.__file__).parents[1] / "docs"

PACKAGES = ["tradesim", "tradesim_agents", "tradesim.evaluation", "tradesim.envs.sb3"]
OTHER_NAMES = ["tradesim.__version__", "tradesim.errors.InputError", "tradesim.errors.Notice"]
MEMBERS = {
    "run": "path metrics summary",
    "update": "log steps bus",
    "policy": "env_settings",
    "result": "equity rewards history trades fills metrics save",
    "env": "__init__ reset step close set_reward observation_names observation_space action_space",
    "envs": "__init__ reset step close set_reward observation_names observation_space action_space num_envs "
    "single_observation_space single_action_space device device_reason",
    "sb3_envs": "reset step step_async step_wait close get_attr set_attr env_method env_is_wrapped",
}
# Each needs a new interpreter, since it is about what an import alone brings.
PROGRAMS = {
    "the id imports tradesim": "import gymnasium; gymnasium.make('tradesim:tradesim/Trading-v0', symbol='IBM')",
    "gymnasium first": "import gymnasium, tradesim; assert gymnasium.spec('tradesim/Trading-v0').vector_entry_point",
    "tradesim first": "import tradesim, gymnasium; assert gymnasium.spec('tradesim/Trading-v0').vector_entry_point",
    "errors": "import tradesim as t; assert (t.errors.InputError, t.errors.Notice) == (t.InputError, t.Notice)",
    "a backtest needs no torch": "import sys, tradesim; tradesim.backtest('bars.csv', 'ppo'); "
    "tradesim.evaluation.load_policy('ppo'); assert 'torch' not in sys.modules",
}
TAKE_SETTINGS = [
    *("load_bars", "backtest()", "train()", "make", "make_vec", "TradingVecEnv"),
    *(f"{name} missing.csv" for name in ("backtest", "train", "audit", "walk-forward", "data inspect")),
    "sweep missing.csv --set search.hidden=[[4],[8]]",
    *(f"online missing.csv --policy {policy}" for policy in ("ppo", "dqn")),  # each fixes some settings
    "data convert missing.csv new.parquet",
]
CHOICES = [{"sizing": "units"}, {"action_type": "continuous"}, {"algo": "dqn"}, {"device": "cpu"}]
CHOICES += [{"diversity.mode": "lagrangian"}, {"diversity.mode": "off"}]

# The cases leave out what docs/upgrading.md lists as corrected: trailing stops, halts and ratios when sizing in units.
FEW = ["return_1", "trend", "feature_signal"]
TINY = {"hidden": [8], "num_envs": 8, "steps": 16384, "device": "cpu", "tensorboard": False, "fee_bps": 1}
PPO = TINY | {"features": FEW, "ppo.learning_rate": 0.02, "ppo.hold_bias": 0.5}
DQN = TINY | {"features": FEW, "algo": "dqn", "dqn.learning_rate": 0.02, "dqn.replay_size": 600, "dqn.batch_size": 64}
DQN |= {"rollout.fixed_steps": 256, "dqn.tau": 0.2, "steps": 2048, "num_envs": 2}
FINISHED_RUNS = {
    "ppo": PPO | {"features": None, "window": 2, "slow_timeframe": "2h", "per_symbol.BBB.fee_bps": 2},
    "dqn": DQN | {"positions": [-1, 0, 0.5, 1], "stop_loss": 0.02},
    "continuous": PPO | {"action_type": "continuous", "no_trade_band": 0.2},
}
STOPPED_RUNS = {
    "stopped-ppo": PPO,
    "stopped-dqn": DQN | {"dqn.prioritised": True},
    "stopped-tuning": FINISHED_RUNS["continuous"] | {"init_from": "continuous", "diversity.mode": "lagrangian"},
}
EXPERIMENTS = {
    "walk-forward": PPO | {"folds": 2, "seeds": 2, "workers": 1, "symbol": "AAA", "split.test": 0.3},
    "sweep": PPO | {"trials": 4, "search.hidden": [[4], [6], [8], [4, 4]], "workers": 1},
}
LOOP = {"retrain.every_bars": 150, "retrain.steps": 1024, "gate.bars": 30, "stage.bars": 20, "log_bars": 10}
LOOP |= {"start": "2020-01-04"}
REGISTRY = [
    f"online {BARS} --policy stopped-dqn --registry registry --end 2020-01-11T12:00 {set_flags(LOOP)}",
    "registry exclude 2020-01-02 2020-01-03 --reason 'bad feed' --registry registry",
    "registry promote 2 --stage 5% --reason 'looks right' --registry registry",
    f"online {BARS} --registry registry --end 2020-01-11T18:00",
]
COSTS = {"fee_bps": 2, "fee_fixed": 0.1, "fee_per_unit": 0.01, "spread_bps": 3, "slippage_bps": 1, "impact_bps": 20}
COSTS |= {"borrow_bps_per_day": 2, "interest_bps_per_day": 1, "positions": [-2, 0, 2]}
STOPS = {"stop_loss": 0.006, "take_profit": 0.008, "max_drawdown": 0.015}
FUTURES = {"sizing": "units", "multiplier": 20, "tick_size": 0.25, "lot_size": 1, "per_symbol": {"BBB": {"fee_bps": 1}}}
RUIN = {"positions": [-150, 0, 150], "loss_aversion": 2, "reward": {"v6": 0.5, "pnl": 2, "drawdown": 1, "ruin": 3}}
SHORT = {"features": ["return_4", "feature_signal"], "episode_bars": 12}
LATE = {"start": "2020-01-28"}


def make_bars():
    """Two symbols of hourly bars, with a signal strong enough for a tiny network to trade on."""
    random, count, tables = np.random.default_rng(0), 720, []
    for symbol, price in (("AAA", 100), ("BBB", 40)):
        signal = np.sin(np.arange(count) / 3 + price) + 0.3 * random.normal(size=count)
        close = price * np.exp(np.cumsum(0.004 * (0.8 * np.r_[0, signal[:-1]] + random.normal(size=count))))
        opens = np.r_[price, close[:-1]] * (1 + 0.0005 * random.normal(size=count))
        table = {
            "timestamp": pd.date_range("2020-01-01", periods=count, freq="h").strftime("%Y-%m-%d %H:%M"),
            "symbol": symbol,
            "open": opens,
            "high": np.maximum(opens, close) * (1 + 0.002 * random.random(count)),
            "low": np.minimum(opens, close) * (1 - 0.002 * random.random(count)),
            "close": close,
            "volume": random.integers(5000, 9999, count),
            "feature_signal": signal,
        }
        funding = np.where(np.arange(count) % 8, np.nan, 0.0002)
        tables.append(pd.DataFrame(table).round(2).assign(funding_rate=funding))
    return pd.concat(tables)


def starting_line(name):
    """The command that makes a stored run or experiment, without a break."""
    kind = name.removeprefix("stopped-")
    if kind in EXPERIMENTS:
        return f"{kind} {BARS} --out {name} {set_flags(EXPERIMENTS[kind])} --json"
    return f"train {BARS} --out {name} {set_flags((FINISHED_RUNS | STOPPED_RUNS)[name])} --checkpoint-seconds 0 --json"


def succeed(line):
    status, stdout = probes.command(line)
    assert status == 0, (line, stdout)


def stop_run_half_way(name):
    def stop(update):
        if update.log["step"] > update.steps / 2:
            raise InterruptedError

    with suppress(InterruptedError):
        tradesim_agents.train(BARS, out=name, on_update=stop, checkpoint_seconds=0, **STOPPED_RUNS[name])


def stop_experiment_early(name):
    with subprocess.Popen([sys.executable, "-m", "tradesim_agents", *shlex.split(starting_line(name))]) as process:
        while process.poll() is None and not any(Path(name).glob("policies/*.safetensors")):
            time.sleep(0.001)
        process.terminate()
    assert process.returncode == 143
    assert len(list(Path(name).glob("policies/*.safetensors"))) < 4, "It finished before it could be stopped."


def store():
    """Fill the working folder."""
    make_bars().to_csv(BARS, index=False)
    for name in (*FINISHED_RUNS, *EXPERIMENTS):
        succeed(starting_line(name))
    for name in STOPPED_RUNS:
        stop_run_half_way(name)
    for name in EXPERIMENTS:
        stop_experiment_early(f"stopped-{name}")
    succeed(f"backtest {BARS} --policy ppo --start 2020-01-29 --out backtest --json")

    here = f"{Path.cwd()}{os.sep}"
    for path in Path().glob("*/manifest.json"):  # each names the bars by their whole path
        path.write_text(path.read_text().replace(here, ""))
    # A registry notes its first run's whole path, in a record that cannot be edited afterwards.
    with mock.patch.object(Path, "absolute", lambda path: path):
        for line in REGISTRY:
            succeed(f"{line} --json")
    with closing(sqlite3.connect("registry/registry.sqlite")) as database:
        database.execute("VACUUM")  # the log's dropped rows leave empty pages

    for path in [path for path in Path().rglob("*") if path.is_file()]:
        # The first finished run is kept whole, and stands for the others.
        repeats = path.parts[0] in list(FINISHED_RUNS)[1:] and (path.stem == "state" or path.parent.name == "test")
        if repeats or path.name == "report.html" or path.name.startswith("."):
            path.unlink()
        else:
            assert here.encode() not in path.read_bytes(), path


@contextmanager
def inside_copy(stored):
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(stored, Path(scratch, "stored"))):
        yield


def flags_by_command(path=""):
    """For each flag, whether it takes a value."""
    text = probes.command(f"{path} --help")[1]
    if "\nCommands:\n" in text:
        names = re.findall(r"^  (\S+)", text.partition("\nCommands:\n")[2], re.M)
        return {line: flags for name in names for line, flags in flags_by_command(f"{path} {name}".strip()).items()}
    rows = re.findall(r"^  (--[\w-]+)(?: / (--[\w-]+))?( \S)?", text, re.M)
    return {path: {flag: bool(value) for *flags, value in rows for flag in flags if flag not in ("", "--help")}}


def settings_by_entry():
    """The manual's settings with their defaults, and which of them each command and function takes."""
    page = (MANUAL / "settings.md").read_text()

    def table(text):
        rows = re.findall(r"^\| `(.+?)` \| (?:unset|`(.+?)`) \|", text, re.M)
        return {name: json.loads(default or "null") for name, default in rows}

    values = table(page) | {"trials": 2}
    contract = table(page.partition("## Costs and contracts")[2].partition("##")[0])
    values |= {f"per_symbol.AAA.{name}": 0.5 if value is None else value for name, value in contract.items()}
    taken = {}
    for entry in TAKE_SETTINGS:
        no_bars = probes.refusal(entry, {})
        names = [name for name, value in values.items() if probes.refusal(entry, {name: value}) == no_bars]
        taken[entry] = {"names": names, "choices": [each for each in CHOICES if probes.refusal(entry, each) == no_bars]}
    assert values.keys() == {name for each in taken.values() for name in each["names"]}
    return {"values": values, "taken": taken}


def surface():
    exported = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    objects = probes.handed_out()
    members = [*MEMBERS, *(f"{name}.{attribute}" for name, names in MEMBERS.items() for attribute in names.split())]
    return {
        "exported": exported,
        "names": {path: probes.describe(probes.imported(path)) for path in (*exported, *OTHER_NAMES)},
        "members": {path: probes.describe(probes.member(objects, path)) for path in members},
        "programs": PROGRAMS,
        "flags": flags_by_command(),
        "settings": settings_by_entry(),
    }


def case(probe, compare, **inputs):
    """`compare` is `ledger` for float64 sums, `network` where float32 weights play a part, or `keys` for no values."""
    return {"probe": probe, "compare": compare, "inputs": inputs}


def env_cases():
    random = np.random.default_rng(1)

    def held(*shape):
        return random.integers(3, size=shape).repeat(3, axis=0).tolist()

    def targets(*shape):
        return random.uniform(-1, 1, (*shape, 1)).round(2).tolist()

    continuous = SHORT | {"action_type": "continuous", "no_trade_band": 0.25}
    single = {
        "defaults": {},
        "window and slow bars": {"window": 2, "slow_timeframe": "4h", "features": ["trend", "volume"], "symbol": "BBB"},
        "costs": SHORT | COSTS,
        "stops": SHORT | STOPS,
        "futures": SHORT | FUTURES,
        "ruin": SHORT | RUIN,
        "margin": SHORT | {"positions": [-9, 0, 9], "maintenance_margin": 0.108, "cash": 500},
        "dates": SHORT | {"start": "2020-01-10", "end": "2020-01-12", "random_start": False},
    }
    vector = {
        "next step": {"settings": SHORT | STOPS, "options": {"stagger": True}, "later_reward": {"pnl": 4}},
        "same step": {"settings": SHORT | RUIN | {"autoreset_mode": "SameStep", "first_env": 5}},
        "no autoreset": {"settings": SHORT | STOPS | {"autoreset_mode": "Disabled", "copy": False}},
        "torch": {"settings": SHORT | COSTS | {"output": "torch"}},
    }
    for name, settings in single.items():
        yield f"env: {name}", case("single_env", "ledger", settings=settings, actions=held(12))
    yield "env: continuous", case("single_env", "ledger", settings=continuous, actions=targets(30))
    for name, inputs in vector.items():
        yield f"envs: {name}", case("vector_env", "ledger", actions=held(9, 3), **inputs)
    yield "envs: continuous", case("vector_env", "ledger", settings=continuous, actions=targets(20, 2))
    yield "envs: sb3", case("sb3_env", "ledger", settings=SHORT, actions=held(5, 2))


def function_cases():
    yield "load_bars", case("bars_read", "ledger", settings={"timezone": "America/New_York", "symbol": ["BBB"]})
    for policy in ("flat", "buy-and-hold", "random", "column:feature_signal", "an array", "a function"):
        yield f"backtest: {policy}", case("backtest", "ledger", policy=policy, settings=LATE)
    settings, tables = LATE | COSTS | {"stop_loss": 0.01}, ["rewards", "history", "trades", "fills"]
    yield "backtest: momentum", case("backtest", "ledger", policy="momentum", settings=settings, tables=tables)
    in_experiments = ["walk-forward/policies/fold-2-seed-1.safetensors", "sweep/policies/trial-1-seed-0.safetensors"]
    in_registry = json.loads(probes.command("registry show 2 --registry registry --json")[1])["file"]
    for policy in (*FINISHED_RUNS, "stopped-dqn", *in_experiments, in_registry):
        name = policy.partition("/")[0]
        yield f"stored policy: {name}", case("backtest", "network", policy=policy, settings=LATE)
    for name in FINISHED_RUNS:
        yield f"stored policy in an env: {name}", case("policy_in_env", "network", path=name, steps=60)
    slots = ["rollout_steps", "noise_target", "diversity_weight", "entropy_coef", "kl_coef", "kl_target"]
    numeric = re.findall(r"^\| `(diversity|entropy)\.(\w+)` \| `\d", (MANUAL / "settings.md").read_text(), re.M)
    yield "bus slots", case("bus_slots", "ledger", names=[*slots, *map("_".join, numeric)])


def command_cases():
    def run(compare, *lines, files=()):
        return case("commands", compare, lines=[f"{line} --json" for line in lines], files=files)

    def within(folder, names):
        return [folder, *(f"{folder}/{name}" for name in names.split())]

    quick = "--steps 512 --device cpu --no-tensorboard"
    tables = "metrics.json equity.parquet trades.parquet fills.parquet"
    yield "a mistake", run("ledger", "backtest missing.csv")
    yield "doctor", run("keys", "doctor")
    yield "audit", run("keys", f"audit {BARS} --steps 512 --device cpu --hidden 4 --features trend")
    yield "backtest of the sample", run("ledger", "backtest --policy momentum --start 2011-04-06")
    yield "data inspect", run("ledger", f"data inspect {BARS}", "data inspect")
    yield "data convert", run("ledger", f"data convert {BARS} new.parquet --resample 1w", files=["new.parquet"])
    yield "data synth", run("ledger", "data synth new.parquet --bars 20 --seed 1 --flip-at 0.5", files=["new.parquet"])
    files = within("new", "config.toml manifest.json log.jsonl test/metrics.json test/equity.parquet")
    yield "train", run("keys", f"train {BARS} --out new {quick}", files=files)
    yield "train dqn", run("keys", f"train {BARS} --out new --algo dqn {quick}", files=["new/log.jsonl"])
    yield "train from a stored config", run("keys", f"train {BARS} --config dqn/config.toml --out new")
    yield "train from a sweep's winner", run("keys", f"train {BARS} --config sweep/best.toml --out new")
    yield "train from a stored ppo", run("keys", f"train {BARS} --init-from ppo --out new {quick}", files=["new"])
    yield "train from a stored dqn", run("keys", f"train {BARS} --init-from dqn --algo dqn --out new {quick}")
    yield "train over a stored run", run("keys", f"train {BARS} --out ppo --overwrite {quick}")
    line = f"backtest {BARS} --policy ppo --start 2020-01-30 --out backtest"
    yield "backtest over a stored one", run("network", line, files=within("backtest", tables))
    yield "finished: train", run("ledger", "train --resume --out ppo")
    for name in EXPERIMENTS:
        yield f"finished: {name}", run("ledger", f"{name} --resume --out {name}")

    for name in STOPPED_RUNS:
        lines = (f"train --resume --out {name}", f"backtest {BARS} --policy {name}")
        yield name, run("network", *lines, files=within(name, "log.jsonl"))
    name = "stopped-sweep"
    yield name, run("network", f"sweep --resume --out {name} --workers 1", files=within(name, "trials.parquet"))
    name = "stopped-walk-forward"
    yield name, run("network", f"walk-forward --resume --out {name} --workers 1", files=[name])
    yield f"{name}: the same command again", run("network", starting_line(name).removesuffix(" --json"))

    def registry(*lines):
        return [f"registry {line} --registry registry" for line in lines]

    lines = registry("list", "show 1", "show 2", "show 3", "log log.parquet")
    yield "registry: read", run("ledger", *lines, files=["log.parquet"])
    lines = registry(
        "promote 2 --stage production", "rollback", "promote 3", "rollback 3", "exclude 2020-01-09 2020-01-10"
    )
    yield "registry: change", run("ledger", *lines, *registry("list"))
    go_on = f"online {BARS} --registry registry"
    lines = [f"{go_on} --end 2020-01-12T06:00", f"{go_on} --end 2020-01-15 --out paper --json"]
    lines += registry("list --json")
    yield "registry: go on", case("commands", "network", lines=lines, files=within("paper", "metrics.json"))
    yield "registry: retrain", run("keys", f"{go_on} --end 2020-01-19", *registry("show 5"))
    lines = [f"online {BARS} --policy dqn --frozen --start 2020-01-30T16:00{flag}" for flag in ("", " --json")]
    yield "online: frozen", case("commands", "network", lines=lines)


def leaves(paths):
    return [path for path in paths if not any(other.startswith((f"{path}/", f"{path}[]")) for other in paths)]


def cases(stored):
    with chdir(stored):
        found = dict([*env_cases(), *function_cases(), *command_cases()])
    for name, each in found.items():
        print(name, file=sys.stderr)
        inputs = each["inputs"]
        with inside_copy(stored):
            if name.startswith("stopped-"):  # resumed work must end as work that never stopped
                shutil.rmtree(work := name.partition(":")[0])
                inputs = inputs | {"lines": [starting_line(work), *inputs["lines"][1:]]}
            seen = getattr(probes, each["probe"])(**inputs)
            for folder in (Path.cwd(), MANUAL.parent):
                seen = json.loads(json.dumps(seen).replace(f"{folder}{os.sep}", ""))
        for number, line in enumerate(inputs.get("lines", ()), 1):
            assert seen[f"command {number}"]["status"] == (2 if name == "a mistake" else 0), (line, seen)
        if name.startswith("stored policy:"):
            assert seen["metrics"]["trades"] > 3, f"{name} hardly trades, so it would pin nothing."
        each["seen"] = leaves(probes.key_paths(seen)) if each["compare"] == "keys" else seen
    return found


def write_json(path, content, depth):
    """A line for each key down to `depth`, since a line for each number would triple the size."""

    def text(value, level):
        if level == depth or not isinstance(value, dict) or not value:
            return json.dumps(value, separators=(",", ":"), allow_nan=False)
        rows = (f"{' ' * (level + 1)}{json.dumps(name)}: {text(item, level + 1)}" for name, item in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{' ' * level}}}"

    path.write_text(text(content, 0) + "\n")


def main():
    release = Path(__file__).resolve().with_name(tradesim.__version__)
    if release.exists():
        sys.exit(f"{release} exists. A release is recorded once; delete the folder to record it anew.")
    warnings.simplefilter("ignore", tradesim.Notice)
    with tempfile.TemporaryDirectory() as scratch:
        (stored := Path(scratch, "stored")).mkdir()
        with chdir(stored):
            store()
        write_json(Path(scratch, "cases.json"), cases(stored), depth=3)
        with inside_copy(stored):
            write_json(Path(scratch, "surface.json"), surface(), depth=3)
        shutil.copytree(scratch, release)


if __name__ == "__main__":
    main()

"""Pins a release: writes `VERSION/` beside this file, which the tests here then hold all later code to.

    PYTHONPATH=RELEASE:RELEASE/agents python tests/releases/record.py

RELEASE is a checkout of the release, with its manual. First put what is new in that manual in the lists below.
Each case is written with its inputs, so changing a list leaves earlier releases' tests as they are. A case that an
earlier release has pinned need not be recorded again, unless its files have changed.

    stored/       files that the release wrote, less its reports, which are large and never read back
    surface.json  names, signatures, settings and flags
    cases.json    calls of `probes.py` in a copy of `stored`, and what the release answered
"""

import importlib
import json
import os
import platform
import re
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
from probes import BARS, OWN_CODE, PANEL, set_flags
from scipy.signal import lfilter

import tradesim
from tests.support import live
from tests.support.venues import ENVIRONMENT

HERE = Path(__file__).resolve().parent
MANUAL = Path(tradesim.__file__).parents[1] / "docs"

PACKAGES = ["tradesim", "tradesim_agents", "tradesim.evaluation", "tradesim.envs.sb3"]
OTHER_NAMES = ["tradesim.__version__", "tradesim.errors.InputError", "tradesim.errors.Notice"]
OTHER_NAMES += ["tradesim.market.synthetic.planted_signal"]
ENV_MEMBERS = "__init__ reset step close set_reward observation_names observation_space action_space"
VECTOR_MEMBERS = f"{ENV_MEMBERS} num_envs single_observation_space single_action_space device device_reason"
MEMBERS = {
    "run": "path verdict metrics summary",
    "update": "log steps bus",
    "policy": "env_settings",
    "result": "verdict assessment equity rewards history trades fills metrics save capacity",
    "portfolio_result": "weights risk risk_shares",
    "study": "verdict metrics summary equity history baselines seeds folds trials path report",
    "fold": "train validation make_vec make seed params",
    "env": ENV_MEMBERS,
    "envs": VECTOR_MEMBERS,
    "portfolio_env": f"{ENV_MEMBERS} symbols",
    "portfolio_envs": f"{VECTOR_MEMBERS} symbols",
    "sb3_envs": "reset step step_async step_wait close get_attr set_attr env_method env_is_wrapped",
}
# Each needs a new interpreter, since it is about what an import alone brings.
PROGRAMS = {
    "the portfolio's id imports tradesim": "import gymnasium; gymnasium.make_vec('tradesim:tradesim/Portfolio-v0', 2)",
}
TAKE_SETTINGS = [
    *("load_bars", "backtest()", "train()", "walk_forward()", "sweep()", "make", "make_vec", "TradingVecEnv"),
    *(f"{name} missing.csv" for name in ("backtest", "train", "audit", "walk-forward", "data inspect")),
    "sweep missing.csv --set search.hidden=[[4],[8]]",
    "signal missing.csv --policy momentum",
    "online missing.csv --policy ppo",
    "data convert missing.csv new.parquet",
]
CHOICES = [{"sizing": "units"}, {"action_type": "continuous"}, {"algo": "dqn"}, {"device": "cpu"}]
CHOICES += [{"algo": algo} for algo in ("grpo", "direct", "forecast")]
CHOICES += [{"diversity.mode": "lagrangian"}, {"diversity.mode": "off"}, {"forecast.mode": "off"}, {"network": "gru"}]
CHOICES += [{"portfolio": True, "rebalance": period} for period in (5, "1w", "1mo")]
CHOICES += [{"vouch": ["targets", "bounce", "opens", "stale", "splits", "stops", "rebates", "memory"]}]
CHOICES += [{"vouch": ["interest", "last-bar", "limits", "delistings", "ticks", "overlap", "code", "side-delay"]}]
CHOICES += [{"portfolio": True, "rebalance": "month-end"}]
CHOICES += [{"portfolio": True, "per_symbol.AAA.max_weight": 0.5, "per_symbol.AAA.min_weight": -0.5}]

# What a user would write. It is stored beside the runs, which keep its fingerprints.
OWN_SOURCE = """\
import torch
from sklearn.linear_model import Ridge

regressor = Ridge()
torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.Tanh())


def careful(step):
    return step.bar_return / step.volatility - 0.5 * step.drawdown * step.exposure


def follow_signal(fold):
    level = fold.params.get("level", 0.0)
    return lambda observation: 2 * int(observation[0] > level)
"""

FEW = ["return_1", "trend", "feature_signal"]
TINY = {"hidden": [8], "num_envs": 8, "steps": 8192, "device": "cpu", "tensorboard": False, "fee_bps": 1}
TINY |= {"validations": 4, "checkpoint_seconds": 0}
PPO = TINY | {"features": FEW, "ppo.learning_rate": 0.02, "ppo.hold_bias": 0.5}
DQN = TINY | {"features": FEW, "algo": "dqn", "dqn.learning_rate": 0.02, "dqn.replay_size": 600, "dqn.batch_size": 64}
DQN |= {"rollout.fixed_steps": 256, "dqn.tau": 0.2, "steps": 2048, "num_envs": 2}
PLAIN_PPO = PPO | {"forecast.mode": "off"}
PORTFOLIO = TINY | {"portfolio": True, "features": ["return_4", "feature_signal", "rank_feature_signal"]}
DIRECT = PORTFOLIO | {"algo": "direct", "direct.updates": 8}
FOLDS = {"folds": 4, "seeds": 1, "workers": 1, "split.test": 0.3}
SIGNAL_ONLY = {"features": ["feature_signal"], "symbol": "AAA", "fee_bps": 1, "device": "cpu"}


def work(function, settings, **own):
    """Return a call of `probes.carry_out`. Each keyword in `own` takes the object of that name in `OWN_SOURCE`."""
    bars = PANEL if settings.get("portfolio") else BARS
    return {"function": function, "bars": bars, "settings": settings, "own": own}


FINISHED = {
    "ppo": work("train", PPO | {"final": True}),
    "forecast": work("train", TINY | {"features": FEW, "algo": "forecast"}),
    "gru": work("train", PPO | {"network": "gru", "ppo.memory": 4, "steps": 16384}),
    "network": work("train", PLAIN_PPO | {"steps": 16384}, network="network"),
    "reward": work("train", PPO, reward_fn="careful"),
    "portfolio": work("train", DIRECT | {"rebalance": 2, "max_weight": 0.5}),
    "regressor": work("walk_forward", SIGNAL_ONLY | FOLDS | {"folds": 2}, fit="regressor"),
    "function": work(
        "sweep", SIGNAL_ONLY | {"trials": 2, "workers": 1, "search": {"fit.level": [0.0, 0.5]}}, fit="follow_signal"
    ),
    "portfolio-walk-forward": work("walk_forward", DIRECT | FOLDS | {"folds": 2, "final": True}),
}
STOPPED = {
    "stopped-ppo": work("train", PPO),
    "stopped-dqn": work("train", DQN),
    "stopped-grpo": work("train", TINY | {"features": FEW, "algo": "grpo", "forecast.mode": "off", "grpo.group": 4}),
    "stopped-gru": work("train", PPO | {"network": "gru", "ppo.memory": 4}),
    "stopped-network": work("train", PLAIN_PPO | {"steps": 2048}, network="network"),
    "stopped-portfolio-direct": work("train", DIRECT | {"rebalance": "1w"}),
    "stopped-portfolio-ppo": work("train", PORTFOLIO | {"rollout.fixed_steps": 256, "steps": 2048}),
    "stopped-regressor": work("walk_forward", SIGNAL_ONLY | FOLDS, fit="regressor"),
    "stopped-function": work("walk_forward", SIGNAL_ONLY | FOLDS, fit="follow_signal"),
}
KEPT_WHOLE = ["ppo", "portfolio"]  # they stand for the other finished runs, which lose their state and test
EXPORTED = ["ppo", "gru", "portfolio"]

LOOP = {"retrain.every_bars": 150, "retrain.steps": 1024, "gate.bars": 30, "stage.bars": 20, "log_bars": 10}
LOOP |= {"start": "2020-01-04"}
PAPER_PORTFOLIO = f"online {PANEL} --frozen --registry portfolio-registry"
REGISTRIES = [
    f"online {BARS} --symbol AAA --policy stopped-ppo --registry registry --end 2020-01-11T12:00 {set_flags(LOOP)}",
    "registry promote 2 --stage 5% --reason 'looks right' --registry registry",
    f"online {BARS} --symbol AAA --registry registry --end 2020-01-11T18:00",
    f"{PAPER_PORTFOLIO} --policy portfolio --start 2021-03-01 --end 2021-04-01",
]
COSTS = {"fee_bps": 2, "spread_bps": 3, "slippage_bps": 1, "borrow_bps_per_day": 2, "interest_bps_per_day": 1}
SHORT = {"features": ["return_4", "feature_signal"], "episode_bars": 12}
LATE = {"start": "2020-01-28"}
LATE_IN_PANEL = {"start": "2021-04-01"}


def make_bars(prices, times):
    """Return bars for each symbol in `prices`, with a signal strong enough for a tiny network to trade on."""
    random, count, tables = np.random.default_rng(0), len(times), []
    for symbol, price in prices.items():
        signal = lfilter([0.5], [1, -0.8], random.normal(size=count))  # an AR(1) process
        close = price * np.exp(np.cumsum(0.004 * (0.8 * np.r_[0, signal[:-1]] + random.normal(size=count))))
        opens = np.r_[price, close[:-1]] * (1 + 0.0005 * random.normal(size=count))
        table = {
            "timestamp": times,
            "symbol": symbol,
            "open": opens,
            "high": np.maximum(opens, close) * (1 + 0.002 * random.random(count)),
            "low": np.minimum(opens, close) * (1 - 0.002 * random.random(count)),
            "close": close,
            "volume": random.integers(5000, 9999, count),
            "feature_signal": signal,
        }
        tables.append(pd.DataFrame(table).round(2))
    return pd.concat(tables)


def write_inputs():
    hours = pd.date_range("2020-01-01", periods=720, freq="h").strftime("%Y-%m-%d %H:%M")
    make_bars({"AAA": 100, "BBB": 40}, hours).to_csv(BARS, index=False)
    days = pd.bdate_range("2020-01-01", periods=360).strftime("%Y-%m-%d")
    panel = make_bars({"AAA": 100, "BBB": 40, "CCC": 61, "DDD": 83}, days)
    panel.query("symbol != 'DDD' or timestamp >= '2020-03'").to_csv(PANEL, index=False)  # one symbol lists late
    Path(OWN_CODE).write_text(OWN_SOURCE)


def succeed(line):
    status, stdout = probes.command(line)
    assert status == 0, (line, stdout)


def stop_run_half_way(name):
    def stop(update):
        if update.log["step"] > update.steps / 2:
            raise InterruptedError

    with suppress(InterruptedError):
        probes.carry_out(out=name, on_update=stop, **STOPPED[name])
    assert Path(name, "state.safetensors").exists(), f"{name} was stopped before its first checkpoint."


def stop_study_early(name):
    program = f"import probes; probes.carry_out(out={name!r}, **{STOPPED[name]!r})"
    search_path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": search_path}) as process:
        while process.poll() is None and not any(Path(name).glob("policies/*.safetensors")):
            time.sleep(0.001)
        process.terminate()
    assert 0 < len(list(Path(name).glob("policies/*.safetensors"))) < 4, f"{name} was not stopped part of the way."


def store_tries():
    """Write a log of tries, in a folder of its own so that it counts none of the other cases."""
    Path("counted").mkdir()
    shutil.copy(BARS, "counted")
    with chdir("counted"):
        succeed("trials init --holdout 2020-01-25 --json")
        for policy in ("momentum", "trend"):
            succeed(f"backtest {BARS} --symbol AAA --policy {policy} --json")
        with closing(sqlite3.connect("trials.sqlite", isolation_level=None)) as database:
            database.execute("UPDATE tries SET about = replace(about, ?, '')", (f"{Path.cwd()}{os.sep}",))
            database.execute("VACUUM")


def store_live_registry():
    """Write a registry that has traded a loopback venue's demo account, with fees, slippage and funding."""
    policy = live.momentum_policy(Path("live.safetensors"), fee_bps=1)
    bars = live.market_bars("binance", 90, 1)
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        live.venue_for("binance", bars, slippage_bps=7, fee_bps=4) as venue,
        live.live(venue, policy, Path("live-registry")) as follower,
    ):
        live.trade_bars(follower, venue, 16)
    policy.unlink()


def store():
    """Fill the working folder."""
    write_inputs()
    for name, call in FINISHED.items():
        print(name, file=sys.stderr)
        probes.carry_out(out=name, **call)
    for name, call in STOPPED.items():
        print(name, file=sys.stderr)
        stop = stop_run_half_way if call["function"] == "train" else stop_study_early
        stop(name)
    for name in EXPORTED:
        succeed(f"export {name} {name}.onnx --json")
    succeed(f"backtest {PANEL} --policy portfolio --start 2021-04-01 --out backtest --json")
    store_tries()
    assert probes.fetch(end="2024-03-01")["command 1"]["status"] == 0

    here = f"{Path.cwd()}{os.sep}"
    for path in (*Path().glob("*/manifest.json"), *Path().glob("*/provenance.json")):  # they name files by whole paths
        path.write_text(path.read_text().replace(here, ""))
    # A registry notes its first run's whole path, in a record that cannot be edited afterwards.
    with mock.patch.object(Path, "absolute", lambda path: Path.cwd() / path if path.suffix == ".sqlite" else path):
        for line in REGISTRIES:
            succeed(f"{line} --json")
        store_live_registry()
    for path in Path().glob("*/registry.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")  # the log's dropped rows leave empty pages

    for path in [path for path in Path().rglob("*") if path.is_file()]:
        is_trimmed = path.parts[0] in FINISHED.keys() - KEPT_WHOLE
        repeats = is_trimmed and (path.stem == "state" or path.parent.name == "test")
        if repeats or path.name == "report.html" or path.name.startswith("."):
            path.unlink()
        else:
            assert here.encode() not in path.read_bytes(), path
    for folder in Path().glob("*/test"):
        if not any(folder.iterdir()):
            folder.rmdir()  # git keeps no empty folder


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
    page = (MANUAL / "reference/settings.md").read_text()

    def table(text):
        rows = re.findall(r"^\| `(.+?)` \| (?:unset|`(.+?)`) \|", text, re.M)
        return {name: json.loads(default or "null") for name, default in rows}

    values = table(page) | {"trials": 2}
    contract = table(page.partition("## Costs and contracts")[2].partition("##")[0])
    values |= {f"per_symbol.AAA.{name}": 0.5 if value is None else value for name, value in contract.items()}
    values["per_symbol.AAA.futures"] = True
    del values["per_symbol.AAA.maker_fee_bps"]  # it is refused without limit_bps
    del values["per_symbol.AAA.max_weight"], values["per_symbol.AAA.min_weight"]  # and these without a portfolio
    taken = {}
    for entry in TAKE_SETTINGS:
        no_bars = probes.refusal(entry, {})
        names = [name for name, value in values.items() if probes.refusal(entry, {name: value}) == no_bars]
        taken[entry] = {"names": names, "choices": [each for each in CHOICES if probes.refusal(entry, each) == no_bars]}
    refused = values.keys() - {name for each in taken.values() for name in each["names"]}
    assert not refused, f"Nothing takes {refused} at the values tried."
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
    held = random.integers(3, size=(8, 2)).repeat(3, axis=0).tolist()
    weights = random.uniform(-0.5, 0.5, (16, 2, 4)).round(2).tolist()

    settings = SHORT | {"vol_target": 0.3, "max_leverage": 2, "reward": {"sharpe": 1}}
    yield "envs: sized by risk", case("vector_env", "ledger", settings=settings, actions=held)
    settings = SHORT | COSTS | {"rebalance": 2, "stop_loss": 0.01, "autoreset_mode": "SameStep"}
    yield "envs: portfolio", case("vector_env", "ledger", settings=settings, actions=weights, portfolio=True)


def backtest_cases():
    def backtest(policy, settings, compare="ledger", **inputs):
        return case("backtest", compare, policy=policy, settings=settings, **inputs)

    markets = {
        "limit orders": {"limit_bps": 5, "maker_fee_bps": -0.5},
        "stops in ATRs": {"stop_atr": 1, "take_profit_atr": 2, "trailing_stop": 0.01},
        "a cash account": {"cash_account": True, "positions": [0, 1], "risk_free": 0.03, "fee_min": 6},
        "a session": {"session": "09:00-17:00", "flat_overnight": True, "tick_size": 0.01, "slippage_ticks": 1},
    }
    for name, settings in markets.items():
        yield f"backtest: {name}", backtest("momentum", LATE | settings | {"symbol": "AAA"}, tables=["fills"])
    yield "backtest: trend", backtest("trend", LATE)

    portfolio = LATE_IN_PANEL | COSTS | {"portfolio": True}
    for policy in ("equal-weight", "inverse-volatility", "buy-and-hold", "momentum", "trend", "column:feature_signal"):
        yield f"portfolio: {policy}", backtest(policy, portfolio, bars=PANEL)
    settings = portfolio | {"rebalance": "1w", "max_gross": 1.5}
    tables = ["weights", "trades", "fills"]
    yield "portfolio: fixed weights", backtest({"AAA": 1.0, "CCC": -0.5}, settings, bars=PANEL, tables=tables)
    settings = portfolio | {"rebalance": "1mo", "long_only": True, "max_weight": 0.4}
    yield "portfolio: a table of weights", backtest("a table", settings, bars=PANEL, tables=["weights"])
    settings = portfolio | {"portfolio_vol": 0.05, "max_gross": 3, "max_net": 0.1, "max_beta": 0.1, "max_turnover": 0.5}
    yield "portfolio: limits", backtest("a table", settings, "network", bars=PANEL, tables=["weights"])
    for policy in ("minimum-variance", "risk-parity"):
        yield f"portfolio: {policy}", backtest(policy, portfolio, "network", bars=PANEL)

    in_registry = json.loads(probes.command("registry show 1 --registry registry --json")[1])["file"]
    policies = {name: name for name in ("ppo", "forecast", "gru", "network", "reward", "stopped-dqn")}
    policies |= {name: name for name in ("ppo/final.safetensors", "ppo.onnx", "gru.onnx", "network/policy.onnx")}
    for name, policy in (policies | {"registry": in_registry}).items():
        yield f"stored policy: {name}", backtest(policy, LATE, "network")
    for policy in ("portfolio", "portfolio.onnx", "stopped-portfolio-ppo", "portfolio-walk-forward"):
        yield f"stored policy: {policy}", backtest(policy, LATE_IN_PANEL, "network", bars=PANEL)
    yield "stored policy in an env: ppo", case("policy_in_env", "network", path="ppo", steps=30)
    for name in EXPORTED:
        yield f"export: {name}", case("exported", "network", policy=name)


def resuming_cases():
    for name, call in (FINISHED | STOPPED).items():
        is_finished = name in FINISHED
        resumed = case("resumed", "ledger" if is_finished else "network", out=name, **call)
        if {"careful", "follow_signal"} & set(call["own"].values()):
            resumed["python"] = ".".join(platform.python_version_tuple()[:2])  # whose bytecode is in the fingerprint
        yield f"finished: {name}" if is_finished else name, resumed


def command_cases():
    def run(compare, *lines, files=()):
        return case("commands", compare, lines=[f"{line} --json" for line in lines], files=files)

    def within(folder, names):
        return [folder, *(f"{folder}/{name}" for name in names.split())]

    quick = "--steps 512 --device cpu --no-tensorboard"
    tables = "metrics.json equity.parquet trades.parquet fills.parquet"
    for shape in ("product", "costs", "relative --symbols 2"):
        line = f"data synth new.parquet --bars 6 --seed 1 --shape {shape}"
        yield f"data synth: {shape.split()[0]}", run("ledger", line, files=["new.parquet"])
    yield "signal", run("network", f"signal {BARS} --policy ppo", f"signal {PANEL} --policy portfolio")
    yield "compare", run("ledger", "compare portfolio portfolio-walk-forward")
    yield "train from a stored config", run("keys", f"train {PANEL} --config portfolio/config.toml --out new")
    yield "train from a stored forecast", run("keys", f"train {BARS} --init-from forecast --out new {quick}")
    files = within("new", "config.toml manifest.json log.jsonl test/metrics.json test/equity.parquet")
    yield "train from a stored ppo", run("keys", f"train {BARS} --init-from ppo --out new {quick}", files=files)
    line = f"backtest {PANEL} --policy portfolio --start 2021-05-10 --out backtest"
    yield "backtest over a stored one", run("network", line, files=within("backtest", tables))
    lines = ["walk-forward --resume --out regressor", "sweep --resume --out function", "train --resume --out reward"]
    yield "finished work opens without its code", run("keys", *lines)

    def registry(folder, *lines):
        return [f"registry {line} --registry {folder}" for line in lines]

    lines = registry("registry", "list", "show 1", "show 2", "log log.parquet")
    yield "registry: read", run("ledger", *lines, files=["log.parquet"])
    lines = registry("registry", "promote 2 --stage production", "rollback", "list")
    yield "registry: change", run("ledger", *lines)
    go_on = f"online {BARS} --symbol AAA --registry registry"
    lines = [f"{go_on} --end 2020-01-12T06:00", f"{go_on} --end 2020-01-15 --out paper --json"]
    yield "registry: go on", case("commands", "network", lines=lines, files=within("paper", "metrics.json"))
    yield "registry: retrain", run("keys", f"{go_on} --end 2020-01-19", *registry("registry", "show 3"))
    yield "portfolio registry: read", run("ledger", *registry("portfolio-registry", "list", "show 1"))
    lines = [f"{PAPER_PORTFOLIO} --end 2021-04-08", f"{PAPER_PORTFOLIO} --out paper --json"]
    yield "portfolio registry: go on", case("commands", "network", lines=lines, files=within("paper", "metrics.json"))

    lines = ["reconcile --registry live-registry", *registry("live-registry", "halt", "resume")]
    yield "live registry: reconcile and halt", run("network", *lines)
    yield "compare a stored backtest", run("ledger", "compare backtest portfolio")
    yield "fetched bars: backtest", run("ledger", "backtest fetched --policy buy-and-hold")
    yield "fetched bars: go on", case("fetch", "ledger", end="2024-04-15")
    lines = ["trials list --json", f"backtest {BARS} --symbol AAA --policy buy-and-hold --json"]
    yield "log of tries: go on", case("commands_in", "ledger", folder="counted", lines=lines)
    yield "log of tries: unlock", case("commands_in", "keys", folder="counted", lines=["trials unlock --json"])


def leaves(paths):
    return [path for path in paths if not any(other.startswith((f"{path}/", f"{path}[]")) for other in paths)]


def cases(stored):
    with chdir(stored):
        found = dict([*env_cases(), *backtest_cases(), *resuming_cases(), *command_cases()])
    for name, each in found.items():
        print(name, file=sys.stderr)
        inputs = each["inputs"]
        with inside_copy(stored):
            seen = getattr(probes, each["probe"])(**inputs)
            for folder in (Path.cwd(), MANUAL.parent):
                seen = json.loads(json.dumps(seen).replace(f"{folder}{os.sep}", ""))
        for number, line in enumerate(inputs.get("lines", ()), 1):
            assert seen[f"command {number}"]["status"] == 0, (line, seen)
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
    release = HERE / tradesim.__version__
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

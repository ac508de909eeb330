"""Uses tradesim as a user's program would, and returns what it saw as JSON values.

`record.py` calls these under a release's code and the tests call them under today's, so they may use only what the
manual names. Paths are relative to a copy of a release's `stored` folder.
"""

import gc
import importlib
import inspect
import io
import json
import math
import os
import runpy
import shlex
import sys
import tomllib
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import cloudpickle
import gymnasium
import numpy as np
import onnxruntime
import pandas as pd

import tradesim
import tradesim_agents
from tests.support.venues import ENVIRONMENT, Alpaca
from tests.support.venues.fetching import stock_bars
from tradesim.envs.sb3 import TradingVecEnv
from tradesim.evaluation import load_policy

BARS = "bars.csv"
PANEL = "panel.csv"  # the bars of portfolios
OWN_CODE = "own.py"
ENV_ID = "tradesim/Trading-v0"
PORTFOLIO_ID = "tradesim/Portfolio-v0"


def plain(value):
    """Floats keep only as many digits as another CPU could repeat."""
    if isinstance(value, pd.DataFrame):
        return {name: plain(column.to_numpy()) for name, column in value.items()}
    if isinstance(value, pd.Series):
        return {"index": plain(value.index[[0, -1]].to_numpy()), "values": plain(value.to_numpy())}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, float | np.floating):
        return float(f"{value:.{7 if isinstance(value, np.float32) else 11}g}") if math.isfinite(value) else None
    if value is pd.NaT or value is pd.NA:
        return None
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def key_paths(value):
    """The path of every key within it, where `[]` stands for any row of a list."""
    if isinstance(value, dict):
        return sorted(f"/{key}{rest}" for key, item in value.items() for rest in ("", *key_paths(item)))
    return sorted({f"[]{rest}" for item in value for rest in key_paths(item)}) if isinstance(value, list) else []


def command(line):
    """The exit status and stdout of `tradesim LINE`. In this process, since a new one spends seconds on imports."""
    stdout, thresholds, status = io.StringIO(), gc.get_threshold(), 0
    with (
        mock.patch.object(sys, "argv", ["tradesim", *shlex.split(line)]),
        redirect_stdout(stdout),
        redirect_stderr(io.StringIO()),
    ):
        try:
            runpy.run_module("tradesim_agents", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
        finally:
            gc.set_threshold(*thresholds)
    return status, stdout.getvalue()


def set_flags(settings):
    def spelled(value):
        return "none" if value is None else value if isinstance(value, str) else json.dumps(value)

    return " ".join(f"--set {shlex.quote(f'{name}={spelled(value)}')}" for name, value in settings.items())


def read(path):
    """A file as a user's program would parse it, or the names in a folder."""
    path = Path(path)
    if path.is_dir():
        return {name.relative_to(path).as_posix(): True for name in sorted(path.rglob("[!.]*"))}
    if path.suffix == ".parquet":
        table = pd.read_parquet(path)
        return {"columns": table, "dtypes": dict(table.dtypes.map(str))}
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return {".json": json.loads, ".toml": tomllib.loads}[path.suffix](path.read_text())


def commands(lines, files=()):
    """What each command prints, in turn, and then what the files hold."""
    seen = {}
    for number, line in enumerate(lines, 1):
        status, stdout = command(line)
        seen[f"command {number}"] = {"status": status, "stdout": [json.loads(row) for row in stdout.splitlines()]}
    return plain(seen | {path: read(path) for path in files if Path(path).exists()})


def commands_in(folder, lines):
    """What each command prints when it is run inside a folder, such as one that has a log of tries."""
    with chdir(folder):
        return commands(lines)


def fetch(end):
    """What fetching a stock up to a date prints, from a loopback venue, and what the folder then holds."""
    bars = stock_bars(80, splits={"2024-02-01": 4}, dividends={"2024-01-18": 0.5, "2024-04-02": 0.1})
    with Alpaca(bars) as venue, mock.patch.dict(os.environ, ENVIRONMENT):
        line = f"data fetch alpaca AAA --start 2024-01-01 --end {end} --out fetched --url {venue.url} --json"
        return commands([line], files=["fetched/AAA.parquet"])


def refusal(entry, settings):
    """Why a command or function refuses bars that are not there. It checks its settings first."""
    functions = {
        "load_bars": tradesim.load_bars,
        "backtest()": tradesim.backtest,
        "train()": tradesim_agents.train,
        "walk_forward()": tradesim_agents.walk_forward,
        "sweep()": lambda bars, **given: tradesim_agents.sweep(bars, **given | {"search": {"hidden": [[4], [8]]}}),
        "make": lambda bars, **given: gymnasium.make(ENV_ID, bars=bars, **given),
        "make_vec": lambda bars, **given: gymnasium.make_vec(ENV_ID, bars=bars, **given),
        "TradingVecEnv": lambda bars, **given: TradingVecEnv(bars=bars, **given),
    }
    if entry not in functions:
        return json.loads(command(f"{entry} {set_flags(settings)} --json")[1])["error"]
    try:
        functions[entry]("missing.csv", **nested(settings))
    except (tradesim.InputError, TypeError) as error:
        return str(error)


def nested(settings):
    """Return the settings as Python takes them, with a dict in place of each dotted name."""
    keywords = {}
    for name, value in settings.items():
        *groups, leaf = name.split(".")
        table = keywords
        for group in groups:
            table = table.setdefault(group, {})
        table[leaf] = value
    return keywords


def carry_out(function, bars, settings, own, **options):
    """Return the run or study that a function of `tradesim_agents` makes, with the objects that `own` names."""
    defined = runpy.run_path(OWN_CODE) if own else {}
    objects = {keyword: defined[name] for keyword, name in own.items()}
    return getattr(tradesim_agents, function)(bars, **nested(settings), **objects, **options)


def resumed(out, **call):
    """Return the result of a stored run or study, after the call that began it is made again with `resume`."""
    work = carry_out(out=out, resume=True, **call)
    seen = {"summary of the work": work.summary, "files": read(out)}
    if call["function"] != "train":
        seen["equity"] = work.equity
    elif out.startswith("stopped-"):
        seen["last update"] = read(f"{out}/log.jsonl")[-1]
    return plain(seen)


def exported(policy):
    """Return the names in a new ONNX export, and its outputs for seeded inputs."""
    command(f"export {policy} new.onnx")
    session = onnxruntime.InferenceSession("new.onnx")
    random = np.random.default_rng(0)
    inputs = {}
    for each in session.get_inputs():
        shape = [size if isinstance(size, int) else 4 for size in each.shape]
        inputs[each.name] = random.uniform(0.1, 1, shape).astype(np.float32) * random.choice(np.float32([-1, 1]), shape)
    outputs = dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))
    metadata = session.get_modelmeta().custom_metadata_map
    return plain({"inputs": list(inputs), "values": json.loads(metadata["inputs"]), "outputs": outputs})


def imported(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _study_and_fold():
    kept = Path("fold.pickle").absolute()

    def keep_fold(fold):
        kept.write_bytes(cloudpickle.dumps(fold))  # it runs in another process
        return lambda observation: 2 * int(observation[0] > 0)

    out = Path("study").absolute()  # a study reads its folder again for `equity` and `history`
    study = tradesim_agents.walk_forward(BARS, fit=keep_fold, folds=1, seeds=1, workers=1, device="cpu", out=out)
    return study, cloudpickle.loads(kept.read_bytes())


def handed_out():
    """The objects that the manual shows in use, whose classes it does not name."""
    updates = []
    run = tradesim_agents.train(BARS, out="new", steps=512, hidden=[4], device="cpu", on_update=updates.append)
    study, fold = _study_and_fold()
    return {
        "run": run,
        "study": study,
        "fold": fold,
        "portfolio_result": tradesim.backtest(BARS, "equal-weight", portfolio=True),
        "portfolio_env": gymnasium.make(PORTFOLIO_ID, bars=BARS).unwrapped,
        "portfolio_envs": gymnasium.make_vec(PORTFOLIO_ID, bars=BARS, device="cpu").unwrapped,
        "update": updates[-1],
        "policy": load_policy(run),
        "result": tradesim.backtest(BARS, run),
        "env": gymnasium.make(ENV_ID, bars=BARS).unwrapped,
        "envs": gymnasium.make_vec(ENV_ID, bars=BARS, device="cpu").unwrapped,
        "sb3_envs": TradingVecEnv(bars=BARS, device="cpu"),
    }


def describe(thing):
    """The standard classes that it is one of, and its arguments as [name, kind, default]."""
    kind = thing if isinstance(thing, type) else type(thing)
    standard = (ValueError, UserWarning, str, dict, tuple, Path, os.PathLike, pd.Series, pd.DataFrame)
    bases = (*standard, gymnasium.Env, gymnasium.vector.VectorEnv, gymnasium.Space)
    seen = {"is": [base.__name__ for base in bases if issubclass(kind, base)]}
    if callable(thing):
        with suppress(ValueError):  # an exception class has no signature
            seen["arguments"] = [
                [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
                for each in inspect.signature(thing).parameters.values()
            ]
    return seen


def member(objects, path):
    name, _, attribute = path.partition(".")
    return getattr(objects[name], attribute) if attribute else objects[name]


def bus_slots(names):
    """What each slot reads after `on_update` has set it."""
    seen = {}

    def steer(update):
        for name in names:
            update.bus[name] = value = update.bus[name]
            seen[name] = update.bus[name] == value

    tradesim_agents.train(BARS, out="steered", steps=512, hidden=[4], device="cpu", on_update=steer)
    return seen


def _space(space):
    bounds = {"low": space.low, "high": space.high} if isinstance(space, gymnasium.spaces.Box) else {"n": space.n}
    return {"dtype": str(space.dtype), "shape": space.shape, **bounds}


def _by_field(rows):
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _step_fields(step):
    *values, info = step
    names = ("observation", "reward", "terminated", "truncated")
    return dict(zip(names, values, strict=True)) | {f"info {name}": value for name, value in info.items()}


def single_env(settings, actions):
    env = gymnasium.make(ENV_ID, bars=BARS, **settings)
    resets, steps = [env.reset(seed=7)], []
    for action in np.array(actions, env.action_space.dtype):
        steps.append(_step_fields(env.step(action)))
        if steps[-1]["terminated"] or steps[-1]["truncated"]:
            resets.append(env.reset())
    spaces = {"observation_space": _space(env.observation_space), "action_space": _space(env.action_space)}
    return plain({"names": env.unwrapped.observation_names, **spaces, "resets": resets, **_by_field(steps)})


def vector_env(settings, actions, options=None, later_reward=None, portfolio=False):
    def kept(value, valid=None):
        """A copy, without the rows that its mask says hold nothing."""
        if isinstance(value, dict):
            return {name: kept(item, value.get(f"_{name}")) for name, item in value.items()}
        rows = np.asarray(value)
        return (rows if valid is None else rows[np.asarray(valid)]).copy()

    env_id, bars = (PORTFOLIO_ID, PANEL) if portfolio else (ENV_ID, BARS)
    envs = gymnasium.make_vec(env_id, num_envs=len(actions[0]), bars=bars, device="cpu", **settings)
    resets, steps = [[*map(kept, envs.reset(seed=7, options=options))]], []
    for number, action in enumerate(np.array(actions, envs.action_space.dtype)):
        if later_reward and number == len(actions) // 2:
            envs.unwrapped.set_reward(**later_reward)
        step = envs.step(action)
        steps.append(_step_fields(map(kept, step)))
        ended = steps[-1]["terminated"] | steps[-1]["truncated"]
        if ended.any() and envs.metadata["autoreset_mode"] == gymnasium.vector.AutoresetMode.DISABLED:
            resets.append([*map(kept, envs.reset(options={"reset_mask": ended}))])
    envs.close()
    return plain({"dtypes": [str(part.dtype) for part in step[:4]], "resets": resets, **_by_field(steps)})


def sb3_env(settings, actions):
    envs = TradingVecEnv(num_envs=len(actions[0]), bars=BARS, device="cpu", **settings)
    envs.seed(7)
    return plain({"reset": envs.reset(), "steps": [envs.step(np.array(action)) for action in actions]})


def backtest(policy, settings, tables=(), bars=BARS):
    bars = tradesim.load_bars(bars)
    if policy == "an array":
        policy = np.sign(bars["feature_signal"].to_numpy())
    elif policy == "a table":
        policy = bars.pivot(index="timestamp", columns="symbol", values="feature_signal")
    elif policy == "a function":
        policy = lambda observation: 2 * int(observation[0] > 0)  # noqa: E731
    result = tradesim.backtest(bars, policy, **settings)
    return plain({name: getattr(result, name) for name in ("metrics", "equity", *tables)})


def policy_in_env(path, steps):
    """A saved policy as a function, in an env made from its own settings."""
    policy = load_policy(path)
    envs = gymnasium.make_vec(ENV_ID, num_envs=2, bars=BARS, device="cpu", **policy.env_settings)
    observations, actions = envs.reset(seed=7)[0], []
    for _ in range(steps):
        actions.append(policy(observations))
        observations, *_, info = envs.step(actions[-1])
    seen = {"env_settings": policy.env_settings, "actions": actions, "equity": info["equity"]}
    return plain(seen | {"last observations": observations, "one action": policy(observations[0])})


def bars_read(settings):
    bars = tradesim.load_bars(BARS, **settings)
    return plain({"rows": len(bars), "dtypes": dict(bars.dtypes.map(str)), "ends": bars.iloc[[0, -1]]})

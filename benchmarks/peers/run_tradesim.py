"""tradesim's side of each comparison, through its public API."""

import contextlib
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import workloads as w

import tradesim
import tradesim_agents

ENV = "tradesim/Trading-v0"
PLAIN = {"forecast.mode": "off"}
warnings.simplefilter("ignore", tradesim.Notice)


def step(bars, envs, rows=w.ENV_BARS, device="cpu"):
    output = "torch" if device == "cuda" else "numpy"
    vector = gymnasium.make_vec(ENV, envs, bars=w.read(bars, rows), device=device, output=output, copy=False)
    vector.reset(seed=0)
    actions = np.random.default_rng(0).integers(3, size=(61, envs))
    if device == "cuda":
        import torch

        actions = torch.from_numpy(actions).cuda()

    def work():
        for row in actions:
            equity = vector.step(row)[4]["equity"]
        return float(equity[0])  # on a GPU, this waits for the steps

    return {"rate": w.median_rate(work, len(actions) * envs)}


def step_legs(bars, envs, portfolio):
    """Legs a second, of a panel's portfolios or of as many envs of its single symbols. Every leg trades at random."""
    table = w.read(bars).drop(columns="feature_signal")
    legs = envs * table["symbol"].nunique()
    name, count = ("tradesim/Portfolio-v0", envs) if portfolio else (ENV, legs)
    vector = gymnasium.make_vec(name, count, bars=table, device="cpu", copy=False)
    vector.reset(seed=0)
    actions = [vector.action_space.sample() for _ in range(61)]
    return {"rate": w.median_rate(lambda: [vector.step(row) for row in actions], len(actions) * legs)}


def verdict(bars):
    """Return the least time of three that the verdict takes, on a backtest that follows the planted signal."""
    table = tradesim.load_bars(bars)
    targets = np.sign(table["feature_signal"].to_numpy())
    times = []
    for _ in range(3):
        result = tradesim.backtest(table, targets, fee_bps=0)
        start = time.perf_counter()
        word = result.verdict
        times.append(time.perf_counter() - start)
    return {"seconds": min(times), "verdict": word}


def single(bars):
    return {"rate": w.single_env_rate(gymnasium.make(ENV, bars=w.read(bars, w.ENV_BARS)))}


def train(bars, settings):
    """From the end of the first update to the end of the last, with validation, logs and checkpoints."""
    marks = []
    with tempfile.TemporaryDirectory() as out:
        tradesim_agents.train(
            w.read(bars, w.ENV_BARS),
            out=out,
            device="cpu",
            on_update=lambda update: marks.append((update.log["step"], time.perf_counter(), update.log)),
            **settings,
        )
    cut_short = sum(log.get("stopped_early", 0) for *_, log in marks) / len(marks)
    return {"rate": (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1]), "stopped_early": cut_short}


def fit_forecast(bars):
    """Bars a second, from the call of `train` until the forecast's rule is saved. Reading and checking them counts."""
    table, settings = w.read(bars), {"algo": "forecast", "device": "cpu", "fee_bps": 3, "split.test": 0.002}

    def stop(update):
        raise StopIteration

    def seconds_to_fit(rows):
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as out, contextlib.suppress(StopIteration):
            tradesim_agents.train(table.iloc[:rows], out=out, on_update=stop, **settings)
        return time.perf_counter() - began

    seconds_to_fit(50_000)  # loads the kernels
    return {"rate": len(table) / seconds_to_fit(None)}


def train_portfolio(bars):
    """Bars a second of a whole run that trains a portfolio's forecast, with its test, verdict and report."""
    table, settings = w.read(bars), {"algo": "forecast", "portfolio": True, "device": "cpu"}
    few_symbols = table[table["symbol"].isin(table["symbol"].unique()[:20])]
    with tempfile.TemporaryDirectory() as out:
        tradesim_agents.train(few_symbols, out=out, **settings)  # loads the kernels
        began = time.perf_counter()
        run = tradesim_agents.train(table, out=out, overwrite=True, **settings)
        return {"rate": len(table) / (time.perf_counter() - began), "sharpe": run.metrics["sharpe"]}


def column(bars):
    table = w.read(bars)

    def work():
        return tradesim.backtest(table, policy="column:target", sizing="units", cash=w.CASH).equity

    return {"rate": w.median_rate(work, len(table)), "equity": float(work().iloc[-1])}


def weights(bars):
    table, wanted = w.panel(bars)

    def work():
        return tradesim.backtest(table, wanted, portfolio=True, cash=w.CASH).equity

    return {"rate": w.median_rate(work, len(table)), "weights_equity": float(work().iloc[-1])}


def busy_policy(bars, out):
    """For 0.1.0 to train. Without fees or a hold bias it trades often, which is the more work for a backtest."""
    busy = {"fee_bps": 0, "ppo.hold_bias": 0, "reward.v6": 0, "validations": 1}
    tradesim_agents.train(w.read(bars, w.ENV_BARS), out=out, steps=100_000, device="cpu", **busy)


def policy(bars, run, rows=None):
    table = w.read(bars, rows)

    def work():
        return tradesim.backtest(table, policy=run, fee_bps=0.1).metrics

    return {"rate": w.median_rate(work, len(table), rounds=3), "trades": work()["trades"]}


def teach(bars, fresh, goal_bps, seed, forecast):
    """Return the seconds until the run's saved policy earns `goal_bps` on fresh bars. Judging is not timed.

    With a forecast, the time runs from the call to `train`, and the policy may be the forecast's rule, at 0 steps.
    Without one, only the updates and validations are timed.
    """
    table, unseen, settings = w.read(bars), w.read(fresh), {"device": "cpu", "seed": seed, "forecast.mode": forecast}

    def earns_goal():
        equity = tradesim.backtest(unseen, policy=out).equity
        return 1e4 * np.log(equity.iloc[-1] / equity.iloc[0]) / len(equity) >= goal_bps

    def judge(update):
        nonlocal before
        log = update.log
        before = before or time.time() - began - log["seconds"]
        if log["update"] == 1 and forecast != "off" and earns_goal():  # the forecast's rule, saved before any update
            raise StopIteration(Path(out, "policy.safetensors").stat().st_mtime - began, 0)
        if "validation_return" in log and earns_goal():
            raise StopIteration(log["seconds"] + before * (forecast != "off"), log["step"])

    with tempfile.TemporaryDirectory() as out:
        tradesim_agents.train(table.iloc[:5000], out=out, steps=100_000, num_envs=768, **settings)  # loads the kernels
        before, began = 0.0, time.time()
        try:
            tradesim_agents.train(table, out=out, overwrite=True, on_update=judge, **settings)
        except StopIteration as reached:
            return dict(zip(("seconds", "steps"), reached.args, strict=True))
    return {"seconds": float("inf")}


if __name__ == "__main__":
    w.serve(
        step,
        step_legs,
        verdict,
        single,
        train,
        fit_forecast,
        train_portfolio,
        column,
        weights,
        busy_policy,
        policy,
        teach,
    )

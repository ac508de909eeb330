"""`reward_fn`. Each function compiles a kernel, so there are few of them."""

import json
import math
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tradesim
import tradesim_agents
from tests.support import commands
from tests.support.bars import make_envs, random_bars
from tests.support.panels import ragged, wide
from tradesim import InputError
from tradesim.market.synthetic import planted_signal
from tradesim.usercode import Code
from tradesim_agents.experiments.audit import check_reward
from tradesim_agents.training.settings import TrainSettings

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS, SCALE = random_bars(), 10


def in_moves(step, scale=SCALE):
    return scale * step.bar_return / step.volatility


def pnl(step):
    return in_moves(step), 0


def pnl_by_tanh(step):
    return 100 * math.tanh(in_moves(step) / 100)


@pytest.mark.slow
@pytest.mark.parametrize("function", [pnl, pnl_by_tanh])
def test_a_function_that_restates_the_pnl_term_gives_the_same_rewards(function):
    market = {"bars": BARS, "positions": (-8, 0, 1)}
    theirs, ours = make_envs(8, reward={"pnl": 1}, **market), make_envs(8, reward_fn=function, **market)
    for envs in (theirs, ours):
        envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(3, size=(300, 8)):
        assert_allclose(ours.step(actions)[1], theirs.step(actions)[1], atol=1e-9)


@pytest.mark.slow
def test_a_step_of_a_portfolio_holds_what_its_names_say():
    def told(step):
        return step.bar_return + 10 * step.market_return + 100 * step.costs + step.turnover + step.position

    bars = ragged(80).query("symbol in ['A', 'D']")
    bars = bars.assign(symbol=bars["symbol"].astype(str), volume=1.0)
    result = tradesim.backtest(bars, {"A": 0.6, "D": -0.3}, portfolio=True, reward={"v6": 0}, reward_fn=told)
    equity, fills = result.equity, result.fills
    traded = (fills["units"] * fills["price"]).abs().groupby(fills["timestamp"]).sum() / equity.shift()
    expected = (
        equity.pct_change() + 10 * wide(bars).pct_change().mean(axis=1) + 1.05 * traded + result.weights.sum(axis=1)
    )
    assert_allclose(result.rewards, expected.iloc[1:], atol=1e-9)


@pytest.mark.slow
def test_a_step_of_one_symbol_holds_what_its_names_say():
    def told(step):
        return (
            step.drawdown + 3 * step.worst_drawdown + step.holding_time + 7 * step.done + step.exposure * step.position
        )

    result = tradesim.backtest(BARS, np.full(200, -0.5), reward={"v6": 0}, reward_fn=told)
    equity, units = result.equity.to_numpy(), result.fills["units"].iloc[0]
    depth, bars = 1 - equity / np.maximum.accumulate(equity), np.arange(200)
    exposure = abs(units) * BARS["close"] / np.roll(equity, 1)
    expected = depth + 3 * np.maximum.accumulate(depth) + bars + 7 * (bars == 199) - 0.5 * exposure
    assert_allclose(result.rewards, expected[1:], atol=1e-9)


def misspelt(step):
    return step.bar_retrun


def allocates(step):
    half = step.costs / 2
    return np.full(3, half).sum()


def sometimes_nothing(step):
    if step.costs > 0:
        return 1.0


def logarithm(step):
    doubled = 2 * step.bar_return
    growth = math.log(doubled)
    return growth + 1


def refuses(step):
    if step.costs > 1:
        raise ValueError("too dear")
    return step.bar_return


def looks_up(step):
    return (1.0, 2.0)[2 * int(step.bar_return < -0.03)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (misspelt, r"line \d+ of test_custom_reward.py: return step.bar_retrun\n.*Did you mean 'bar_return'"),
        (allocates, r"cannot compile reward_fn allocates, at line \d+ .*: return np.full"),
        (sometimes_nothing, "must always return a number"),
        (logarithm, r"returned NaN, from line \d+ .*: growth = math.log.*\n.*bar_return = "),
        (refuses, r"cannot raise or assert.* at line \d+ .*: raise ValueError.*\nReturn math.nan"),
        ("rewards.py:mine", "give a plain function"),
    ],
)
def test_a_bad_function_gets_a_short_error_that_names_its_line(function, message):
    def step():
        envs = make_envs(4, BARS, reward_fn=function)
        envs.reset(seed=0)
        envs.step(np.ones(4, int))

    with pytest.raises(InputError, match=message) as refusal:
        step()
    assert len(str(refusal.value)) < 300


@pytest.mark.slow
def test_an_exception_on_any_thread_stops_a_step_and_a_rollout(tmp_path):
    bars, message = planted_signal(3000, 0, seed=1, volatility=0.01), r"raised IndexError.* line \d+ .*: return \(1.0"
    envs = make_envs(2048, bars, reward_fn=looks_up)
    envs.reset(seed=0)
    with pytest.raises(InputError, match=message):
        [envs.step(np.repeat([1, 2], 1024)) for _ in range(50)]  # the first thread's envs stay flat
    with pytest.raises(InputError, match=message):
        tradesim_agents.train(bars, reward_fn=looks_up, forecast={"mode": "off"}, steps=20_000, out=tmp_path)


def test_a_function_is_known_by_its_code_and_the_values_that_it_reads():
    def scaled(by):
        return lambda step: by * in_moves(step)

    assert Code.of(scaled(2)) == Code.of(scaled(2)) != Code.of(scaled(3))


@pytest.mark.slow
def test_the_audit_finds_a_function_that_pays_for_holding():
    check = check_reward(TrainSettings.parse({"reward_fn": lambda step: step.holding_time / 10}))
    assert not check.passed
    assert "the script 'always" in check.finding
    assert "Your reward_fn pays it" in check.advice


@pytest.mark.slow
def test_an_agent_learns_from_it_and_its_folder_never_runs_it(tmp_path):
    planted_signal(3000, 0, seed=0).to_parquet(tmp_path / "bars.parquet")
    (source := tmp_path / "mine.py").write_text("def short(step): return -step.position")
    flags = ["--set", "reward.v6=0", "--set", "reward.pnl=0", "--set", "forecast.mode=off", "--steps", 60_000]
    done = commands.tradesim(
        "train", "bars.parquet", "--reward-fn", "mine.py:short", *flags, "--out", "run", "--json", cwd=tmp_path
    )
    log = (tmp_path / "run" / "log.jsonl").read_text().splitlines()
    assert json.loads(log[-1])["reward"] > 0.8, done.stderr

    source.write_text("raise SystemExit")
    assert tradesim.backtest(tmp_path / "bars.parquet", tmp_path / "run").metrics["bars"]
    with pytest.raises(InputError, match=r"reward_fn = short#.*never stored"):
        tradesim_agents.train(tmp_path / "bars.parquet", init_from=tmp_path / "run", out=tmp_path / "next")
    with pytest.raises(InputError, match="direct learns from no reward"):
        tradesim_agents.train(algo="direct", reward_fn=pnl)


def test_its_fingerprint_follows_nested_code_and_the_attributes_that_it_reads():
    def fingerprints(source):
        scope = {"params": ModuleType("params"), "config": SimpleNamespace()}
        exec(source, scope)
        for value in (1.0, 2.0):
            scope["LEVEL"] = scope["params"].weight = scope["config"].rate = value
            yield Code.of(scope["mine"])

    for body in ("lambda: LEVEL", "params.weight", "config.rate"):
        assert len(set(fingerprints(f"def mine(step): return {body}"))) == 2

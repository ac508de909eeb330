"""The engine against the plain-Python ledger, on random bars under random mixtures of rules."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tradesim
from tests.support import reference
from tests.support.bars import EVERY_RULE, WARM_UP, make_envs, random_bars, repriced, with_broker_columns, with_halts

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

BARS = 40
CHOICES = {
    "fee_bps": (0, 40),
    "fee_per_unit": (0.01, 0.3),
    "fee_fixed": (1, 900),
    "spread_bps": (3, 80),
    "slippage_bps": (2, 300),
    "impact_bps": (15, 900),
    "borrow_bps_per_day": (2, 90),
    "interest_bps_per_day": (3, 70),
    "multiplier": (0.1, 5),
    "lot_size": (0.1, 25),
    "tick_size": (0.01, 0.25),
    "no_trade_band": (0.25, 0.5),
    "maintenance_margin": (0.02, 0.11),
    "stop_loss": (0.01, 0.08),
    "take_profit": (0.015, 0.1),
    "trailing_stop": (0.02, 0.07),
    "max_drawdown": (0.05, 0.5),
    "vol_target": (0.1, 1.5),
    "max_leverage": (0.8, 3),
    "loss_aversion": (0.7, 3),
    "cash": (2_000, 1e6),
}


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def scenario(seed, names):
    """Uneven times, missing volume, gaps and leverage, with these rules on."""
    random = np.random.default_rng(seed)
    bars = random_bars(BARS, seed, volatility=random.choice([0.003, 0.02, 0.06]))
    bars["timestamp"] += pd.to_timedelta(random.choice([0, 0, 0, 23, 71], BARS).cumsum(), "h")
    bars.loc[random.random(BARS) < 0.15, "volume"] = 0
    rules = {name: float(random.choice(CHOICES[name])) for name in names if name in CHOICES}
    rules["reward"] = {name: float(random.choice([0, 1, 2.5])) for name in ("pnl", "drawdown", "ruin")}
    targets = np.repeat(random.choice([-8, -2, -1, -0.5, 0, 0.25, 0.5, 1, 3, 8], BARS), random.integers(1, 5, BARS))
    if "columns" in names:
        bars = with_broker_columns(bars, seed)
    if "units" in names or "negative" in names:
        rules["sizing"], targets = "units", targets * 80
        rules.pop("vol_target", None)
    if "vol_target" in rules and rules.get("maintenance_margin", 0) > 0.1:
        rules.setdefault("max_leverage", 9)
    if "negative" in names:
        bars = repriced(bars, shift=-random.choice([100.0, 200.0]))
    return bars, targets[:BARS], rules


NAMES = [*CHOICES, "columns", "units", "negative"]
SEEDS = st.integers(0, 2**32)
MIXTURES = st.tuples(*[st.booleans()] * len(NAMES)).map(
    lambda on: [name for name, yes in zip(NAMES, on, strict=True) if yes]
)


def check(bars, targets, rules):
    result = tradesim.backtest(bars, targets, **rules)
    expected = reference.play(bars.to_dict("records"), targets, **rules)
    ended = len(expected.equity)
    assert_allclose(result.equity, expected.equity + expected.equity[-1:] * (BARS - ended), rtol=1e-9, atol=1e-6)
    assert_allclose(result.rewards, expected.rewards + [0] * (BARS - ended), atol=1e-6)
    assert_allclose(result.history["units"][:ended], expected.held, rtol=1e-9)
    fills = result.fills
    assert list(fills["timestamp"]) == [bars["timestamp"][fill.bar] for fill in expected.account.fills]
    for name in ("units", "price", "fee"):
        assert_allclose(fills[name], [getattr(fill, name) for fill in expected.account.fills], rtol=1e-8, atol=1e-8)
    assert list(fills["reason"]) == [fill.reason for fill in expected.account.fills]
    assert result.metrics["shortfall"] == pytest.approx(expected.account.shortfall, abs=1e-5)
    costs = expected.account.trading_costs + expected.account.financing
    assert result.metrics["costs"] == pytest.approx(costs, abs=1e-5)
    return result


@pytest.mark.parametrize("name", NAMES)
@examples(6)
@given(SEEDS)
def test_each_rule_alone(name, seed):
    check(*scenario(seed, [name]))


@pytest.mark.slow
@examples(150)
@given(SEEDS, MIXTURES)
def test_mixtures_of_rules(seed, names):
    check(*scenario(seed, names))


@pytest.mark.parametrize("seed", range(30))
def test_mixtures_of_rules_with_halts(seed):
    random = np.random.default_rng(seed)
    names = [name for name in NAMES if random.random() < 0.4 and name not in ("fee_fixed", "slippage_bps")]
    bars, targets, rules = scenario(seed, names)
    check(with_halts(bars, np.r_[False, random.random(BARS - 1) < 0.3]), targets, rules)


@pytest.mark.slow
@examples(80)
@given(SEEDS, MIXTURES)
def test_the_books_balance(seed, names):
    bars, targets, rules = scenario(seed, names)
    result = tradesim.backtest(bars, targets, **rules)
    fills = result.fills
    trades = result.trades
    metrics = result.metrics
    size = rules.get("multiplier", 1)
    gain = metrics["final_equity"] - result.equity.iloc[0]
    traded = fills["units"].sum() * bars["close"].iloc[-1] - fills["units"] @ fills["price"]
    assert size * traded - metrics["fees"] - metrics["financing"] + metrics["shortfall"] == pytest.approx(
        gain, abs=1e-5
    )
    assert trades["pnl"].sum() == pytest.approx(gain, abs=1e-5)
    assert trades["costs"].sum() == pytest.approx(metrics["costs"], abs=1e-5)
    assert (result.equity >= 0).all()


@pytest.mark.slow
@examples(10)
@given(SEEDS)
def test_env_episodes_from_random_bars_with_every_rule_on(seed):
    bars = with_broker_columns(random_bars(WARM_UP + 60, seed)).assign(feature_row=np.arange(WARM_UP + 60))
    envs = make_envs(3, bars, episode_bars=15, autoreset_mode="SameStep", **EVERY_RULE)
    records = bars.to_dict("records")
    row = envs.observation_names.index("feature_row")
    observed, _ = envs.reset(seed=seed)
    ledgers = [reference.Ledger(records, EVERY_RULE, int(start)) for start in observed[:, row]]
    for actions in np.random.default_rng(seed).integers(5, size=(20, 3)).repeat(2, axis=0):
        observed, rewards, terminated, truncated, info = envs.step(actions)
        for env, ledger in enumerate(ledgers):
            last = len(ledger.rewards) == 14 or ledger.leg.t == len(records) - 2
            ledger.step(EVERY_RULE["positions"][actions[env]], last)
            assert (terminated[env], truncated[env]) == (ledger.terminated, last and not ledger.terminated)
            marked = info["final_info"] if last or ledger.terminated else info
            assert (marked["equity"][env], marked["position"][env]) == pytest.approx((ledger.equity[-1], ledger.target))
            assert rewards[env] == pytest.approx(ledger.rewards[-1], abs=1e-6)
            if last or ledger.terminated:
                ledgers[env] = reference.Ledger(records, EVERY_RULE, int(observed[env, row]))

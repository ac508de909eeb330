"""`tradesim/Portfolio-v0`."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.bars import WARM_UP, make_envs, random_bars, several
from tests.support.panels import ENV_ID, portfolio, ragged, random_network, wide
from tradesim import InputError
from tradesim.market.synthetic import relative_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = ragged()
WHOLE = {"random_start": False, "episode_bars": 1000}


def make(count=3, bars=BARS, **settings):
    return gymnasium.make_vec(ENV_ID, count, bars=bars, device="cpu", **settings)


def watch(bars, steps, **settings):
    env = gymnasium.make(ENV_ID, bars=bars, **WHOLE | settings).unwrapped
    weights = np.full(len(env.symbols), 0.1)
    seen = np.array([env.reset(seed=0)[0], *(env.step(weights)[0] for _ in range(steps))])
    return dict(zip(env.observation_names, seen.transpose(2, 0, 1), strict=True))


@pytest.mark.filterwarnings("error::UserWarning", "ignore::tradesim.Notice")
def test_it_passes_gymnasiums_checker():
    check_env(gymnasium.make(ENV_ID, bars=BARS, rebalance="1w").unwrapped)


def test_it_trades_as_a_backtest_does():
    policy = random_network(BARS, rebalance=3, window=2, max_gross=2)
    env = gymnasium.make(ENV_ID, bars=BARS, **policy.env_settings | WHOLE)
    expected = portfolio(BARS, policy)
    observation = env.reset(seed=0)[0]
    steps = []
    for _ in expected.rewards:
        assert observation in env.observation_space
        observation, reward, _, truncated, info = env.step(policy(observation))
        steps.append([reward, info["equity"], *info["position"]])
    assert truncated
    assert_allclose(steps, np.c_[expected.rewards, expected.equity[1:], expected.weights[1:]], atol=1e-9)


def test_no_observation_tells_that_a_bar_will_be_missing():
    whole = several(**{name: random_bars(100, seed, every="D") for seed, name in enumerate("ABC")})
    day = whole["timestamp"].rank(method="dense") - 1
    for missing in (day == WARM_UP + 11, day > WARM_UP + 10):
        ours, theirs = (watch(bars, 11, rebalance="1w") for bars in (whole, whole[~missing | (whole["symbol"] != "B")]))
        for name in ours:
            assert_array_equal(ours[name][:11], theirs[name][:11])
        assert ours["return_1"][11, 1] != theirs["return_1"][11, 1]


def test_features_compare_the_symbols_that_are_listed():
    bars = relative_signal(4, 100, 0, seed=0).drop(index=range(300, 320))
    seen = watch(bars, 30, features=["rank_feature_signal", "relative_feature_signal"])
    feature = wide(bars, "feature_signal").iloc[WARM_UP:][:31].copy()
    feature.iloc[:20, 3] = np.nan
    ranks = (2 * feature.rank(axis=1) - 1).div(feature.count(axis=1), axis=0) - 1
    assert_allclose(seen["rank_feature_signal"], ranks.fillna(0), atol=1e-6)
    assert_allclose(seen["relative_feature_signal"], feature.sub(feature.mean(axis=1), axis=0).fillna(0), atol=1e-5)
    assert_array_equal(seen["listed"], feature.notna())
    assert_allclose(seen["position"][-1], 0.4, rtol=0.1)  # in equal shares


def test_the_legs_rewards_add_up_to_the_accounts():
    envs = make(reward={"v6": 1}, episode_bars=9)
    envs.reset(seed=0)
    paid = 0
    for _ in range(30):
        _, rewards, *_, info = envs.step(envs.action_space.sample())
        assert_allclose(info["leg_reward"].sum(axis=1), rewards, atol=1e-9)
        paid += rewards.any()
    assert paid > 10


def test_an_env_does_not_depend_on_its_batch_and_survives_a_copy():
    many = make(700, episode_bars=5, autoreset_mode="SameStep")
    few = make(2, episode_bars=5, autoreset_mode="SameStep")
    assert_array_equal(many.reset(seed=3)[0][:2], few.reset(seed=3)[0])
    for _ in range(12):
        actions = many.action_space.sample()
        few = copy.deepcopy(few)
        ours = many.step(actions)
        theirs = few.step(actions[:2])
        assert_array_equal(ours[0][:2], theirs[0])
        assert_array_equal(ours[1][:2], theirs[1])
        if ours[3][0]:
            assert ours[4]["final_info"]["position"][0].any()
            assert not ours[4]["position"][0].any()


def test_bad_input_is_named_and_moves_nothing():
    envs = make(**WHOLE)
    weights = np.zeros((3, 5))
    envs.reset(seed=0)
    weights[1, 2] = np.inf
    with pytest.raises(InputError, match="Env 1 got the weight inf for C at 2020-03-05"):
        envs.step(weights)
    with pytest.raises(InputError, match=r"shape \(3, 5\)"):
        envs.step(np.zeros(3))
    assert envs.step(np.full((3, 5), np.nan))[4]["equity"].tolist() == [10_000] * 3
    with pytest.raises(InputError, match="2,000,000 envs × 5 symbols is past the limit"):
        make(2_000_000)
    with pytest.raises(InputError, match="make tradesim/Portfolio-v0"):
        make_envs(portfolio=True)


@pytest.mark.slow
def test_stable_baselines3_learns_on_it():
    sb3 = pytest.importorskip("stable_baselines3")
    from tradesim.envs.sb3 import TradingVecEnv

    settings = {"features": ["relative_feature_signal"], "fee_bps": 0, "reward": {"v6": 0, "pnl": 1}}
    envs = TradingVecEnv(64, relative_signal(3, 2000, 0.8, seed=0), portfolio=True, episode_bars=40, **settings)
    model = sb3.PPO("MlpPolicy", envs, n_steps=32, batch_size=512, gamma=0, learning_rate=3e-3, seed=0).learn(12_000)
    fresh = relative_signal(3, 400, 0.8, seed=1)
    assert portfolio(fresh, lambda rows: model.predict(rows, deterministic=True)[0], **settings).metrics["sharpe"] > 5


def test_an_account_worn_down_to_almost_nothing_credits_its_flat_legs_with_nothing():
    envs = make(cash=5e-324)
    envs.reset(seed=0)
    _, reward, _, _, info = envs.step(np.zeros(envs.action_space.shape))
    assert_array_equal(reward, 0)
    assert_array_equal(info["leg_reward"], 0)

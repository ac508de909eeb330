"""The Stable-Baselines3 adapter."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.bars import ENV_ID, WARM_UP, bars_of, make_envs, random_bars
from tradesim import InputError, Notice

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.vec_env import VecMonitor  # noqa: E402

from tradesim.envs.sb3 import TradingVecEnv  # noqa: E402


def test_an_episode_ends_as_stable_baselines_expects():
    adapted = TradingVecEnv(4, random_bars(), episode_bars=2, device="cpu")
    native = make_envs(episode_bars=2)
    adapted.seed(7)
    assert_array_equal(adapted.reset(), native.reset(seed=7)[0])
    for step in range(2):
        observations, rewards, done, infos = adapted.step(np.full(4, 2))
        last, expected, _, _, info = native.step(np.full(4, 2))
        assert list(done) == [step == 1] * 4
        assert_array_equal(rewards, np.float32(expected))
        assert [own["equity"] for own in infos] == list(info["equity"])
    assert_array_equal([own["terminal_observation"] for own in infos], last)
    assert all(own["TimeLimit.truncated"] for own in infos)
    assert_array_equal(observations, native.step(np.full(4, 2))[0])


def test_ruin_is_not_a_time_limit():
    bars = bars_of(*[100] * (WARM_UP + 1), (100, 100, 50, 50), 50)
    envs = TradingVecEnv(1, bars, positions=(0, 3), random_start=False, device="cpu")
    envs.reset()
    _, _, done, (info,) = envs.step(np.array([1]))
    assert (done[0], info["TimeLimit.truncated"], info["equity"]) == (True, False, 0)


def test_a_method_applies_to_the_whole_batch():
    envs = TradingVecEnv(2, random_bars(), device="cpu")
    envs.reset()
    envs.env_method("set_reward", pnl=1)
    assert envs.step(np.array([2, 2]))[1].all()
    with pytest.raises(ValueError, match="one batch"):
        envs.env_method("set_reward", pnl=2, indices=[0])


@pytest.mark.slow
@pytest.mark.parametrize("action_type", ["discrete", "continuous"])
def test_ppo_learns_to_buy_a_rising_market(action_type):
    bars = bars_of(*[(price, price * 1.01, price, price * 1.01) for price in 1.01 ** np.arange(200)])
    settings = {"episode_bars": 8, "reward": {"v6": 0, "pnl": 0.1}, "action_type": action_type, "device": "cpu"}
    envs = VecMonitor(TradingVecEnv(32, bars, **settings))
    model = sb3.PPO("MlpPolicy", envs, n_steps=16, batch_size=256, learning_rate=3e-3, gamma=0.5, seed=0, device="cpu")
    model.learn(2_048)
    actions, _ = model.predict(envs.reset(), deterministic=True)
    assert (actions == 2).all() if action_type == "discrete" else (actions > 0.3).all()
    assert max(episode["l"] for episode in model.ep_info_buffer) == 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_stable_baselines_makes_the_env_from_its_id():
    from stable_baselines3.common.env_util import make_vec_env

    assert make_vec_env(ENV_ID, 2).reset().shape == (2, 19)
    assert sb3.PPO("MlpPolicy", ENV_ID, n_steps=64, n_epochs=1, device="cpu").learn(64).num_timesteps == 64


def test_options_reach_the_next_reset_only():
    envs = TradingVecEnv(64, random_bars(400), episode_bars=8, random_start=False, device="cpu")
    envs.set_options({"stagger": True})
    for staggered in (True, False):
        envs.reset()
        assert envs.step(np.ones(64))[2].any() == staggered
    envs.set_options([{"stagger": env == 0} for env in range(64)])
    with pytest.raises(InputError, match="same options"):
        envs.reset()


def test_observations_are_always_safe_to_keep():
    with pytest.warns(Notice, match="copy=False is ignored"):
        envs = TradingVecEnv(2, random_bars(), copy=False, device="cpu")
    assert not np.shares_memory(envs.reset(), envs.step(np.ones(2))[0])

"""The native vector envs, beside Gymnasium's and Stable-Baselines3's own wrappers of single envs."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_array_equal, assert_equal

from tests.support.bars import make_envs, random_bars, several
from tradesim import InputError

BARS = several(A=random_bars(volatility=0.1), B=random_bars(seed=1, volatility=0.1))
KINDS = {"Trading": {"positions": (-10, 0, 10)}, "Portfolio": {}}
SEEDS = [0, 1, 2, 3]


def single(kind, **settings):
    return gymnasium.make(f"tradesim:tradesim/{kind}-v0", bars=BARS, episode_bars=3, **KINDS[kind], **settings)


def native_and_sync(kind, mode):
    settings = {"bars": BARS, "episode_bars": 3, "autoreset_mode": mode, "device": "cpu"} | KINDS[kind]
    native = gymnasium.make_vec(f"tradesim:tradesim/{kind}-v0", 4, **settings)
    sync = SyncVectorEnv([partial(single, kind)] * 4, autoreset_mode=mode)
    assert_equal(native.reset(seed=SEEDS)[0], sync.reset(seed=SEEDS)[0])
    native.action_space.seed(0)
    return native, sync


@pytest.mark.parametrize("kind", KINDS)
def test_final_info_is_the_whole_info_of_an_episodes_last_step(kind):
    native, sync = native_and_sync(kind, "SameStep")
    unpaid = 0
    for _ in range(30):
        actions = native.action_space.sample()
        ours = native.step(actions)[4]
        theirs = sync.step(actions)[4]
        if (ended := ours["_final_info"]).any():
            assert ours["final_info"].keys() == theirs["final_info"].keys()
            for name, values in theirs["final_info"].items():
                assert_array_equal(ours["final_info"][name][ended], values[ended])
            unpaid += ours["final_info"]["shortfall"].sum()
    assert unpaid or kind == "Portfolio"


@pytest.mark.parametrize(("kind", "placeholder"), [("Trading", -1), ("Portfolio", np.inf)])
def test_the_action_of_an_env_that_is_restarting_is_ignored(kind, placeholder):
    native, sync = native_and_sync(kind, "NextStep")
    ended = np.zeros(4, bool)
    for _ in range(9):
        actions = native.action_space.sample()
        actions[ended] = placeholder
        ours = native.step(actions)
        theirs = sync.step(actions)
        assert_equal(ours[:4], theirs[:4])
        ended = ours[2] | ours[3]


@pytest.mark.parametrize("kind", KINDS)
def test_stable_baselines_sees_what_its_own_vector_env_shows(kind):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    from tradesim.envs.sb3 import TradingVecEnv

    settings = {"episode_bars": 3, "portfolio": kind == "Portfolio", "device": "cpu"} | KINDS[kind]
    ours = TradingVecEnv(1, BARS, **settings)
    theirs = vec_env.DummyVecEnv([partial(single, kind)])
    for envs in (ours, theirs):
        envs.seed(0)
        envs.reset()
    for name in ("action_space", "observation_space", "render_mode"):
        assert ours.get_attr(name) == theirs.get_attr(name)
    assert_equal(ours.reset_infos, theirs.reset_infos)

    ours.action_space.seed(0)
    ours.reset_infos = [{}]
    theirs.reset_infos = [{}]
    for _ in range(30):
        actions = np.array([ours.action_space.sample()])
        assert_equal(ours.step(actions), theirs.step(actions))
        assert_equal(ours.reset_infos, theirs.reset_infos)


@pytest.mark.parametrize(
    "given",
    [{"num_envs": True}, {"first_env": True}, {"first_env": -1}, {"copy": "never"}, {"max_episode_steps": True}],
)
def test_an_option_of_the_wrong_type_is_refused(given):
    with pytest.raises(InputError, match=r"Bad setting (num_envs|first_env|copy|episode_bars) = "):
        make_envs(**given)


def test_a_boolean_is_no_seed():
    for env in (make_envs(), single("Trading")):
        with pytest.raises(InputError, match="Bad seed True"):
            env.reset(seed=True)

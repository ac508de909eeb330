"""What other libraries expect of Gymnasium's own envs."""

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_array_equal

from tests.support.bars import make_env, make_envs
from tradesim import InputError


def test_a_list_gives_each_env_the_episodes_of_a_single_env_with_that_seed():
    envs = make_envs(3)
    seeds = [5, 9, 5]
    assert_array_equal(envs.reset(seed=seeds)[0], [make_env().reset(seed=seed)[0] for seed in seeds])
    assert_array_equal(envs.reset(seed=[None, 9, None])[0][1], make_env().reset(seed=9)[0])
    for seed in ([1, 2], [1, 2, -3], 1.5):
        with pytest.raises(InputError, match="Bad seed"):
            envs.reset(seed=seed)


def test_max_episode_steps_cuts_episodes_short():
    envs = make_envs(2, max_episode_steps=3, random_start=False)
    envs.reset(seed=0)
    assert [envs.step(np.ones(2))[3][0] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("make", [make_env, make_envs])
def test_an_unknown_reset_option_is_refused(make):
    with pytest.raises(InputError, match=r"no option 'staggered'. Did you mean 'stagger'"):
        make().reset(options={"staggered": True})


def test_call_and_autoreset_mode():
    envs = make_envs(2, autoreset_mode="SameStep")
    assert envs.autoreset_mode is AutoresetMode.SAME_STEP
    assert envs.get_attr("action_space") == (envs.single_action_space,) * 2
    assert envs.call("set_reward", pnl=3) == envs.call("render") == (None, None)
    assert envs.batch.settings.reward.pnl == 3


def test_more_envs_than_memory_holds_are_refused():
    with pytest.raises(InputError, match="num_envs = 100,000,000,000 would need"):
        make_envs(10**11)

"""`Trading-v0` as one env."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_array_equal

from tests.support.bars import ENV_ID, EVERY_RULE, WARM_UP, bars_of, make_env, make_envs
from tradesim import InputError


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("settings", [{}, {"action_type": "continuous", "window": 3}, EVERY_RULE])
def test_check_env(settings):
    check_env(make_env(**settings).unwrapped)


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
def test_the_sample_is_the_default_market():
    env = gymnasium.make(ENV_ID)
    observation, info = env.reset(seed=0)
    assert observation in env.observation_space
    assert (info["equity"], info["position"]) == (10_000, 0)


def test_it_is_env_0_of_a_batch():
    env = make_env(episode_bars=9)
    envs = make_envs(episode_bars=9)
    assert_array_equal(env.reset(seed=3)[0], envs.reset(seed=3)[0][0])
    for action in [2, 2, 0, 1, 0, 0, 2, 1, 2]:
        for own, batched in zip(env.step(action)[:4], envs.step([action] * 4), strict=False):
            assert_array_equal(own, batched[0])
    assert_array_equal(env.reset()[0], envs.step([1] * 4)[0][0])


def test_ruin_terminates_and_reports_the_shortfall():
    bars = bars_of(*[100] * (WARM_UP + 2), 90, 90)
    env = make_env(bars, positions=(0, 2000), sizing="units", fee_bps=0, random_start=False)
    env.reset()
    env.step(1)
    observation, *outcome = env.step(1)
    assert outcome == [-10, True, False, {"equity": 0, "position": 0, "shortfall": 10_000}]
    assert observation in env.observation_space
    with pytest.raises(InputError, match="has ended"):
        env.step(1)


def test_the_open_segment_is_scored_at_the_end_and_starts_anew():
    still = (100, 101, 99, 100)
    env = make_env(bars_of(*[still] * (WARM_UP + 1), *[(100, 101, 99, 101)] * 4), fee_bps=0, random_start=False)
    env.reset()
    steps = [env.step(2) for _ in range(4)]
    assert [step[1] for step in steps] == pytest.approx([0, 0, 0, 10 * np.tanh(0.01 / (2 / 101) / 2)])
    assert list(steps[0][0][-3:]) == pytest.approx([1, 0.505, 1 / 17])
    assert list(steps[-1][0][-3:]) == [1, 0, 0]
    assert steps[-1][2:4] == (False, True)


@pytest.mark.parametrize("action", [3, -1, 0.5, np.nan, None, "1", [0, 1]])
def test_a_bad_action_names_the_good_ones(action):
    env = make_env().unwrapped
    env.reset()
    with pytest.raises(InputError, match="whole number from 0 to 2"):
        env.step(action)


def test_it_refuses_cuda_and_points_to_the_vector_env():
    with pytest.raises(InputError, match="make_vec"):
        make_env(device="cuda")

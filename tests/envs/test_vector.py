"""The vector env's interface: autoreset, wrappers, outputs and actions."""

import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from numpy.testing import assert_array_equal

from tests.support.bars import EVERY_RULE, make_envs, random_bars
from tradesim import InputError

LONG = np.full(4, 2)


def started(**settings):
    envs = make_envs(**settings)
    envs.reset(seed=0)
    return envs


@pytest.mark.parametrize(("mode", "ends"), [("NextStep", [3, 7]), ("SameStep", [3, 6]), ("Disabled", [3, 6])])
def test_two_episodes_of_three_steps(mode, ends):
    if mode == "SameStep":
        pytest.importorskip("gymnasium", "1.4", "before 1.4, its wrapper miscounts any env's episodes in this mode")
    envs = RecordEpisodeStatistics(make_envs(episode_bars=3, random_start=False, autoreset_mode=mode))
    assert envs.metadata["autoreset_mode"] == AutoresetMode(mode)
    envs.reset(seed=0)
    episodes = {}
    for step in range(1, ends[-1] + 1):
        _, rewards, terminated, truncated, info = envs.step(LONG)
        assert not terminated.any()
        if truncated.all():
            episodes[step] = info["episode"]["l"].tolist()
            assert_array_equal(info["episode"]["r"], rewards)  # one segment, so one reward
            if mode == "Disabled":
                envs.reset(options={"reset_mask": truncated})
    assert episodes == {end: [3] * 4 for end in ends}


def test_the_modes_differ_only_in_when_they_restart():
    later, same, never = (started(episode_bars=2, autoreset_mode=mode) for mode in ("NextStep", "SameStep", "Disabled"))
    assert make_envs().metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    for _ in range(2):
        ending, restarted, stopped = (envs.step(LONG) for envs in (later, same, never))
    assert_array_equal(ending[0], stopped[0])
    assert_array_equal(ending[0], restarted[4]["final_obs"])
    assert_array_equal(ending[1], restarted[1])
    assert_array_equal(ending[4]["equity"], restarted[4]["final_info"]["equity"])
    assert restarted[4]["_final_obs"].all()
    observations, rewards, terminated, truncated, info = later.step(LONG)
    assert_array_equal(observations, restarted[0])
    assert_array_equal(observations, never.reset()[0])
    assert not np.any([rewards, terminated, truncated, info["position"], info["equity"] - 10_000])


def test_without_autoreset_an_ended_env_must_be_reset():
    envs = started(episode_bars=1, autoreset_mode="Disabled")
    envs.step(LONG)
    envs.reset(options={"reset_mask": np.array([True, True, False, True])})
    with pytest.raises(InputError, match="episode of env 2 has ended"):
        envs.step(LONG)


def test_reset_mask_leaves_the_other_envs_alone():
    envs = started()
    untouched = started()
    mask = np.array([True, False, False, True])
    before = envs.step(LONG)[0]
    untouched.step(LONG)
    observations, info = envs.reset(seed=9, options={"reset_mask": mask})
    assert_array_equal(observations[~mask], before[~mask])
    assert list(info["position"]) == [0, 1, 1, 0]
    assert_array_equal(envs.step(LONG)[0][~mask], untouched.step(LONG)[0][~mask])


def test_normalize_observation():
    envs = NormalizeObservation(make_envs(episode_bars=5))
    plain = make_envs(episode_bars=5)
    seen = [plain.reset(seed=0)[0]] + [plain.step(LONG)[0] for _ in range(20)]
    envs.reset(seed=0)
    assert all(np.isfinite(envs.step(LONG)[0]).all() for _ in range(20))
    assert envs.obs_rms.mean == pytest.approx(np.mean(seen, axis=(0, 1)), abs=1e-3)


@pytest.mark.parametrize("output", ["numpy", "torch"])
@pytest.mark.parametrize("copy", [True, False])
def test_outputs_are_safe_to_keep_unless_copy_is_off(copy, output):
    envs = started(copy=copy, output=output)
    first = envs.step(LONG)
    kept = np.asarray(first[0]).copy(), np.asarray(first[4]["equity"]).copy()
    second = envs.step(LONG)
    for now, then, new in zip((first[0], first[4]["equity"]), kept, (second[0], second[4]["equity"]), strict=True):
        assert_array_equal(now, then if copy else new)
        assert not np.array_equal(then, new)


@pytest.mark.slow
def test_torch_outputs_equal_numpy_outputs():
    arrays, tensors = (started(output=kind, episode_bars=3, autoreset_mode="SameStep") for kind in ("numpy", "torch"))
    for actions in np.random.default_rng(0).integers(3, size=(6, 4)):
        ours = arrays.step(actions)
        theirs = tensors.step(torch.from_numpy(actions))
        for array, tensor in zip((*ours[:4], ours[4]["final_obs"]), (*theirs[:4], theirs[4]["final_obs"]), strict=True):
            torch.testing.assert_close(tensor, torch.from_numpy(array), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_every_output_is_written_in_every_step(mode):
    envs = started(
        copy=False, window=2, episode_bars=4, autoreset_mode=mode, bars=random_bars(feature_a=1.0), **EVERY_RULE
    )
    outputs = envs.step(LONG)
    for actions in np.random.default_rng(0).integers(5, size=(20, 4)):
        info = outputs[4]
        for array in (
            *outputs[:2],
            info["equity"],
            info["position"],
            info["shortfall"],
            info.get("final_obs", np.empty(0)),
        ):
            array[:] = np.nan
        outputs[2][:] = outputs[3][:] = True
        observations, rewards, terminated, truncated, info = outputs = envs.step(actions)
        assert observations in envs.observation_space
        assert np.isfinite([rewards, info["equity"], info["position"], info["shortfall"]]).all()
        assert not (terminated & truncated).any()
        if mode == "SameStep":
            assert_array_equal(np.isfinite(info["final_obs"]).all(axis=1), terminated | truncated)


def test_a_step_allocates_nothing_for_each_env():
    envs = started(num_envs=20_000, copy=False, episode_bars=3)
    actions = np.full(20_000, 2)
    envs.step(actions)
    tracemalloc.start()
    for _ in range(10):
        envs.step(actions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


@pytest.mark.parametrize("bad", [3, -1, 0.5, np.nan, np.inf, 2**40])
def test_a_bad_action_moves_no_env(bad):
    envs = started()
    with pytest.raises(InputError, match=r"Env 2 got the bad action.*from 0 to 2"):
        envs.step([2, 2, bad, bad])
    assert_array_equal(envs.step(LONG)[0], started().step(LONG)[0])


@pytest.mark.parametrize("actions", [1, [1, 1], np.ones((2, 2)), ["1"] * 4, None, [[1], [1, 1], 1, 1]])
def test_actions_of_the_wrong_shape_or_kind(actions):
    with pytest.raises(InputError, match="The actions"):
        started().step(actions)


def test_box_actions_and_the_no_trade_band():
    envs = started(action_type="continuous", positions=(-0.3, 1.1), no_trade_band=0.25)
    assert envs.single_action_space == gymnasium.spaces.Box(np.float32(-0.3), np.float32(1.1), (1,))
    assert list(envs.step([[0.5], [0.5], [0.25], [0.3]])[4]["position"]) == [0.5, 0.5, 0, 0.3]
    assert list(envs.step([0.75, 0.76, -0.3, 0.1])[4]["position"]) == [0.5, 0.76, -0.3, 0.3]
    assert list(envs.step(envs.action_space.high)[4]["position"]) == pytest.approx([1.1] * 4)
    with pytest.raises(InputError, match=r"a target from -0\.3 to 1\.1"):
        envs.step([0, 0, 1.2, 0])


def test_set_reward_acts_from_the_next_step_and_keeps_other_weights():
    changed = started(reward={"v6": 2})
    always = started(reward={"v6": 2, "pnl": 4})
    assert not changed.step(LONG)[1].any()
    assert always.step(LONG)[1].all()
    changed.set_reward(pnl=4)
    assert_array_equal(changed.step(LONG * 0)[1], always.step(LONG * 0)[1])
    with pytest.raises(InputError, match="Did you mean 'pnl'"):
        changed.set_reward(pln=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fee_bp": 1}, "Did you mean 'fee_bps'"),
        ({"num_envs": 0}, "num_envs = 0"),
        ({"output": "jax"}, "numpy or torch"),
        ({"autoreset_mode": "never"}, "NextStep, SameStep or Disabled"),
        ({"device": "tpu"}, "auto, cpu or cuda"),
        ({"positions": (1,)}, "at least two targets"),
        ({"bars": random_bars(65)}, "found 65, and a symbol needs 64 to warm up"),
        ({"start": "2030-01-01"}, "The bars run from 2020-01-01 to 2020-01-09"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        make_envs(**settings)


def test_bad_resets():
    with pytest.raises(gymnasium.error.ResetNeeded):
        make_envs().step(LONG)
    with pytest.raises(InputError, match="4 booleans"):
        started().reset(options={"reset_mask": [0, 2]})
    with pytest.raises(InputError, match="Bad seed"):
        started().reset(seed=-1)

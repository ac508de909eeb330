"""The rollouts that a learner collects, and the rewards in them."""

import numpy as np
import pytest
import torch

from tests.support.learners import WITH_FORECAST, make_trainer
from tradesim.market.synthetic import planted_signal


def always(action):
    return lambda step, observations: torch.full((len(observations),), action)


def test_two_three_step_episodes_give_exactly_six_samples():
    trainer = make_trainer(planted_signal(500, 0, seed=1), episode_bars=3, random_start=False, num_envs=1)
    collector = trainer.learner.collector
    collector.envs.reset(seed=0)
    rollout = collector.collect(8, always(0))
    assert rollout.valid[:, 0].tolist() == [True, True, True, False] * 2
    assert rollout.ended[1:, 0].tolist() == [False, False, True, False] * 2


@pytest.mark.parametrize(("steered", "used"), [(0, 256), (512, 512), (1e6, 8192)])
def test_the_log_has_the_length_that_was_used(steered, used):
    trainer = make_trainer(num_envs=32)
    trainer.bus["rollout_steps"] = steered
    line = trainer.advance()
    assert line["rollout_steps"] == line["step"] == used


@pytest.mark.slow
def test_the_forecasts_residual_is_taken_out_of_the_rewards():
    bars = planted_signal(3000, 0.1, seed=1, shape="one", phi=0.93, volatility=0.003)
    collector = make_trainer(bars, steps=4096, fee_bps=3, **WITH_FORECAST).learner.collector
    rollout = collector.collect(64, always(2))
    assert rollout.mean(rollout.rewards.square()).sqrt() < 0.3 * collector.reward_unit
    forecasts = rollout.observations[:-1, :, -1][rollout.valid]
    assert np.corrcoef(forecasts, rollout.rewards[rollout.valid])[0, 1] > 0.6

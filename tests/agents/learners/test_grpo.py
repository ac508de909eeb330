"""GRPO's groups of envs, and the advantages within them."""

import torch

from tests.support.learners import make_trainer
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners.grpo import group_advantages


def test_group_advantages_by_hand():
    rewards = torch.tensor([[1.0, 3, 0, 0], [2, 4, -6, 2], [0, 0, 50, 2]])
    terminated = torch.zeros(3, 4, dtype=torch.bool)
    terminated[1, 2] = True
    # The returns at a gamma of a half are [[2, 5, −3, 1.5], [2, 4, −6, 3], [0, 0, out, 2]].
    expected = [[-1.5, 1.5, -2.25, 2.25], [-1, 1, -4.5, 4.5], [0, 0, 0, 0]]
    assert group_advantages(rewards, terminated, terminated, 0.5, 2).tolist() == expected


def test_a_groups_envs_share_their_bars_through_restarts():
    trainer = make_trainer(planted_signal(3000, 0.1, seed=1), algo="grpo", steps=8192, episode_bars=10)
    trainer.advance()
    features = trainer.learner.collector.buffers.observations[1:64, :, 0].unflatten(1, (4, 8))
    assert (features == features[..., :1]).all()
    assert (features[:, 0] != features[:, 1]).any()

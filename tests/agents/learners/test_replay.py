"""The n-step transitions and the replay buffer, against values worked by hand."""

import pytest
import torch

from tradesim_agents.learners.replay import ReplayBuffer, n_step_transitions
from tradesim_agents.learners.rollouts import Rollout


def column(*values):
    return torch.tensor(values)[:, None]


def one_env(observations, rewards, ended, ruin=False):
    """Return a rollout of one env, whose actions cycle through 0, 1 and 2."""
    ended = column(*map(bool, ended))
    actions = column(*(float(step % 3) for step in range(len(rewards))))
    return Rollout(column(*observations)[..., None], actions, column(*rewards), ended[1:] & ruin, ended, None, None)


def filled(rollout, n, prioritised=False, errors=None):
    """Return a replay buffer of eight rows that holds the rollout, and the rollout's valid transitions."""
    table = n_step_transitions(rollout, n, 0.5, 3)
    replay = ReplayBuffer(8, 1, 3, prioritised, torch.device("cpu"))
    replay.add(table, torch.zeros(len(table)) if errors is None else errors)
    return replay, replay.unpack(table[replay.unpack(table).valid > 0])


def test_the_replay_holds_no_transition_into_a_reset():
    _, kept = filled(one_env([0.0, 1, 2, 100], [1.0, 1, 0], [0, 0, 1, 0]), n=1)
    assert torch.cat([kept.observations, kept.next_observations], 1).tolist() == [[0, 1], [1, 2]]
    assert kept.discounts.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("ruin", "discounts"), [(False, [0.125, 0.25, 0.5, 0.25, 0.5]), (True, [0, 0, 0, 0.25, 0.5])])
def test_n_step_returns_stop_at_an_episodes_end_and_at_the_rollouts(ruin, discounts):
    rollout = one_env([0.0, 1, 2, 3, 100, 101, 102], [1.0, 2, 4, 0, 8, 16], [0, 0, 0, 1, 0, 0, 0], ruin)
    _, kept = filled(rollout, n=3)
    assert kept.next_observations.flatten().tolist() == [3, 3, 3, 102, 102]
    assert kept.returns.tolist() == [3, 4, 4, 16, 16]
    assert kept.discounts.tolist() == discounts
    assert kept.action_counts[0].tolist() == [1, 0.5, 0.25]


def test_prioritised_draws_follow_the_errors_and_their_weights_undo_the_skew():
    rollout = one_env([0.0, 1, 2, 100], [1.0, 1, 0], [0, 0, 1, 0])
    replay, _ = filled(rollout, 1, prioritised=True, errors=torch.tensor([0.99, 31.99, 50]))
    rows, weights = replay.draw(1, 20_000, 1.0, torch.Generator().manual_seed(0))
    assert (rows[0].bincount(minlength=3) / 20_000).tolist() == pytest.approx([1 / 9, 8 / 9, 0], abs=0.01)
    assert weights[rows == 0].sum().item() == pytest.approx(weights[rows == 1].sum().item(), rel=0.06)


def test_a_full_replay_replaces_its_oldest_rows():
    replay, _ = filled(one_env([float(i) for i in range(7)], [0.0] * 6, [0] * 7), n=1)
    replay.add(n_step_transitions(one_env([10.0, 11, 12, 13, 14], [0.0] * 4, [0] * 5), 1, 0.5, 3), torch.zeros(4))
    assert replay.table[:, 0].tolist() == [12, 13, 2, 3, 4, 5, 10, 11]

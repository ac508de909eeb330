"""The learners' arithmetic, against values worked by hand."""

import pytest
import torch

from tradesim_agents.learners.networks import Mlp
from tradesim_agents.learners.optimiser import Optimiser
from tradesim_agents.learners.ppo import gae
from tradesim_agents.learners.replay import ReplayBuffer, n_step
from tradesim_agents.learners.rollouts import Rollout
from tradesim_agents.ranks import Ranks


def column(*values):
    return torch.tensor(values)[:, None]


def seeded():
    return torch.Generator().manual_seed(0)


def one_env(observations, rewards, ended, ruin=False):
    ended = column(*map(bool, ended))
    actions = column(*(float(step % 3) for step in range(len(rewards))))
    return Rollout(column(*observations)[..., None], actions, column(*rewards), ended[1:] & ruin, ended, None, None)


def filled(rollout, n, prioritised=False, errors=None):
    table, replay = n_step(rollout, n, 0.5, 3), ReplayBuffer(8, 1, 3, prioritised, torch.device("cpu"))
    replay.add(table, torch.zeros(len(table)) if errors is None else errors)
    return replay, replay.columns(table[table[:, -1] > 0])


@pytest.mark.parametrize(("ruin", "expected"), [(False, [2.606, 2.3]), (True, [1.31, 0.5])])
def test_gae_bootstraps_from_the_final_observation_only_at_truncation(ruin, expected):
    ended = column(False, True, False)
    advantages = gae(column(1.0, 1.0, 0.0), column(0.5, 0.5, 2.0, 100.0), ended & ruin, ended, 0.9, 0.8)
    assert advantages[:2, 0].tolist() == pytest.approx(expected)


def test_the_replay_holds_no_transition_into_a_reset():
    _, kept = filled(one_env([0.0, 1, 2, 100], [1.0, 1, 0], [0, 0, 1, 0]), n=1)
    assert torch.cat([kept.observations, kept.following], 1).tolist() == [[0, 1], [1, 2]]
    assert kept.discounts.flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("ruin", "discounts"), [(False, [0.125, 0.25, 0.5, 0.25, 0.5]), (True, [0, 0, 0, 0.25, 0.5])])
def test_n_step_returns_stop_at_an_episodes_end_and_at_the_rollouts(ruin, discounts):
    rollout = one_env([0.0, 1, 2, 3, 100, 101, 102], [1.0, 2, 4, 0, 8, 16], [0, 0, 0, 1, 0, 0, 0], ruin)
    _, kept = filled(rollout, n=3)
    assert kept.following.flatten().tolist() == [3, 3, 3, 102, 102]
    assert kept.returns.flatten().tolist() == [3, 4, 4, 16, 16]
    assert kept.discounts.flatten().tolist() == discounts
    assert kept.taken[0].tolist() == [1, 0.5, 0.25]


def test_prioritised_draws_follow_the_errors_and_their_weights_undo_the_skew():
    rollout = one_env([0.0, 1, 2, 100], [1.0, 1, 0], [0, 0, 1, 0])
    replay, _ = filled(rollout, 1, prioritised=True, errors=torch.tensor([0.99, 31.99, 50]))
    rows, weights = replay.draw(1, 20_000, 1.0, seeded())
    assert (rows[0].bincount(minlength=3) / 20_000).tolist() == pytest.approx([1 / 9, 8 / 9, 0], abs=0.01)
    assert weights[rows == 0].sum().item() == pytest.approx(weights[rows == 1].sum().item(), rel=0.06)


def test_a_full_replay_replaces_its_oldest_rows():
    replay, _ = filled(one_env([float(i) for i in range(7)], [0.0] * 6, [0] * 7), n=1)
    replay.add(n_step(one_env([10.0, 11, 12, 13, 14], [0.0] * 4, [0] * 5), 1, 0.5, 3), torch.zeros(4))
    assert replay.table[:, 0].tolist() == [12, 13, 2, 3, 4, 5, 10, 11]


def test_the_optimiser_is_clipped_adamw_and_can_skip_a_step():
    ours, theirs, x = (
        Mlp((4, 8, 2), 1.0, seeded()),
        Mlp((4, 8, 2), 1.0, seeded()),
        torch.randn(9, 4, generator=seeded()),
    )
    optimiser, plain = (
        Optimiser(ours, 0.5, Ranks(), 0.1),
        torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1),
    )
    optimiser.rate.fill_(0.01)
    for _ in range(3):
        for skip in (1.0, 0.0):
            ours(x).square().sum().backward()
            optimiser.step(skip=torch.tensor(skip))
        plain.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))

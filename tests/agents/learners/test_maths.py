"""The learners' arithmetic, against values worked by hand or by torch's own distributions."""

import pytest
import torch
from torch import distributions
from torch.distributions import Normal, kl_divergence

from tradesim.engine.settings import MarketSettings
from tradesim_agents.learners.dqn import double_target, q_values
from tradesim_agents.learners.networks import Categorical, Gaussian, Mlp
from tradesim_agents.learners.optimiser import Optimiser
from tradesim_agents.learners.ppo import clipped_policy_loss, clipped_value_loss, gae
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
    return Rollout(column(*observations)[..., None], actions, column(*rewards), ended[1:] & ruin, ended, None)


def filled(rollout, n, prioritised=False, errors=None):
    table, replay = n_step(rollout, n, 0.5, 3), ReplayBuffer(8, 1, 3, prioritised, torch.device("cpu"))
    replay.add(table, torch.zeros(len(table)) if errors is None else errors)
    return replay, replay.columns(table[table[:, -1] > 0])


@pytest.mark.parametrize(("ruin", "expected"), [(False, [2.606, 2.3]), (True, [1.31, 0.5])])
def test_gae_bootstraps_from_the_final_observation_only_at_truncation(ruin, expected):
    ended = column(False, True, False)
    advantages = gae(column(1.0, 1.0, 0.0), column(0.5, 0.5, 2.0, 100.0), ended & ruin, ended, 0.9, 0.8)
    assert advantages[:2, 0].tolist() == pytest.approx(expected)


def test_ppo_losses_stop_rewarding_moves_past_the_clip():
    ratio, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1, -1, -1])
    assert clipped_policy_loss(ratio, advantages, 0.2).tolist() == pytest.approx([-1.2, -0.5, 1.5, 0.8])
    assert clipped_value_loss(torch.tensor([3.0, -1]), torch.zeros(2), torch.full((2,), 3.0), 1).tolist() == [2, 8]


def test_ppo_losses_have_the_papers_gradients():
    x, old, targets = torch.randn(3, 1000, generator=seeded())
    ratio, values = x.exp().requires_grad_(), x.requires_grad_()
    policy = -torch.minimum(ratio * targets, ratio.clamp(0.8, 1.2) * targets)
    value = 0.5 * torch.maximum((values - targets) ** 2, (old + (values - old).clamp(-1, 1) - targets) ** 2)
    ours = clipped_policy_loss(ratio, targets, 0.2), clipped_value_loss(values, old, targets, 1)
    found = [(loss, torch.autograd.grad(sum(loss).sum(), (ratio, values))) for loss in (ours, (policy, value))]
    torch.testing.assert_close(*found)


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


def test_dueling_and_double_q():
    assert q_values(column(1.0, 2, 6, 10)).flatten().tolist() == pytest.approx([8, 9, 13])
    assert double_target(torch.ones(1), torch.full((1,), 0.5), column(0.0, 9, 0), column(100.0, 4, 100)).item() == 3


def test_q_values_taken_in_inference_mode_do_not_spoil_later_learning():
    with torch.inference_mode():
        q_values(torch.ones(9, 1))
    outputs = torch.ones(9, 1, requires_grad=True)
    assert torch.autograd.grad(q_values(outputs).sum(), outputs)[0].flatten().tolist() == [0] * 8 + [8]


def test_the_categorical_actor_holds_by_its_bias_and_samples_its_own_probabilities():
    actor = Categorical(
        Mlp((4, 8, 3), 0.0, seeded()), MarketSettings.parse({"positions": "-2,0,1"}), 2.0, position_at=1
    )
    logits = actor(torch.tensor([[7.0, 0.5, 0, 0]]).expand(20_000, 4)).detach()
    assert logits[:, 0].tolist() == [0, 0, 2]
    actions, truth = (
        actor.sample(logits, actor.noise(1, 20_000, seeded())[0]),
        distributions.Categorical(logits=logits.T),
    )
    assert (actions.bincount() / 20_000).tolist() == pytest.approx(truth.probs[0].tolist(), abs=0.01)
    torch.testing.assert_close(actor.judge(logits, actions), (truth.log_prob(actions), truth.entropy()))
    torch.testing.assert_close(
        actor.kl(logits, -logits), kl_divergence(truth, distributions.Categorical(logits=-logits.T))
    )


def test_the_gaussian_actor_agrees_with_torch_and_stays_in_range():
    actor = Gaussian(Mlp((4, 8, 1), 1.0, seeded()), MarketSettings.parse({"positions": "0,3"}))
    outputs, other, actions = torch.randn(2, 5, generator=seeded()), torch.ones(2, 5), torch.linspace(-2, 2, 5)
    truth = Normal(outputs[0], outputs[1].exp())
    torch.testing.assert_close(actor.judge(outputs, actions), (truth.log_prob(actions), truth.entropy()))
    torch.testing.assert_close(actor.kl(outputs, other), kl_divergence(truth, Normal(other[0], other[1].exp())))
    assert actor.for_env(actions).tolist() == [0, 0, 1.5, 3, 3]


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
        optimiser.step(ours(x).square().sum(), skip=torch.tensor(1.0))
        optimiser.step(ours(x).square().sum(), skip=torch.tensor(0.0))
        plain.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))

"""PPO's advantages and losses against values worked by hand, and the schedule of its updates."""

import math

import numpy as np
import pytest
import torch

from tests.support.learners import greedy_actions, make_trainer, recent_observations
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners.distributions import Categorical
from tradesim_agents.learners.ppo import Batch, gae, ppo_loss, value_loss


def column(*values):
    return torch.tensor(values)[:, None]


def batch_of(**fields):
    """Return a batch with these fields, weights of 1 unless they are given, and no others."""
    tensors = {name: torch.tensor(values, dtype=torch.float32) for name, values in fields.items()}
    defaults = dict.fromkeys(Batch._fields) | {"weights": torch.ones(len(fields["inputs"]))}
    return Batch(**defaults | tensors)


@pytest.mark.parametrize(("ruin", "expected"), [(False, [2.606, 2.3]), (True, [1.31, 0.5])])
def test_gae_bootstraps_from_the_final_observation_only_at_truncation(ruin, expected):
    ended = column(False, True, False)
    advantages = gae(column(1.0, 1.0, 0.0), column(0.5, 0.5, 2.0, 100.0), ended & ruin, ended, 0.9, 0.8)
    assert advantages[:2, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (1.5, -2, 3, True), (0.6, 2, -1.2, True), (0.6, -2, 1.6, False)],
)
def test_the_surrogate_is_clipped_only_where_the_policy_has_gained(ratio, advantage, expected, has_gradient):
    # The inputs serve as the logits, so the action's probability is a half.
    batch = batch_of(inputs=[[0, 0]], actions=[0], log_probs=[math.log(0.5 / ratio)], advantages=[advantage])
    batch.inputs.requires_grad_()
    terms = ppo_loss(Categorical, None, batch, clip=0.2, entropy_coef=0, kl_coef=0)
    terms.loss.backward()
    assert terms.loss.item() == pytest.approx(expected)
    assert terms.update_kl.item() == pytest.approx(ratio - 1 - math.log(ratio), abs=1e-6)
    assert batch.inputs.grad.any() == has_gradient


def test_the_loss_rewards_entropy_penalises_kl_and_ignores_restarts():
    def reference(inputs):
        return Categorical(torch.tensor([[0.8, 0.2]] * 2).log())

    batch = batch_of(inputs=[[0, 0], [5, 0]], actions=[0, 1], log_probs=[-1, -1], advantages=[0, 9], weights=[2, 0])
    terms = ppo_loss(Categorical, reference, batch, clip=0.2, entropy_coef=0.3, kl_coef=0.4)
    entropy = math.log(2)
    kl = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)
    assert (terms.entropy.item(), terms.reference_kl.item()) == pytest.approx((entropy, kl))
    assert terms.loss.item() == pytest.approx(-0.3 * entropy + 0.4 * kl)


@pytest.mark.parametrize(("value", "expected"), [(0.5, 3.125), (2.5, 2), (-2, 12.5)])
def test_the_value_loss_gives_no_credit_for_moving_past_the_clip(value, expected):
    batch = batch_of(inputs=[[value]], values=[0], returns=[3])
    assert value_loss(torch.nn.Identity(), batch, clip=1.0).item() == expected


def test_an_update_stops_early_once_the_policy_has_moved_too_far():
    for target_kl, stopped in ((1e-9, True), (1e9, False)):
        trainer = make_trainer(num_envs=32, ppo={"target_kl": target_kl, "epochs": 2}, rollout={"first_steps": 2048})
        assert trainer.advance()["stopped_early"] == stopped
        assert trainer.learner.optimiser.step_count == (1 if stopped else 16)


def test_a_gpus_way_of_stopping_early_gives_the_same_weights_and_log(monkeypatch):
    monkeypatch.setenv("TRADESIM_ACCELERATOR", "off")  # the CPU's kernels have a loop of their own
    given = {"ppo.target_kl": 1e-5, "num_envs": 32, "rollout.fixed_steps": 2048}
    on_cpu = make_trainer(**given)
    as_on_gpu = make_trainer(**given)
    as_on_gpu.learner.collector.envs.device = "cuda"
    line = on_cpu.advance()
    assert as_on_gpu.advance() | {"seconds": 0} == line | {"seconds": 0}
    assert line["stopped_early"]
    assert 0 < on_cpu.learner.optimiser.step_count < 7
    torch.testing.assert_close(
        as_on_gpu.learner.optimiser.tensors(), on_cpu.learner.optimiser.tensors(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("envs", "fixed", "length", "steps"),
    [(48, None, 256, 1), (256, None, 256, 4), (768, None, 256, 8), (48, None, 8192, 32), (48, 256, 256, 8)],
)
def test_minibatches_follow_the_rollouts_length(envs, fixed, length, steps):
    trainer = make_trainer(num_envs=envs, ppo={"target_kl": 1e9}, rollout={"fixed_steps": fixed})
    trainer.bus["rollout_steps"] = length
    trainer.advance()
    assert trainer.learner.optimiser.step_count == steps


@pytest.mark.parametrize(("envs", "minibatches"), [(32, 48), (32, 256), (96, 7), (1, 8)])
def test_a_pass_has_as_many_minibatches_as_were_asked_for(envs, minibatches):
    ppo = {"target_kl": 1e9, "minibatches": minibatches}
    trainer = make_trainer(num_envs=envs, ppo=ppo, rollout={"fixed_steps": 2048})
    trainer.advance()
    assert trainer.learner.optimiser.step_count == minibatches


@pytest.mark.parametrize("accelerator", ["on", "off"])
@pytest.mark.parametrize("action_type", ["discrete", "continuous"])
def test_the_actor_samples_its_own_distribution(accelerator, action_type, monkeypatch):
    monkeypatch.setenv("TRADESIM_ACCELERATOR", accelerator)
    learner = make_trainer(action_type=action_type, positions="0,1,3", ppo={"hold_bias": 1}).learner
    inputs = learner.collector.buffers.observations[0, :1].repeat(20_000, 1)
    [noise] = learner.actor.draw_noise(1, len(inputs), torch.Generator().manual_seed(0))
    with torch.no_grad():
        actions, log_probs = learner.sample(inputs, noise)
        policy = learner.actor(inputs)

    torch.testing.assert_close(log_probs, policy.log_prob(actions))
    if action_type == "discrete":
        frequencies = actions.long().bincount() / len(actions)
        assert frequencies.tolist() == pytest.approx(policy.log_probs[0].exp().tolist(), abs=0.01)
        assert frequencies[0] == pytest.approx(math.e / (math.e + 2), abs=0.02)  # the hold bias favours staying flat
    else:
        assert (actions.mean(), actions.std()) == pytest.approx((policy.mean[0].item(), 0.368), abs=0.01)
        assert learner.actor.to_env_actions(torch.linspace(-2, 2, 5)).tolist() == [0, 0, 1.5, 3, 3]


@pytest.mark.parametrize("given", [{}, {"window": 2, "positions": "-2,0,1,2"}, {"action_type": "continuous"}], ids=str)
def test_the_saved_policy_takes_the_actors_best_action(given):
    trainer = make_trainer(planted_signal(5000, 0.3, seed=1), steps=30_000, ppo={"hold_bias": 0.1}, **given)
    for _ in range(8):
        trainer.advance()
    scaled, raw = recent_observations(trainer)
    expected = greedy_actions(trainer.learner, scaled)
    assert len(expected.unique()) > 1
    np.testing.assert_allclose(trainer.policy()(raw).ravel(), expected, atol=1e-4)

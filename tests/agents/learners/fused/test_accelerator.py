"""The accelerated learners against autograd on the real losses, and the check that decides whether a run uses them."""

from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.learners import WITH_FORECAST, make_trainer
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents.learners import dqn, ppo
from tradesim_agents.learners.dqn import Dqn
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.fused.probe import find_mismatch, with_gradient
from tradesim_agents.learners.grpo import Grpo
from tradesim_agents.learners.ppo import Ppo

PLAIN_CLASSES = {"ppo": Ppo, "grpo": Grpo, "dqn": Dqn}
BARS = planted_signal(1500, 0.5, seed=1)
SMALL = {"steps": 10**6, "num_envs": 32, "rollout.fixed_steps": 512}
CASES = [
    {"algo": "ppo"},
    {"algo": "ppo", "action_type": "continuous"},
    {"algo": "grpo"},
    {"algo": "dqn", "dqn.prioritised": True},
    {"algo": "dqn", "positions": (1, -2, -0.3, 0.5, 2)},
]


def is_accelerated(trainer):
    return type(trainer.learner) is not PLAIN_CLASSES[trainer.settings.algo]


def assert_gradients_match_autograd(trainer):
    """Train for a few updates, and compare the kernels with autograd on every batch."""
    learner = trainer.learner
    assert is_accelerated(trainer)
    is_dqn = trainer.settings.algo == "dqn"
    method = "backward" if is_dqn else "_add_gradient"  # PPO's takes a batch of arrays, and gives an array
    fused_backward = getattr(learner, method)
    plain_backward = PLAIN_CLASSES[trainer.settings.algo].backward
    compared = []

    def backward(*arguments):
        as_tensors = arguments if is_dqn else [ppo.Batch._make(map(torch.as_tensor, arguments[0]))]
        actual = with_gradient(learner.optimiser, lambda: map(torch.as_tensor, fused_backward(*arguments)))
        expected = with_gradient(learner.optimiser, lambda: plain_backward(learner, *as_tensors))
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
        compared.append(expected[-1].norm())
        return fused_backward(*arguments)

    setattr(learner, method, backward)
    lines = [trainer.advance() for _ in range(3)]
    assert len(compared) >= 3
    assert min(compared) > 0
    assert (lines[-1]["kl"] > 0) == (learner.reference is not None)


@pytest.mark.parametrize("given", CASES, ids=str)
def test_the_kernels_gradients_are_autograds(given):
    # Tight clips and a high learning rate, so that many samples are clipped.
    ppo_settings = {"clip": 0.02, "value_clip": 0.05, "learning_rate": 0.01, "target_kl": 1e9, "epochs": 2}
    assert_gradients_match_autograd(make_trainer(BARS, episode_bars=20, ppo=ppo_settings, **SMALL, **given))


@pytest.mark.slow
@pytest.mark.parametrize("given", CASES, ids=str)
def test_they_are_with_a_forecasts_band_rule_and_kl_penalty_too(given):
    trainer = make_trainer(BARS, **SMALL, **WITH_FORECAST, **given)
    assert trainer.problem.forecast
    assert_gradients_match_autograd(trainer)


@pytest.mark.slow
def test_they_are_for_a_portfolio_too():
    assert_gradients_match_autograd(make_trainer(relative_signal(4, 600, 0.3, seed=0), portfolio=True, **SMALL))


@pytest.mark.parametrize("steps", [3, 21])
@pytest.mark.parametrize("flat_envs", [5, 32])
def test_the_kernels_training_samples_are_torchs(steps, flat_envs):
    learner = make_trainer(BARS, episode_bars=9, **SMALL).learner
    with torch.no_grad():
        rollout, log_probs = learner.collect(steps)
        rollout.rewards[:, :flat_envs] = 0
        with probe.restoring(learner.optimiser, learner.bus.tensor):
            expected = Ppo.prepare_samples(learner, rollout, log_probs)
        torch.testing.assert_close(learner.prepare_samples(rollout, log_probs), expected)


@pytest.mark.parametrize("given", CASES, ids=str)
def test_training_with_the_accelerator_switched_off_gives_the_same_log(given, monkeypatch):
    accelerated = make_trainer(BARS, **SMALL, **given)
    monkeypatch.setenv("TRADESIM_ACCELERATOR", "off")
    plain = make_trainer(BARS, **SMALL, **given)
    assert is_accelerated(accelerated)
    assert not is_accelerated(plain)
    for _ in range(2):
        expected = plain.advance() | {"seconds": 0}
        assert accelerated.advance() | {"seconds": 0} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_wide_network_runs_in_torch_without_a_warning(caplog):
    assert is_accelerated(make_trainer(hidden=(192, 192)))
    assert not is_accelerated(make_trainer(hidden=(256, 256)))
    assert "accelerator" not in caplog.text


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_check_leaves_the_learner_and_every_random_stream_as_they_were(algo):
    trainer = make_trainer(BARS, algo=algo, **SMALL)
    trainer.advance()
    before = trainer.learner.state()
    global_state = torch.get_rng_state()
    assert find_mismatch(trainer.learner) is None
    np.testing.assert_equal(trainer.learner.state(), before)
    assert torch.equal(torch.get_rng_state(), global_state)
    assert not trainer.learner.optimiser.gradient.any()


def ratios(actor, batch):
    return (actor(batch.inputs).log_prob(batch.actions) - batch.log_probs).exp()


# The first three are 0, with no gradient, on a new policy's first minibatch.
NEW_PPO_TERMS = {
    "a penalty on the ratio": lambda actor, batch: 0.01 * batch.mean((ratios(actor, batch) - 1).square()),
    "a dual clip": lambda actor, batch: batch.mean((ratios(actor, batch) - 3).relu() * batch.advantages.clamp_max(0)),
    "a penalty on large outputs": lambda actor, batch: 0.01 * (actor.net(batch.inputs).abs() - 0.5).relu().mean(),
    "a slight weight decay": lambda actor, batch: 1e-5 * actor.net.weights.square().sum(),
}


@pytest.mark.parametrize("term", NEW_PPO_TERMS)
@pytest.mark.parametrize("algo", ["ppo", "grpo"])
def test_an_edit_to_ppos_loss_is_what_the_run_minimises(algo, term, monkeypatch, caplog):
    original_loss = ppo.ppo_loss
    calls = []

    def edited_loss(actor, reference, batch, *coefs):
        calls.append(len(batch.inputs))
        terms = original_loss(actor, reference, batch, *coefs)
        return terms._replace(loss=terms.loss + NEW_PPO_TERMS[term](actor, batch))

    monkeypatch.setattr(ppo, "ppo_loss", edited_loss)
    trainer = make_trainer(BARS, algo=algo, **SMALL, **{f"{algo}.target_kl": 1e9})
    assert not is_accelerated(trainer)
    assert f"no longer matches the code of {algo.upper()}: they differ in the loss or its gradient" in caplog.text
    calls.clear()
    assert trainer.advance()["step"] == sum(calls)


def huber_loss(online, reference, batch, targets, weights, kl_coef):
    errors = online.errors(targets, online(batch.observations))
    losses = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=3.0)
    return dqn.LossTerms((weights[:, None] * losses).mean(), torch.zeros(()), errors)


def targets_without_bonuses(target, steps, settings, td_targets=dqn.td_targets):
    return td_targets(target, steps, settings._replace(bonuses=0))


def unclipped_value_loss(critic, batch, clip):
    return 0.5 * batch.mean((critic(batch.inputs).squeeze(-1) - batch.returns).square())


def gae_without_bootstrap(rewards, values, terminated, ended, gamma, lam, gae=ppo.gae):
    return gae(rewards, values, ended, ended, gamma, lam)


def standardised_minibatches(self, rollout, samples, minibatches=Ppo.minibatches):
    for batch in minibatches(self, rollout, samples):
        yield batch._replace(advantages=batch.advantages / batch.advantages.std())


def optimise_with_decay(self, rollout, samples, optimise=Ppo.optimise):
    (1e-3 * self.actor.net.weights.square().sum()).backward()
    return optimise(self, rollout, samples)


def optimise_without_stopping(self, rollout, samples, optimise=Ppo.optimise):
    with mock.patch.object(ppo, "EARLY_STOP_FACTOR", np.inf):
        return optimise(self, rollout, samples)


@pytest.mark.parametrize(
    ("algo", "name", "edited"),
    [
        ("dqn", "dqn.dqn_loss", huber_loss),
        ("dqn", "dqn.td_targets", targets_without_bonuses),
        ("dqn", "dqn.input_penalty", lambda online, td_errors: 0),
        ("dqn", "optimiser.Optimiser.step", lambda self: self.weights.sub_(self.learning_rate * self.gradient)),
        ("ppo", "ppo.value_loss", unclipped_value_loss),
        ("ppo", "ppo.gae", gae_without_bootstrap),
        ("ppo", "ppo.noise_ratio", lambda advantages, rewards: advantages.var()),
        ("ppo", "ppo.Ppo.minibatches", standardised_minibatches),
        ("grpo", "grpo.Grpo.optimise", optimise_with_decay),
        (
            "grpo",
            "grpo.Grpo.backward",
            lambda self, batch: Ppo.backward(self, batch._replace(advantages=batch.returns)),
        ),
        ("ppo", "ppo.Ppo.optimise", optimise_without_stopping),
        ("ppo", "distributions.Categorical.sample", lambda self, noise: self.mode()),
        ("ppo", "networks.Mlp.forward", lambda self, inputs, forward=ppo.Mlp.forward: forward(self, inputs.tanh())),
    ],
)
def test_other_edits_switch_the_accelerator_off_too(algo, name, edited, monkeypatch, caplog):
    monkeypatch.setattr(f"tradesim_agents.learners.{name}", edited)
    assert not is_accelerated(make_trainer(BARS, algo=algo, **SMALL))
    assert "no longer matches" in caplog.text


def test_a_loss_that_reads_a_new_field_of_the_batch_switches_the_accelerator_off(monkeypatch, caplog):
    class WiderBatch(namedtuple("Fields", [*ppo.Batch._fields[:-1], "costs", "encoder_loss"], defaults=[0.0])):
        mean = ppo.Batch.mean

    def value_loss(critic, batch, clip, original=ppo.value_loss):
        return original(critic, batch._replace(returns=batch.returns - batch.costs), clip)

    for module in ("ppo", "fused.ppo", "fused.checked_ppo"):
        monkeypatch.setattr(f"tradesim_agents.learners.{module}.Batch", WiderBatch)
    monkeypatch.setattr(ppo, "value_loss", value_loss)
    assert not is_accelerated(make_trainer(BARS, **SMALL))
    assert "they differ in the loss or its gradient" in caplog.text


def test_a_run_that_falls_back_equals_one_with_the_accelerator_switched_off(monkeypatch):
    monkeypatch.setattr(ppo, "value_loss", unclipped_value_loss)
    fallen_back = make_trainer(BARS, **SMALL)
    monkeypatch.setenv("TRADESIM_ACCELERATOR", "off")
    switched_off = make_trainer(BARS, **SMALL)
    fallen_back.advance()
    switched_off.advance()
    np.testing.assert_equal(fallen_back.learner.state(), switched_off.learner.state())


def test_the_check_switches_tf32_off_while_it_runs():
    matmul = torch.backends.cuda.matmul
    switch, tf32 = ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    before = getattr(matmul, switch)
    setattr(matmul, switch, tf32)
    try:
        with probe._full_precision():
            assert getattr(matmul, switch) != tf32
        assert getattr(matmul, switch) == tf32
    finally:
        setattr(matmul, switch, before)

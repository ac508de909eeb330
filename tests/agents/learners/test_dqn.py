"""DQN's targets and loss against values worked by hand, and its exploration and replay."""

import math

import numpy as np
import pytest
import torch

from tests.support.learners import make_trainer, recent_observations
from tradesim.engine.settings import MarketSettings
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.dqn import KL_TEMPERATURE, QNetwork, RewardShaping, dqn_loss, td_targets
from tradesim_agents.learners.replay import Transitions


def transitions(**fields):
    tensors = {name: torch.tensor(values, dtype=torch.float32) for name, values in fields.items()}
    return Transitions(**dict.fromkeys(Transitions._fields) | tensors)


def test_q_values_are_the_states_value_plus_the_centred_advantages():
    no_forecast = BandRule.of(MarketSettings(), None, 0, 0, "cpu")
    network = QNetwork(torch.nn.Identity(), no_forecast)
    assert network(torch.tensor([[1.0, 2, 6, 10]])).tolist() == [[8, 9, 13]]


def test_the_online_network_picks_the_next_action_and_the_target_network_values_it():
    # The online network's Q-values are the observation, so it picks action 1. The target network would pick action 0.
    batch = transitions(next_observations=[[1, 3]], action_counts=[[1, 0.5]], returns=[4], discounts=[0.5])
    shaping = RewardShaping(bonuses=torch.tensor([1.0, 2]), unit=torch.tensor(2.0))
    targets = td_targets(lambda seen: seen, lambda seen: 10 - seen, batch, shaping)
    assert targets.tolist() == [(4 + 1 + 1) / 2 + 0.5 * 7]


def test_the_loss_is_half_the_weighted_squared_error_plus_the_kl_penalty():
    def reference(observations):
        return KL_TEMPERATURE * torch.tensor([[0.8, 0.2]] * 2).log()

    batch = transitions(observations=[[1, 1], [2, 2]], actions=[0, 1])
    targets = torch.tensor([4.0, 1])
    weights = torch.tensor([1.0, 3])
    free = dqn_loss(lambda seen: seen, None, batch, targets, weights, kl_coef=0.4)
    assert free.td_errors.tolist() == [3, -1]
    assert free.loss.item() == 0.5 * (9 + 3) / 2

    held = dqn_loss(lambda seen: seen, reference, batch, targets, weights, kl_coef=0.4)
    kl = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)
    assert (held.reference_kl.item(), held.loss.item()) == pytest.approx((kl, 3 + 0.4 * kl), abs=1e-5)


@pytest.mark.parametrize("length", [256, 8192])
def test_dqn_keeps_its_replay_ratio_at_any_rollout_length(length):
    dqn = {"batch_size": 384, "replay_ratio": 3}
    trainer = make_trainer(algo="dqn", steps=16_384, rollout={"fixed_steps": length}, dqn=dqn)
    while not trainer.finished:
        assert trainer.advance()["rollout_steps"] == length
    assert trainer.learner.optimiser.step_count == 16_384 * 3 // 384


def test_the_replay_holds_no_diversity_bonus():
    tables = []
    for weight in (0.0, 50.0):
        diversity = dict.fromkeys(("baseline", "minimum", "maximum"), weight)
        trainer = make_trainer(algo="dqn", steps=2048, diversity=diversity)
        assert trainer.advance()["diversity_weight"] == weight
        tables.append(trainer.learner.replay.table)
    assert torch.equal(*tables)


def test_dqn_holds_an_exploring_action_for_several_bars():
    learner = make_trainer(algo="dqn", num_envs=256).learner
    steps, _ = learner.update(0)
    actions = learner.collector.buffers.actions[: steps // 256]
    assert (actions[1:] != actions[:-1]).float().mean().item() == pytest.approx(1 / 8 * 2 / 3, rel=0.15)


@pytest.mark.parametrize("given", [{}, {"window": 2, "positions": "-2,0,1,2"}], ids=str)
def test_the_saved_policy_takes_the_target_networks_best_action(given):
    trainer = make_trainer(planted_signal(5000, 0.3, seed=1), algo="dqn", steps=30_000, **given)
    for _ in range(8):
        trainer.advance()
    scaled, raw = recent_observations(trainer)
    positions = torch.tensor(trainer.settings.positions)
    holds = positions / positions.abs().max() == scaled[:, -3, None]
    expected = (trainer.learner.target(scaled) + trainer.settings.dqn.hold_bias * holds).argmax(-1)
    assert len(expected.unique()) > 1
    np.testing.assert_array_equal(trainer.policy()(raw), expected)

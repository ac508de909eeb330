import numpy as np
import pytest
import torch

from tradesim.backtesting.scoring import score_policy
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal
from tradesim_agents.experiments.oracle import best_band_bps
from tradesim_agents.learners.distributions import Draws
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.diagnosis import reward_rose_as_equity_fell
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import Trainer, fit


def likeliest(actor, x):
    found = actor.sample(x, Draws(actor.noise(1, len(x), torch.Generator()), *torch.empty(2, len(x))))
    return found.argmax(0) if len(found) > 1 else actor.for_env(found[0])


def problem(bars, parent=None, **given):
    settings = TrainSettings.parse({"device": "cpu", "validations": 4, "forecast.mode": "off"}, given)
    simulation = prepare_simulation(Panel(bars), settings, parent)
    splits = split_periods(simulation, settings)
    return Problem.of(simulation, splits.train, splits.validation, parent), settings


def on_fresh_bars(policy, strength):
    panel = Panel(planted_signal(50_000, strength, seed=99))
    return score_policy(policy, Simulation.build(panel, policy.settings, policy.layout), Period()), panel


@pytest.mark.parametrize(
    "given",
    [
        {"algo": "ppo", "steps": 300_000},
        {"algo": "dqn", "steps": 150_000},
        {"algo": "dqn", "steps": 150_000, "dqn.prioritised": True},
        {"algo": "grpo", "steps": 300_000},
        {"action_type": "continuous", "no_trade_band": 0.2, "steps": 800_000},
    ],
    ids=str,
)
def test_each_agent_learns_a_planted_signal(given):
    best, _ = fit(*problem(planted_signal(100_000, 0.15, seed=1), **given))
    result, panel = on_fresh_bars(best.policy, 0.15)
    assert result["return_bps"] > 0.7 * best_band_bps(panel, best.policy.settings, [0.2, 0.3, 0.4])


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_position_that_is_a_sliver_of_the_cash_is_learned_too(algo):
    given = {"algo": algo, "steps": 120_000, "sizing": "units", "cash": 1e8}
    best, _ = fit(*problem(planted_signal(20_000, 0.3, seed=1), **given))
    result, panel = on_fresh_bars(best.policy, 0.3)
    assert result["return_bps"] > 0.7 * best_band_bps(panel, best.policy.settings, [0.2])


def test_pure_v6_earns_reward_on_noise_while_losing_money_and_the_run_notices():
    _, log = fit(*problem(planted_signal(300_000, 0, seed=1), steps=800_000, reward={"pnl": 0}))
    assert np.mean([line["reward"] for line in log[-20:]]) > 0
    assert reward_rose_as_equity_fell(log)


def test_learning_to_trade_less_is_not_mistaken_for_gaming():
    log = [{"reward": -1 + i / 50, "return_bps": -2 + i / 25} for i in range(40)]
    assert not reward_rose_as_equity_fell(log)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_kl_penalty_holds_a_policy_near_its_parent(algo):
    parent = fit(*problem(planted_signal(30_000, 0.3, seed=1), algo=algo, steps=60_000))[0].policy
    flipped = planted_signal(30_000, -0.3, seed=2)
    held, free = (
        fit(*problem(flipped, parent, algo=algo, steps=100_000, kl=kl))[1]
        for kl in ({"coef": 10, "target": 0.01}, {"coef": 1e-9, "adaptive": False})
    )
    assert held[-1]["kl"] < 0.1 < free[-1]["kl"]
    assert len({line["kl_coef"] for line in held}) > 1


def test_two_three_step_episodes_give_exactly_six_samples():
    trainer = Trainer(*problem(planted_signal(500, 0, seed=1), episode_bars=3, random_start=False, num_envs=1))
    collector = trainer.learner.collector
    collector.envs.reset(seed=0)
    rollout = collector.collect(8, lambda at, observations, actions, turns: actions.zero_(), at_once=False)
    assert rollout.real[:, 0].tolist() == [True, True, True, False] * 2
    assert rollout.ended[1:, 0].tolist() == [False, False, True, False] * 2


@pytest.mark.parametrize(
    "given",
    [
        {"algo": "ppo", "num_envs": 1},
        {"algo": "ppo", "num_envs": 101, "positions": "-60,0,60", "stop_atr": 1},
        {"algo": "ppo", "num_envs": 64, "forecast.mode": "auto"},
        {"algo": "dqn", "num_envs": 101},
        {"algo": "grpo", "num_envs": 128},
    ],
    ids=str,
)
def test_a_rollout_in_one_call_equals_one_taken_step_by_step(given):
    bars = planted_signal(3000, 0.3, seed=1, volatility=0.01)
    prepared = problem(bars, episode_bars=5, steps=10**6, **given, **{"rollout.fixed_steps": 512})
    at_once, by_step = Trainer(*prepared), Trainer(*prepared)
    collect = by_step.learner.collector.collect
    by_step.learner.collector.collect = lambda steps, choose, _, *rest: collect(steps, choose, False, *rest)
    at_once.learner.collector.envs.step = None
    for _ in range(3):
        at_once.advance(), by_step.advance()
    rollouts = [each.learner.collector.buffers.first(16) for each in (at_once, by_step)]
    torch.testing.assert_close(*rollouts, rtol=0, atol=0)
    np.testing.assert_equal(at_once.learner.state(), by_step.learner.state())
    assert rollouts[0].ended.any()
    assert rollouts[0].terminated.any() == ("stop_atr" in given)


def test_an_update_stops_early_once_the_policy_has_moved_too_far():
    bars = planted_signal(2000, 0, seed=1)
    for target_kl, stopped in ((1e-9, True), (1e9, False)):
        given = {"ppo.target_kl": target_kl, "ppo.epochs": 2, "rollout.first_steps": 2048}
        trainer = Trainer(*problem(bars, num_envs=32, **given))
        assert trainer.advance()["stopped_early"] == stopped
        assert trainer.learner.optimiser.count == (1 if stopped else 16)


@pytest.mark.parametrize(
    ("envs", "fixed", "length", "steps"),
    [(48, None, 256, 1), (256, None, 256, 4), (768, None, 256, 8), (48, None, 8192, 32), (48, 256, 256, 8)],
)
def test_minibatches_follow_the_rollouts_length(envs, fixed, length, steps):
    given = {"num_envs": envs, "ppo.target_kl": 1e9, "rollout.fixed_steps": fixed}
    trainer = Trainer(*problem(planted_signal(2000, 0, seed=1), **given))
    trainer.bus["rollout_steps"] = length
    trainer.advance()
    assert trainer.learner.optimiser.count == steps


@pytest.mark.parametrize(("steered", "used"), [(0, 256), (512, 512), (1e6, 8192)])
def test_the_log_has_the_length_that_was_used(steered, used):
    trainer = Trainer(*problem(planted_signal(2000, 0, seed=1), num_envs=32))
    trainer.bus["rollout_steps"] = steered
    line = trainer.advance()
    assert line["rollout_steps"] == line["step"] == used


@pytest.mark.parametrize(("envs", "minibatches"), [(32, 48), (32, 256), (96, 7), (1, 8)])
def test_a_pass_has_as_many_minibatches_as_were_asked_for(envs, minibatches):
    given = {"num_envs": envs, "ppo.target_kl": 1e9, "ppo.minibatches": minibatches, "rollout.fixed_steps": 2048}
    trainer = Trainer(*problem(planted_signal(2000, 0, seed=1), **given))
    trainer.advance()
    assert trainer.learner.optimiser.count == minibatches


def test_a_policy_that_goes_flat_does_not_pin_the_rollout_at_its_floor():
    given = {"steps": 300_000, "rollout.first_steps": 2048}
    _, log = fit(*problem(planted_signal(20_000, 0, seed=1, volatility=5e-4), **given))
    assert log[-1]["diversity"] < 0.1
    assert np.mean([line["rollout_steps"] < 1.05 * 256 for line in log]) < 0.5


@pytest.mark.parametrize("length", [256, 8192])
def test_dqn_keeps_its_replay_ratio_at_any_rollout_length(length):
    given = {
        "algo": "dqn",
        "steps": 16_384,
        "rollout.fixed_steps": length,
        "dqn.batch_size": 384,
        "dqn.replay_ratio": 3,
    }
    trainer = Trainer(*problem(planted_signal(2000, 0, seed=1), **given))
    while not trainer.finished:
        assert trainer.advance()["rollout_steps"] == length
    assert trainer.learner.optimiser.count == 16_384 * 3 // 384


def test_the_replay_holds_no_diversity_bonus():
    tables = []
    for weight in (0.0, 50.0):
        diversity = dict.fromkeys(("baseline", "minimum", "maximum"), weight)
        trainer = Trainer(*problem(planted_signal(2000, 0, seed=1), algo="dqn", steps=2048, diversity=diversity))
        assert trainer.advance()["diversity_weight"] == weight
        tables.append(trainer.learner.replay.table)
    assert torch.equal(*tables)


def test_dqn_holds_an_exploring_action_for_several_bars():
    learner = Trainer(*problem(planted_signal(2000, 0, seed=1), algo="dqn", num_envs=256)).learner
    steps, _ = learner.update(0)
    actions = learner.collector.buffers.actions[: steps // 256]
    assert (actions[1:] != actions[:-1]).float().mean().item() == pytest.approx(1 / 8 * 2 / 3, rel=0.15)


@pytest.mark.parametrize("given", [{}, {"window": 2, "positions": "-2,0,1,2"}, {"action_type": "continuous"}], ids=str)
def test_the_compiled_policy_takes_the_networks_best_action(given):
    trainer = Trainer(*problem(planted_signal(5000, 0.3, seed=1), steps=30_000, ppo={"hold_bias": 0.1}, **given))
    for _ in range(8):
        trainer.advance()
    policy, learner = trainer.policy(), trainer.learner
    scaled = learner.collector.buffers.observations[1:9].flatten(0, 1)
    mean, deviation = (np.tile(part, policy.layout.window) for part in policy.layout.scaling)
    raw = np.c_[scaled[:, :-3].numpy() * deviation + mean, scaled[:, -3:]]
    expected = likeliest(learner.policy, scaled)
    assert len(expected.unique()) > 1
    np.testing.assert_allclose(policy(raw).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("given", [{}, {"window": 2, "positions": "-2,0,1,2"}], ids=str)
def test_the_compiled_dqn_policy_takes_the_target_networks_best_action(given):
    trainer = Trainer(*problem(planted_signal(5000, 0.3, seed=1), algo="dqn", steps=30_000, **given))
    for _ in range(8):
        trainer.advance()
    policy, learner = trainer.policy(), trainer.learner
    scaled = learner.collector.buffers.observations[1:9].flatten(0, 1)
    mean, deviation = (np.tile(part, policy.layout.window) for part in policy.layout.scaling)
    positions = torch.tensor(policy.settings.positions)
    holds = (positions / positions.abs().max())[:, None] == scaled[:, -3]
    expected = (learner.target(scaled)[:-1] + trainer.settings.dqn.hold_bias * holds).argmax(0)
    assert len(expected.unique()) > 1
    np.testing.assert_array_equal(policy(np.c_[scaled[:, :-3].numpy() * deviation + mean, scaled[:, -3:]]), expected)

"""Starts PPO from DQN's policy, in markets where the forecast's rule leaves room for a better one.

With flat proportional costs, the rule is already nearly the best policy. Where costs vary over time or with an order's
size, DQN finds a better one from far fewer bars than PPO can, since it learns from every action at once. So DQN spends
the first steps of the budget, and PPO's actor then imitates it (policy distillation; Rusu et al., 2016).
"""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from tradesim.engine import Group
from tradesim.envs import TorchAdapter
from tradesim_agents.control.bus import Bus
from tradesim_agents.forecast.attach import has_varying_spread
from tradesim_agents.learners import dqn, ppo
from tradesim_agents.learners.distributions import Categorical
from tradesim_agents.learners.factory import make_learner
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import DQN_STEPS, LearnerSettings, TrainingReward

MAX_BUDGET_SHARE = 0.25  # of the run's steps, that DQN may take
MIN_STEPS = 50_000  # with fewer, DQN is not tried
# The softmax over Q-values that the actor imitates is as decided as the forecast's rule is when PPO starts from that.
TEMPERATURE = dqn.BAND_RULE_WEIGHT / ppo.BAND_RULE_WEIGHT
IMITATION_STEPS = 500
IMITATION_BATCH = 256
IMITATION_LEARNING_RATE = 5e-3


def teacher_steps(problem: Problem, settings: LearnerSettings) -> int:
    """Return how many of a run's first steps DQN should take, to give PPO a better start than the rule. It may be 0."""
    is_plain_discrete_ppo = (settings.algo, settings.network, settings.action_type) == ("ppo", "mlp", "discrete")
    if not is_plain_discrete_ppo or problem.has_trained_parent or not _has_uneven_costs(problem):
        return 0
    steps = min(int(MAX_BUDGET_SHARE * settings.steps), DQN_STEPS)
    return steps if steps >= MIN_STEPS and problem.expected_returns is not None else 0


def _has_uneven_costs(problem: Problem) -> bool:
    """Return whether the cost of trading a unit depends on the bar or on the order's size."""
    simulation = problem.simulation
    has_flat_fees = (simulation.market.rules["groups"] & Group.FLAT_FEES).any()
    return bool(simulation.settings.has_impact or has_flat_fees or has_varying_spread(simulation, problem.train))


def train_teacher(context: LearnerContext, steps: int, progress: Callable[[float], None]) -> tuple[dqn.Dqn, int]:
    """Train DQN with its own defaults on the market of a PPO run. Return it, and the env steps that it took.

    `progress` is told the share of the steps that is done, after each update.
    """
    simulation = context.problem.simulation
    market = simulation.settings.plain()
    if simulation.settings.reward.plain() == TrainingReward().plain():
        del market["reward"]  # PPO's default gives way to DQN's
    shared = {"algo": "dqn", "steps": steps, "seed": context.settings.seed, "hidden": context.settings.hidden}
    settings = LearnerSettings.parse(market, shared)
    settings = settings.resolved(context.device, simulation.observation_size, context.ranks.size)

    problem = replace(context.problem, simulation=simulation.with_reward(settings.reward))
    bus = Bus(TorchAdapter.open_device(context.device))
    teacher = make_learner(context._replace(problem=problem, settings=settings, bus=bus))
    assert isinstance(teacher, dqn.Dqn)
    step = 0
    while step < steps:
        steps_taken, _ = teacher.update(step)
        bus.read({})  # which gives the host the next rollout's length
        step += steps_taken
        progress(min(step / steps, 1.0))
    return teacher, step


def imitate(student: ppo.Ppo, teacher: dqn.Dqn) -> None:
    """Train PPO's actor to choose as DQN does in the states of its replay, and make that the KL penalty's anchor."""
    replay = teacher.replay
    optimiser = student.optimiser
    rows_by_batch, _ = replay.draw(IMITATION_STEPS, IMITATION_BATCH, 1.0, student.generator)
    for done, rows in enumerate(rows_by_batch):
        [batch] = replay.fetch(rows, steps=1)
        wanted = Categorical(teacher.target(batch.observations) / TEMPERATURE)
        wanted.kl(student.actor(batch.observations)).mean().backward()
        optimiser.set_learning_rate(IMITATION_LEARNING_RATE * (1 - done / IMITATION_STEPS))
        optimiser.step()
    optimiser.restart(optimiser.weights)
    student.checkpointed["reference"].copy_(nn.utils.parameters_to_vector(student.actor.parameters()).detach())

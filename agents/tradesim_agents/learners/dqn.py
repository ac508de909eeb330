"""Double, dueling, n-step Q-learning."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.compiler.jit import rule
from tradesim.engine.types import Array
from tradesim.policies.models import Perceptron
from tradesim_agents.control.controllers import noise_ratio
from tradesim_agents.learners.band_rule import BandRule, with_scores
from tradesim_agents.learners.fused.columns import Column, apart, best, column, joined, one_at, softmax, total
from tradesim_agents.learners.fused.passes import Turns
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.networks import Mlp, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.replay import ReplayBuffer, n_step
from tradesim_agents.learners.rollouts import Collector, Rollout

# The KL penalty needs a distribution: a softmax over Q-values at this temperature, in deviations of reward.
TEMPERATURE = 0.1
RULE_WEIGHT = 0.2  # what the band rule takes a change of one position to cost, in the same units
MEASURES = ERROR, LOSS, KL = range(3)  # the last two add up to a batch's means


class Lesson(NamedTuple):
    """What a batch of transitions is learned from."""

    chooser: Array  # the network's outputs for the following observations
    judge: Array  # the target network's
    reference: Array  # the reference's for the observations; without any, there is no KL penalty
    weights: Array
    bonus: Array  # (actions, 1)
    unit: Array  # of reward
    kl_coef: Array
    measures: Array


@rule
def q_values(outputs: Column, x: Array, at: Any, band: BandRule) -> Column:
    """Dueling: the last output is the state's value, and the others are the actions' advantages."""
    advantages, value = apart(outputs)
    advantages = with_scores(advantages, x, at, band)
    return advantages + (value - total(advantages) / len(band.positions))


@rule
def note_action(outputs: Column, at: Any, x: Array, band: BandRule, exploring: Array, actions: Array) -> Column:
    greedy = best(q_values(outputs, x, at, band))
    actions[at] = greedy + (exploring[at] - greedy) * (exploring[at] >= 0)
    return outputs


@rule
def td_slopes(outputs: Column, at: Any, batch: Any, band: BandRule, lesson: Lesson) -> Column:
    """One network picks the next action and the other values it, so that neither's errors are maximised."""
    q, measures, size = q_values(outputs, batch.observations, at, band), lesson.measures, len(lesson.weights)
    chosen = one_at(q, best(q_values(column(outputs, lesson.chooser, at), batch.following, at, band)))
    later = total(chosen * q_values(column(outputs, lesson.judge, at), batch.following, at, band))
    earned = batch.returns[at, 0] + total(column(q, batch.taken.T, at) * column(q, lesson.bonus, 0))
    taken = one_at(q, batch.actions[at, 0])
    error = earned / lesson.unit[()] + batch.discounts[at, 0] * later - total(taken * q)
    # Squared, not Huber: a robust loss would learn the median return and ignore the tails.
    pull = error * lesson.weights[at] / size
    slopes, measures[ERROR, at], measures[LOSS, at], measures[KL, at] = taken * -pull, error, 0.5 * error * pull, 0.0
    if len(lesson.reference):
        p, log_p = softmax(q / TEMPERATURE)
        reference = q_values(column(outputs, lesson.reference, at), batch.observations, at, band)
        gaps = log_p - softmax(reference / TEMPERATURE)[1]
        kl, coef = total(p * gaps), lesson.kl_coef[()] / size
        slopes, measures[KL, at] = slopes + p * (gaps - kl) * (coef / TEMPERATURE), kl / size
        measures[LOSS, at] += coef * kl
    return joined(slopes - total(slopes) / len(band.positions), total(slopes))


class Dqn:
    def __init__(self, context: LearnerContext) -> None:
        problem, settings, _, ranks, self.bus = context
        first_weights, self.generator = context.generators()
        self.config, self.budget, self.actions = settings.dqn, settings.steps, len(settings.positions)
        self.collector = collector = Collector(context, self.generator, has_entropy=False)
        size, envs, device = collector.size, collector.num_envs, collector.device
        self.rule = collector.band_rule(RULE_WEIGHT)
        self.model = Mlp((size, *settings.hidden, self.actions + 1), 0.01 * (not self.rule.weight), first_weights).to(
            device
        )
        self.optimiser = Optimiser(self.model, self.config.max_grad_norm, ranks, self.config.weight_decay)
        self.first_epsilon = self.config.epsilon if settings.init_from or self.rule.weight else 1.0
        if problem.parent and problem.parent.learner_state:
            collector.inherit(problem.parent.learner_state, self.optimiser.weights)
        self.target, self.reference = (copy.deepcopy(self.model).requires_grad_(False) for _ in range(2))
        self.target_weights, self.reference_weights = (
            flatten(net.parameters()) for net in (self.target, self.reference)
        )
        capacity = min(max(self.config.replay_size or 0, collector.most_steps * envs), settings.steps + envs)
        self.replay = ReplayBuffer(capacity, size, self.actions, self.config.prioritised, device)
        # The action that each env is exploring with, or −1 while it follows the network.
        self.exploring = torch.randint(self.actions, (envs,), generator=self.generator, device=device)
        self.owed = 0.0  # transitions still to be learned from, to keep the replay ratio exact

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        rollout = self._gather(self.collector.length(step), step / self.budget)
        return self.collector.finish(step, rollout, self._learn(rollout, step / self.budget), self.optimiser.weights)

    def export(self) -> tuple[Perceptron, Arrays]:
        # The target network is a running mean of the weights, so its choices are steadier than the latest.
        *hidden, (weight, bias) = self.target.export()
        biases = (0.0, RULE_WEIGHT) if self.rule.weight else (self.config.hold_bias, 0.0)
        model = Perceptron([*hidden, (weight[:-1], bias[:-1])], *biases)
        return model, self.collector.bequeath(self.target_weights)

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        arrays, layout = self.collector.state(self._tensors(), weight_shapes(self.model))
        return arrays | {"replay.added": np.array(self.replay.added), "owed": np.array(self.owed)}, layout

    def restore(self, arrays: Arrays) -> None:
        self.replay.added, self.owed = int(arrays["replay.added"]), float(arrays["owed"])
        self.collector.restore(arrays, self._tensors())

    def epsilon(self, progress: float) -> float:
        first = self.first_epsilon
        return first + (self.config.epsilon - first) * min(progress / self.config.explore_share, 1)

    def _gather(self, steps: int, progress: float) -> Rollout:
        # A random action at every bar would only teach that trading costs money, so each choice lasts a while.
        shape = (steps, self.collector.num_envs)
        renews, explores = torch.rand(2, *shape, generator=self.generator, device=self.collector.device)
        choices = torch.randint(self.actions, shape, generator=self.generator, device=self.collector.device)
        choices = torch.cat([self.exploring[None], choices.where(explores < self.epsilon(progress), -1)])
        renewed = torch.arange(1, steps + 1, device=choices.device)[:, None] * (renews < 1 / self.config.explore_bars)
        exploring = choices.gather(0, renewed.cummax(0).values)
        self.exploring.copy_(exploring[-1])

        def choose(at: slice, observations: Tensor, actions: Tensor, turns: Turns) -> None:
            self.model.run(
                observations, note_action, observations, self.rule, exploring.view(-1)[at], actions, turns=turns
            )

        return self.collector.collect(steps, choose, bool(self.model.passes))

    def _learn(self, rollout: Rollout, progress: float) -> dict[str, Tensor]:
        config, replay, size = self.config, self.replay, self.config.batch_size or 0
        self.optimiser.set_learning_rate(config.learning_rate * (1 - progress))
        bonus, unit = self.collector.diversity_bonus(rollout, rollout.actions.long()), self.collector.unit

        def measure(rows: Tensor, weights: Tensor, learns: bool) -> Tensor:
            batch, measures = replay.columns(rows), rows.new_empty(len(MEASURES), len(rows))
            chooser, judge = (net.run(batch.following) for net in (self.model, self.target))
            near = self.reference.run(batch.observations) if learns and self.collector.anchored else measures[:0]
            lesson = Lesson(chooser, judge, near, weights, bonus[:, None], unit, self.bus.slot("kl_coef"), measures)
            (self.model.learn if learns else self.model.run)(batch.observations, td_slopes, batch, self.rule, lesson)
            return measures

        assert config.gamma is not None
        table = n_step(rollout, config.n_step, config.gamma, self.actions)
        fresh_errors = torch.cat(
            [measure(part, part.new_ones(len(part)), False)[ERROR] for part in table.split(4 * size)]
        )
        fresh_errors *= table[:, -1]
        replay.add(table, fresh_errors)
        batches, self.owed = divmod(self.owed + len(table) * config.replay_ratio, size)

        totals = table.new_zeros(len(MEASURES))
        for rows, weights in zip(*replay.draw(int(batches), size, 0.4 + 0.6 * progress, self.generator), strict=True):
            measures = measure(replay.table.index_select(0, rows), weights, True)
            self.optimiser.step()
            self.target_weights.lerp_(self.optimiser.weights, config.tau)
            replay.reprioritise(rows, measures[ERROR])
            totals += measures.sum(1)

        _, loss, kl = totals / max(batches, 1)
        noise = noise_ratio(fresh_errors.view(rollout.actions.shape), rollout.rewards) * unit
        self.collector.controllers.after_update(noise, torch.zeros_like(noise), kl)
        return {"loss": loss, "epsilon": loss.new_full((), self.epsilon(progress))}

    def _tensors(self) -> dict[str, Tensor]:
        held = len(self.replay)
        return self.optimiser.tensors() | {
            "target": self.target_weights,
            "reference": self.reference_weights,
            "exploring": self.exploring,
            "replay.table": self.replay.table[:held],
            "replay.priorities": self.replay.priorities[:held],
        }

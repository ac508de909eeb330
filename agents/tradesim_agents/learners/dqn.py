"""Double, dueling, n-step Q-learning."""

import copy
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tradesim.policies.models import Perceptron
from tradesim_agents.control.controllers import noise_ratio
from tradesim_agents.learners.learner import Arrays, Setup
from tradesim_agents.learners.networks import Mlp, categorical_kl, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.replay import ReplayBuffer, Transitions, n_step
from tradesim_agents.learners.rollouts import Collector, Rollout

# The KL penalty needs a distribution: a softmax over Q-values at this temperature, in deviations of reward.
TEMPERATURE = 0.1
RULE_WEIGHT = 0.2  # what the band rule takes a change of one position to cost, in the same units


def q_values(outputs: Tensor) -> Tensor:
    """Dueling: the last output is the state's value, and the others are the actions' advantages."""
    return _dueling(len(outputs) - 1, outputs.device) @ outputs


@cache
@torch.inference_mode(False)  # or one call in that mode would leave a matrix that autograd refuses
def _dueling(actions: int, device: torch.device) -> Tensor:
    """Q = advantage − the mean advantage + value, as one matrix."""
    ones = torch.ones(actions, dtype=torch.float32, device=device)
    return torch.column_stack([ones.diag() - 1 / actions, ones])


def double_target(returns: Tensor, discounts: Tensor, chooser: Tensor, judge: Tensor) -> Tensor:
    """One network picks the next action and the other values it, so that neither's errors are maximised."""
    return returns.addcmul(discounts, judge.gather(0, chooser.max(0, keepdim=True).indices)[0])


class Dqn:
    def __init__(self, setup: Setup) -> None:
        problem, settings, _, ranks, self.bus = setup
        first_weights, self.generator = setup.generators()
        self.config, self.budget, self.actions = settings.dqn, settings.steps, len(settings.positions)
        self.collector = collector = Collector(setup, self.generator, has_entropy=False)
        size, envs, device = collector.size, collector.num_envs, collector.device
        self.rule = collector.band_rule(RULE_WEIGHT)
        self.model = Mlp((size, *settings.hidden, self.actions + 1), 0.01 * (not self.rule), first_weights).to(device)
        self.optimiser = Optimiser(self.model, self.config.max_grad_norm, ranks, self.config.weight_decay)
        self.first_epsilon = self.config.epsilon if settings.init_from or self.rule else 1.0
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
        return self.collector.finish(rollout, self._learn(rollout, step / self.budget), self.optimiser.weights)

    def actor(self) -> tuple[Perceptron, Arrays]:
        # The target network is a running mean of the weights, so its choices are steadier than the latest.
        *hidden, (weight, bias) = self.target.export()
        biases = (0.0, RULE_WEIGHT) if self.rule else (self.config.hold_bias, 0.0)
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
        renewals = (renews < 1 / self.config.explore_bars).unbind()
        choices_by_step = choices.where(explores < self.epsilon(progress), -1).unbind()

        def act(step: int, observations: Tensor) -> tuple[Tensor, Tensor]:
            torch.where(renewals[step], choices_by_step[step], self.exploring, out=self.exploring)
            best = self._outputs(self.model, observations)[:-1].max(0).indices
            actions = self.exploring.where(self.exploring >= 0, best)
            return actions, actions

        return self.collector.collect(steps, act)

    def _learn(self, rollout: Rollout, progress: float) -> dict[str, Tensor]:
        config, replay, size = self.config, self.replay, self.config.batch_size or 0
        self.optimiser.rate.fill_(config.learning_rate * (1 - progress))
        with torch.no_grad():
            bonus, unit = self.collector.diversity_bonus(rollout, rollout.actions.long()), self.collector.unit
            assert config.gamma is not None
            table = n_step(rollout, config.n_step, config.gamma, self.actions)
            parts = map(replay.columns, table.split(4 * size))
            fresh_errors = torch.cat([self._errors(part, bonus, unit)[0] for part in parts])
            fresh_errors *= table[:, -1]
            replay.add(table, fresh_errors)
        batches, self.owed = divmod(self.owed + len(table) * config.replay_ratio, size)

        losses, kls = table.new_zeros(()), table.new_zeros(())
        for rows, weights in zip(*replay.draw(int(batches), size, 0.4 + 0.6 * progress, self.generator), strict=True):
            batch = replay.columns(replay.table.index_select(0, rows))
            errors, q = self._errors(batch, bonus, unit)
            # Squared, not Huber: a robust loss would learn the median return and ignore the tails.
            loss = (errors * weights) @ errors / (2 * size)
            if self.collector.anchored:
                reference = q_values(self._outputs(self.reference, batch.observations))
                kl = categorical_kl((q / TEMPERATURE).log_softmax(0), (reference / TEMPERATURE).log_softmax(0)).mean()
                loss = loss + self.bus.slot("kl_coef") * kl
                kls += kl.detach()
            self.optimiser.step(loss)
            self.target_weights.lerp_(self.optimiser.weights, config.tau)
            replay.reprioritise(rows, errors.detach())
            losses += loss.detach()

        noise = noise_ratio(fresh_errors.view(rollout.actions.shape), rollout.rewards) * unit
        self.collector.controllers.after_update(noise, torch.zeros_like(noise), kls / max(batches, 1))
        return {"loss": losses / max(batches, 1), "epsilon": losses.new_full((), self.epsilon(progress))}

    def _errors(self, batch: Transitions, bonus: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        """TD errors, and every action's Q-value."""
        with torch.no_grad():
            returns = batch.returns[:, 0].addmv(batch.taken, bonus) / unit
            chooser, judge = (self._outputs(net, batch.following) for net in (self.model, self.target))
            targets = double_target(returns, batch.discounts[:, 0], chooser[:-1], q_values(judge))
        q = q_values(self._outputs(self.model, batch.observations))
        # Not by a transposed index, from which torch 2.5 gathers the wrong values.
        return targets - q.gather(0, batch.actions[:, 0].long()[None]).squeeze(0), q

    def _outputs(self, net: Mlp, observations: Tensor) -> Tensor:
        outputs = net.forward(observations)
        return outputs + pad(self.rule.forward(observations), (0, 0, 0, 1)) if self.rule else outputs

    def _tensors(self) -> dict[str, Tensor]:
        held = len(self.replay)
        return self.optimiser.tensors() | {
            "target": self.target_weights,
            "reference": self.reference_weights,
            "exploring": self.exploring,
            "replay.table": self.replay.table[:held],
            "replay.priorities": self.replay.priorities[:held],
        }

"""Deep Q-learning (Mnih et al., 2015) that learns from every action at once (Huang, 2018, "action augmentation").

An agent's orders do not change later prices, so each bar gives the reward and the next state of every action. Each
update collects a rollout with those outcomes, adds it to the replay buffer, and takes gradient steps on `dqn_loss`.

The network is in `q_network.py`.

This file is the reference implementation. On a CPU, the compiled kernels in `fused/` compute the same actions and
gradients faster. Each run first compares the two, and uses this file alone if they differ, so an edit to the loss takes
effect. TRADESIM_ACCELERATOR=off switches `fused/` off. See "Changing a learner" in docs/development/extending.md.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.policies import Perceptron
from tradesim_agents import migrations
from tradesim_agents.control.controllers import noise_ratio
from tradesim_agents.control.settings import ROLLOUT_ENVS
from tradesim_agents.learners.distributions import Categorical
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.networks import weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.outcomes import OutcomeRecorder, depends_on_path, parent_sees_account
from tradesim_agents.learners.q_network import QNetwork
from tradesim_agents.learners.replay import ReplayBuffer, Transitions
from tradesim_agents.learners.rollouts import Collector, Rollout

# Q-values, and so these two constants, are in units of `Collector.reward_unit`.
KL_TEMPERATURE = 0.1  # of the softmax over Q-values, which gives the KL penalty the distributions that it needs
BAND_RULE_WEIGHT = 0.2  # what the forecast's band rule charges for moving by the largest position

GREEDY = -1  # in place of an exploring action: the env follows the network
INITIAL_IMPORTANCE_EXPONENT = 0.4  # prioritised replay's β, which rises to 1 over the run


class TargetSettings(NamedTuple):
    """The discount, and the exploration bonuses and reward scale that are applied to the replay's raw rewards."""

    gamma: float
    bonuses: Tensor  # (actions,): each action's current diversity bonus, which is added
    reward_unit: Tensor  # scalar: the reward that counts as 1


class LossTerms(NamedTuple):
    """A batch's loss, its KL divergence from the reference policy, and its TD errors."""

    loss: Tensor  # scalar
    reference_kl: Tensor  # scalar: from the policy that the run started with; 0 without a KL penalty
    td_errors: Tensor  # (batch, actions)


@torch.no_grad()
def td_targets(target: QNetwork, steps: Sequence[Transitions], settings: TargetSettings) -> Tensor:
    """Return the (batch, actions) Q-learning targets of `steps[0]`: the reward plus the discounted best next value.

    Any further `steps` are the transitions that followed in the same envs. They make this an n-step target: each best
    next Q-value is corrected by the TD error that the next transition shows for that action.
    """
    batch, *later_steps = steps
    next_q_values = target.after_each_action(batch.next_observations, batch.next_accounts)
    next_values = next_q_values.amax(-1)
    if later_steps:
        following = later_steps[0]
        next_errors = target.errors(td_targets(target, later_steps, settings), target(following.observations))
        next_values += following.valid[:, None] * next_errors.gather(-1, next_q_values.argmax(-1))
    rewards = (batch.rewards + settings.bonuses) / settings.reward_unit
    return rewards + settings.gamma * batch.survives * next_values


def dqn_loss(
    online: QNetwork, reference: QNetwork | None, batch: Transitions, targets: Tensor, weights: Tensor, kl_coef: Tensor
) -> LossTerms:
    """Return half the weighted mean squared TD error (Mnih et al., 2015) of all actions, plus a KL penalty.

    The error is squared because a robust loss, such as Huber's, would learn the median return and ignore the tails.
    The penalty holds a softmax over the Q-values near that of the `reference` network, if there is one.
    """
    q_values = online(batch.observations)
    td_errors = online.errors(targets, q_values)
    td_loss = 0.5 * (weights[:, None] * td_errors.square()).mean()
    if reference is None:
        return LossTerms(td_loss, torch.zeros_like(td_loss), td_errors)

    policy = Categorical(q_values / KL_TEMPERATURE)
    reference_policy = Categorical(reference(batch.observations) / KL_TEMPERATURE)
    reference_kl = policy.kl(reference_policy).mean()
    return LossTerms(td_loss + kl_coef * reference_kl, reference_kl, td_errors)


def input_penalty(online: QNetwork, td_errors: Tensor) -> Tensor:
    """Return a group lasso penalty (Yuan and Lin, 2006) on the first layer's weights, with a group for each input.

    It drops the features that do not help, by which the network would otherwise memorise the bars. It is scaled by the
    size of the TD errors, since their noise sets how useful a feature can look by chance.
    """
    first_weight, _ = online.net.layers()[0]
    return td_errors.detach().square().mean().sqrt() * torch.linalg.vector_norm(first_weight, dim=0).sum()


class Dqn:
    """The DQN learner, for discrete actions on single symbols."""

    optimiser_class: ClassVar[type[Optimiser]] = Optimiser

    def __init__(self, context: LearnerContext) -> None:
        settings = context.settings
        problem = context.problem
        self.settings = settings
        self.config = settings.dqn
        self.bus = context.bus
        self.num_actions = len(settings.positions)
        weights_generator, self.generator = context.generators()
        self.collector = Collector(context, self.generator, has_entropy=False)
        envs = self.collector.num_envs
        device = self.collector.device

        sees_account = depends_on_path(problem.simulation) or parent_sees_account(problem)
        self.recorder = OutcomeRecorder(self.collector, sees_account)
        band_rule = self.collector.band_rule(BAND_RULE_WEIGHT)
        self.online = QNetwork(problem.simulation, settings.hidden, band_rule, sees_account, weights_generator)
        self.online.to(device)
        self.optimiser = self.optimiser_class(
            self.online, self.config.max_grad_norm, context.ranks, self.config.weight_decay
        )
        shapes = weight_shapes(self.online.net)
        self.collector.load_parent(self.optimiser.weights, lambda old: migrations.upgrade_dqn_weights(old, shapes))

        self.sparsity = self.config.sparsity / math.sqrt(sum(map(len, problem.train_ranges)))

        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.target_weights = flatten(self.target.parameters())
        initial_network = copy.deepcopy(self.online).requires_grad_(False)
        self.initial_weights = flatten(initial_network.parameters())
        self.reference = initial_network if self.collector.has_reference else None

        assert self.config.replay_size is not None
        capacity = min(self.config.replay_size, settings.steps + envs)
        self.replay = ReplayBuffer(capacity, self.recorder.widths, envs, self.config.prioritised, device)
        self.replay_debt = 0.0  # transitions still to be learned from, which keeps the replay ratio exact

        # A policy that is already sensible has no need to start by acting at random.
        starts_sensible = problem.has_trained_parent or bool(band_rule.weight)
        self.initial_epsilon = self.config.epsilon if starts_sensible else 1.0
        # Like the learning rate, these schedules' values are tensors, since a CUDA graph would freeze a plain number.
        self._epsilon = torch.zeros((), device=device)
        self._importance_exponent = torch.zeros((), device=device)
        # The action that each env is exploring with, or GREEDY.
        self.exploring = torch.randint(self.num_actions, (envs,), generator=self.generator, device=device)

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Collect one rollout, store it, and learn from the replay. Return the env steps taken, and statistics."""
        assert self.config.gamma is not None
        self.follow_schedules(step / self.settings.steps)
        rollout = self.collect(self.draw_exploration(self.collector.next_length(step), self._epsilon))
        bonuses = self.collector.diversity_bonus(rollout, rollout.actions.long())
        target_settings = TargetSettings(self.config.gamma, bonuses, self.collector.reward_unit)

        table = self.recorder.table(rollout)
        noise = self.measure_noise(rollout, table, target_settings)
        losses = []
        for part in table.flatten(0, 1).split(self.replay.capacity // 2):  # a rollout may be longer than the replay
            self.replay.add(part)
            losses += self.optimise(len(part), target_settings)
        loss, reference_kl = torch.stack(losses).view(-1, 2).mean(0) if losses else noise.new_zeros(2)

        self.collector.controllers.after_update(noise, entropy=torch.zeros_like(noise), kl=reference_kl)
        statistics = {"loss": loss, "epsilon": self._epsilon.clone()}
        return self.collector.finish_update(step, rollout, statistics, self.optimiser.weights)

    def follow_schedules(self, progress: float) -> None:
        """Set the learning rate, ε and the replay's β for when the fraction `progress` of the training is done."""
        self.optimiser.set_learning_rate(self.config.learning_rate * (1 - progress))
        self._epsilon.fill_(self.epsilon(progress))
        self._importance_exponent.fill_(INITIAL_IMPORTANCE_EXPONENT + (1 - INITIAL_IMPORTANCE_EXPONENT) * progress)

    # Collecting

    def epsilon(self, progress: float) -> float:
        """Return ε, the probability of a random action, once the fraction `progress` of the training steps is done."""
        decayed = min(progress / self.config.explore_share, 1)
        return self.initial_epsilon + (self.config.epsilon - self.initial_epsilon) * decayed

    def draw_exploration(self, steps: int, epsilon: Tensor | float) -> Tensor:
        """Draw the next rollout's ε-greedy choices, as a (steps, envs) tensor of random actions or the marker `GREEDY`.

        Every action's outcome is known anyway, so exploring only brings the envs to states that the policy would not.
        Each choice is held for `explore_bars` bars on average, into the next rollout if need be.
        """
        shape = (steps, self.collector.num_envs)
        device = self.collector.device
        renew_draws, explore_draws = torch.rand(2, *shape, generator=self.generator, device=device)
        random_actions = torch.randint(self.num_actions, shape, generator=self.generator, device=device)
        new_choices = random_actions.where(explore_draws < epsilon, GREEDY)

        # Row 0 is the choice that each env already holds. Each step takes the row at which its env last chose anew.
        choices = torch.cat([self.exploring[None], new_choices])
        renews = renew_draws < 1 / self.config.explore_bars
        renewal_rows = torch.arange(1, steps + 1, device=device)[:, None] * renews
        exploration = choices.gather(0, renewal_rows.cummax(0).values)
        self.exploring.copy_(exploration[-1])
        return exploration

    def collect(self, exploration: Tensor) -> Rollout:
        """Collect an ε-greedy rollout, and record every action's outcome at each of its steps.

        The (steps, envs) `exploration` holds a random action, or GREEDY for the action with the highest Q-value.
        """

        def act(step: int, observations: Tensor) -> Tensor:
            self.recorder.record(step)
            return torch.where(exploration[step] == GREEDY, self.greedy_actions(observations), exploration[step])

        return self.collector.collect(len(exploration), act)

    def greedy_actions(self, observations: Tensor) -> Tensor:
        """Return the action with the highest Q-value for each observation."""
        return self.online(observations).argmax(-1)

    @torch.no_grad()
    def measure_noise(self, rollout: Rollout, table: Tensor, target_settings: TargetSettings) -> Tensor:
        """Return the noise ratio of the TD errors of the actions taken, by which the rollout's length is tuned.

        `table` has the rollout's (steps, envs) transitions. A few of the envs are enough for this measurement.
        """
        envs = slice(ROLLOUT_ENVS)
        batch = self.replay.unpack(table[:, envs].flatten(0, 1))
        errors = self.online.errors(td_targets(self.target, [batch], target_settings), self.online(batch.observations))
        actions = rollout.actions[:, envs]
        errors_of_taken = errors.gather(-1, actions.long().reshape(-1, 1)).view_as(actions) * rollout.valid[:, envs]
        return noise_ratio(errors_of_taken, rollout.rewards[:, envs]) * target_settings.reward_unit

    # Learning

    def optimise(self, new_transitions: int, target_settings: TargetSettings) -> list[Tensor]:
        """Take gradient steps on replayed batches, and return each batch's loss followed by its KL divergence.

        The number of transitions replayed is `new_transitions` times the `replay_ratio` setting.
        """
        batch_size = self.config.batch_size
        assert batch_size is not None
        self.replay_debt += new_transitions * self.config.replay_ratio
        batch_count, self.replay_debt = divmod(self.replay_debt, batch_size)

        exponent = self._importance_exponent
        rows_by_batch, weights_by_batch = self.replay.draw(int(batch_count), batch_size, exponent, self.generator)
        losses: list[Tensor] = []
        for rows, weights in zip(rows_by_batch, weights_by_batch, strict=True):
            terms = self.backward(self.replay.fetch(rows, self.config.n_step), weights, target_settings)
            self.optimiser.step()
            self.target_weights.lerp_(self.optimiser.weights, self.config.tau)
            self.replay.reprioritise(rows, terms.td_errors)
            losses += terms.loss, terms.reference_kl
        return losses

    def backward(self, steps: Sequence[Transitions], weights: Tensor, settings: TargetSettings) -> LossTerms:
        """Add the gradient of the loss of the batch `steps[0]`, and of the input penalty, to the network's `grad`."""
        targets = td_targets(self.target, steps, settings)
        terms = dqn_loss(self.online, self.reference, steps[0], targets, weights, self.bus.slot("kl_coef"))
        (terms.loss + self.sparsity * input_penalty(self.online, terms.td_errors)).backward()
        return LossTerms(*(term.detach() for term in terms))

    # Saving

    def export(self) -> tuple[Perceptron, Arrays]:
        """Return the target network as a model that trades, and the arrays needed to warm-start a later run from it.

        The target network is a running mean of the weights, so its choices are steadier than the online network's.
        """
        learns_from_noise = self.collector.problem.expected_returns is None and not self.target.band_rule.weight
        model = self.target.export(hold_bias=self.config.hold_bias if learns_from_noise else 0.0)
        return model, self.collector.parent_state(self.target_weights)

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays that a checkpoint must hold, and a description of their layout."""
        arrays, layout = self.collector.state(self._checkpointed(), weight_shapes(self.online.net))
        arrays["replay.added"] = np.array(self.replay.added)
        arrays["owed"] = np.array(self.replay_debt)
        return arrays, layout | {"replay.table": self.recorder.widths}

    def restore(self, arrays: Arrays) -> None:
        """Load a checkpoint's weights, optimiser state and replay buffer, so that training resumes where it stopped."""
        self.replay.set_added(int(arrays["replay.added"]))
        self.replay_debt = float(arrays["owed"])
        self.collector.restore(arrays, self._checkpointed())

    def _checkpointed(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds, under their stored names. Empty replay rows are left out."""
        filled = len(self.replay)
        return self.optimiser.tensors() | {
            "target": self.target_weights,
            "reference": self.initial_weights,
            "exploring": self.exploring,
            "replay.table": self.replay.table[:filled],
            "replay.priorities": self.replay.priorities[:filled],
        }

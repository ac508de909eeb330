"""DQN with its networks' passes and its loss's gradient run by compiled CPU kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradesim_agents.learners.dqn import GREEDY, Dqn, LossTerms, RewardShaping
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.fused.band import for_kernels
from tradesim_agents.learners.fused.dqn_epilogues import (
    ActingArguments,
    TdLossArguments,
    Term,
    choose_action,
    td_gradient,
)
from tradesim_agents.learners.fused.mlp import NO_OUTPUTS, FusedMlp
from tradesim_agents.learners.fused.rollout import collect_in_one_call
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.replay import Transitions
from tradesim_agents.learners.rollouts import Rollout


class FusedDqn(Dqn):
    """A DQN learner that runs small networks in compiled CPU kernels, with the same results as the torch `Dqn`."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._online_net = FusedMlp(self.online.net)
        self._target_net = FusedMlp(self.target.net)
        self._reference_net = FusedMlp(self.reference.net) if self.reference else None

    def collect(self, exploration: Tensor) -> Rollout:
        """Collect and return an ε-greedy rollout.

        `exploration` is (steps, envs). Each entry is a random action to take, or `GREEDY` to take the best by Q-value.
        """
        band_rule = for_kernels(self.online.band_rule)

        def make_arguments(observations: np.ndarray, actions: np.ndarray) -> ActingArguments:
            return ActingArguments(observations, band_rule, exploration.flatten().numpy(), actions)

        return collect_in_one_call(self.collector, len(exploration), self._online_net, choose_action, make_arguments)

    def act(self, observations: Tensor, exploration: Tensor) -> Tensor:
        """Return each env's ε-greedy action: its entry of `exploration` or, if that is GREEDY, the best by Q-value."""
        actions = np.empty(len(observations), np.float32)
        band_rule = for_kernels(self.online.band_rule)
        arguments = ActingArguments(observations.numpy(), band_rule, exploration.numpy(), actions)
        self._online_net.forward(arguments.observations, choose_action, arguments)
        return torch.from_numpy(actions)

    def td_errors(self, batch: Transitions, shaping: RewardShaping) -> Tensor:
        """Return each transition's target less the online network's Q-value, without learning from it."""
        weights = np.ones(len(batch.actions), np.float32)
        arguments = self._loss_arguments(batch, weights, shaping, reference_net=None)
        self._online_net.forward(arguments.observations, td_gradient, arguments)
        return torch.from_numpy(arguments.terms[Term.TD_ERROR])

    def backward(self, batch: Transitions, weights: Tensor, shaping: RewardShaping) -> LossTerms:
        """Add the gradient of the batch's loss to the online network's `grad`, and return the loss's terms."""
        arguments = self._loss_arguments(batch, weights.numpy(), shaping, self._reference_net)
        self._online_net.backward(arguments.observations, td_gradient, arguments)
        loss, reference_kl, _ = torch.from_numpy(arguments.terms).sum(1).unbind()
        return LossTerms(loss, reference_kl, torch.from_numpy(arguments.terms[Term.TD_ERROR]))

    def _loss_arguments(
        self, batch: Transitions, weights: np.ndarray, shaping: RewardShaping, reference_net: FusedMlp | None
    ) -> TdLossArguments:
        """Return the inputs of the compiled DQN loss for this batch, as NumPy arrays and numbers.

        This runs the forward passes that need no gradient: the online and target networks on the next observations, and
        any `reference_net`, which anchors the KL penalty, on the current ones.
        """
        observations = batch.observations.numpy()
        next_observations = batch.next_observations.numpy()
        reward_unit: Any = np.float32(shaping.unit.item())
        kl_coef: Any = np.float32(self.bus.slot("kl_coef").item())
        return TdLossArguments(
            observations=observations,
            next_observations=next_observations,
            action_counts=batch.action_counts.numpy(),
            actions=batch.actions.numpy(),
            returns=batch.returns.numpy(),
            discounts=batch.discounts.numpy(),
            weights=weights,
            band_rule=for_kernels(self.online.band_rule),
            online_next_outputs=self._online_net.forward(next_observations),
            target_next_outputs=self._target_net.forward(next_observations),
            has_reference=reference_net is not None,
            reference_outputs=reference_net.forward(observations) if reference_net else NO_OUTPUTS,
            bonuses=shaping.bonuses.numpy(),
            reward_unit=reward_unit,
            kl_coef=kl_coef,
            terms=np.empty((len(Term), len(observations)), np.float32),
        )

    def networks(self) -> list[Any]:
        """Return the online and target Q-networks, and the reference network that anchors the KL penalty, if any."""
        return [network for network in (self.online, self.target, self.reference) if network is not None]

    def compare(self, generator: torch.Generator) -> probe.Comparisons:
        """Return the results of the compiled kernels and of torch `Dqn` on one random batch, to check they agree."""
        rows = probe.PROBE_ROWS
        size = self.collector.observation_size
        observations = probe.random_inputs(size, self.online.band_rule, generator)
        # The batch is a view of a table, as the replay buffer's are, so that the kernels are compiled only once.
        batch = self.replay.unpack(torch.rand(rows, self.replay.table.shape[1], generator=generator))
        batch.observations.copy_(observations)
        batch.next_observations.copy_(probe.random_inputs(size, self.online.band_rule, generator))
        batch.actions.copy_(torch.randint(self.num_actions, (rows,), generator=generator))
        batch.returns.copy_(probe.heavy_tailed(generator))

        weights = 2 * torch.rand(rows, generator=generator)
        shaping = RewardShaping(bonuses=torch.rand(self.num_actions, generator=generator), unit=torch.tensor(0.7))
        exploration = torch.randint(-self.num_actions, self.num_actions, (rows,), generator=generator).clamp_min(GREEDY)
        return {
            "the chosen actions": ([self.act(observations, exploration)], [Dqn.act(self, observations, exploration)]),
            "the TD errors": ([self.td_errors(batch, shaping)], [Dqn.td_errors(self, batch, shaping)]),
            "the loss or its gradient": (
                probe.with_gradient(self.optimiser, lambda: self.backward(batch, weights, shaping)),
                probe.with_gradient(self.optimiser, lambda: Dqn.backward(self, batch, weights, shaping)),
            ),
        }

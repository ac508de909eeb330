"""DQN with its networks' passes and its loss's gradient run by compiled CPU kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradesim_agents.learners.dqn import Dqn, LossTerms, TargetSettings
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.fused.band import for_kernels
from tradesim_agents.learners.fused.dqn_kernels import (
    LossArguments,
    Scoring,
    best_values,
    bind_td_gradient,
    choose_greedily,
    finish_loss,
)
from tradesim_agents.learners.fused.mlp import FusedMlp
from tradesim_agents.learners.fused.optimiser import FusedOptimiser
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.outcomes import depends_on_path
from tradesim_agents.learners.replay import Transitions

NO_KL = torch.zeros((), dtype=torch.float32, device="cpu")


class FusedDqn(Dqn):
    """A DQN learner that runs small networks in compiled CPU kernels, with the same results as the torch `Dqn`."""

    optimiser_class = FusedOptimiser

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._online_net = FusedMlp(self.online.net, self.online.visible.numpy())
        self._target_net = FusedMlp(self.target.net, self.target.visible.numpy())
        inputs, outputs, *_ = self.online.net.sizes
        self._first_weight, self._first_gradient = (
            flat.numpy()[: inputs * outputs].reshape(outputs, inputs)
            for flat in (self.optimiser.weights, self.optimiser.gradient)
        )

    @staticmethod
    def covers(context: LearnerContext) -> bool:
        """Return whether the kernels cover this run: one-step targets, no parent, and no need to see the account."""
        problem = context.problem
        return context.settings.dqn.n_step == 1 and not problem.parent and not depends_on_path(problem.simulation)

    def greedy_actions(self, observations: Tensor) -> Tensor:
        """Return the action with the highest Q-value for each observation."""
        chosen = np.empty(len(observations), np.int64)
        inputs = np.ascontiguousarray(observations.numpy())
        choose_greedily(self._online_net.forward(inputs), self._scoring(inputs), chosen)
        return torch.from_numpy(chosen)

    def backward(self, steps: Sequence[Transitions], weights: Tensor, settings: TargetSettings) -> LossTerms:
        """Add the gradient of the batch's loss and of the input penalty to the online network's `grad`."""
        [batch] = steps
        next_inputs = batch.next_observations.numpy()
        inputs = batch.observations.numpy()
        row_weights = weights.numpy()
        td_errors = np.empty(batch.rewards.shape, np.float32)
        arguments = LossArguments(
            scoring=self._scoring(inputs),
            next_values=best_values(self._target_net.forward(next_inputs), self._scoring(next_inputs)),
            rewards=batch.rewards.numpy(),
            survives=batch.survives.numpy(),
            bonuses=settings.bonuses.numpy(),
            reward_unit=settings.reward_unit.item(),
            gamma=settings.gamma,
            weights=row_weights,
            td_errors=td_errors,
        )
        self._online_net.backward_by_ranges(inputs, bind_td_gradient, arguments)

        loss = finish_loss(td_errors, row_weights, self.sparsity, self._first_weight, self._first_gradient)
        return LossTerms(torch.from_numpy(np.array(loss, np.float32)), NO_KL, torch.from_numpy(td_errors))

    def _scoring(self, observations: np.ndarray) -> Scoring:
        """Return what turns the layers' outputs for these observations into Q-values."""
        return Scoring(observations, for_kernels(self.online.band_rule), self.online.bracket_width)

    def networks(self) -> list[Any]:
        """Return the online and target Q-networks."""
        return [self.online, self.target]

    def compare(self, generator: torch.Generator) -> probe.Comparisons:
        """Return the results of the compiled kernels and of torch `Dqn` on one random batch, to check they agree."""
        rows = probe.PROBE_ROWS
        size = self.collector.observation_size
        batch = self.replay.unpack(torch.rand(rows, self.replay.table.shape[1], generator=generator))
        batch.observations.copy_(probe.random_inputs(size, self.online.band_rule, generator))
        batch.next_observations.copy_(probe.random_inputs(size, self.online.band_rule, generator))
        batch.rewards.mul_(probe.heavy_tailed(generator)[:, None])

        weights = 2 * torch.rand(rows, generator=generator)
        settings = TargetSettings(0.8, torch.rand(self.num_actions, generator=generator), torch.tensor(0.7))
        observations = batch.observations
        return {
            "the chosen actions": (
                [self.greedy_actions(observations).float()],
                [Dqn.greedy_actions(self, observations).float()],
            ),
            "the loss or its gradient": (
                probe.with_gradient(self.optimiser, lambda: self.backward([batch], weights, settings)),
                probe.with_gradient(self.optimiser, lambda: Dqn.backward(self, [batch], weights, settings)),
            ),
        }

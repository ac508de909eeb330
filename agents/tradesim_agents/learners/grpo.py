"""Group-relative policy optimisation (Shao et al., 2024): no critic, since a group's envs share the market's noise."""

import torch
from torch import Tensor

from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.losses import Objective
from tradesim_agents.learners.policy_gradient import PolicyGradient
from tradesim_agents.learners.rollouts import Rollout


def group_advantages(rewards: Tensor, terminated: Tensor, ended: Tensor, gamma: float, group: int) -> Tensor:
    """Discounted returns of (steps, envs) rewards, less their group's mean. Each group's envs are neighbours.

    An env that was ruined restarts elsewhere, so it earns nothing more, and is out of its group from then on.
    """
    present = (terminated.cumsum(0) - terminated.long() == 0).float()
    returns = rewards * present
    rows, carried = returns.unbind(), (gamma * ~ended).unbind()
    for step in range(len(rows) - 2, -1, -1):
        rows[step].addcmul_(carried[step], rows[step + 1])
    returns, present = returns.unflatten(1, (-1, group)), present.unflatten(1, (-1, group))
    means = returns.sum(2, keepdim=True) / present.sum(2, keepdim=True).clamp_min(1)
    return ((returns - means) * present).flatten(1)


class Grpo(PolicyGradient):
    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context, context.settings.grpo, has_critic=False)
        self.group = context.settings.grpo.group

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        self.collector.regroup(self.group)
        return super().update(step)

    def estimate(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        gamma = self.config.gamma
        assert gamma is not None
        advantages = group_advantages(rewards, rollout.terminated, rollout.ended[1:], gamma, self.group)
        return torch.zeros_like(advantages), advantages

    def teach_baseline(self, inputs: Tensor, goal: Objective) -> None:
        """A group's mean has nothing to learn."""

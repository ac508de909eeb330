"""Proximal policy optimisation, with a separate actor and critic."""

from typing import cast

import torch
from torch import Tensor

from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.losses import Objective, value_slopes
from tradesim_agents.learners.networks import Mlp
from tradesim_agents.learners.policy_gradient import PolicyGradient
from tradesim_agents.learners.rollouts import Rollout

CPU_CHUNK = 16_384  # rows in a forward pass, which bounds a wide network's activations


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages of (steps, envs) rewards; `values` has a row more. Running out of bars still bootstraps."""
    advantages = rewards + gamma * values[1:] * ~terminated - values[:-1]
    rows, carried = advantages.unbind(), (gamma * lam * ~ended).unbind()
    for step in range(len(rows) - 2, -1, -1):
        rows[step].addcmul_(carried[step], rows[step + 1])
    return advantages


class Ppo(PolicyGradient):
    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context, context.settings.ppo, has_critic=True)
        self.ppo, self.critic = context.settings.ppo, cast(Mlp, self.model[1])

    def estimate(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        chunks = rollout.observations.flatten(0, 1).split(CPU_CHUNK if self.collector.device.type == "cpu" else 2**20)
        values = torch.cat([self.critic.run(chunk)[0] for chunk in chunks]).view(rollout.ended.shape)
        gamma, lam = self.ppo.gamma, self.ppo.gae_lambda
        assert gamma is not None
        return values[:-1], gae(rewards, values, rollout.terminated, rollout.ended[1:], gamma, lam)

    def teach_baseline(self, inputs: Tensor, goal: Objective) -> None:
        self.critic.learn(inputs, value_slopes, goal.samples, self.ppo.value_clip, self.ppo.value_coef, goal.measures)

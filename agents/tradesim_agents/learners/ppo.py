"""Proximal policy optimisation, with a separate actor and critic."""

import torch
from torch import Tensor

from tradesim_agents.learners.learner import Setup
from tradesim_agents.learners.policy_gradient import PolicyGradient, Samples, clipped_policy_loss
from tradesim_agents.learners.rollouts import Rollout

CPU_CHUNK = 16_384  # rows in a forward pass, which bounds a wide network's activations


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages of (steps, envs) rewards; `values` has a row more. Running out of bars still bootstraps."""
    advantages = rewards + gamma * values[1:] * ~terminated - values[:-1]
    rows, carried = advantages.unbind(), (gamma * lam * ~ended).unbind()
    for step in range(len(rows) - 2, -1, -1):
        rows[step].addcmul_(carried[step], rows[step + 1])
    return advantages


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the greater of the two squared errors, chosen by a mask."""
    errors, clipped = values - returns, values.detach().clamp(old_values - clip, old_values + clip) - returns
    errors = clipped.where(clipped.abs() > errors.detach().abs(), errors)
    return 0.5 * errors * errors


class Ppo(PolicyGradient):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.settings.ppo, has_critic=True)
        self.ppo, self.critic = setup.settings.ppo, self.model[1]

    def estimate(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        chunks = rollout.observations.flatten(0, 1).split(CPU_CHUNK if self.collector.device.type == "cpu" else 2**20)
        values = torch.cat([self.critic.forward(chunk)[0] for chunk in chunks]).view(rollout.ended.shape)
        gamma, lam = self.ppo.gamma, self.ppo.gae_lambda
        assert gamma is not None
        return values[:-1], gae(rewards, values, rollout.terminated, rollout.ended[1:], gamma, lam)

    def losses(self, observations: Tensor, batch: Samples, ratio: Tensor) -> Tensor:
        values = self.critic.forward(observations).squeeze(0)
        value_loss = clipped_value_loss(values, batch.values, batch.returns, self.ppo.value_clip)
        return clipped_policy_loss(ratio, batch.advantages, self.ppo.clip) + self.ppo.value_coef * value_loss

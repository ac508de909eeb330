"""Probability distributions over actions, one for each row of a batch.

They stand in for `torch.distributions`, whose argument checks make the host wait for a GPU, and whose categorical KL
divergence is infinite once a probability underflows. They sample from noise that the caller draws, so that a whole
rollout's noise can be drawn at once from a generator that checkpoints save.
"""

import math
from typing import Self

from torch import Tensor

STANDARD_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
LOG_SQRT_TWO_PI = STANDARD_NORMAL_ENTROPY - 0.5


class Categorical:
    """A softmax over (batch, actions) logits. An action is its index, held as float32 as a rollout stores it."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.log_probs = logits.log_softmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        """Return a random action for each row, given (batch, actions) Gumbel noise."""
        return (self.logits + noise).argmax(-1).float()

    def mode(self) -> Tensor:
        """Return each row's most likely action."""
        return self.logits.argmax(-1).float()

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log probability of each row's action."""
        return self.log_probs.gather(-1, actions.long()[:, None]).squeeze(-1)

    def entropy(self) -> Tensor:
        """Return each row's entropy, in nats."""
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def kl(self, other: Self) -> Tensor:
        """Return each row's KL divergence KL(self ‖ other), in nats."""
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1)


class Normal:
    """A normal distribution with a (batch,) mean, and one log standard deviation for all rows."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, noise: Tensor) -> Tensor:
        """Return a random action for each row, given (batch, 1) standard normal noise."""
        return self.mean + self.log_std.exp() * noise.squeeze(-1)

    def mode(self) -> Tensor:
        """Return each row's most likely action, which is its mean."""
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        """Return the log density of each row's action."""
        z_scores = (actions - self.mean) / self.log_std.exp()
        return -0.5 * z_scores.square() - (self.log_std + LOG_SQRT_TWO_PI)

    def entropy(self) -> Tensor:
        """Return each row's differential entropy, in nats."""
        return (self.log_std + STANDARD_NORMAL_ENTROPY).expand_as(self.mean)

    def kl(self, other: Self) -> Tensor:
        """Return each row's KL divergence KL(self ‖ other), in nats."""
        log_std_ratio = self.log_std - other.log_std
        mean_gap = (self.mean - other.mean) / other.log_std.exp()
        return 0.5 * ((2 * log_std_ratio).exp() + mean_gap.square() - 1) - log_std_ratio

"""The action distributions over a network's outputs. Each has two heads: one samples, and one gives a loss's slopes."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tradesim.compiler.jit import rule
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Array
from tradesim.policies.models import BandedPerceptron, Perceptron
from tradesim_agents.learners.band_rule import BandRule, with_scores, with_target
from tradesim_agents.learners.fused.columns import Column, Number, best, column, equal, exp, one_at, softmax, total
from tradesim_agents.learners.fused.passes import ONE_TURN, Head, Turns
from tradesim_agents.learners.losses import ACTION, OWN_SLOPE, Objective, weigh
from tradesim_agents.learners.networks import Mlp

NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class Reference(NamedTuple):
    """The policy that a KL penalty holds this one near."""

    outputs: Array  # its network's; without any, there is no penalty
    own: Array


class Draws(NamedTuple):
    noise: Array  # (outputs, samples)
    actions: Array  # to be written, like the last
    log_probabilities: Array


@rule
def _logits(outputs: Column, x: Array, at: Any, band: BandRule, hold_bias: Array) -> tuple[Column, Column]:
    """And which action keeps the position."""
    holds = equal(column(outputs, band.positions[:, None], 0), x[at, band.position_index])
    return with_scores(outputs + hold_bias[()] * holds, x, at, band), holds


@rule
def sample_choice(outputs: Column, at: Any, x: Array, band: BandRule, own: Array, draws: Draws) -> Column:
    logits = _logits(outputs, x, at, band, own)[0]
    (p, log_p), action = softmax(logits), best(logits + column(logits, draws.noise, at))
    draws.actions[at], draws.log_probabilities[at] = action, total(one_at(p, action) * log_p)
    return p


@rule
def choice_slopes(outputs: Column, at: Any, x: Array, band: BandRule, own: Array, near: Any, goal: Any) -> Column:
    logits, holds = _logits(outputs, x, at, band, own)
    (p, log_p), taken = softmax(logits), one_at(outputs, goal.samples[ACTION, at])
    log_q = softmax(_logits(column(p, near.outputs, at), x, at, band, near.own)[0])[1] if len(near.outputs) else log_p
    entropy, kl = -total(p * log_p), total(p * (log_p - log_q))
    by_choice, by_entropy, by_kl = weigh(total(taken * log_p), entropy, kl, at, goal)
    slopes = by_choice * (taken - p) + p * (by_kl * (log_p - log_q - kl) - by_entropy * (log_p + entropy))
    goal.measures[OWN_SLOPE, at] = total(slopes * holds)
    return slopes


@rule
def _log_density(z: Number, log_deviation: Number) -> Number:
    return 0.5 - NORMAL_ENTROPY - log_deviation - 0.5 * z * z


@rule
def sample_normal(outputs: Column, at: Any, x: Array, band: BandRule, own: Array, draws: Draws) -> Column:
    mean, z = with_target(total(outputs), x, at, band), draws.noise[0, at]
    draws.actions[at], draws.log_probabilities[at] = mean + exp(own[()]) * z, _log_density(z, own[()])
    return one_at(outputs, 0) * mean


@rule
def normal_slopes(outputs: Column, at: Any, x: Array, band: BandRule, own: Array, near: Any, goal: Any) -> Column:
    mean, anchored = total(outputs), len(near.outputs) > 0
    z = (goal.samples[ACTION, at] - with_target(mean, x, at, band)) * exp(-own[()])
    gap, other = (mean - near.outputs[0, at], near.own[()]) if anchored else (mean - mean, own[()])
    precision, widening = exp(-2 * other), exp(2 * (own[()] - other))
    kl = other - own[()] + 0.5 * (widening + gap * gap * precision - 1)
    by_choice, by_entropy, by_kl = weigh(_log_density(z, own[()]), own[()] + NORMAL_ENTROPY, kl, at, goal)
    goal.measures[OWN_SLOPE, at] = by_choice * (z * z - 1) + by_entropy + by_kl * (widening - 1)
    return one_at(outputs, 0) * (by_choice * z * exp(-own[()]) + by_kl * gap * precision)


class Distribution(nn.Module, ABC):
    heads: ClassVar[tuple[Head, Head]]

    def __init__(self, net: Mlp, band: BandRule) -> None:
        super().__init__()
        self.net, self.band = net, band

    @property
    @abstractmethod
    def own(self) -> nn.Parameter:
        """Its one parameter outside the network."""

    def sample(self, x: Tensor, draws: Draws, turns: Turns = ONE_TURN) -> Tensor:
        """Returns each action's probability, or the mean action."""
        return self.net.run(x, self.heads[0], x, self.band, self.own, draws, turns=turns)

    def learn(self, x: Tensor, reference: "Distribution | None", goal: Objective) -> None:
        """Gathers the network's gradient, and notes the measures."""
        near = Reference(reference.net.run(x), reference.own) if reference else Reference(goal.measures[:0], self.own)
        self.net.learn(x, self.heads[1], x, self.band, self.own, near, goal)


class Categorical(Distribution):
    """Chooses among `positions`. Random trading costs so much that without a bias to hold, agents stay flat."""

    heads = sample_choice, choice_slopes

    def __init__(self, net: Mlp, band: BandRule, hold_bias: float) -> None:
        super().__init__(net, band)
        self.hold_bias = nn.Parameter(torch.tensor(0.0 if band.weight else float(hold_bias)))

    @property
    def own(self) -> nn.Parameter:
        return self.hold_bias

    def export(self) -> Perceptron:
        return Perceptron(self.net.export(), self.hold_bias.item(), self.band.weight)

    def noise(self, steps: int, envs: int, generator: torch.Generator) -> Tensor:
        """Gumbel noise: the greatest noisy logit is a sample."""
        uniform = torch.rand(steps, len(self.band.positions), envs, generator=generator, device=generator.device)
        return uniform.clamp_min_(1e-20).log_().neg_().log_().neg_().transpose(0, 1).flatten(1)

    def for_env(self, actions: Tensor) -> Tensor:
        return actions

    def kinds(self, actions: Tensor) -> Tensor:
        return actions.long()

    def relative_entropy(self, entropy: Tensor) -> Tensor:
        return entropy / math.log(len(self.band.positions))


class Gaussian(Distribution):
    """Chooses any target between the least and greatest of `positions`, which it knows as −1 and 1."""

    heads = sample_normal, normal_slopes
    edges: Tensor

    def __init__(self, net: Mlp, band: BandRule, settings: MarketSettings) -> None:
        super().__init__(net, band)
        self.log_deviation = nn.Parameter(torch.tensor(-1.0))
        self.low, self.high = min(settings.positions), max(settings.positions)
        self.register_buffer("edges", torch.linspace(-1, 1, len(settings.positions) + 1)[1:-1], persistent=False)

    @property
    def own(self) -> nn.Parameter:
        return self.log_deviation

    def export(self) -> Perceptron | BandedPerceptron:
        return Perceptron(self.net.export(), rule_weight=self.band.weight)

    def noise(self, steps: int, envs: int, generator: torch.Generator) -> Tensor:
        return torch.randn(1, steps * envs, generator=generator, device=generator.device)

    def for_env(self, actions: Tensor) -> Tensor:
        # Weights that have diverged are reported after the update, not as a bad action in the middle of a rollout.
        return self.low + (actions.nan_to_num().clamp(-1, 1).double() + 1) * ((self.high - self.low) / 2)

    def kinds(self, actions: Tensor) -> Tensor:
        """Diversity is counted over equal bands of the range, as many as there are `positions`."""
        return torch.bucketize(actions, self.edges)

    def relative_entropy(self, entropy: Tensor) -> Tensor:
        """The width of a uniform choice with this entropy, as a share of the range."""
        return (entropy.exp() / 2).clamp_max(1)


class Aim(Gaussian):
    """Chooses a portfolio's scores, round which `Legs` puts the band."""

    def __init__(self, net: Mlp, band: BandRule, settings: MarketSettings, lean: float, width: float) -> None:
        super().__init__(net, band._replace(weight=0.0), settings)
        self.lean, self.width = lean, width

    def export(self) -> BandedPerceptron:
        return BandedPerceptron(self.net.export(), self.lean, self.width)

    def for_env(self, actions: Tensor) -> Tensor:
        return actions.nan_to_num()

"""The learners' networks, and the action distributions over their outputs.

Outputs are (values, batch), not (batch, values): with three actions, torch is several times faster that way round.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.engine.settings import MarketSettings
from tradesim.market.forecast import Forecast
from tradesim.policies.models import Banded, Perceptron
from tradesim.policies.network import held_positions, rule_score
from tradesim_agents.learners.fused.passes import Passes, fits


class Mlp(nn.Module):
    """Linear layers with ReLU between them. `weights` holds each layer's weight and then its bias, end to end."""

    def __init__(self, sizes: Sequence[int], last_gain: float, generator: torch.Generator) -> None:
        super().__init__()
        self.sizes, parts = tuple(sizes), []
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            gain = last_gain if index == len(sizes) - 2 else 1.0
            parts += [nn.init.orthogonal_(torch.empty(outputs, inputs), gain, generator), torch.zeros(outputs)]
        self.weights, self.lengths = nn.Parameter(nn.utils.parameters_to_vector(parts)), [p.numel() for p in parts]
        self.passes = Passes(self.sizes) if fits(self.sizes) else None

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        parts = self.weights.split_with_sizes(self.lengths)
        return [(weight.view(len(bias), -1), bias) for weight, bias in zip(parts[::2], parts[1::2], strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        if self.passes and x.is_cpu and not x.requires_grad:
            return self.passes(self.weights, x)
        *hidden, (last_weight, last_bias) = self.layers()
        for weight, bias in hidden:
            x = nn.functional.linear(x, weight, bias).relu_()
        return torch.addmm(last_bias[:, None], last_weight, x.T)

    def export(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(to_numpy(weight), to_numpy(bias)) for weight, bias in self.layers()]


def weight_shapes(model: nn.Module) -> dict[str, list[int]]:
    """Of the model's parameters in order, with each `Mlp`'s given layer by layer."""
    shapes: dict[str, list[int]] = {}
    for name, parameter in model.named_parameters():
        owner, stem = model.get_submodule(name.rpartition(".")[0]), name.removesuffix("weights")
        if isinstance(owner, Mlp):
            for index, (weight, bias) in enumerate(owner.layers()):
                shapes |= {f"{stem}weight{index}": list(weight.shape), f"{stem}bias{index}": list(bias.shape)}
        else:
            shapes[name] = list(parameter.shape)
    return shapes


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).numpy()


def categorical_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(0)


class BandRule(nn.Module):
    """The rule that a network corrects, as `best_action` applies it."""

    held: Tensor

    def __init__(self, settings: MarketSettings, forecast: Forecast, weight: float, position_at: int) -> None:
        super().__init__()
        self.band, self.risk, self.weight, self.position_at = forecast.band, forecast.risk, weight, position_at
        self.low, self.high = (pick(settings.positions) * settings.position_scale for pick in (min, max))
        self.register_buffer("held", torch.from_numpy(held_positions(settings))[:, None], persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        """Each action's score or, for a Box, the target from −1 to 1."""
        position, forecast = observations[:, self.position_at], observations[:, -1]
        if len(self.held):
            return self.weight * rule_score(self.held, position, forecast, self.band, self.risk)
        target = position.clamp((forecast - self.band) / (2 * self.risk), (forecast + self.band) / (2 * self.risk))
        return (2 * (target.clamp(self.low, self.high) - self.low) / (self.high - self.low) - 1)[None]


class Categorical(nn.Module):
    """Chooses among `positions`. Random trading costs so much that without a bias to hold, agents stay flat."""

    held: Tensor

    def __init__(
        self, net: Mlp, settings: MarketSettings, hold_bias: float, position_at: int, rule: BandRule | None = None
    ) -> None:
        super().__init__()
        self.net, self.position_at, self.rule = net, position_at, rule
        self.hold_bias = nn.Parameter(torch.tensor(0.0 if rule else float(hold_bias)))
        self.register_buffer("held", torch.from_numpy(held_positions(settings))[:, None], persistent=False)
        self.most_entropy = math.log(len(settings.positions))

    def forward(self, observations: Tensor) -> Tensor:
        """Logits."""
        logits = self.net.forward(observations).addcmul_(observations[:, self.position_at] == self.held, self.hold_bias)
        return logits.add_(self.rule.forward(observations)) if self.rule else logits

    def export(self) -> Perceptron:
        return Perceptron(self.net.export(), self.hold_bias.item(), self.rule.weight if self.rule else 0.0)

    def noise(self, steps: int, envs: int, generator: torch.Generator) -> Tensor:
        """Gumbel noise: the greatest noisy logit is a sample."""
        uniform = torch.rand(steps, len(self.held), envs, generator=generator, device=generator.device)
        return uniform.clamp_min_(1e-20).log_().neg_().log_().neg_()

    def sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        return (logits + noise).max(0).indices

    def for_env(self, actions: Tensor) -> Tensor:
        return actions

    def kinds(self, actions: Tensor) -> Tensor:
        return actions.long()

    def judge(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log probabilities, and the entropies."""
        log_p = logits.log_softmax(0)
        return log_p.gather(0, actions.long()[None]).squeeze(0), -(log_p.exp() * log_p).sum(0)

    def relative_entropy(self, entropy: Tensor) -> Tensor:
        return entropy / self.most_entropy

    def kl(self, logits: Tensor, reference: Tensor) -> Tensor:
        return categorical_kl(logits.log_softmax(0), reference.log_softmax(0))


class Gaussian(nn.Module):
    """Chooses any target between the least and greatest of `positions`, which it knows as −1 and 1."""

    edges: Tensor

    def __init__(self, net: Mlp, settings: MarketSettings, rule: BandRule | None = None) -> None:
        super().__init__()
        self.net, self.rule, self.log_deviation = net, rule, nn.Parameter(torch.tensor(-1.0))
        self.low, self.high = min(settings.positions), max(settings.positions)
        self.register_buffer("edges", torch.linspace(-1, 1, len(settings.positions) + 1)[1:-1], persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        """The mean and the log deviation, as two rows."""
        mean = self.net.forward(observations)
        mean = mean + self.rule.forward(observations) if self.rule else mean
        return torch.cat([mean, self.log_deviation.expand_as(mean)])

    def export(self) -> Perceptron | Banded:
        return Perceptron(self.net.export(), rule_weight=self.rule.weight if self.rule else 0.0)

    def noise(self, steps: int, envs: int, generator: torch.Generator) -> Tensor:
        return torch.randn(steps, envs, generator=generator, device=generator.device)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return outputs[0] + outputs[1].exp() * noise

    def for_env(self, actions: Tensor) -> Tensor:
        # Weights that have diverged are reported after the update, not as a bad action in the middle of a rollout.
        return self.low + (actions.nan_to_num().clamp(-1, 1).double() + 1) * ((self.high - self.low) / 2)

    def kinds(self, actions: Tensor) -> Tensor:
        """Diversity is counted over equal bands of the range, as many as there are `positions`."""
        return torch.bucketize(actions, self.edges)

    def judge(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_deviation = outputs
        entropy = log_deviation + 0.5 * math.log(2 * math.pi * math.e)
        return 0.5 - entropy - 0.5 * ((actions - mean) / log_deviation.exp()).square(), entropy

    def relative_entropy(self, entropy: Tensor) -> Tensor:
        """The width of a uniform choice with this entropy, as a share of the range."""
        return (entropy.exp() / 2).clamp_max(1)

    def kl(self, outputs: Tensor, reference: Tensor) -> Tensor:
        spread = (2 * outputs[1]).exp() + (outputs[0] - reference[0]).square()
        return reference[1] - outputs[1] + spread / (2 * (2 * reference[1]).exp()) - 0.5


class Aim(Gaussian):
    """Chooses a portfolio's scores, round which `Legs` puts the band."""

    def __init__(self, net: Mlp, settings: MarketSettings, lean: float, width: float) -> None:
        super().__init__(net, settings)
        self.lean, self.width = lean, width

    def export(self) -> Banded:
        return Banded(self.net.export(), self.lean, self.width)

    def for_env(self, actions: Tensor) -> Tensor:
        return actions.nan_to_num()

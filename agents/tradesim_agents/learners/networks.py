"""The learners' network.

Outputs are (values, batch), not (batch, values): with three actions, torch is several times faster that way round.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tradesim_agents.learners.fused.passes import ONE_TURN, Head, Passes, Turns, fits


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
        *hidden, (last_weight, last_bias) = self.layers()
        for weight, bias in hidden:
            x = nn.functional.linear(x, weight, bias).relu_()
        return torch.addmm(last_bias[:, None], last_weight, x.T)

    def run(self, x: Tensor, head: Head | None = None, *arguments: Any, turns: Turns = ONE_TURN) -> Tensor:
        """The outputs, or what a head makes of them. Autograd sees none of it. Only `passes` can take turns."""
        if self.passes and x.is_cpu:
            return self.passes(self.weights, x.detach(), head, arguments, None, turns)
        assert turns is ONE_TURN
        with torch.no_grad():
            return head(self.forward(x), slice(None), *arguments) if head else self.forward(x)

    def learn(self, x: Tensor, head: Head, *arguments: Any) -> None:
        """Add a loss's gradient to `weights.grad`, and to `x.grad` if it wants one. The head gives the loss's slope in
        each output."""
        if self.passes and x.is_cpu and not x.requires_grad:
            self.passes(self.weights, x, head, arguments, self.weights.grad)
            return
        with torch.enable_grad():
            outputs = self.forward(x)
        with torch.no_grad():
            outputs.backward(head(outputs, slice(None), *arguments))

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

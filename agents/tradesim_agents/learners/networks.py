"""The multilayer perceptron that every learner trains."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn


class Mlp(nn.Module):
    """Linear layers with ReLU between them. One flat parameter, `weights`, holds each layer's weight and then bias."""

    def __init__(self, sizes: Sequence[int], output_gain: float, generator: torch.Generator) -> None:
        """Initialise orthogonal weights and zero biases.

        `sizes` has the widths of the input and of each layer. `output_gain` scales the last layer's initial weights.
        """
        super().__init__()
        self.sizes = tuple(sizes)
        gains = [1.0] * (len(sizes) - 2) + [output_gain]
        parts = []
        for (inputs, outputs), gain in zip(pairwise(sizes), gains, strict=True):
            parts.append(nn.init.orthogonal_(torch.empty(outputs, inputs), gain, generator))
            parts.append(torch.zeros(outputs))
        self.weights = nn.Parameter(nn.utils.parameters_to_vector(parts))
        self._part_sizes = [part.numel() for part in parts]

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's (outputs, inputs) weight and its bias, as views of `weights`."""
        parts = self.weights.split_with_sizes(self._part_sizes)
        return [(weight.view(len(bias), -1), bias) for weight, bias in zip(parts[::2], parts[1::2], strict=True)]

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (batch, outputs) outputs for (batch, inputs) inputs."""
        *hidden_layers, (output_weight, output_bias) = self.layers()
        activations = inputs
        for weight, bias in hidden_layers:
            activations = nn.functional.linear(activations, weight, bias).relu_()
        return nn.functional.linear(activations, output_weight, output_bias)

    def export(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return a copy of each layer's weight and bias as NumPy arrays, which is how a saved policy holds them."""
        return [(to_numpy(weight), to_numpy(bias)) for weight, bias in self.layers()]


def weight_shapes(model: nn.Module) -> dict[str, list[int]]:
    """Return the shape of each of the model's parameters by name, in order, with an `Mlp`'s given layer by layer."""
    shapes: dict[str, list[int]] = {}
    for name, parameter in model.named_parameters():
        module_name, _, _ = name.rpartition(".")
        module = model.get_submodule(module_name)
        if isinstance(module, Mlp):
            prefix = name.removesuffix("weights")
            for index, (weight, bias) in enumerate(module.layers()):
                shapes[f"{prefix}weight{index}"] = list(weight.shape)
                shapes[f"{prefix}bias{index}"] = list(bias.shape)
        else:
            shapes[name] = list(parameter.shape)
    return shapes


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a copy of the tensor as a NumPy array on the host."""
    return tensor.detach().to("cpu", copy=True).numpy()

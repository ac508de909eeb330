"""Builds random networks, and runs them through the compiled passes."""

import numpy as np
import torch

from tradesim.compiler.jit import rule
from tradesim_agents.learners.fused.vectors import read_column
from tradesim_agents.learners.networks import Mlp


def random_mlp(sizes):
    """Return a network with random weights and biases, and the generator that drew them."""
    generator = torch.Generator().manual_seed(0)
    mlp = Mlp(sizes, 1.0, generator)
    for _, bias in mlp.layers():
        bias.data.normal_(0, 0.3, generator=generator)
    return mlp, generator


@rule
def given_gradient(outputs, row, gradients):
    return read_column(outputs, gradients, row)


def fused_outputs_and_gradient(fused, inputs):
    """Return a `FusedMlp`'s (rows, outputs), and the gradient of the mean of their sines."""
    outputs = fused.forward(inputs.numpy())
    weights = fused.mlp.weights
    weights.grad = torch.zeros_like(weights) if weights.grad is None else weights.grad.zero_()
    fused.backward(inputs.numpy(), given_gradient, np.cos(outputs) / outputs.size)
    return torch.from_numpy(outputs).T, weights.grad.clone()

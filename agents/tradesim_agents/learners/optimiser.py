"""AdamW over a model's parameters held in one flat tensor, so that clipping and stepping are one call each."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tradesim.errors import InputError
from tradesim_agents.ranks import Ranks

BETA1 = 0.9  # the share of its mean gradient that Adam keeps at each step
BETA2 = 0.999  # and of its mean squared gradient
EPSILON = 1e-8


def flatten(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Move the parameters into one flat tensor, of which they become views, and return that tensor."""
    parameters = list(parameters)
    weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(weights, parameters)
    return weights


def load_parent_weights(weights: Tensor, parent_weights: np.ndarray) -> None:
    """Overwrite a model's flat weights with those of the warm-start (`init_from`) policy, whose shape must match."""
    if parent_weights.shape != weights.shape:
        raise InputError(
            "The init_from policy's network has another shape. Leave `hidden` unset to take its own, "
            "and give any `network` again."
        )
    weights.copy_(torch.tensor(parent_weights))


def restore_generator(generator: torch.Generator, state: np.ndarray, seed: int) -> None:
    """Restore a random generator's saved state, or reseed it with `seed` if that came from another kind of device."""
    if len(state) == len(generator.get_state()):
        generator.set_state(torch.tensor(state))
    else:
        generator.manual_seed(seed % 2**63)


class Optimiser:
    """AdamW (Loshchilov and Hutter, 2019) with gradients averaged over the ranks and clipped by their norm.

    Its learning rate and step count are tensors on the model's device, so a step never makes the host wait for a GPU.
    """

    def __init__(self, model: nn.Module, max_grad_norm: float, ranks: Ranks, weight_decay: float = 0.0) -> None:
        self.max_grad_norm = max_grad_norm
        self.ranks = ranks
        self.weight_decay = weight_decay

        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.weights = flatten(parameters)
        self.gradient = torch.zeros_like(self.weights)
        gradient_parts = self.gradient.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, gradient_parts, strict=True):
            parameter.grad = part.view_as(parameter)

        self.first_moment = torch.zeros_like(self.weights)
        self.second_moment = torch.zeros_like(self.weights)
        self.step_count = self.weights.new_zeros(())
        self.learning_rate = self.weights.new_zeros(())

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of all later steps."""
        self.learning_rate.fill_(learning_rate)

    def step(self, skip: Tensor | None = None) -> None:
        """Take one step down the gradient that has accumulated in the parameters, and then clear the gradient.

        A `skip` of 1.0 cancels the step, and 0.0 does not. It is a tensor so that a GPU can decide without the host.
        """
        gradient = self.ranks.mean(self.gradient)
        clip_divisor = torch.linalg.vector_norm(gradient).div_(self.max_grad_norm).clamp_min_(1)
        # This is the functional form of `torch.optim.AdamW`. The class takes longer than the step itself on a small
        # network, and building one imports torch's compiler.
        adamw(
            params=[self.weights],
            grads=[gradient],
            exp_avgs=[self.first_moment],
            exp_avg_sqs=[self.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self.step_count],
            fused=True,
            grad_scale=clip_divisor,
            found_inf=skip,
            lr=self.learning_rate,
            beta1=BETA1,
            beta2=BETA2,
            eps=EPSILON,
            weight_decay=self.weight_decay,
            amsgrad=False,
            maximize=False,
        )
        gradient.zero_()

    def restart(self, weights: Tensor) -> None:
        """Set the model's weights to these, and forget every earlier gradient."""
        self.weights.copy_(weights)
        for state in (self.first_moment, self.second_moment, self.step_count):
            state.zero_()

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights and Adam's state, under the names that a checkpoint stores them by."""
        return {
            "weights": self.weights,
            "adam.mean": self.first_moment,
            "adam.square": self.second_moment,
            "adam.count": self.step_count,
        }

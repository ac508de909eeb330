"""Adam over a model's parameters laid end to end, so that clipping, averaging and stepping are one call each."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.errors import InputError
from tradesim_agents.ranks import Ranks


def flatten(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Move them into one tensor, which they become views of."""
    parameters = list(parameters)
    weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(weights, parameters)
    return weights


def load_parent_weights(weights: Tensor, parents: np.ndarray) -> None:
    if parents.shape != weights.shape:
        raise InputError(
            "The init_from policy's network has another shape. Leave `hidden` unset to take its own, "
            "and give any `network` again."
        )
    weights.copy_(torch.tensor(parents))


def restore_generator(generator: torch.Generator, state: np.ndarray, seed: int) -> None:
    """A state suits one kind of device. A run that has moved to the other kind draws afresh, from the `seed`."""
    if len(state) == len(generator.get_state()):
        generator.set_state(torch.tensor(state))
    else:
        generator.manual_seed(seed % 2**63)


class Optimiser:
    def __init__(self, model: nn.Module, max_grad_norm: float, ranks: Ranks, weight_decay: float = 0.0) -> None:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.weights = flatten(parameters)
        self.gradient = torch.zeros_like(self.weights)
        for parameter, part in zip(parameters, self.gradient.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)
        self.max_grad_norm, self.ranks, self.weight_decay = max_grad_norm, ranks, weight_decay
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.count, self.rate = self.weights.new_zeros(()), self.weights.new_zeros(())

    def set_learning_rate(self, learning_rate: float) -> None:
        self.rate.fill_(learning_rate)

    def step(self, skip: Tensor | None = None) -> None:
        """Down the gradient that has gathered in the parameters, which it clears. `skip` (1.0 or 0.0) cancels the step
        on the device, so the host need not wait to learn whether to."""
        gradient = self.ranks.mean(self.gradient)
        excess = torch.linalg.vector_norm(gradient).div_(self.max_grad_norm).clamp_min_(1)
        self.count += 1 if skip is None else 1 - skip
        torch._fused_adamw_(  # torch.optim's wrapper round this takes several times as long as the step
            [self.weights], [gradient], [self.mean], [self.square], [], [self.count],
            grad_scale=excess, found_inf=skip, lr=self.rate, beta1=0.9, beta2=0.999, eps=1e-8,
            weight_decay=self.weight_decay, amsgrad=False, maximize=False,
        )  # fmt: skip
        gradient.zero_()

    def tensors(self) -> dict[str, Tensor]:
        return {"weights": self.weights, "adam.mean": self.mean, "adam.square": self.square, "adam.count": self.count}

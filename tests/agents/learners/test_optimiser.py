"""The optimiser, against torch's own class."""

import pytest
import torch

from tradesim_agents.learners.fused.optimiser import FusedOptimiser
from tradesim_agents.learners.networks import Mlp
from tradesim_agents.learners.optimiser import Optimiser
from tradesim_agents.ranks import Ranks


def seeded():
    return torch.Generator().manual_seed(0)


def test_the_optimiser_is_clipped_adamw_and_can_skip_a_step():
    ours = Mlp((4, 8, 2), 1.0, seeded())
    theirs = Mlp((4, 8, 2), 1.0, seeded())
    inputs = torch.randn(9, 4, generator=seeded())
    optimiser = Optimiser(ours, 0.5, Ranks(), 0.1)
    optimiser.set_learning_rate(0.01)
    plain = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        for skip in (1.0, 0.0):
            ours(inputs).square().sum().backward()
            optimiser.step(skip=torch.tensor(skip))
        plain.zero_grad()
        theirs(inputs).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
    assert optimiser.step_count == 3


@pytest.mark.parametrize("gradient_size", [1e-6, 0.01, 100, float("nan")])
def test_the_compiled_step_is_torchs(gradient_size):
    optimisers = [kind(Mlp((4, 8, 2), 1.0, seeded()), 0.5, Ranks(), 0.1) for kind in (FusedOptimiser, Optimiser)]
    for optimiser in optimisers:
        optimiser.set_learning_rate(0.01)
        for gradient in torch.randn(50, len(optimiser.gradient), generator=seeded()):
            optimiser.gradient += gradient_size * gradient
            optimiser.step()
    compiled, plain = optimisers
    torch.testing.assert_close(compiled.tensors(), plain.tensors(), equal_nan=True)
    assert not compiled.gradient.any()

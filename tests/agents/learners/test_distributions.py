"""The distributions over actions, against torch's own."""

import pytest
import torch
from torch import distributions

from tradesim_agents.learners.distributions import Categorical, Normal


def categorical(generator):
    logits = 3 * torch.randn(50, 4, generator=generator)
    return Categorical(logits), distributions.Categorical(logits=logits)


def normal(generator):
    mean = torch.randn(50, generator=generator)
    log_std = torch.randn((), generator=generator)
    return Normal(mean, log_std), distributions.Normal(mean, log_std.exp())


@pytest.mark.parametrize("make", [categorical, normal])
def test_log_probabilities_entropy_kl_and_mode_are_torchs(make):
    generator = torch.Generator().manual_seed(0)
    ours, theirs = make(generator)
    our_other, their_other = make(generator)
    actions = their_other.mode.float()
    torch.testing.assert_close(ours.log_prob(actions), theirs.log_prob(actions))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(ours.kl(our_other), distributions.kl_divergence(theirs, their_other))
    torch.testing.assert_close(ours.mode(), theirs.mode.float())


def test_kl_stays_finite_where_a_probability_underflows():
    assert Categorical(torch.zeros(1, 2)).kl(Categorical(torch.tensor([[0.0, -1000]]))).item() == pytest.approx(
        499.3069
    )

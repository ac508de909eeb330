"""The network's passes, fused or torch's own, against layers written out plainly in float64."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tradesim.compiler.jit import rule
from tradesim_agents.learners.fused.columns import column
from tradesim_agents.learners.networks import Mlp


def network(sizes):
    generator = torch.Generator().manual_seed(0)
    mlp = Mlp(sizes, 1.0, generator)
    for _, bias in mlp.layers():
        bias.data.normal_(0, 0.3, generator=generator)
    return mlp, generator


def plainly(mlp, x):
    x = x.double()
    for index, (weight, bias) in enumerate(mlp.layers()):
        x = (x.relu() if index else x) @ weight.double().T + bias
    return x.T


@rule
def given_slopes(outputs, at, slopes):
    return column(outputs, slopes, at)


def with_gradient(mlp, x):
    """The outputs, and the gradient of their sines' mean."""
    outputs, mlp.weights.grad = mlp.run(x), torch.zeros_like(mlp.weights)
    mlp.learn(x, given_slopes, outputs.cos() / outputs.numel())
    return outputs, mlp.weights.grad


# A head is compiled for each number of outputs, so there are few of those.
@settings(deadline=None, max_examples=150, derandomize=True)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.sampled_from([1, 2, 3, 17]), st.integers(1, 1300))
@example([19, 64, 64], 3, 6144)
@example([15, 16, 17, 32], 17, 513)
@example([19, 256, 256], 3, 100)
@example([19, 2048, 8], 3, 100)  # few weights, but a table of 4M cells
def test_outputs_and_gradients_are_right_for_any_shape(sizes, width, rows):
    mlp, generator = network([*sizes, width])
    # Columns of a wider table, as a replay gives them, with NaN around them to expose a stray read.
    x = torch.full((rows + 2, sizes[0] + 5), torch.nan)[1:-1, 2:-3].normal_(generator=generator)
    outputs = plainly(mlp, x)
    expected = outputs.float(), *torch.autograd.grad(outputs.sin().mean(), mlp.weights)
    torch.testing.assert_close(with_gradient(mlp, x), expected, atol=1e-4, rtol=1e-4)
    assert (mlp.passes is None) == (len(sizes) == 1 or max(sizes) >= 2048 or sizes[1:] == [256, 256])


def test_a_copy_follows_its_own_weights():
    mlp, generator = network((5, 20, 2))
    other, x = copy.deepcopy(mlp), torch.randn(9, 5, generator=generator)
    other.weights.data *= 2
    torch.testing.assert_close([mlp.run(x), other.run(x)], [plainly(mlp, x).float(), plainly(other, x).float()])


def test_nan_reaches_the_outputs_of_its_own_row_and_of_no_later_pass():
    mlp, generator = network((5, 20, 7, 2))
    x = torch.randn(9, 5, generator=generator)
    before = with_gradient(mlp, x)
    outputs, gradient = with_gradient(mlp, x.index_fill(0, torch.tensor(8), torch.nan))
    assert outputs.isnan().tolist() == [[False] * 8 + [True]] * 2
    assert gradient.isnan().any()
    torch.testing.assert_close(with_gradient(mlp, x), before, atol=0, rtol=0)


@pytest.mark.parametrize("x", [torch.ones(3, 4), torch.ones(5), torch.ones(2, 3, 5), torch.ones(3, 5).double()])
def test_inputs_that_the_kernels_would_misread_are_refused(x):
    with pytest.raises(ValueError, match="rows of 5 float32 values"):
        network((5, 8, 2))[0].run(x)

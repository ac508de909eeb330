"""A network's compiled passes, and torch's, against layers written out plainly in float64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.networks import fused_outputs_and_gradient, random_mlp
from tradesim_agents.learners.fused.mlp import FusedMlp, is_small_enough


def in_float64(mlp, inputs):
    values = inputs.double()
    for index, (weight, bias) in enumerate(mlp.layers()):
        values = (values.relu() if index else values) @ weight.double().T + bias
    return values


# An epilogue is compiled for each number of outputs, so there are few of those.
@pytest.mark.slow
@settings(deadline=None, max_examples=150, derandomize=True)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.sampled_from([1, 2, 3, 17]), st.integers(1, 1300))
@example([19, 64, 64], 3, 6144)
@example([15, 16, 17, 32], 17, 513)
@example([19, 256, 256], 3, 100)
@example([19, 2048, 8], 3, 100)  # few weights, but 4M cells once they are packed
def test_outputs_and_gradients_are_right_for_any_shape(sizes, width, rows):
    mlp, generator = random_mlp([*sizes, width])
    # Columns of a wider table, as a replay gives them, with NaN around them to expose a stray read.
    inputs = torch.full((rows + 2, sizes[0] + 5), torch.nan)[1:-1, 2:-3].normal_(generator=generator)
    outputs = in_float64(mlp, inputs)
    expected = outputs.float(), *torch.autograd.grad(outputs.sin().mean(), mlp.weights)

    torch_outputs = mlp(inputs)
    by_torch = torch_outputs, *torch.autograd.grad(torch_outputs.sin().mean(), mlp.weights)
    torch.testing.assert_close(by_torch, expected, atol=1e-4, rtol=1e-4)

    is_refused = len(sizes) == 1 or max(sizes) >= 2048 or sizes[1:] == [256, 256]
    assert is_small_enough(mlp.sizes) != is_refused
    if not is_refused:
        torch.testing.assert_close(fused_outputs_and_gradient(FusedMlp(mlp), inputs), expected, atol=1e-4, rtol=1e-4)


def test_each_pass_reads_the_current_weights():
    mlp, generator = random_mlp((5, 20, 2))
    fused = FusedMlp(mlp)
    inputs = torch.randn(9, 5, generator=generator)
    for _ in range(2):
        torch.testing.assert_close(torch.from_numpy(fused.forward(inputs.numpy())).T, in_float64(mlp, inputs).float())
        mlp.weights.data *= 2


def test_nan_reaches_the_outputs_of_its_own_row_and_of_no_later_pass():
    mlp, generator = random_mlp((5, 20, 7, 2))
    fused = FusedMlp(mlp)
    inputs = torch.randn(9, 5, generator=generator)
    before = fused_outputs_and_gradient(fused, inputs)
    outputs, gradient = fused_outputs_and_gradient(fused, inputs.index_fill(0, torch.tensor(8), torch.nan))
    assert outputs.isnan().tolist() == [[False, False]] * 8 + [[True, True]]
    assert gradient.isnan().any()
    torch.testing.assert_close(fused_outputs_and_gradient(fused, inputs), before, atol=0, rtol=0)


@pytest.mark.parametrize("inputs", [torch.ones(3, 4), torch.ones(5), torch.ones(2, 3, 5), torch.ones(3, 5).double()])
def test_inputs_that_the_kernels_would_misread_are_refused(inputs):
    mlp, _ = random_mlp((5, 8, 2))
    with pytest.raises(ValueError, match="rows of 5 float32 values"):
        FusedMlp(mlp).forward(inputs.numpy())

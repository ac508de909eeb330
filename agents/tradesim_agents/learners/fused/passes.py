"""Lays a network's weights out for the kernels, and shows their passes to autograd as one operation."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from tradesim import threads
from tradesim.lanes import aligned_zeros, padded
from tradesim_agents.learners.fused import kernels

MOST_CELLS = 100_000  # a larger table leaves the cache, and torch's products are the faster
SHARE_ROWS, MOST_SHARES = 256, 8
_NOTHING = np.zeros((0, 0, 0), np.float32)


def fits(sizes: tuple[int, ...]) -> bool:
    return sum(padded(inputs + 1) for inputs in sizes[:-1]) * padded(max(sizes[1:])) <= MOST_CELLS


@cache
def _kernel(parallel: bool) -> Callable[..., None]:
    """Compiled once for any strides of the inputs and outputs."""
    real = numba.float32
    block = real[:, :, ::1]
    types = (numba.int64, numba.int64[:, ::1], real[:, ::1], real[:, :], block, real[:, :], real[:, :, :, ::1], block)
    return threads.launcher(kernels.run.compile(types), parallel)  # type: ignore[attr-defined]


class Passes:
    """One network's tables and working room, which each pass overwrites: only one thread may call it at a time."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.columns = sizes, padded(max(sizes[1:]))
        *starts, rows = np.cumsum([0, *(padded(inputs + 1) for inputs in sizes[:-1])])
        self.layers = np.array([(start, *pair) for start, pair in zip(starts, pairwise(sizes), strict=True)], np.int64)
        self.table, self.transposed = aligned_zeros(rows, self.columns), aligned_zeros(self.columns, rows)
        self.room = aligned_zeros(MOST_SHARES, len(self.layers), kernels.TILE, self.columns)
        self.sums = aligned_zeros(MOST_SHARES, rows, self.columns)
        self.spare = _NOTHING
        cells = np.arange(self.table.size, dtype=np.uint32)
        self.places = self._weights_in(cells.reshape(self.table.shape))
        self.transposed_places = self._weights_in(cells.reshape(self.transposed.shape).T)

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, (self.sizes,)  # a copy's arrays would not be aligned

    def __call__(self, weights: Tensor, x: Tensor) -> Tensor:
        """(outputs, rows) for (rows, inputs). Gradients reach the weights alone."""
        if x.shape[1:] != self.sizes[:1] or x.dtype != torch.float32:  # the kernels check nothing
            raise ValueError(f"Expected rows of {self.sizes[0]} float32 values, not {x.dtype} of shape {x.shape}.")
        if weights.requires_grad and torch.is_grad_enabled():
            return _Learning.apply(self, weights, x)
        return self.forward(weights, x, _NOTHING)

    def room_to_keep(self, rows: int) -> np.ndarray:
        """For a pass's activations. The last pass's is used again, since fresh pages cost more than the pass."""
        spare, self.spare = self.spare, _NOTHING
        return spare if spare.shape[1] >= rows else aligned_zeros(len(self.layers), rows, self.columns)

    def forward(self, weights: Tensor, x: Tensor, kept: np.ndarray) -> Tensor:
        outputs = np.empty((self.sizes[-1], x.shape[0]), np.float32)
        kernels.lay_out(weights.numpy(force=True), self.places, self.table.reshape(-1))
        self._run(self.table, x.numpy(), kept, outputs, _NOTHING)
        return torch.from_numpy(outputs)

    def backward(self, weights: Tensor, x: Tensor, kept: np.ndarray, output_gradients: Tensor) -> Tensor:
        kernels.lay_out(weights.numpy(force=True), self.transposed_places, self.transposed.reshape(-1))
        shares = self._run(self.transposed, x.numpy(), kept, output_gradients.numpy(), self.sums)
        with np.errstate(all="ignore"):  # the trainer reports a run that has diverged
            return torch.from_numpy(self.sums[:shares].sum(0).take(self.places))

    def _weights_in(self, table: np.ndarray) -> np.ndarray:
        """The cells that hold weights and biases, in the network's own order."""
        layers = [table[start : start + inputs + 1, :outputs] for start, inputs, outputs in self.layers]
        return np.concatenate([part.ravel() for layer in layers for part in (layer[:-1].T, layer[-1])])

    def _run(self, table: np.ndarray, x: np.ndarray, kept: np.ndarray, outputs: np.ndarray, sums: np.ndarray) -> int:
        # A power of two that follows from the rows alone, so that no bit of a sum depends on the number of threads.
        shares = min(1 << (len(x) // (2 * SHARE_ROWS)).bit_length(), MOST_SHARES)
        kernel = _kernel(shares > 1 and torch.get_num_threads() > 1)
        kernel(self.layers, table, x, kept, outputs, self.room[:shares], sums)
        return shares


class _Learning(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passes: Passes, weights: Tensor, x: Tensor) -> Tensor:
        context.passes = passes
        context.kept = passes.room_to_keep(len(x))
        context.save_for_backward(weights, x)
        return passes.forward(weights, x, context.kept)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = context.passes.backward(*context.saved_tensors, context.kept, *output_gradients)
        context.passes.spare = vars(context).pop("kept")
        return None, gradient, None

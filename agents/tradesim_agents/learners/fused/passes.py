"""Lays a network's weights out for the kernels, and hands them a head to run between their passes."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from tradesim.compiler import simd, threads
from tradesim.compiler.jit import compiled, index, rule
from tradesim.compiler.simd import VECTOR_WIDTH, aligned_zeros, padded
from tradesim.engine.types import Array
from tradesim_agents.learners.fused import kernels
from tradesim_agents.learners.fused.columns import Column, column, write

MAX_CELLS = 65_000  # a larger table leaves the cache, and torch's products are the faster
MAX_OUTPUTS = 32  # a head's code grows with them
SHARE_ROWS, MAX_SHARES = 256, 8
_NO_GRADIENT = np.zeros(0, np.float32)

Head = Callable[..., Column]  # a rule of (outputs, at, *arguments), in the arithmetic of `columns`


class Turns(NamedTuple):
    """The rows are so many equal turns. After the head, a task writes those rows' inputs in the next turn."""

    number: int = 1
    then: threads.Task = threads.NO_TASK


ONE_TURN = Turns()


def _heights(sizes: tuple[int, ...]) -> list[int]:
    """Of each layer in the table."""
    return [*(padded(inputs + 1) for inputs in sizes[:-2]), padded(sizes[-1] + 1)]


def fits(sizes: tuple[int, ...]) -> bool:
    return len(sizes) > 2 and sum(_heights(sizes)) * padded(max(sizes[1:])) <= MAX_CELLS and sizes[-1] <= MAX_OUTPUTS


@cache
def _kernel(parallel: bool) -> Callable[..., None]:
    """Compiled once for any strides of the inputs."""
    real, whole, tables = numba.float32, numba.int64, numba.typeof(Passes((1, VECTOR_WIDTH, 1)).tables)
    task = numba.typeof(threads.NO_TASK)
    types = (whole, whole, tables, real[::1], real[:, :], real[:, ::1], task, task, whole, real[::1])
    return threads.bind_runner(kernels.run.compile(types), parallel)  # type: ignore[attr-defined]


@cache
def _tasks(head: Head, width: int) -> Callable[..., threads.Task]:
    # Numba's cache key pickles this with all that it names, so an intrinsic must be reached through its module.
    @rule
    def on_rows(top: int, bottom: int, outputs: Array, arguments: Any) -> None:
        for at in range(top, bottom):
            write(head(column(simd.zeros(width), outputs, index(at)), index(at), *arguments), outputs, index(at))

    @compiled((head.__name__, width), _nrt=False)
    def task(room: int, outputs: Array, arguments: Any) -> threads.Task:
        return threads.make_task(on_rows, (outputs, arguments), room)

    return task


def as_arrays(given: Any) -> Any:
    if type(given) in (int, float, bool):
        return given
    if isinstance(given, Tensor):
        return given.numpy(force=True)
    return tuple.__new__(type(given), map(as_arrays, given))


class Passes:
    """One network's tables and working room, which each pass overwrites: only one thread may call it at a time."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, columns = sizes, padded(max(sizes[1:]))
        *starts, rows = np.cumsum([0, *_heights(sizes)])
        layers = np.array([(start, *pair) for start, pair in zip(starts, pairwise(sizes), strict=True)], np.int64)
        cells = np.arange(rows * columns, dtype=np.uint32)
        self.tables = kernels.Tables(
            layers,
            aligned_zeros(rows, columns),
            aligned_zeros(columns, rows),
            np.stack([_weights_in(each, layers) for each in (cells.reshape(rows, -1), cells.reshape(columns, -1).T)]),
            aligned_zeros(MAX_SHARES, 2, len(layers) - 1, kernels.TILE, columns),
            aligned_zeros(MAX_SHARES, rows, columns),
        )
        self._room = threads.TaskBuffer()

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, (self.sizes,)  # a copy's arrays would not be aligned

    def __call__(
        self,
        weights: Tensor,
        x: Tensor,
        head: Head | None,
        arguments: Any,
        gradient: Tensor | None,
        turns: Turns = ONE_TURN,
    ) -> Tensor:
        """What the head makes of the (outputs, rows) for (rows, inputs)."""
        rows = x.numpy()
        if rows.shape[1:] != self.sizes[:1] or rows.dtype != np.float32:  # the kernels check nothing
            raise ValueError(f"Expected rows of {self.sizes[0]} float32 values, not {x.dtype} of shape {x.shape}.")
        outputs, arrays = np.empty((self.sizes[-1], len(rows)), np.float32), as_arrays(arguments)
        task = _tasks(head, len(outputs))(self._room.address, outputs, arrays) if head else threads.NO_TASK
        # A power of two that follows from the rows alone, so that no bit of a sum depends on the number of threads.
        shares, cores = min(1 << (len(rows) // (2 * SHARE_ROWS)).bit_length(), MAX_SHARES), torch.get_num_threads()
        if gradient is None:
            shares = min(shares, cores, max(len(rows) // turns.number, 1))
        sums = _NO_GRADIENT if gradient is None else gradient.numpy()
        kernel = _kernel(shares > 1 and cores > 1)
        kernel(shares, self.tables, weights.numpy(force=True), rows, outputs, task, turns.then, turns.number, sums)
        return torch.from_numpy(outputs)


def _weights_in(table: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """The cells that hold weights and biases, in the network's own order."""
    *hidden, (last, inputs, outputs) = layers
    parts = [part for at, rows, width in hidden for part in (table[at : at + rows, :width].T, table[at + rows, :width])]
    parts += [table[last : last + outputs, :inputs], table[last + outputs, :outputs]]
    return np.concatenate([part.ravel() for part in parts])

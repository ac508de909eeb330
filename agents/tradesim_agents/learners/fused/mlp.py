"""Runs an `Mlp` on compiled CPU kernels, with a per-row function (an epilogue) after the forward pass."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch

from tradesim.compiler import compiled, index, rule, simd, threads
from tradesim.compiler.simd import VECTOR_WIDTH, aligned_zeros, padded
from tradesim.engine import Array
from tradesim_agents.learners.fused.kernels import TILE_ROWS, Job, Workspace, run_network
from tradesim_agents.learners.fused.vectors import Vector, read_column, write_column
from tradesim_agents.learners.networks import Mlp

MAX_CELLS = 65_000  # of packed weights; more would leave the cache, and torch's matrix products are then faster
MAX_OUTPUTS = 33  # an epilogue's code grows with them
MIN_CHUNK_ROWS = 256  # for each thread
MAX_CHUNKS = 8
NO_OUTPUTS = np.zeros((0, 0), np.float32)  # for a kernel, in place of those of a network that is absent
_NO_GRADIENT = np.zeros(0, np.float32)

# A rule of (one row's outputs, that row's index, a named tuple of arrays and numbers). What it returns replaces those
# outputs. Before a backward pass, that must be the loss's gradient with respect to them.
Epilogue = Callable[[Vector, int, Any], Vector]


def is_small_enough(sizes: tuple[int, ...], max_outputs: float = MAX_OUTPUTS) -> bool:
    """Return whether the kernels suit an MLP with these layer widths: it has a hidden layer, and fits the cache."""
    cells = sum(_layer_heights(sizes)) * padded(max(sizes[1:]))
    return len(sizes) > 2 and cells <= MAX_CELLS and sizes[-1] <= max_outputs


class FusedMlp:
    """Runs one torch `Mlp`'s forward and backward passes on compiled CPU kernels, always with its current weights.

    Each call overwrites the same scratch space, so only one Python thread may use it at a time.
    """

    def __init__(self, mlp: Mlp, visible: np.ndarray | None = None) -> None:
        """Prepare to run `mlp`. An input at which `visible` is 0 is hidden from it, as if that input were always 0."""
        self.mlp = mlp
        self._weights = mlp.weights.detach().numpy()  # a view, which follows every change that is made in place
        self._workspace = _allocate_workspace(mlp.sizes)
        if visible is not None:
            # The hidden inputs' weights are packed into a spare cell, which is never read and has no gradient.
            is_hidden = np.tile(visible == 0, mlp.sizes[1])
            self._workspace.packed_cells[: len(is_hidden)][is_hidden] = self._workspace.packed.size - 1
        self._task_buffer = threads.TaskBuffer()

    def forward(
        self,
        inputs: np.ndarray,
        epilogue: Epilogue | None = None,
        arguments: Any = None,
        steps: int = 1,
        step_envs: threads.Task = threads.NO_TASK,
    ) -> np.ndarray:
        """Return the network's (outputs, rows) for (rows, inputs), after applying any per-row `epilogue` function.

        To collect a whole rollout in one call, `inputs` has a row for each env at each of `steps` steps. After each
        step's forward pass, the `step_envs` task steps the envs and writes the next step's inputs.
        """
        rows_per_step = max(len(inputs) // steps, 1)
        chunks = min(_chunk_count(len(inputs)), torch.get_num_threads(), rows_per_step)
        outputs = self._new_outputs(inputs)
        job = Job(self._epilogue_task(epilogue, outputs, arguments), step_envs, steps, False)
        self._launch(chunks, inputs, outputs, job, _NO_GRADIENT)
        return outputs

    def backward(self, inputs: np.ndarray, epilogue: Epilogue, arguments: Any) -> None:
        """Run a forward and a backward pass, and add a loss's gradient to the weights' `grad`.

        `epilogue(outputs, row, arguments)` must return the loss's gradient with respect to one row's outputs.
        """
        self.backward_by_ranges(inputs, task_maker(epilogue, self.mlp.sizes[-1]), arguments)

    def backward_by_ranges(self, inputs: np.ndarray, bind: Callable[..., threads.Task], arguments: Any) -> None:
        """Do as `backward` does, with a compiled callback that works on a range of rows of the (outputs, rows) array.

        `bind(buffer_address, outputs, arguments)` returns that callback.
        """
        outputs = self._new_outputs(inputs)
        job = Job(bind(self._task_buffer.address, outputs, arguments), threads.NO_TASK, 1, True)
        # The chunks follow from the rows alone, so that no bit of the gradient depends on the number of threads.
        self._launch(_chunk_count(len(inputs)), inputs, outputs, job, self._gradient)

    @cached_property
    def _gradient(self) -> np.ndarray:
        """A view of the weights' `grad`, which may be changed in place but never replaced."""
        assert self.mlp.weights.grad is not None
        return self.mlp.weights.grad.numpy()

    def _new_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Allocate the (outputs, rows) array for a forward pass on `inputs`.

        Raise ValueError unless `inputs` is float32 and of the network's input width, since compiled code checks
        neither.
        """
        sizes = self.mlp.sizes
        if inputs.shape[1:] != sizes[:1] or inputs.dtype != np.float32:
            raise ValueError(f"Expected rows of {sizes[0]} float32 values, not {inputs.dtype} of shape {inputs.shape}.")
        return np.empty((sizes[-1], len(inputs)), np.float32)

    def _epilogue_task(self, epilogue: Epilogue | None, outputs: np.ndarray, arguments: Any) -> threads.Task:
        """Return a compiled callback that applies the function `epilogue` to the network outputs of a range of rows.

        The callback holds raw pointers, so the caller must keep `outputs` and the arrays in `arguments` alive.
        """
        if epilogue is None:
            return threads.NO_TASK
        return task_maker(epilogue, len(outputs))(self._task_buffer.address, outputs, arguments)

    def _launch(self, chunks: int, inputs: np.ndarray, outputs: np.ndarray, job: Job, gradient: np.ndarray) -> None:
        """Run the compiled forward pass from `inputs` to `outputs`, split into `chunks` that may run in parallel.

        `job` says what follows it: a per-row function, an env step, or a backward pass that adds to `gradient`.
        """
        thread_count = min(chunks, torch.get_num_threads())
        kernel = network_kernel(parallel=thread_count > 1)
        kernel(thread_count, chunks, self._workspace, self._weights, inputs, outputs, job, gradient)


def _chunk_count(rows: int) -> int:
    """Return how many chunks to split a batch of this many rows into, so that threads can share the work.

    It is a power of two up to `MAX_CHUNKS`. If there are several chunks, each has at least `MIN_CHUNK_ROWS` rows.
    """
    return min(1 << (rows // (2 * MIN_CHUNK_ROWS)).bit_length(), MAX_CHUNKS)


@cache
def network_kernel(parallel: bool) -> Callable[..., None]:
    """Return the compiled function that runs an MLP's forward and backward passes, on several threads if `parallel`.

    It accepts input arrays of any strides.
    """
    flat_floats = numba.float32[::1]
    argument_types = (
        numba.int64,
        numba.int64,
        numba.int64,
        numba.typeof(_allocate_workspace((1, VECTOR_WIDTH, 1))),
        flat_floats,
        numba.float32[:, :],
        numba.float32[:, ::1],
        numba.typeof(Job(threads.NO_TASK, threads.NO_TASK, 1, False)),
        flat_floats,
    )
    return threads.bind_runner(run_network.compile(argument_types), parallel)  # type: ignore[attr-defined]


@cache
def task_maker(epilogue: Epilogue, width: int) -> Callable[..., threads.Task]:
    """Return a compiled function that binds `epilogue` to its arguments, giving a callback that the MLP kernel can run.

    `epilogue` is applied to each row's network outputs, of which there are `width`.
    """

    # Numba's cache key pickles this with all that it names, so an intrinsic must be reached through its module.
    @rule
    def apply_to_rows(first: int, stop: int, outputs: Array, arguments: Any) -> None:
        for count in range(first, stop):
            row = index(count)
            row_outputs = read_column(simd.zeros(width), outputs, row)
            write_column(epilogue(row_outputs, row, arguments), outputs, row)

    @compiled((epilogue.__name__, width), _nrt=False)
    def bind(buffer_address: int, outputs: Array, arguments: Any) -> threads.Task:
        return threads.make_task(apply_to_rows, (outputs, arguments), buffer_address)

    return bind


def _layer_heights(sizes: tuple[int, ...]) -> list[int]:
    """Return how many rows each layer takes in the one table that holds an MLP's weights, with biases and padding.

    `sizes` lists the widths of the MLP's input, hidden layers and output.
    """
    hidden_heights = [padded(fan_in + 1) for fan_in in sizes[:-2]]
    return [*hidden_heights, padded(sizes[-1] + 2)]  # the last row is spare


def _allocate_workspace(sizes: tuple[int, ...]) -> Workspace:
    """Return zeroed buffers for the packed weights, activations and gradients of an MLP with these layer widths."""
    columns = padded(max(sizes[1:]))
    *starts, rows = np.cumsum([0, *_layer_heights(sizes)])
    layers = np.array([(start, *fans) for start, fans in zip(starts, pairwise(sizes), strict=True)], np.int64)
    cells = np.arange(rows * columns, dtype=np.uint32)
    tile_shape = (MAX_CHUNKS, len(layers) - 1, TILE_ROWS, columns)
    return Workspace(
        layers=layers,
        packed=aligned_zeros(rows, columns),
        transposed=aligned_zeros(columns, rows),
        packed_cells=_weight_cells(cells.reshape(rows, columns), layers),
        transposed_cells=_weight_cells(cells.reshape(columns, rows).T, layers),
        activations=aligned_zeros(*tile_shape),
        activation_gradients=aligned_zeros(*tile_shape),
        packed_gradients=aligned_zeros(MAX_CHUNKS, rows, columns),
    )


def _weight_cells(table: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """Flatten a padded table of an MLP's weights and biases into torch's parameter order, without the padding.

    Each row of `layers` gives one layer's first row in `table`, its number of inputs and its number of outputs.
    """
    parts = []
    for start, fan_in, fan_out in layers[:-1]:
        parts.append(table[start : start + fan_in, :fan_out].T)
        parts.append(table[start + fan_in, :fan_out])
    start, fan_in, fan_out = layers[-1]
    parts.append(table[start : start + fan_out, :fan_in])
    parts.append(table[start + fan_out, :fan_out])
    return np.concatenate([part.ravel() for part in parts])

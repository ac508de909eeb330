"""The trunk of a compiled network: everything from a scaled observation to the output layer's scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tradesim.compiler.enums import IntEnum
from tradesim.compiler.jit import index, rule, subroutine
from tradesim.compiler.simd import (
    BLOCK_WIDTH,
    VECTOR_WIDTH,
    add_scaled,
    aligned_zeros,
    load,
    padded,
    store,
    where_positive,
    zeros,
)
from tradesim.engine.types import Array

Layer = tuple[np.ndarray, np.ndarray]  # the (outputs, inputs) weight and the (outputs,) bias, as torch keeps them

GRU_GATES = 3  # reset, update and candidate
SCRATCH_ROWS = 3  # a GRU holds the observation and two sets of gates at once


class TrunkKind(IntEnum):
    """The architectures that a policy network's body (its trunk) can have, such as an MLP or a GRU."""

    ABSENT = 0  # nothing: a placeholder, which is never run
    MLP = 1  # linear layers with ReLU between them
    GRU = 2  # a GRU cell, and then the layers
    CUSTOM = 3  # the user's encoder, which a callback runs, and then the layers
    ONNX = 4  # a callback that runs a whole ONNX graph, and gives the action itself


class Trunk(NamedTuple):
    """The packed weights and sizes of a policy network's body, which maps an observation to output scores.

    Every `TrunkKind` uses this one tuple, so that Numba sees a single type. The output of a GRU or a custom encoder is
    kept as the network's memory, and is concatenated before the observation as the first layer's input.
    """

    kind: int  # a `TrunkKind`
    sizes: Array  # (layers + 1,) int64: the number of inputs, and then each layer's number of outputs
    weights: Array = np.zeros(0, np.float32)  # the layers, as `pack_layers` gives them
    memory_size: int = 0
    gates: Array = np.zeros(0, np.float32)  # a GRU's two packed layers: of the observation, and of the memory
    callback: int = 0  # the address of a `Callback`, for the kinds that have one

    def scratch(self) -> Array:
        """Return working space for a forward pass. The caller writes the observation into its first row."""
        widest = max([1 + GRU_GATES * self.memory_size, *self.sizes.tolist()])
        return aligned_zeros(SCRATCH_ROWS, padded(widest))


def pack_layers(layers: Sequence[Layer]) -> np.ndarray:
    """Return linear layers as one aligned float32 array, in the order in which the forward pass reads them.

    Each layer is its bias followed by its (inputs, outputs) matrix, with every row padded to whole SIMD vectors.
    """
    tables = []
    for weight, bias in layers:
        padding = padded(len(bias)) - len(bias)
        table = np.pad(np.vstack([bias, weight.T]), ((0, 0), (0, padding)))
        tables.append(table.ravel())
    cells = np.concatenate(tables)
    packed = aligned_zeros(len(cells))
    packed[:] = cells
    return packed


@rule
def run_trunk(trunk: Trunk, scratch: Array, memory: Array) -> bool:
    """Run the network's forward pass on the observation in `scratch[0]`, and return whether its outputs are finite.

    This overwrites the observation, and updates any recurrent state in `memory`. The outputs are left in
    `scratch[score_row(trunk)]`.
    """
    if trunk.kind == TrunkKind.GRU:
        _update_gru(trunk, scratch, memory)
    elif trunk.kind == TrunkKind.CUSTOM and math.isnan(run_callback(trunk, scratch, memory)):
        return False
    if trunk.memory_size:
        _prepend_memory(trunk, scratch[0], memory)

    layer_count = trunk.sizes.size - 1
    offset = 0
    for layer in range(layer_count):
        inputs = scratch[layer & 1]  # the first two rows take turns as the input and the output
        outputs = scratch[(layer + 1) & 1]
        is_hidden = layer < layer_count - 1
        offset = _linear(trunk.weights, offset, inputs, trunk.sizes[layer], outputs, trunk.sizes[layer + 1], is_hidden)

    scores = scratch[score_row(trunk)]
    for output in range(trunk.sizes[-1]):  # noqa: SIM110 (kernels have no generators)
        if not math.isfinite(scores[output]):
            return False
    return True


@rule
def score_row(trunk: Trunk) -> int:
    """Return the index of the scratch row in which `run_trunk` leaves the output layer's scores."""
    layer_count = trunk.sizes.size - 1
    return layer_count & 1


@rule
def run_callback(trunk: Trunk, scratch: Array, memory: Array) -> float:
    """Run a custom network's Python code from compiled code, and return the number that it gives, or NaN on error.

    It is passed the observation in `scratch[0]` and the network's `memory` array.
    """
    return _call_address(trunk.callback, scratch.ctypes.data, memory.ctypes.data)


@intrinsic
def _call_address(typing_context: Any, address: Any = None, inputs: Any = None, memory: Any = None) -> Any:
    """In compiled code, call the C function at `address` with two pointers, and return its float64 result."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_address, *pointers = arguments
        function_type = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * len(pointers))
        return builder.call(builder.inttoptr(function_address, function_type.as_pointer()), pointers)

    return numba.float64(numba.int64, numba.int64, numba.int64), generate


@rule
def _prepend_memory(trunk: Trunk, inputs: Array, memory: Array) -> None:
    """Turn `inputs` from `[observation]` into `[memory, observation]` in place, as the first layer expects.

    `memory` is a GRU's hidden state or a custom encoder's output.
    """
    size = trunk.memory_size
    for place in range(trunk.sizes[0] - 1, -1, -1):
        inputs[place] = memory[place] if place < size else inputs[place - size]


@rule
def _update_gru(trunk: Trunk, scratch: Array, memory: Array) -> None:
    """Update the GRU's hidden state `memory` in place from the observation in `scratch[0]`, like `torch.nn.GRUCell`."""
    size = trunk.memory_size
    observation = scratch[0]
    from_input = scratch[1]
    from_memory = scratch[2]
    observation_size = trunk.sizes[0] - size
    offset = _linear(trunk.gates, 0, observation, observation_size, from_input, GRU_GATES * size, False)
    _linear(trunk.gates, offset, memory, size, from_memory, GRU_GATES * size, False)
    for unit in range(size):
        reset = 1.0 / (1.0 + math.exp(-from_input[unit] - from_memory[unit]))
        update = 1.0 / (1.0 + math.exp(-from_input[size + unit] - from_memory[size + unit]))
        candidate = math.tanh(from_input[2 * size + unit] + reset * from_memory[2 * size + unit])
        memory[unit] = candidate + update * (memory[unit] - candidate)


@subroutine
def _linear(
    weights: Array, offset: int, inputs: Array, input_count: int, outputs: Array, output_count: int, relu: bool
) -> int:
    """Apply the packed linear layer that starts at `weights[offset]`, and return the offset of the next layer."""
    stride = (output_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH
    wide_columns = stride // BLOCK_WIDTH * BLOCK_WIDTH
    for column in range(0, wide_columns, BLOCK_WIDTH):
        wide_block = _output_block(zeros(BLOCK_WIDTH), weights, offset + column, stride, inputs, input_count, relu)
        store(wide_block, outputs, (column,))
    for column in range(wide_columns, stride, VECTOR_WIDTH):
        block = _output_block(zeros(VECTOR_WIDTH), weights, offset + column, stride, inputs, input_count, relu)
        store(block, outputs, (column,))
    return offset + (input_count + 1) * stride


@rule
def _output_block(zero: Any, weights: Array, offset: int, stride: int, inputs: Array, count: int, relu: bool) -> Any:
    """Return a SIMD vector of a layer's outputs, as wide as `zero`, whose biases start at `weights[offset]`.

    Four partial sums run side by side for speed. They are added in a fixed order, so that the result has the same bits
    on every CPU that fuses multiply and add.
    """
    sum_0 = load(zero, weights, (offset,))
    sum_1 = sum_2 = sum_3 = zero
    groups = count >> 2
    for group in range(groups):
        i = index(4 * group)
        sum_0 = add_scaled(sum_0, inputs[i], load(zero, weights, (offset + (i + 1) * stride,)))
        sum_1 = add_scaled(sum_1, inputs[i + 1], load(zero, weights, (offset + (i + 2) * stride,)))
        sum_2 = add_scaled(sum_2, inputs[i + 2], load(zero, weights, (offset + (i + 3) * stride,)))
        sum_3 = add_scaled(sum_3, inputs[i + 3], load(zero, weights, (offset + (i + 4) * stride,)))
    for i in range(4 * groups, count):
        sum_3 = add_scaled(sum_3, inputs[index(i)], load(zero, weights, (offset + (i + 1) * stride,)))
    total = add_scaled(add_scaled(sum_0, 1.0, sum_1), 1.0, add_scaled(sum_2, 1.0, sum_3))
    return where_positive(total, total) if relu else total

"""The compiled forward and backward passes of a small MLP.

A batch's rows are divided among threads. Each thread takes a small block of rows (a tile) forward through every layer,
applies a per-row function such as the loss's gradient (the epilogue), and goes backward, all while the tile is in the
CPU cache. `Workspace` describes how the weights are laid out for that.
"""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler import compiled, index, rule, subroutine, threads
from tradesim.compiler.simd import (
    BLOCK_WIDTH,
    VECTOR_WIDTH,
    add_product,
    add_scaled,
    load,
    store,
    sum_of,
    where_positive,
    width_of,
    zeros,
)
from tradesim.engine import Array

TILE_ROWS = 48
BLOCK_ROWS = 6  # of a matrix product, whose sums are held in registers at once

# How `_matmul` combines its product with `other`. Numba would compile it anew for each plain `int`.
ADD_BIAS_THEN_RELU = np.int64(0)  # the first row of `other` is the bias
ACCUMULATE = np.int64(1)  # `other` is added
MASK_BY_RELU = np.int64(2)  # the product is zeroed where `other`, a ReLU's output, is not positive


class Workspace(NamedTuple):
    """One network's weights as the kernels read them, and the kernels' scratch space.

    `packed` holds the layers one under another: a row for each input, then a row of biases. Its columns are the
    outputs, padded with zeros to a multiple of `VECTOR_WIDTH`. The last layer would be nearly all padding that way, so
    it has a row for each output, then a row of biases.
    """

    layers: Array  # (layers, 3) int64: each layer's first row in `packed`, and its numbers of inputs and outputs
    packed: Array  # (rows, columns) float32
    transposed: Array  # (columns, rows) float32: the transpose of `packed`, for the backward pass
    packed_cells: Array  # (weights,) uint32: where each of the network's flat weights goes in `packed`
    transposed_cells: Array  # (weights,) uint32: where each goes in `transposed`
    activations: Array  # (chunks, hidden layers, TILE_ROWS, columns) float32, of which each thread uses one
    activation_gradients: Array  # (chunks, hidden layers, TILE_ROWS, columns) float32
    packed_gradients: Array  # (chunks, rows, columns) float32: the weights' gradients, laid out as `packed` is


class Job(NamedTuple):
    """The optional work that the compiled MLP does after its forward pass on each block of rows.

    In order, that is a per-row function such as the loss's gradient, a step of the envs, and a backward pass.
    """

    epilogue: threads.Task  # is run on the tile's range of rows, unless it is NO_TASK
    step_envs: threads.Task  # is run next, unless it is NO_TASK; it writes the inputs of those envs' next step
    steps: int  # the rows are this many steps of the same envs, and a tile of envs takes all its steps in order
    backward: bool  # whether the epilogue leaves the loss's gradient in the outputs, to be propagated back


@subroutine
def _matmul(left: Array, right: Array, mode: np.integer, other: Array, out: Array) -> None:
    """Write `left @ right` to `out`, fused with what `mode` selects: a bias and ReLU, an addition, or a ReLU's mask.

    `other` holds the bias, the matrix to add, or the ReLU's output.
    """
    columns = right.shape[1]
    wide_columns = columns // BLOCK_WIDTH * BLOCK_WIDTH
    _matmul_columns(zeros(BLOCK_WIDTH), 0, wide_columns, left, right, mode, other, out)
    _matmul_columns(zeros(VECTOR_WIDTH), wide_columns, columns, left, right, mode, other, out)


@rule
def _matmul_columns(
    zero: Any, start: int, stop: int, left: Array, right: Array, mode: np.integer, other: Array, out: Array
) -> None:
    """Write columns `start` to `stop` of `left @ right` to `out`, six rows at a time.

    `zero` is a SIMD vector of zeros, whose width is the number of columns computed at once. `mode` says whether `other`
    is a bias to add before a ReLU, a matrix to add, or a ReLU's output to mask by.
    """
    last_row = len(left) - 1
    for column in range(start, stop, width_of(zero)):
        for top in range(0, len(left), BLOCK_ROWS):
            # The block is written out so that its sums stay in registers. A short block repeats its last row.
            row0 = index(top)
            row1 = index(min(top + 1, last_row))
            row2 = index(min(top + 2, last_row))
            row3 = index(min(top + 3, last_row))
            row4 = index(min(top + 4, last_row))
            row5 = index(min(top + 5, last_row))
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
            for count in range(len(right)):
                inner = index(count)  # left plain, LLVM would step a pointer for each row, and run out of registers
                right_values = load(zero, right, (inner, column))
                sum0 = add_scaled(sum0, left[row0, inner], right_values)
                sum1 = add_scaled(sum1, left[row1, inner], right_values)
                sum2 = add_scaled(sum2, left[row2, inner], right_values)
                sum3 = add_scaled(sum3, left[row3, inner], right_values)
                sum4 = add_scaled(sum4, left[row4, inner], right_values)
                sum5 = add_scaled(sum5, left[row5, inner], right_values)
            for row in range(top, min(top + BLOCK_ROWS, len(left))):
                store(_combine(sum0, mode, other, row, column), out, (row, column))
                sum0, sum1, sum2, sum3, sum4 = sum1, sum2, sum3, sum4, sum5  # the next row's sum moves to the front


@rule
def _combine(products: Any, mode: np.integer, other: Array, row: int, column: int) -> Any:
    """Return `products`, one SIMD vector of a matrix product starting at (`row`, `column`), after a final operation.

    `mode` selects it: add the bias `other` and apply ReLU, add the matrix `other`, or zero the entries where `other` is
    not positive, as ReLU's backward pass does.
    """
    if mode == MASK_BY_RELU:
        return where_positive(load(products, other, (row, column)), products)
    other_row = row if mode == ACCUMULATE else 0
    sums = add_scaled(products, 1.0, load(products, other, (other_row, column)))
    return where_positive(sums, sums) if mode == ADD_BIAS_THEN_RELU else sums


@rule
def _forward(layers: Array, packed: Array, inputs: Array, activations: Array, outputs: Array) -> None:
    """Run a block of input rows forward through the MLP, filling `activations` and the (outputs, rows) `outputs`."""
    for layer in range(len(activations)):
        start, fan_in, fan_out = layers[layer]
        layer_inputs = activations[layer - 1] if layer else inputs
        weights = packed[start : start + fan_in, :fan_out]
        biases = packed[start + fan_in :, :]
        _matmul(layer_inputs, weights, ADD_BIAS_THEN_RELU, biases, activations[layer])

    # The last layer has few outputs, so each is a dot product. Four rows' products run side by side.
    start, fan_in, fan_out = layers[-1]
    hidden = activations[-1]
    last_row = len(inputs) - 1
    zero = zeros(VECTOR_WIDTH)
    for top in range(0, len(inputs), 4):
        row0 = index(top)
        row1 = index(min(top + 1, last_row))
        row2 = index(min(top + 2, last_row))
        row3 = index(min(top + 3, last_row))
        for count in range(fan_out):
            output = index(count)
            sum0 = sum1 = sum2 = sum3 = zero
            for column in range(0, fan_in, VECTOR_WIDTH):
                output_weights = load(zero, packed, (start + output, column))
                sum0 = add_product(sum0, output_weights, load(zero, hidden, (row0, column)))
                sum1 = add_product(sum1, output_weights, load(zero, hidden, (row1, column)))
                sum2 = add_product(sum2, output_weights, load(zero, hidden, (row2, column)))
                sum3 = add_product(sum3, output_weights, load(zero, hidden, (row3, column)))
            bias = packed[start + fan_out, output]
            outputs[output, row0] = sum_of(sum0) + bias
            outputs[output, row1] = sum_of(sum1) + bias
            outputs[output, row2] = sum_of(sum2) + bias
            outputs[output, row3] = sum_of(sum3) + bias


@rule
def _backward(
    workspace: Workspace,
    inputs: Array,
    activations: Array,
    output_gradients: Array,
    activation_gradients: Array,
    packed_gradients: Array,
) -> None:
    """Backpropagate a block of rows' output gradients through the MLP, adding the weights' to `packed_gradients`."""
    start, fan_in, fan_out = workspace.layers[-1]
    last_inputs = activations[-1, :, :fan_in]
    weight_gradients = packed_gradients[start:, :]
    _matmul(output_gradients, last_inputs, ACCUMULATE, weight_gradients, weight_gradients)
    for output in range(fan_out):
        bias_gradient = weight_gradients[fan_out, output]
        for row in range(len(inputs)):
            bias_gradient += output_gradients[output, row]
        weight_gradients[fan_out, output] = bias_gradient
    last_weights = workspace.packed[start : start + fan_out, :fan_in]
    _matmul(output_gradients.T, last_weights, MASK_BY_RELU, last_inputs, activation_gradients[-1])

    for layer in range(len(activations) - 1, -1, -1):
        start, fan_in, fan_out = workspace.layers[layer]
        layer_inputs = activations[layer - 1, :, :fan_in] if layer else inputs
        gradients = activation_gradients[layer, :, :fan_out]
        weight_gradients = packed_gradients[start:, :]
        _matmul(layer_inputs.T, gradients, ACCUMULATE, weight_gradients, weight_gradients)
        wide_columns = fan_out // BLOCK_WIDTH * BLOCK_WIDTH
        _add_rows(zeros(BLOCK_WIDTH), 0, wide_columns, gradients, weight_gradients[fan_in])  # the biases' gradients
        _add_rows(zeros(VECTOR_WIDTH), wide_columns, fan_out, gradients, weight_gradients[fan_in])
        if layer:
            weights = workspace.transposed[:fan_out, start : start + fan_in]
            _matmul(gradients, weights, MASK_BY_RELU, layer_inputs, activation_gradients[layer - 1])


@rule
def _add_rows(zero: Any, start: int, stop: int, table: Array, totals: Array) -> None:
    """Add columns `start` to `stop` of every row of `table` to `totals`, in SIMD vectors as wide as `zero`."""
    for column in range(start, stop, width_of(zero)):
        sums = load(zero, totals, (column,))
        for row in range(len(table)):
            sums = add_scaled(sums, 1.0, load(zero, table, (row, column)))
        store(sums, totals, (column,))


@rule
def _run_chunks(
    first_chunk: int, stop_chunk: int, chunks: int, workspace: Workspace, inputs: Array, outputs: Array, job: Job
) -> None:
    """Run one thread's share of the batch's chunks. They use the same activations, which so stay in its cache."""
    for chunk in range(first_chunk, stop_chunk):
        _run_chunk(chunk, chunks, first_chunk, workspace, inputs, outputs, job)


@rule
def _run_chunk(
    chunk: int, chunks: int, scratch: int, workspace: Workspace, inputs: Array, outputs: Array, job: Job
) -> None:
    """Run the forward pass, and then the work that `job` names, on one chunk of the batch's rows, in small blocks.

    If the batch holds several env steps, the chunk has the same rows of every step. `scratch` says which of the
    workspace's activations it may use.
    """
    rows_per_step = len(inputs) // job.steps
    first = chunk * rows_per_step // chunks
    stop = (chunk + 1) * rows_per_step // chunks
    packed_gradients = workspace.packed_gradients[chunk]
    if job.backward:
        for row in range(len(packed_gradients)):
            for column in range(0, packed_gradients.shape[1], VECTOR_WIDTH):
                store(zeros(VECTOR_WIDTH), packed_gradients, (row, column))

    for tile_start in range(first, stop, TILE_ROWS):
        rows = min(TILE_ROWS, stop - tile_start)
        activations = workspace.activations[scratch, :, :rows]
        activation_gradients = workspace.activation_gradients[scratch, :, :rows]
        for top in range(tile_start, len(inputs), rows_per_step):
            tile_inputs = inputs[top : top + rows]
            tile_outputs = outputs[:, top : top + rows]
            _forward(workspace.layers, workspace.packed, tile_inputs, activations, tile_outputs)
            for task in (job.epilogue, job.step_envs):
                code_address, _ = task
                if code_address:
                    threads.run_task(task, top, top + rows)
            if job.backward:
                _backward(workspace, tile_inputs, activations, tile_outputs, activation_gradients, packed_gradients)


@rule
def _pack(weights: Array, cells: Array, table: Array) -> None:
    """Copy the network's flat weight vector into the kernels' padded `table`, at the flat indices in `cells`."""
    flat_table = table.flat
    for weight in range(len(cells)):
        # Writing a value that has not changed would still take its line out of the other cores' caches.
        if flat_table[cells[weight]] != weights[weight]:
            flat_table[cells[weight]] = weights[weight]


@rule
def _add_gradients(workspace: Workspace, chunks: int, gradient: Array) -> None:
    """Sum the weight gradients of the batch's chunks in a fixed order, and add the total to the flat `gradient`."""
    totals = workspace.packed_gradients[0]
    for chunk in range(1, chunks):
        for row in range(len(totals)):
            for column in range(0, totals.shape[1], VECTOR_WIDTH):
                part = load(zeros(VECTOR_WIDTH), workspace.packed_gradients, (chunk, row, column))
                store(add_scaled(load(part, totals, (row, column)), 1.0, part), totals, (row, column))
    flat_totals = totals.flat
    for weight in range(len(gradient)):
        gradient[weight] += flat_totals[workspace.packed_cells[weight]]


@compiled(_nrt=False)
def run_network(
    runner: int,
    thread_count: int,
    chunks: int,
    workspace: Workspace,
    weights: Array,
    inputs: Array,
    outputs: Array,
    job: Job,
    gradient: Array,
) -> None:
    """Run the MLP with these flat `weights` on `inputs` (rows, features), and write to `outputs` (outputs, rows).

    The rows are divided into `chunks` parts, which `runner` shares among `thread_count` threads. `job` names any
    further work on each row, such as computing a loss's gradient. If it asks for a backward pass, the weights' gradient
    is added to `gradient`.
    """
    _pack(weights, workspace.packed_cells, workspace.packed)
    if job.backward:
        _pack(weights, workspace.transposed_cells, workspace.transposed)
    task = threads.make_task(_run_chunks, (chunks, workspace, inputs, outputs, job), None)
    threads.parallel_for(runner, thread_count, chunks, task)
    if job.backward:
        _add_gradients(workspace, chunks, gradient)

"""Takes a tile of rows through every layer while it is in the cache, with one thread to each share of the rows.

`table` holds the layers one under another: a row for each input, then a row of biases. Its columns are the outputs,
padded with zeros to a multiple of `LANES`. A row of `layers` is a layer's first row in it, its inputs and its outputs.
"""

from typing import Any

import numba
import numpy as np

from tradesim.compiling import compiled, index, rule
from tradesim.engine.tables import Array
from tradesim_agents.learners.fused.lanes import LANES, add_scaled, load, store, where_positive, zeros

TILE = 48  # rows
# How `_multiply` finishes a product with `other`. Numba would compile it anew for each plain `int`.
ADD_BIAS, ADD_BIAS_THEN_RELU, ADD, GATE = np.arange(4)


@compiled(_nrt=False)
def lay_out(weights: Array, places: Array, cells: Array) -> None:
    for weight in range(len(places)):
        cells[places[weight]] = weights[weight]


@compiled(_nrt=False)
def _multiply(a: Array, b: Array, finish: np.integer, other: Array, out: Array) -> None:
    """`a @ b`, in blocks of 6 rows by `LANES` columns: that many sums just fit AVX2's registers."""
    last = len(a) - 1
    for top in range(0, len(a), 6):
        # A short block repeats its last row.
        a0, a1, a2 = a[index(top)], a[index(min(top + 1, last))], a[index(min(top + 2, last))]
        a3, a4, a5 = a[index(min(top + 3, last))], a[index(min(top + 4, last))], a[index(min(top + 5, last))]
        for column in range(0, b.shape[1], LANES):
            s0 = s1 = s2 = s3 = s4 = s5 = zeros()
            for count in range(len(b)):
                k = index(count)  # left plain, LLVM would step a pointer for each row, and run out of registers
                values = load(b, k, column)
                s0, s1, s2 = add_scaled(s0, a0[k], values), add_scaled(s1, a1[k], values), add_scaled(s2, a2[k], values)
                s3, s4, s5 = add_scaled(s3, a3[k], values), add_scaled(s4, a4[k], values), add_scaled(s5, a5[k], values)
            for below, sums in enumerate((s0, s1, s2, s3, s4, s5)):
                if top + below <= last:
                    store(out, top + below, column, _finished(sums, finish, other, top + below, column))


@rule
def _finished(sums: Any, finish: np.integer, other: Array, row: int, column: int) -> Any:
    if finish == GATE:
        return where_positive(load(other, row, column), sums)
    sums = add_scaled(sums, 1.0, load(other, row if finish == ADD else 0, column))  # biases are one row
    return where_positive(sums, sums) if finish == ADD_BIAS_THEN_RELU else sums


@rule
def _forward(layers: Array, table: Array, x: Array, activations: Array, outputs: Array) -> None:
    for layer in range(len(layers)):
        start, inputs, width = layers[layer]
        finish = ADD_BIAS if layer == len(layers) - 1 else ADD_BIAS_THEN_RELU
        before = activations[layer - 1] if layer else x
        _multiply(before, table[start : start + inputs, :width], finish, table[start + inputs :, :], activations[layer])
    for output in range(len(outputs)):
        for row in range(len(x)):
            outputs[output, row] = activations[-1, row, output]


@rule
def _backward(
    layers: Array, transposed: Array, x: Array, activations: Array, output_gradients: Array, room: Array, sums: Array
) -> None:
    """Add the tile's part of the weights' gradients to `sums`, which is laid out like the table."""
    for output in range(len(output_gradients)):
        for row in range(len(x)):
            room[-1, row, output] = output_gradients[output, row]
    for layer in range(len(layers) - 1, -1, -1):
        start, inputs, width = layers[layer]
        before = activations[layer - 1, :, :inputs] if layer else x
        gradient, layer_sums = room[layer, :, :width], sums[start:, :]
        _multiply(before.T, gradient, ADD, layer_sums, layer_sums)
        for column in range(0, width, LANES):
            of_bias = load(layer_sums, inputs, column)
            for row in range(len(x)):
                of_bias = add_scaled(of_bias, 1.0, load(gradient, row, column))
            store(layer_sums, inputs, column, of_bias)
        if layer:
            _multiply(gradient, transposed[:width, start : start + inputs], GATE, before, room[layer - 1])


@compiled(_nrt=False)
def _run_share(
    share: int, layers: Array, table: Array, x: Array, kept: Array, outputs: Array, room: Array, sums: Array
) -> None:
    """Forward when `sums` is empty. Otherwise backward, with the table transposed and gradients for `outputs`.

    `kept` is (layers, rows, columns): the activations, or empty when no backward pass will want them. `room` is
    (shares, layers, TILE, columns), to work in. One kernel goes both ways because each parallel one is slow to compile.
    """
    stop = (share + 1) * len(x) // len(room)
    if sums.size:
        sums[share] = 0
    for top in range(share * len(x) // len(room), stop, TILE):
        bottom = min(top + TILE, stop)
        share_room = room[share, :, : bottom - top]
        activations = kept[:, top:bottom] if kept.size else share_room
        if sums.size:
            _backward(layers, table, x[top:bottom], activations, outputs[:, top:bottom], share_room, sums[share])
        else:
            _forward(layers, table, x[top:bottom], activations, outputs[:, top:bottom])


@compiled(_nrt=False)
def run_serial(layers: Array, table: Array, x: Array, kept: Array, outputs: Array, room: Array, sums: Array) -> None:
    for share in range(len(room)):
        _run_share(share, layers, table, x, kept, outputs, room, sums)


@compiled(parallel=True)
def run_parallel(layers: Array, table: Array, x: Array, kept: Array, outputs: Array, room: Array, sums: Array) -> None:
    for share in numba.prange(len(room)):
        _run_share(np.int64(share), layers, table, x, kept, outputs, room, sums)  # type: ignore[arg-type]

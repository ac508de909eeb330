"""Takes a tile of rows through every layer while it is in the cache, with one thread to each share of the rows.

`table` holds the layers one under another: a row for each input, then a row of biases. Its columns are the outputs,
padded with zeros to a multiple of `LANES`. A row of `layers` is a layer's first row in it, its inputs and its outputs.
"""

from typing import Any

import numpy as np

from tradesim import threads
from tradesim.compiling import compiled, index, rule, subroutine
from tradesim.engine.tables import Array
from tradesim.lanes import LANES, WIDE, add_scaled, load, store, where_positive, width_of, zeros

TILE = 48  # rows
# How `_multiply` finishes a product with `other`. Numba would compile it anew for each plain `int`.
ADD_BIAS, ADD_BIAS_THEN_RELU, ADD, GATE = np.arange(4)


@compiled(_nrt=False)
def lay_out(weights: Array, places: Array, cells: Array) -> None:
    for weight in range(len(places)):
        cells[places[weight]] = weights[weight]


@subroutine
def _multiply(a: Array, b: Array, finish: np.integer, other: Array, out: Array) -> None:
    """`a @ b`."""
    wide = b.shape[1] // WIDE * WIDE
    _in_blocks(zeros(WIDE), 0, wide, a, b, finish, other, out)
    _in_blocks(zeros(LANES), wide, b.shape[1], a, b, finish, other, out)


@rule
def _in_blocks(zero: Any, left: int, right: int, a: Array, b: Array, finish: np.integer, other: Array, out: Array) -> None:
    """These columns of it, in blocks of 6 rows."""
    last = len(a) - 1
    for column in range(left, right, width_of(zero)):
        for top in range(0, len(a), 6):
            # A short block repeats its last row.
            r1, r2, r3 = index(min(top + 1, last)), index(min(top + 2, last)), index(min(top + 3, last))
            r0, r4, r5 = index(top), index(min(top + 4, last)), index(min(top + 5, last))
            s0 = s1 = s2 = s3 = s4 = s5 = zero
            for count in range(len(b)):
                k = index(count)  # left plain, LLVM would step a pointer for each row, and run out of registers
                run = load(zero, b, (k, column))
                s0, s1, s2 = add_scaled(s0, a[r0, k], run), add_scaled(s1, a[r1, k], run), add_scaled(s2, a[r2, k], run)
                s3, s4, s5 = add_scaled(s3, a[r3, k], run), add_scaled(s4, a[r4, k], run), add_scaled(s5, a[r5, k], run)
            for row in range(top, min(top + 6, len(a))):
                store(_finished(s0, finish, other, row, column), out, (row, column))
                s0, s1, s2, s3, s4 = s1, s2, s3, s4, s5


@rule
def _finished(sums: Any, finish: np.integer, other: Array, row: int, column: int) -> Any:
    if finish == GATE:
        return where_positive(load(sums, other, (row, column)), sums)
    sums = add_scaled(sums, 1.0, load(sums, other, (row if finish == ADD else 0, column)))  # biases are one row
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
            of_bias = load(zeros(LANES), layer_sums, (inputs, column))
            for row in range(len(x)):
                of_bias = add_scaled(of_bias, 1.0, load(of_bias, gradient, (row, column)))
            store(of_bias, layer_sums, (inputs, column))
        if layer:
            _multiply(gradient, transposed[:width, start : start + inputs], GATE, before, room[layer - 1])


@rule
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
def run(runner: int, layers: Array, table: Array, x: Array, kept: Array, outputs: Array, room: Array, sums: Array) -> None:
    threads.share_out(runner, len(room), _run_share, (layers, table, x, kept, outputs, room, sums))

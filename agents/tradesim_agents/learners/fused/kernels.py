"""Takes a tile of rows through every layer, the head, and back, while it is in the cache. Threads share the rows.

`table` holds the layers one under another: a row for each input, then a row of biases. Its columns are the outputs,
padded with zeros to a multiple of `VECTOR_WIDTH`. The last layer would be nearly all padding, so it has
a row for each output.
A row of `layers` is a layer's first row in the table, its inputs and its outputs.
"""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler import threads
from tradesim.compiler.jit import compiled, index, rule, subroutine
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
from tradesim.engine.types import Array

TILE = 48  # rows
# How `_multiply` finishes a product with `other`. Numba would compile it anew for each plain `int`.
ADD_BIAS_THEN_RELU, ADD, GATE = np.arange(3)


class Tables(NamedTuple):
    layers: Array  # (layers, 3) int64
    table: Array
    transposed: Array
    places: Array  # (2, weights) uint32: the cell of each weight in the table, and in its transpose
    room: Array  # (shares, 2, hidden layers, TILE, columns): for a tile's activations, and their gradients
    sums: Array  # (shares, rows, columns): of the weights' gradients, laid out like the table


class Work(NamedTuple):
    head: threads.Task  # for a range of rows, like `then`
    then: threads.Task
    turns: int  # of equal rows: a tile goes through its place in each, and `then` may write the next one's inputs
    learns: bool


@subroutine
def _multiply(a: Array, b: Array, finish: np.integer, other: Array, out: Array) -> None:
    """`a @ b`."""
    wide = b.shape[1] // BLOCK_WIDTH * BLOCK_WIDTH
    _in_blocks(zeros(BLOCK_WIDTH), 0, wide, a, b, finish, other, out)
    _in_blocks(zeros(VECTOR_WIDTH), wide, b.shape[1], a, b, finish, other, out)


@rule
def _in_blocks(
    zero: Any, left: int, right: int, a: Array, b: Array, finish: np.integer, other: Array, out: Array
) -> None:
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
    for layer in range(len(activations)):
        start, inputs, width = layers[layer]
        before, biases = activations[layer - 1] if layer else x, table[start + inputs :, :]
        _multiply(before, table[start : start + inputs, :width], ADD_BIAS_THEN_RELU, biases, activations[layer])
    (start, inputs, width), last = layers[-1], len(activations) - 1
    for output in range(width):
        for row in range(len(x)):
            sums = zeros(VECTOR_WIDTH)
            for column in range(0, inputs, VECTOR_WIDTH):
                weights = load(sums, table, (start + output, column))
                sums = add_product(sums, weights, load(sums, activations, (last, row, column)))
            outputs[output, row] = sum_of(sums) + table[start + width, output]


@rule
def _backward(tables: Tables, x: Array, activations: Array, slopes: Array, room: Array, sums: Array) -> None:
    """Add the tile's part of the weights' gradients to `sums`, which is laid out like the table."""
    start, inputs, width = tables.layers[-1]
    before, layer_sums = activations[-1, :, :inputs], sums[start:, :]
    _multiply(slopes, before, ADD, layer_sums, layer_sums)
    for output in range(width):
        of_bias = layer_sums[width, output]
        for row in range(len(x)):
            of_bias += slopes[output, row]
        layer_sums[width, output] = of_bias
    _multiply(slopes.T, tables.table[start : start + width, :inputs], GATE, before, room[-1])
    for layer in range(len(activations) - 1, -1, -1):
        start, inputs, width = tables.layers[layer]
        before = activations[layer - 1, :, :inputs] if layer else x
        gradient, layer_sums = room[layer, :, :width], sums[start:, :]
        _multiply(before.T, gradient, ADD, layer_sums, layer_sums)
        for column in range(0, width, VECTOR_WIDTH):
            of_biases = load(zeros(VECTOR_WIDTH), layer_sums, (inputs, column))
            for row in range(len(x)):
                of_biases = add_scaled(of_biases, 1.0, load(of_biases, gradient, (row, column)))
            store(of_biases, layer_sums, (inputs, column))
        if layer:
            _multiply(gradient, tables.transposed[:width, start : start + inputs], GATE, before, room[layer - 1])


@rule
def _run_share(first: int, stop: int, shares: int, tables: Tables, x: Array, outputs: Array, work: Work) -> None:
    width = len(x) // work.turns
    share = max(stop * shares - 1, 0) // max(width, 1)  # each has its own number, as long as none is empty
    sums = tables.sums[share]
    for row in range(len(sums) * work.learns):
        for column in range(0, sums.shape[1], VECTOR_WIDTH):
            store(zeros(VECTOR_WIDTH), sums, (row, column))
    for left in range(first, stop, TILE):
        rows = min(TILE, stop - left)
        activations = tables.room[share, 0, :, :rows]
        for top in range(left, len(x), width):
            tile, results = x[top : top + rows], outputs[:, top : top + rows]
            _forward(tables.layers, tables.table, tile, activations, results)
            for task in (work.head, work.then):
                if task[0]:
                    threads.run_task(task, top, top + rows)
            if work.learns:
                _backward(tables, tile, activations, results, tables.room[share, 1, :, :rows], sums)


@rule
def _lay_out(weights: Array, places: Array, table: Array) -> None:
    cells = table.flat
    for weight in range(len(places)):
        if cells[places[weight]] != weights[weight]:  # a write would take the line out of the other cores' caches
            cells[places[weight]] = weights[weight]


@compiled(_nrt=False)
def run(
    runner: int,
    shares: int,
    tables: Tables,
    weights: Array,
    x: Array,
    outputs: Array,
    head: threads.Task,
    then: threads.Task,
    turns: int,
    gradient: Array,
) -> None:
    """Unless `gradient` is empty, the head leaves the loss's slopes in `outputs`, and the weights' are added to it."""
    learns = gradient.size > 0
    _lay_out(weights, tables.places[0], tables.table)
    if learns:
        _lay_out(weights, tables.places[1], tables.transposed)
    task = threads.make_task(_run_share, (shares, tables, x, outputs, Work(head, then, turns, learns)), None)
    threads.parallel_for(runner, shares, len(x) // turns, task)
    if learns:
        sums, cells = tables.sums[0], tables.sums[0].flat
        for share in range(1, shares):
            for row in range(len(sums)):
                for column in range(0, sums.shape[1], VECTOR_WIDTH):
                    part = load(zeros(VECTOR_WIDTH), tables.sums, (share, row, column))
                    store(add_scaled(load(part, sums, (row, column)), 1.0, part), sums, (row, column))
        for weight in range(len(gradient)):
            gradient[weight] += cells[tables.places[0, weight]]

"""Reads a portfolio's large tables of times by symbols in blocks that fit in the CPU's cache."""

from collections.abc import Callable, Iterator

import numpy as np

from tradesim.compiler import threads

BLOCK_CELLS = 2**17
MAX_THREADS = 4  # that work on blocks of rows, each with a few megabytes
BLOCK_COLUMNS = 32
KEPT_BLOCKS = 4  # of columns, since two threads may be reading different ones


def row_blocks(table: np.ndarray) -> Iterator[slice]:
    """Yield slices that together cover a table's rows, in order."""
    rows, columns = table.shape
    rows_per_block = max(BLOCK_CELLS // columns, 1)
    return (slice(start, min(start + rows_per_block, rows)) for start in range(0, rows, rows_per_block))


def by_blocks(function: Callable[[np.ndarray], np.ndarray], table: np.ndarray) -> np.ndarray:
    """Return `function(table)`, for a function that gives a float for each cell and treats each row alone."""
    result = np.empty(table.shape)

    def fill(rows: slice) -> None:
        result[rows] = function(table[rows])

    threads.for_each(fill, list(row_blocks(table)), MAX_THREADS)
    return result


class ColumnReader:
    """Reads the columns of a wide table, several times as fast as indexing it if they are read in order."""

    def __init__(self, table: np.ndarray) -> None:
        self._table = table
        self._blocks: dict[int, np.ndarray] = {}  # copies of those that were last read, by their first column

    def __getitem__(self, column: int) -> np.ndarray:
        first = column - column % BLOCK_COLUMNS
        block = self._blocks.get(first)
        if block is None:
            block = np.ascontiguousarray(self._table[:, first : first + BLOCK_COLUMNS])
            self._blocks = dict([*self._blocks.items(), (first, block)][-KEPT_BLOCKS:])
        return block[:, column - first]

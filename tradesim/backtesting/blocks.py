"""Reads a portfolio's large tables of times by symbols in blocks that fit in the CPU's cache."""

from collections.abc import Callable, Iterator

import numpy as np

BLOCK_CELLS = 2**17
BLOCK_COLUMNS = 32


def row_blocks(table: np.ndarray) -> Iterator[slice]:
    """Yield slices that together cover a table's rows, in order."""
    rows, columns = table.shape
    rows_per_block = max(BLOCK_CELLS // columns, 1)
    return (slice(start, min(start + rows_per_block, rows)) for start in range(0, rows, rows_per_block))


def by_blocks(function: Callable[[np.ndarray], np.ndarray], table: np.ndarray) -> np.ndarray:
    """Return `function(table)`, for a function that gives a float for each cell and treats each row alone."""
    result = np.empty(table.shape)
    for rows in row_blocks(table):
        result[rows] = function(table[rows])
    return result


class ColumnReader:
    """Reads the columns of a wide table, several times as fast as indexing it if they are read in order."""

    def __init__(self, table: np.ndarray) -> None:
        self._table = table
        self._latest = (-1, table)  # the number of the block that was last read, and a copy of it

    def __getitem__(self, column: int) -> np.ndarray:
        wanted, place = divmod(column, BLOCK_COLUMNS)
        number, block = self._latest
        if number != wanted:
            first = wanted * BLOCK_COLUMNS
            block = np.ascontiguousarray(self._table[:, first : first + BLOCK_COLUMNS])
            self._latest = (wanted, block)
        return block[:, place]

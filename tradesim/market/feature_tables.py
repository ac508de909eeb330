"""Scales, fills and joins tables of features, a block of rows at a time and on all the cores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler import threads
from tradesim.compiler.simd import aligned_zeros
from tradesim.market.indicators import FEATURE_LIMIT

BLOCK_ROWS = 4096  # rows that are worked on at a time, so that they stay in the CPU's cache
BLOCKS_PER_TASK = 8  # that a thread takes at a time


class Scaling(NamedTuple):
    """The mean and standard deviation by which each feature is turned into a z-score."""

    mean: np.ndarray  # (features,) float32
    deviation: np.ndarray  # (features,) float32

    @classmethod
    def fit(cls, tables: Sequence[np.ndarray]) -> Self:
        """Measure each feature over the rows of all these tables. A constant feature is only centred."""
        blocks = [table[start : start + BLOCK_ROWS] for table in tables for start in range(0, len(table), BLOCK_ROWS)]
        means, squares = np.empty((2, len(blocks), tables[0].shape[1]))

        def measure(block: int) -> None:
            columns = blocks[block].T.astype(np.float64, order="C")
            means[block] = columns.mean(axis=1)
            columns -= means[block, :, None]
            squares[block] = np.einsum("ij,ij->i", columns, columns)

        _for_each_block(measure, len(blocks))
        counts = np.array([[len(block)] for block in blocks])
        mean = (counts * means).sum(axis=0) / counts.sum()
        deviation = np.sqrt((squares + counts * np.square(means - mean)).sum(axis=0) / counts.sum())
        is_constant = deviation <= 1e-6 * np.abs(mean) + 1e-30
        return cls(np.asarray(mean, np.float32), np.where(is_constant, 1, deviation).astype(np.float32))

    def apply(self, values: np.ndarray, limit: float = FEATURE_LIMIT, out: np.ndarray | None = None) -> None:
        """Turn rows of features into z-scores, clipped to ±`limit`. They are written to `out`, or else in place."""
        scaled = values if out is None else out
        # NumPy is slow to broadcast so short a row, so it is repeated over a block beforehand.
        block_shape = (min(len(values), BLOCK_ROWS), 1)
        mean = np.tile(self.mean, block_shape)
        deviation = np.tile(self.deviation, block_shape)

        def scale(block: int) -> None:
            rows = _rows_of(block)
            scores = scaled[rows]
            with np.errstate(over="ignore"):
                np.subtract(values[rows], mean[: len(scores)], out=scores)
                scores /= deviation[: len(scores)]
            np.clip(scores, -limit, limit, out=scores)

        _for_each_block(scale, _count_blocks(values))


def join_columns(left: np.ndarray, right: np.ndarray, at: int) -> np.ndarray:
    """Return a table of features with the columns of `right` inserted before column `at` of `left`."""
    joined = aligned_zeros(len(left), left.shape[1] + right.shape[1])

    def join(block: int) -> None:
        rows = _rows_of(block)
        np.concatenate([left[rows, :at], right[rows], left[rows, at:]], axis=1, out=joined[rows])

    _for_each_block(join, _count_blocks(left))
    return joined


def copy_columns(columns: list[np.ndarray], out: np.ndarray) -> None:
    """Copy separate columns into a row-major table, a block of rows at a time."""

    def copy(block: int) -> None:
        rows = _rows_of(block)
        out[rows] = np.array([column[rows] for column in columns], np.float32).T

    if columns:
        _for_each_block(copy, _count_blocks(out))


def _count_blocks(table: np.ndarray) -> int:
    return -(-len(table) // BLOCK_ROWS)


def _rows_of(block: int) -> slice:
    return slice(block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS)


def _for_each_block(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each block's number, on all the cores if there are many blocks."""

    def work_from(first: int) -> None:
        for block in range(first, min(first + BLOCKS_PER_TASK, count)):
            work(block)

    threads.for_each(work_from, range(0, count, BLOCKS_PER_TASK))

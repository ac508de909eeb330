"""The terms that a forecast may be made of, and the screen that keeps a few of the thousands that are not linear."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tradesim.market.forecast import Terms
from tradesim_agents.forecast.sample import BLOCKS, FOLDS, HORIZONS, Sample

REACH = 4.0  # standard deviations of a feature, past which it counts no more
KNOTS = (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5)
STEP = 0.1  # half the width of a step
MAX_BENT, MAX_TRIPLED = 64, 32  # features that enter curves and pairs; and triples
SURVIVORS = 24  # for each fold and horizon

Values = Callable[[Terms, slice], np.ndarray]  # (terms, rows) for a slice of the sample


def factors(inputs: np.ndarray, low: float = -REACH, high: float = REACH) -> Terms:
    terms = constants(len(inputs))
    terms.inputs[:, 0], terms.low[:, 0], terms.high[:, 0] = inputs, low, high
    return terms


def constants(count: int) -> Terms:
    return Terms(np.zeros((count, 3), np.int64), np.ones((count, 3), "f4"), np.ones((count, 3), "f4"))


def joined(*terms: Terms) -> Terms:
    return Terms(*map(np.concatenate, zip(*terms, strict=True)))


def _times(factor: Terms, rest: Terms) -> Terms:
    return Terms(*(np.c_[first[:, :1], others[:, :2]] for first, others in zip(factor, rest, strict=True)))


class Grid(NamedTuple):
    """Products of `factors` and `rest`, whose sums over the rows are all one product of matrices."""

    factors: Terms
    rest: Terms
    cells: tuple[np.ndarray, ...]  # those wanted, each once

    @property
    def terms(self) -> Terms:
        return _times(self.factors.take(self.cells[0]), self.rest.take(self.cells[1]))


def _grids(inputs: np.ndarray) -> list[Grid]:
    """Steps and hinges of one feature; pairs, also of signs, as when one switches another on; and triples."""
    bent, tripled = inputs[:MAX_BENT], factors(inputs[:MAX_TRIPLED])
    bounds = [pair for knot in KNOTS for pair in ((knot - STEP, knot + STEP), (knot, REACH), (-REACH, knot))]
    curves = joined(*(factors(bent, *pair) for pair in (*bounds, (-1, 1))))
    paired = joined(factors(bent), factors(bent, -STEP, STEP))
    first, second = np.triu_indices(len(tripled.inputs))
    pairs = _times(tripled.take(first), tripled.take(second))
    return [
        Grid(curves, constants(1), np.nonzero(np.ones((len(curves.inputs), 1)))),
        Grid(paired, paired, np.triu_indices(len(paired.inputs))),
        Grid(tripled, pairs, np.nonzero(np.arange(len(tripled.inputs))[:, None] <= first)),
    ]


def leaving_out(by_fold: np.ndarray) -> np.ndarray:
    """Sums over all folds but each one, and lastly over all."""
    total = by_fold.sum(axis=0, keepdims=True)
    return np.concatenate([total - by_fold, total])


def screen(sample: Sample, inputs: np.ndarray, values: Values, tell: Callable[[int], None]) -> tuple[Terms, np.ndarray]:
    """The terms most correlated with later returns, and (FOLDS + 1, horizons, terms) flags for where each of them is.

    Each fold has its own, picked without its rows: or else the pick would already know what it is scored on.
    """
    grids, targets = _grids(inputs), np.r_[sample.returns, np.ones((1, len(sample.rows)), "f4")]
    terms = joined(*(grid.terms for grid in grids))
    sums = np.zeros((FOLDS, len(HORIZONS) + 2, len(terms.inputs)))  # times each return, times 1, and squared
    for fold, chunk in sample.chunks():
        parts = []
        for grid in grids:
            left, right = values(grid.factors, chunk), values(grid.rest, chunk)
            products = [(left * target) @ right.T for target in targets[:, chunk]]
            parts.append([product[grid.cells] for product in (*products, np.square(left) @ np.square(right).T)])
        sums[fold] += np.concatenate(parts, axis=1)
        tell(chunk.stop)

    bounds = sample.bounds[::BLOCKS]
    totals = leaving_out(np.array([targets[:, bounds[at] : bounds[at + 1]].sum(1, "f8") for at in range(FOLDS)]))
    moments = leaving_out(sums) / totals[:, -1:, None]
    means, squares = moments[:, -2:-1], moments[:, -1:]
    covariances = moments[:, :-2] - means * (totals[:, :-1] / totals[:, -1:])[..., None]
    strengths = np.abs(covariances) / np.sqrt(np.maximum(squares - means**2, 0) + 1e-4 * squares + 1e-30)
    flags = np.zeros(strengths.shape, bool)
    np.put_along_axis(flags, np.argsort(-strengths, kind="stable")[..., :SURVIVORS], True, axis=-1)
    kept = np.flatnonzero(flags.any(axis=(0, 1)))
    return terms.take(kept), flags[..., kept]

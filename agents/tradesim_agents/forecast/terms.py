"""Builds a forecast's candidate regressors (terms), and screens the thousands of nonlinear ones down to a few.

A term is a product of up to three clipped features.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tradesim.market import Terms
from tradesim_agents.forecast.sample import FOLDS, HORIZONS, Sample, leave_each_fold_out

# These three are in a feature's standard deviations.
FEATURE_CLIP = 4.0
KNOTS = (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5)  # where steps rise and hinges bend
STEP_HALF_WIDTH = 0.1

MAX_PAIRED_FEATURES = 64  # that enter steps, hinges and products of two
MAX_TRIPLED_FEATURES = 32  # that enter products of three
TERMS_KEPT = 24  # by the screen, for each fold and horizon
VARIANCE_FLOOR = 1e-4  # as a share of a term's mean square, so that a nearly constant term cannot look correlated

TermValues = Callable[[Terms, slice], np.ndarray]  # gives (terms, rows) values for a slice of the sample's rows


def single_features(inputs: np.ndarray, low: float = -FEATURE_CLIP, high: float = FEATURE_CLIP) -> Terms:
    """Return a regression term for each feature index in `inputs`: that feature, clipped to [`low`, `high`]."""
    terms = Terms.constants(len(inputs))
    terms.inputs[:, 0] = inputs
    terms.low[:, 0] = low
    terms.high[:, 0] = high
    return terms


def concatenate_terms(*groups: Terms) -> Terms:
    """Join several sets of regression terms into one, in order."""
    return Terms(*(np.concatenate(arrays) for arrays in zip(*groups, strict=True)))


def _multiply(left: Terms, right: Terms) -> Terms:
    """Return the regression terms `left[i] × right[i]`. A `left` term must have one factor, a `right` at most two."""
    return Terms(*(np.c_[first[:, :1], others[:, :2]] for first, others in zip(left, right, strict=True)))


class ProductGrid(NamedTuple):
    """A set of candidate regression terms, each the product of one term from `left` and one from `right`.

    In this form, one matrix product gives the sums over the data of all the candidates.
    """

    left: Terms
    right: Terms
    cells: tuple[np.ndarray, ...]  # the candidates' indices into `left` and into `right`, without duplicates

    @property
    def terms(self) -> Terms:
        """Return the candidate regression terms as one `Terms`, with each `left` and `right` pair multiplied out."""
        left_indices, right_indices = self.cells
        return _multiply(self.left.take(left_indices), self.right.take(right_indices))

    def sums(self, values: TermValues, chunk: slice, targets: np.ndarray) -> np.ndarray:
        """Return Σ x·y for each candidate term x and each target y, and then Σ x², over the rows in `chunk`.

        `targets` is (targets, rows), and the result is (targets + 1, candidates).
        """
        left = values(self.left, chunk)
        right = values(self.right, chunk)
        products = [(left * target) @ right.T for target in targets]
        products.append(np.square(left) @ np.square(right).T)
        return np.array([product[self.cells] for product in products])


def _curves(inputs: np.ndarray) -> ProductGrid:
    """Return candidate regressors that are nonlinear functions of one feature, for each feature index in `inputs`.

    Each is the feature clipped to a range. That gives a step and two hinges at each of several fixed points (knots),
    and one copy clipped to ±1.
    """
    bounds = []
    for knot in KNOTS:
        bounds += [(knot - STEP_HALF_WIDTH, knot + STEP_HALF_WIDTH), (knot, FEATURE_CLIP), (-FEATURE_CLIP, knot)]
    bounds.append((-1.0, 1.0))
    curves = concatenate_terms(*(single_features(inputs, low, high) for low, high in bounds))
    return ProductGrid(curves, Terms.constants(1), np.nonzero(np.ones((curves.size, 1))))


def _pairs(inputs: np.ndarray) -> ProductGrid:
    """Return candidate interaction terms: every product of two factors, where a factor is a feature or its sign."""
    signs = single_features(inputs, -STEP_HALF_WIDTH, STEP_HALF_WIDTH)
    factors = concatenate_terms(single_features(inputs), signs)
    return ProductGrid(factors, factors, np.triu_indices(factors.size))


def _triples(inputs: np.ndarray) -> ProductGrid:
    """Return candidate regressors: every distinct product of three features, from the feature indices in `inputs`."""
    features = single_features(inputs)
    second, third = np.triu_indices(features.size)
    pairs = _multiply(features.take(second), features.take(third))
    first = np.arange(features.size)[:, None]
    return ProductGrid(features, pairs, np.nonzero(first <= second))


def screen_nonlinear_terms(
    sample: Sample, inputs: np.ndarray, values: TermValues, on_rows_done: Callable[[int], None]
) -> tuple[Terms, np.ndarray]:
    """Return the nonlinear terms of these features that correlate most with future returns, and a mask of their use.

    The (FOLDS + 1, horizons, terms) mask says which terms each fit may use. There is a fit with each fold left out, and
    a last one on all the data. Each fit's terms are selected without its held-out fold, to avoid leakage.
    """
    paired = inputs[:MAX_PAIRED_FEATURES]
    grids = [_curves(paired), _pairs(paired), _triples(inputs[:MAX_TRIPLED_FEATURES])]
    candidates = concatenate_terms(*(grid.terms for grid in grids))

    targets = np.r_[sample.returns, np.ones((1, len(sample.rows)), np.float32)]
    sums = np.zeros((FOLDS, len(targets) + 1, candidates.size))
    for fold, chunk in sample.chunks():
        sums[fold] += np.concatenate([grid.sums(values, chunk, targets[:, chunk]) for grid in grids], axis=1)
        on_rows_done(chunk.stop)

    strengths = _correlation_strengths(sample, sums)
    strongest = np.argsort(-strengths, kind="stable")[..., :TERMS_KEPT]
    is_chosen = np.zeros(strengths.shape, bool)
    np.put_along_axis(is_chosen, strongest, True, axis=-1)
    kept = np.flatnonzero(is_chosen.any(axis=(0, 1)))
    return candidates.take(kept), is_chosen[..., kept]


def _correlation_strengths(sample: Sample, sums: np.ndarray) -> np.ndarray:
    """Return (FOLDS + 1, horizons, terms) values in proportion to each term's absolute correlation with the returns.

    `sums` is (FOLDS, horizons + 2, terms). For each fold and regression term x, it holds Σ x·y for each horizon's
    return y, then Σ x, and then Σ x².
    """
    bounds = sample.fold_bounds
    counts = leave_each_fold_out(np.diff(bounds))
    return_sums = np.array([sample.returns[:, bounds[i] : bounds[i + 1]].sum(1, np.float64) for i in range(FOLDS)])
    mean_returns = leave_each_fold_out(return_sums) / counts[:, None]

    moments = leave_each_fold_out(sums) / counts[:, None, None]
    mean_products, means, mean_squares = np.split(moments, [len(HORIZONS), len(HORIZONS) + 1], axis=1)
    covariances = mean_products - means * mean_returns[..., None]
    variances = np.maximum(mean_squares - means**2, 0)
    return np.abs(covariances) / np.sqrt(variances + VARIANCE_FLOOR * mean_squares + 1e-30)

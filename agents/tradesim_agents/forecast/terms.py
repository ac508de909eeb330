"""Builds a forecast's candidate regressors (terms), and screens the thousands of nonlinear ones down to a few.

A term is a product of up to three clipped features.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler import compiled
from tradesim.compiler.simd import VECTOR_WIDTH, add_product, add_scaled, aligned_zeros, load, sum_of, zeros
from tradesim.market import Terms
from tradesim_agents.forecast.sample import FOLDS, HORIZONS, Progress, Sample, for_each_fold, leave_each_fold_out

# These three are in a feature's standard deviations.
FEATURE_CLIP = 4.0
KNOTS = (-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5)  # where steps rise and hinges bend
STEP_HALF_WIDTH = 0.1

MAX_PAIRED_FEATURES = 64  # that enter steps, hinges and products of two
MAX_TRIPLED_FEATURES = 32  # that enter products of three
TERMS_KEPT = 24  # by the screen, for each fold and horizon
VARIANCE_FLOOR = 1e-4  # as a share of a term's mean square, so that a nearly constant term cannot look correlated

SCREEN_ROWS = 65 * VECTOR_WIDTH  # at a time. At a power of two, the factors would compete for the CPU's cache
assert len(HORIZONS) == 4, "_add_sums writes out a sum for each horizon, so that they stay in the CPU's registers."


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


class Candidates(NamedTuple):
    """Candidate regression terms, each the product of three factors from a short list that they all share."""

    factors: Terms  # the constant 1, and then single clipped features
    triples: np.ndarray  # (candidates, 3): indices into `factors`

    @classmethod
    def of(cls, inputs: np.ndarray) -> Self:
        """Return the nonlinear candidates for the features with these indices.

        They are curves in one feature, products of two features or their signs, and products of three features.
        """
        paired = inputs[:MAX_PAIRED_FEATURES]
        signs = single_features(paired, -STEP_HALF_WIDTH, STEP_HALF_WIDTH)
        factors = concatenate_terms(Terms.constants(1), single_features(paired), signs, _curves(paired))
        constant = 0
        features_and_signs = range(1, 1 + 2 * len(paired))
        tripled = features_and_signs[: min(len(paired), MAX_TRIPLED_FEATURES)]

        triples = [(curve, constant, constant) for curve in range(features_and_signs.stop, factors.size)]
        triples += [(*pair, constant) for pair in combinations_with_replacement(features_and_signs, 2)]
        triples += combinations_with_replacement(tripled, 3)
        return cls(factors, np.array(triples))

    def terms(self, indices: np.ndarray) -> Terms:
        """Return the candidates at these indices as regression terms."""
        return Terms(*(array[self.triples[indices], 0] for array in self.factors))


def _curves(inputs: np.ndarray) -> Terms:
    """Return candidate regressors that are nonlinear functions of one feature, for each feature index in `inputs`.

    Each is the feature clipped to a range. That gives a step and two hinges at each of several fixed points (knots),
    and one copy clipped to ±1.
    """
    bounds = []
    for knot in KNOTS:
        bounds += [(knot - STEP_HALF_WIDTH, knot + STEP_HALF_WIDTH), (knot, FEATURE_CLIP), (-FEATURE_CLIP, knot)]
    bounds.append((-1.0, 1.0))
    return concatenate_terms(*(single_features(inputs, low, high) for low, high in bounds))


def screen_nonlinear_terms(
    sample: Sample, inputs: np.ndarray, features: np.ndarray, starts: np.ndarray, progress: Progress
) -> tuple[Terms, np.ndarray]:
    """Return the nonlinear terms of these inputs that correlate most with future returns, and which fit uses which.

    `starts` says where each of the sample's rows begins in the flattened `features`. There is a fit with each fold left
    out, and a last one on all the data. Each fit's terms are selected without its held-out fold, to avoid leakage. They
    are given as a (FOLDS + 1, horizons, TERMS_KEPT) array of indices into the terms returned.
    """
    candidates = Candidates.of(inputs)
    sums = np.zeros((FOLDS, len(candidates.triples), len(HORIZONS) + 2))

    def sum_fold(fold: int) -> None:
        factors = aligned_zeros(candidates.factors.size, SCREEN_ROWS)
        returns = aligned_zeros(len(HORIZONS), SCREEN_ROWS)
        for chunk in sample.chunks(fold, SCREEN_ROWS):
            count = chunk.stop - chunk.start
            candidates.factors.values(features, starts[chunk], out=factors)
            factors[:, count:] = 0  # so that a fold's last vector adds nothing beyond its last row
            returns[:, :count] = sample.returns[:, chunk]
            _add_sums(factors, candidates.triples, returns, count, sums[fold])

    for_each_fold(sum_fold, progress)
    strengths = _correlation_strengths(sample, sums.transpose(0, 2, 1))
    strongest = _indices_of_largest(strengths, TERMS_KEPT)
    kept = np.unique(strongest)
    return candidates.terms(kept), kept.searchsorted(strongest)


def _indices_of_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest values along the last axis, in order. Of equal ones, the first win."""
    cut_off = np.partition(values, -count)[..., -count, None]
    is_above = values > cut_off
    is_tied = values == cut_off
    places_left = count - is_above.sum(axis=-1, keepdims=True)
    *_, indices = np.nonzero(is_above | (is_tied & (is_tied.cumsum(axis=-1) <= places_left)))
    return indices.reshape(*values.shape[:-1], count)


@compiled(_nrt=False)
def _add_sums(factors: np.ndarray, triples: np.ndarray, returns: np.ndarray, count: int, sums: np.ndarray) -> None:
    """Add to each candidate x's row of `sums` its Σ x·y for each of the four horizons' returns y, its Σ x and its Σ x².

    The sums run over the first `count` columns of `factors` and `returns`. No candidate's values are ever stored.
    """
    zero = zeros(VECTOR_WIDTH)
    for term in range(len(triples)):
        first, second, third = triples[term, 0], triples[term, 1], triples[term, 2]
        with_y0 = with_y1 = with_y2 = with_y3 = total = squares = zero
        for row in range(0, count, VECTOR_WIDTH):
            x = load(zero, factors, (first, row))
            x = add_product(zero, x, load(zero, factors, (second, row)))
            x = add_product(zero, x, load(zero, factors, (third, row)))
            with_y0 = add_product(with_y0, x, load(zero, returns, (0, row)))
            with_y1 = add_product(with_y1, x, load(zero, returns, (1, row)))
            with_y2 = add_product(with_y2, x, load(zero, returns, (2, row)))
            with_y3 = add_product(with_y3, x, load(zero, returns, (3, row)))
            total = add_scaled(total, 1.0, x)
            squares = add_product(squares, x, x)
        sums[term, 0] += sum_of(with_y0)
        sums[term, 1] += sum_of(with_y1)
        sums[term, 2] += sum_of(with_y2)
        sums[term, 3] += sum_of(with_y3)
        sums[term, 4] += sum_of(total)
        sums[term, 5] += sum_of(squares)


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

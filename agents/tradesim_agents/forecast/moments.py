"""The sufficient statistics (X'X and X'y for each fold) from which every linear forecast model is fitted and scored."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from tradesim_agents.forecast.sample import BLOCKS_PER_FOLD, FOLDS, HORIZONS, Progress, Sample, for_each_fold

MIN_VARIANCE = 1e-9  # a term that varies less than this is dropped
VALUES_PER_CHUNK = 2**17  # terms × rows that are summed at a time in float32, before they are added up in float64
MIN_CHUNK_ROWS = 512
ROWS_FOR_MEANS = 1024  # evenly spaced, from which the terms' means are estimated

TermValues = Callable[[slice], np.ndarray]  # gives new (terms, rows) float32 values for a slice of the sample's rows


class Moments(NamedTuple):
    """X'X and X'y for each cross-validation fold, where X holds the standardised regressors (terms) and y the returns.

    The first regressor is the constant 1, which is not standardised.
    """

    grams: np.ndarray  # (FOLDS, terms, terms): with each other
    products: np.ndarray  # (FOLDS, horizons, terms): with the returns over each horizon
    block_products: np.ndarray  # (FOLDS, BLOCKS_PER_FOLD, terms): with the next bar's return, in each block
    standardiser: np.ndarray  # (terms, terms): the matrix that centres and scales the raw terms

    @classmethod
    def of(cls, sample: Sample, values: TermValues, progress: Progress | None = None) -> Self:
        """Return each cross-validation fold's X'X and X'y, in one pass over `sample`.

        `values` computes the regressors for a slice of its rows. The first regressor must be the constant.
        """
        # In float32, a large mean would drown a small variance. So each term has a rough mean taken off first.
        shifts = values(slice(None, None, max(len(sample.rows) // ROWS_FOR_MEANS, 1))).mean(axis=1)
        shifts[0] = 0
        size = len(shifts)
        grams = np.zeros((FOLDS, size, size))
        products = np.zeros((FOLDS, len(HORIZONS), size))
        block_products = np.zeros((FOLDS * BLOCKS_PER_FOLD, size))

        def sum_fold(fold: int) -> None:
            for chunk in sample.chunks(fold, max(VALUES_PER_CHUNK // size, MIN_CHUNK_ROWS)):
                table = values(chunk)
                table -= shifts[:, None]
                grams[fold] += table @ table.T
                products[fold] += sample.returns[:, chunk] @ table.T
                table *= sample.returns[0, chunk]
                blocks, block_starts = sample.blocks_in(chunk)
                block_products[blocks] += np.add.reduceat(table, block_starts, axis=1).T

        for_each_fold(sum_fold, progress)
        standardiser = _standardiser(grams.sum(axis=0) / len(sample.rows))
        of_raw_terms = standardiser.copy()
        of_raw_terms[:, 0] -= standardiser @ shifts
        return cls(
            standardiser @ grams @ standardiser.T,
            products @ standardiser.T,
            (block_products @ standardiser.T).reshape(FOLDS, BLOCKS_PER_FOLD, size),
            of_raw_terms,
        )

    def out_of_fold_regression(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slope of the next bar's return on each of some forecasts, and its t statistic, both out of fold.

        `weights` is (FOLDS + 1, forecasts, terms). Each fold is forecast with weights that were fitted without it.
        """
        fold_weights = weights[:FOLDS]
        block_profits = np.hstack(list(fold_weights @ self.block_products.transpose(0, 2, 1)))  # (forecasts, blocks)
        profits = block_profits.sum(axis=1)
        errors = block_profits.std(axis=1) * np.sqrt(block_profits.shape[1])
        sums_of_squares = _sums_of_squares(fold_weights, self.grams).sum(axis=0)
        varies = (sums_of_squares > 0) & (errors > 0)
        slopes = np.divide(profits, sums_of_squares, np.zeros(len(profits)), where=varies)
        return slopes, np.divide(profits, errors, np.zeros(len(profits)), where=varies)

    def raw_weights(self, weights: np.ndarray) -> np.ndarray:
        """Convert weights on the standardised regressors to the equivalent float32 weights on the raw ones."""
        return (weights @ self.standardiser).astype(np.float32)


def _standardiser(mean_products: np.ndarray) -> np.ndarray:
    """Return the matrix that gives every regressor but the constant a mean of 0 and a variance of 1, given X'X / n."""
    means = np.r_[0, mean_products[0, 1:]]
    variances = mean_products.diagonal() - means**2
    scales = np.where(variances > MIN_VARIANCE, 1 / np.sqrt(variances.clip(min=MIN_VARIANCE)), 0)
    standardiser = np.diag(scales)
    standardiser[:, 0] -= means * scales
    return standardiser


def normalise_weights(weights: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Return (fits, forecasts, terms) weights, scaled so that each forecast has a mean square of 1.

    `grams[i]` is X'X of the data on which `weights[i]` is measured. The first regressor must be the constant 1.
    """
    row_counts = grams[:, :1, 0]  # the constant term's sum of squares
    mean_squares = _sums_of_squares(weights, grams) / row_counts
    return weights / np.sqrt(np.where(mean_squares > 0, mean_squares, 1))[..., None]


def _sums_of_squares(weights: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Return the (fits, forecasts) sums of squared predictions, given (fits, forecasts, terms) weights and each X'X."""
    return (weights @ grams * weights).sum(axis=-1)

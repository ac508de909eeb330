"""The sufficient statistics (X'X and X'y for each fold) from which every linear forecast model is fitted and scored."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from tradesim.market import Terms
from tradesim_agents.forecast.sample import BLOCKS_PER_FOLD, FOLDS, HORIZONS, Sample
from tradesim_agents.forecast.terms import TermValues

MIN_VARIANCE = 1e-9  # a term that varies less than this is dropped


class Moments(NamedTuple):
    """X'X and X'y for each cross-validation fold, where X holds the standardised regressors (terms) and y the returns.

    The first regressor is the constant 1, which is not standardised.
    """

    grams: np.ndarray  # (FOLDS, terms, terms): with each other
    products: np.ndarray  # (FOLDS, horizons, terms): with the returns over each horizon
    block_products: np.ndarray  # (FOLDS, BLOCKS_PER_FOLD, terms): with the next bar's return, in each block
    standardiser: np.ndarray  # (terms, terms): the matrix that centres and scales the raw terms

    @classmethod
    def of(cls, sample: Sample, terms: Terms, values: TermValues, on_rows_done: Callable[[int], None]) -> Self:
        """Return each cross-validation fold's X'X and X'y for the regressors `terms`, in one pass over `sample`.

        The first regressor must be the constant. `values` computes the regressors for a chunk of rows, and
        `on_rows_done` is told how many rows are finished.
        """
        grams = np.zeros((FOLDS, terms.size, terms.size))
        products = np.zeros((FOLDS, len(HORIZONS), terms.size))
        block_products = np.zeros((FOLDS * BLOCKS_PER_FOLD, terms.size))
        for fold, chunk in sample.chunks():
            table = values(terms, chunk).astype(np.float64)
            grams[fold] += table @ table.T
            products[fold] += sample.returns[:, chunk] @ table.T
            block_of_row = sample.block_bounds.searchsorted(np.arange(chunk.start, chunk.stop), "right") - 1
            blocks, block_starts = np.unique(block_of_row, return_index=True)
            block_products[blocks] += np.add.reduceat(table * sample.returns[0, chunk], block_starts, axis=1).T
            on_rows_done(chunk.stop)

        standardiser = _standardiser(grams.sum(axis=0) / len(sample.rows))
        return cls(
            standardiser @ grams @ standardiser.T,
            products @ standardiser.T,
            (block_products @ standardiser.T).reshape(FOLDS, BLOCKS_PER_FOLD, terms.size),
            standardiser,
        )

    def out_of_fold_regression(self, weights: np.ndarray) -> tuple[float, float]:
        """Return the slope of the next bar's return on a forecast, and its t statistic, both out of fold.

        `weights` is (FOLDS + 1, terms). Each fold is forecast with its own row, which was fitted without that fold.
        """
        fold_weights = weights[:FOLDS]
        block_profits = self.block_products @ fold_weights[:, :, None]
        sum_of_squares = sum(each @ gram @ each for each, gram in zip(fold_weights, self.grams, strict=True))
        if not (sum_of_squares > 0 and block_profits.std() > 0):
            return 0.0, 0.0
        slope = block_profits.sum() / sum_of_squares
        t = block_profits.mean() / block_profits.std() * np.sqrt(block_profits.size)
        return float(slope), float(t)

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
    """Return each row of regression weights scaled so that its predictions have a mean square of 1.

    `grams[i]` is X'X of the data on which row `i` is measured. The first regressor must be the constant 1.
    """
    row_counts = grams[:, 0, 0]  # the constant term's sum of squares
    mean_squares = np.array([each @ gram @ each for each, gram in zip(weights, grams, strict=True)]) / row_counts
    return weights / np.sqrt(np.where(mean_squares > 0, mean_squares, 1))[:, None]

"""The family of regularised models. Each is fitted from sums over the rows, and so takes no longer for more."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path_gram

SIZES = (1, 2, 4, 8, 16)  # of a lasso, in terms
RIDGES = (0.3, 3.0)  # beside a term's variance of 1
DISCOUNT = 0.85  # a term that is not linear enters a lasso only if this share of its correlation would


class Kind(NamedTuple):
    name: str
    handicap: float  # in log likelihood: the more that a kind searches, the more it must show


RIDGE = Kind("ridge", 0.0)
LASSOS = [Kind("lasso", 1.0 + 0.5 * math.log2(size)) for size in SIZES]
NONLINEAR_LASSOS = [Kind("nonlinear lasso", 5.0 + 1.5 * math.log2(size)) for size in SIZES]


def fit_all(
    gram: np.ndarray, products: np.ndarray, groups: list[np.ndarray], linear: np.ndarray, screened: np.ndarray
) -> Iterator[tuple[Kind, np.ndarray]]:
    """Each model's weights, from the standardised terms' mean products with each other and with the returns."""
    for group in groups:
        for ridge in RIDGES:
            weights, matrix = np.zeros(len(gram)), gram[np.ix_(group, group)] + ridge * np.eye(len(group))
            weights[group] = solve(matrix, products[group], assume_a="pos")
            yield RIDGE, weights
    yield from zip(LASSOS, _lassos(gram, products, 1.0 * linear), strict=True)
    yield from zip(NONLINEAR_LASSOS, _lassos(gram, products, linear + DISCOUNT * screened), strict=True)


def _lassos(gram: np.ndarray, products: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """For each of `SIZES`, the least shrunken fit with no more terms than that."""
    used = np.flatnonzero(scales)
    # A little ridge makes it an elastic net, whose path stays defined among copies of one feature.
    matrix = (gram[np.ix_(used, used)] + 0.01 * np.eye(len(used))) * np.outer(scales[used], scales[used])
    target = products[used] * scales[used] / (np.abs(products[used]).max() or 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        path = lars_path_gram(target, matrix, n_samples=1, max_iter=2 * SIZES[-1], method="lasso")[2].T
    sizes, weights = np.maximum.accumulate(np.count_nonzero(path, axis=1)), np.zeros((len(SIZES), len(gram)))
    weights[:, used] = path[sizes.searchsorted(SIZES, "right") - 1] * scales[used]
    return weights

"""Multiplies by the inverse of a matrix in factor form, `loadings @ loadings.T + diag(specific)`, without forming it.

Each function takes `values` as (rows, symbols), and multiplies every row.
"""

from functools import cache

import numpy as np

# The inverse square root has a relative error of about 1e-5 for eigenvalues in this range.
MIN_EIGENVALUE = 1e-4
MAX_EIGENVALUE = 1e4
ROOT_TERMS = 14


def times_inverse(values: np.ndarray, loadings: np.ndarray, specific: np.ndarray) -> np.ndarray:
    """Return the values multiplied by the matrix's inverse, by the Woodbury identity."""
    scaled_loadings = loadings / specific[:, None]
    capacitance = np.eye(loadings.shape[1]) + loadings.T @ scaled_loadings
    exposures = np.linalg.solve(capacitance, (values @ scaled_loadings).T).T
    return values / specific - exposures @ scaled_loadings.T


def times_inverse_root(values: np.ndarray, loadings: np.ndarray, specific: np.ndarray) -> np.ndarray:
    """Return the values multiplied by the symmetric square root of the matrix's inverse.

    That root is a weighted sum of inverses of the matrix with a shifted diagonal (Hale, Higham and Trefethen, 2008).
    """
    product = np.zeros(values.shape)
    for weight, shift in _root_terms():
        product += weight * times_inverse(values, loadings, specific + shift)
    return product


@cache
def _root_terms() -> list[tuple[float, float]]:
    """Return pairs `(weight, shift)` for which the sum of `weight / (x + shift)` is close to `1 / sqrt(x)`."""
    from scipy.special import ellipj, ellipk

    parameter = 1 - MIN_EIGENVALUE / MAX_EIGENVALUE
    step = ellipk(parameter) / ROOT_TERMS
    sn, cn, dn, _ = ellipj((np.arange(ROOT_TERMS) + 0.5) * step, parameter)
    weights = 2 / np.pi * step * np.sqrt(MIN_EIGENVALUE) * dn / cn**2
    shifts = MIN_EIGENVALUE * (sn / cn) ** 2
    return list(zip(weights, shifts, strict=True))

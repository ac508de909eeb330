"""Estimates one correlation matrix, in factor form, from a window of returns that may have gaps."""

import numpy as np

MAX_FACTORS = 20
MAX_DEVIATIONS = 4.0  # A return is cut to this many standard deviations, so that one bad price cannot make a factor.
PRIOR_BLOCKS = 8  # the weight, in blocks of returns, of the guess that a symbol moves with the market
FIRST_CORRELATION = 0.5  # the guess until there is an estimate
MIN_MEAN_CORRELATION = 0.02
FOLDS = 5
MIN_SPECIFIC = 1e-3  # so that even two copies of one symbol have a correlation matrix with an inverse
NEGLIGIBLE = 1e-9  # An eigenvalue this small is 0 but for rounding.


def fit_factors(returns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (symbols, factors) loadings and the specific variances of the returns' shrunk correlation matrix.

    `returns` is (symbols, blocks), with 0 where a return is missing, and `weights` says how much each block counts. The
    factors are the principal components, each with the variance that it can be expected to have in new returns.
    """
    weights = weights / weights.sum()
    samples = _filled(_standardised(returns, weights), weights)
    samples *= np.sqrt(weights)
    sample_variances = np.einsum("sb,sb->s", samples, samples)
    eigenvalues, shrunk, directions = _components(samples)
    directions *= np.where(directions.sum(axis=0) < 0, -1, 1)  # An eigenvector's sign is arbitrary.

    # Every direction has at least the `noise` variance, which is specific. A factor holds what it has beyond that.
    other_directions = len(samples) - len(shrunk)
    other_variance = max(sample_variances.sum() - shrunk.sum(), 0)
    noise = other_variance / other_directions if other_directions else shrunk.min()
    loadings = directions * np.sqrt(np.maximum(shrunk - noise, 0))

    # The variance outside the factors is divided as it was in the sample, after an equal part for what shrinking added.
    squares = np.square(directions)
    residuals = np.maximum(sample_variances - squares @ eigenvalues, 0)
    specific = residuals + squares @ np.minimum(shrunk, noise)
    if other_directions:
        specific += max(other_variance - residuals.sum(), 0) * (1 - squares.sum(axis=1)) / other_directions
    specific += np.maximum(1 - sample_variances, 0)  # Filled returns lack their specific part.
    specific = np.maximum(specific, MIN_SPECIFIC)

    variances = np.square(loadings).sum(axis=1) + specific
    return loadings / np.sqrt(variances)[:, None], specific / variances


def _standardised(returns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each symbol's returns with outliers cut, scaled so that those it has have a weighted mean square of 1."""
    known_weights = (returns != 0) @ weights

    def deviations(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(values) @ weights / known_weights)[:, None]

    limits = MAX_DEVIATIONS * deviations(returns)
    clipped = returns.clip(-limits, limits)
    clipped /= deviations(clipped)
    return clipped


def _filled(returns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Replace each missing return, in place, by what the other symbols' mean return predicts, and return the array.

    Leaving zeros would make a newly listed symbol look uncorrelated, and so safer than it is.
    """
    is_known = returns != 0
    incomplete = np.flatnonzero(~is_known.all(axis=1))
    own = returns[incomplete]
    own_is_known = is_known[incomplete]
    # This is the best prediction from the others' returns if every pair of symbols has the same correlation.
    correlation = _mean_correlation(returns, weights)
    others = np.maximum(is_known.sum(axis=0) - own_is_known, 1)
    market = correlation * (returns.sum(axis=0) - own) / (1 + correlation * (others - 1))

    squares = np.square(market)
    prior = PRIOR_BLOCKS * weights.max() * (squares @ weights) + NEGLIGIBLE
    slopes = ((own * market) @ weights + prior) / ((own_is_known * squares) @ weights + prior)
    returns[incomplete] = np.where(own_is_known, own, slopes[:, None] * market)
    return returns


def _mean_correlation(returns: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean correlation over all pairs of symbols, from standardised returns with 0 where one is missing."""
    counts = np.count_nonzero(returns, axis=0)
    pairs = (counts * (counts - 1)) @ weights
    products = (np.square(returns.sum(axis=0)) - np.einsum("sb,sb->b", returns, returns)) @ weights
    return float(np.clip(products / pairs, MIN_MEAN_CORRELATION, 1)) if pairs else FIRST_CORRELATION


def _components(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the leading principal components' variances in the sample and out of it, and their directions.

    In their own sample, the strong components look too strong and the weak ones too weak, which an optimiser exploits.
    Cross-validation shrinks each by as much as it needs. Only the smaller of the sample's two square matrices is
    formed, so the time is linear in the number of symbols.
    """
    from scipy.optimize import isotonic_regression

    symbols, blocks = samples.shape
    folds = [np.arange(blocks) % FOLDS == fold for fold in range(FOLDS)]
    held_out_scores = []
    if symbols <= blocks:
        products = samples @ samples.T
        eigenvalues, directions = _leading_eigenpairs(products)
        for is_held_out in folds:
            held_out = samples[:, is_held_out]
            _, vectors = _leading_eigenpairs(products - held_out @ held_out.T)
            held_out_scores.append(held_out.T @ vectors)
    else:
        products = samples.T @ samples
        eigenvalues, vectors = _leading_eigenpairs(products)
        directions = samples @ vectors / np.sqrt(eigenvalues)
        for is_held_out in folds:
            values, vectors = _leading_eigenpairs(products[np.ix_(~is_held_out, ~is_held_out)])
            held_out_scores.append(products[np.ix_(is_held_out, ~is_held_out)] @ vectors / np.sqrt(values))

    count = min(scores.shape[1] for scores in held_out_scores)
    held_out_variances = np.sum([np.square(scores[:, :count]).sum(axis=0) for scores in held_out_scores], axis=0)
    return eigenvalues[:count], isotonic_regression(held_out_variances, increasing=False).x, directions[:, :count]


def _leading_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `MAX_FACTORS` eigenvalues above 0 of a symmetric matrix, largest first, and their eigenvectors."""
    from scipy.linalg import eigh

    size = len(matrix)
    eigenvalues, vectors = eigh(matrix, subset_by_index=(max(size - MAX_FACTORS, 0), size - 1), check_finite=False)
    kept = np.flatnonzero(eigenvalues > NEGLIGIBLE)[::-1]
    return eigenvalues[kept], vectors[:, kept]

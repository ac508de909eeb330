"""Estimates one correlation matrix, in factor form, from a window of returns that may have gaps."""

import numpy as np

MAX_FACTORS = 20
MAX_DEVIATIONS = 4.0  # A return is cut to this many standard deviations, so that one bad price cannot make a factor.
PRIOR_BLOCKS = 8  # the weight, in blocks of returns, of the guess that a symbol moves with the market
MARKET_DAMPING = 2  # added to the count of symbols in the market's mean, since a mean of few says little about another
SMOOTHING = 0.1  # Eigenvalues within about this fraction of each other are treated as close neighbours.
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
    eigenvalues, scores = _principal_components(samples)
    shrunk = _held_out_variances(eigenvalues, scores, len(samples))

    count = min(MAX_FACTORS, len(eigenvalues))
    directions = samples @ scores[:, :count] / eigenvalues[:count]
    directions *= np.where(directions.sum(axis=0) < 0, -1, 1)  # An eigenvector's sign is arbitrary.

    # Every direction has at least the `noise` variance, which is specific. A factor holds what it has beyond that.
    other_directions = len(samples) - count
    other_variance = max(eigenvalues.sum() - shrunk[:count].sum(), 0)
    noise = other_variance / other_directions if other_directions else shrunk.min()
    loadings = directions * np.sqrt(np.maximum(shrunk[:count] - noise, 0))

    # The variance outside the factors is divided as it was in the sample, after an equal part for what shrinking added.
    squares = np.square(directions)
    residuals = np.maximum(sample_variances - squares @ eigenvalues[:count], 0)
    specific = residuals + squares @ np.minimum(shrunk[:count], noise)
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
    market = (returns.sum(axis=0) - own) / (is_known.sum(axis=0) - own_is_known + MARKET_DAMPING)

    squares = np.square(market)
    prior = PRIOR_BLOCKS * weights.max() * (squares @ weights) + NEGLIGIBLE
    slopes = ((own * market) @ weights + prior) / ((own_is_known * squares) @ weights + prior)
    returns[incomplete] = np.where(own_is_known, own, slopes[:, None] * market)
    return returns


def _principal_components(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of `samples @ samples.T` that are not 0, largest first, and (blocks, components) scores.

    The smaller of the two possible square matrices is decomposed, so the time is linear in the number of symbols.
    """
    symbols, blocks = samples.shape
    eigenvalues, vectors = np.linalg.eigh(samples @ samples.T if symbols <= blocks else samples.T @ samples)
    kept = np.flatnonzero(eigenvalues > NEGLIGIBLE)[::-1]
    eigenvalues = eigenvalues[kept]
    vectors = vectors[:, kept]
    return eigenvalues, samples.T @ vectors if symbols <= blocks else vectors * np.sqrt(eigenvalues)


def _held_out_variances(eigenvalues: np.ndarray, scores: np.ndarray, symbols: int) -> np.ndarray:
    """Return the variance that the leading principal components would have in returns that they were not fitted to.

    In their own sample, the strong components look too strong and the weak ones too weak, which an optimiser exploits.
    This is nonlinear shrinkage (Ledoit and Péché, 2011), written as leave-one-out cross-validation so that it allows
    for unequal weights: each block's score is corrected for how far that block turned the component toward itself.
    """
    is_full_rank = len(eigenvalues) == symbols
    count = symbols if is_full_rank else min(MAX_FACTORS, len(eigenvalues))
    squares = np.square(scores)
    inverse_gaps = 1 / (eigenvalues[:count] * (1 + 1j * SMOOTHING) - eigenvalues[:, None])
    np.fill_diagonal(inverse_gaps, 0)
    inflation = np.square(1 + squares @ inverse_gaps.real) + np.square(squares @ inverse_gaps.imag)
    variances = (squares[:, :count] / inflation).sum(axis=0)
    if is_full_rank or variances.sum() > eigenvalues.sum():
        variances *= eigenvalues.sum() / variances.sum()
    return variances

"""Follows the paths of many small lasso regressions at once, by least angle regression (Efron et al., 2004).

A forecast needs 72 paths. scikit-learn finds the same ones, but one at a time, which takes 30 times as long.
"""

import numpy as np

MIN_CORRELATION = float(np.finfo(np.float32).eps)  # as a share of the first. A path ends when none is larger
MIN_GAP = 1e-12  # so that of two identical terms, one enters a moment before the other


def lasso_paths(grams: np.ndarray, targets: np.ndarray, max_terms: int) -> np.ndarray:
    """Return the (knots, problems, terms) weights along each problem's lasso path, starting from weights of zero.

    `grams` is each problem's X'X, which must be positive definite, and `targets` is its X'y. At each knot, one term
    enters the regression or leaves it. The knots go on until every path has ended or has passed `max_terms` terms, but
    for no more than twice that many steps. A path that has ended repeats its last weights.
    """
    problems = np.arange(len(targets))
    scales = np.abs(targets).max(axis=1, keepdims=True)
    correlations = targets / np.where(scales > 0, scales, 1)  # of each term with the residual
    is_active = np.zeros(targets.shape, bool)
    is_active[problems, np.abs(correlations).argmax(axis=1)] = True
    is_finished = np.zeros(len(targets), bool)
    path = [np.zeros(targets.shape)]

    while len(path) <= 2 * max_terms and not is_finished.all():
        # Along this direction, the active terms' correlations all fall at a rate of 1 from the same level.
        level = np.abs(correlations).max(axis=1, keepdims=True)
        direction = _solve_active(grams, np.sign(correlations), is_active)
        rates = (grams @ direction[..., None])[..., 0]

        to_enter_long = _steps_to_close(level - correlations, 1 - rates)
        to_enter_short = _steps_to_close(level + correlations, 1 + rates)
        to_leave = _steps_to_close(np.abs(path[-1]), -np.sign(path[-1]) * direction)
        steps = np.where(is_active, to_leave, np.minimum(to_enter_long, to_enter_short))
        step = np.minimum(steps.min(axis=1, keepdims=True), level) * (level > MIN_CORRELATION)

        goes_on = (level - step)[:, 0] > MIN_CORRELATION
        is_active[problems, steps.argmin(axis=1)] ^= goes_on
        correlations = correlations - step * rates
        path.append((path[-1] + step * direction) * is_active)
        is_finished |= ~goes_on | (np.count_nonzero(path[-1], axis=1) > max_terms)
    return np.array(path) * scales


def _steps_to_close(gaps: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return the step after which each gap closes at its rate, or infinity if it is not closing."""
    return np.divide(np.maximum(gaps, MIN_GAP), rates, np.full(gaps.shape, np.inf), where=rates > 0)


def _solve_active(grams: np.ndarray, signs: np.ndarray, is_active: np.ndarray) -> np.ndarray:
    """Solve each problem's `gram` × direction = `signs` on its active terms. The direction is 0 for the other terms."""
    problems = np.arange(len(grams))[:, None]
    size = is_active.sum(axis=1).max()
    terms = np.argsort(~is_active, axis=1, kind="stable")[:, :size]  # the active ones, padded with others
    is_real = is_active[problems, terms]
    matrices = grams[problems[..., None], terms[:, :, None], terms[:, None, :]]
    matrices = np.where(is_real[:, :, None] & is_real[:, None, :], matrices, np.eye(size))
    direction = np.zeros(signs.shape)
    direction[problems, terms] = np.linalg.solve(matrices, (signs[problems, terms] * is_real)[..., None])[..., 0]
    return direction

"""Fits the candidate ridge and lasso forecast models, from Gram matrices, so the time does not grow with the data."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import lars_path_gram

from tradesim.market import TREND_FEATURES, USER_PREFIX
from tradesim_agents.forecast.moments import Moments, normalise_weights
from tradesim_agents.forecast.sample import FOLDS, HORIZONS, leave_each_fold_out

LASSO_SIZES = (1, 2, 4, 8, 16)  # the most terms that each lasso may use
RIDGE_PENALTIES = (0.3, 3.0)  # relative to a term's variance of 1
# A little ridge makes each lasso an elastic net, whose path stays defined among copies of one feature.
LASSO_RIDGE = 0.01
NONLINEAR_DISCOUNT = 0.85  # a nonlinear term enters a lasso as if it had only this share of its correlation
HORIZON_PENALTY = 0.3  # for each doubling of the horizon, since overlapping returns are fewer samples
SLOW_FEATURES = ("return_16", "return_64", "trend", "channel", *TREND_FEATURES)


class ModelKind(NamedTuple):
    """A kind of regression model, such as ridge or lasso, and its complexity penalty in model selection."""

    name: str
    complexity_penalty: float  # in log likelihood


RIDGE = ModelKind("ridge", 0.0)
LASSOS = [ModelKind("lasso", 1.0 + 0.5 * math.log2(size)) for size in LASSO_SIZES]
NONLINEAR_LASSOS = [ModelKind("nonlinear lasso", 5.0 + 1.5 * math.log2(size)) for size in LASSO_SIZES]


class Candidate(NamedTuple):
    """One candidate forecast model, fitted to the returns over one horizon, with its weights for each fold."""

    kind: ModelKind
    horizon: int  # in bars
    weights: np.ndarray  # (FOLDS + 1, terms) of the standardised terms: without each fold, and then with all

    @property
    def penalty(self) -> float:
        """Return the model-selection penalty, in log likelihood, which grows with complexity and horizon."""
        return self.kind.complexity_penalty + HORIZON_PENALTY * math.log2(self.horizon)


def fit_candidates(moments: Moments, feature_names: list[str], is_screened: np.ndarray) -> list[Candidate]:
    """Fit and return every ridge and lasso model at every horizon, with each fold left out and then on all the data.

    The regressors are the constant, then the features with these names, then the nonlinear terms. `is_screened` is a
    (FOLDS + 1, horizons, nonlinear terms) mask of the nonlinear terms that each fit may use.
    """
    grams = leave_each_fold_out(moments.grams)
    products = leave_each_fold_out(moments.products)
    linear_count = 1 + len(feature_names)
    is_linear = np.arange(grams.shape[1]) < linear_count
    is_screened = np.pad(is_screened, ((0, 0), (0, 0), (linear_count, 0)))
    ridge_groups = _ridge_groups(feature_names)

    candidates = []
    for horizon_index, horizon in enumerate(HORIZONS):
        fits_by_fold = []
        for fold in range(FOLDS + 1):
            row_count = grams[fold, 0, 0]  # the constant term's sum of squares
            gram = grams[fold] / row_count
            target = products[fold, horizon_index] / row_count
            fits = _fit_family(gram, target, ridge_groups, is_linear, is_screened[fold, horizon_index])
            fits_by_fold.append(list(fits))
        for fits_of_one_model in zip(*fits_by_fold, strict=True):
            kinds, weights = zip(*fits_of_one_model, strict=True)
            candidates.append(Candidate(kinds[0], horizon, normalise_weights(np.array(weights), grams)))
    return candidates


def _ridge_groups(feature_names: list[str]) -> list[np.ndarray]:
    """Return the sets of regressor indices on which ridge models are fitted, where index 0 is the intercept.

    They are the user's own features, if any; the intercept with the slow-moving features, such as trends; and the
    intercept with every feature.
    """
    constant = 0
    indexed_names = list(enumerate(feature_names, start=1))
    custom = [index for index, name in indexed_names if name.startswith(USER_PREFIX)]
    slow = [index for index, name in indexed_names if name in SLOW_FEATURES]
    every = [index for index, _ in indexed_names]
    return [np.array(group) for group in (custom, [constant, *slow], [constant, *every]) if group]


def _fit_family(
    gram: np.ndarray, target: np.ndarray, ridge_groups: list[np.ndarray], is_linear: np.ndarray, is_screened: np.ndarray
) -> Iterator[tuple[ModelKind, np.ndarray]]:
    """Yield the kind and weights of each ridge and lasso model, given `gram` = X'X / n and `target` = X'y / n.

    Ridges are fitted on each set of regressor indices in `ridge_groups`. Lassos are fitted on the regressors in the
    mask `is_linear`, and again with the nonlinear ones in the mask `is_screened` added.
    """
    for group in ridge_groups:
        for penalty in RIDGE_PENALTIES:
            weights = np.zeros(len(gram))
            matrix = gram[np.ix_(group, group)] + penalty * np.eye(len(group))
            weights[group] = solve(matrix, target[group], assume_a="pos")
            yield RIDGE, weights
    linear_scales = is_linear.astype(float)
    yield from zip(LASSOS, _fit_lassos(gram, target, linear_scales), strict=True)
    nonlinear_scales = linear_scales + NONLINEAR_DISCOUNT * is_screened
    yield from zip(NONLINEAR_LASSOS, _fit_lassos(gram, target, nonlinear_scales), strict=True)


def _fit_lassos(gram: np.ndarray, target: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return, for each size in `LASSO_SIZES`, the least regularised lasso's weights with at most that many nonzero.

    Each regressor is first multiplied by its entry of `scales`, so a smaller scale makes it enter the lasso path later,
    and 0 leaves it out.
    """
    used = np.flatnonzero(scales)
    used_scales = scales[used]
    matrix = (gram[np.ix_(used, used)] + LASSO_RIDGE * np.eye(len(used))) * np.outer(used_scales, used_scales)
    scaled_target = target[used] * used_scales / (np.abs(target[used]).max() or 1)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        *_, coefficients = lars_path_gram(
            scaled_target, matrix, n_samples=1, max_iter=2 * LASSO_SIZES[-1], method="lasso"
        )
    path = coefficients.T
    sizes_along_path = np.maximum.accumulate(np.count_nonzero(path, axis=1))
    last_steps = sizes_along_path.searchsorted(LASSO_SIZES, "right") - 1
    weights = np.zeros((len(LASSO_SIZES), len(gram)))
    weights[:, used] = path[last_steps] * used_scales
    return weights

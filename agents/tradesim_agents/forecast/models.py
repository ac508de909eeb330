"""Fits the candidate ridge and lasso forecast models, from Gram matrices, so the time does not grow with the data."""

import math
from typing import NamedTuple

import numpy as np

from tradesim.market import TREND_FEATURES, USER_PREFIX
from tradesim_agents.forecast.lasso import lasso_paths
from tradesim_agents.forecast.moments import Moments, normalise_weights
from tradesim_agents.forecast.sample import HORIZONS, leave_each_fold_out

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
    """One candidate forecast model, fitted to the returns over one horizon."""

    kind: ModelKind
    horizon: int  # in bars

    @property
    def penalty(self) -> float:
        """Return the model-selection penalty, in log likelihood, which grows with complexity and horizon."""
        return self.kind.complexity_penalty + HORIZON_PENALTY * math.log2(self.horizon)


def fit_candidates(
    moments: Moments, feature_names: list[str], screened: np.ndarray
) -> tuple[list[Candidate], np.ndarray]:
    """Fit every ridge and lasso model at every horizon, with each fold left out and then on all the data.

    The regressors are the constant, then the features with these names, then the nonlinear terms. `screened` is
    (FOLDS + 1, horizons, terms), and has the indices among the nonlinear terms of those that each fit may use.

    Return the models, and their (FOLDS + 1, models, regressors) weights on the standardised regressors.
    """
    sums_of_products = leave_each_fold_out(moments.grams)
    row_counts = sums_of_products[:, :1, :1]  # the constant term's sum of squares
    grams = sums_of_products / row_counts
    targets = leave_each_fold_out(moments.products) / row_counts

    groups = _ridge_groups(feature_names)
    ridges = [_fit_ridge(grams, targets, group, penalty) for group in groups for penalty in RIDGE_PENALTIES]

    linear_count = 1 + len(feature_names)
    linear = np.broadcast_to(np.arange(linear_count), (*targets.shape[:2], linear_count))
    lassos = _fit_lassos(grams, targets, linear, np.ones(linear_count))

    with_screened = np.concatenate([linear, linear_count + screened], axis=-1)
    scales = np.where(np.arange(with_screened.shape[-1]) < linear_count, 1, NONLINEAR_DISCOUNT)
    nonlinear_lassos = _fit_lassos(grams, targets, with_screened, scales)

    kinds = [RIDGE] * len(ridges) + LASSOS + NONLINEAR_LASSOS
    candidates = [Candidate(kind, horizon) for horizon in HORIZONS for kind in kinds]
    weights = np.stack([*ridges, *lassos, *nonlinear_lassos], axis=2).reshape(len(grams), len(candidates), -1)
    return candidates, normalise_weights(weights, grams)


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


def _fit_ridge(grams: np.ndarray, targets: np.ndarray, group: np.ndarray, penalty: float) -> np.ndarray:
    """Return the (fits, horizons, regressors) weights of a ridge regression on the regressors in `group`.

    `grams` is each fit's X'X / n, and `targets` is its X'y / n for each horizon.
    """
    matrices = grams[:, group[:, None], group] + penalty * np.eye(len(group))
    weights = np.zeros(targets.shape)
    weights[..., group] = np.linalg.solve(matrices, targets[..., group].swapaxes(1, 2)).swapaxes(1, 2)
    return weights


def _fit_lassos(grams: np.ndarray, targets: np.ndarray, used: np.ndarray, scales: np.ndarray) -> list[np.ndarray]:
    """Return, for each size in `LASSO_SIZES`, the least regularised lasso's weights with at most that many nonzero.

    The weights are (fits, horizons, regressors), as `targets` is. `used` has the indices of the regressors that each
    fit may use at each horizon. Each of those is first multiplied by its entry of `scales`, so a smaller scale makes it
    enter the lasso path later.
    """
    count = len(scales)
    fits = np.arange(len(grams))[:, None, None, None]
    matrices = grams[fits, used[..., :, None], used[..., None, :]] + LASSO_RIDGE * np.eye(count)
    matrices *= np.outer(scales, scales)
    scaled_targets = np.take_along_axis(targets, used, axis=-1) * scales
    paths = lasso_paths(matrices.reshape(-1, count, count), scaled_targets.reshape(-1, count), LASSO_SIZES[-1])

    sizes_along_paths = np.maximum.accumulate(np.count_nonzero(paths, axis=-1))
    lassos = []
    for size in LASSO_SIZES:
        last_knots = np.count_nonzero(sizes_along_paths <= size, axis=0) - 1
        used_weights = paths[last_knots, np.arange(len(last_knots))] * scales
        weights = np.zeros(targets.shape)
        np.put_along_axis(weights, used, used_weights.reshape(used.shape), axis=-1)
        lassos.append(weights)
    return lassos

"""Fits the forecast of the next bar's return, by which learners are rewarded and checkpoints are compared.

The forecast that a policy observes blends several horizons, because a no-trade band trades a slow signal best. It is
therefore a poor estimate of any one bar's return. A learner that plans ahead needs that estimate, and works out for
itself how long each signal lasts.

The fit is a forward stepwise regression on the features and on the observed forecast, which brings any nonlinear
terms. It takes two passes over the bars, so it is fitted again when a run resumes, and is never stored.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from tradesim.engine import Simulation
from tradesim.market import Terms
from tradesim_agents.forecast.moments import Moments
from tradesim_agents.forecast.sample import FOLDS, MIN_ROWS, Sample, for_each_fold, leave_each_fold_out, tradable_rows
from tradesim_agents.forecast.terms import concatenate_terms, single_features

MIN_T = 3.0  # a term enters the regression if its t statistic, given the terms so far, reaches this
MAX_TERMS = 16
CHUNK_ROWS = 4096  # that are forecast at a time
MIN_NEW_VARIANCE = 1e-3  # as a share of its own; a term with less is a copy of those that have entered
SLOW_VOLATILITY_BARS = 128
MAX_VOLATILITY_RATIO = 2.0
MIN_EVIDENCE_FOR_CURRENT_VOLATILITY = 6.0  # the rise in the squared t statistic


class _Regression(NamedTuple):
    """A stepwise regression's weights, and the sum of its terms' squared t statistics less a penalty for each."""

    weights: np.ndarray
    score: float


@threadpool_limits.wrap(limits=1, user_api="blas")  # so that its bits do not depend on the number of cores
def next_bar_forecast(simulation: Simulation, ranges: list[range]) -> np.ndarray:
    """Return the out-of-fold forecast of the next bar's return at each row of the panel, in units of ATR over close.

    It is fitted to these ranges of bars, and is 0 at any other row. The simulation must observe a forecast.
    """
    layout = simulation.layout
    assert layout is not None
    expected = np.zeros(len(simulation.panel))
    if len(tradable_rows(simulation, ranges)) < MIN_ROWS:
        return expected
    sample = Sample.of(simulation, ranges)
    if not np.diff(sample.fold_bounds).all():  # a fold is empty, as with many symbols on a few dates
        return expected

    inputs = np.array([layout.observed.index(name) for name in layout.columns])
    terms = concatenate_terms(Terms.constants(1), single_features(inputs), Terms.constants(1))
    forecast_term = terms.size - 1  # a placeholder, which `values` fills
    window_starts = layout.starts(sample.rows)

    def values(feature_scales: np.ndarray, chunk: slice) -> np.ndarray:
        table = terms.values(simulation.market.features, window_starts[chunk])
        table[1:] *= feature_scales[chunk]
        table[forecast_term] = simulation.market.forecast[sample.rows[chunk]]
        return table

    def fit(feature_scales: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the squared t statistic out of fold, and each fold's weights, for features scaled like this."""
        moments = Moments.of(sample, partial(values, feature_scales))
        standardised_weights = fit_stepwise(moments, forecast_term)
        _, [t] = moments.out_of_fold_regression(standardised_weights[:, None])
        return max(t, 0.0) ** 2, moments.raw_weights(standardised_weights)

    # A signal's return grows either with the slow volatility or, if the bars clearly show it, with the current one.
    feature_scales = _slow_over_current_volatility(simulation)[sample.rows]
    evidence, weights = fit(feature_scales)
    unscaled = np.ones_like(feature_scales)
    unscaled_evidence, unscaled_weights = fit(unscaled)
    if unscaled_evidence > evidence + MIN_EVIDENCE_FOR_CURRENT_VOLATILITY:
        feature_scales, weights = unscaled, unscaled_weights

    def forecast_fold(fold: int) -> None:
        for chunk in sample.chunks(fold, CHUNK_ROWS):
            expected[sample.rows[chunk]] = weights[fold] @ values(feature_scales, chunk)

    for_each_fold(forecast_fold)
    return expected


def _slow_over_current_volatility(simulation: Simulation) -> np.ndarray:
    """Return, for each row, the mean volatility unit of the latest 128 bars, divided by the row's own.

    Part of a 14-bar ATR's movement is sampling noise. If a signal's return is wrongly taken to grow with it, a learner
    times its orders by that noise.
    """
    units = simulation.raw_bars["vol"]
    by_symbol = [pd.Series(units[rows]) for rows in simulation.panel.slices()]
    slow_units = np.concatenate([each.rolling(SLOW_VOLATILITY_BARS, min_periods=1).mean() for each in by_symbol])
    return (slow_units / units).clip(1 / MAX_VOLATILITY_RATIO, MAX_VOLATILITY_RATIO).astype(np.float32)


def fit_stepwise(moments: Moments, forecast_term: int | None = None) -> np.ndarray:
    """Return the (FOLDS + 1, terms) weights of a stepwise regression of the next bar's return on standardised terms.

    Row k is fitted without fold k, and the last row on all the folds. `forecast_term` is the index of a term that is
    itself a forecast. It is tried as the first term, and is kept unless the other terms do better without it.
    """
    grams = leave_each_fold_out(moments.grams)
    products = leave_each_fold_out(moments.products[:, 0])
    # Bars of one time, and a signal that persists, make products vary together. Sums over blocks allow for both.
    product_variances = leave_each_fold_out(np.square(moments.block_products).sum(axis=1))

    weights = np.zeros(products.shape)
    for fold in range(FOLDS + 1):
        gram = grams[fold]
        noise = np.divide(product_variances[fold], gram.diagonal(), np.zeros(len(gram)), where=gram.diagonal() > 0)
        is_allowed = (noise > 0) & (np.arange(len(gram)) != forecast_term)
        best = _select_forward(gram, products[fold], noise, is_allowed, first=[])
        if forecast_term is not None and noise[forecast_term] > 0:
            with_forecast = _select_forward(gram, products[fold], noise, is_allowed, first=[forecast_term])
            if with_forecast.score > best.score or not best.weights.any():
                best = with_forecast
        weights[fold] = best.weights
    return weights


def _select_forward(
    gram: np.ndarray, product: np.ndarray, noise: np.ndarray, is_allowed: np.ndarray, first: list[int]
) -> _Regression:
    """Regress on the terms in `first`, and add the most significant of the allowed terms until none reaches `MIN_T`.

    `gram` is X'X and `product` is X'y. `noise` is, for each term, the variance of X'y for each unit of X'X.
    """
    chosen = list(first)
    while True:
        projections = np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen])  # of every term, on the chosen ones
        new_variances = gram.diagonal() - (gram[chosen] * projections).sum(axis=0)
        new_products = product - product[chosen] @ projections
        can_enter = is_allowed & (new_variances > MIN_NEW_VARIANCE * gram.diagonal())
        squared_ts = np.divide(new_products**2, new_variances * noise, np.zeros(len(gram)), where=can_enter)
        if squared_ts.max() < MIN_T**2 or len(chosen) == MAX_TERMS:
            break
        chosen.append(int(squared_ts.argmax()))

    weights = np.zeros(len(gram))
    weights[chosen] = np.linalg.solve(gram[np.ix_(chosen, chosen)], product[chosen])
    explained = weights @ product / np.median(noise[noise > 0]) if chosen else 0.0
    return _Regression(weights, explained - MIN_T**2 * len(chosen))

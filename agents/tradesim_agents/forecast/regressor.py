"""Fits the user's scikit-learn style regressor to future returns, and chooses a no-trade band for its forecast."""

import re
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.engine import Simulation
from tradesim.errors import InputError, notify
from tradesim.market import DEFAULT_CORRELATION_KEPT, FEATURE_LIMIT, Forecast, ForecastRule
from tradesim_agents.forecast.band import RuleSearch
from tradesim_agents.forecast.sample import HORIZONS, MIN_ROWS, Sample, subtract_cross_sectional_mean, tradable_rows
from tradesim_agents.forecast.symbol_sample import SymbolSample

REGRESSOR_HORIZONS = HORIZONS[:3]
FOLDS_MERGED = 2  # of a `Sample`'s eight, so that cross-validating a model takes four fits
PREDICTION_TOLERANCE = 1e-3  # of the predictions' scale, by which two predictions for one bar may differ
REFUSED_IN_NAMES = re.compile(r'[\[\]{}<",:\s]')  # the characters that LightGBM or XGBoost refuses in a column's name


class FittedRegressor(NamedTuple):
    """The user's fitted regressor, with the scale of its predictions and the no-trade band through which they trade."""

    model: Any  # None if no horizon paid for its costs
    relative: bool  # whether it forecasts returns less their mean over the symbols
    scale: float  # the root mean square of its out-of-fold predictions
    rule: ForecastRule | None
    summary: dict[str, Any]  # what the fold's record says of it
    correlation_kept: float = DEFAULT_CORRELATION_KEPT

    def attached_to(self, simulation: Simulation, rows: np.ndarray) -> Simulation:
        """Return the simulation with the model's return forecast added to its observations.

        The forecast is computed for the bar indices in `rows`, and is 0 at all other bars.
        """
        values = np.zeros(len(simulation.panel), np.float32)
        if self.model is not None and len(rows):
            rows = rows[np.argsort(simulation.panel.aligned_times[rows], kind="stable")]
            predictions = self._predict_without_look_ahead(_feature_table(simulation, rows))
            if self.relative:
                predictions = subtract_cross_sectional_mean(predictions, simulation, rows)
            values[rows] = _as_forecast(predictions, self.scale)
        return simulation.with_forecast(Forecast.without_terms(self.rule, self.correlation_kept), values)

    def _predict_without_look_ahead(self, features: pd.DataFrame) -> np.ndarray:
        """Return the model's prediction for each row of `features`, which are in time order.

        Raise InputError if predicting the first half alone gives different values, since the model could then be using
        future rows.
        """
        predictions = _predict(self.model, features)
        half = (len(features) + 1) // 2
        first_half_alone = _predict(self.model, features[:half])
        if not np.allclose(first_half_alone, predictions[:half], atol=PREDICTION_TOLERANCE * self.scale):
            raise InputError(
                "The model's prediction for a bar changes with the other rows that it is asked about, so it could "
                "look ahead. Make predict treat each row alone, with no randomness."
            )
        return predictions


def fit_regressor(
    simulation: Simulation, ranges: list[range], exposure: float, make_model: Callable[[], Any]
) -> FittedRegressor:
    """Fit the user's model to these ranges of bars, with the horizon and the no-trade band that do best out of fold.

    For a portfolio, it also tries predicting returns less their mean over the symbols. `exposure` is the typical value
    of the largest allowed position, as a multiple of the equity.
    """
    row_count = len(tradable_rows(simulation, ranges))
    if row_count < MIN_ROWS:
        raise InputError(f"Too few bars: a regressor needs {MIN_ROWS} before the test, and this fold has {row_count}.")
    relative_options = (False, True) if simulation.settings.portfolio else (False,)
    samples = {relative: Sample.of(simulation, ranges, relative) for relative in relative_options}
    validation = _CrossValidation(simulation, samples[False], exposure, make_model)

    horizon_indices = range(len(REGRESSOR_HORIZONS))
    trials = [validation.run(samples[relative], relative, at) for relative, at in product(samples, horizon_indices)]
    profitable = [trial for trial in trials if trial.score > 0]
    if not profitable:
        notify("In some folds the model's forecast did not pay for its costs out of fold, so it stays flat there.")
        return FittedRegressor(model=None, relative=False, scale=1.0, rule=None, summary={"model": "nothing"})

    best = max(profitable, key=lambda trial: trial.score)
    model = make_model()
    model.fit(validation.features, best.returns)
    regressor = best.regressor._replace(model=model)
    if not simulation.settings.portfolio:
        return regressor
    symbols = SymbolSample.of(simulation, ranges)
    return _for_portfolio(regressor, symbols, best.forecast[pd.Index(samples[False].rows).get_indexer(symbols.rows)])


def _for_portfolio(regressor: FittedRegressor, sample: SymbolSample, forecast: np.ndarray) -> FittedRegressor:
    """Return the regressor with the rule that suits the positions which the risk model makes of its `forecast`."""
    search = sample.search(forecast)
    sample = sample.with_best_correlations(forecast, search)
    rule = sample.best_rule(forecast, search)
    summary = regressor.summary | {"band": rule.threshold}
    return regressor._replace(rule=rule, summary=summary, correlation_kept=sample.correlation_kept)


class _Trial(NamedTuple):
    """The cross-validated result of fitting the user's model to the outright or relative returns over one horizon."""

    regressor: FittedRegressor  # without its model
    returns: np.ndarray  # that it was fitted to
    forecast: np.ndarray  # its out-of-fold predictions, scaled
    score: float  # its t statistic, times the share of its return that costs leave


class _CrossValidation:
    """Cross-validates the user's regressor on the training bars, scoring how well its predictions trade after costs."""

    def __init__(self, simulation: Simulation, sample: Sample, exposure: float, make_model: Callable[[], Any]) -> None:
        self.simulation = simulation
        self.make_model = make_model
        self.features = _feature_table(simulation, sample.rows)
        self.search = RuleSearch.of(simulation, sample.rows, exposure)
        self.search_indices = pd.Index(sample.rows).get_indexer(self.search.rows)
        indices = np.arange(len(sample.rows))
        self.fold_of_row = sample.fold_bounds[::FOLDS_MERGED].searchsorted(indices, "right")
        self.block_of_row = sample.block_bounds.searchsorted(indices, "right")

    def run(self, sample: Sample, relative: bool, horizon_index: int) -> _Trial:
        """Cross-validate the user's model on one horizon's future returns, `sample.returns[horizon_index]`.

        Return the best no-trade band for its out-of-fold predictions, with a score: the t-statistic of their profit,
        times the share of it left after costs. With `relative`, predictions are demeaned across symbols at each time.
        """
        returns = sample.returns[horizon_index]
        predictions = self._out_of_fold(returns)
        if relative:
            predictions = subtract_cross_sectional_mean(predictions, self.simulation, sample.rows)
        scale = float(np.sqrt(np.square(predictions).mean())) or 1.0
        forecast = _as_forecast(predictions, scale)

        block_profits = np.bincount(self.block_of_row, forecast * sample.returns[0])
        slope = block_profits.sum() / len(forecast)
        t = float(block_profits.sum() / (np.linalg.norm(block_profits) or 1))
        rule, share_kept = self.search.best_rule(forecast[self.search_indices], slope)
        summary = {"horizon": REGRESSOR_HORIZONS[horizon_index], "relative": relative, "t": t, "band": rule.threshold}
        return _Trial(FittedRegressor(None, relative, scale, rule, summary), returns, forecast, t * share_kept)

    def _out_of_fold(self, returns: np.ndarray) -> np.ndarray:
        """Return each row's prediction by a new model that was fitted to the returns of the other folds."""
        predictions = np.zeros(len(returns))
        for fold in np.unique(self.fold_of_row):
            held_out = self.fold_of_row == fold
            model = self.make_model()
            model.fit(self.features[~held_out], returns[~held_out])
            predictions[held_out] = _predict(model, self.features[held_out])
        return predictions


def _as_forecast(predictions: np.ndarray, scale: float) -> np.ndarray:
    """Return the predictions divided by `scale` and clipped to ±`FEATURE_LIMIT`, like any other observed feature."""
    return (predictions / scale).clip(-FEATURE_LIMIT, FEATURE_LIMIT).astype(np.float32)


def _feature_table(simulation: Simulation, rows: np.ndarray) -> pd.DataFrame:
    """Return the regressor's inputs: a row of scaled features for each bar index in `rows`.

    Earlier bars in the observation window get columns of their own, with names such as `return_1_lag2`.
    """
    layout = simulation.layout
    assert layout is not None
    lags = range(layout.window - 1, -1, -1)
    names = [f"{name}_lag{lag}" if lag else name for lag in lags for name in layout.columns]
    values = np.hstack([simulation.market.features[rows - lag] for lag in lags])
    return pd.DataFrame(values, columns=_safe_names(names))


def _safe_names(names: list[str]) -> list[str]:
    """Return distinct column names that LightGBM and XGBoost accept, with `_` for each refused character."""
    taken = set(names)
    safe_names = []
    for name in names:
        safe = REFUSED_IN_NAMES.sub("_", name)
        while safe != name and safe in taken:
            safe += "_"
        taken.add(safe)
        safe_names.append(safe)
    return safe_names


def _predict(model: Any, features: pd.DataFrame) -> np.ndarray:
    """Return the model's prediction for each row. Raise InputError unless it gives one finite number for each."""
    predictions = np.asarray(model.predict(features), float).ravel()
    if len(predictions) != len(features) or not np.isfinite(predictions).all():
        raise InputError(f"{type(model).__name__}.predict must give one finite number for each row.")
    return predictions

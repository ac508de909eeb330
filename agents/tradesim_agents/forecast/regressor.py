"""Fits a scikit-learn style regressor to later returns, and trades its forecast through the band that suits it."""

import re
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify
from tradesim.market.forecast import Forecast
from tradesim.market.indicators import FEATURE_LIMIT
from tradesim_agents.forecast.band import Trial
from tradesim_agents.forecast.choice import MIN_ROWS
from tradesim_agents.forecast.sample import BLOCKS, HORIZONS, Sample, tradable_rows

TRIED = HORIZONS[:3]
FOLDS_TOGETHER = 2  # of a `Sample`'s, so that a model is fitted four times to be cross-validated
REFUSED_IN_NAMES = re.compile(r'[\[\]{}<",:\s]')


class Regression(NamedTuple):
    model: Any
    relative: bool  # whether it forecasts returns less their mean over the symbols
    scale: float  # of its predictions
    forecast: Forecast  # which has its band and no terms
    summary: dict[str, Any]

    def attached_to(self, simulation: Simulation, rows: np.ndarray) -> Simulation:
        """With its forecast observed at these rows."""
        simulation = simulation.with_forecast(self.forecast)
        if self.model is not None and len(rows):
            rows = rows[np.argsort(simulation.panel.aligned_times[rows], kind="stable")]
            values = _predicted(self.model, inputs := _inputs(simulation, rows))
            earlier = _predicted(self.model, inputs[: -(-len(rows) // 2)])
            if not np.allclose(earlier, values[: len(earlier)], atol=1e-3 * self.scale):
                raise InputError(
                    "The model's prediction for a bar changes with the other rows that it is asked about, so it could "
                    "look ahead. Make predict treat each row alone, with no randomness."
                )
            values = _less_the_mean(values, simulation, rows) if self.relative else values
            simulation.market.forecast[rows] = (values / self.scale).clip(-FEATURE_LIMIT, FEATURE_LIMIT)
        return simulation


def fit_regressor(simulation: Simulation, pieces: list[range], exposure: float, make: Callable[[], Any]) -> Regression:
    """To the training and validation bars. Its horizon and its band are chosen out of fold."""
    if (count := len(tradable_rows(simulation, pieces))) < MIN_ROWS:
        raise InputError(f"Too few bars: a regressor needs {MIN_ROWS} before the test, and this fold has {count}.")
    samples = [
        Sample.of(simulation, pieces, relative) for relative in (False, True)[: 1 + simulation.settings.portfolio]
    ]
    rows, edges = samples[0].rows, samples[0].bounds[:: FOLDS_TOGETHER * BLOCKS]
    inputs, trial = _inputs(simulation, rows), Trial.of(simulation, rows, exposure)
    folds, tried = edges.searchsorted(np.arange(len(rows)), "right"), pd.Index(rows).get_indexer(trial.rows)
    blocks = samples[0].bounds.searchsorted(np.arange(len(rows)), "right")

    best, top = Regression(None, False, 1.0, Forecast.nothing(), {"model": "nothing"}), 0.0
    for (relative, sample), at in product(enumerate(samples), range(len(TRIED))):
        values = np.zeros(len(rows))
        for fold in np.unique(folds):
            (model := make()).fit(inputs[folds != fold], sample.returns[at, folds != fold])
            values[folds == fold] = _predicted(model, inputs[folds == fold])
        values = _less_the_mean(values, simulation, rows) if relative else values
        scale = float(np.sqrt(np.square(values).mean())) or 1.0
        values = (values / scale).clip(-FEATURE_LIMIT, FEATURE_LIMIT).astype("f4")
        earned = np.bincount(blocks, values * sample.returns[0])
        band, t = trial.band(values[tried], earned.sum() / len(rows)), earned.sum() / (np.linalg.norm(earned) or 1)
        if (merit := t * band.kept) > top:
            summary = {"horizon": TRIED[at], "relative": bool(relative), "t": float(t), "band": band.width}
            forecast = Forecast.nothing()._replace(band=band.width, risk=band.risk)
            best, top, returns = Regression(None, bool(relative), scale, forecast, summary), merit, sample.returns[at]
    if not top:
        notify("In some folds the model's forecast did not pay for its costs out of fold, so it stays flat there.")
        return best
    (model := make()).fit(inputs, returns)
    return best._replace(model=model)


def _inputs(simulation: Simulation, rows: np.ndarray) -> pd.DataFrame:
    """The window of scaled features, by name."""
    layout = simulation.layout
    assert layout is not None
    lags = range(layout.window - 1, -1, -1)
    names = [f"{name}_lag{lag}" if lag else name for lag in lags for name in layout.columns]
    return pd.DataFrame(np.hstack([simulation.market.features[rows - lag] for lag in lags]), columns=_safe(names))


def _safe(names: list[str]) -> list[str]:
    """Return distinct names that LightGBM and XGBoost accept, with `_` for each character that either refuses."""
    taken = set(names)
    safe_names = []
    for name in names:
        safe = REFUSED_IN_NAMES.sub("_", name)
        while safe != name and safe in taken:
            safe += "_"
        taken.add(safe)
        safe_names.append(safe)
    return safe_names


def _predicted(model: Any, inputs: pd.DataFrame) -> np.ndarray:
    values = np.asarray(model.predict(inputs), float).ravel()
    if len(values) != len(inputs) or not np.isfinite(values).all():
        raise InputError(f"{type(model).__name__}.predict must give one finite number for each row.")
    return values


def _less_the_mean(values: np.ndarray, simulation: Simulation, rows: np.ndarray) -> np.ndarray:
    slots = simulation.panel.calendar.time_indices[rows]
    return values - (np.bincount(slots, values) / np.bincount(slots).clip(min=1))[slots]

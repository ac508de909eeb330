"""Defines `FittedForecast`, the result of fitting a return forecast, and saves and loads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import storage
from tradesim.compiler import threads
from tradesim.engine import Simulation
from tradesim.market import Forecast
from tradesim_agents import migrations
from tradesim_agents.forecast.sample import decision_rows, next_returns

FORMAT_VERSION = 2
MAX_DECAY_TIME = 256  # in bars


@dataclass(frozen=True)
class FittedForecast:
    """A fitted return forecast, with statistics such as its horizon and its out-of-fold t statistic.

    It also has the weights fitted with each cross-validation fold left out, which give out-of-fold predictions.
    """

    forecast: Forecast
    fold_weights: np.ndarray  # (folds, terms) float32: the weights as fitted without each fold
    fold_starts: np.ndarray  # (folds − 1,) the time at which each fold after the first begins
    slope: float = 0.0  # the next bar's return for a forecast of 1, in volatility units
    horizon: int = 1  # the number of bars over which the forecast pays
    t: float = 0.0  # the t statistic of the best model's return out of fold, before costs
    model: str = "nothing"  # the best model's kind
    too_few: bool = False  # whether there were too few bars to try a fit

    @classmethod
    def nothing(cls, t: float = 0.0, too_few: bool = False) -> Self:
        """Return the result of a fit that found no return forecast worth trading.

        `t` is the best model's out-of-fold t statistic. `too_few` says that there were too few bars to try a fit.
        """
        return cls._without_folds(Forecast.nothing(), t=t, too_few=too_few)

    @classmethod
    def inherited(cls, simulation: Simulation, ranges: list[range], forecast: Forecast) -> Self:
        """Return a warm-start policy's forecast without refitting it, and measure its slope and horizon on these bars.

        The slope is that of next-bar returns regressed on the forecast. The simulation's observations must include the
        forecast already.
        """
        rows = decision_rows(ranges)
        values = simulation.market.forecast[rows].astype(np.float64)
        if not values.any():
            return cls.nothing()
        slope = float((values * next_returns(simulation, rows)).sum() / np.square(values).sum())
        return cls._without_folds(forecast, slope=slope, horizon=decay_time(values), model="inherited")

    @classmethod
    def _without_folds(cls, forecast: Forecast, **figures: Any) -> Self:
        """Return a `FittedForecast` with no cross-validation folds, whose out-of-fold values are the forecast's own."""
        return cls(forecast, forecast.weights[None], np.zeros(0, np.int64), **figures)

    def attached_to(self, simulation: Simulation, until: int) -> Simulation:
        """Return the simulation with this forecast as the last value of each observation.

        Bars up to the time `until` get the out-of-fold forecast, so that a learner cannot profit from its overfitting.
        Later bars get the forecast that will be traded.
        """
        assert simulation.layout is not None
        is_later = simulation.panel.times > until
        fitted_rows = np.flatnonzero(~is_later)
        later_starts = simulation.layout.starts(np.flatnonzero(is_later))
        values = np.zeros(len(is_later), np.float32)
        values[fitted_rows] = self.out_of_fold(simulation, fitted_rows)
        values[is_later] = self.forecast.values(simulation.market.features, later_starts)
        return simulation.with_forecast(self.forecast, values)

    def out_of_fold(self, simulation: Simulation, rows: np.ndarray) -> np.ndarray:
        """Return the forecast at each of these rows, from the weights that were fitted without that row's fold."""
        layout = simulation.layout
        assert layout is not None
        fold_of_row = self.fold_starts.searchsorted(simulation.panel.aligned_times[rows], "right")
        values = np.zeros(len(rows), np.float32)

        def forecast_fold(fold: int) -> None:
            in_fold = fold_of_row == fold
            forecast = self.forecast._replace(weights=self.fold_weights[fold])
            values[in_fold] = forecast.values(simulation.market.features, layout.starts(rows[in_fold]))

        threads.for_each(forecast_fold, range(len(self.fold_weights)))
        return values

    def summary(self) -> dict[str, Any]:
        """Return the model's kind, horizon, t statistic, no-trade threshold (`band`) and trading rate."""
        stored = self.forecast.parts()
        rule = {"band": float(stored["band"]), "rate": float(stored["rate"])}
        return {"model": self.model, "horizon": self.horizon, "t": self.t, **rule}

    def save(self, path: Path) -> None:
        """Write the forecast and its statistics to a safetensors file, so that a resumed run need not fit it again."""
        arrays = self.forecast.parts() | {"folds": self.fold_weights, "edges": self.fold_starts}
        description = self.summary() | {"slope": self.slope, "too_few": self.too_few}
        storage.write(path, arrays, description, FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path, input_count: int) -> Self:
        """Load a fitted forecast that `save` wrote.

        Raise InputError if the file is damaged, or the forecast uses an input beyond the first `input_count`.
        """
        arrays, description = storage.read(path, FORMAT_VERSION)
        arrays = migrations.upgrade_forecast(arrays)
        try:
            figures = {name: description[name] for name in ("slope", "horizon", "t", "model", "too_few")}
            return cls(Forecast.from_parts(arrays, input_count), arrays["folds"], arrays["edges"], **figures)
        except (KeyError, ValueError) as error:
            raise storage.damaged(path, error) from None


def decay_time(forecast: np.ndarray) -> int:
    """Return the number of bars in which a forecast fades to 1/e of itself, taking it as an AR(1) process."""
    mean_square_change = np.square(np.diff(forecast)).mean()
    decay_rate = mean_square_change / (2 * np.square(forecast).mean() or 1)
    return round(1 / max(float(decay_rate), 1 / MAX_DECAY_TIME))

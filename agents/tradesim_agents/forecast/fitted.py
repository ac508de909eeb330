"""A fitted forecast with its folds' versions, which is all that training needs of it, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import storage
from tradesim.engine.simulation import Simulation
from tradesim.market.forecast import Forecast
from tradesim_agents.forecast.sample import decision_rows, next_returns

FORMAT_VERSION = 1
LONGEST_HORIZON = 256


@dataclass(frozen=True)
class FittedForecast:
    forecast: Forecast
    folds: np.ndarray  # (folds, terms): the weights as fitted without each fold
    edges: np.ndarray  # (folds − 1,) the time at which each fold but the first begins
    slope: float = 0.0  # the next bar's return for a forecast of 1, in ordinary moves
    horizon: int = 1  # the bars over which it pays
    t: float = 0.0  # of the best model's return out of fold, before costs
    model: str = "nothing"
    too_few: bool = False  # whether the bars were too few to try

    @classmethod
    def nothing(cls, t: float = 0.0, too_few: bool = False) -> Self:
        return cls(Forecast.nothing(), np.zeros((1, 0), np.float32), np.zeros(0, np.int64), t=t, too_few=too_few)

    @classmethod
    def inherited(cls, simulation: Simulation, pieces: list[range], forecast: Forecast) -> Self:
        """The forecast that this simulation shows already, with what it is worth on these rows."""
        rows = decision_rows(pieces)
        values = simulation.market.forecast[rows].astype(float)
        if not values.any():
            return cls.nothing()
        slope = float((values * next_returns(simulation, rows)).sum() / np.square(values).sum())
        return cls(forecast, forecast.weights[None], np.zeros(0, np.int64), slope, lifetime(values), model="inherited")

    def attached_to(self, simulation: Simulation, until: int) -> Simulation:
        """With the forecast observed: out of fold up to that time, and as it will trade after it."""
        simulation, rows = simulation.with_forecast(self.forecast), np.flatnonzero(simulation.panel.times <= until)
        simulation.market.forecast[rows] = self.out_of_fold(simulation, rows)
        return simulation

    def out_of_fold(self, simulation: Simulation, rows: np.ndarray) -> np.ndarray:
        assert simulation.layout is not None
        folds, values = (
            self.edges.searchsorted(simulation.panel.aligned_times[rows], "right"),
            np.zeros(len(rows), np.float32),
        )
        for fold, weights in enumerate(self.folds):
            starts, forecast = simulation.layout.starts(rows[folds == fold]), self.forecast._replace(weights=weights)
            values[folds == fold] = forecast.values(simulation.market.features, starts)
        return values

    def summary(self) -> dict[str, Any]:
        return {"model": self.model, "horizon": self.horizon, "t": self.t, "band": self.forecast.band}

    def save(self, path: Path) -> None:
        arrays = self.forecast.parts() | {"folds": self.folds, "edges": self.edges}
        storage.write(path, arrays, self.summary() | {"slope": self.slope, "too_few": self.too_few}, FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path, inputs: int) -> Self:
        arrays, about = storage.read(path, FORMAT_VERSION)
        try:
            figures = (about[name] for name in ("slope", "horizon", "t", "model", "too_few"))
            return cls(Forecast.from_parts(arrays, inputs), arrays["folds"], arrays["edges"], *figures)
        except (KeyError, ValueError) as error:
            raise storage.damaged(path, error) from None


def lifetime(forecast: np.ndarray) -> int:
    """The bars in which a forecast fades to 1 / e of itself, going by how much it changes from one to the next."""
    fading = np.square(np.diff(forecast)).mean() / (2 * np.square(forecast).mean() or 1)
    return round(1 / max(float(fading), 1 / LONGEST_HORIZON))

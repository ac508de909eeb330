"""A fitted forecast with its folds' versions, which is all that training needs of it, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import storage
from tradesim.engine.simulation import Simulation
from tradesim.market.forecast import Forecast

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fitted:
    forecast: Forecast
    folds: np.ndarray  # (folds, terms): the weights as fitted without each fold
    edges: np.ndarray  # (folds − 1,) the time at which each fold but the first begins
    slope: float = 0.0  # the next bar's return for a forecast of 1, in ordinary moves
    horizon: int = 1  # the bars over which it pays
    t: float = 0.0  # of the best model's return out of fold, before costs
    model: str = "nothing"

    @classmethod
    def nothing(cls, t: float = 0.0) -> Self:
        return cls(Forecast.nothing(), np.zeros((1, 0), np.float32), np.zeros(0, np.int64), t=t)

    def shown_to(self, simulation: Simulation, until: int) -> Simulation:
        """With the forecast observed: out of fold up to that time, and as it will trade after it."""
        simulation, times = simulation.forecasting(self.forecast), simulation.pool.times
        assert simulation.layout is not None
        folds = np.where(times <= until, self.edges.searchsorted(times, "right"), -1)
        for fold, weights in enumerate(self.folds):
            rows, forecast = np.flatnonzero(folds == fold), self.forecast._replace(weights=weights)
            starts = simulation.layout.starts(rows)
            simulation.market.forecast[rows] = forecast.values(simulation.market.features, starts)
        return simulation

    def summary(self) -> dict[str, Any]:
        return {"model": self.model, "horizon": self.horizon, "t": self.t, "band": self.forecast.band}

    def save(self, path: Path) -> None:
        arrays = self.forecast.parts() | {"folds": self.folds, "edges": self.edges}
        storage.write(path, arrays, self.summary() | {"slope": self.slope}, FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path, inputs: int) -> Self:
        arrays, about = storage.read(path, FORMAT_VERSION)
        try:
            figures = (about[name] for name in ("slope", "horizon", "t", "model"))
            return cls(Forecast.from_parts(arrays, inputs), arrays["folds"], arrays["edges"], *figures)
        except (KeyError, ValueError) as error:
            raise storage.damaged(path, error) from None

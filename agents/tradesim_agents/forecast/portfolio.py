"""A portfolio's forecast: one of returns, and one of returns less their mean over the symbols, blended."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls

from tradesim.engine.simulation import Simulation
from tradesim.market.forecast import Forecast
from tradesim_agents.forecast.band import Trial
from tradesim_agents.forecast.choice import fit
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.forecast.sample import next_returns, tradable_rows
from tradesim_agents.forecast.terms import joined


def fit_portfolio(
    simulation: Simulation, pieces: list[range], exposure: float, progress: Callable[[float], None]
) -> FittedForecast:
    absolute = fit(simulation, pieces, exposure, lambda share: progress(0.7 * share))
    relative = fit(simulation, pieces, exposure, lambda share: progress(0.7 + 0.3 * share), relative=True)
    parts = [part for part in (absolute, relative) if not part.forecast.is_nothing]
    if len(parts) < 2:
        return max(parts or (absolute, relative), key=lambda part: part.t)

    rows = tradable_rows(simulation, pieces)
    moves, slots = next_returns(simulation, rows), simulation.panel.calendar.time_indices[rows]
    values = np.array([part.out_of_fold(simulation, rows) for part in parts], float)
    # Regressing 1 on their returns gives the mixture with the highest Sharpe ratio (Britten-Jones, 1999).
    returns = np.array([np.bincount(slots, each * moves) for each in values]) / np.bincount(slots).clip(min=1)
    if not (shares := nnls(returns.T, np.ones(returns.shape[1]))[0]).all():
        return parts[int(shares.argmax())]
    shares /= np.sqrt(np.square(shares @ values).mean())

    blended, trial = shares @ values, Trial.of(simulation, rows, exposure)
    slope = float(blended @ moves / (blended @ blended))
    band = trial.band(blended[rows.searchsorted(trial.rows)].astype("f4"), slope)
    weights = np.concatenate([share * part.forecast.weights for share, part in zip(shares, parts, strict=True)])
    folds = np.hstack([share * part.folds for share, part in zip(shares, parts, strict=True)])
    forecast = Forecast(joined(*(part.forecast.terms for part in parts)), weights.astype("f4"), band.width, band.risk)
    best = max(parts, key=lambda part: part.t)
    return FittedForecast(forecast, folds.astype("f4"), best.edges, slope, best.horizon, best.t, best.model)

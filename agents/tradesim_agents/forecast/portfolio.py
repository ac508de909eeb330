"""Fits a portfolio's forecast, as a blend of a forecast of outright returns and one of cross-sectional returns."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from tradesim.engine import Simulation
from tradesim.market import Forecast
from tradesim_agents.forecast.band import RuleSearch
from tradesim_agents.forecast.choice import fit
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.forecast.sample import Progress, cross_sectional_mean, next_returns, tradable_rows
from tradesim_agents.forecast.terms import concatenate_terms

ABSOLUTE_WORK = 0.7  # the share of the time that the first fit takes, for reporting progress


def fit_portfolio(simulation: Simulation, ranges: list[range], exposure: float, progress: Progress) -> FittedForecast:
    """Fit forecasts of outright and of cross-sectionally demeaned returns to these bars, and return the best mix."""
    absolute = fit(simulation, ranges, exposure, lambda share: progress(ABSOLUTE_WORK * share))
    relative = fit(
        simulation, ranges, exposure, lambda share: progress(1 - (1 - ABSOLUTE_WORK) * (1 - share)), relative=True
    )
    found = [part for part in (absolute, relative) if not part.forecast.is_nothing]
    if len(found) < 2:
        return _most_significant(found or [absolute, relative])
    return _mix(simulation, tradable_rows(simulation, ranges), exposure, found)


def _mix(simulation: Simulation, rows: np.ndarray, exposure: float, parts: list[FittedForecast]) -> FittedForecast:
    """Return the blend of these forecasts with the highest out-of-fold Sharpe ratio, with its own no-trade band."""
    returns = next_returns(simulation, rows)
    values = np.array([part.out_of_fold(simulation, rows) for part in parts], np.float64)
    # Regressing 1 on the parts' returns gives the mixture with the highest Sharpe ratio (Britten-Jones, 1999).
    part_returns = np.array([cross_sectional_mean(each * returns, simulation, rows) for each in values])
    shares, _ = nnls(part_returns.T, np.ones(part_returns.shape[1]))
    if not shares.all():
        return parts[int(shares.argmax())]
    shares /= np.sqrt(np.square(shares @ values).mean())

    mixed = shares @ values
    slope = float(mixed @ returns / (mixed @ mixed))
    search = RuleSearch.of(simulation, rows, exposure)
    rule = search.best_rule(mixed[rows.searchsorted(search.rows)].astype(np.float32), slope).rule
    terms = concatenate_terms(*(part.forecast.terms for part in parts))
    weights = np.concatenate([share * part.forecast.weights for share, part in zip(shares, parts, strict=True)])
    fold_weights = np.hstack([share * part.fold_weights for share, part in zip(shares, parts, strict=True)])
    return replace(
        _most_significant(parts),
        forecast=Forecast(terms, weights.astype(np.float32), rule),
        fold_weights=fold_weights.astype(np.float32),
        slope=slope,
    )


def _most_significant(parts: list[FittedForecast]) -> FittedForecast:
    """Return the forecast with the highest t statistic."""
    return max(parts, key=lambda part: part.t)

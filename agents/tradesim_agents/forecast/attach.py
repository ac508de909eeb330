"""Adds a return forecast to a simulation: adds long-term trend features, fits the forecast, and backtests it."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from tradesim.backtesting import score_policy
from tradesim.engine import Simulation
from tradesim.errors import Notice
from tradesim.market import RANK, RELATIVE, TREND_FEATURES, Period
from tradesim.policies import Policy
from tradesim_agents.forecast.fitted import FittedForecast

MIN_BARS_FOR_TRENDS = 1024  # in some symbol's training period: four times the longest trend's window
COMPARED_TREND = "return_256"  # the one that a portfolio also observes relative to the other symbols


def with_trend_features(simulation: Simulation, train: Period) -> Simulation:
    """Return the simulation with long-term trend features, such as the 256-bar return, added to its observations.

    All features are rescaled on the period `train`. The simulation is returned unchanged if the user chose the
    features, it has these already, or the period is too short for them.
    """
    layout = simulation.layout
    assert layout is not None
    longest = max(len(rows) for rows in simulation.usable(train).values())
    has_trends = not set(TREND_FEATURES).isdisjoint(layout.names)
    if longest < MIN_BARS_FOR_TRENDS or has_trends or simulation.settings.features is not None:
        return simulation
    names = (*layout.names, *TREND_FEATURES)
    if layout.portfolio:
        names += (RELATIVE + COMPARED_TREND, RANK + COMPARED_TREND)
    layout = replace(layout, names=names, scaling=None)
    with warnings.catch_warnings(action="ignore", category=Notice):  # the first build gave them already
        return Simulation.build(simulation.panel, simulation.settings, layout).scaled_on(train)


def fit_and_attach(
    simulation: Simulation, ranges: list[range], period: Period, exposure: float, progress: Callable[[float], None]
) -> tuple[Simulation, FittedForecast]:
    """Fit a return forecast to these ranges of bars. Return the simulation with it in the observations, and the fit.

    `period` is the time that the ranges cover. `exposure` is the largest position's typical value over the equity. The
    fit allows only for the costs of orders. So the forecast is replaced by an empty one unless trading it also makes
    money over `period` in a full backtest, with financing, stops and lot sizes.
    """
    # These load scikit-learn, which takes a second.
    from tradesim_agents.forecast.choice import fit
    from tradesim_agents.forecast.portfolio import fit_portfolio

    fitted = (fit_portfolio if simulation.settings.portfolio else fit)(simulation, ranges, exposure, progress)
    attached = fitted.attached_to(simulation, period.end)
    if not fitted.forecast.is_nothing and _rule_return_bps(attached, period) <= 0:
        fitted = FittedForecast.nothing(fitted.t)
        attached = fitted.attached_to(simulation, period.end)
    return attached, fitted


def _rule_return_bps(simulation: Simulation, period: Period) -> float:
    """Return the backtested return of trading the simulation's forecast through its no-trade band, in bps per bar."""
    assert simulation.layout is not None
    policy = Policy.from_forecast(simulation.layout, simulation.settings)
    return score_policy(policy, simulation, period)["return_bps"]

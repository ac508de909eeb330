"""Prepares a simulation for a return forecast, by adding features such as long-term trends, and fits the forecast."""

from collections.abc import Callable
from dataclasses import replace

from tradesim.engine import Simulation
from tradesim.market import (
    PER_RISK,
    RANK,
    RELATIVE,
    RISK_FEATURE,
    SPREAD_FEATURE,
    STEADY,
    TREND_FEATURES,
    USER_PREFIX,
    Period,
)
from tradesim_agents.forecast.choice import fit
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.forecast.portfolio import fit_portfolio

MIN_BARS_FOR_TRENDS = 1024  # in some symbol's training period: four times the longest trend's window
COMPARED_TREND = "return_256"  # the one that a portfolio also observes relative to the other symbols


def has_varying_spread(simulation: Simulation, period: Period) -> bool:
    """Return whether the bars have a `spread_bps` column with more than one value in this period."""
    frame = simulation.panel.frame
    if "spread_bps" not in frame:
        return False
    times = simulation.panel.times
    return frame["spread_bps"][(period.start <= times) & (times <= period.end)].nunique(dropna=False) > 1


def with_added_features(simulation: Simulation, train: Period, with_extras: bool = False) -> Simulation:
    """Return the simulation with long-term trend features, such as the 256-bar return, added to its observations.

    They are left out if the period `train` is too short for them. With `with_extras`, single symbols also observe a
    spread that varies, and a portfolio the recent means of the user's features. The new features are scaled on
    that period. Nothing is added if the user chose the features.
    """
    layout = simulation.layout
    assert layout is not None
    longest = max(len(rows) for rows in simulation.usable(train).values())
    added: tuple[str, ...] = ()
    if longest >= MIN_BARS_FOR_TRENDS and set(TREND_FEATURES).isdisjoint(layout.names):
        added += TREND_FEATURES
        if layout.portfolio:
            added += (RELATIVE + COMPARED_TREND, RANK + COMPARED_TREND)
        if layout.portfolio and with_extras:
            user_names = [name for name in layout.names if name.startswith(USER_PREFIX)]
            added += tuple(prefix + name for prefix in (STEADY, PER_RISK) for name in user_names)
    lacks_spread = not layout.portfolio and SPREAD_FEATURE not in layout.names
    if with_extras and lacks_spread and has_varying_spread(simulation, train):
        added += (SPREAD_FEATURE,)
    if not added or simulation.settings.features is not None:
        return simulation
    return simulation.with_more_features(added, train)


def with_risk_model(simulation: Simulation) -> Simulation:
    """Return the simulation with the risk model in its observations if it is a portfolio, so that policies use it."""
    layout = simulation.layout
    assert layout is not None
    if not layout.portfolio or layout.risk:
        return simulation
    return simulation.with_layout(replace(layout, names=(*layout.names, RISK_FEATURE)))


def fit_forecast(
    simulation: Simulation, ranges: list[range], exposure: float, progress: Callable[[float], None]
) -> FittedForecast:
    """Fit a return forecast to these ranges of bars, for single symbols or for a portfolio.

    `exposure` is the largest position's typical value over the equity.
    """
    return (fit_portfolio if simulation.settings.portfolio else fit)(simulation, ranges, exposure, progress)

"""Adds a return forecast to a simulation: adds long-term trend features, fits the forecast, and backtests it."""

from collections.abc import Callable
from dataclasses import replace

from tradesim.backtesting import score_policy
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
from tradesim.policies import Policy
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


def fit_and_attach(
    simulation: Simulation, ranges: list[range], period: Period, exposure: float, progress: Callable[[float], None]
) -> tuple[Simulation, FittedForecast]:
    """Fit a return forecast to these ranges of bars. Return the simulation with it in the observations, and the fit.

    `period` is the time that the ranges cover. `exposure` is the largest position's typical value over the equity. The
    fit allows only for the costs of orders. So the forecast is replaced by an empty one unless trading it also makes
    money over `period` in a full backtest, with financing, stops and lot sizes.
    """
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

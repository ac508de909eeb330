"""Gives a problem its forecast, and the slow features that one can use."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tradesim.backtesting.scoring import score_policy
from tradesim.engine.simulation import Simulation
from tradesim.errors import Notice
from tradesim.market.feature_names import RANK, RELATIVE, TREND_FEATURES
from tradesim.market.periods import Period
from tradesim.policies.models import band_rule
from tradesim.policies.policy import Policy
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LearnerSettings

LONG_BARS = 1024  # of one symbol's training period: four of the longest trend

FitProgress = Callable[[float, str], None]  # the share that is done, and of what


def ignore_progress(share: float, remark: str) -> None:
    """The progress that nobody watches."""


def with_forecast(
    problem: Problem, settings: LearnerSettings, progress: FitProgress = ignore_progress, stored: Path | None = None
) -> Problem:
    """Fitted to the training and validation bars, unless it was `stored`. A parent's own is kept."""
    pieces = [*problem.train_ranges, *problem.simulation.usable(problem.validation).values()]
    if problem.parent is not None:
        forecast = problem.parent.layout.forecast
        return replace(problem, fitted=forecast and FittedForecast.inherited(problem.simulation, pieces, forecast))
    if settings.forecast.mode == "off":
        return problem
    problem = replace(problem, simulation=with_trend_features(problem, settings))
    if stored is not None:
        return _showing(problem, FittedForecast.load(stored, problem.simulation.observation_size))

    from tradesim_agents.forecast.choice import fit  # scikit-learn takes a second to load
    from tradesim_agents.forecast.portfolio import fit_portfolio

    fitting = fit_portfolio if settings.portfolio else fit
    fitted = fitting(
        problem.simulation, pieces, problem.exposure, lambda share: progress(share, "fitting the forecast")
    )
    shown = _showing(problem, fitted)
    # The fit knows of orders' costs only. The step has the last word, with its carry, stops and lots.
    seen = Period(problem.train.start, problem.validation.end)
    if shown.forecast and score_policy(rule_policy(shown, settings), shown.simulation, seen)["return_bps"] <= 0:
        return _showing(problem, FittedForecast.nothing(fitted.t))
    return shown


def rule_policy(problem: Problem, settings: LearnerSettings) -> Policy:
    layout, market = problem.simulation.layout, problem.simulation.settings
    assert layout is not None
    return Policy(band_rule(layout, market), layout, market, settings.algo, problem.seen)


def _showing(problem: Problem, fitted: FittedForecast) -> Problem:
    return replace(problem, simulation=fitted.attached_to(problem.simulation, problem.validation.end), fitted=fitted)


def with_trend_features(problem: Problem, settings: LearnerSettings) -> Simulation:
    simulation, layout = problem.simulation, problem.simulation.layout
    assert layout is not None
    long = max(map(len, simulation.usable(problem.train).values())) >= LONG_BARS
    if not long or settings.features is not None or set(TREND_FEATURES) & set(layout.names):
        return simulation
    compared = (f"{prefix}return_256" for prefix in (RELATIVE, RANK) if layout.portfolio)
    layout = replace(layout, names=(*layout.names, *TREND_FEATURES, *compared), scaling=None)
    with warnings.catch_warnings(action="ignore", category=Notice):  # they have been given
        return Simulation.build(simulation.panel, simulation.settings, layout).scaled_on(problem.train)

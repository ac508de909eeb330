"""Gives a training problem its forecast, which is fitted, read from the run folder, or inherited from a parent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tradesim.market import Period
from tradesim_agents.forecast.attach import fit_and_attach, with_trend_features
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LearnerSettings

FitProgress = Callable[[float, str], None]  # is told the share of the work that is done, and what the work is


def ignore_progress(share: float, remark: str) -> None:
    """Do nothing. This is the `FitProgress` for a caller that shows none."""


def with_forecast(
    problem: Problem, settings: LearnerSettings, progress: FitProgress = ignore_progress, stored: Path | None = None
) -> Problem:
    """Return the problem with a forecast of the next return, fitted to its training and validation bars.

    A resumed run reads it from the file `stored` instead. With a parent policy, the parent's forecast is kept.
    """
    ranges = forecast_ranges(problem)
    if problem.parent is not None:
        forecast = problem.parent.layout.forecast
        inherited = None if forecast is None else FittedForecast.inherited(problem.simulation, ranges, forecast)
        return replace(problem, fitted=inherited)
    if settings.forecast.mode == "off":
        return problem

    simulation = with_trend_features(problem.simulation, problem.train)
    period = Period(problem.train.start, problem.validation.end)
    if stored is None:
        simulation, fitted = fit_and_attach(
            simulation, ranges, period, problem.exposure, lambda share: progress(share, "fitting the forecast")
        )
    else:
        fitted = FittedForecast.load(stored, simulation.observation_size)
        simulation = fitted.attached_to(simulation, period.end)
    return replace(problem, simulation=simulation, fitted=fitted)


def forecast_ranges(problem: Problem) -> list[range]:
    """Return the ranges of rows that a forecast is fitted to: those of training, and then those of validation."""
    return [*problem.train_ranges, *problem.simulation.usable(problem.validation).values()]

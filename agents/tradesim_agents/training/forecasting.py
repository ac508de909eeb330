"""Gives a training run its return forecast: newly fitted, reloaded on resuming, or taken from a warm-start policy."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tradesim import storage
from tradesim.backtesting import score_records
from tradesim_agents import migrations
from tradesim_agents.forecast.attach import fit_forecast, with_added_features, with_risk_model
from tradesim_agents.forecast.fitted import FORMAT_VERSION, FittedForecast
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LearnerSettings

FitProgress = Callable[[float, str], None]  # is told the share of the work that is done, and what the work is


def ignore_progress(share: float, remark: str) -> None:
    """Do nothing. This is the default progress callback, for callers that show no progress."""


def with_forecast(
    problem: Problem, settings: LearnerSettings, progress: FitProgress = ignore_progress, stored: Path | None = None
) -> Problem:
    """Return the training setup `problem` with a return forecast, fitted to its training and validation bars.

    A resumed run loads the forecast from the file `stored` instead. A run that starts from an earlier policy reuses
    that policy's forecast. A new forecast that loses money in the simulator is replaced by an empty one.
    """
    ranges = problem.forecast_ranges
    if problem.parent is not None:
        forecast = problem.parent.layout.forecast
        inherited = None if forecast is None else FittedForecast.inherited(problem.simulation, ranges, forecast)
        return replace(problem, fitted=inherited)
    if settings.forecast.mode == "off":
        return replace(problem, simulation=with_risk_model(problem.simulation))

    is_current = stored is None or not migrations.predates_added_features(storage.read(stored, FORMAT_VERSION)[1])
    simulation = with_added_features(problem.simulation, problem.train, with_extras=is_current)
    if is_current:
        simulation = with_risk_model(simulation)

    def observing(fitted: FittedForecast) -> Problem:
        return replace(problem, simulation=fitted.attached_to(simulation, problem.validation.end), fitted=fitted)

    if stored is not None:
        return observing(FittedForecast.load(stored, simulation.observation_size))
    fitted = fit_forecast(simulation, ranges, problem.exposure, lambda share: progress(share, "fitting the forecast"))
    with_fit = observing(fitted)
    if fitted.forecast.is_nothing or _rule_makes_money(with_fit):
        return with_fit
    return observing(FittedForecast.nothing(fitted.t))


def _rule_makes_money(problem: Problem) -> bool:
    """Return whether trading the forecast makes money in full backtests of the training and validation periods.

    The fit allows only for the costs of orders, and these also have financing, stops and lot sizes.
    """
    records = [*problem.rule_backtest(problem.train), *problem.rule_backtest(problem.validation)]
    return score_records(records)["return_bps"] > 0

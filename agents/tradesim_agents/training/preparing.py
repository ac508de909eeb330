"""Turns the user's bars and settings into a simulation, and divides its dates into periods."""

from typing import NamedTuple

import numpy as np

from tradesim.backtesting import account_spans
from tradesim.engine import Simulation
from tradesim.errors import InputError
from tradesim.market import Panel, Period, Splits, distinct, parse_time, split, split_at
from tradesim.policies import Policy
from tradesim.usercode import Code
from tradesim_agents.training.settings import TrainSettings


class FinalPeriods(NamedTuple):
    """The periods for retraining on all the bars after the test (`--final`), which leaves no test period."""

    train: Period
    validation: Period  # ends with the last bar
    whole: Period


def prepare_simulation(panel: Panel, settings: TrainSettings, parent: Policy | None = None) -> Simulation:
    """Return the market simulation to train on, with its observation features computed.

    If training starts from an earlier policy, `parent`, that policy's features and scaling are used. Otherwise the
    features come from the settings, and are not yet scaled.
    """
    _check_code_is_present(settings)
    if parent is None:
        return Simulation.observed(panel, settings.market())
    if parent.layout.scaling is None:
        raise InputError("Training cannot go on from an ONNX file. Give init_from the run that it was exported from.")
    parent.check_fits(settings)
    if parent.learner_state and parent.algo != settings.algo:
        raise InputError(f"The init_from policy is {parent.algo}, so algo cannot be {settings.algo}.")
    return Simulation.build(panel, settings.market(), parent.layout)


def _check_code_is_present(settings: TrainSettings) -> None:
    """Raise `InputError` if stored settings name a custom reward or network whose code was not passed in again."""
    if settings.reward_fn and not settings.custom_reward:
        raise InputError(
            f"This was trained with reward_fn = {settings.reward_fn}, and code is never stored. Give it again, with "
            "--reward-fn FILE.py:NAME (reward_fn=...)."
        )
    if isinstance(settings.network, Code) and settings.network.value is None:
        raise InputError(
            f"This was trained with network = {settings.network}, and code is never stored. Give it again."
        )


def tradable_times(simulation: Simulation, settings: TrainSettings) -> np.ndarray:
    """Return the sorted, distinct times at which some symbol can be traded, from `start` to `end`, in nanoseconds."""
    usable = simulation.require(Period.from_settings(settings), quiet=True)
    times = [span.times for span in account_spans(simulation, usable)]
    return times[0] if len(times) == 1 else distinct(np.concatenate(times))


def split_periods(simulation: Simulation, settings: TrainSettings) -> Splits:
    """Return the training, validation and test periods, from the shares or the dates in `settings.split`."""
    times = tradable_times(simulation, settings)
    wanted = settings.split
    zone = simulation.panel.zone
    if not (wanted.validation_start or wanted.test_start):
        return split(times, wanted.validation, wanted.test, wanted.gap_bars).shown_in(zone)

    def index_of(date: str, setting: str) -> int:
        return int(times.searchsorted(parse_time(date, setting, settings.timezone or zone)))

    if wanted.test_start:
        test_from = index_of(wanted.test_start, "split.test_start")
    else:
        test_from = len(times) - round(len(times) * wanted.test)
    if wanted.validation_start:
        validation_from = index_of(wanted.validation_start, "split.validation_start")
    else:
        validation_from = test_from - wanted.gap_bars - round(len(times) * wanted.validation)
    return split_at(times, validation_from, test_from, wanted.gap_bars).shown_in(zone)


def final_periods(simulation: Simulation, settings: TrainSettings, splits: Splits) -> FinalPeriods:
    """Return the periods for retraining on all the bars, with the newest bars used for validation.

    The validation period has as many bars as the one in `splits`.
    """
    times = tradable_times(simulation, settings)
    validation_bars = np.count_nonzero((splits.validation.start <= times) & (times <= splits.validation.end))
    training_bars = len(times) - validation_bars - settings.split.gap_bars

    def period_of(part: np.ndarray) -> Period:
        return Period(int(part[0]), int(part[-1]), simulation.panel.zone)

    return FinalPeriods(period_of(times[:training_bars]), period_of(times[-validation_bars:]), period_of(times))

"""From the user's bars and settings to a market and its periods."""

import numpy as np

from tradesim.engine.checks import warn_of_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.market.features import warn_of_unobserved_columns
from tradesim.market.panel import Panel
from tradesim.market.periods import Period, parse_time
from tradesim.market.splits import Splits, split, split_at
from tradesim.policies.policy import Policy
from tradesim.usercode import Code
from tradesim.validation.leaks.columns import warn_of_leaks
from tradesim_agents.training.settings import TrainSettings


def prepare_simulation(panel: Panel, settings: TrainSettings, parent: Policy | None = None) -> Simulation:
    if settings.reward_fn and not settings.custom_reward:
        raise InputError(
            f"This was trained with reward_fn = {settings.reward_fn}, and code is never stored. Give it again, with "
            "--reward-fn FILE.py:NAME (reward_fn=...)."
        )
    if isinstance(settings.network, Code) and settings.network.value is None:
        raise InputError(
            f"This was trained with network = {settings.network}, and code is never stored. Give it again."
        )
    if parent is None:
        return Simulation.observed(panel, settings.market())
    if parent.layout.scaling is None:
        raise InputError("Training cannot go on from an ONNX file. Give init_from the run that it was exported from.")
    parent.check_fits(settings)
    if parent.learner_state and parent.algo != settings.algo:
        raise InputError(f"The init_from policy is {parent.algo}, so algo cannot be {settings.algo}.")
    return Simulation.build(panel, settings.market(), parent.layout)


def note_doubts(simulation: Simulation, settings: TrainSettings) -> None:
    """What the user should hear about these bars before time is spent on them."""
    usable = simulation.require(Period.from_settings(settings), quiet=True)
    warn_of_default_fee(simulation.panel, settings)
    simulation.warn_of_halts(usable)
    if settings.features is None and not settings.init_from:
        warn_of_unobserved_columns(simulation.panel)
    warn_of_leaks(simulation, usable)


def tradable_times(simulation: Simulation, settings: TrainSettings) -> np.ndarray:
    """The sorted, distinct times at which some symbol can be traded, within `start` and `end`."""
    usable = simulation.require(Period.from_settings(settings), quiet=True)
    if settings.portfolio:
        slots = simulation.time_indices(usable)
        return simulation.panel.calendar.times[slots.start : slots.stop]
    times = [simulation.panel.times[rows.start : rows.stop] for rows in usable.values()]
    return times[0] if len(times) == 1 else np.unique(np.concatenate(times))


def split_periods(simulation: Simulation, settings: TrainSettings) -> Splits:
    times, given, zone = tradable_times(simulation, settings), settings.split, simulation.panel.zone
    if not (given.validation_start or given.test_start):
        return split(times, given.validation, given.test, given.gap_bars).shown_in(zone)

    def first_row(name: str, otherwise: int) -> int:
        date = getattr(given, name)
        return (
            int(times.searchsorted(parse_time(date, f"split.{name}", settings.timezone or zone))) if date else otherwise
        )

    test_from = first_row("test_start", len(times) - round(len(times) * given.test))
    validation_from = first_row("validation_start", test_from - given.gap_bars - round(len(times) * given.validation))
    return split_at(times, validation_from, test_from, given.gap_bars).shown_in(zone)


def final_periods(simulation: Simulation, settings: TrainSettings, splits: Splits) -> tuple[Period, Period, Period]:
    """Of the fit on all bars: training, a validation period as long as before that ends with them, and the whole."""
    times, zone = tradable_times(simulation, settings), simulation.panel.zone
    held = np.count_nonzero((splits.validation.start <= times) & (times <= splits.validation.end))
    edges = (0, -held - settings.split.gap_bars - 1), (-held, -1), (0, -1)
    train, validation, whole = (Period(int(times[first]), int(times[last]), zone) for first, last in edges)
    return train, validation, whole

"""Turns an env's bars and settings into a simulation, and the ranges of it that episodes are drawn from."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.engine.checks import warn_of_default_fee
from tradesim.engine.notices import warn_of_halts
from tradesim.engine.settings import EnvSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify
from tradesim.market.panel import Source
from tradesim.market.periods import Period
from tradesim.strategies.features import read_with_features


class Episodes(NamedTuple):
    """A simulation, with the ranges of its bars that episodes may cover.

    Pass one to a vector env as `bars` to share a simulation that is already built, as the learners do.
    """

    simulation: Simulation
    spans: np.ndarray  # a `Span` record for each symbol, or one for a whole portfolio


class RenderModeError(InputError, TypeError):
    """Raised when an env is given a `render_mode`, since these envs do not render.

    It subclasses TypeError because some RL libraries catch that error and retry without `render_mode`.
    """


def prepare_episodes(bars: Source | Episodes, keywords: dict[str, Any], portfolio: bool) -> Episodes:
    """Read the bars, check the env's settings, and build the simulation that its episodes run in.

    `portfolio` says which kind of env is asking. If `bars` is already an `Episodes`, it is returned as it is.
    """
    if isinstance(bars, Episodes):
        return bars
    if keywords.pop("render_mode", None) is not None:
        raise RenderModeError("These envs do not render. Use tradesim.backtest to see what a policy did.")
    settings = EnvSettings.parse({"portfolio": portfolio}, keywords)
    if settings.portfolio != portfolio:
        other_env = "Trading-v0" if portfolio else "Portfolio-v0"
        raise InputError(f"This env cannot take portfolio = {not portfolio}. For that, make tradesim/{other_env}.")
    if settings.reward_fn and not settings.custom_reward:
        notify(
            f"Code is never stored, so these rewards lack reward_fn = {settings.reward_fn}. "
            "Pass the function as reward_fn to include it."
        )

    period = Period.from_settings(settings)
    simulation = Simulation.observed(read_with_features(bars, settings), settings)
    usable = simulation.require(period)
    warn_of_default_fee(simulation.panel, settings)
    warn_of_halts(simulation, usable)
    return Episodes(simulation, simulation.spans(usable))

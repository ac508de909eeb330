"""What the single and the vector env share: their market, their spaces and their reward weights."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from tradesim.engine.batch import Batch
from tradesim.engine.checks import warn_of_default_fee
from tradesim.engine.settings import EnvSettings, RewardSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify, suggest
from tradesim.market.features import limit_of
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import Period


class Episodes(NamedTuple):
    """A market made ready, and the spans of it that episodes are drawn from. Learners pass one as `bars`."""

    simulation: Simulation
    spans: np.ndarray


class NoRendering(InputError, TypeError):
    """Libraries that ask for a render mode unbidden try again without one after a TypeError."""


def prepare(bars: Source | Episodes, given: dict[str, Any], portfolio: bool) -> Episodes:
    if isinstance(bars, Episodes):
        return bars
    if given.pop("render_mode", None) is not None:
        raise NoRendering("These envs do not render. Use tradesim.backtest to see what a policy did.")
    settings = EnvSettings.parse({"portfolio": portfolio}, given)
    if settings.portfolio != portfolio:
        raise InputError(
            f"With portfolio = {settings.portfolio}, make tradesim/{'Trading' if portfolio else 'Portfolio'}-v0."
        )
    if settings.reward_fn and not settings.custom_reward:
        notify(f"Code is never stored, so these rewards lack reward_fn = {settings.reward_fn}. Give it again.")
    period = Period.from_settings(settings)
    simulation = Simulation.observed(Panel.read(bars, settings), settings)
    usable = simulation.require(period)
    warn_of_default_fee(simulation.panel, settings)
    simulation.warn_of_halts(usable)
    return Episodes(simulation, simulation.spans(usable))


def check_options(options: dict[str, Any] | None, known: tuple[str, ...]) -> dict[str, Any]:
    for name in options or {}:
        if name not in known:
            hint = suggest(str(name), known) or f" It takes {' and '.join(known) or 'none'}."
            raise InputError(f"reset has no option {name!r}.{hint} Settings are given when the env is made.")
    return options or {}


def observation_names(simulation: Simulation) -> tuple[str, ...]:
    assert simulation.layout is not None
    return simulation.layout.observed


def observation_space(simulation: Simulation) -> spaces.Box:
    high = np.tile(np.array([*map(limit_of, observation_names(simulation))], "f4"), (*simulation.symbols_shape, 1))
    return spaces.Box(-high, high)


def action_space(simulation: Simulation) -> spaces.Space:
    settings = simulation.settings
    if settings.portfolio:
        low, high = map(np.float32, settings.weight_range)
        return spaces.Box(low, high, simulation.symbols_shape)
    if settings.action_type == "continuous":
        return spaces.Box(np.float32(min(settings.positions)), np.float32(max(settings.positions)), (1,))
    return spaces.Discrete(len(settings.positions))


def set_reward(batch: Batch, weights: dict[str, float]) -> None:
    batch.set_reward(RewardSettings.parse(batch.settings.reward.plain(), weights))

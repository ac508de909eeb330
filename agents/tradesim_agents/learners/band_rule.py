"""The rule on the forecast that a learner's network corrects, as `best_action` applies it."""

from typing import Any, NamedTuple, Self

import torch

from tradesim.compiler.jit import rule
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Array
from tradesim.market.forecast import Forecast
from tradesim.policies.network import action_positions, rule_score
from tradesim_agents.learners.fused.columns import Column, Number, clamp, column


class BandRule(NamedTuple):
    held: Array  # (actions, 1): the observed position that each action would keep
    position_at: int  # in the network's inputs, the last of which is the forecast
    weight: float  # 0 where there is no forecast
    band: float
    risk: float
    low: float  # the least position, as it is observed
    high: float

    @classmethod
    def of(
        cls, settings: MarketSettings, forecast: Forecast | None, weight: float, position_at: int, device: Any
    ) -> Self:
        terms = (weight, forecast.band, forecast.risk) if forecast else (0, 1, 1)
        edges = (pick(settings.positions) * settings.position_scale for pick in (min, max))
        held = torch.from_numpy(action_positions(settings))[:, None].to(device)
        return cls(held, position_at, *map(float, (*terms, *edges)))


@rule
def with_scores(scores: Column, x: Array, at: Any, band: BandRule) -> Column:
    """Adds the rule's score to each action's."""
    if not band.weight:
        return scores
    held, position = column(scores, band.held, 0), x[at, band.position_at]
    return scores + band.weight * rule_score(held, position, x[at, -1], band.band, band.risk)


@rule
def with_target(mean: Number, x: Array, at: Any, band: BandRule) -> Number:
    """Adds the rule's target, on a scale from −1 to 1."""
    if not band.weight:
        return mean
    least, most = (x[at, -1] - band.band) / (2 * band.risk), (x[at, -1] + band.band) / (2 * band.risk)
    target = clamp(clamp(x[at, band.position_at], least, most), band.low, band.high)
    return mean + (2 * (target - band.low) / (band.high - band.low) - 1)

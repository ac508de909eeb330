"""The band rule on the forecast, for batches of a learner's inputs. The learner's network only corrects it."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tradesim.engine import MarketSettings
from tradesim.market import Forecast
from tradesim.policies import NoTradeBand, action_positions, action_score, rule_position


class BandRule(NamedTuple):
    """The band rule's parameters, as a flat tuple that compiled kernels can take too.

    Its methods take a network's (batch, size) inputs, of which the last value is the forecast.
    """

    positions: Tensor  # (actions,) float32: the observed position that each discrete action asks for
    position_index: int  # where the inputs hold the current position
    weight: float  # multiplies the rule's scores; 0 if there is no forecast to follow
    threshold: float  # of the `ForecastRule`
    risk_aversion: float  # of the `ForecastRule`
    band: NoTradeBand  # the same rule, for continuous actions
    low: float  # the lowest position, as it is observed
    high: float  # the highest position, as it is observed

    @classmethod
    def of(
        cls, settings: MarketSettings, forecast: Forecast | None, weight: float, position_index: int, device: Any
    ) -> Self:
        """Return the rule that trades this forecast. If there is none to trade, the rule has a weight of 0."""
        forecast_rule = None if forecast is None else forecast.rule
        threshold, risk_aversion = forecast_rule or (1.0, 1.0)
        return cls(
            positions=torch.from_numpy(action_positions(settings)).to(device),
            position_index=position_index,
            weight=float(weight) if forecast_rule else 0.0,
            threshold=float(threshold),
            risk_aversion=float(risk_aversion),
            band=NoTradeBand.from_rule(forecast_rule),
            low=float(min(settings.positions) * settings.position_scale),
            high=float(max(settings.positions) * settings.position_scale),
        )

    def holds(self, inputs: Tensor) -> Tensor:
        """Return (batch, actions) values that are 1 for the action that keeps the current position, and else 0."""
        return (inputs[:, self.position_index, None] == self.positions).to(inputs.dtype)

    def scores(self, inputs: Tensor) -> Tensor:
        """Return the rule's (batch, actions) scores times its weight, to add to a network's logits or Q values."""
        if not self.weight:
            return inputs.new_zeros(len(inputs), len(self.positions))
        position = inputs[:, self.position_index, None]
        forecast = inputs[:, -1, None]
        return self.weight * action_score(self.positions, position, forecast, self.threshold, self.risk_aversion)

    def target(self, inputs: Tensor) -> Tensor:
        """Return the rule's (batch,) continuous action on a scale from −1 to 1, to add to a network's mean action."""
        if not self.weight:
            return inputs.new_zeros(len(inputs))
        position = rule_position(self.band, inputs[:, self.position_index], inputs[:, -1], self.low, self.high)
        return 2 * (position - self.low) / (self.high - self.low) - 1

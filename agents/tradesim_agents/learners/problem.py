"""What an agent is asked to learn: a scaled market, the period to train on, and the period to be judged on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.envs.common import Episodes
from tradesim.market.forecast import Forecast
from tradesim.market.periods import Period
from tradesim.policies.policy import Policy
from tradesim_agents.forecast.fitted import FittedForecast


@dataclass(frozen=True)
class Problem:
    simulation: Simulation
    train: Period
    validation: Period
    spans: np.ndarray  # that training episodes are drawn from
    parent: Policy | None  # the policy to start from
    fitted: FittedForecast | None = None  # the forecast that was fitted for it

    @classmethod
    def of(cls, simulation: Simulation, train: Period, validation: Period, parent: Policy | None = None) -> Self:
        """Takes over an `observed` simulation. A parent's scaling is kept, since its weights depend on it."""
        spans = simulation.spans(simulation.require(train, "training"))
        simulation.require(validation, "validation", quiet=True)
        return cls(simulation if parent else simulation.scaled_on(train), train, validation, spans, parent)

    @property
    def episodes(self) -> Episodes:
        return Episodes(self.simulation, self.spans)

    @property
    def train_ranges(self) -> list[range]:
        """The unbroken runs of rows that training episodes are drawn from."""
        if self.simulation.settings.portfolio:
            return list(self.simulation.usable(self.train).values())
        firsts: dict[int, int] = {}
        for first, last in self.spans[["first", "last"]].tolist():
            firsts[last] = min(first, firsts.get(last, first))
        return [range(first, last + 1) for last, first in firsts.items()]

    @property
    def forecast(self) -> Forecast | None:
        """Whose band rule the learner's network corrects, if there is one."""
        layout = self.simulation.layout
        return layout.forecast if layout and layout.forecast and not layout.forecast.is_nothing else None

    @property
    def exposure(self) -> float:
        """The largest position's usual value, in multiples of the starting equity."""
        settings, market = self.simulation.settings, self.simulation.market
        if settings.sizing == "equity":
            return settings.largest_position
        prices = [np.abs(market.bars["close"][span.first : span.last]).mean() for span in self.spans]
        unit_value = float(np.median(prices * market.rules["multiplier"][self.spans["symbol"]]))
        return settings.largest_position * unit_value / settings.cash

    @property
    def seen(self) -> tuple[Period, ...]:
        return tuple(dict.fromkeys((*(self.parent.seen if self.parent else ()), self.train, self.validation)))

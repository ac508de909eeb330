"""Defines what an agent is asked to learn: a market, the period to train on, and the period to validate on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tradesim.backtesting import Record, backtest_period
from tradesim.engine import Simulation
from tradesim.envs import Episodes
from tradesim.market import Forecast, Period
from tradesim.policies import Policy
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.forecast.next_bar import next_bar_forecast

# A signal that no band can trade at a profit is still worth learning from if its t statistic reaches this.
MIN_T_WITHOUT_RULE = 4.0


@dataclass(frozen=True)
class Problem:
    """A simulated market with scaled features, its training and validation periods, and any policy to start from."""

    simulation: Simulation
    train: Period
    validation: Period
    spans: np.ndarray  # records of the stretches of the training period that episodes are drawn from
    parent: Policy | None  # the `init_from` policy
    fitted: FittedForecast | None = None  # the forecast that was fitted for this problem, with its folds
    seen_by_discarded_parent: tuple[Period, ...] = ()  # its features and settings were chosen on these dates

    @classmethod
    def of(cls, simulation: Simulation, train: Period, validation: Period, parent: Policy | None = None) -> Self:
        """Return a training task whose features are scaled on the training period. Both periods need tradable bars.

        With a `parent` policy to warm-start from, that policy's feature scaling is kept, since its weights depend on
        it.
        """
        spans = simulation.spans(simulation.require(train, "training"))
        simulation.require(validation, "validation", quiet=True)
        scaled = simulation if parent else simulation.scaled_on(train)
        return cls(scaled, train, validation, spans, parent)

    @property
    def episodes(self) -> Episodes:
        """Return what a vector env needs for training: the simulation, and the ranges of bars to draw episodes from."""
        return Episodes(self.simulation, self.spans)

    @property
    def train_ranges(self) -> list[range]:
        """Return the contiguous ranges of bar indices that training episodes are drawn from."""
        if self.simulation.settings.portfolio:  # its spans hold time indices, and not rows
            return list(self.simulation.usable(self.train).values())
        first_by_last: dict[int, int] = {}
        for first, last in self.spans[["first", "last"]].tolist():
            first_by_last[last] = min(first, first_by_last.get(last, first))
        return [range(first, last + 1) for last, first in first_by_last.items()]

    @property
    def forecast(self) -> Forecast | None:
        """Return the fitted model of future returns that the agent's initial policy trades on.

        Return None if none was fitted, or if the fit found nothing predictable.
        """
        layout = self.simulation.layout
        forecast = layout.forecast if layout else None
        return None if forecast is None or forecast.is_nothing else forecast

    @property
    def has_trained_parent(self) -> bool:
        """Return whether training starts from an earlier policy's weights. The forecast's rule alone has none."""
        return self.parent is not None and bool(self.parent.learner_state)

    @property
    def forecast_ranges(self) -> list[range]:
        """Return the ranges of bar rows that forecasts are fitted to: the training ranges, then the validation ones."""
        return [*self.train_ranges, *self.simulation.usable(self.validation).values()]

    @cached_property
    def expected_returns(self) -> np.ndarray | None:
        """The out-of-fold forecast of the next bar's return at each row of the panel, in units of ATR over the close.

        It covers the training and validation bars. It is None if no forecast was fitted, or if no signal was found.
        """
        if self.fitted is None or not (self.forecast or self.fitted.t >= MIN_T_WITHOUT_RULE):
            return None
        expected = self.fitted.slope * self.simulation.market.forecast.astype(np.float64)
        if not self.simulation.settings.portfolio:
            next_bar = next_bar_forecast(self.simulation, self.forecast_ranges)
            expected = next_bar if next_bar.any() else expected
        return expected if expected.any() else None

    def rule_backtest(self, period: Period) -> list[Record]:
        """Return the backtest of the rule that trades the forecast. A run needs it several times, so it is kept."""
        if period not in self._rule_backtests:
            assert self.simulation.layout is not None
            rule = Policy.from_forecast(self.simulation.layout, self.simulation.settings)
            self._rule_backtests[period] = list(backtest_period(rule, self.simulation, period))
        return self._rule_backtests[period]

    @cached_property
    def _rule_backtests(self) -> dict[Period, list[Record]]:
        """The backtests so far. They are not a field, so that a copy with another simulation starts with none."""
        return {}

    @property
    def trades_gradually(self) -> bool:
        """Return whether it pays to spread a trade over several bars, as the forecast's rule or market impact says."""
        rule = self.forecast.rule if self.forecast else None
        return rule.rate < 1 if rule else self.simulation.settings.has_impact

    @property
    def maximises_growth(self) -> bool:
        """Return whether even `direct` should maximise the growth of equity, and not the Sharpe ratio.

        It should for single symbols that trade gradually, since impact gives the smallest positions the best ratio.
        """
        return self.trades_gradually and not self.simulation.settings.portfolio

    @property
    def exposure(self) -> float:
        """Return the typical value of the largest allowed position, as a multiple of the starting equity.

        For a portfolio, return the weight of one equal share.
        """
        settings = self.simulation.settings
        if settings.portfolio:
            return self.simulation.equal_share(len(self.simulation.panel.symbols))
        if settings.sizing == "equity":
            return settings.largest_position
        market = self.simulation.market
        mean_prices = [np.abs(market.bars["close"][span.first : span.last]).mean() for span in self.spans]
        unit_value = float(np.median(mean_prices * market.rules["multiplier"][self.spans["symbol"]]))
        return settings.largest_position * unit_value / settings.cash

    @property
    def seen(self) -> tuple[Period, ...]:
        """Return the training and validation periods, and every period that the warm-start policy has already seen."""
        inherited = self.parent.seen if self.parent else self.seen_by_discarded_parent
        return tuple(dict.fromkeys((*inherited, self.train, self.validation)))

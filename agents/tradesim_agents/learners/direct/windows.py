"""Samples random windows of consecutive training bars, with the network's inputs and the bars' returns and costs."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import is_due
from tradesim.policies import Allocation, RiskAllocation
from tradesim_agents.learners.control_variate import removed_residuals
from tradesim_agents.learners.direct.ledger import BarRates
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.risk import INVERT_BY_DEVICE, RiskHistory, RiskTensors


class Windows(NamedTuple):
    """A training batch for the `direct` learner: network inputs, returns and costs over windows of consecutive bars.

    Each field is (steps, windows, symbols) unless it says otherwise.
    """

    inputs: (
        Tensor  # with a last axis of the network's inputs: a window of features and the forecast, without the account
    )
    forecast: Tensor
    residual: Tensor  # the control variate: the part of the next return that is not to be learned from
    unit_weight: Tensor  # the weight that is observed as a position of 1; 0 for a symbol that cannot be held
    due: Tensor  # (steps, windows, 1): whether the portfolio rebalances
    stays_listed: Tensor  # whether the symbol can still be held at the step's end
    rates: BarRates
    allocation: Allocation  # which turns the network's outputs into positions
    risk: RiskTensors | None  # if the policy or `portfolio_vol` needs it


class WindowSampler:
    """Keeps the training period's data on the torch device, and draws random windows of consecutive bars from it.

    If each symbol trades in an account of its own, the accounts are treated as equal parts of one portfolio.
    """

    def __init__(self, problem: Problem, window_bars: int, generator: torch.Generator, device: str) -> None:
        self.simulation = simulation = problem.simulation
        panel = simulation.panel
        market = simulation.market
        self.generator = generator
        self._invert = INVERT_BY_DEVICE[device]
        self.settings = settings = simulation.settings
        self.is_portfolio = settings.portfolio
        assert simulation.layout is not None
        self.layout = simulation.layout
        self.has_forecast = self.layout.forecast is not None
        self.schedule = SimpleNamespace(rebalance_bars=int(market.rules[0]["rebalance_bars"]))

        def on_device(values: np.ndarray, dtype: type | None = None) -> Tensor:
            return torch.from_numpy(np.array(values, dtype, order="C")).to(generator.device)

        # By time index, from the first time of training to the last.
        latest_rows = _latest_training_rows(problem)
        used_times = np.flatnonzero((latest_rows >= 0).any(axis=1))
        times = slice(used_times[0], used_times[-1] + 1)
        scheduled = market.calendar["scheduled"] if self.is_portfolio else np.zeros(len(latest_rows), int)
        self.latest_rows = on_device(latest_rows[times], np.int64)
        self.scheduled = on_device(scheduled[times])
        self.universe = None if simulation.universe is None else on_device(simulation.universe[times])
        self.first_time = int(times.start)
        needs_risk = self.layout.risk or settings.portfolio_vol
        self.risk = RiskHistory(market.risk, generator.device) if needs_risk else None

        # By row of the panel.
        leverage = market.extras["leverage"] if settings.vol_target else np.ones(len(panel))
        self.features = on_device(market.features)
        self.forecast = on_device(market.forecast if self.has_forecast else np.zeros(len(panel)), np.float32)
        self.residuals = on_device(removed_residuals(problem) * simulation.raw_bars["vol"], np.float32)
        self.leverage = on_device(leverage.clip(max=max(settings.leverage_cap, 1)), np.float32)
        self.rates = BarRates.of(simulation, str(generator.device))

        self.steps = min(window_bars, len(self.latest_rows) - 1)
        # A window starts at a time in proportion to the symbols listed then, since more symbols have more to teach.
        possible_starts = self.latest_rows[: len(self.latest_rows) - self.steps]
        self.cumulative_symbols = (possible_starts >= 0).sum(1).cumsum(0)
        self._total_symbols = int(self.cumulative_symbols[-1])

    def draw(self, count: int) -> Windows:
        """Return `count` windows that start at random times."""
        device = self.generator.device
        draws = torch.randint(self._total_symbols, (count,), generator=self.generator, device=device)
        elapsed = torch.arange(self.steps + 1, device=device)[:, None]
        times = torch.searchsorted(self.cumulative_symbols, draws, right=True) + elapsed

        latest_rows = self.latest_rows[times]
        rows = latest_rows[:-1]
        next_rows = latest_rows[1:]
        listed = rows >= 0
        if self.universe is not None:
            listed = listed & self.universe[times[:-1]]
        listed_count = listed.sum(-1, keepdim=True).clamp_min(1)
        forecast = self.forecast[rows] * listed

        inputs = self._inputs(rows, forecast)
        rates = self.rates.along(latest_rows)
        if self.is_portfolio:
            means = (inputs * listed[..., None]).sum(-2, keepdim=True) / listed_count[..., None]
            inputs = torch.cat([means.expand_as(inputs), inputs], -1)
            share = self.simulation.equal_share(listed_count)
        else:
            share = self.settings.largest_position / listed_count
            # Each account has the whole starting cash, so its orders are larger than its share of the equity says.
            rates = rates._replace(impact=rates.impact * listed_count.sqrt())
        risk = self.risk.at(self.first_time + times[:-1]) if self.risk else None
        return Windows(
            inputs=inputs,
            forecast=forecast,
            residual=self.residuals[rows] * (next_rows > rows),
            unit_weight=share * self.leverage[rows] * listed,
            due=is_due(self.schedule, elapsed[:-1], self.scheduled[times[:-1]])[..., None],
            stays_listed=next_rows >= 0,
            rates=rates,
            allocation=self._allocation(listed.float(), risk),
            risk=risk,
        )

    def _allocation(self, listed: Tensor, risk: RiskTensors | None) -> Allocation:
        """Return the step from signals to positions that the saved policy will take."""
        if risk is None or not self.layout.risk:
            return Allocation(self.settings, listed)
        correlation_kept = self.layout.correlation_kept
        return RiskAllocation(self.settings, listed, risk.volatility, risk.loadings, correlation_kept, self._invert)

    def _inputs(self, rows: Tensor, forecast: Tensor) -> Tensor:
        """Return the network's input at each bar in `rows`: the features of the last `window` bars, oldest first.

        The return `forecast` is appended if the policy observes one.
        """
        lags = torch.arange(1 - self.settings.window, 1, device=rows.device)
        features = self.features[(rows[..., None] + lags).clamp_min(0)].flatten(-2)
        return torch.cat([features, forecast[..., None]], -1) if self.has_forecast else features


def _latest_training_rows(problem: Problem) -> np.ndarray:
    """Return the (times, symbols) index of each symbol's latest bar, or −1 where that bar is not a training bar."""
    simulation = problem.simulation
    panel = simulation.panel
    is_training = np.zeros(len(panel) + 1, bool)  # the extra last one is what a row of −1 reads
    for rows in problem.train_ranges:
        is_training[rows.start : rows.stop] = True
    latest_rows = panel.calendar.latest_rows(panel, simulation.ready, 0)
    return np.where(is_training[latest_rows], latest_rows, -1)

"""Random stretches of the training period, with all that the network sees of them and all that they pay."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.engine.packing import bar_table
from tradesim.engine.portfolio.weights import equal_share, is_due
from tradesim_agents.learners.control_variate import removed_residuals
from tradesim_agents.learners.direct.ledger import Bars
from tradesim_agents.learners.problem import Problem


class Windows(NamedTuple):
    """Each is (steps, windows, symbols) unless it says otherwise."""

    inputs: Tensor  # and then the network's: a window of features and the forecast, after their means in a portfolio
    forecast: Tensor
    luck: Tensor  # the part of the next return that is not to be learned from
    unit: Tensor  # the weight that is observed as a position of 1; 0 for a symbol that cannot be held
    due: Tensor  # (steps, windows, 1)
    stays: Tensor  # whether it can still be held at the step's end
    bars: Bars


class Sampler:
    """Without a portfolio, the symbols' own accounts are taken as equal parts of one."""

    def __init__(self, problem: Problem, bars: int, generator: torch.Generator) -> None:
        simulation, self.generator = problem.simulation, generator
        panel, market, self.settings = simulation.panel, simulation.market, simulation.settings
        self.rules, self.has_forecast = market.rules[0], market.forecast.size > 1
        allowed = np.zeros(len(panel) + 1, bool)  # the last is for a row of −1
        for piece in problem.train_ranges:
            allowed[piece.start : piece.stop] = True
        latest = panel.calendar.latest_rows(panel, simulation.ready, 0)
        latest[~allowed[latest]] = -1
        used = np.flatnonzero((latest >= 0).any(axis=1))
        slots = slice(used[0], used[-1] + 1)
        scheduled = market.calendar["scheduled"] if self.settings.portfolio else np.zeros(len(latest), int)
        forecast = market.forecast if self.has_forecast else np.zeros(len(panel), np.float32)
        leverage = market.extras["leverage"] if self.settings.vol_target else np.ones(len(panel))

        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(generator.device)

        self.latest, self.scheduled = on_device(latest[slots].astype(np.int64)), on_device(scheduled[slots])
        self.features, self.forecast = on_device(market.features), on_device(forecast)
        self.luck = on_device((removed_residuals(problem) * bar_table(panel)["vol"]).astype("f4"))
        self.leverage = on_device(leverage.clip(max=max(self.settings.leverage_cap, 1)).astype("f4"))
        self.bars, self.steps = Bars.of(simulation, str(generator.device)), min(bars, len(self.latest) - 1)
        # Times with more symbols have more to teach.
        self.shares = (self.latest[: len(self.latest) - self.steps] >= 0).sum(1).cumsum(0)

    def draw(self, count: int) -> Windows:
        device, settings = self.generator.device, self.settings
        draws = torch.randint(int(self.shares[-1]), (count,), generator=self.generator, device=device)
        elapsed = torch.arange(self.steps + 1, device=device)[:, None]
        slots = torch.searchsorted(self.shares, draws, right=True) + elapsed
        latest = self.latest[slots]
        rows, listed = latest[:-1], latest[:-1] >= 0
        symbols = listed.sum(-1, keepdim=True).clamp_min(1)

        inputs = self.features[(rows[..., None] + torch.arange(1 - settings.window, 1, device=device)).clamp_min(0)]
        inputs, forecast = inputs.flatten(-2), self.forecast[rows] * listed
        inputs = torch.cat([inputs, forecast[..., None]], -1) if self.has_forecast else inputs
        if settings.portfolio:
            means = (inputs * listed[..., None]).sum(-2, keepdim=True) / symbols[..., None]
            inputs = torch.cat([means.expand_as(inputs), inputs], -1)
        share = equal_share(settings, symbols) if settings.portfolio else settings.largest_position / symbols
        schedule = SimpleNamespace(rebalance_bars=int(self.rules["rebalance_bars"]))
        due = is_due(schedule, elapsed[:-1], self.scheduled[slots[:-1]])[..., None]
        unit = share * self.leverage[rows] * listed
        return Windows(
            inputs, forecast, self.luck[rows] * (latest[1:] > rows), unit, due, latest[1:] >= 0, self.bars.along(latest)
        )

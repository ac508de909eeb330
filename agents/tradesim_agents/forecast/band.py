"""The band that suits a forecast, and what the rule can then expect to keep of it."""

from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler.jit import compiled
from tradesim.engine.simulation import Simulation
from tradesim.policies.network import rule_score
from tradesim_agents.forecast.sample import next_returns, trading_cost

BANDS = (0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)
RUNS, RUN_ROWS = 16, 2048
SHARE_RISK = 0.5  # makes a forecast of 1 aim at one equal share


class Band(NamedTuple):
    width: float  # this and the next are as `Forecast` has them
    risk: float
    kept: float  # the share of what the forecast would earn without frictions


@compiled(_nrt=False)
def _follow(forecast: np.ndarray, targets: np.ndarray, band: float, risk: float) -> tuple[float, float]:
    """What the rule is forecast to earn less its risk, and how much it trades."""
    position, earned, traded = 0.0, 0.0, 0.0
    for value in forecast:
        best, top = position, -np.inf
        for target in targets:
            score = rule_score(target, position, value, band, risk)
            if score > top:
                best, top = target, score
        earned += best * (value - risk * best)
        traded += abs(best - position)
        position = best
    return earned, traded


class Trial(NamedTuple):
    """Runs of consecutive bars on which bands are tried, and what a position of 1 loses there, in ordinary moves."""

    rows: np.ndarray
    targets: np.ndarray  # as they are observed
    cost: float  # to an order
    drag: float | None  # to each bar's variance, in growth. None in a portfolio, whose risk is `SHARE_RISK`
    every: int = 1  # bars between decisions

    @classmethod
    def of(cls, simulation: Simulation, rows: np.ndarray, exposure: float) -> Self:
        """From among these rows. The largest position is usually worth `exposure` times the equity."""
        settings, cost = simulation.settings, trading_cost(simulation, rows)
        runs = np.array_split(np.sort(rows), min(-(-len(rows) // RUN_ROWS), RUNS))
        tried, targets = np.concatenate([run[:RUN_ROWS] for run in runs]), np.array(settings.positions)
        if settings.action_type == "continuous":
            targets = np.linspace(*settings.target_range, 25 if settings.portfolio else 9)
        if settings.portfolio:
            return cls(tried, targets, cost, None, settings.rebalance_bars(simulation.panel.bar_ns))
        drag = (
            exposure * float(np.median(simulation.market.bars["vol"][rows]) * next_returns(simulation, rows).var()) / 2
        )
        return cls(tried, targets * settings.position_scale, cost, drag)

    def band(self, forecast: np.ndarray, slope: float) -> Band:
        """For the forecast at `rows`, each unit of which is worth `slope` a bar.

        Positions are valued by the forecast and not by the returns, whose noise would choose the band.
        """
        forecast, targets = np.ascontiguousarray(forecast[:: self.every]), self.targets
        free = slope * np.maximum(targets.min() * forecast, targets.max() * forecast).sum()
        if slope <= 0 or free <= 0:
            return Band(1.0, 1.0, 0.0)
        risk = SHARE_RISK if self.drag is None else max(self.drag / slope, 1e-6)
        nets = np.array([_follow(forecast, targets, band, risk) for band in BANDS]) @ (slope, -self.cost / self.every)
        return Band(BANDS[nets.argmax()], risk, max(nets.max(), 0) / free)

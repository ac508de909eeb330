"""Chooses the no-trade band through which to trade a return forecast, and estimates how much return survives costs."""

from typing import NamedTuple, Self

import numpy as np

from tradesim.backtesting import SymbolSpan, follow
from tradesim.compiler import compiled
from tradesim.engine import Simulation
from tradesim.market import ForecastRule
from tradesim.policies import action_score
from tradesim_agents.forecast.sample import next_returns

THRESHOLDS = (0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)  # that are tried
MAX_RUNS = 16  # of consecutive rows, on which they are tried
MAX_RUN_ROWS = 2048
# How many evenly spaced targets stand in for continuous actions.
SINGLE_GRID_SIZE = 9
PORTFOLIO_GRID_SIZE = 25
PORTFOLIO_RISK_AVERSION = 0.5  # with this, a forecast of 1 asks for one equal share
MIN_RISK_AVERSION = 1e-6
ROUND_TRIPS = 200  # about how many are simulated to measure costs
COST_QUANTILE = 0.9  # at which their costs are capped


class RuleChoice(NamedTuple):
    """The best no-trade-band rule for a forecast, and the fraction of the cost-free return that it keeps."""

    rule: ForecastRule
    share_kept: float  # of what the forecast would earn without costs or variance; 0 if no rule makes a profit


class RuleSearch(NamedTuple):
    """A grid search for the no-trade band that trades a forecast best: the bars to try it on, and the trading costs.

    Costs are in units of ATR over the close.
    """

    rows: np.ndarray  # runs of consecutive rows of the panel
    targets: np.ndarray  # the positions that a rule chooses from, as they are observed
    order_cost: float  # of trading a position of 1
    variance_drag: float | None  # the growth that a position of 1 loses per bar; None in a portfolio
    bars_per_decision: int

    @classmethod
    def of(cls, simulation: Simulation, rows: np.ndarray, exposure: float) -> Self:
        """Return a search for the best no-trade band over a subsample of these bars, with their trading costs.

        `exposure` is the typical value of the largest allowed position, as a multiple of the equity.
        """
        settings = simulation.settings
        run_count = min(-(-len(rows) // MAX_RUN_ROWS), MAX_RUNS)
        search_rows = np.concatenate([run[:MAX_RUN_ROWS] for run in np.array_split(np.sort(rows), run_count)])

        if settings.portfolio:
            targets = np.linspace(*settings.target_range, PORTFOLIO_GRID_SIZE)
            cost = trading_cost(simulation, rows, simulation.equal_share(len(simulation.panel.symbols)))
            return cls(search_rows, targets, cost, None, settings.rebalance_bars(simulation.panel.bar_ns))

        targets = np.array(settings.positions)
        if settings.action_type == "continuous":
            targets = np.linspace(*settings.target_range, SINGLE_GRID_SIZE)
        cost = trading_cost(simulation, rows, max(settings.positions, key=abs))
        volatility_unit = np.median(simulation.market.bars["vol"][rows])
        variance_drag = exposure * float(volatility_unit * next_returns(simulation, rows).var()) / 2
        return cls(search_rows, targets * settings.position_scale, cost, variance_drag, bars_per_decision=1)

    def best_rule(self, forecast: np.ndarray, slope: float) -> RuleChoice:
        """Return the no-trade-band rule that earns most after costs from this forecast.

        `forecast` has a value for each of `self.rows`, and `slope` is the expected return for a forecast of 1.
        Positions are valued by the forecast and not by the realised returns, whose noise would decide the choice.
        """
        forecast = np.ascontiguousarray(forecast[:: self.bars_per_decision])
        frictionless_return = slope * np.maximum(self.targets.min() * forecast, self.targets.max() * forecast).sum()
        if slope <= 0 or frictionless_return <= 0:
            return RuleChoice(ForecastRule(threshold=1.0, risk_aversion=1.0), share_kept=0.0)

        risk_aversion = PORTFOLIO_RISK_AVERSION
        if self.variance_drag is not None:
            risk_aversion = max(self.variance_drag / slope, MIN_RISK_AVERSION)
        outcomes = [_follow_rule(forecast, self.targets, threshold, risk_aversion) for threshold in THRESHOLDS]
        cost_per_turnover = self.order_cost / self.bars_per_decision
        net_returns = np.array(outcomes) @ (slope, -cost_per_turnover)
        rule = ForecastRule(THRESHOLDS[net_returns.argmax()], risk_aversion)
        return RuleChoice(rule, max(net_returns.max(), 0) / frictionless_return)


@compiled(_nrt=False)
def _follow_rule(
    forecast: np.ndarray, targets: np.ndarray, threshold: float, risk_aversion: float
) -> tuple[float, float]:
    """Trade a forecast series through a no-trade band, and return the total utility and the total turnover.

    The utility of each bar is position × forecast − `risk_aversion` × position².
    """
    position = 0.0
    utility = 0.0
    turnover = 0.0
    for value in forecast:
        best_target = position
        best_score = -np.inf
        for target in targets:
            score = action_score(target, position, value, threshold, risk_aversion)
            if score > best_score:
                best_target = target
                best_score = score
        utility += best_target * (value - risk_aversion * best_target)
        turnover += abs(best_target - position)
        position = best_target
    return utility, turnover


def trading_cost(simulation: Simulation, rows: np.ndarray, target: float) -> float:
    """Return the typical cost of an order as a fraction of its value, in units of ATR over the close.

    It is measured by simulating round trips to the position `target` at some of these bars, so every fee counts.
    """
    panel = simulation.panel
    volatility_units = simulation.raw_bars["vol"]
    round_trip = np.array([target, 0, 0])
    costs = []
    for row in rows[:: max(len(rows) // ROUND_TRIPS, 1)].tolist():
        symbol = int(np.searchsorted(panel.bounds, row, "right")) - 1
        record = follow(SymbolSpan(simulation, symbol, range(row, row + 3)), round_trip)
        fills = record.fills
        traded_value = np.abs(fills["units"] * fills["price"]).sum() * record.rules.multiplier
        if traded_value:
            costs.append((fills["fee"] + fills["slippage"]).sum() / (traded_value * volatility_units[row]))
    if not costs:
        return 0.0
    # Where the price has stood still, the volatility unit is near 0 and the cost is huge. That must not set the mean.
    return float(np.minimum(costs, np.quantile(costs, COST_QUANTILE)).mean())

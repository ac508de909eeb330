"""Chooses the no-trade band through which to trade a return forecast, and estimates how much return survives costs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from tradesim.backtesting import SymbolSpan, follow
from tradesim.compiler import compiled, index, rule
from tradesim.engine import Group, Simulation
from tradesim.market import ForecastRule
from tradesim.policies import NoTradeBand, band_centre, band_edges, rule_position
from tradesim_agents.forecast.sample import next_returns, variance_drag
from tradesim_agents.forecast.thresholds import THRESHOLDS, estimate_net_returns

SHORTLIST_MARGIN = 2e-3  # as a share of the return without costs. A threshold's estimated return errs by far less.
MAX_RUNS = 16  # of consecutive rows, on which the thresholds are tried
MAX_RUN_ROWS = 2048
# How many evenly spaced targets stand in for continuous actions.
SINGLE_GRID_SIZE = 9
PORTFOLIO_GRID_SIZE = 25
FINE_GRID_SIZE = 601  # for a portfolio that trades gradually
GRID_REFINEMENT = 10  # under market impact, each of their steps is cut into this many, to allow small orders
PORTFOLIO_RISK_AVERSION = 0.5  # with this, a forecast of 1 asks for one equal share
MIN_RISK_AVERSION = 1e-6
ROUND_TRIPS = 200  # about how many are simulated to measure costs
COST_QUANTILE = 0.9  # at which their costs are capped
ORDER_SIZES = (1 / 64, 1 / 16, 1 / 4, 1.0, 2.0)  # at which costs that are not proportional are measured, as positions

# The search for a rule that trades gradually.
FIRST_RATES = (0.6, 0.3, 0.1, 0.03, 0.01)  # it starts from the best of these
FIRST_RISK_AVERSION = 0.15
MAX_EVALUATIONS = 50
MIN_GRADUAL_GAIN = 0.01  # as a share of the net return. A smaller gain is not worth an order at almost every bar

# A portfolio trades at the lowest of these rates that gives up no more than this share of the expected net return.
PORTFOLIO_RATES = (0.1, 0.2, 0.3, 0.5)
MAX_GRADUAL_LOSS = 0.02


class RuleChoice(NamedTuple):
    """The best no-trade-band rule for a forecast, and the fraction of the cost-free return that it keeps."""

    rule: ForecastRule
    share_kept: float  # of what the forecast would earn without costs or variance; 0 if no rule makes a profit


class RuleSearch(NamedTuple):
    """A search for the no-trade band that trades a forecast best: the bars to try it on, and the trading costs.

    Costs are in units of ATR over the close.
    """

    rows: np.ndarray  # runs of consecutive rows of the panel
    targets: np.ndarray  # the positions that a rule chooses from, as they are observed, in ascending order
    order_costs: np.ndarray  # (targets, targets): the cost of trading from one to another, or NaN if none is placed
    variance_drag: float | None  # the growth that a position of 1 loses per bar; None in a portfolio
    bars_per_decision: int
    has_impact: bool  # whether a large order costs more per unit than a small one, so that gradual trading can pay
    allows_small_orders: bool = False  # whether no lot size, fixed fee or `no_trade_band` works against them

    @classmethod
    def of(cls, simulation: Simulation, rows: np.ndarray, exposure: float) -> Self:
        """Return a search for the best no-trade band over a subsample of these bars, with their trading costs.

        `exposure` is the typical value of the largest allowed position, as a multiple of the equity. For a portfolio,
        it is the typical weight of one equal share.
        """
        settings = simulation.settings
        run_count = min(-(-len(rows) // MAX_RUN_ROWS), MAX_RUNS)
        search_rows = np.concatenate([run[:MAX_RUN_ROWS] for run in np.array_split(np.sort(rows), run_count)])

        targets = np.sort(settings.positions)
        if settings.action_type == "continuous":
            steps = (PORTFOLIO_GRID_SIZE if settings.portfolio else SINGLE_GRID_SIZE) - 1
            if settings.has_impact:
                steps *= GRID_REFINEMENT
            targets = np.linspace(*settings.target_range, steps + 1)
        targets = targets * settings.position_scale
        unit = exposure if settings.portfolio else max(settings.positions, key=abs)
        costs = order_costs(simulation, rows, np.abs(targets[:, None] - targets), unit)

        if settings.portfolio:
            bars_per_decision = settings.rebalance_bars(simulation.panel.bar_ns)
            rules = simulation.market.rules
            has_min_size = (
                rules["lot_size"].any() or (rules["groups"] & Group.FLAT_FEES).any() or settings.no_trade_band
            )
            return cls(search_rows, targets, costs, None, bars_per_decision, settings.has_impact, not has_min_size)
        volatility_unit = np.median(simulation.market.bars["vol"][rows])
        drag = exposure * float(variance_drag(volatility_unit, next_returns(simulation, rows)))
        return cls(search_rows, targets, costs, drag, bars_per_decision=1, has_impact=settings.has_impact)

    def best_rule(self, forecast: np.ndarray, slope: float, expected: np.ndarray | None = None) -> RuleChoice:
        """Return the no-trade-band rule that earns most after costs from this forecast.

        `forecast` has a value for each of `self.rows`, and `slope` is the expected return for a forecast of 1.
        Positions are not valued by the realised returns, whose noise would decide the choice. They are valued by
        `expected`, the best estimate of the next bar's return at each row, which by default is `slope` × `forecast`.
        """
        forecast = forecast[:: self.bars_per_decision].astype(np.float64)
        expected = slope * forecast if expected is None else expected[:: self.bars_per_decision].astype(np.float64)
        frictionless_return = slope * np.maximum(self.targets.min() * forecast, self.targets.max() * forecast).sum()
        if slope <= 0 or frictionless_return <= 0:
            return RuleChoice(ForecastRule(threshold=1.0, risk_aversion=1.0), share_kept=0.0)

        risk_aversion = PORTFOLIO_RISK_AVERSION
        if self.variance_drag is not None:
            risk_aversion = max(self.variance_drag / slope, MIN_RISK_AVERSION)
        costs_per_bar = self.order_costs / self.bars_per_decision
        risk_penalty = slope * risk_aversion

        @cache
        def net_return(candidate: ForecastRule) -> float:
            band = NoTradeBand.from_rule(candidate)
            return _net_return(band, forecast, expected, self.targets, costs_per_bar, risk_penalty)

        thresholds = np.array(THRESHOLDS)
        unit_cost = _proportional_cost(self.targets, costs_per_bar)
        if unit_cost is not None:
            estimates = estimate_net_returns(forecast, expected, self.targets, unit_cost, risk_aversion, risk_penalty)
            thresholds = thresholds[~(estimates < estimates.max() - SHORTLIST_MARGIN * frictionless_return)]
        best = max((ForecastRule(threshold, risk_aversion) for threshold in thresholds.tolist()), key=net_return)
        if self.has_impact:
            gradual = self._best_gradual_rule(best, net_return)
            if net_return(gradual) > (1 + MIN_GRADUAL_GAIN) * max(net_return(best), 0):
                best = gradual
        return RuleChoice(best, max(net_return(best), 0) / frictionless_return)

    def slowest_good_rule(self, forecast: np.ndarray, slope: float) -> ForecastRule:
        """Return the portfolio's rule with the lowest trading rate among those that earn about as much as the best.

        The search takes every change in the forecast for news, though some of it is error in the forecast or in the
        risk model. Trading gradually averages that error out.
        """
        best, share_kept = self.best_rule(forecast, slope)
        if best.rate < 1 or not share_kept or not self.allows_small_orders:
            return best
        forecast = forecast[:: self.bars_per_decision].astype(np.float64)
        targets = np.linspace(self.targets[0], self.targets[-1], FINE_GRID_SIZE)
        unit_cost = self.order_costs[0, -1] / (self.targets[-1] - self.targets[0]) / self.bars_per_decision
        costs = unit_cost * np.abs(targets[:, None] - targets)

        def net_return(candidate: ForecastRule) -> float:
            band = NoTradeBand.from_rule(candidate)
            return _net_return(band, forecast, slope * forecast, targets, costs, slope * best.risk_aversion)

        def best_at(rate: float) -> ForecastRule:
            return max((best._replace(threshold=threshold, rate=rate) for threshold in THRESHOLDS), key=net_return)

        immediate = best_at(1.0)
        enough = (1 - MAX_GRADUAL_LOSS) * net_return(immediate)
        return next((each for each in map(best_at, PORTFOLIO_RATES) if net_return(each) >= enough), immediate)

    def _best_gradual_rule(self, immediate: ForecastRule, net_return: Callable[[ForecastRule], float]) -> ForecastRule:
        """Return the rule with a trading rate below 1 that has the highest `net_return`, by a Nelder-Mead search.

        `immediate` is the best rule that trades at once. A single symbol's rule may be more averse to risk than that
        one, since a large position will also be costly to leave. A portfolio's risk aversion sets its size, and stays.
        """
        from scipy.optimize import minimize  # which is slow to load
        from scipy.special import expit, logit

        def as_rule(point: np.ndarray) -> ForecastRule:
            log_threshold, logit_rate, *log_extra_aversion = point
            risk_aversion = immediate.risk_aversion + np.exp(log_extra_aversion).sum()
            return ForecastRule(float(np.exp(log_threshold)), float(risk_aversion), float(expit(logit_rate)))

        def loss(point: np.ndarray) -> float:
            return -net_return(as_rule(point))

        log_extra_aversion = [] if self.variance_drag is None else [np.log(FIRST_RISK_AVERSION)]
        starts = [
            np.array([np.log(threshold), logit(rate), *log_extra_aversion])
            for threshold in (immediate.threshold / 2, immediate.threshold / 8)
            for rate in FIRST_RATES
        ]
        start = min(starts, key=loss)
        options = {"initial_simplex": np.vstack([start, start - np.eye(len(start))]), "maxfev": MAX_EVALUATIONS}
        return as_rule(minimize(loss, start, method="Nelder-Mead", options=options).x)


def _proportional_cost(targets: np.ndarray, costs: np.ndarray) -> float | None:
    """Return the cost of an order of size 1, or None unless every order between targets costs that times its size."""
    sizes = np.abs(targets[:, None] - targets)
    unit_cost = float(costs[0, -1] / (sizes[0, -1] or 1))
    return unit_cost if (np.abs(costs - unit_cost * sizes) <= 1e-9 * costs).all() else None


@compiled(_nrt=False)
def _net_return(
    band: NoTradeBand,
    forecast: np.ndarray,
    expected: np.ndarray,
    targets: np.ndarray,
    costs: np.ndarray,
    risk_penalty: float,
) -> float:
    """Trade a forecast series through a no-trade band, starting nearest to flat, and return the total net return.

    Each bar earns position × `expected` − `risk_penalty` × position², less the order's entry in the table `costs`. The
    position is the one of `targets` that is nearest to the band's choice, which is also the one that scores highest.
    An order whose cost is NaN is not placed.
    """
    low = targets[0]
    high = targets[len(targets) - 1]
    held = _nearest(targets, 0.0, 0)
    position = targets[index(held)]
    quiet_from, quiet_to = np.inf, -np.inf  # While the band's centre is between these, the position cannot change.
    total = 0.0
    for bar in range(len(forecast)):
        if not quiet_from <= band_centre(band, 0.0, forecast[bar]) <= quiet_to:
            chosen = _nearest(targets, rule_position(band, position, forecast[bar], low, high), held)
            cost = costs[index(held), index(chosen)]
            if not np.isnan(cost):
                total -= cost
                held = chosen
            position = targets[index(held)]
            quiet_from, quiet_to = band_edges(band, position)
            quiet_from = -np.inf if position == low else quiet_from
            quiet_to = np.inf if position == high else quiet_to
        total += position * (expected[bar] - risk_penalty * position)
    return total


@rule
def _nearest(targets: np.ndarray, wanted: float, start: int) -> int:
    """Return the index of the value in the ascending `targets` that is nearest to `wanted`, searching from `start`."""
    nearest = start
    while nearest + 1 < len(targets) and targets[index(nearest)] + targets[index(nearest + 1)] < 2 * wanted:
        nearest += 1
    while nearest > 0 and targets[index(nearest - 1)] + targets[index(nearest)] > 2 * wanted:
        nearest -= 1
    return nearest


def order_costs(simulation: Simulation, rows: np.ndarray, sizes: np.ndarray, unit: float = 1.0) -> np.ndarray:
    """Return the typical cost of an order of each of these sizes, in units of ATR over the close.

    A size of 1 is the target `unit`. With impact or a fixed fee, the cost per
    unit is measured at several sizes, and interpolated in the square root of the size. The cost is NaN for an order
    that is too small to be placed, since a rule that traded in such steps would never move.
    """
    settings = simulation.settings
    has_flat_fees = (simulation.market.rules["groups"] & Group.FLAT_FEES).any()
    measured_sizes = np.array(ORDER_SIZES if settings.has_impact or has_flat_fees else [1.0])
    unit_costs = np.array([trading_cost(simulation, rows, size * unit) for size in measured_sizes])
    filled = ~np.isnan(unit_costs)  # an order under one lot, or not worth its fixed fee, is never placed
    if not filled.any():
        return np.zeros_like(sizes)
    costs = sizes * np.interp(np.sqrt(sizes), np.sqrt(measured_sizes[filled]), unit_costs[filled])
    too_small = measured_sizes[: filled.argmax()].max(initial=settings.no_trade_band / abs(unit))
    return np.where((sizes > 0) & (sizes <= too_small), np.nan, costs)


def trading_cost(simulation: Simulation, rows: np.ndarray, target: float) -> float:
    """Return the typical cost of an order as a fraction of its value, in units of ATR over the close.

    It is measured by simulating round trips to the position `target` at some of these bars, so every fee counts. It is
    NaN if none of those orders was placed.
    """
    panel = simulation.panel
    volatility_units = simulation.raw_bars["vol"]
    # Each symbol is traded alone, so the limits on a whole portfolio do not apply.
    simulation = replace(simulation, market=simulation.market._replace(risk=(), limits=()))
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
        return np.nan
    # Where the price has stood still, the volatility unit is near 0 and the cost is huge. That must not set the mean.
    return float(np.minimum(costs, np.quantile(costs, COST_QUANTILE)).mean())

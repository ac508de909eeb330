"""Baseline strategies that need no training, such as buy-and-hold, momentum and random.

Portfolio baselines are sized in equal shares: with N tradable symbols, one equal share is a weight of 1/N.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tradesim.backtesting.blocks import by_blocks
from tradesim.engine.settings import MarketSettings
from tradesim.market.panel import Panel
from tradesim.market.ranking import average_ranks
from tradesim.market.risk.estimate import risk_model
from tradesim.market.risk.model import RiskModel
from tradesim.market.risk.portfolios import minimum_variance_weights, risk_parity_weights
from tradesim.market.volatility import volatilities
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan

MOMENTUM_BARS = 20
RELATIVE_MOMENTUM_BARS = 128  # for a portfolio, which ranks its symbols
TREND_BARS = 256

# From what an actor is told and a seed, to a target for each of the rows asked about.
TargetRule = Callable[[DecisionContext, int], np.ndarray]
# From what an actor is told, each symbol's latest rows as (times, symbols) and a seed, to numbers of equal shares.
ShareRule = Callable[[DecisionContext, np.ndarray, int], np.ndarray]
# From a risk model, the (times, symbols) mask of tradable symbols and those times' indices, to weights.
Optimiser = Callable[[RiskModel, np.ndarray, np.ndarray], np.ndarray]


class Baseline(Actor):
    """A built-in strategy for backtests, chosen by `name`, such as "buy-and-hold". Only "random" uses the seed."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self.name = name
        self.seed = seed

    def plan(self, now: DecisionContext) -> TargetPlan:
        """Return the baseline's target positions for all the bars in `now.rows`."""
        rule = _rule_for(self.name, now.simulation.settings)
        assert rule is not None
        return TargetPlan(rule(now, self.seed))


def is_available(name: str, settings: MarketSettings) -> bool:
    """Return whether the named baseline can run under these settings. Some baselines need `portfolio=True`."""
    return _rule_for(name, settings) is not None


def benchmark_name(settings: MarketSettings) -> str:
    """Return the name of the baseline that only holds the market, against which alpha is measured."""
    return "equal-weight" if is_available("equal-weight", settings) else "buy-and-hold"


def _rule_for(name: str, settings: MarketSettings) -> TargetRule | None:
    """Return the function that computes the named baseline's target positions, or its weights in a portfolio.

    Return None if the baseline exists only for portfolios and `settings.portfolio` is off.
    """
    definition = BASELINES[name]
    return partial(_weights_of_shares, definition.shares) if settings.portfolio else definition.targets


def _direction(panel: Panel, rows: np.ndarray, first_rows: np.ndarray, bars: int) -> np.ndarray:
    """Return, for each of `rows`, +1 if the close is above the close `bars` bars earlier, −1 if below, or else 0.

    `first_rows` is where each row's symbol begins in the panel. The result is 0 if its history is too short.
    """
    close = panel.column("close")
    earlier_rows = np.where(rows - bars >= first_rows, rows - bars, rows)
    return np.sign(close[rows] - close[earlier_rows])


# Rules for an account that trades one symbol.


def _flat_targets(now: DecisionContext, seed: int) -> np.ndarray:
    """Return a target of 0 for every bar."""
    return np.zeros(len(now.rows))


def _buy_and_hold_targets(now: DecisionContext, seed: int) -> np.ndarray:
    """Return buy-and-hold's target position for each bar in `now.rows`: 1, meaning all the equity is invested.

    If positions are sized in units, such as contracts, it is the largest long that the `positions` setting allows.
    """
    settings = now.simulation.settings
    largest = max(settings.positions)
    return np.full(len(now.rows), 1.0 if settings.sizing == "equity" or largest <= 0 else largest)


def _following_targets(bars: int, now: DecisionContext, seed: int) -> np.ndarray:
    """Return trend-following targets: fully long after a rise over the last `bars` bars, fully short after a fall."""
    panel = now.simulation.panel
    rows = np.arange(now.rows.start, now.rows.stop)
    direction = _direction(panel, rows, np.array(panel.bounds[now.symbol]), bars)
    positions = (0.0, *now.simulation.settings.positions)
    return np.array([min(positions), 0.0, max(positions)])[direction.astype(int) + 1]


def _random_targets(now: DecisionContext, seed: int) -> np.ndarray:
    """Return a random target from the `positions` setting for every bar, seeded by `seed` and the symbol's name."""
    name = now.simulation.panel.symbols[now.symbol]
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return generator.choice(now.simulation.settings.positions, len(now.rows))


# Rules for a portfolio. One equal share of every listed symbol is fully invested, without leverage.


def _weights_of_shares(shares: ShareRule, now: DecisionContext, seed: int) -> np.ndarray:
    """Return a portfolio baseline's target weights as (times, symbols), with NaN between rebalances.

    The `shares` function gives each position as a multiple of the equal weight 1/N, which this converts to a weight.
    """
    simulation = now.simulation
    times = slice(now.rows.start, now.rows.stop)
    latest_rows = simulation.market.rows[times]
    if simulation.universe is not None:
        latest_rows = np.where(simulation.members[times], latest_rows, -1)
    targets = shares(now, latest_rows, seed)
    if not simulation.settings.vol_target:  # Under it, a target of 1 is already an equal share.
        targets /= simulation.market.calendar["listed"][times, None]
    targets[~now.due] = np.nan
    return targets


def _no_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the flat portfolio's positions: zero for every time and symbol."""
    return np.zeros(latest_rows.shape)


def _equal_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the equal-weight portfolio as multiples of the weight 1/N: 1 where a symbol is tradable, otherwise 0."""
    return (latest_rows >= 0).astype(float)


def _buy_and_hold_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return equal positions in the tradable symbols at the first bar, then NaN, which means "do not rebalance".

    Under a target for volatility, positions must be resized as it changes, and under `max_turnover` they take many bars
    to buy. The equal positions are then repeated at every bar.
    """
    shares = _equal_shares(now, latest_rows, seed)
    settings = now.simulation.settings
    if not (settings.vol_target or settings.portfolio_vol or settings.max_turnover):
        shares[1:] = np.nan
    return shares


def _inverse_volatility_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return positions inversely proportional to each symbol's recent volatility, in multiples of the weight 1/N."""
    if now.simulation.settings.vol_target:  # It already divides each target by the volatility.
        return _equal_shares(now, latest_rows, seed)
    volatility = volatilities(now.simulation.panel)

    def shares_at(rows: np.ndarray) -> np.ndarray:
        known = volatility[rows]
        return _fully_invested(np.divide(1, known, out=np.zeros(rows.shape), where=known > 0), rows)

    return by_blocks(shares_at, latest_rows)


def _optimised_shares(optimise: Optimiser, now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return the weights that `optimise` builds from the risk model, in multiples of the equal weight 1/N."""
    panel = now.simulation.panel
    rebalances = np.flatnonzero(now.due)
    sizes = np.zeros(latest_rows.shape)
    sizes[rebalances] = optimise(risk_model(panel), latest_rows[rebalances] >= 0, now.rows.start + rebalances)
    if now.simulation.settings.vol_target:  # It will divide each target by the volatility.
        sizes *= np.nan_to_num(volatilities(panel))[latest_rows]
    return _fully_invested(sizes, latest_rows)


def _relative_momentum_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return cross-sectional momentum positions, in multiples of the equal weight 1/N.

    Symbols whose past return is above the median are long and those below it are short, sized by their rank.
    """
    panel = now.simulation.panel
    close = panel.column("close")
    first_rows = np.array(panel.bounds[:-1])

    def shares_at(rows: np.ndarray) -> np.ndarray:
        earlier_rows = rows - RELATIVE_MOMENTUM_BARS
        has_history = earlier_rows >= first_rows
        earlier_close = np.where(has_history, close[np.where(has_history, earlier_rows, rows)], np.nan)
        with np.errstate(all="ignore"):
            ranks = average_ranks(close[rows] / earlier_close - 1)
        is_ranked = ~np.isnan(ranks)
        mean_rank = (np.count_nonzero(is_ranked, axis=1, keepdims=True) + 1) / 2
        centred = np.where(is_ranked, ranks - mean_rank, 0)
        return _fully_invested(centred.clip(min=0) if now.simulation.settings.long_only else centred, rows)

    return by_blocks(shares_at, latest_rows)


def _trend_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a trend-following portfolio's (times, symbols) positions, in multiples of the equal weight 1/N.

    A position is +1 if the symbol rose over the last 256 bars, −1 if it fell, and otherwise 0.
    """
    panel = now.simulation.panel
    first_rows = np.array(panel.bounds[:-1])
    return by_blocks(lambda rows: _direction(panel, rows, first_rows, TREND_BARS), latest_rows)


def _random_shares(now: DecisionContext, latest_rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a random equal-weight position for each time and symbol: +1 (long), −1 (short) or 0 (flat)."""
    return np.random.default_rng(seed).choice([-1.0, 0.0, 1.0], latest_rows.shape)


def _fully_invested(sizes: np.ndarray, latest_rows: np.ndarray) -> np.ndarray:
    """Rescale (times, symbols) position sizes so that each time's absolute values sum to its tradable symbol count.

    `latest_rows` has the same shape, and is negative where a symbol cannot be traded. Those positions become 0.
    """
    is_listed = latest_rows >= 0
    sizes = sizes * is_listed
    listed = np.count_nonzero(is_listed, axis=1, keepdims=True)
    total = np.abs(sizes).sum(axis=1, keepdims=True)
    return sizes * np.divide(listed, total, out=np.zeros(total.shape), where=total > 0)


class Definition(NamedTuple):
    """A baseline's two position functions: one for a single-symbol account, and one for a portfolio."""

    targets: TargetRule | None  # for one symbol; None if it makes sense only across several
    shares: ShareRule  # for a portfolio


BASELINES = {
    "flat": Definition(_flat_targets, _no_shares),
    "buy-and-hold": Definition(_buy_and_hold_targets, _buy_and_hold_shares),
    "equal-weight": Definition(None, _equal_shares),
    "inverse-volatility": Definition(None, _inverse_volatility_shares),
    "minimum-variance": Definition(None, partial(_optimised_shares, minimum_variance_weights)),
    "risk-parity": Definition(None, partial(_optimised_shares, risk_parity_weights)),
    "momentum": Definition(partial(_following_targets, MOMENTUM_BARS), _relative_momentum_shares),
    "trend": Definition(partial(_following_targets, TREND_BARS), _trend_shares),
    "random": Definition(_random_targets, _random_shares),
}

"""Converts a portfolio's limits and its universe into the arrays that the compiled simulator reads."""

import math

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import LimitRules, Limits, record_type
from tradesim.market.panel import Panel
from tradesim.market.periods import YEAR_NS
from tradesim.market.risk.model import RiskModel
from tradesim.market.universe import universe_table

NO_BETAS = np.zeros((1, 1), np.float32)


def universe_of(panel: Panel, settings: MarketSettings) -> np.ndarray | None:
    """Return whether each symbol is in the universe at each time, as (times, symbols), or None if none is set."""
    if not settings.has_universe:
        return None
    multipliers = np.array([settings.contract(symbol).multiplier for symbol in panel.symbols])
    return universe_table(panel, settings.universe, settings.universe_top, multipliers)


def pack_limits(
    panel: Panel, settings: MarketSettings, members: np.ndarray, risk: RiskModel, betas: np.ndarray | None = None
) -> Limits | tuple[()]:
    """Return the limits on the whole portfolio as the simulator reads them, or an empty tuple if all of them are off.

    `members` says which symbols can be held at each time. `betas` may be given to save computing them again.
    """
    if not settings.has_limits:
        return ()
    rules = LimitRules(
        portfolio_vol=settings.portfolio_vol or 0.0,
        max_net=math.inf if settings.max_net is None else settings.max_net,
        max_beta=math.inf if settings.max_beta is None else settings.max_beta,
        max_turnover=settings.max_turnover or math.inf,
        no_trade_band=settings.no_trade_band,
    )
    if settings.max_beta is None:
        betas = NO_BETAS
    elif betas is None:
        betas = risk.betas(benchmark_weights(panel, settings, members)).astype(np.float32)
    times = panel.calendar.times
    years = np.diff(times, prepend=times[0]) / YEAR_NS
    return Limits(np.array([rules], record_type(LimitRules)), members, betas, years)


def benchmark_weights(panel: Panel, settings: MarketSettings, members: np.ndarray) -> np.ndarray:
    """Return the (times, symbols) weights of the portfolio that beta is measured against."""
    if not settings.beta_weights:
        return members / np.count_nonzero(members, axis=1, keepdims=True).clip(min=1)
    weights = np.zeros(len(panel.symbols))
    for symbol, weight in settings.beta_weights.items():
        weights[panel.symbols.index(symbol)] = weight
    return np.broadcast_to(weights, members.shape)

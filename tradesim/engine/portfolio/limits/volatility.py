"""Scales a portfolio's weights so that the risk model predicts the volatility `portfolio_vol` for them."""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.ledger import VolState
from tradesim.engine.portfolio.limits.exposure import fit_exposures, gross_of, scale_sides
from tradesim.engine.portfolio.limits.overshoot import aimed_volatility
from tradesim.engine.portfolio.weights import ROUNDING
from tradesim.engine.team import own_symbols, team_sum
from tradesim.engine.types import Array, Limit, Market

MAX_SCALE = 100.0  # so that rounding errors, and positions that a policy is running down, do not become large
SCALE_BAND = 0.05  # The last scale is kept while it is within this fraction of the right one, to save trades.
MAX_ROUNDS = 4  # of scaling again, to make up for what the other limits cut
CLOSE_ENOUGH = 1e-3  # A smaller change of scale is not worth another round.
SHORTFALL = 1.1  # The volatility counts as below its target if the weights could be this many times as large.


@rule
def fit_volatility(
    market: Market, time_index: int, wanted: Array, state: VolState, fixed: Array, free: Array
) -> tuple[int, VolState]:
    """Write into `free` the `wanted` weights, less their `fixed` parts, scaled to `portfolio_vol` within the limits.

    Return the `Limit` bits of the limits that acted, and the new state. Its `scale` is the ratio of the new weights to
    the wanted ones. `state.scale` is that ratio at the previous rebalance, or 0 if there has been none.
    """
    last_scale = state.scale
    target = aimed_volatility(market.limits.rules[0].portfolio_vol, state)
    for symbol in own_symbols(market.rules.size):
        free[symbol] = 0.0 if math.isnan(wanted[symbol]) else wanted[symbol]
    fixed_gross = gross_of(market, fixed)
    gross_allowed = max(market.rules[0].max_gross - fixed_gross, 0.0)

    acted = 0
    scale = 1.0
    shrinkage = 1.0
    vol_room = 1.0  # the factor by which the free weights could grow before they reach `portfolio_vol`
    gross_room = 1.0  # and before they reach `max_gross`
    for attempt in range(MAX_ROUNDS + 1):
        vol_room = _volatility_room(market, time_index, target, fixed, free)
        gross = gross_of(market, free)
        gross_room = gross_allowed / gross if gross > ROUNDING else 1.0
        growth = shrinkage * min(vol_room, gross_room)
        new_scale = min(scale * growth, MAX_SCALE)
        if attempt == MAX_ROUNDS or (attempt > 0 and abs(new_scale - scale) <= CLOSE_ENOUGH * scale):
            break
        scale = new_scale
        acted, shrinkage = fit_exposures(market, time_index, wanted, scale, fixed, free)
        if attempt == 0 and acted == 0 and fixed_gross == 0.0:  # Nothing was cut, so nothing needs measuring again.
            vol_room /= scale
            gross_room /= scale
            break
    if vol_room < 1.0 - CLOSE_ENOUGH:
        scale_sides(market, free, vol_room, vol_room)
        scale *= vol_room

    applied = _applied_scale(market, wanted, fixed, free)
    is_on_target = vol_room < 1.0 + CLOSE_ENOUGH
    if is_on_target and 0.0 < abs(last_scale - applied) <= SCALE_BAND * applied:
        acted, _ = fit_exposures(market, time_index, wanted, scale * last_scale / applied, fixed, free)
        applied = _applied_scale(market, wanted, fixed, free)

    if applied == 0.0:  # Nothing is held, so there is no new scale.
        return acted, state
    acted |= Limit.PORTFOLIO_VOL
    if not is_on_target and gross_room < 1.0 + CLOSE_ENOUGH:
        acted |= Limit.MAX_GROSS
    if vol_room > SHORTFALL:
        acted |= Limit.BELOW_PORTFOLIO_VOL
    return acted, VolState(applied, target, state.surprises, state.years)


@rule
def _applied_scale(market: Market, wanted: Array, fixed: Array, free: Array) -> float:
    """Return the ratio of the new gross weight to the wanted one, over the positions that remain, or 0 if none does."""
    new_gross = 0.0
    wanted_gross = 0.0
    for symbol in own_symbols(market.rules.size):
        if abs(free[symbol]) > ROUNDING:
            new_gross += abs(fixed[symbol] + free[symbol])
            wanted_gross += abs(wanted[symbol])
    new_gross = team_sum(new_gross)
    wanted_gross = team_sum(wanted_gross)
    return new_gross / wanted_gross if wanted_gross > 0.0 else 0.0


@rule
def _volatility_room(market: Market, time_index: int, target: float, fixed: Array, free: Array) -> float:
    """Return the factor on the `free` weights that gives them, with the `fixed` ones, the `target` volatility.

    If no factor gives so little, return the one that gives the least. If there are no free weights, return 1.
    """
    risk = market.risk
    volatility = risk.volatility[time_index]
    refresh = index(risk.refresh[time_index])
    free_variance = 0.0
    covariance = 0.0
    fixed_variance = 0.0
    for symbol in own_symbols(market.rules.size):
        free_risk = free[symbol] * volatility[symbol]
        fixed_risk = fixed[symbol] * volatility[symbol]
        free_variance += risk.specific[refresh, symbol] * free_risk * free_risk
        covariance += risk.specific[refresh, symbol] * free_risk * fixed_risk
        fixed_variance += risk.specific[refresh, symbol] * fixed_risk * fixed_risk
    free_variance = team_sum(free_variance)
    covariance = team_sum(covariance)
    fixed_variance = team_sum(fixed_variance)
    for factor in range(risk.loadings.shape[2]):
        free_exposure = 0.0
        fixed_exposure = 0.0
        for symbol in own_symbols(market.rules.size):
            free_exposure += free[symbol] * volatility[symbol] * risk.loadings[refresh, symbol, factor]
            fixed_exposure += fixed[symbol] * volatility[symbol] * risk.loadings[refresh, symbol, factor]
        free_exposure = team_sum(free_exposure)
        fixed_exposure = team_sum(fixed_exposure)
        free_variance += free_exposure * free_exposure
        covariance += free_exposure * fixed_exposure
        fixed_variance += fixed_exposure * fixed_exposure
    if free_variance <= ROUNDING * ROUNDING:
        return 1.0

    # The variance is a quadratic in the factor, and this is its larger root.
    discriminant = covariance * covariance + free_variance * (target * target - fixed_variance)
    return max((math.sqrt(max(discriminant, 0.0)) - covariance) / free_variance, 0.0)

"""Lowers the volatility that `portfolio_vol` aims at, if the account's own returns show that the risk model errs low.

Weights that were chosen with the risk model's help collect its errors, and so are riskier than it predicts. Only the
account's past returns can show by how much.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.ledger import VolState, load_vol_state, store_vol_state
from tradesim.engine.team import wait_for_team
from tradesim.engine.types import Array, Limits

HALF_LIFE_YEARS = 1.0  # of a return's weight in the comparison
PRIOR_YEARS = 0.25  # The comparison starts as if the predictions had been right for this long.
# So that one crash cannot decide, a bar counts for at most this many years of variance, plus this many times its own.
MAX_SURPRISE_YEARS = 0.1
MAX_SURPRISE_RATIO = 4.0
TOLERANCE = 1.05  # An overshoot up to this ratio may be noise, and is left alone.
MAX_CORRECTION = 2.0


@rule
def aimed_volatility(portfolio_vol: float, state: VolState) -> float:
    """Return the volatility for the risk model to predict, so that the real one is near `portfolio_vol`."""
    overshoot = math.sqrt((state.surprises + PRIOR_YEARS) / (state.years + PRIOR_YEARS))
    return portfolio_vol / min(max(overshoot / TOLERANCE, 1.0), MAX_CORRECTION)


@rule
def track_overshoot(limits: Limits, time_index: int, symbols: int, before: float, after: float, ledger: Array) -> None:
    """Add the account's return since this close, from the equity `before` to the equity `after`, to its comparison."""
    if len(limits) == 0:
        return
    portfolio_vol = limits.rules[0].portfolio_vol
    if portfolio_vol == 0.0 or after == before or before <= 0.0:
        return
    state = load_vol_state(ledger, symbols)
    move = (after / before - 1.0) / aimed_volatility(portfolio_vol, state)
    years = limits.years[time_index + 1]
    kept = 1.0 / (1.0 + math.log(2.0) * years / HALF_LIFE_YEARS)
    surprises = kept * state.surprises + min(move * move, MAX_SURPRISE_YEARS + MAX_SURPRISE_RATIO * years)
    wait_for_team()
    store_vol_state(VolState(state.scale, surprises, kept * state.years + years), ledger, symbols)

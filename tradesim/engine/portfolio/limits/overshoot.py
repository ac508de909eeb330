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
MAX_BAR_YEARS = 0.1  # One return says little, so a longer bar, or a gap in the bars, weighs only as much as this.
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
def track_overshoot(
    limits: Limits, time_index: int, symbols: int, before: float, after: float, is_flat: bool, ledger: Array
) -> None:
    """Add the account's return since this close, from the equity `before` to the equity `after`, to its comparison.

    The return is compared with the aim by which its positions were sized. A bar in which the account `is_flat`, and so
    earns only interest, says nothing about the risk model.
    """
    if len(limits) == 0:
        return
    state = load_vol_state(ledger, symbols)
    if state.aim == 0.0 or is_flat or before <= 0.0:
        return
    move = (after / before - 1.0) / state.aim
    surprise = move * move
    years = limits.years[time_index + 1]
    if years > MAX_BAR_YEARS:
        surprise *= MAX_BAR_YEARS / years
        years = MAX_BAR_YEARS
    kept = 1.0 / (1.0 + math.log(2.0) * years / HALF_LIFE_YEARS)
    surprises = kept * state.surprises + min(surprise, MAX_SURPRISE_YEARS + MAX_SURPRISE_RATIO * years)
    wait_for_team()
    store_vol_state(VolState(state.scale, state.aim, surprises, kept * state.years + years), ledger, symbols)

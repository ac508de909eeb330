"""Works out, at one close and without trading, the weights that a portfolio's targets would order."""

from typing import NamedTuple

import numpy as np

from tradesim.engine.ledger import NO_VOL_STATE, VolState
from tradesim.engine.portfolio.preview import limits_kernel, preview_kernel
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Worksheet


class Preview(NamedTuple):
    """What a portfolio would order at one rebalance."""

    weights: np.ndarray  # (symbols,) within the limits; NaN for a symbol that gets no order
    vol_state: VolState  # what `portfolio_vol` would remember afterwards


def weight_per_target(simulation: Simulation, time_index: int) -> np.ndarray:
    """Return the portfolio weight that a policy's action of 1 asks for in each symbol, at this time.

    It is 1 except under volatility targeting, and 0 for a symbol that cannot be held then.
    """
    zeros = np.zeros(simulation.symbols_shape)
    per_target, _ = _preview(simulation, time_index, zeros, zeros)
    return per_target


def limited_weights(
    simulation: Simulation,
    time_index: int,
    targets: np.ndarray,
    held: np.ndarray,
    pending: np.ndarray | None = None,
    state: VolState = NO_VOL_STATE,
) -> Preview:
    """Return the weights that a policy's `targets` would order at this close, within all the portfolio's limits.

    `held` has the weights at this close, and `pending` those of any waiting orders, with NaN for none. `state` is
    what `portfolio_vol` remembers of the account. A NaN target means no trade. No later bar is needed.
    """
    kept = held if pending is None else np.where(np.isnan(pending), held, pending)
    if not simulation.market.limits or np.isnan(targets).all():
        _, limited = _preview(simulation, time_index, targets, kept)
        return Preview(limited, state)
    sheet = Worksheet(*np.zeros((len(Worksheet._fields), len(held))))
    sheet.held[:] = held
    sheet.fixed[:] = kept
    new_state = limits_kernel(simulation.variant)(
        simulation.market, int(time_index), np.array(targets, float), state, sheet
    )
    return Preview(np.where(simulation.market.rows[time_index] < 0, 0.0, sheet.wanted), new_state)


def _preview(
    simulation: Simulation, time_index: int, targets: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays by symbol: the weight per unit of a policy's target, and the weights for `targets`.

    The second is cut to the position limits, and nothing is traded. A NaN target leaves the symbol at its current
    weight, which `kept` gives.
    """
    per_target = np.empty(simulation.symbols_shape)
    limited = np.empty(simulation.symbols_shape)
    preview = preview_kernel(simulation.variant)
    preview(simulation.market, int(time_index), np.array(targets, float), np.array(kept, float), per_target, limited)
    return per_target, limited

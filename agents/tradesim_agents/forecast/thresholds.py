"""Shortlists the thresholds of a no-trade band by trying them all at once, one in each element of a SIMD vector.

This is only a quick estimate, in float32. `band.py` chooses among the shortlist by its own exact returns.
"""

import numpy as np

from tradesim.compiler import compiled, rule
from tradesim.compiler.simd import VECTOR_WIDTH, Vector, add_product, add_scaled, load, store, where_positive, zeros
from tradesim.market import ForecastRule
from tradesim.policies import NoTradeBand

THRESHOLDS = (0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)  # that are tried
assert len(THRESHOLDS) == VECTOR_WIDTH
_ONES = np.ones(VECTOR_WIDTH, np.float32)


def estimate_net_returns(
    forecast: np.ndarray,
    expected: np.ndarray,
    targets: np.ndarray,
    unit_cost: float,
    risk_aversion: float,
    risk_penalty: float,
) -> np.ndarray:
    """Return about what trading the forecast earns after costs with each of `THRESHOLDS`, at a trading rate of 1.

    An order costs `unit_cost` times its size. Each bar earns position × `expected` − `risk_penalty` × position².
    """
    bands = [NoTradeBand.from_rule(ForecastRule(threshold, risk_aversion)) for threshold in THRESHOLDS]
    half_widths = np.array([band.half_width for band in bands], np.float32)
    positions = np.full(VECTOR_WIDTH, targets[np.abs(targets).argmin()], np.float32)
    centres = (bands[0].signal_gain * forecast).astype(np.float32)
    totals = np.empty(VECTOR_WIDTH, np.float32)
    _trade_bands(centres, half_widths, positions, expected, targets.astype(np.float32), unit_cost, risk_penalty, totals)
    return totals


@compiled(_nrt=False)
def _trade_bands(
    centres: np.ndarray,
    half_widths: np.ndarray,
    first_positions: np.ndarray,
    expected: np.ndarray,
    targets: np.ndarray,
    unit_cost: float,
    risk_penalty: float,
    totals: np.ndarray,
) -> None:
    """Write to `totals` the net return of each of several bands, which differ only in their width."""
    zero = zeros(VECTOR_WIDTH)
    half_width = load(zero, half_widths, (0,))
    position = load(zero, first_positions, (0,))
    total = zero
    for bar in range(len(centres)):
        lower_edge = _minus(_repeated(centres[bar]), half_width)
        upper_edge = add_scaled(_repeated(centres[bar]), 1.0, half_width)
        # These are the targets that are nearest to the band's two edges.
        lowest = _repeated(targets[0])
        highest = _repeated(targets[len(targets) - 1])
        for above in range(1, len(targets)):
            step = _repeated(targets[above] - targets[above - 1])
            midpoint = _repeated(np.float32(0.5) * (targets[above] + targets[above - 1]))
            lowest = add_scaled(lowest, 1.0, where_positive(_minus(lower_edge, midpoint), step))
            highest = _minus(highest, where_positive(_minus(midpoint, upper_edge), step))

        bought = _positive_part(_minus(lowest, position))
        sold = _positive_part(_minus(position, highest))
        position = add_scaled(position, 1.0, _minus(bought, sold))
        return_per_unit = add_scaled(_repeated(expected[bar]), -risk_penalty, position)
        total = add_product(total, position, return_per_unit)
        total = add_scaled(total, -unit_cost, add_scaled(bought, 1.0, sold))
    store(total, totals, (0,))


@rule
def _repeated(value: float) -> Vector:
    """Return a vector with this value in every element."""
    zero = zeros(VECTOR_WIDTH)
    return add_scaled(zero, value, load(zero, _ONES, (0,)))


@rule
def _minus(left: Vector, right: Vector) -> Vector:
    return add_scaled(left, -1.0, right)


@rule
def _positive_part(values: Vector) -> Vector:
    return where_positive(values, values)

"""The NumPy record type in which a backtest stores its fills (executed orders)."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler.jit import rule
from tradesim.engine.types import Transaction, record_type


class RecordedFill(NamedTuple):
    """One fill of a backtest, with its units and price adjusted for dividends and splits.

    A dividend or a futures roll is stored as a fill of zero units. A fill ends the holding period of one target
    position (a segment) and starts the next, unless `keeps_segment(reason)` is true. Derivable values are left out to
    save memory, since a portfolio may trade every symbol at every bar.
    """

    step: np.int32  # the bar that it happened in, counted from the record's first
    leg: np.int32  # 0 in one symbol's account, and the symbol's index in a portfolio
    reason: np.int32  # a `Reason`
    units: float  # bought, or sold when negative
    price: float
    fee: float  # money
    slippage: float  # money: spread, slippage, impact and tick rounding
    boundary: float  # the leg's equity between the old segment and the new, once the old one's costs are paid
    target: float  # held after the fill
    held: float  # units after the fill


FILL_DTYPE = record_type(RecordedFill)


@rule
def write_fill(transaction: Transaction, step: int, leg: int, out: Any) -> None:
    """Copy one of the engine's fills into `out`, which is a row of an array of `FILL_DTYPE`."""
    fill = transaction.fill
    out.step = step
    out.leg = leg
    out.reason = fill.reason
    out.units = fill.units
    out.price = fill.price
    out.fee = fill.fee
    out.slippage = fill.slippage
    out.boundary = transaction.boundary
    out.target = transaction.target
    out.held = fill.units_after

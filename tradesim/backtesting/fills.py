"""The form in which a record keeps its fills."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler.jit import rule
from tradesim.engine.types import Transaction, record_type


class RecordedFill(NamedTuple):
    """One row of a record's fills. Units and prices are adjusted for dividends and splits, as the step has them.

    A dividend or a roll is a fill of no units. A fill ends one segment and starts the next, unless `keeps_segment`
    holds for its reason. A portfolio may fill every leg at every bar, so nothing is kept that can be derived.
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

"""What happened in one symbol, bar by bar: in its own account, or as one of a portfolio's legs."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler.jit import rule
from tradesim.engine.legs import Fill, Reason
from tradesim.engine.simulation import Simulation


class Entry(NamedTuple):
    """A fill as the tape keeps it. Each ends one segment and starts the next, unless its reason `keeps_segment`."""

    step: int  # the bar that it happened in, counted from the episode's first
    reason: int
    units: float
    price: float
    fee: float
    slippage: float
    closing_cost: float
    boundary: float
    target: float  # afterwards
    held: float  # units afterwards


@rule
def enter(fill: Fill, step: int, target: float, entry: Any) -> None:
    entry.step, entry.reason, entry.target, entry.held = step, fill.reason, target, fill.held
    entry.units, entry.price, entry.fee, entry.slippage = fill.units, fill.price, fill.fee, fill.slippage
    entry.closing_cost, entry.boundary = fill.closing_cost, fill.boundary


class Track:
    """Its tape has `equity`, `decisions`, `financing` and `entries`."""

    simulation: Simulation
    symbol: int
    rows: range
    rules: Any
    script: str | None
    tape: Any

    @property
    def name(self) -> str:
        return self.simulation.panel.symbols[self.symbol]

    @property
    def times(self) -> np.ndarray:
        return self.simulation.panel.times[self.rows.start : self.rows.stop]

    @property
    def bars(self) -> np.ndarray:
        return self.simulation.market.bars[self.rows.start : self.rows.stop]

    @property
    def entries(self) -> np.ndarray:
        return self.tape.entries

    @property
    def orders(self) -> np.ndarray:
        """The fills that carried out a decision."""
        return self.entries[(self.entries["reason"] == Reason.ORDER) & (self.entries["units"] != 0)]

    def factors(self, steps: np.ndarray | None = None) -> np.ndarray:
        """Of its prices over the real ones, in these bars or in all."""
        return self.simulation.factors(
            self.symbol, self.rows.start + (np.arange(len(self.rows)) if steps is None else steps)
        )

    def per_bar(self, field: str) -> np.ndarray:
        """What an entry's `target` or `held` stood at, at each close."""
        entries = self.entries
        return np.repeat(np.r_[0.0, entries[field]], np.diff(entries["step"], prepend=0, append=len(self.rows)))

    def profits(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Of the segments between these boundaries."""
        return np.maximum(last, 0) - np.maximum(first, 0)

    def stakes(self, first: np.ndarray) -> np.ndarray:
        """The equity behind the segments that these entries start."""
        return first["boundary"]

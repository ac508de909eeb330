"""Sorts a large portfolio's fills by symbol, without holding a second copy of them."""

import numpy as np

from tradesim.backtesting.fills import FILL_DTYPE
from tradesim.compiler.jit import compiled, index
from tradesim.engine.types import Array


class FillsByLeg:
    """Sorts a portfolio's fills by symbol as they arrive, and keeps each symbol's in their order."""

    def __init__(self, counts: np.ndarray) -> None:
        """Make room for this many fills of each symbol."""
        self.fills = np.empty(counts.sum(), FILL_DTYPE)
        self._next_places = counts.cumsum() - counts
        self._stops = counts.cumsum()

    def add(self, fills: np.ndarray) -> None:
        """Put the next fills in their places."""
        _place_fills(fills, self._next_places, self._stops, self.fills)

    @property
    def is_complete(self) -> bool:
        """Whether each symbol has had exactly the number of fills that was expected."""
        return np.array_equal(self._next_places, self._stops)


@compiled(_nrt=False)
def _place_fills(fills: Array, next_places: Array, stops: Array, out: Array) -> None:
    """Copy each fill to its symbol's next place in `out`, if that is before the symbol's place in `stops`."""
    for number in range(fills.size):
        leg = index(fills[number].leg)
        if next_places[leg] < stops[leg]:
            out[next_places[leg]] = fills[number]
        next_places[leg] += 1

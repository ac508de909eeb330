"""Train, validation and test periods: in time order, the same dates for every symbol, with gaps between them."""

from typing import NamedTuple

import numpy as np

from tradesim.errors import InputError
from tradesim.market.periods import Period

MIN_BARS = 10  # in any period


class Splits(NamedTuple):
    train: Period
    validation: Period
    test: Period

    def plain(self) -> dict[str, dict[str, str]]:
        return {name: period.plain() for name, period in self._asdict().items()}

    def shown_in(self, zone: str | None) -> "Splits":
        return Splits(*(Period(period.start, period.end, zone) for period in self))


def split(times_ns: np.ndarray, validation: float, test: float, gap_bars: int) -> Splits:
    """Divide sorted, distinct times by the fractions for validation and test."""
    count = len(times_ns) - 2 * gap_bars
    test_bars, validation_bars = round(count * test), round(count * validation)
    return split_at(
        times_ns, len(times_ns) - test_bars - gap_bars - validation_bars, len(times_ns) - test_bars, gap_bars
    )


def split_at(times_ns: np.ndarray, validation_from: int, test_from: int, gap_bars: int) -> Splits:
    """Each gap is taken from the end of the earlier period."""
    edges = [(0, validation_from - gap_bars), (validation_from, test_from - gap_bars), (test_from, len(times_ns))]
    for name, (first, stop) in zip(Splits._fields, edges, strict=True):
        if stop - first < MIN_BARS:
            raise InputError(
                f"Too few bars: of the {len(times_ns):,} left after the features' warm-up, the {name} period would "
                f"get {max(stop - first, 0)}, and it needs {MIN_BARS}. Use more bars, or change the split settings."
            )
    return Splits(*(Period(int(times_ns[first]), int(times_ns[stop - 1])) for first, stop in edges))

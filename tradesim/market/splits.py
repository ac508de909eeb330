"""Splits the bars into train, validation and test periods, in time order and with gaps between them.

Every symbol is split at the same dates.
"""

from typing import NamedTuple

import numpy as np

from tradesim.errors import InputError
from tradesim.market.periods import Period

MIN_BARS = 10  # in each period


class Splits(NamedTuple):
    """The train, validation and test periods of one run."""

    train: Period
    validation: Period
    test: Period

    def plain(self) -> dict[str, dict[str, str]]:
        """Return each period's start and end as text, for JSON."""
        return {name: period.plain() for name, period in self._asdict().items()}

    def shown_in(self, zone: str | None) -> "Splits":
        """Return the same periods, with their dates displayed in this time zone."""
        return Splits(*(Period(period.start, period.end, zone) for period in self))


def split(times_ns: np.ndarray, validation: float, test: float, gap_bars: int) -> Splits:
    """Split sorted, distinct bar times into consecutive train, validation and test periods.

    `gap_bars` bars are left out between periods, as an embargo. `validation` and `test` are fractions of the rest.
    """
    usable_bars = len(times_ns) - 2 * gap_bars
    test_from = len(times_ns) - round(usable_bars * test)
    validation_from = test_from - gap_bars - round(usable_bars * validation)
    return split_at(times_ns, validation_from, test_from, gap_bars)


def split_at(times_ns: np.ndarray, validation_from: int, test_from: int, gap_bars: int) -> Splits:
    """Return the train, validation and test periods, given the indices in `times_ns` at which the last two begin.

    The last `gap_bars` bars of the train and validation periods are dropped, as an embargo.
    """
    bounds = {
        "train": (0, validation_from - gap_bars),
        "validation": (validation_from, test_from - gap_bars),
        "test": (test_from, len(times_ns)),
    }
    periods = {}
    for name, (first, stop) in bounds.items():
        if stop - first < MIN_BARS:
            raise InputError(
                f"Too few bars: of the {len(times_ns):,} left after the features' warm-up, the {name} period would "
                f"get {max(stop - first, 0)}, and it needs {MIN_BARS}. Use more bars, or change the split settings."
            )
        periods[name] = Period(int(times_ns[first]), int(times_ns[stop - 1]))
    return Splits(**periods)

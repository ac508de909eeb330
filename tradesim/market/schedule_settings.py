"""Parses a `rebalance` setting such as 2w or month-end. Settings import this, so it must load nothing heavy."""

import re
from typing import NamedTuple, Self

TRADING_DAYS = {"d": 1, "w": 5, "mo": 21}
MONTHS_TO_END = {"month-end": 1, "quarter-end": 3, "year-end": 12}


class Schedule(NamedTuple):
    """A schedule that rebalances once in every `length` days, weeks or months.

    The periods are counted from the start of 1970, so that they do not depend on where the bars begin.
    """

    length: int
    unit: str  # a key of `TRADING_DAYS`
    at_end: bool  # whether each period's last bar rebalances, and not its first

    @classmethod
    def parse(cls, text: str) -> Self:
        if text in MONTHS_TO_END:
            return cls(MONTHS_TO_END[text], "mo", at_end=True)
        match = re.fullmatch(r"([1-9]\d{0,3})(d|w|mo)", text)
        if match:
            return cls(int(match[1]), match[2], at_end=False)
        raise ValueError(
            f"give a whole number of bars, a period such as 1d, 2w or 3mo, or one of {', '.join(MONTHS_TO_END)}"
        )

    @property
    def trading_days(self) -> int:
        """Return the usual number of trading days between two rebalances."""
        return self.length * TRADING_DAYS[self.unit]

"""Keeps count of the bars that were not traded, and tells of faults without a flood."""

import re
import time
from collections import Counter, deque
from dataclasses import dataclass

from tradesim.errors import notify

FIRST_NOTICES = 20  # of each sort
QUIET_SECONDS = 60.0  # between later ones
MAX_KEPT = 200


@dataclass
class _Sort:
    told: int = 0
    last: float = 0.0  # when
    untold: int = 0  # since then


class Faults(Counter[str]):
    """Counts the bars that were not traded, by kind. One sort of fault, however frequent, never silences another."""

    def __init__(self) -> None:
        super().__init__()
        self.said: deque[str] = deque(maxlen=MAX_KEPT)  # for the report
        self.topics: set[object] = set()
        self.sorts: dict[str, _Sort] = {}

    def add(self, kind: str, count: int, message: str, topic: object = None) -> None:
        self[kind] += count
        self.tell(message, topic)

    def tell(self, message: str, topic: object = None) -> None:
        """Of messages with the same topic, only the first is told. Those that differ only in values are of one sort."""
        if topic in self.topics or message in self.said:
            return
        self.topics |= {topic} - {None}
        sort, now = self.sorts.setdefault(re.sub(r"'[^']*'|[\d.,]+", "", message), _Sort()), time.monotonic()
        if sort.told >= FIRST_NOTICES and now - sort.last < QUIET_SECONDS:
            sort.untold += 1
            return
        if sort.untold:
            message += f" {sort.untold:,} more like it were only counted."
        elif sort.told + 1 == FIRST_NOTICES:
            message += " More like it are told once a minute at most."
        sort.told, sort.last, sort.untold = sort.told + 1, now, 0
        self.said.append(message)
        notify(message)

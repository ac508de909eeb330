"""Keeps count of the bars that were not traded."""

from collections import Counter

from tradesim.errors import notify

MOST_NOTICES = 100


class Faults(Counter[str]):
    """Counts the bars that were not traded, by kind, and tells of the first hundred faults."""

    told = 0
    topics: frozenset[object] = frozenset()

    def add(self, kind: str, count: int, message: str) -> None:
        self[kind] += count
        self.tell(message)

    def tell(self, message: str, topic: object = None) -> None:
        """Of messages with the same topic, only the first is told."""
        if topic is not None:
            if topic in self.topics:
                return
            self.topics |= {topic}
        self.told += 1
        if self.told <= MOST_NOTICES:
            notify(message + " Further faults are only counted." * (self.told == MOST_NOTICES))

"""Keeps count of the bars that were not traded."""

from collections import Counter

from tradesim.errors import notify

MOST_NOTICES = 100


class Faults(Counter[str]):
    """Counts the bars that were not traded, by kind, and tells of the first hundred faults."""

    def __init__(self) -> None:
        super().__init__()
        self.said: list[str] = []  # for the report
        self.topics: set[object] = set()

    def add(self, kind: str, count: int, message: str) -> None:
        self[kind] += count
        self.tell(message)

    def tell(self, message: str, topic: object = None) -> None:
        """Of messages with the same topic, only the first is told."""
        if topic not in self.topics and len(self.said) < MOST_NOTICES:
            self.topics |= {topic} - {None}
            self.said.append(message + " Further faults are only counted." * (len(self.said) + 1 == MOST_NOTICES))
            notify(self.said[-1])

"""The count of a feed's skipped bars, and the notices about its faults, limited so that they do not flood the user."""

import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tradesim.errors import notify

SkipReason: TypeAlias = Literal["repeated", "late", "malformed"]

UNTHROTTLED_NOTICES = 20  # the first notices of each pattern are all sent
THROTTLE_SECONDS = 60.0  # the shortest time between later notices of one pattern
MAX_KEPT_NOTICES = 200
_QUOTED_TEXT_OR_NUMBER = re.compile(r"'[^']*'|[\d.,]+")


@dataclass
class _Throttle:
    """The rate-limiting state of one kind of warning: how many were sent, when the last was, and how many withheld."""

    sent: int = 0
    last_sent_at: float = 0.0  # seconds on the monotonic clock
    withheld: int = 0  # since the last one was sent


class FeedFaults:
    """Counts the bars that a feed did not trade, and sends the user notices about them at a limited rate.

    Messages that differ only in their numbers and quoted text share a pattern. Each pattern has its own limit, so a
    frequent fault never hides a rare one.
    """

    def __init__(self) -> None:
        self.skipped: Counter[SkipReason] = Counter()  # the number of bars, by the reason for skipping them
        self.notices: deque[str] = deque(maxlen=MAX_KEPT_NOTICES)  # the latest that were sent, for the report
        self._topics: set[Hashable] = set()
        self._throttles: defaultdict[str, _Throttle] = defaultdict(_Throttle)

    def skip(self, reason: SkipReason, count: int, message: str, topic: Hashable = None) -> None:
        """Count `count` of the feed's bars as skipped for this reason, and warn the user with `message`.

        Repeated warnings are rate-limited, and only the first with a given `topic` is sent.
        """
        self.skipped[reason] += count
        self.notify(message, topic)

    def notify(self, message: str, topic: Hashable = None) -> None:
        """Send the user a notice, unless it repeats a recent one or too many like it have just been sent.

        Of the messages that are given the same `topic`, only the first is sent.
        """
        if topic in self._topics or message in self.notices:
            return
        if topic is not None:
            self._topics.add(topic)

        throttle = self._throttles[_QUOTED_TEXT_OR_NUMBER.sub("", message)]
        now = time.monotonic()
        if throttle.sent >= UNTHROTTLED_NOTICES and now - throttle.last_sent_at < THROTTLE_SECONDS:
            throttle.withheld += 1
            return
        if throttle.withheld:
            message += f" {throttle.withheld:,} more like it were only counted."
        elif throttle.sent + 1 == UNTHROTTLED_NOTICES:
            message += " More like it are reported once a minute at most."
        throttle.sent += 1
        throttle.last_sent_at = now
        throttle.withheld = 0
        self.notices.append(message)
        notify(message)

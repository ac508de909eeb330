"""The faults that a venue shows: at random with seeded rates, or at the requests that a test chooses."""

import random
from collections import Counter
from dataclasses import dataclass

# The request has no effect.
BEFORE = ("outage", "throttle", "ban", "blocked", "redirect", "web_page", "lost_request")
# The connection drops, and the request arrives a few seconds later.
LATE = ("late_request",)
# The request takes effect, and the client is not told. `hang` sends nothing until the client gives up.
AFTER = ("lost_reply", "error_after_success", "unknown_outcome", "hang")
# A page of history is cut short, or is empty.
PAGES = ("short_page", "empty_page")
# An order ends partly filled, stays open for a while or until it is cancelled, or shows in the positions only later.
# One that is stuck fills nothing, unless `partial_fill` strikes it too.
ORDERS = ("partial_fill", "slow_fill", "stuck_order", "lagging_position")
KINDS = (*BEFORE, *LATE, *AFTER, *PAGES, *ORDERS)


@dataclass
class _Script:
    kind: str
    path: str
    method: str | None
    after: int
    times: int


class Faults:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.seen = Counter()  # how often each kind has struck
        self.retry_after_s = 7
        self.max_delay_s = 3.0  # of a slow fill or a lagging position
        self._rates = []
        self._scripts = []

    def at_random(self, path="", method=None, **rates):
        """Give each kind of fault a chance of striking, at each request whose path holds `path`."""
        assert set(rates) <= set(KINDS), rates
        self._rates += [(kind, path, method, rate) for kind, rate in rates.items()]

    def script(self, kind, path="", method=None, after=0, times=1):
        """Let `after` matching requests pass, and strike the next `times` of them."""
        assert kind in KINDS, kind
        self._scripts.append(_Script(kind, path, method, after, times))

    def clear(self):
        self._rates.clear()
        self._scripts.clear()

    def draw(self, kinds, request):
        """Return the one of these kinds of fault that strikes a request, or None."""

        def matches(kind, path, method):
            return kind in kinds and path in request.path and method in (None, request.method)

        struck = None
        for script in self._scripts:
            if matches(script.kind, script.path, script.method):
                script.after -= 1
                if script.after < 0 and script.times > 0 and struck is None:
                    script.times -= 1
                    struck = script.kind
        for kind, path, method, rate in self._rates:
            if struck is None and matches(kind, path, method) and self.random.random() < rate:
                struck = kind
        if struck:
            self.seen[struck] += 1
        return struck

    def page(self, rows, request):
        """Return a page of history, in the order in which it is sent, perhaps cut short or emptied."""
        fault = self.draw(PAGES, request) if len(rows) else None
        if fault == "short_page":
            return rows[: self.random.randint(1, len(rows))]
        return rows[:0] if fault else rows

    def delay_ms(self, kind, request):
        """Return the delay that a slow fill or a lagging position adds to an order, which is 0 if none strikes."""
        return 1000 * self.max_delay_s * self.random.uniform(0.1, 1) if self.draw([kind], request) else 0

"""A venue's clock, which the test moves."""

import time

import pandas as pd


def to_ms(moment):
    """Return a time as milliseconds since 1970. One without a zone is in UTC."""
    return pd.Timestamp(moment).as_unit("ns").value // 1_000_000


class Clock:
    """A clock that stands still until it is set or slept on. A client can use it in place of the `time` module."""

    def __init__(self, now_ms):
        self._ms = now_ms
        self._running_since = None
        self.waits = []  # the seconds of each sleep

    @property
    def ms(self):
        elapsed_s = 0 if self._running_since is None else time.monotonic() - self._running_since
        return int(self._ms + 1000 * elapsed_s)

    @property
    def now(self):
        return pd.Timestamp(self.ms, unit="ms", tz="UTC")

    def set(self, moment):
        self._ms += to_ms(moment) - self.ms

    def advance(self, seconds):
        self._ms += 1000 * seconds

    def run(self):
        """Let the clock also move with real time, for a client that signs its requests by the system's clock."""
        self._running_since = time.monotonic()

    def time(self):
        return self.ms / 1000

    def sleep(self, seconds):
        self.waits.append(seconds)
        self.advance(seconds)

    def skewed(self, seconds):
        """Return the clock of a client's machine that is this many seconds ahead."""
        return _SkewedClock(self, seconds)


class _SkewedClock:
    def __init__(self, clock, seconds):
        self.time = lambda: clock.time() + seconds
        self.sleep = clock.sleep

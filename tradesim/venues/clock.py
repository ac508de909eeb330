"""This machine's clock, as an interface, so that a simulated one can take its place."""

from typing import Protocol


class Clock(Protocol):
    """Tells the time and waits. Python's `time` module is one."""

    def time(self) -> float:
        """Return the seconds since 1970 UTC."""

    def sleep(self, seconds: float, /) -> None:
        """Wait for this many seconds."""

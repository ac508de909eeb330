"""Lets Ctrl-C and SIGTERM wait for a moment when the work can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

MAX_DEFERRED = 2  # make and torchrun each pass a signal on, so one Ctrl-C can arrive twice
SIGNAL_EXIT_BASE = 128  # a shell's exit status for a signal is this plus its number
STDERR = 2  # its file descriptor


class Interrupted(KeyboardInterrupt):
    """Raised when Ctrl-C or SIGTERM has stopped a long job, such as training, after its progress was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = SIGNAL_EXIT_BASE + signal_number


@contextmanager
def deferred(on_ctrl_c: str = "") -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM during the block, and yield a list to which received signal numbers are appended.

    The block should poll that list. A third signal raises `KeyboardInterrupt` at once. Outside the main thread, no
    handlers are installed. The line `on_ctrl_c` is printed at the first Ctrl-C, to explain the wait.
    """
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if on_ctrl_c and number == signal.SIGINT and not received:
            with suppress(OSError):  # A handler cannot use sys.stderr, since it may have interrupted a write to that.
                os.write(STDERR, f"{on_ctrl_c}\n".encode())
        received.append(number)
        if len(received) > MAX_DEFERRED:
            raise KeyboardInterrupt

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, handle)
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

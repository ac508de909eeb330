"""A progress bar on stderr, or a line now and then where that is no terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[int, int, str], None]  # done, of how many, and a remark


@contextmanager
def progress_bar() -> Iterator[Advance]:
    console = Console(stderr=True)
    remark = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), remark)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
    task, tenths = bar.add_task(""), 0

    def report(done: int, total: int, remark: str) -> None:
        nonlocal tenths
        if total != bar.tasks[0].total:  # another stage of the work
            bar.reset(task)
            tenths = 0
        bar.update(task, completed=done, total=total, description=remark)
        if console.is_terminal:
            bar.start()
        elif (now := 10 * done // total) > tenths:
            tenths = now
            print(
                f"{min(done / total, 1):4.0%}  {bar.tasks[0].time_remaining or 0:.0f} s left  {remark}", file=sys.stderr
            )

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()

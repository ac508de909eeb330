"""A progress bar in a notebook or on stderr, or a line now and then where that is no terminal."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[int, int, str], None]  # done, of how many, and a remark


def progress_bar(wanted: bool | None = True) -> AbstractContextManager[Advance]:
    """With None, only in a notebook."""
    console = Console(stderr=True)
    if wanted is False or not (wanted or console.is_jupyter):
        return nullcontext(lambda done, total, remark: None)
    return _in_notebook() if console.is_jupyter else _on_stderr(console)


@contextmanager
def _in_notebook() -> Iterator[Advance]:
    """Rich's own bar would need ipywidgets there."""
    from IPython.display import HTML, display

    handle, due = display(HTML(""), display_id=True), 0.0

    def report(done: int, total: int, remark: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 0.25
            handle.update(HTML(f'<progress value="{done}" max="{total}"></progress> {html.escape(remark)}'))

    try:
        yield report
    finally:
        handle.update(HTML(""))


@contextmanager
def _on_stderr(console: Console) -> Iterator[Advance]:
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

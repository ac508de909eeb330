"""A progress bar in a notebook or on stderr, or a line now and then where stderr is not a terminal."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

REFRESHES_PER_SECOND = 4
BAR_COLUMNS = 20
LINES_PER_STAGE = 10  # where there is no terminal

ReportProgress = Callable[[int, int, str], None]  # takes the units of work done, their total, and a remark


def progress_bar(wanted: bool | None = True) -> AbstractContextManager[ReportProgress]:
    """Return a context manager that yields a progress callback. If `wanted` is None, only a notebook shows a bar."""
    console = Console(stderr=True)
    if wanted is None:
        wanted = console.is_jupyter
    if not wanted:
        return nullcontext(lambda done, total, remark: None)
    return _in_notebook() if console.is_jupyter else _on_stderr(console)


@contextmanager
def _in_notebook() -> Iterator[ReportProgress]:
    """Show progress as an HTML element in a notebook, where Rich's bar would need ipywidgets."""
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)
    next_refresh = 0.0

    def report(done: int, total: int, remark: str) -> None:
        nonlocal next_refresh
        if time.monotonic() >= next_refresh:
            next_refresh = time.monotonic() + 1 / REFRESHES_PER_SECOND
            handle.update(HTML(f'<progress value="{done}" max="{total}"></progress> {html.escape(remark)}'))

    try:
        yield report
    finally:
        handle.update(HTML(""))


@contextmanager
def _on_stderr(console: Console) -> Iterator[ReportProgress]:
    """Show progress on stderr: as a bar on a terminal, and otherwise as a line for each tenth of the work."""
    bar = Progress(
        BarColumn(BAR_COLUMNS),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=REFRESHES_PER_SECOND,
    )
    task_id = bar.add_task("")
    (task,) = bar.tasks
    lines_printed = 0

    def report(done: int, total: int, remark: str) -> None:
        nonlocal lines_printed
        if total != task.total or done < task.completed:  # another stage of the work has begun
            bar.reset(task_id)
            lines_printed = 0
        bar.update(task_id, completed=done, total=total, description=remark)
        lines_due = LINES_PER_STAGE * done // total
        if console.is_terminal:
            bar.start()
        elif lines_due > lines_printed:
            lines_printed = lines_due
            seconds = "?" if task.time_remaining is None else f"{task.time_remaining:.0f}"
            print(f"{min(done / total, 1):4.0%}  {seconds} s left  {remark}", file=sys.stderr)

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()

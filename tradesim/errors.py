"""The errors and notices by which tradesim tells the user that something is wrong, or worth knowing."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

MAX_GROUPED_NAMES = 8  # that a grouped notice lists
OWN_PACKAGES = ("tradesim", "tradesim_agents")
CALLING_PACKAGES = ("contextlib", "functools", "gymnasium")  # These stand between the user's line and tradesim.


class InputError(ValueError):
    """A mistake in the user's data or settings. The message names the cause and how to fix it."""


class Notice(UserWarning):
    """A warning that the work went on, but something was repaired, was skipped or looks doubtful."""


class _HeldNotice(NamedTuple):
    """A notice that waits for others of its kind."""

    message: str
    about: str
    severity: float


class _Grouping(NamedTuple):
    """The notices of one `grouping_notices` block."""

    issued: list[str]
    held: dict[str, list[_HeldNotice]]  # by kind
    filters: object  # the list `warnings.filters` that was in force when the block began


_grouping: ContextVar[_Grouping | None] = ContextVar("grouping", default=None)


def _current_grouping() -> _Grouping | None:
    """Return the open `grouping_notices` block, unless a `catch_warnings` inside it has taken charge of warnings."""
    grouping = _grouping.get()
    return grouping if grouping is not None and grouping.filters is warnings.filters else None


def notify(message: str, kind: str | None = None, about: str = "", severity: float = 0.0) -> None:
    """Issue a `Notice` warning with this message.

    Give a `kind` to a notice that may come once for each of many symbols or columns, and name that one in `about`.
    Inside `grouping_notices`, all those of one kind then become one, which has the text of the most severe.
    """
    grouping = _current_grouping()
    if grouping is not None and kind is not None:
        grouping.held.setdefault(kind, []).append(_HeldNotice(message, about, severity))
        return
    if grouping is not None and message not in grouping.issued:
        grouping.issued.append(message)
    warnings.warn(message, Notice, stacklevel=_users_stack_level())


def _users_stack_level() -> int:
    """Return the `stacklevel` at which `notify` names the user's line that called tradesim, not a line inside it."""
    level = 0
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in OWN_PACKAGES + CALLING_PACKAGES:
            break
        frame = frame.f_back
        level += 1
    return level


@contextmanager
def grouping_notices() -> Iterator[list[str]]:
    """Hold back the notices that have a kind, and issue one for each kind when the outermost such block ends.

    The yielded list gets the text of every notice that is issued, grouped or not. Notices that an inner
    `catch_warnings` or `collecting_notices` block ignores or collects are left to that block.
    """
    outer = _current_grouping()
    if outer is not None:
        yield outer.issued
        return
    grouping = _Grouping([], {}, warnings.filters)
    token = _grouping.set(grouping)
    try:
        yield grouping.issued
    finally:
        _grouping.reset(token)
        for alike in grouping.held.values():
            grouping.issued.append(_as_one_notice(alike))
            notify(grouping.issued[-1])


def _as_one_notice(alike: list[_HeldNotice]) -> str:
    """Return the text of the most severe of these notices, followed by their count and what the others are about."""
    worst, *rest = sorted(alike, key=lambda notice: -notice.severity)
    count = len({notice.about or notice.message for notice in alike})
    if count == 1:
        return worst.message
    rank = "worst" if worst.severity > rest[-1].severity else "first"
    text = f"{worst.message} This is the {rank} of {count:,} such notices."
    others = list(dict.fromkeys(notice.about for notice in rest if notice.about not in ("", worst.about)))
    if not others:
        return text
    subject = "The other is" if count == 2 else "The others are"
    return f"{text} {subject} about {format_list(others, MAX_GROUPED_NAMES)}."


@contextmanager
def collecting_notices(notices: list[str], repeat: bool = True) -> Iterator[None]:
    """Append the text of each `Notice` warning issued in the `with` block to `notices`, for a report.

    All the block's warnings are captured. With `repeat`, they are issued again when it ends.
    """
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            yield
    finally:
        for warning in caught:
            if issubclass(warning.category, Notice) and str(warning.message) not in notices:
                notices.append(str(warning.message))
            if repeat:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known name that is closest to `name`, or "" if none is close."""
    known = list(known)
    nearest = [each for each in known if each.lower() == name.lower()] or difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def format_list(names: Sequence[object], limit: int = 24) -> str:
    """Return the first `limit` names, joined by commas for a message, with a count of any that are left out."""
    shown = ", ".join(str(name)[:60] for name in names[:limit])
    if len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit:,} more"

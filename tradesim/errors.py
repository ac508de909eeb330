"""The errors and notices by which tradesim tells the user that something is wrong, or worth knowing."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake in the user's data or settings. The message names the cause and how to fix it."""


class Notice(UserWarning):
    """A warning that the work went on, but something was repaired, was skipped or looks doubtful."""


def notify(message: str) -> None:
    """Issue a `Notice` warning with this message."""
    warnings.warn(message, Notice, stacklevel=2)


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
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def format_list(names: Sequence[object], limit: int = 24) -> str:
    """Return the first `limit` names, joined by commas for a message, with a count of any that are left out."""
    shown = ", ".join(str(name)[:60] for name in names[:limit])
    if len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit:,} more"

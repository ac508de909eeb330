"""How tradesim tells the user that something is wrong, or worth knowing."""

import difflib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake the user can mend. The message names the cause and the cure."""


class Notice(UserWarning):
    """The work went on, but something was repaired, skipped or looks doubtful."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


@contextmanager
def collecting_notices(said: list[str], repeat: bool = True) -> Iterator[None]:
    """Add the block's notices to `said`, for a report's warnings. With `repeat`, the user gets them too."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            yield
    finally:
        for warning in caught:
            if issubclass(warning.category, Notice) and str(warning.message) not in said:
                said.append(str(warning.message))
            if repeat:
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def format_list(names: Sequence[object], limit: int = 24) -> str:
    """Return the first `limit` names, joined by commas for a message, with a count of any that are left out."""
    shown = ", ".join(str(name)[:60] for name in names[:limit])
    if len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit:,} more"

"""How tradesim tells the user that something is wrong, or worth knowing."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake the user can mend. The message names the cause and the cure."""


class Notice(UserWarning):
    """The work went on, but something was repaired, skipped or looks doubtful."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""

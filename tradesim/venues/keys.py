"""Reads API keys from the environment, and removes them from any text that may be shown or stored."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote_plus

from tradesim.errors import InputError

HIDDEN = "[hidden]"
_SIGNATURE = re.compile(r"\b(signature|sign|api_key)=[^&\s\"']+", re.IGNORECASE)
_secrets: set[str] = set()  # every spelling of every key that this process has held


@dataclass(frozen=True)
class Keys:
    """An account's API key and its secret. Neither is printed, and `scrub` hides both from now on."""

    key: str = field(repr=False)
    secret: str = field(repr=False)

    def __post_init__(self) -> None:
        for value in filter(None, (self.key, self.secret)):
            _secrets.update((value, quote_plus(value), repr(value)[1:-1]))


def keys_from_environment(venue: str) -> Keys:
    """Return a venue's keys from variables such as BINANCE_API_KEY and BINANCE_API_SECRET. Raise if one is unset."""
    names = (f"{venue.upper()}_API_KEY", f"{venue.upper()}_API_SECRET")
    if venue == "alpaca":
        names = ("APCA_API_KEY_ID", "APCA_API_SECRET_KEY")  # as in Alpaca's own tools
    values = [os.environ.get(name, "").strip() for name in names]
    missing = [name for name, value in zip(names, values, strict=True) if not value]
    if missing:
        raise InputError(f"{venue} needs your API keys. Set {' and '.join(missing)} in the environment.")
    for name, value in zip(names, values, strict=True):
        if not value.isascii():
            raise InputError(f"{name} holds a character that no API key has. Copy the key again, without quotes.")
    return Keys(*values)


@contextmanager
def keys_withheld() -> Iterator[None]:
    """Take every variable that holds a key in use out of the environment, so that no child process inherits it."""
    withheld = {name: value for name, value in os.environ.items() if value.strip() in _secrets}
    for name in withheld:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(withheld)


def scrub(text: str) -> str:
    """Return the text without any API key or secret, and without the signature of any request."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _SIGNATURE.sub(rf"\1={HIDDEN}", text)


def scrub_record(record: logging.LogRecord) -> bool:
    """Scrub a log record in place, and let it pass. This is a filter for the logger of a library that logs URLs."""
    record.msg = scrub(record.getMessage())
    record.args = ()
    return True

"""Turns the libraries' many errors into one that holds no key, and repeats reads that failed for a passing reason."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator, suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from tradesim.errors import InputError, notify
from tradesim.venues.clock import Clock
from tradesim.venues.keys import scrub
from tradesim.venues.routing import Reply, last_reply

Answer = TypeVar("Answer")

THROTTLED = 429
BANNED = 418
BLOCKED = 451
_ADVICE = {
    401: "Check the API keys, and whether they are for the demo account or the real one.",
    BANNED: "It has banned this address for too many requests, and more would lengthen the ban. Try again later.",
    BLOCKED: "It does not serve this country.",
}
# The errors of ccxt, requests and curl_cffi for a request that may succeed later. Those of the last two are OSErrors.
_TRANSIENT_ERRORS = {"OperationFailed", "OSError"}
_TRANSIENT_CODES = {"bybit": ("10000", "10016")}  # a timeout and a server's error, which come with HTTP 200
MAX_DETAIL_CHARACTERS = 300
RETRY_WAITS_S = (1, 2, 4, 8, 16, 32, 60, 60)
MAX_RETRY_AFTER_S = 900  # If a venue asks for a longer wait, the user is told instead.
LONG_WAIT_S = 8  # From this length on, a wait is announced.


class VenueError(InputError):
    """A request to a venue that failed. Whether it took effect is not known from this alone.

    Attributes:
        status: The reply's HTTP status, or None if no reply came.
        code: The venue's own code for the error, such as "-1021", or None.
        kind: The name of the library's exception.
        retry_after_s: How long the venue asked us to wait, or None.
        is_transient: Whether the same request may succeed later.
    """

    status: int | None = None
    code: str | None = None
    kind: str = ""
    retry_after_s: float | None = None
    is_transient: bool = False


def venue_errors(venue: str) -> "_VenueErrors":
    """Turn any error in a `with` block or a decorated function into a `VenueError`, which holds no key or signature.

    Let it cover the reading of a reply too, since a venue in trouble may give one of any shape.
    """
    return _VenueErrors(venue)


class _VenueErrors(ContextDecorator):
    """The context of `venue_errors`. With a generator, a frame in the traceback would keep the library's error."""

    def __init__(self, venue: str) -> None:
        self._venue = venue

    def __enter__(self) -> None:
        last_reply.set(None)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, InputError) or not isinstance(error, Exception):
            return
        failure = _describe(self._venue, error, last_reply.get())
        del error  # It holds the request, with its headers, and a crash report may show a frame's variables.
        try:
            raise failure from None
        finally:
            failure.__context__ = None


def _describe(venue: str, error: Exception, reply: Reply | None) -> VenueError:
    """Return the `VenueError` for a library's error, given the reply, if any, that led to it."""
    kind = type(error).__name__
    is_http_error = reply is not None and reply.status >= 300
    if reply is None:
        summary = f"{venue} did not answer ({kind})"
    elif is_http_error:
        summary = f"{venue} answered with HTTP {reply.status}"
    else:
        summary = f"{venue} answered with an error ({kind})"
    detail = reply.content.decode(errors="replace") if reply and is_http_error else str(error)
    detail = " ".join(re.sub(r"<[^>]*>", " ", scrub(detail)).split())[:MAX_DETAIL_CHARACTERS].rstrip(".")
    advice = _ADVICE.get(reply.status, "") if reply else "Check the network connection."

    failure = VenueError(f"{summary}{': ' if detail else ''}{detail}. {advice}".rstrip())
    failure.kind = kind
    failure.is_transient = any(base.__name__ in _TRANSIENT_ERRORS for base in type(error).__mro__)
    if reply is not None:
        failure.status = reply.status
        failure.code = _venue_code(reply)
        failure.retry_after_s = _retry_after_s(reply)
        failure.is_transient |= failure.code in _TRANSIENT_CODES.get(venue, ())
        if is_http_error:  # ccxt calls a ban and a blocked country network errors.
            failure.is_transient = reply.status in (408, THROTTLED) or reply.status >= 500
    return failure


def _venue_code(reply: Reply) -> str | None:
    """Return the error code in a reply's JSON, if it has one."""
    with suppress(ValueError, AttributeError):
        body = json.loads(reply.content)
        code = body.get("retCode", body.get("code"))
        return None if code is None else str(code)
    return None


def _retry_after_s(reply: Reply) -> float | None:
    """Return the wait that a reply asks for: by Retry-After, in seconds or as a date, or by Alpaca's own header."""
    retry_after = reply.headers.get("Retry-After")
    if retry_after is not None and retry_after.strip().isdecimal():
        return float(retry_after)
    with suppress(ValueError, KeyError):
        if retry_after is not None:
            return max(parsedate_to_datetime(retry_after).timestamp() - sent_at(reply), 0)
        if reply.status == THROTTLED:
            return max(int(reply.headers["X-RateLimit-Reset"]) - sent_at(reply), 0)
    return None


def sent_at(reply: Reply) -> float:
    """Return when a reply was sent, in seconds since 1970 by the venue's clock. Raise a ValueError if undated."""
    return parsedate_to_datetime(reply.headers.get("Date") or "").timestamp()


def retrying(venue: str, read: Callable[[], Answer], clock: Clock, waits_s: Sequence[float] = RETRY_WAITS_S) -> Answer:
    """Return what `read` returns, and try it again after each of the waits if the venue is down or throttles us.

    Use this only for requests that change nothing. An order whose outcome is unknown must never be sent again.
    """
    for usual_wait_s in waits_s:
        try:
            with venue_errors(venue):
                return read()
        except VenueError as error:
            wait_s = max(error.retry_after_s or 0, usual_wait_s)
            if not error.is_transient:
                raise
            if wait_s > MAX_RETRY_AFTER_S:
                error.args = (f"{error} It asks for a pause of {wait_s / 60:,.0f} minutes.",)
                raise
            if wait_s >= LONG_WAIT_S:
                notify(f"{venue} is not answering, or has asked for a pause. Trying again in {wait_s:.0f} seconds.")
            clock.sleep(wait_s)
    with venue_errors(venue):
        return read()

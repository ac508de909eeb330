"""Decides where each request may go, and makes the HTTP sessions that send it there and nowhere else."""

import ipaddress
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tradesim.errors import InputError
from tradesim.venues.keys import scrub_record

DEFAULT_TIMEOUT_S = 20.0


class Reply(NamedTuple):
    """A venue's HTTP reply, which the libraries' own errors describe only in part."""

    status: int
    headers: Mapping[str, str]  # looked up without regard to case
    content: bytes


# The reply to the latest request, or None if it got none.
last_reply: ContextVar[Reply | None] = ContextVar("last_reply", default=None)


class WrongHostError(InputError):
    """A request that was not sent, because it was for a host that this client may not contact."""


@dataclass(frozen=True)
class Route:
    """The hosts that a client may address, and the base URL, if any, that takes the place of them all."""

    allows: Callable[[str], bool]
    base: str | None = None

    def __post_init__(self) -> None:
        if self.base is not None:
            _check_base(self.base)

    @property
    def is_local(self) -> bool:
        """Whether every request goes to this machine."""
        return self.base is not None and is_local_url(self.base)

    def resolve(self, url: str) -> tuple[str, dict[str, str]]:
        """Return the URL to which a request is really sent, and the headers to add. Raise at a wrong host."""
        parts = urlsplit(url)
        host = parts.hostname or ""
        if not self.allows(host):
            raise WrongHostError(f"A request to {host} was not sent, because that host does not belong to this mode.")
        if self.base is None:
            return url, {}
        query = f"?{parts.query}" if parts.query else ""
        return f"{self.base.rstrip('/')}{parts.path or '/'}{query}", {"X-Forwarded-Host": host}


def is_local_url(url: str) -> bool:
    """Return whether a base URL is on this machine. Raise an InputError unless keys can safely be sent to it."""
    _check_base(url)
    return _is_loopback(urlsplit(url).hostname or "")


def _check_base(base: str) -> None:
    """Raise an InputError unless keys can safely be sent to this base URL. The URL is not shown, as it may hold one."""
    try:
        parts = urlsplit(base)
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise InputError("--url must be a web address, such as http://127.0.0.1:8000 or https://proxy.example.com.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("--url must hold no user name, password, query or fragment. Keys come from the environment.")
    if parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        raise InputError("--url must start with https:// unless it is on this machine, since http:// is not encrypted.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def routed(session: Any, route: Route, timeout_s: float, browses: bool = False) -> Any:
    """Make a session of requests or curl_cffi send every request along the route, with a timeout, and return it.

    Only a session that `browses`, which must hold no keys, follows redirects and accepts web pages. A redirect would
    take the keys to a host that was not checked, and ccxt reads a web page as an account with nothing in it.
    """
    send = session.request

    def request(method: str, url: str, **options: Any) -> Any:
        last_reply.set(None)
        address, added_headers = route.resolve(url)
        options["headers"] = {**(options.get("headers") or {}), **added_headers}
        options["timeout"] = timeout_s
        options["allow_redirects"] = browses and route.base is None
        response = send(method, address, **options)
        last_reply.set(Reply(response.status_code, response.headers, response.content))
        is_web_page = response.status_code == 200 and response.content.lstrip().startswith(b"<")
        if not browses and (is_web_page or 300 <= response.status_code < 400):
            raise OSError("The reply is a web page or a redirect, as from a proxy or a network's sign-in page.")
        return response

    session.request = request
    session.trust_env = not route.is_local  # A proxy that the environment names cannot reach this machine.
    logging.getLogger("urllib3.connectionpool").addFilter(scrub_record)  # It logs each signed URL.
    return session

"""What the venues share: an HTTP server on 127.0.0.1, its clock, listings and account, and the faults of the wire."""

import hashlib
import hmac
import json
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from email.utils import formatdate
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import pandas as pd

from tests.support.venues.account import Account
from tests.support.venues.clock import Clock, to_ms
from tests.support.venues.faults import AFTER, BEFORE, Faults
from tests.support.venues.market import DAY_MS, Listing

KEY = "MARKERKEY7f3a9c51"
SECRET = "MARKERSECRET2b8e6d04"
ENVIRONMENT = {
    **dict.fromkeys(["BINANCE_API_KEY", "BYBIT_API_KEY", "APCA_API_KEY_ID"], KEY),
    **dict.fromkeys(["BINANCE_API_SECRET", "BYBIT_API_SECRET", "APCA_API_SECRET_KEY"], SECRET),
}
# Runs `tradesim` in a process of its own, which can contact no other host. Start it in the project's folder.
GUARDED_SCRIPT = [
    sys.executable,
    "-c",
    "from tests.support.network import connecting_only_to\n"
    "from tradesim_agents.cli import main\n"
    "with connecting_only_to(): main()",
]


@dataclass
class Request:
    method: str
    host: str  # the venue's host that the client addressed
    path: str
    query: str
    body: str
    headers: Any
    params: dict  # from the query and the body
    time_ms: int


class Reply(NamedTuple):
    body: Any  # text, or anything that JSON can hold
    status: int = 200
    headers: tuple = ()


class Refusal(Exception):
    """Raised to answer a request with an error."""

    def __init__(self, body, status, headers=()):
        self.reply = Reply(body, status, headers)


def text(number):
    """Return a number as the decimal text that venues send."""
    return format(Decimal(str(number)).normalize(), "f")


def signature(payload):
    return hmac.new(SECRET.encode(), payload.encode(), hashlib.sha256).hexdigest()


def route(method, *paths, signed=False):
    """Mark a venue's method as what answers these paths. A path that ends in * takes the rest as an argument."""

    def mark(function):
        function.routes = [(method, path, signed) for path in paths]
        return function

    return mark


class Venue:
    """A venue that serves the given bars. Use it in a `with` block, and give its `url` to the client.

    Args:
        bars: A DataFrame of timestamp, symbol, open, high, low, close and volume. It may also have funding_rate, which
            is paid at the bar's time, and dividend, capital_gain and split, which take effect at its open.
        now: The time on the clock. By default the last bar has been closed for a day.
        every: The bars' length, if it is not the shortest step between them.
        lot: The step of an order's size. `listings[symbol]` holds this and other rules for each symbol.
    """

    zone = None
    default_lot = "0.001"
    default_min_notional = 5.0
    default_fee_bps = 5.0

    def __init__(
        self, bars, *, now=None, every=None, cash=100_000.0, fee_bps=None, slippage_bps=0.0, lot=None,
        min_notional=None, seed=0,
    ):  # fmt: skip
        times = pd.to_datetime(bars["timestamp"], utc=True)
        step = pd.Timedelta(every) if every else times.drop_duplicates().sort_values().diff().min()
        self.length_ms = DAY_MS if step > pd.Timedelta("22h") else step // pd.Timedelta("1ms")
        self._start = times.max() + step + pd.Timedelta("1D") if now is None else now
        self._terms = (cash, self.default_fee_bps if fee_bps is None else fee_bps, slippage_bps)
        self._rules = (lot or self.default_lot, self.default_min_notional if min_notional is None else min_notional)
        self.clock = Clock(to_ms(self._start))
        self.listings = {}
        self.list_bars(bars)
        self.on_request = None  # called with each request, before it is answered
        self.bugs = []  # exceptions in the server itself, which fail the test at the end
        self._lock = threading.Lock()
        marked = (getattr(self, name) for name in dir(type(self)) if hasattr(getattr(type(self), name), "routes"))
        self._routes = {(method, path): (answer, signed) for answer in marked for method, path, signed in answer.routes}
        self.reset(seed)

    def list_bars(self, bars):
        """List the symbols of these bars, in place of any earlier bars of theirs."""
        for symbol, own in bars.groupby("symbol", observed=True):
            self.listings[symbol] = Listing(own, self.clock, self.length_ms, self.zone, *self._rules)

    def reset(self, seed=0, now=None):
        """Start again with a new account and no faults, so that one server and one client can serve many runs."""
        self.clock.set(self._start if now is None else now)
        self.clock.waits.clear()
        self.account = Account(self.listings, self.clock, *self._terms)
        self.faults = Faults(seed)
        self.requests = []
        self._on_their_way = []  # (when it arrives, request)
        self.throttled_until_ms = 0

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.venue = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        if self.bugs:
            raise self.bugs[0]

    def answer(self, request):
        """Return the reply to a request. None drops the connection, and "hang" leaves it open and silent."""
        if self.on_request:
            self.on_request(request)
        with self._lock:
            self.requests.append(request)
            self._deliver_late_requests()
            fault = self.faults.draw(BEFORE, request)
            if request.time_ms < self.throttled_until_ms:
                fault = "ban"
                self.faults.seen["ban"] += 1
            if fault == "lost_request":
                return None
            if fault:
                return self.fault_reply(fault)
            if delay_ms := self.faults.delay_ms("late_request", request):
                self._on_their_way.append((self.clock.ms + delay_ms, request))
                return None
            try:
                self.account.settle()
                reply = self._dispatch(request)
            except Refusal as refusal:
                return refusal.reply
            fault = self.faults.draw(AFTER, request)
            if fault in ("lost_reply", "hang"):
                return None if fault == "lost_reply" else fault
            return self.fault_reply(fault) if fault else reply

    def _deliver_late_requests(self):
        for arrival_ms, request in list(self._on_their_way):
            if arrival_ms <= self.clock.ms:
                self._on_their_way.remove((arrival_ms, request))
                with suppress(Refusal):
                    self.account.settle()
                    self._dispatch(request)

    def _dispatch(self, request):
        parent, _, last = request.path.rpartition("/")
        arguments = []
        found = self._routes.get((request.method, request.path))
        if found is None:
            arguments = [unquote(last)]
            found = self._routes.get((request.method, f"{parent}/*"))
        if found is None:
            raise Refusal(f"<html><body>Not found: {request.path}</body></html>", 404)
        answer, signed = found
        if signed:
            self.authenticate(request)
        reply = answer(request, *arguments)
        return reply if isinstance(reply, Reply) else Reply(self.wrap(reply))

    def authenticate(self, request):
        """Raise a Refusal unless a request has the right key, signature and time."""

    def wrap(self, result):
        """Return the body of a reply that succeeded."""
        return result

    def fault_reply(self, fault):
        statuses = {"outage": 503, "throttle": 429, "ban": 418, "blocked": 451, "redirect": 307, "web_page": 200}
        status = statuses.get(fault, 504)
        headers = {
            "throttle": (("Retry-After", self.faults.retry_after_s),),
            "redirect": (("Location", f"{self.url}/elsewhere"),),
        }
        return Reply(f"<html><body>{HTTPStatus(status).phrase}</body></html>", status, headers.get(fault, ()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client has gone.
            super().handle()

    def do_GET(self):
        venue = self.server.venue
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        params = dict(parse_qsl(query)) | (json.loads(body) if body.startswith("{") else dict(parse_qsl(body)))
        host = self.headers.get("X-Forwarded-Host", "")
        try:
            reply = venue.answer(Request(self.command, host, path, query, body, self.headers, params, venue.clock.ms))
        except Exception as bug:
            venue.bugs.append(bug)
            reply = Reply(repr(bug), 400)
        if reply == "hang":
            self.rfile.read(1)
        if not isinstance(reply, Reply):
            self.close_connection = True
            return

        is_text = isinstance(reply.body, str)
        content = (reply.body if is_text else json.dumps(reply.body, separators=(",", ":"))).encode()
        lines = [
            f"HTTP/1.1 {reply.status} {HTTPStatus(reply.status).phrase}",
            f"Date: {formatdate(venue.clock.time(), usegmt=True)}",
            f"Content-Type: {'text/html' if is_text else 'application/json'}",
            f"Content-Length: {len(content)}",
            *(f"{name}: {value}" for name, value in reply.headers),
        ]
        self.wfile.write("\r\n".join([*lines, "", ""]).encode() + content)

    do_POST = do_DELETE = do_PATCH = do_GET

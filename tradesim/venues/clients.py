"""Makes each library's client, with a timeout, with no hidden retries, and tied to the hosts of one mode.

With `url`, a client still addresses the venue's own hosts, and those are checked. Its session then sends each request
to `url` instead.
"""

import logging
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from tradesim.errors import InputError, suggest
from tradesim.venues.clock import Clock
from tradesim.venues.extras import import_extra
from tradesim.venues.keys import Keys
from tradesim.venues.routing import DEFAULT_TIMEOUT_S, Route, routed

# Options for `ccxt_client`, with which Binance and Bybit load only their perpetuals that settle in a stablecoin.
PERPETUALS_ONLY = {"defaultType": "swap", "defaultSubType": "linear", "fetchMarkets": {"types": ["linear"]}}

ALPACA_DATA_HOST = "data.alpaca.markets"
ALPACA_DEMO_HOST = "paper-api.alpaca.markets"
ALPACA_REAL_HOST = "api.alpaca.markets"


def ccxt_client(
    exchange: str,
    *,
    url: str | None = None,
    keys: Keys | None = None,
    demo: bool = False,
    options: dict[str, Any] | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    clock: Clock = time,
) -> Any:
    """Return ccxt's client for an exchange. With `demo`, it can reach only the hosts of the demo accounts."""
    ccxt = import_extra("ccxt")
    if exchange not in ccxt.exchanges:
        hint = suggest(exchange.lower().replace("yfinance", "yahoo"), ["yahoo", "alpaca", *ccxt.exchanges])
        raise InputError(f"There is no source {exchange!r}.{hint} Give yahoo, alpaca, or an exchange's id in ccxt.")

    silent = logging.Logger("ccxt")  # At the DEBUG level, ccxt logs each request's keys.
    silent.disabled = True
    config: dict[str, Any] = {
        "logger": silent,
        "options": {**(options or {}), "maxRetriesOnFailure": 0},
        "milliseconds": lambda: int(1000 * clock.time()),
    }
    if keys is not None:
        # With keys, ccxt would also ask for the wallet's currencies, which needs permissions that trading does not.
        config |= {"apiKey": keys.key, "secret": keys.secret, "has": {"fetchCurrencies": False}}
    client = getattr(ccxt, exchange)(config)

    hosts = set(_hosts(client, client.urls["api"]))
    if demo:
        client.enable_demo_trading(True)
        hosts = set(_hosts(client, client.urls["api"])) - hosts
    routed(client.session, Route(hosts.__contains__, url), timeout_s)

    def throttle(cost: float | None = None) -> None:
        interval_ms = client.rateLimit * (1 if cost is None else cost)
        wait_ms = interval_ms - (client.milliseconds() - client.lastRestRequestTimestamp)
        if wait_ms > 0:
            clock.sleep(min(wait_ms, interval_ms) / 1000)

    client.throttle = throttle  # ccxt's own waits by the system's clock
    return client


def _hosts(client: Any, urls: Any) -> Iterator[str]:
    """Yield the host of every URL in one of ccxt's nested tables of them."""
    if isinstance(urls, str):
        yield urlsplit(client.implode_hostname(urls)).hostname or ""
    elif isinstance(urls, dict):
        for nested in urls.values():
            yield from _hosts(client, nested)


def alpaca_trading_client(
    keys: Keys, *, demo: bool, url: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
) -> Any:
    """Return alpaca-py's `TradingClient`, which gives plain dicts. With `demo`, it can reach only paper accounts."""
    client = import_extra("alpaca.trading.client").TradingClient(keys.key, keys.secret, paper=demo, raw_data=True)
    return _tie_alpaca_client(client, ALPACA_DEMO_HOST if demo else ALPACA_REAL_HOST, url, timeout_s)


def alpaca_data_client(keys: Keys, *, url: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S) -> Any:
    """Return alpaca-py's `StockHistoricalDataClient`, which gives plain dicts."""
    client = import_extra("alpaca.data.historical").StockHistoricalDataClient(keys.key, keys.secret, raw_data=True)
    return _tie_alpaca_client(client, ALPACA_DATA_HOST, url, timeout_s)


def _tie_alpaca_client(client: Any, host: str, url: str | None, timeout_s: float) -> Any:
    """Return an alpaca-py client that reaches one host, times out, and sends each request once.

    The library has no public setting for any of these. By default it sends an order again after a 504.
    """
    client._retry = 0
    routed(client._session, Route(host.__eq__, url), timeout_s)
    return client


def yahoo_session(*, url: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S) -> Any:
    """Return a session for yfinance. It uses curl, as yfinance does, since Yahoo refuses other HTTP clients."""
    import_extra("yfinance")
    from curl_cffi import requests

    route = Route(lambda host: host.endswith(".yahoo.com"), url)
    # In Europe, Yahoo redirects to a page that asks for consent to its cookie.
    session = routed(requests.Session(impersonate="chrome"), route, timeout_s, browses=True)
    if route.is_local:
        session.proxies = {"all": ""}  # curl reads the environment's proxy itself
    send = session.request

    def request(method: str, url: str, **options: Any) -> Any:
        response = send(method, url, **options)
        is_refused = response.status_code in (418, 429, 451) or response.status_code >= 500
        if is_refused and "/finance/chart/" in url:
            response.raise_for_status()  # yfinance would ask again at once, whatever Retry-After says.
        return response

    session.request = request
    return session

"""The libraries' clients, as tradesim makes them, against the loopback venues."""

import logging
import socket
import sys
import time
import traceback
from urllib.parse import urlsplit

import pytest

from tests.support.bars import bars_of
from tests.support.network import OutsideContact, connecting_only_to, is_this_machine
from tests.support.venues import KEY, SECRET, Alpaca, Binance, Bybit, Yahoo
from tradesim.errors import InputError
from tradesim.venues import (
    PERPETUALS_ONLY,
    Keys,
    VenueError,
    alpaca_trading_client,
    ccxt_client,
    import_extra,
    keys_from_environment,
    retrying,
    venue_errors,
)
from tradesim.venues.clients import yahoo_session
from tradesim.venues.routing import Route

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BTC = "BTC/USDT:USDT"
KEYS = Keys(KEY, SECRET)
COIN = bars_of(100, 110, 120, 130, every="h", start="2024-03-01", symbol=BTC, funding_rate=[0, 0, 0.001, 0])
STOCK = bars_of(100, 110, 55, 56, start="2024-03-04", symbol="AAA", split=[1, 1, 2, 1])
EXCHANGES = {"binance": Binance, "bybit": Bybit}


@pytest.fixture(params=EXCHANGES)
def exchange(request):
    with EXCHANGES[request.param](COIN, now="2024-03-01 01:00:05", fee_bps=10, slippage_bps=100) as venue:
        yield venue


@pytest.fixture
def alpaca():
    with Alpaca(STOCK, now="2024-03-04 22:00") as venue:
        yield venue


def connect(venue, **options):
    options = {"keys": KEYS, "clock": venue.clock, "options": PERPETUALS_ONLY} | options
    return ccxt_client(venue.name, url=venue.url, **options)


def alpaca_order(units, **fields):
    from alpaca.trading.requests import MarketOrderRequest

    side = "buy" if units > 0 else "sell"
    return MarketOrderRequest(symbol="AAA", qty=abs(units), side=side, time_in_force="day", **fields)


def failure_of(call, *arguments, **options):
    with pytest.raises(VenueError) as caught, venue_errors("the venue"):
        call(*arguments, **options)
    return caught.value


def wait_for_fault(venue):
    """Wait until the venue has acted on a request, which on a busy machine may be after the client has given up."""
    for _ in range(6000):
        if venue.faults.seen:
            return
        time.sleep(0.01)


def test_an_exchange_fills_at_the_open_with_its_costs_and_charges_funding(exchange):
    client = connect(exchange)
    placed = client.create_order(BTC, "market", "buy", 2, params={"clientOrderId": "first"})
    order = client.fetch_order(placed["id"], BTC, {"acknowledged": True})
    assert (order["status"], order["filled"], order["clientOrderId"]) == ("closed", 2, "first")
    assert order["average"] == pytest.approx(111.1)
    (trade,) = client.fetch_my_trades(BTC)
    assert trade["fee"]["cost"] == pytest.approx(0.2222)

    exchange.clock.advance(3600)
    (position,) = client.fetch_positions([BTC])
    assert (position["contracts"], position["side"]) == (2, "long")
    assert position["unrealizedPnl"] == pytest.approx(17.8)
    (payment,) = client.fetch_funding_history(BTC)
    assert abs(payment["amount"]) == pytest.approx(0.24)
    assert client.fetch_balance()["USDT"]["total"] == pytest.approx(100_000, abs=18)
    assert exchange.account.equity() == pytest.approx(100_000 + 17.8 - 0.2222 - 0.24)
    assert client.fetch_ticker(BTC)["last"] == 120


@pytest.mark.parametrize("fault", ["lost_reply", "error_after_success", "unknown_outcome", "hang"])
def test_ccxt_sends_an_order_once_whatever_happens(exchange, fault):
    client = connect(
        exchange, options=PERPETUALS_ONLY | {"maxRetriesOnFailure": 2}, timeout_s=0.2 if fault == "hang" else 20
    )
    retrying("venue", lambda: client.fetch_balance(), exchange.clock)
    exchange.faults.script(fault, method="POST", times=9)
    failure_of(client.create_order, BTC, "market", "buy", 1)
    wait_for_fault(exchange)
    assert exchange.account.positions[BTC] == 1


@pytest.mark.parametrize(("fault", "status"), [("error_after_success", 504), ("lost_reply", None), ("hang", None)])
def test_alpaca_sends_an_order_once_and_times_out(alpaca, fault, status):
    client = alpaca_trading_client(KEYS, demo=True, url=alpaca.url, timeout_s=0.5 if fault == "hang" else 20)
    alpaca.faults.script(fault, times=9)
    assert failure_of(client.submit_order, alpaca_order(1)).status == status
    wait_for_fault(alpaca)
    assert len(alpaca.account.orders) == 1


def test_alpaca_fills_at_the_next_open_and_allows_no_flip(alpaca):
    client = alpaca_trading_client(KEYS, demo=True, url=alpaca.url)
    assert not client.get_clock()["is_open"]
    client.submit_order(alpaca_order(3, client_order_id="first"))
    assert client.get_order_by_client_id("first")["status"] == "new"
    alpaca.clock.set("2024-03-06 15:00")
    assert client.get_order_by_client_id("first")["filled_avg_price"] == "110"
    assert [position["qty"] for position in client.get_all_positions()] == ["6"]
    assert float(client.get_account()["equity"]) == 100_000
    refusal = failure_of(client.submit_order, alpaca_order(-7))
    assert (refusal.status, refusal.code, refusal.is_transient) == (403, "40310000", False)


def test_a_clock_that_is_ahead_is_refused_until_the_venues_time_is_used(exchange):
    client = connect(exchange, clock=exchange.clock.skewed(1.5))
    assert failure_of(client.fetch_positions, [BTC]).code in ("-1021", "10002")
    client.load_time_difference()
    assert client.fetch_balance()["USDT"]["total"] == 100_000


def test_a_demo_client_cannot_address_the_real_host(exchange):
    client = connect(exchange, demo=True)
    client.fetch_balance()
    assert all("demo" in request.host for request in exchange.requests)
    sent = len(exchange.requests)
    client.enable_demo_trading(False)
    with pytest.raises(InputError, match="was not sent"), venue_errors("the venue"):
        client.create_order(BTC, "market", "buy", 1)
    assert len(exchange.requests) == sent


@pytest.mark.parametrize(("demo", "host"), [(True, "paper-api.alpaca.markets"), (False, "api.alpaca.markets")])
def test_an_alpaca_client_addresses_the_host_of_its_mode_only(alpaca, demo, host):
    client = alpaca_trading_client(KEYS, demo=demo, url=alpaca.url)
    client.get_account()
    with pytest.raises(InputError, match="was not sent"):
        client.get("/account", base_url=alpaca.url)
    assert [request.host for request in alpaca.requests] == [host]


@pytest.mark.parametrize(("fault", "status"), [("redirect", 307), ("web_page", 200)])
def test_a_redirect_or_a_web_page_is_an_error_and_not_an_empty_account(exchange, fault, status):
    client = connect(exchange)
    client.fetch_balance()
    exchange.faults.script(fault)
    assert failure_of(client.fetch_balance).status == status
    assert not any("elsewhere" in request.path for request in exchange.requests)


@pytest.mark.parametrize("fault", ["lost_request", "outage", None])
def test_no_key_or_signature_reaches_a_log_or_an_error(exchange, fault, caplog):
    caplog.set_level(logging.DEBUG)
    client = connect(exchange, keys=KEYS if fault else Keys(KEY, "a-wrong-secret"))
    client.load_markets()
    if fault:
        exchange.faults.script(fault)
    error = failure_of(client.fetch_balance)
    shown = caplog.text + "".join(traceback.format_exception(error)) + repr(KEYS)
    last = exchange.requests[-1]
    signature = last.params.get("signature") or last.headers["X-BAPI-SIGN"]
    assert "urllib3" in caplog.text
    assert not any(secret in shown for secret in (KEY, SECRET, signature))
    assert error.__context__ is None


def test_keys_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("BYBIT_API_KEY", f" {KEY}\r\n")
    monkeypatch.delenv("BYBIT_API_SECRET", raising=False)
    with pytest.raises(InputError, match="Set BYBIT_API_SECRET in"):
        keys_from_environment("bybit")
    monkeypatch.setenv("BYBIT_API_SECRET", f"“{SECRET}”")
    with pytest.raises(InputError, match="BYBIT_API_SECRET holds a character"):
        keys_from_environment("bybit")
    monkeypatch.setenv("BYBIT_API_SECRET", SECRET)
    assert keys_from_environment("bybit") == KEYS


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:8000", "a web address"),
        ("http://127.0.0.1:port", "a web address"),
        ("http://me:password@127.0.0.1", "no user name"),
        ("http://proxy.invalid", "not encrypted"),
    ],
)
def test_an_unsafe_url_is_refused_without_being_shown(url, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Route(bool, url)
    assert url not in str(caught.value).replace("http://127.0.0.1:8000", "")


@pytest.mark.parametrize(("module", "extra"), [("ccxt", "ccxt"), ("alpaca.data", "alpaca"), ("yfinance", "yahoo")])
def test_a_missing_library_names_its_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'pip install "tradesim-rl\[{extra}\]"'):
        import_extra(module)


def test_the_tests_guard_stops_both_sockets_and_curl():
    assert is_this_machine("127.0.0.1")
    assert not is_this_machine("venue.invalid")
    with Yahoo(STOCK) as venue:
        session = yahoo_session(url=venue.url)
        crumb = "https://query2.finance.yahoo.com/v1/test/getcrumb"
        assert session.get(crumb).text == "crumb"
        with connecting_only_to(lambda host: False):
            with pytest.raises(OutsideContact):
                session.get(crumb)
            with pytest.raises(OutsideContact), socket.socket() as plain:
                plain.connect(("127.0.0.1", urlsplit(venue.url).port))
        assert len(venue.requests) == 1

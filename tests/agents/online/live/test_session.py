"""`tradesim live` as a whole: its modes, its refusals, its registry, halting, crashes and keys."""

import json
import logging
import shutil
import signal
import subprocess
import traceback
from pathlib import Path

import pytest

import tradesim
from tests.support.commands import in_process
from tests.support.live import (
    FIRST_LIVE_BAR,
    SERVERS,
    close,
    flat_bars,
    live,
    open_bar,
    positions,
    scripted,
    sent,
    trade_bars,
    venue_for,
)
from tests.support.paper import assert_same_registry, online, scripted_bars
from tests.support.venues import ENVIRONMENT, GUARDED_SCRIPT, KEY, SECRET
from tests.support.venues.server import Reply
from tradesim.errors import InputError
from tradesim_agents.online.live import session
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.records import read_live
from tradesim_agents.online.live.types import Mode

pytestmark = pytest.mark.slow
PROJECT = Path(tradesim.__file__).parents[1]
COIN = "AAA/USDT:USDT"
LONG = scripted(1)
TRADING_HOSTS = {
    "alpaca": {Mode.DEMO: "paper-api.alpaca.markets", Mode.REAL: "api.alpaca.markets"},
    "binance": {Mode.DEMO: "demo-fapi.binance.com", Mode.REAL: "fapi.binance.com"},
    "bybit": {Mode.DEMO: "api-demo.bybit.com", Mode.REAL: "api.bybit.com"},
}


@pytest.fixture
def venue():
    with venue_for("bybit", flat_bars("bybit"), fee_bps=0) as venue:
        yield venue


def start(venue, folder, *arguments, **options):
    with live(venue, LONG, folder, *arguments, **options) as follower:
        trade_bars(follower, venue, 1)


@pytest.mark.parametrize("name", SERVERS)
def test_only_real_money_reaches_the_real_account(name, tmp_path):
    with venue_for(name, flat_bars(name)) as venue:
        for mode in Mode:
            venue.reset(now=venue.clock.now)
            start(venue, tmp_path / mode, mode=mode, max_capital=1000)
            assert read_live(tmp_path / mode).orders["filled"].tolist() == [10]
            assert sent(venue) == ([] if mode == Mode.DRY else [10])
            with_keys = {request.host for request in venue.requests if KEY in str(request.headers)}
            expected = {TRADING_HOSTS[name][mode]} if mode != Mode.DRY else set()
            if name == "alpaca":
                expected = {"data.alpaca.markets", TRADING_HOSTS[name][Mode.DEMO if mode == Mode.DRY else mode]}
            assert with_keys == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"broker": "kraken"}, "does not support 'kraken'"),
        ({"mode": Mode.REAL}, "needs --max-capital"),
        ({"mode": Mode.REAL, "max_capital": float("nan")}, "above 0"),
        ({"mode": Mode.REAL, "max_capital": float("inf")}, "above 0"),
        ({"max_order": 0}, "above 0"),
        ({"mode": Mode.DEMO, "url": "https://venue.invalid"}, "must be on this machine"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        LiveOptions(**{"broker": "bybit"} | options)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"limit_bps": 0}, "limit_bps"),
        ({"stop_loss": 0.1}, "stop_loss"),
        ({f"per_symbol.{COIN}.stop_atr": 2}, "stop_atr"),
        ({"sizing": "units"}, "sizing = units"),
        ({"symbol": None}, "Give the symbols"),
        ({"symbol": "AAA"}, "does not trade AAA"),
        ({"cash": 200_000}, "lower --max-capital"),
    ],
)
def test_what_cannot_be_traded_is_refused_and_leaves_no_registry(given, cause, venue, folder):
    with pytest.raises(InputError, match=cause):
        start(venue, folder, given)
    assert not folder.exists()
    assert sent(venue) == []


@pytest.mark.parametrize(
    ("policy", "error", "cause"),
    [
        (None, InputError, "To start one, give --policy"),
        (Path("momentum"), InputError, "write it as a strategy"),
        (tradesim.Strategy(lambda bars: bars.no_such_column), AttributeError, "no_such_column"),
    ],
)
def test_a_policy_that_is_missing_or_fails_is_an_error_and_leaves_no_registry(policy, error, cause, venue, folder):
    with pytest.raises(error, match=cause), live(venue, policy, folder):
        pass
    assert not folder.exists()


def test_a_position_that_the_user_already_has_is_traded_only_if_adopted(venue, folder):
    venue.account.hold(COIN, 30)
    with pytest.raises(InputError, match="already holds 30"):
        start(venue, folder)
    start(venue, folder, adopt=True)
    assert sent(venue) == [70]
    assert read_live(folder).account["equity"] == pytest.approx(10_000)


def test_a_registry_keeps_its_broker_mode_and_symbols_and_has_one_runner(venue, folder):
    with live(venue, LONG, folder) as follower:
        trade_bars(follower, venue, 1)
        with pytest.raises(InputError, match="Another process"):
            start(venue, folder)
    with pytest.raises(InputError, match=r"not on bybit \(--real-money"):
        start(venue, folder, mode=Mode.REAL, max_capital=100)
    with pytest.raises(InputError, match=f"trades {COIN}"):
        start(venue, folder, {"symbol": "BBB/USDT:USDT"})
    with pytest.raises(InputError, match="Go on with `tradesim live`"):
        online(scripted_bars([100]), LONG, folder)
    venue.name = "binance"
    with pytest.raises(InputError, match="not on binance"):
        start(venue, folder)
    venue.name = "bybit"
    (folder / "orders.sqlite").unlink()
    with pytest.raises(InputError, match="lost its orders"):
        start(venue, folder)
    assert len(sent(venue)) == 1


@pytest.mark.parametrize(
    "stored",
    sorted(path for path in PROJECT.glob("tests/releases/0.*/**/registry.sqlite") if "live-registry" not in path.parts),
    ids=lambda path: "-".join(path.parts[-4:-1]),
)
def test_a_released_paper_registry_is_refused_and_left_as_it_was(stored, venue, folder):
    shutil.copytree(stored.parent, folder)
    copy = shutil.copytree(stored.parent, folder.with_name("copy"))
    with pytest.raises(InputError, match="has traded on paper"), live(venue, None, folder):
        pass
    with pytest.raises(InputError, match="not a registry of `tradesim live`"):
        session.halt(folder)
    assert_same_registry(folder, copy, ("formats", "ledger", "fills", "versions", "state"))


def test_halting_closing_and_resuming_beside_a_runner_and_without_one(venue, folder):
    with live(venue, scripted(1, 0.5), folder, {"fee_bps": 0}) as follower:
        trade_bars(follower, venue, 1)
        assert "halted" in in_process(f"registry halt --registry {folder}")
        trade_bars(follower, venue, 2)
        assert sent(venue) == [100]

        venue.faults.script("lost_reply", "order", "POST")
        assert close(venue, folder)["positions"] == {}
        trade_bars(follower, venue, 2)
        assert sent(venue) == [100, -100]

        in_process(f"registry resume --registry {folder}")
        trade_bars(follower, venue, 2)
        assert positions(venue) == {COIN: 50}
    close(venue, folder)
    with live(venue, scripted(1, 0.5), folder) as follower:
        trade_bars(follower, venue, 2)
    assert positions(venue) == {}


def test_closing_says_so_if_it_fails_and_the_runner_closes_at_the_open(folder):
    with venue_for("alpaca", flat_bars("alpaca")) as venue, live(venue, LONG, folder) as follower:
        trade_bars(follower, venue, 1)
        venue.account.can_trade = False
        with pytest.raises(InputError, match="holds 100 of AAA"):
            close(venue, folder)
        venue.account.can_trade = True
        venue.clock.advance(8 * 3600)
        with pytest.raises(InputError, match="market is closed"):
            close(venue, folder)
        open_bar(venue, venue.row + 1)
        trade_bars(follower, venue, 1)
        assert positions(venue) == {}


def test_closing_cancels_an_open_order_even_while_the_market_is_closed(folder):
    with venue_for("alpaca", flat_bars("alpaca")) as venue:
        venue.faults.script("stuck_order", "order", "POST")
        with live(venue, LONG, folder) as follower:
            follower.step()
        assert venue.account.open_orders()
        venue.clock.advance(8 * 3600)
        assert close(venue, folder)["pending_orders"] == venue.account.open_orders() == []


def test_a_run_that_stops_cancels_its_open_order(venue, folder):
    venue.faults.script("stuck_order", "order", "POST")
    options = LiveOptions("bybit", Mode.DEMO, venue.url, every="1h", history_bars=100)
    summary = session.run(options, {"symbol": COIN, "idle_seconds": 5}, LONG, folder, clock=venue.clock)
    assert sent(venue) == [100]
    assert summary["account"]["pending_orders"] == venue.account.open_orders() == []


def test_a_run_obeys_a_throttle_and_stops_at_its_end(folder):
    bars = flat_bars("binance")
    bars["timestamp"] = bars["timestamp"][0] + (bars["timestamp"] - bars["timestamp"][0]) / 60
    with venue_for("binance", bars, fee_bps=0) as venue:
        venue.faults.script("throttle", "order", "POST")
        venue.faults.script("throttle", "klines", after=2)
        options = LiveOptions("binance", Mode.DEMO, venue.url, every="1m", history_bars=100)
        given = {"symbol": COIN, "fee_bps": 0, "end": bars["timestamp"][FIRST_LIVE_BAR + 1]}
        orders = []
        summary = session.run(options, given, scripted(1, -1, 0.5), folder, on_order=orders.append, clock=venue.clock)
        assert sent(venue) == [100, -100, -100, 100, 50]
        assert venue.faults.seen == {"throttle": 2}
    assert [order.status for order in orders] == ["refused", *["done"] * 5]
    assert summary["account"]["positions"] == {COIN: 50}
    json.dumps(summary, allow_nan=False)


def report_environment(bars):
    variables = " ".join(f"${name}" for name in ENVIRONMENT)
    child = subprocess.run(["sh", "-c", f'echo "{variables}"'], capture_output=True, text=True, check=True)
    logging.getLogger("strategy").debug("A child process sees %s", child.stdout)
    return bars["close"] * 0 + 1


@pytest.mark.parametrize("name", SERVERS)
def test_a_marker_key_is_found_nowhere_after_a_failing_run_at_debug_level(name, folder, caplog, capfd, monkeypatch):
    for variable in ENVIRONMENT:
        if not variable.startswith("APCA" if name == "alpaca" else name.upper()):
            monkeypatch.delenv(variable)
    caplog.set_level(logging.DEBUG)
    with venue_for(name, flat_bars(name)) as venue:
        for fault in ("lost_reply", "outage", "web_page"):
            venue.faults.script(fault, "order")

        def echo_the_keys(request):  # as a careless proxy or venue might
            if sum(earlier.method == "POST" for earlier in venue.requests):
                venue.fault_reply = lambda fault: echo(request)
                venue.faults.script("blocked", "order", after=2)

        def echo(request):
            status = 451 if venue.faults.seen["blocked"] else 502
            return Reply(f"{request.headers} {request.query} {request.body} {SECRET}", status)

        venue.on_request = echo_the_keys
        options = LiveOptions(name, Mode.DEMO, venue.url, every="1d" if name == "alpaca" else "1h", history_bars=100)
        given = {"symbol": list(venue.listings)}
        with pytest.warns() as notices, pytest.raises(InputError, match="451") as failure:
            session.run(options, given, tradesim.Strategy(report_environment), folder, clock=venue.clock)

    report = traceback.TracebackException.from_exception(failure.value, capture_locals=True)
    texts = [caplog.text, *capfd.readouterr(), *(str(notice.message) for notice in notices), str(failure.value)]
    texts += report.format()
    texts += [path.read_bytes().decode(errors="ignore") for path in folder.rglob("*") if path.is_file()]
    assert "A child process sees" in caplog.text
    assert "urllib3" in caplog.text
    assert "[hidden]" in str(failure.value)
    assert not [text for text in texts if KEY in text or SECRET in text]


def test_a_process_that_is_killed_as_its_order_arrives_does_not_send_it_again(venue, folder, tmp_path):
    (tmp_path / "rule.py").write_text("def long(bars):\n    return bars['close'] * 0 + 1\n")
    line = f"live --broker bybit --symbol {COIN} --every 1h --policy {tmp_path / 'rule.py'}:long --registry {folder}"
    line += f" --demo --url {venue.url} --history 100 --idle-seconds 3"
    venue.clock.run()
    with subprocess.Popen([*GUARDED_SCRIPT, *line.split()], cwd=PROJECT, stderr=subprocess.PIPE, text=True) as process:
        venue.on_request = lambda request: request.method == "POST" and process.kill()
        _, errors = process.communicate(timeout=600)
    assert process.returncode == -signal.SIGKILL, errors
    assert read_live(folder).orders["status"].tolist() == ["unknown"]

    (printed,) = map(json.loads, in_process(line).splitlines())
    assert (printed["status"], printed["filled"]) == ("done", 100)
    assert sent(venue) == [100]


def test_the_account_is_announced_only_once_it_has_passed_the_checks(venue, folder, tmp_path, capsys):
    (tmp_path / "rule.py").write_text("def long(bars):\n    return bars['close'] * 0 + 1\n")
    line = f"live --broker bybit --every 1h --policy {tmp_path / 'rule.py'}:long --registry {folder}"
    line += f" --url {venue.url} --history 100 --idle-seconds 1 --max-capital 500"
    with pytest.raises(InputError, match="Give the symbols"):
        in_process(line)
    assert "Dry run" not in capsys.readouterr().err
    in_process(f"{line} --symbol {COIN}")
    assert "Dry run at bybit: 500.00, from a capital of 500.00. Open positions: none." in capsys.readouterr().err
    assert "Trading is halted. " in in_process(f"registry halt --close --registry {folder} --url {venue.url}")

"""The cap, the limits on losses and the command that closes everything hold while other things go wrong."""

import pandas as pd
import pytest

import tradesim
from tests.support.live import (
    FIRST_LIVE_BAR,
    SERVERS,
    SYMBOLS,
    close,
    flat_bars,
    live,
    open_bar,
    positions,
    scripted,
    sent,
    settle,
    trade_bars,
    venue_for,
)
from tests.support.venues.server import Refusal, Reply
from tradesim.errors import InputError, Notice
from tradesim_agents.online.live import session
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.records import read_live
from tradesim_agents.online.live.types import Halt, Mode

pytestmark = pytest.mark.slow
FREE = {"fee_bps": 0}
COIN, OTHER_COIN, _ = SYMBOLS["bybit"]


def answer_with(venue, path, answer):
    """Have `answer` reply to the requests for a path, given the request and the venue's own way of replying."""
    usual, signed = venue._routes["GET", path]
    venue._routes["GET", path] = (lambda request: answer(request, usual), signed)


def test_a_position_that_is_bought_long_after_it_was_sized_keeps_within_the_cap(folder):
    bars = flat_bars("bybit", opens=[100, 125, 160, 200])
    with (
        venue_for("bybit", bars, fee_bps=0) as venue,
        live(venue, scripted(1), folder, FREE, max_capital=1000) as follower,
    ):
        session.halt(folder)
        trade_bars(follower, venue, 4)
        session.resume(folder)
        trade_bars(follower, venue, 2)
        assert sent(venue) == [5]


def test_an_order_that_cannot_be_looked_up_does_not_keep_another_symbol_from_being_closed(folder):
    def refuse_one(request, usual):
        if request.params["symbol"] == "BBBUSDT":
            raise venue.unknown_symbol()
        return usual(request)

    with venue_for("bybit", flat_bars("bybit", 2)) as venue, live(venue, scripted(1), folder) as follower:
        answer_with(venue, "/v5/order/realtime", refuse_one)
        settle(follower, venue, steps=3)
        assert positions(venue).keys() == {COIN, OTHER_COIN}
        follower.desk.records.set_halt(Halt.CLOSE)
        settle(follower, venue, steps=2)
        assert positions(venue).keys() == {OTHER_COIN}


def _outage(request, usual):
    raise Refusal("Service Unavailable", 503)


@pytest.mark.parametrize("answer", [_outage, lambda *_: {"trades": {}}], ids=["data is down", "no trade today"])
def test_a_stock_is_closed_without_a_price(answer, folder):
    with venue_for("alpaca", flat_bars("alpaca")) as venue, live(venue, scripted(1), folder) as follower:
        trade_bars(follower, venue, 1)
        answer_with(venue, "/v2/stocks/trades/latest", answer)
        close(venue, folder)
        assert positions(venue) == {}


def test_closing_outlasts_an_outage_as_it_connects(folder):
    with venue_for("bybit", flat_bars("bybit")) as venue, live(venue, scripted(1), folder) as follower:
        trade_bars(follower, venue, 1)
        venue.faults.script("outage", times=3)
        close(venue, folder)
        assert positions(venue) == {}


@pytest.mark.parametrize("split", [2.0, 0.1])
def test_a_split_that_cannot_be_read_yet_is_neither_a_loss_nor_a_peak(split, folder):
    bars = flat_bars("alpaca", opens=[100, 100 / split]).assign(split=1.0)
    bars.loc[FIRST_LIVE_BAR + 1, "split"] = split
    with (
        venue_for("alpaca", bars) as venue,
        live(venue, scripted(1), folder, FREE | {"max_drawdown": 0.2}) as follower,
    ):
        trade_bars(follower, venue, 1)
        open_bar(venue, venue.row + 1)
        venue.faults.at_random("corporate-actions", outage=1.0)
        settle(follower, venue, steps=3)
        venue.faults.clear()
        trade_bars(follower, venue, 2)
        assert sent(venue) == [100]
    account = read_live(folder).account
    assert (account["stop"], account["peak"], account["equity"]) == (None, 10_000, 10_000)


def test_nothing_is_adopted_between_a_split_and_the_open(folder):
    bars = flat_bars("alpaca", opens=[100, 50]).assign(split=1.0)
    bars.loc[FIRST_LIVE_BAR + 1, "split"] = 2.0
    with venue_for("alpaca", bars) as venue:
        with live(venue, scripted(1), folder, FREE) as follower:
            trade_bars(follower, venue, 1)
        open_bar(venue, venue.row + 1)
        venue.clock.advance(-3600)
        with pytest.raises(InputError, match="has just been split"), live(venue, scripted(1), folder, adopt=True):
            pass
        venue.clock.advance(3600)
        with live(venue, scripted(1), folder, adopt=True) as follower:
            assert settle(follower, venue)
    assert read_live(folder).account["holdings"]["AAA"]["units"] == 200


@pytest.mark.parametrize("name", SERVERS)
def test_a_reply_of_an_unforeseen_shape_is_asked_for_again_and_does_not_end_the_run(name, folder):
    with venue_for(name, flat_bars(name), fee_bps=0) as venue, live(venue, scripted(1), folder, FREE) as follower:
        spoiled = set()

        def spoil_the_first(request, usual):
            if request.path in spoiled:
                return usual(request)
            spoiled.add(request.path)
            return Reply(venue.wrap({"unforeseen": 1}))

        for method, path in list(venue._routes):
            if method == "GET" and "*" not in path:
                answer_with(venue, path, spoil_the_first)
        trade_bars(follower, venue, 1)
        assert sent(venue) == [100]
        assert len(spoiled) >= 5


def test_setting_the_machines_clock_back_does_not_pause_the_checks(folder):
    with venue_for("bybit", flat_bars("bybit")) as venue:

        class ClockThatIsSetBack:
            offset = 0

            def time(self):
                return venue.clock.time() - self.offset

            def sleep(self, seconds):
                if venue.account.orders:
                    self.offset = 3600
                venue.clock.sleep(seconds)

        options = LiveOptions("bybit", Mode.DEMO, venue.url, every="1h", history_bars=100)
        given = {"symbol": COIN, "idle_seconds": 200}
        session.run(options, given, scripted(1), folder, clock=ClockThatIsSetBack())
        times_ms = pd.Series([request.time_ms for request in venue.requests] + [venue.clock.ms])
    assert times_ms.diff().max() <= 61_000


def test_purchases_that_wait_for_a_sale_which_cannot_be_made_are_reported(folder):
    def swap(bars):
        wide = bars.pivot(index="timestamp", columns="symbol", values="close") * 0
        wide.iloc[:FIRST_LIVE_BAR, 0] = wide.iloc[FIRST_LIVE_BAR:, 1] = 1
        return wide

    with (
        venue_for("bybit", flat_bars("bybit", 2), fee_bps=0) as venue,
        live(venue, tradesim.Strategy(swap), folder, FREE | {"portfolio": True}) as follower,
    ):
        trade_bars(follower, venue, 1)
        venue.account.hold(COIN, 1)
        open_bar(venue, venue.row + 1)
        with pytest.warns(Notice, match=f"Nothing is bought until {COIN} has been sold"):
            trade_bars(follower, venue, 1)
        assert sent(venue) == [100]


def test_bars_that_would_always_come_too_late_to_trade_are_refused(folder):
    times = pd.date_range("2024-03-04 14:30", periods=80, freq="5min", tz="UTC")
    with venue_for("alpaca", flat_bars("alpaca").assign(timestamp=times)) as venue:
        with pytest.raises(InputError, match="--feed iex"), live(venue, scripted(1), folder, every="5m"):
            pass
        with live(venue, scripted(1), folder, FREE, every="5m", feed="iex") as follower:
            trade_bars(follower, venue, 1)
        assert sent(venue) == [100]


@pytest.mark.parametrize("name", ["binance", "bybit"])
def test_a_symbol_that_is_delisted_in_mid_run_does_not_stop_the_others(name, folder):
    def refuse_one(request, usual):
        if request.params["symbol"] == "BBBUSDT":
            raise venue.unknown_symbol()
        return usual(request)

    bars = flat_bars(name, 2, opens=[101])
    policy = tradesim.Strategy(lambda bars: 1.0 * (bars["close"] == 100))
    with venue_for(name, bars) as venue, live(venue, policy, folder) as follower:
        trade_bars(follower, venue, 1)
        answer_with(venue, "/fapi/v1/klines" if name == "binance" else "/v5/market/kline", refuse_one)
        open_bar(venue, venue.row + 1)
        with pytest.warns(Notice, match="may have been delisted"):
            trade_bars(follower, venue, 1)
        assert positions(venue).keys() == {OTHER_COIN}


def test_a_restart_without_the_limits_keeps_them(folder):
    with venue_for("bybit", flat_bars("bybit")) as venue:
        limits = {"guard.daily_loss": 0.03, "max_drawdown": 0.2}
        for given, options in ((limits, {"max_capital": 2000, "max_order": 500}), ({}, {})):
            with live(venue, scripted(1), folder, given, **options):
                account = read_live(folder).account
            kept = [account[name] for name in ("max_capital", "max_order", "daily_loss", "max_drawdown")]
            assert kept == [2000, 500, 0.03, 0.2]


def test_a_run_reports_a_halt_and_closes_what_a_command_without_keys_could_not(folder):
    def halt_without_keys(order):  # The runner has taken them out of the environment.
        if order.units > 0:
            with pytest.raises(InputError, match=r"Trading is halted, but .* needs your API keys"):
                session.halt(folder, True, venue.url, venue.clock)

    with venue_for("bybit", flat_bars("bybit")) as venue:
        options = LiveOptions("bybit", Mode.DEMO, venue.url, every="1h", history_bars=100)
        given = {"symbol": COIN, "idle_seconds": 100}
        with pytest.warns(Notice, match="trading was halted, and the positions are to be closed"):
            session.run(options, given, scripted(1), folder, on_order=halt_without_keys, clock=venue.clock)
        assert len(sent(venue)) == 2
        assert positions(venue) == {}

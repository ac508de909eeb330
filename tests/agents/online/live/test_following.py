"""The real account follows the book: its fills are a backtest's, and it trades only the latest decision."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.live import (
    FIRST_LIVE_BAR,
    SERVERS,
    fills_beside_backtest,
    flat_bars,
    live,
    market_bars,
    momentum_policy,
    open_bar,
    positions,
    reversal,
    scripted,
    sent,
    settle,
    trade_bars,
    venue_for,
)
from tradesim.errors import Notice
from tradesim_agents.online import manage
from tradesim_agents.online.live.records import read_live

pytestmark = pytest.mark.slow
LIVE_BARS = 12
HOUR_NS = 3600 * 10**9


def assert_fills_of_backtest(venue, bars, policy, lot, **settings):
    fills = fills_beside_backtest(venue, bars, policy, lot, **settings)
    assert fills["backtest"].count() >= 4
    assert fills["real"].sub(fills["backtest"], fill_value=0).abs().max() <= lot * (1 + 1e-9)
    return fills


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize("portfolio", [False, True])
def test_live_fills_are_the_backtests_within_a_lot(name, portfolio, folder, tmp_path):
    bars = market_bars(name, FIRST_LIVE_BAR + LIVE_BARS + 1, symbols=3 if portfolio else 1)
    lot = 1.0 if name == "alpaca" else 0.1
    settings = {"fee_bps": 0.0 if name == "alpaca" else 5.0, "slippage_bps": 2.0, "cash": 50_000.0}
    if portfolio:
        policy = tradesim.Strategy(reversal, cuts=0)
        settings |= {"portfolio": True, "max_weight": 0.5}
    else:
        policy = momentum_policy(tmp_path / "policy", 24 * HOUR_NS if name == "alpaca" else HOUR_NS)
    with venue_for(name, bars, fee_bps=settings["fee_bps"], slippage_bps=2, lot=lot) as venue:
        with live(venue, policy, folder, settings | {"lot_size": lot}) as follower:
            trade_bars(follower, venue, LIVE_BARS)
        fills = assert_fills_of_backtest(venue, bars, policy, lot, **settings)

        if not portfolio:  # It holds through most bars, and so must the real account.
            assert fills.notna().all(axis=None)
            assert len(fills) < LIVE_BARS
        records = read_live(folder)
        assert len(records.targets) == LIVE_BARS * len(venue.listings)
        assert records.orders["filled"].tolist() == [float(fill.units) for fill in venue.account.fills]
        assert records.account["equity"] == pytest.approx(venue.account.equity() - 50_000, abs=1e-6)


def test_the_real_account_follows_the_weights_after_a_portfolios_limits(folder):
    bars = market_bars("alpaca", FIRST_LIVE_BAR + 7)
    policy = tradesim.Strategy(reversal, cuts=0)
    limits = {"portfolio": True, "fee_bps": 0, "cash": 50_000, "max_net": 0.1, "max_turnover": 0.3}
    with venue_for("alpaca", bars) as venue, live(venue, policy, folder, limits) as follower:
        trade_bars(follower, venue, 6)
        assert_fills_of_backtest(venue, bars, policy, 1.0, **limits)
        assert abs(sum(map(venue.account.value, venue.listings))) < 0.11 * 50_000  # The strategy asks for 0.6.


def test_each_symbols_own_account_is_followed_under_vol_target(folder, tmp_path):
    bars = market_bars("alpaca", FIRST_LIVE_BAR + 9, symbols=2)
    policy = momentum_policy(tmp_path / "policy", 24 * HOUR_NS, vol_target=0.1, max_leverage=1.5, fee_bps=0)
    with venue_for("alpaca", bars) as venue, live(venue, policy, folder) as follower:
        trade_bars(follower, venue, 8)
        assert_fills_of_backtest(venue, bars, policy, 1.0)


def test_a_split_and_a_dividend_cause_no_order_and_a_trade_on_their_day_is_sized_after_them(folder):
    bars = flat_bars("alpaca", opens=[100, 50, 49, 196]).assign(split=1.0, dividend=0.0)
    bars.loc[FIRST_LIVE_BAR + 1, "split"] = 2.0
    bars.loc[FIRST_LIVE_BAR + 2, "dividend"] = 1.0
    bars.loc[FIRST_LIVE_BAR + 3, "split"] = 0.25
    with venue_for("alpaca", bars) as venue, live(venue, scripted(1, 1, 1, 0.5), folder, {"fee_bps": 0}) as follower:
        trade_bars(follower, venue, 5)
        assert sent(venue) == [100, -25]
        assert positions(venue) == {"AAA": 25}
    payments = read_live(folder).payments
    assert payments[["kind", "amount", "units"]].to_numpy().tolist() == [
        ["split", 0, 100],
        ["dividend", 200, 0],
        ["split", 0, -150],
    ]
    assert read_live(folder).account["equity"] == pytest.approx(10_000)


def test_a_decision_at_the_close_waits_for_the_open_and_is_sized_there(folder):
    with venue_for("alpaca", flat_bars("alpaca", opens=[125])) as venue:
        venue.clock.advance(-8 * 3600)
        with live(venue, scripted(1), folder) as follower:
            assert settle(follower, venue)
            assert sent(venue) == []
            open_bar(venue, FIRST_LIVE_BAR)
            assert settle(follower, venue)
        assert sent(venue) == [80]


def test_yesterdays_price_is_not_used_at_the_open_and_a_portfolio_waits_for_every_symbols(folder):
    policy = tradesim.Strategy(lambda bars: bars["close"] * 0 + 0.5)
    with venue_for("alpaca", flat_bars("alpaca", 2)) as venue:
        latest_trades, signed = venue._routes["GET", "/v2/stocks/trades/latest"]
        first_trade_ms = venue.clock.ms + 5000

        def late_to_open(request):
            reply = latest_trades(request)
            if venue.clock.ms < first_trade_ms:
                reply["trades"]["BBB"] |= {"t": "2024-03-07T20:59:59Z", "p": 80.0}
            return reply

        venue._routes["GET", "/v2/stocks/trades/latest"] = (late_to_open, signed)
        with live(venue, policy, folder, {"portfolio": True, "fee_bps": 0}) as follower:
            for _ in range(4):
                venue.clock.sleep(follower.step())
        assert sent(venue) == [50, 50]
        assert venue.account.orders[0].created_ms >= first_trade_ms


def test_a_portfolios_stopped_symbol_is_kept_and_the_others_go_on_after_ten_bars(folder):
    bars = market_bars("alpaca", FIRST_LIVE_BAR + 14)
    bars = bars[(bars["symbol"] != "CCC") | (bars["timestamp"] <= bars["timestamp"][FIRST_LIVE_BAR])]
    policy = tradesim.Strategy(reversal)
    with venue_for("alpaca", bars) as venue, live(venue, policy, folder, {"portfolio": True}) as follower:
        trade_bars(follower, venue, 1)
        held = positions(venue)
        open_bar(venue, FIRST_LIVE_BAR + 5)
        with pytest.warns(Notice, match="CCC are stale"):
            trade_bars(follower, venue, 1)
        assert positions(venue) == held
        open_bar(venue, FIRST_LIVE_BAR + 12)
        trade_bars(follower, venue, 1)
        assert positions(venue) != held
        assert positions(venue)["CCC"] == held["CCC"]


def test_intraday_stock_bars_are_followed_over_a_night(folder):
    days = pd.bdate_range("2024-03-04", periods=7, tz="America/New_York")  # The clocks change on the 10th.
    times = pd.DatetimeIndex([day + pd.Timedelta(minutes=570 + 30 * bar) for day in days for bar in range(13)])
    bars = market_bars("alpaca", len(times), symbols=1).assign(timestamp=times.tz_convert("UTC"))
    policy = tradesim.Strategy(lambda bars: np.sign(bars["close"].diff()), cuts=0)
    with (
        venue_for("alpaca", bars) as venue,
        live(venue, policy, folder, {"fee_bps": 0}, every="30m", feed="iex") as follower,
    ):
        trade_bars(follower, venue, 11)
        assert_fills_of_backtest(venue, bars, policy, 1.0, fee_bps=0)


def test_catching_up_sends_only_the_latest_decisions_order(folder):
    strategy = scripted(1, -1, 1, -1, 0.5)
    with venue_for("bybit", flat_bars("bybit"), fee_bps=0) as venue:
        with live(venue, strategy, folder, {"fee_bps": 0}) as follower:
            trade_bars(follower, venue, 1)
        open_bar(venue, FIRST_LIVE_BAR + 6)  # The book last traded two bars ago.
        with live(venue, strategy, folder) as follower:
            trade_bars(follower, venue, 2)
        assert sent(venue) == [100, -50]


def test_stale_bars_stop_the_policys_orders_until_new_ones_come(folder):
    bars = flat_bars("bybit")
    with venue_for("bybit", bars.drop(index=FIRST_LIVE_BAR)) as venue, live(venue, scripted(1), folder) as follower:
        # The decision was made in time, but its order was not sent before the next bar was due.
        venue.clock.set(bars["timestamp"][FIRST_LIVE_BAR + 1] + pd.Timedelta("2min"))
        with pytest.warns(Notice, match="stale"):
            assert settle(follower, venue)
        assert sent(venue) == []
        venue.clock.advance(3600)
        assert settle(follower, venue)
        assert len(sent(venue)) == 1


def test_a_price_far_from_the_close_is_not_traded_until_a_bar_confirms_it(folder):
    with (
        venue_for("bybit", flat_bars("bybit", opens=[10, 100])) as venue,
        live(venue, scripted(1), folder) as follower,
    ):
        with pytest.warns(Notice, match="far from its close"):
            trade_bars(follower, venue, 1)
        assert sent(venue) == []


def test_the_cap_bounds_the_positions_even_after_profits_and_a_lower_cap_acts_at_once(folder):
    strategy = scripted(50, 0.999)  # The first is a percentage, given by mistake.
    with venue_for("bybit", flat_bars("bybit", opens=[100, 110]), fee_bps=0, lot=0.1) as venue:
        with live(venue, strategy, folder, {"fee_bps": 0}, max_capital=2000) as follower:
            trade_bars(follower, venue, 2)
        with live(venue, strategy, folder, max_capital=1000) as follower:
            trade_bars(follower, venue, 1)
        assert np.cumsum(sent(venue)) == pytest.approx([20, 18.1, 9.0])


def test_a_loss_in_the_real_account_alone_stops_it_for_the_day(folder):
    settings = {"guard.daily_loss": 0.02, "fee_bps": 0}
    with (
        venue_for("bybit", flat_bars("bybit"), slippage_bps=300, fee_bps=0) as venue,
        live(venue, scripted(1), folder, settings) as follower,
    ):
        with pytest.warns(Notice, match="passes daily_loss"):
            trade_bars(follower, venue, 2)  # The bars open at 22:00 and 23:00.
        assert sent(venue) == [100, -100]
        venue.account.slippage_bps = 0
        open_bar(venue, venue.row + 1)
        trade_bars(follower, venue, 1)
        assert positions(venue) == {"AAA/USDT:USDT": 94}  # which is what the money that is left can buy
    assert read_live(folder).orders["reason"].tolist() == ["policy", "daily_loss", "policy"]


def test_a_drawdown_in_the_venues_own_figure_stops_the_account_for_good_even_without_bars(folder):
    with (
        venue_for("bybit", flat_bars("bybit"), cash=10_000, fee_bps=0) as venue,
        live(venue, scripted(1), folder, {"max_drawdown": 0.1}) as follower,
    ):
        trade_bars(follower, venue, 1)
        venue.account.cash -= 1500
        venue.faults.at_random("kline", outage=1.0)
        open_bar(venue, venue.row + 1)
        settle(follower, venue, steps=4)
        assert positions(venue) == {}
        venue.faults.clear()
        venue.account.cash += 1500
        open_bar(venue, venue.row + 3)
        trade_bars(follower, venue, 1)
        assert positions(venue) == {}


def test_stages_and_rollbacks_move_the_real_position(folder, tmp_path):
    bars = flat_bars("bybit", opens=[101.0, 102.0, 103.0, 104.0, 105.0])
    bars[["open", "high", "low", "close"]] += np.sin(np.arange(len(bars)))[:, None] / 100
    learning = {"frozen": False, "retrain.every_bars": 10**9}
    with venue_for("bybit", bars) as venue:

        def weight_after_a_bar(policy=None):
            open_bar(venue, venue.row + 1)
            with live(venue, policy, folder, learning) as follower:
                trade_bars(follower, venue, 1)
            return venue.account.value("AAA/USDT:USDT") / 10_000

        assert weight_after_a_bar(momentum_policy(tmp_path / "long")) == pytest.approx(1, abs=0.05)
        manage.promote(folder, str(momentum_policy(tmp_path / "short", side=-1)), "20%", "")
        weight = weight_after_a_bar()
        short_share = manage.list_versions(folder)["holders"]["v2"]
        assert short_share > 0.05
        assert weight == pytest.approx(1 - 2 * short_share, abs=0.05)
        manage.rollback(folder, None, "")
        assert weight_after_a_bar() == pytest.approx(1, abs=0.05)
        manage.rollback(folder, None, "")
        assert weight_after_a_bar() == 0


def test_orders_go_on_while_a_policy_is_retrained_and_tested(folder, tmp_path):
    learning = {"frozen": False, "retrain.every_bars": 12, "retrain.steps": 2048, "gate.bars": 10}
    policy = momentum_policy(tmp_path / "policy")
    with venue_for("bybit", market_bars("bybit", 330, symbols=1)) as venue:
        open_bar(venue, 300)
        with live(venue, policy, folder, learning, history_bars=300) as follower:
            retraining = follower.runner.retraining
            trade_bars(follower, venue, 15)
            assert retraining.background.has_started
            orders_before = len(sent(venue))
            trade_bars(follower, venue, 10)
            assert len(sent(venue)) > orders_before

            retraining.wait([])
            trade_bars(follower, venue, 2)
            outcomes = {event["kind"] for event in follower.runner.registry.events()}
    assert outcomes & {"passed", "rejected"}

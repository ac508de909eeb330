"""Fetching from exchanges through ccxt."""

import json

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.commands import in_process
from tests.support.venues import Alpaca, Binance, Bybit
from tests.support.venues.fetching import BTC, assert_holds, coin_bars, fetch, record, source_for, stock_bars, stored
from tests.support.venues.server import route
from tradesim.errors import InputError
from tradesim.venues import VenueError, ccxt_client

pytestmark = [pytest.mark.filterwarnings("ignore::tradesim.Notice"), pytest.mark.slow]
both = pytest.mark.parametrize("exchange", [Binance, Bybit])


def candle_requests(venue):
    return [request for request in venue.requests if "kline" in request.path]


@both
def test_50000_bars_come_whole_through_short_pages_an_outage_throttling_and_a_forming_candle(exchange, tmp_path):
    bars = coin_bars(50_001)
    with exchange(bars, now=bars["timestamp"].iloc[-1] + pd.Timedelta("5min")) as venue:
        venue.faults.at_random(short_page=0.4, throttle=0.03, lost_reply=0.01)
        venue.faults.script("outage", "kline", after=20, times=5)
        venue.faults.script("empty_page", "kline", after=9)
        venue.faults.script("empty_page", "funding", after=9)
        summary, _ = fetch(venue, tmp_path)
    seen = venue.faults.seen
    assert (seen["outage"], seen["empty_page"], seen["ban"]) == (5, 2, 0)
    assert seen["short_page"] > 20
    assert seen["throttle"] > 2
    assert (summary[BTC]["bars"], summary[BTC]["gaps"]) == (50_000, 0)
    assert_holds(tmp_path, bars[:-1])


@both
def test_a_bar_is_final_by_the_venues_clock_and_only_a_moment_after_its_close(exchange):
    bars = coin_bars(30)
    with exchange(bars, now="2020-01-01 10:00:00.2") as venue:
        source = source_for(venue, "1h")
        since = pd.Timestamp("2020-01-01 07:00:01", tz="UTC")
        assert list(source.final_bars(BTC, since)["close"]) == list(bars["close"][8:9])
        venue.clock.advance(5)
        final = source.final_bars(BTC, since)
        assert source.final_bars(BTC, venue.clock.now).empty
    pd.testing.assert_frame_equal(final, bars[8:10].reset_index(drop=True)[final.columns], check_dtype=False)


@both
def test_empty_pages_before_a_listing_and_in_a_gap_are_not_the_end_and_are_reported(exchange, tmp_path):
    bars = coin_bars(3000, start="2020-06-01").drop(range(400, 2600))
    with exchange(bars, now=bars["timestamp"].iloc[-1] + pd.Timedelta("90min")) as venue:
        _, notices = fetch(venue, tmp_path)
    assert_holds(tmp_path, bars)
    assert "starts at 2020-06-01 00:00 UTC, later than asked" in notices
    assert "a gap, between 2020-06-17 15:00 UTC and 2020-09-17 08:00 UTC" in notices
    assert "ends at" not in notices
    assert record(tmp_path, BTC)["longest_gaps"] == [
        {"after": "2020-06-17T15:00:00+00:00", "until": "2020-09-17T08:00:00+00:00"}
    ]


def test_an_exchange_that_keeps_only_720_bars_gives_those_and_the_older_ones_stay(tmp_path):
    bars = coin_bars(3000)
    with Binance(bars, now=bars["timestamp"][1000] + pd.Timedelta("1min")) as venue:
        venue.listings[BTC].kept_bars = 720
        summary, notices = fetch(venue, tmp_path, start="2012-01-01")
        assert summary[BTC]["bars"] == 719
        assert "later than asked" in notices
        assert len(candle_requests(venue)) < 10
        venue.clock.set("2020-06-01")
        summary, notices = fetch(venue, tmp_path, start="2012-01-01")
    assert list(stored(tmp_path)["close"]) == [*bars["close"][281:1000], *bars["close"][-720:]]
    assert f"{BTC} has a gap" in notices
    assert "It may be delisted" in notices


@both
def test_funding_is_summed_into_bars_though_its_interval_changes(exchange, tmp_path):
    bars = coin_bars(40).assign(timestamp=pd.date_range("2020-01-01", periods=40, tz="UTC"))
    hours = [*range(0, 240, 8), *range(240, 480, 4), *range(480, 960)]
    with exchange(bars.drop(30)) as venue:
        first_ms = venue.listings[BTC].times[0]
        venue.listings[BTC].funding = [(first_ms + 3_600_000 * hour, 0.0001) for hour in hours]
        fetch(venue, tmp_path, every="1d")
    payments = [3] * 10 + [6] * 10 + [24] * 10 + [48] + [24] * 8
    np.testing.assert_allclose(stored(tmp_path)["funding_rate"], 0.0001 * np.array(payments))


def test_missing_funding_is_reported_and_a_rate_paid_in_every_bar_is_read_as_it_is(tmp_path):
    bars = coin_bars(200).assign(funding_rate=[np.nan] * 100 + [0.0000125] * 100)
    with Bybit(bars) as venue:
        _, notices = fetch(venue, tmp_path)
    assert f"lists no funding for {BTC} between 2020-01-01 00:00 UTC and 2020-01-05 04:00 UTC" in notices
    assert tradesim.load_bars(tmp_path)["funding_rate"].sum() == pytest.approx(0.00125)


@pytest.mark.parametrize(("vendor", "every"), [(Bybit, "1h"), (Alpaca, "1d")])
def test_paper_trading_reads_a_fetched_folder_as_a_backtest_does(vendor, every, tmp_path):
    coins = [coin_bars(120, symbol).assign(funding_rate=0.0000125) for symbol in (BTC, "ETH/USDT:USDT")]
    stocks = [stock_bars(120, dividends={"2024-05-01": 0.4}), stock_bars(120, "BBB", splits={"2024-05-15": 3})]
    out = tmp_path / "bars"
    with vendor(pd.concat(coins if vendor is Bybit else stocks)) as venue:
        fetch(venue, out, every=every)
    (tmp_path / "rule.py").write_text("def hold(bars):\n    return bars['close'] * 0 + 1\n")
    options = f"{out} --policy {tmp_path}/rule.py:hold --start {stored(out)['timestamp'][70].isoformat()}"
    in_process(f"backtest {options} --out {tmp_path}/backtest")
    decisions = map(json.loads, in_process(f"online {options} --frozen --registry {tmp_path}/paper").splitlines())
    paper = {decision["symbol"]: decision["equity"] for decision in decisions}
    backtest = (
        pd.read_parquet(tmp_path / "backtest" / "equity.parquet").groupby("symbol", observed=True)["equity"].last()
    )
    assert paper == pytest.approx(backtest.drop("(total)").to_dict())


def test_a_pair_has_no_funding_and_an_exchange_that_tells_no_time_is_timed_by_its_replies(tmp_path):
    class Spot(Binance):
        @route("GET", "/api/v3/exchangeInfo")
        def pairs(self, request):
            return {"symbols": [{"symbol": "BTCUSDT", "baseAsset": "BTC", "quoteAsset": "USDT", "status": "TRADING"}]}

        @route("GET", "/api/v3/klines")
        def spot_candles(self, request):
            return self.candles(request)

    bars = coin_bars(50, "BTC/USDT").drop(columns="funding_rate")
    with Spot(bars, now="2020-01-02 00:30") as venue:
        client = ccxt_client("binance", url=venue.url, clock=venue.clock.skewed(7200))
        client.has["fetchTime"] = False
        fetch(venue, tmp_path, client=client)
    assert_holds(tmp_path, bars[:24])


def test_a_symbol_that_is_refused_does_not_stop_the_others(tmp_path):
    ether = coin_bars(50, "ETH/USDT:USDT")
    with Bybit(pd.concat([coin_bars(50), ether])) as venue:
        venue.on_request = lambda request: "kline" in request.path and venue.listings.pop(BTC, None)
        with pytest.raises(InputError, match=f"1 of 2 .* {BTC}: bybit answered with an error"):
            fetch(venue, tmp_path)
    assert_holds(tmp_path, ether)


def test_bybits_timeout_is_waited_out_though_it_comes_with_http_200(tmp_path):
    bars = coin_bars(50)
    with Bybit(bars) as venue:
        venue.faults.script("unknown_outcome", "kline", times=2)
        fetch(venue, tmp_path)
    assert_holds(tmp_path, bars)


def test_retry_after_is_obeyed(tmp_path):
    with Binance(coin_bars(50)) as venue:
        venue.faults.retry_after_s = 90
        venue.faults.script("throttle", "kline")
        summary, notices = fetch(venue, tmp_path)
    first, second, *_ = candle_requests(venue)
    assert second.time_ms - first.time_ms >= 90_000
    assert "Trying again in 90 seconds" in notices
    assert summary[BTC]["bars"] == 50


@pytest.mark.parametrize(("fault", "cause"), [("ban", "banned this address"), ("blocked", "not serve this country")])
def test_a_ban_or_a_blocked_country_stops_at_once_and_keeps_what_came(fault, cause, tmp_path):
    bars = coin_bars(2000)
    with Binance(pd.concat([bars, coin_bars(10, "ETH/USDT:USDT")])) as venue:
        venue.faults.script(fault, "kline", after=2, times=99)
        with pytest.raises(VenueError, match=f"{cause}.*Run the same command again"):
            fetch(venue, tmp_path)
    assert venue.faults.seen[fault] == 1
    assert_holds(tmp_path, bars[:1000])


def test_a_long_outage_ends_in_an_error_and_an_impatient_source_asks_once(tmp_path):
    with Bybit(coin_bars(50)) as venue:
        venue.faults.script("outage", times=99)
        with pytest.raises(VenueError, match="bybit answered with HTTP 503: Service Unavailable"):
            source_for(venue, "1h", patient=False).now()
        assert len(venue.requests) == 1
        with pytest.raises(VenueError, match="HTTP 503"):
            fetch(venue, tmp_path)
        assert sum(venue.clock.waits) < 5  # It has never answered.
        venue.reset()
        venue.faults.script("outage", after=1, times=99)
        with pytest.raises(VenueError, match="HTTP 503"):
            fetch(venue, tmp_path)
    assert 120 < sum(venue.clock.waits) < 300


def test_an_unknown_symbol_does_not_stop_the_others_and_is_an_error(tmp_path):
    bars = coin_bars(50)
    with Binance(bars) as venue, pytest.raises(InputError, match=f"1 of 2 .* 'BTCUSDT'. Did you mean '{BTC}'"):
        fetch(venue, tmp_path, "BTCUSDT", BTC)
    assert_holds(tmp_path, bars)

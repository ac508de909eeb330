"""Fetching stocks, with their dividends and splits, from Yahoo and Alpaca."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.venues import Alpaca, Yahoo
from tests.support.venues.fetching import assert_holds, fetch, record, source_for, stock_bars, stored
from tradesim.errors import InputError
from tradesim.venues import VenueError

pytestmark = [pytest.mark.filterwarnings("ignore::tradesim.Notice"), pytest.mark.slow]
both = pytest.mark.parametrize("vendor", [Yahoo, Alpaca])
SINGLE_PRECISION = 2e-6
DAILY = {"every": "1d", "start": "2024-01-01"}


@both
def test_an_update_after_a_split_keeps_the_prices_as_traded_and_the_backtest_is_right(vendor, tmp_path):
    bars = stock_bars(160, splits={"2024-06-03": 4}, dividends={"2024-05-22": 0.8, "2024-07-10": 0.21})
    with vendor(bars, now="2024-05-25") as venue:
        fetch(venue, tmp_path, **DAILY)
        before = stored(tmp_path)
        venue.clock.set("2024-09-01")
        summary, _ = fetch(venue, tmp_path, **DAILY)
    assert (summary["AAA"]["added"], summary["AAA"]["revised"]) == (160 - len(before), 0)
    pd.testing.assert_frame_equal(stored(tmp_path)[: len(before)], before, check_exact=True)
    assert_holds(tmp_path, bars, SINGLE_PRECISION)

    result = tradesim.backtest(
        tmp_path, "buy-and-hold", start="2024-05-01", fee_bps=0, sizing="units", positions=(0, 1)
    )
    entry = bars.set_index("timestamp")["open"][result.fills["timestamp"].iloc[0]]
    profit = 4 * bars["close"].iloc[-1] - entry + 0.8 + 4 * 0.21
    equity = np.ravel(result.equity)
    assert equity[-1] - equity[0] == pytest.approx(profit, abs=1e-3)


@both
def test_hourly_bars_get_each_event_once_whenever_they_are_updated(vendor, tmp_path):
    bars = stock_bars(30, hourly=True, splits={"2024-01-24": 0.1}, dividends={"2024-01-10": 0.5})
    with vendor(bars) as venue:
        for now in ("2024-01-10 18:00", "2024-01-17 18:00", "2024-01-24 14:40", "2024-01-31 19:00", "2024-02-14"):
            venue.clock.set(now)
            summary, _ = fetch(venue, tmp_path, start="2024-01-01")
            assert (summary["AAA"]["revised"], summary["AAA"]["gaps"]) == (0, 0)
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


def test_a_fetched_split_counts_even_with_no_adjust_and_a_notice_says_so(tmp_path):
    with Alpaca(stock_bars(40, splits={"2024-02-01": 4})) as venue:
        fetch(venue, tmp_path, **DAILY)
    with pytest.warns(tradesim.Notice, match="still count, even with --no-adjust"):
        unadjusted = tradesim.backtest(tmp_path, "buy-and-hold", adjust=False)
    assert unadjusted.equity.equals(tradesim.backtest(tmp_path, "buy-and-hold").equity)


@pytest.mark.parametrize(("quirk", "every"), [("adjusts_intraday", "1h"), ("adjusts_daily", "1d")])
def test_prices_that_yahoo_has_not_adjusted_are_left_alone(quirk, every, tmp_path):
    bars = stock_bars(30, hourly=every == "1h", splits={"2024-01-16": 3, "2024-02-01": 2})
    with Yahoo(bars) as venue:
        setattr(venue, quirk, False)
        fetch(venue, tmp_path, every=every, start="2024-01-01")
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


def test_splits_after_the_end_of_the_range_are_undone_too(tmp_path):
    bars = stock_bars(60, splits={"2024-03-01": 7}, dividends={"2024-01-10": 0.7})
    with Yahoo(bars) as venue:
        fetch(venue, tmp_path, **DAILY, end="2024-01-31")
    assert_holds(tmp_path, bars[:22], SINGLE_PRECISION)


@pytest.mark.parametrize("rate", [0.05, 1.05])
def test_a_stock_dividend_is_a_small_split_however_alpaca_writes_it(rate, tmp_path):
    bars = stock_bars(10, splits={"2024-01-09": 1.05})
    reply = {"corporate_actions": {"stock_dividends": [{"symbol": "AAA", "ex_date": "2024-01-09", "rate": rate}]}}
    with Alpaca(bars) as venue:
        venue._routes["GET", "/v1/corporate-actions"] = (lambda request: reply, True)
        fetch(venue, tmp_path, **DAILY)
    assert_holds(tmp_path, bars)


def test_a_funds_capital_gain_is_paid_once(tmp_path):
    bars = stock_bars(20, dividends={"2024-01-10": 1.2})
    with Yahoo(bars.assign(capital_gain=[0] * 6 + [1, 0, 0.4] + [0] * 11)) as venue:
        fetch(venue, tmp_path, **DAILY)
    assert list(stored(tmp_path)["event_dividend"][6:9]) == [1.2, 0, 0.4]


def test_a_dividend_in_the_wrong_unit_is_refused_when_the_bars_are_traded(tmp_path):
    with Yahoo(stock_bars(100, dividends={"2024-03-05": 45})) as venue:
        fetch(venue, tmp_path, **DAILY)
    with pytest.raises(InputError, match="does not fit the price's gap"):
        tradesim.load_bars(tmp_path, adjust=True)


@pytest.mark.parametrize(
    ("vendor", "too_soon", "late_enough"), [(Yahoo, "21:10", "21:31"), (Alpaca, "23:00", "2024-01-11 01:16")]
)
def test_todays_bar_is_stored_only_once_the_day_is_over(vendor, too_soon, late_enough, tmp_path):
    bars = stock_bars(10)
    with vendor(bars) as venue:
        for now, count in (("17:00", 6), (too_soon, 6), (late_enough, 7)):
            venue.clock.set(now if "-" in now else f"2024-01-10 {now}")
            fetch(venue, tmp_path, **DAILY)
            assert_holds(tmp_path, bars[:count], SINGLE_PRECISION)


def test_dates_are_those_of_the_symbols_exchange(tmp_path):
    class Tokyo(Yahoo):
        zone = "Asia/Tokyo"

    bars = stock_bars(10, "7203.T")
    bars["timestamp"] = bars["timestamp"].dt.tz_localize(None).dt.tz_localize(Tokyo.zone)
    with Tokyo(bars) as venue:
        fetch(venue, tmp_path, every="1d", start="2024-01-03", end="2024-01-09")
    assert_holds(tmp_path, bars[1:6], SINGLE_PRECISION)
    assert tradesim.load_bars(tmp_path).attrs["timezone"] == Tokyo.zone


def test_yahoo_keeps_60_days_of_short_bars_and_the_user_is_told(tmp_path):
    days = stock_bars(100, splits={"2024-01-10": 2})
    bars = days.assign(timestamp=days["timestamp"] + pd.Timedelta("10h"))
    with Yahoo(bars, every="5min", now="2024-05-21") as venue:
        summary, notices = fetch(venue, tmp_path, every="5min", start="2024-01-01")
    assert "Yahoo keeps bars of 5min for only 60 days" in notices
    assert "later than asked" in notices
    assert_holds(tmp_path, bars[-summary["AAA"]["bars"] :], SINGLE_PRECISION)
    assert summary["AAA"]["first"].startswith("2024-03-22")


@pytest.mark.parametrize("update", ["2024-03-11", "2024-04-01"])
def test_an_event_in_a_stored_bar_that_yahoo_has_since_dropped_is_not_stored_again(update, tmp_path):
    days = stock_bars(70, splits={"2024-01-09": 2, "2024-01-25": 3}, dividends={"2024-01-10": 0.3, "2024-01-23": 0.6})
    bars = days.assign(timestamp=days["timestamp"] + pd.Timedelta("10h"))
    with Yahoo(bars, every="5min", now="2024-01-13") as venue:
        fetch(venue, tmp_path, every="5min", start="2024-01-01")
        venue.clock.set(update)
        summary, _ = fetch(venue, tmp_path, every="5min", start="2024-01-01")
    found = stored(tmp_path)
    shares = found["event_split"].cumprod()
    assert shares.iloc[-1] == 6
    assert (shares * found["event_dividend"]).sum() == pytest.approx(2 * 0.3 + 2 * 0.6, rel=SINGLE_PRECISION)
    assert summary["AAA"]["revised"] == 0


def test_yahoos_minutes_are_fetched_a_week_at_a_time(tmp_path):
    days = stock_bars(15, dividends={"2024-01-09": 0.3})
    bars = days.assign(timestamp=days["timestamp"] + pd.Timedelta("10h"))
    with Yahoo(bars, every="1min") as venue:
        fetch(venue, tmp_path, every="1min", start="2024-01-01")
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


@both
@pytest.mark.parametrize("fault", ["throttle", "outage"])
def test_a_429_or_a_5xx_is_waited_out_or_is_an_error_and_never_an_empty_table(vendor, fault, tmp_path):
    bars = stock_bars(10)
    path = "chart" if vendor is Yahoo else "bars"
    with vendor(bars) as venue:
        venue.faults.script(fault, path, times=11)
        with pytest.raises(VenueError, match="HTTP 429" if fault == "throttle" else "HTTP 503"):
            fetch(venue, tmp_path, **DAILY)
        assert not list(tmp_path.glob("*.parquet"))
        times_ms = [request.time_ms for request in venue.requests if path in request.path]
        assert np.diff(times_ms).min() >= (7000 if fault == "throttle" else 1000)
        fetch(venue, tmp_path, **DAILY)
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


@both
def test_no_bars_at_all_is_an_error(vendor, tmp_path):
    with vendor(stock_bars(10)) as venue:
        with pytest.raises(InputError, match="NONE"):
            fetch(venue, tmp_path, "NONE", **DAILY)
        with pytest.raises(InputError, match="no finished bars of AAA"):
            fetch(venue, tmp_path, every="1d", start="2020-01-01", end="2020-06-01")
    assert not list(tmp_path.glob("*.parquet"))


def test_a_delisted_symbol_keeps_its_file_and_the_list_is_known_to_hold_survivors(tmp_path):
    bars = pd.concat([stock_bars(10), stock_bars(10, "GONE")])
    with Yahoo(bars) as venue:
        _, notices = fetch(venue, tmp_path, **DAILY)
        assert "lacks those that failed" in notices
        del venue.listings["GONE"]
        _, notices = fetch(venue, tmp_path, "AAA", "GONE", **DAILY)
    assert "no longer lists GONE" in notices
    assert record(tmp_path, "GONE")["unlisted_since"] == venue.clock.now.isoformat()
    assert '"survivors_only": true' in (tmp_path / "_fetched.json").read_text()
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


@both
@pytest.mark.parametrize("listed", ["2024-01-02", "2024-06-03"])
def test_a_ticker_that_has_passed_to_another_company_leaves_the_file_alone(vendor, listed, tmp_path):
    bars = stock_bars(30)
    other = stock_bars(150, start=listed, splits={listed: 1.1})
    with vendor(bars) as venue:
        fetch(venue, tmp_path, **DAILY)
        venue.list_bars(other)
        venue.clock.set("2024-07-01")
        with pytest.raises(InputError, match="passed to another company"):
            fetch(venue, tmp_path, **DAILY)
    assert_holds(tmp_path, bars, SINGLE_PRECISION)


def test_alpacas_feed_is_recorded_and_feeds_are_not_mixed(tmp_path):
    with Alpaca(stock_bars(10)) as venue:
        _, notices = fetch(venue, tmp_path, **DAILY, feed="iex")
        assert "a few percent" in notices
        assert record(tmp_path, "AAA")["feed"] == "iex"
        assert set(stored(tmp_path)["volume"]) == {1000}
        with pytest.raises(InputError, match=r"holds bars of 1d from alpaca's iex feed, and cannot take .* sip feed"):
            fetch(venue, tmp_path, **DAILY)


@pytest.mark.parametrize(("has_subscription", "count"), [(False, 1), (True, 2)])
def test_the_sip_feed_is_15_minutes_late_without_a_subscription(has_subscription, count):
    with Alpaca(stock_bars(2, hourly=True), now="2024-01-02 16:31") as venue:
        venue.has_subscription = has_subscription
        assert len(source_for(venue, "1h").final_bars("AAA", pd.Timestamp("2024-01-01", tz="UTC"))) == count


def test_alpacas_short_pages_lose_no_bar_or_event_and_a_spin_off_is_reported(tmp_path):
    dividends = {str(day.date()): 0.01 for day in pd.bdate_range("2024-01-03", periods=39)}
    bars = stock_bars(40, hourly=True, dividends=dividends)
    dates = {"ex_date": "2024-01-17", "process_date": "2024-01-17"}
    with Alpaca(bars) as venue:
        venue.other_actions = {"spin_offs": [{"source_symbol": "AAA", "new_symbol": "BBB", **dates}]}
        venue.faults.at_random(short_page=0.9, empty_page=0.9)
        _, notices = fetch(venue, tmp_path, start="2024-01-01")
    assert venue.faults.seen["short_page"] > 1
    assert "AAA had a spin-off on 2024-01-17" in notices
    assert_holds(tmp_path, bars)


def test_a_single_missing_weekday_is_counted_apart_from_longer_gaps(tmp_path):
    dividend = {"symbol": "AAA", "rate": 0.4, "ex_date": "2024-01-31", "process_date": "2024-02-20"}
    with Alpaca(stock_bars(30).drop([9, 20, 21, 22])) as venue:
        venue.other_actions = {"cash_dividends": [dividend]}
        _, notices = fetch(venue, tmp_path, **DAILY)
    assert "a gap, between 2024-01-29 05:00 UTC and 2024-02-02 05:00 UTC" in notices
    assert record(tmp_path, "AAA")["single_weekdays_missing"] == 1
    assert stored(tmp_path).set_index("timestamp")["event_dividend"]["2024-02-02"] == 0.4


@both
def test_a_ticker_in_small_letters_is_stored_in_capitals(vendor, tmp_path):
    with vendor(stock_bars(5)) as venue:
        assert list(fetch(venue, tmp_path, "aaa", "AAA", **DAILY)[0]) == ["AAA"]


@pytest.mark.parametrize(("vendor", "given", "written"), [(Yahoo, "BRK.B", "BRK-B"), (Alpaca, "BRK-B", "BRK.B")])
def test_a_class_of_shares_in_another_vendors_spelling_gets_a_hint(vendor, given, written, tmp_path):
    with vendor(stock_bars(5, written)) as venue, pytest.raises(InputError, match=f"as in {written}"):
        fetch(venue, tmp_path, given, **DAILY)


def test_no_folder_is_made_under_the_name_of_a_file(tmp_path):
    with Yahoo(stock_bars(5)) as venue, pytest.raises(InputError, match="names a folder"):
        fetch(venue, tmp_path / "aaa.csv", **DAILY)
    assert not any(tmp_path.iterdir())

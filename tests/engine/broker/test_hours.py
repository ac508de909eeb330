import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support import commands
from tests.support.bars import WARM_UP, make_env, observations, random_bars, several
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.resample import resample

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
NEW_YORK = "America/New_York"
HOURS = {"session": "09:30-16:00", "timezone": NEW_YORK, "flat_overnight": True}


def half_hours(start, days, seed=0):
    return random_bars(48 * days, seed, 0.002, "30min", start)


def local(times, zone=NEW_YORK):
    return list(times.dt.tz_convert(zone).dt.strftime("%d %H:%M"))


def cut(bars, start="2023-11-24 18:00", end="2023-11-27"):
    """The day after Thanksgiving closes at 13:00 in New York."""
    return bars[~bars["timestamp"].between(pd.Timestamp(start, tz="UTC"), pd.Timestamp(end, tz="UTC"))]


def held(bars, portfolio=False, **settings):
    return tradesim.backtest(bars, {"asset": 1} if portfolio else "buy-and-hold", portfolio=portfolio, **settings)


@pytest.mark.parametrize("portfolio", [False, True])
@pytest.mark.parametrize(
    ("bars", "given", "entries", "exits"),
    [
        (half_hours("2024-03-09", 3), {}, ["09 09:30", "10 09:30", "11 09:30"], ["09 15:30", "10 15:30", "11 15:30"]),
        (cut(half_hours("2023-11-24", 4)), {}, ["24 09:30", "27 09:30"], ["24 12:30", "27 15:30"]),
        (
            half_hours("2023-11-22", 6),
            {"calendar": "XNYS", "session": None},
            ["22 09:30", "24 09:30", "27 09:30"],
            ["22 15:30", "24 12:30", "27 15:30"],
        ),
        (
            half_hours("2024-11-02 12:00", 2),
            {"session": "22:00-04:00"},
            ["02 22:00", "03 22:00"],
            ["03 03:30", "04 03:30"],
        ),
    ],
    ids=["summer time", "half day", "calendar", "midnight"],
)
def test_always_long_makes_one_trade_a_session(bars, given, entries, exits, portfolio):
    result = held(bars, portfolio, **HOURS | given, no_trade_band=0.1)
    trades, history = result.trades, result.history.dropna(subset="close")
    assert (local(trades["entry_time"]), local(trades["exit_time"])) == (entries, exits)
    assert set(trades["exit_reason"]) == {"session_end"}
    prices = bars.set_index("timestamp")
    growth = prices["close"][trades["exit_time"]].to_numpy() / prices["open"][trades["entry_time"]].to_numpy()
    assert result.equity.iloc[-1] == pytest.approx(10_000 * np.prod(growth * (1 - 5e-4) - 5e-4))
    inside = pd.IntervalIndex.from_arrays(trades["entry_time"], trades["exit_time"], "left")
    np.testing.assert_array_equal(history["units"] != 0, inside.get_indexer(history["timestamp"]) >= 0)
    assert list(result.equity[trades["exit_time"]]) == pytest.approx(list(10_000 + trades["pnl"].cumsum()))
    assert result.metrics["constant"]


def test_outside_the_session_orders_and_stops_wait():
    bars = half_hours("2024-01-08", 20)
    result = tradesim.backtest(bars, "random", stop_loss=0.002, session="09:30-16:00", timezone=NEW_YORK)
    clock = result.fills["timestamp"].dt.tz_convert(NEW_YORK).dt.strftime("%H:%M")
    assert (clock.min(), clock.max()) == ("09:30", "15:30")
    assert (result.history["units"][result.history["timestamp"].dt.hour == 3] != 0).any()


def test_no_observation_knows_that_the_bars_will_stop_early_unless_the_calendar_does():
    bars = half_hours("2023-11-21", 8)
    last = bars["timestamp"].searchsorted(pd.Timestamp("2023-11-24 17:30", tz="UTC")) - WARM_UP
    whole, early = (observations(each, **HOURS)[: last + 1] for each in (bars, cut(bars)))
    np.testing.assert_array_equal(whole, early)
    names = make_env(bars, **HOURS).unwrapped.observation_names
    left, position = names.index("session_left"), names.index("position")
    assert list(early[last, [left, position]]) == pytest.approx([3 / 6.5, 1])
    assert list(observations(cut(bars), calendar="XNYS", **HOURS)[last, [left, position]]) == [0, 0]


def test_a_leg_whose_last_bars_are_missing_is_not_held_overnight():
    bars = half_hours("2023-11-23", 5)
    both = several(A=bars, B=cut(half_hours("2023-11-23", 5, seed=1)))
    result = tradesim.backtest(both, {"A": 0.5, "B": 0.5}, portfolio=True, **HOURS)
    assert not result.weights[result.weights.index.hour < 14].to_numpy().any()
    profits = sum(symbol["profit"] for symbol in result.metrics["symbols"].values())
    assert profits == pytest.approx(result.equity.iloc[-1] - 10_000) == result.trades["pnl"].sum()


@pytest.mark.slow
def test_resampling_starts_at_the_sessions_open(tmp_path):
    bars = random_bars(2 * 1440, every="min")
    bars.assign(timestamp=bars["timestamp"].dt.tz_localize(None)).to_csv(tmp_path / "in.csv", index=False)
    hours = "--session", "09:15-15:30", "--timezone", "Asia/Kolkata"
    for every, stamps, minutes in (
        ("1h", [f"01 {hour:02}:15" for hour in range(9, 16)], 60),
        ("1d", ["01 00:00"], 375),
    ):
        commands.tradesim("data", "convert", "in.csv", f"{every}.parquet", "--resample", every, *hours, cwd=tmp_path)
        slower = tradesim.load_bars(tmp_path / f"{every}.parquet")
        assert local(slower["timestamp"], "Asia/Kolkata")[: len(slower) // 2] == stamps
        assert slower["volume"][0] == pytest.approx(bars["volume"][555 : 555 + minutes].sum())
        assert slower["close"].iloc[-1] == pytest.approx(bars["close"][1440 + 929])


def test_resampling_keeps_a_roll_and_a_dividend_that_came_outside_the_hours():
    bars = half_hours("2024-01-08", 2).assign(dividend=lambda bars: 2.0 * (bars.index == 50), contract=None)
    bars.loc[[0, 53], "contract"] = "H", "M"
    adjusted = tradesim.load_bars(bars, adjust=True, dividends_in_prices=False)
    slower = resample(adjusted, "1h", hours=HoursSettings(session="09:00-11:00"))
    assert list(slower["event_dividend"]) == pytest.approx([0, 0, adjusted["event_dividend"][50], 0])
    assert list(tradesim.backtest(slower).fills["reason"]) == ["order", "roll"]


def test_bars_that_straddle_the_open_are_not_resampled_to_it():
    with pytest.raises(tradesim.InputError, match="1h do not begin at the session's open"):
        resample(tradesim.load_bars(random_bars()), "1h", hours=HoursSettings(session="09:30-16:00"))


def test_a_portfolio_buys_its_weights_back_in_each_session():
    bars = cut(half_hours("2023-11-22", 7))
    once = tradesim.backtest(bars, "buy-and-hold", portfolio=True, **HOURS)
    assert list(once.equity) == pytest.approx(list(held(bars, **HOURS).equity))


LUNCHES = [{"session": "09:30-11:30,13:00-15:00"}, {"calendar": "XSHG"}, {"calendar": "XSHG", "session": "09:00-16:00"}]
SHANGHAI = "Asia/Shanghai"


def in_shanghai(days=5):
    """Round the clock, from Monday 8 January 2024."""
    return half_hours("2024-01-07 16:00", days)


def local_bars():
    bars = in_shanghai(2)
    return tradesim.load_bars(bars.assign(timestamp=bars["timestamp"].dt.tz_convert(SHANGHAI), volume=1.0))


def clocks(times):
    return sorted(set(times.dt.tz_convert(SHANGHAI).dt.strftime("%H:%M")))


@pytest.mark.parametrize("hours", LUNCHES)
def test_nothing_fills_in_a_break(hours):
    result = tradesim.backtest(in_shanghai(19), "random", stop_loss=0.002, timezone=SHANGHAI, **hours)
    assert clocks(result.fills["timestamp"]) == ["09:30", "10:00", "10:30", "11:00", "13:00", "13:30", "14:00", "14:30"]


@pytest.mark.parametrize("portfolio", [False, True])
@pytest.mark.parametrize("bars_at_lunch", [False, True])
@pytest.mark.parametrize("hours", LUNCHES[:2])
def test_a_break_is_not_the_night(hours, bars_at_lunch, portfolio):
    bars = in_shanghai()
    at_lunch = bars["timestamp"].dt.strftime("%H:%M").between("03:30", "04:30")
    bars = bars if bars_at_lunch else bars[~at_lunch]
    trades = held(bars, portfolio, flat_overnight=True, timezone=SHANGHAI, no_trade_band=0.1, **hours).trades
    assert local(trades["entry_time"], SHANGHAI)[-3:] == ["10 09:30", "11 09:30", "12 09:30"]
    assert clocks(trades["exit_time"]) == ["14:30"]


def test_a_session_that_ends_in_the_calendars_break_closes_before_it():
    hours = {"calendar": "XSHG", "session": "09:30-12:30", "flat_overnight": True}
    assert clocks(held(in_shanghai(), **hours).trades["exit_time"]) == ["11:00"]


def test_session_left_counts_down_to_the_days_close():
    bars, hours = in_shanghai(), {"calendar": "XSHG"}
    names = make_env(bars, **hours).unwrapped.observation_names
    wednesday = 2 * 48 - WARM_UP
    seen = observations(bars, **hours)[[wednesday + 22, wednesday + 24, wednesday + 26, wednesday + 29]]
    assert list(seen[:, names.index("in_session")]) == [1, 0, 1, 1]  # at 11:00, 12:00, 13:00 and 14:30
    assert list(seen[:, names.index("session_left")]) == pytest.approx([3.5 / 5.5, 2.5 / 5.5, 1.5 / 5.5, 0])


@pytest.mark.parametrize(
    ("hours", "every", "stamps", "half_hours_in_each"),
    [
        ({"session": "09:00-11:30,13:30-15:00"}, "1h", ["09:00", "10:00", "11:00", "13:30", "14:30"], [2, 2, 1, 2, 1]),
        ({"session": "09:00-11:30, 13:30-15:00"}, "8h", ["09:00", "13:30"], [5, 3]),
        ({"session": "09:00-11:30,13:30-15:00"}, "1d", ["00:00"], [8]),
        ({"session": "09:00-10:30,10:30-12:00"}, "1h", ["09:00", "10:00", "11:00"], [2, 2, 2]),
        ({"calendar": "XHKG"}, "2h", ["09:30", "11:30", "13:00", "15:00"], [4, 1, 4, 2]),
    ],
)
def test_resampling_restarts_after_a_break(hours, every, stamps, half_hours_in_each):
    bars = local_bars()
    slower = resample(bars, every, hours=HoursSettings(**hours))
    assert clocks(slower["timestamp"]) == stamps
    assert list(slower["volume"]) == 2 * half_hours_in_each


def test_a_night_range_counts_for_the_day_on_which_its_session_ends():
    bars = local_bars()
    days = resample(bars, "1d", hours=HoursSettings(session="21:00-01:00,09:00-11:30,13:30-15:00"))
    assert local(days["timestamp"], SHANGHAI) == ["08 00:00", "09 00:00", "10 00:00"]
    assert list(days["volume"]) == [2 + 8, 8 + 8, 6]


def test_bars_that_straddle_the_end_of_a_break_are_not_resampled_to_it():
    with pytest.raises(tradesim.InputError, match="1h do not begin at the end of the session's break"):
        resample(tradesim.load_bars(random_bars()), "2h", hours=HoursSettings(session="09:00-11:30,13:30-15:00"))


@pytest.mark.parametrize("session", ["09:00-12:00,11:00-15:00", "09:00-10:00,13:00-15:00,11:00-12:00"])
def test_ranges_that_overlap_or_are_out_of_order_are_refused(session):
    with pytest.raises(tradesim.InputError, match=r"session = .* overlap or are out of order"):
        HoursSettings.parse({"session": session})


@pytest.mark.parametrize("edge", ["bound_min", "bound_max"])
def test_a_calendar_serves_up_to_the_edge_of_what_it_covers(edge):
    from exchange_calendars.exchange_calendar_xshg import XSHGExchangeCalendar

    day = getattr(XSHGExchangeCalendar, edge)()
    first = day - pd.Timedelta(days=6 * (edge == "bound_max"), hours=8)
    hours = HoursSettings(calendar="XSHG")
    week = tradesim.load_bars(half_hours(first, 7).assign(volume=1.0))
    assert set(resample(week, "1d", SHANGHAI, hours)["volume"]) == {8}
    with pytest.raises(tradesim.InputError, match=f"XSHG does not cover these bars: it .* on {day:%Y-%m-%d}"):
        resample(tradesim.load_bars(half_hours(first - pd.Timedelta(days=1), 9)), "1d", hours=hours)

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests import commands
from tests.bars import WARM_UP, make_env, observations, random_bars, several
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

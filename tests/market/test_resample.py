import numpy as np
import pandas as pd
import pytest

from tests.support.commands import json_result, tradesim
from tradesim.errors import InputError
from tradesim.market.intervals import bucket_bounds
from tradesim.market.reading import load_bars
from tradesim.market.resample import resample

NAN = np.nan


def bars(times, **columns):
    close = np.arange(1.0, len(times) + 1)
    prices = {"open": close - 0.5, "high": close + 1, "low": close - 0.75, "close": close, "volume": 10.0}
    return load_bars(pd.DataFrame({"timestamp": pd.DatetimeIndex(times), **prices, **columns}))


def test_worked_example():
    clocks = ["09:15", "09:30", "09:45", "12:00", "12:15"]
    hours = resample(
        bars(
            [f"2024-01-02 {clock}" for clock in clocks],
            symbol=list("aaaab"),
            feature_x=[1, 2, NAN, 4, 5],
            funding_rate=[0.25, NAN, 0.5, NAN, 1],
            signal=[1, 0, -1, 0, 1],
        ),
        "1h",
    )
    assert hours.timestamp.dt.strftime("%H:%M").tolist() == ["09:00", "12:00", "12:00"]
    assert hours.symbol.tolist() == ["a", "a", "b"]
    np.testing.assert_array_equal(hours.iloc[0, 2:].to_numpy(float), [0.5, 4, 0.25, 3, 30, NAN, 0.75, -1])
    np.testing.assert_array_equal(hours.funding_rate, [0.75, NAN, 1])
    pd.testing.assert_frame_equal(load_bars(hours), hours)


@pytest.mark.parametrize(
    ("spellings", "start", "end"),
    [
        (["15min", "15m", "15T", "15 minutes", "M15", "900s"], "2024-02-14 10:15", "2024-02-14 10:30"),
        (["4h", "4H", "H4", "4 hours"], "2024-02-14 08:00", "2024-02-14 12:00"),
        (["1d", "D", "daily"], "2024-02-14", "2024-02-15"),
        (["1w", "1wk", "weekly"], "2024-02-12", "2024-02-19"),
        (["1mo", "monthly"], "2024-02-01", "2024-03-01"),
        (["3mo", "1q"], "2024-01-01", "2024-04-01"),
    ],
)
def test_bucket_bounds(spellings, start, end):
    times = np.array([pd.Timestamp(start).value, pd.Timestamp("2024-02-14 10:20").value, pd.Timestamp(end).value - 1])
    for every in spellings:
        starts, ends = bucket_bounds(times, every)
        assert (set(starts), set(ends)) == ({pd.Timestamp(start).value}, {pd.Timestamp(end).value})


def test_weeks_before_1970_also_start_on_monday():
    assert bucket_bounds(np.array([pd.Timestamp("1929-10-24").value]), "1w")[0] == pd.Timestamp("1929-10-21").value


@pytest.mark.parametrize(("frequency", "every"), [("h", "1h"), ("B", "1d"), ("MS", "1mo")])
def test_the_bars_own_interval_changes_nothing(frequency, every):
    given = bars(pd.date_range("2024-01-01", periods=9, freq=frequency))
    pd.testing.assert_frame_equal(resample(given, every), given)


@pytest.mark.parametrize(
    ("every", "message"),
    [
        ("15min", "bars of 1h to 15min, which is finer"),
        ("1M", "minutes or months"),
        ("0h", "such as"),
        ("5ms", "such as"),
    ],
)
def test_refusal(every, message):
    with pytest.raises(InputError, match=message):
        resample(bars(pd.date_range("2024-01-01", periods=5, freq="h")), every)


@pytest.mark.parametrize(
    ("every", "opens", "closes"),
    [
        ("1d", ["03-29 23:00", "03-30 23:00", "03-31 22:00"], [24, 47, 50]),  # the Sunday has 23 hours
        ("1w", ["03-24 23:00", "03-31 22:00"], [47, 50]),
        ("1mo", ["02-29 23:00", "03-31 22:00"], [47, 50]),
    ],
)
def test_days_weeks_and_months_follow_a_zones_clock(every, opens, closes):
    hours = bars(pd.date_range("2024-03-30", periods=50, freq="h", tz="Europe/Berlin"))
    joined = resample(hours, every, "Europe/Berlin")
    assert (joined.timestamp.dt.strftime("%m-%d %H:%M").tolist(), joined.close.tolist()) == (opens, closes)


def test_the_hour_that_comes_twice_stays_two_bars():
    hours = bars(pd.date_range("2024-10-27", periods=6, freq="h", tz="Europe/Berlin"))
    pd.testing.assert_frame_equal(resample(hours, "1h", "Europe/Berlin"), hours)


@pytest.mark.slow
def test_convert_keeps_a_monday_in_its_own_week(tmp_path):
    source, out = tmp_path / "days.csv", tmp_path / "weeks.parquet"
    source.write_text("date,close\n2024-01-08,100\n2024-01-12,104\n2024-01-15,105\n2024-01-16,106\n")
    result = json_result("data", "convert", source, out, "--resample", "1w", "--timezone", "Europe/Berlin")
    assert result["start"] == "2024-01-08T00:00:00+01:00"
    assert load_bars(out)[["open", "close"]].to_numpy().tolist() == [[100, 104], [105, 106]]


@pytest.mark.slow
def test_synth_takes_a_count_with_an_exponent(tmp_path):
    assert json_result("data", "synth", tmp_path / "a.parquet", "--bars", "5e2")["rows"] == 500
    assert "whole number" in tradesim("data", "synth", tmp_path / "b.parquet", "--bars", "2.5", status=2).stderr

"""A row of targets or weights is acted on only after the latest moment that it can describe."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import random_bars
from tradesim import InputError, Notice, backtest

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

HOURLY = random_bars(24 * 70, start="2020-01-01", symbol="A")
WEEKDAYS = random_bars(300, every="B", start="2020-01-01", symbol="A")
FORMS = ["series", "series in a portfolio", "table"]


def traded(bars, targets, form, **settings):
    if form == "series":
        return backtest(bars, targets, **settings)
    return backtest(bars, targets if form != "table" else targets.to_frame("A"), portfolio=True, **settings)


def first_fill(bars, labels, row, form):
    """Return when the first order fills, if the targets are 0 before this row and 1 from it on."""
    targets = pd.Series(1.0 * (labels >= pd.Timestamp(row, tz=labels.tz)), labels)
    return f"{traded(bars, targets, form).fills['timestamp'].iloc[0]:%Y-%m-%d %H:%M}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("bars", "every", "row", "fill"),
    [
        (HOURLY, "h", "2020-01-05 08:00", "2020-01-05 09:00"),
        (HOURLY, "4h", "2020-01-05 08:00", "2020-01-05 12:00"),
        (HOURLY, "D", "2020-01-05", "2020-01-06 00:00"),
        (HOURLY, "3D", "2020-01-07", "2020-01-10 00:00"),
        (HOURLY, "W", "2020-01-12", "2020-01-13 00:00"),
        (HOURLY, "ME", "2020-01-31", "2020-02-01 00:00"),
        (WEEKDAYS, "W-FRI", "2020-01-10", "2020-01-13 00:00"),
        (WEEKDAYS, "W-MON", "2020-01-13", "2020-01-20 00:00"),
        (WEEKDAYS, "ME", "2020-05-31", "2020-06-01 00:00"),  # a Sunday
        (WEEKDAYS, "MS", "2020-03-01", "2020-04-01 00:00"),
        (WEEKDAYS, "QS", "2020-04-01", "2020-07-01 00:00"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_resampled_row_is_traded_when_its_period_is_over(bars, every, row, fill, form):
    labels = bars.set_index("timestamp")["close"].resample(every).last().index
    assert first_fill(bars, labels, row, form) == fill


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rows", "row", "fill"),
    [
        (slice(3, None, 4), "2020-01-05 07:00", "2020-01-05 08:00"),
        (slice(15, None, 24), "2020-01-05 15:00", "2020-01-05 16:00"),
        ([0, 30, 41, 100], "2020-01-02 06:00", "2020-01-02 07:00"),
    ],
)
def test_a_row_that_is_stamped_with_its_last_bar_is_traded_at_once(rows, row, fill, form):
    assert first_fill(HOURLY, pd.DatetimeIndex(HOURLY["timestamp"].iloc[rows]), row, form) == fill


@pytest.mark.parametrize("keeps_freq", [True, False])
@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Sao_Paulo"])
@pytest.mark.parametrize(("every", "hours"), [("2h", 2), ("4h", 4)])
def test_a_period_that_begins_in_the_local_clock_waits_whatever_it_is_in_utc(every, hours, zone, keeps_freq):
    bars, _ = zoned(zone)
    labels = bars.set_index("timestamp")["close"].resample(every).last().index
    targets = pd.Series(1.0 * (np.arange(len(labels)) >= 20), labels if keeps_freq else list(labels))
    assert backtest(bars, targets).fills["timestamp"].iloc[0] == labels[20] + pd.Timedelta(hours=hours)


@pytest.mark.parametrize(
    "resampling",
    [{"rule": "2h", "offset": "1h"}, {"rule": "24h", "offset": "22h"}, {"rule": "SMS"}, {"rule": "SME"}, {"rule": "B"}],
)
def test_other_periods_of_resample_wait_too(resampling):
    labels = HOURLY.set_index("timestamp")["close"].resample(**resampling).last().index
    targets = pd.Series(1.0 * (np.arange(len(labels)) >= 2), labels)
    assert backtest(HOURLY, targets).fills["timestamp"].iloc[0] == labels[3]


@pytest.mark.parametrize("every", ["SMS", "SME", "B"])
def test_periods_of_days_are_known_without_their_freq(every):
    bars = random_bars(200, every="D", start="2020-01-01")
    labels = bars.set_index("timestamp")["close"].resample(every).last().index
    targets = pd.Series(1.0 * (np.arange(len(labels)) >= 2), list(labels))
    assert backtest(bars, targets).fills["timestamp"].iloc[0] == labels[3]


@pytest.mark.parametrize("hours", [(10, 14), (9, 15), (9, 12), (10, 13)])
def test_a_daily_entry_and_exit_are_not_taken_for_periods(hours):
    session = HOURLY[HOURLY["timestamp"].dt.hour.between(9, 16)]
    labels = pd.DatetimeIndex(session["timestamp"][session["timestamp"].dt.hour.isin(hours)])
    fills = traded(session, pd.Series(1.0 * (labels.hour == hours[0]), labels), "table").fills
    assert set(fills["timestamp"].dt.hour) == {hours[0] + 1, hours[1] + 1}


def test_an_empty_series_is_refused():
    with pytest.raises(InputError, match="holds no targets"):
        backtest(HOURLY, pd.Series(dtype=float, index=pd.DatetimeIndex([])))


def test_a_tables_row_on_a_day_without_bars_is_traded_at_the_next_open():
    every_day = pd.date_range("2020-01-01", periods=100, tz="UTC")
    assert first_fill(WEEKDAYS, every_day, "2020-01-11", "table") == "2020-01-13 00:00"


def test_a_wait_is_told_and_a_row_for_every_bar_avoids_it():
    labels = pd.DatetimeIndex(HOURLY["timestamp"])
    daily = pd.DataFrame({"A": 1.0}, labels[::24])
    with pytest.warns(Notice, match="in the bar at 2020-01-02 00:00.*a row for every bar"):
        backtest(HOURLY, daily, portfolio=True)
    assert backtest(HOURLY, daily.reindex(labels), portfolio=True).fills["timestamp"].iloc[0] == labels[1]


def zoned(zone):
    bars = HOURLY.assign(timestamp=HOURLY["timestamp"].dt.tz_convert(zone))
    return bars, np.sign(bars.set_index("timestamp")["close"].diff(5)).fillna(0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("zone", ["Etc/GMT+5", "America/New_York", "Asia/Tokyo"])
@pytest.mark.parametrize("clock", ["local", "UTC"])
def test_times_without_a_zone_give_the_same_result_as_with_it(zone, clock, form):
    bars, targets = zoned(zone)
    bare = targets.tz_convert(zone if clock == "local" else "UTC").tz_localize(None)
    with_zone, without = (traded(bars, given, form, end="2020-03-01") for given in (targets, bare))
    assert without.equity.equals(with_zone.equity)


def test_times_that_fit_two_zones_are_refused_if_the_usual_one_could_be_early():
    bars, targets = zoned("Asia/Tokyo")
    middle = targets[100:-100].tz_localize(None)
    with pytest.raises(InputError, match="both as times in Asia/Tokyo and in UTC"):
        traded(bars, middle, "table")
    assert traded(bars, middle, "table", timezone="Asia/Tokyo").equity.equals(
        traded(bars, targets[100:-100], "table").equity
    )


@pytest.mark.parametrize("form", FORMS)
def test_rows_for_bars_that_are_stamped_at_their_close_may_have_either_stamp(form):
    bars, targets = zoned("UTC")
    at_close = bars.assign(timestamp=bars["timestamp"] + pd.Timedelta("1h"))
    expected = traded(bars, targets, form).equity
    for given in (targets, targets.shift(1, "h")):
        assert traded(at_close, given, form, stamps="close").equity.equals(expected)
    with pytest.raises(InputError, match="both as their closes"):
        traded(at_close, targets[50:-50], form, stamps="close", start="2020-01-10", end="2020-02-10")

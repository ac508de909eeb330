import numpy as np
import pandas as pd
import pytest

from tradesim.errors import InputError, Notice
from tradesim.market.reading import load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.errors.Notice")
NEW_YORK = "America/New_York"


def read(times, name="date", settings=None, **columns):
    """The times as read, in the order given."""
    frame = pd.DataFrame({name: times, "close": range(1, len(times) + 1), **columns})
    return [str(time)[:-6] for time in load_bars(frame, **settings or {}).sort_values("close").timestamp]


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%dT%H:%M:%S.000000000Z",
        "%Y-%m-%d %H:%M:%S UTC",
        " %Y/%m/%d %H:%M ",
        "%Y.%m.%d %H:%M",
        "%Y%m%d %H%M%S",
        "%Y%m%d  %H:%M:%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d%H",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
        "%Y-%m-%d %I-%p",
        "%Y年%m月%d日 %H:%M",
        "%d/%m/%Y %H.%M",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y %H:%M",
        "%d-%b-%y %H:%M",
        "%d%b%Y %H:%M",
        "%B %d, %Y at %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S %Y",
        "%a %b %d %Y %H:%M:%S GMT+0000 (Coordinated Universal Time)",
        "%H:%M %d/%m/%Y",
    ],
)
def test_spelling(pattern):
    expected = ["2024-01-31 00:00:00", "2024-01-31 12:00:00", "2024-02-01 15:00:00"]
    assert read([pd.Timestamp(time).strftime(pattern) for time in expected]) == expected


@pytest.mark.parametrize(
    "times",
    [
        [1706711400, 1706711460],
        [1706711400.0, 1706711460.0],
        ["1706711400000", "1706711460000"],
        ["1,706,711,400", "1,706,711,460"],
        [1706711400000000, 1706711460000000],
        [1706711400000000000, 1706711460000000000],
        [1706711400000, 1706711460000000],
        [45322.604167, 45322.604861],
        ["45322,604167", "45322,604861"],
        ["2024-01-31 09:30-05:00", "2024-01-31 15:31+01:00"],
        ["31.01.2024 16:30:00.000 GMT+0200", "31.01.2024 16:31:00.000 GMT+0200"],
        ["20240131 09:30:00 US/Eastern", "20240131 09:31:00 US/Eastern"],
        ["1/31/2024 9:30 AM EST", "1/31/2024 9:31 AM EST"],
        ["31. Januar 2024 14:30", "31 janv. 2024 14:31"],
    ],
)
def test_numbers_and_zones(times):
    assert read(times) == ["2024-01-31 14:30:00", "2024-01-31 14:31:00"]


@pytest.mark.parametrize(
    "clocks",
    [
        ["0:05", "9:30"],
        [500, 93000],
        ["0005", "0930"],
        [5, 930],
        [5 / 1440, 570 / 1440],
        pd.to_timedelta([5, 570], "m"),
    ],
)
def test_time_of_day_in_its_own_column(clocks):
    assert read([20240131] * 2, time=clocks) == ["2024-01-31 00:05:00", "2024-01-31 09:30:00"]


def test_hour_and_minute_in_columns_of_their_own():
    assert read(["2024-01-31"] * 2, hour=[9, 10], minute=[30, 5]) == ["2024-01-31 09:30:00", "2024-01-31 10:05:00"]


def test_a_full_time_beats_the_date_beside_it():
    times = ["2024-01-31 09:30:00", "2024-01-31 10:05:00"]
    assert read(["2024-01-31"] * 2, time=times) == times


def test_epochs_on_both_sides_of_1970():
    days = ["1950-01-03 00:00:00", "1970-01-02 00:00:00", "2000-01-03 00:00:00"]
    assert read([pd.Timestamp(day).value // 10**6 for day in days]) == days


@pytest.mark.parametrize(
    ("times", "first"),
    [
        (["12/31/68", "01/02/69"], "1968-12-31"),
        (["24/01/15", "24/01/16"], "2024-01-15"),
        (["15/01/24", "16/01/24"], "2024-01-15"),
        (["240115", "240116"], "2024-01-15"),
        (["050124", "150124"], "2024-01-05"),
    ],
)
def test_two_digit_years_are_read_aloud(times, first):
    with pytest.warns(Notice, match=f"two digits: {times[0]} is read as {first}"):
        assert read(times)[0].startswith(first)


def test_months_alone():
    assert read(["Jan 2024", "Feb 2024"]) == read(["2024-01", "2024-02"]) == read(["2024-01-01", "2024-02-01"])
    assert read([*range(202301, 202313), 202401])[-1] == "2024-01-01 00:00:00"


def test_day_and_month_are_asked_for_unless_a_date_tells():
    times = ["01/02/2024", "01/03/2024"]
    with pytest.raises(InputError, match=r"day or the month.*'01/02/2024' at row 0.*--day-first or --no-day-first"):
        read(times)
    assert read(times, settings={"day_first": True})[0] == "2024-02-01 00:00:00"
    assert read(times, settings={"day_first": False})[0] == "2024-01-02 00:00:00"
    assert read([*times, "13/03/2024"])[0] == "2024-02-01 00:00:00"
    assert read([*times, "01/13/2024"])[0] == "2024-01-02 00:00:00"


@pytest.mark.parametrize(
    ("times", "settings", "message"),
    [
        (["13/01/2024", "01/14/2024"], {}, "mix two orders"),
        (["01/12/2024", "01/13/2024"], {"day_first": True}, "'01/13/2024' at row 1 is no date.*--no-day-first"),
        (["2024-02-28", "2024-02-30"], {}, "cannot read the time '2024-02-30' at row 1"),
        (["2024-02-28", "soon", "2024-02-29"], {}, "cannot read the time 'soon' at row 1"),
        (["2024-02-28 10:00", "2024-02-28 25:00"], {}, "at row 1"),
        (["2024-02-28", None, "2024-02-29"], {}, "time is missing at row 1"),
        (["09:30", "09:31"], {}, "no column of dates"),
        (["2024-01-01", "2924-01-02"], {}, "cannot read the time '2924-01-02'"),
        ([0, 1, 2], {}, "too small"),
        (pd.DatetimeIndex(np.array(["2024-01-01", "9999-01-01"], "M8[us]")), {}, "row 1: it is not between"),
        (["2024-02-28 10:00 IST", "2024-02-28 11:00 IST"], {}, "which time zone 'IST'.*--timezone"),
        (["2023-03-12 01:30", "2023-03-12 02:30"], {"timezone": NEW_YORK}, "02:30:00, at row 1, does not exist"),
        (["2023-11-05 00:30", "2023-11-05 01:30"], {"timezone": NEW_YORK}, "01:30:00, at row 1, is ambiguous"),
        (["2024-01-01", "2024-01-02"], {"timezone": "America/NewYork"}, "Did you mean 'America/New_York'"),
    ],
)
def test_refusal(times, settings, message):
    with pytest.raises(InputError, match=message):
        read(times, settings=settings)


def test_new_york_opens_an_hour_earlier_in_utc_once_summer_time_begins():
    times = ["2023-03-10 09:30", "2023-03-13 09:30"]
    expected = ["2023-03-10 14:30:00", "2023-03-13 13:30:00"]
    assert read(times, settings={"timezone": NEW_YORK}) == expected
    assert read(times, name="Time (ET)") == expected
    assert read(times, settings={"timezone": "-05:00"})[1] == "2023-03-13 14:30:00"


def test_timezone_leaves_alone_times_that_have_one():
    for times in ([1706711400, 1706711460], ["2024-01-31T14:30Z", "2024-01-31T14:31Z"]):
        assert read(times, settings={"timezone": NEW_YORK})[0] == "2024-01-31 14:30:00"


@pytest.mark.parametrize("step", [1, -1])
def test_the_repeated_hour_is_told_by_row_order_for_each_symbol(step):
    utc = pd.date_range("2023-11-05 04:00", periods=8, freq="30min", tz="UTC").repeat(2)[::step]
    local = utc.tz_convert(NEW_YORK).tz_localize(None)
    assert read(local, settings={"timezone": NEW_YORK}, symbol=["A", "B"] * 8) == [str(time)[:-6] for time in utc]


@pytest.mark.parametrize(
    ("times", "last"),
    [
        (["Nov-15", "Dec-15", "Jan-16"], "2016-01-01"),
        (["Mar-16", "Dec-15", "Sep-15"], "2015-09-01"),
        (["15-Nov", "15-Dec", "16-Jan"], "2016-01-01"),
        (["Okt 98", "Nov 98"], "1998-11-01"),
    ],
)
def test_a_spreadsheets_months(times, last):
    assert read(times)[-1].startswith(last)


@pytest.mark.parametrize(
    "times", [["Jan-15", "Jan-16", "Jan-17"], ["Jan-15", "Feb-15"], ["Jan-30", "Jan-31", "Feb-01"]]
)
def test_months_that_could_be_days_are_refused(times):
    with pytest.raises(InputError, match="or a day without its year"):
        read(times)


@pytest.mark.parametrize(("frequency", "periods"), [("h", 48), ("MS", 24)])
def test_dotted_dates_are_day_first_when_the_other_order_leaves_wild_gaps(frequency, periods):
    times = pd.date_range("2022-02-01", periods=periods, freq=frequency)
    with pytest.warns(Notice, match="day.month.year"):
        assert read(times.strftime("%d.%m.%Y %H:%M")) == [str(time) for time in times]
    assert read(times.strftime("%d.%m.%Y"), time=times.strftime("%H:%M")) == [str(time) for time in times]


@pytest.mark.parametrize(
    "times",
    [
        ["01.02.2024", "02.02.2024", "03.02.2024"],
        ["02.01.2024", "02.02.2024", "02.03.2024"],
        [f"01.02.2024 {hour}:00" for hour in range(9, 17)],
    ],
)
def test_dotted_dates_that_make_sense_both_ways_are_asked_about(times):
    with pytest.raises(InputError, match="--day-first or --no-day-first"):
        read(times)

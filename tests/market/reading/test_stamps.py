"""Times that mark each bar's close."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import random_bars
from tradesim import InputError, backtest, load_bars
from tradesim.cli.data import ConvertSettings
from tradesim.market.reading import read_bars
from tradesim.market.reading.feed.stamps import FeedStamps

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
HOURS = {"session": "09:30-16:00", "timezone": "America/New_York"}
ALL_DAY = random_bars(48 * 5, every="30min", start="2024-01-08").round(
    dict.fromkeys(["open", "high", "low", "close"], 2)
)
ALL_DAY = ALL_DAY.assign(timestamp=ALL_DAY["timestamp"].dt.tz_localize(None), volume=10)
IN_HOURS = ALL_DAY.iloc[pd.DatetimeIndex(ALL_DAY["timestamp"]).indexer_between_time("09:30", "15:30")]


def later(bars, length="30min"):
    return bars.assign(timestamp=bars["timestamp"] + pd.Timedelta(length))


def stamped(*times):
    return pd.DataFrame({"timestamp": pd.to_datetime(times, format="ISO8601"), "close": 1.0})


def read(source, **settings):
    return read_bars(source, ConvertSettings.parse(settings))


def test_closes_become_opens_once(tmp_path):
    bars = load_bars(later(IN_HOURS), stamps="close")
    bars.to_parquet(tmp_path / "bars.parquet")
    for source in (later(IN_HOURS), load_bars(later(IN_HOURS)), bars, tmp_path / "bars.parquet"):
        pd.testing.assert_frame_equal(load_bars(source, stamps="close"), load_bars(IN_HOURS))


@pytest.mark.parametrize(
    ("closes", "opens"),
    [
        (["2024-01-08 14:30", "2024-01-08 15:30", "2024-01-08 16:30", "2024-01-08 17:00"], ["15:30", "16:30"]),
        (["2024-01-08 09:59:59.999", "2024-01-08 10:59:59.999"], ["09:00", "10:00"]),
    ],
    ids=["a short last bar", "a millisecond short"],
)
def test_intraday_opens(closes, opens):
    assert load_bars(stamped(*closes), stamps="close")["timestamp"].dt.strftime("%H:%M").tolist()[-2:] == opens


@pytest.mark.parametrize(
    ("closes", "first"),
    [
        (pd.bdate_range("2024-01-08", periods=20), "2024-01-08"),
        (pd.bdate_range("2024-01-08", periods=20) + pd.Timedelta("16h"), "2024-01-08"),
        (pd.bdate_range("2024-01-08", periods=20) + pd.Timedelta("24h"), "2024-01-08"),
        (pd.date_range("2024-01-09", periods=20), "2024-01-08"),
        (pd.date_range("2024-01-09 16:00", periods=20), "2024-01-08 16:00"),
        (pd.date_range("2024-01-12", periods=20, freq="W-FRI"), "2024-01-08"),
        (pd.date_range("2024-01-31", periods=20, freq="ME"), "2024-01-01"),
    ],
)
def test_daily_and_slower_opens(closes, first):
    assert load_bars(stamped(*closes), stamps="close")["timestamp"][0] == pd.Timestamp(first, tz="UTC")


def test_a_short_first_bar_opens_with_the_session():
    bars = read(stamped(*pd.date_range("2024-01-08 10:00", periods=7, freq="h")), **HOURS)
    assert bars["timestamp"].dt.strftime("%H:%M").tolist()[:2] == ["14:30", "15:00"]


def tradestation(bars):
    times = bars.pop("timestamp").dt
    bars = bars.drop(columns="volume").assign(Date=times.strftime("%Y-%m-%d"), Time=times.strftime("%H:%M"))
    return bars.assign(Up=4, Down=6).to_csv(index=False)


def ninjatrader(bars):
    return bars.to_csv(index=False, header=False, sep=";", date_format="%Y%m%d %H%M%S")


@pytest.mark.parametrize(
    ("bars", "write"),
    [(ALL_DAY, tradestation), (ALL_DAY, ninjatrader), (IN_HOURS, lambda bars: bars.to_csv(index=False))],
)
def test_with_a_session_the_file_shows_its_stamps(bars, write, tmp_path):
    (path := tmp_path / "bars.csv").write_text(write(later(bars)))
    expected = read(bars, **HOURS)["timestamp"]
    for source in (path, load_bars(path, timezone=HOURS["timezone"]), read(path, **HOURS)):
        pd.testing.assert_series_equal(read(source, **HOURS)["timestamp"], expected)
    assert read(path, stamps="open", **HOURS)["timestamp"][0] == expected[1]


def test_the_breaks_of_a_market_that_trades_overnight_show_its_stamps():
    bars = random_bars(288 * 4, every="5min", start="2024-01-08")
    bars = bars[bars["timestamp"].dt.hour != 22]
    for source in (bars, later(bars, "5min")):
        assert read(source, **HOURS)["timestamp"].tolist() == bars["timestamp"].tolist()


def test_a_closing_auctions_bar_does_not_make_stamps_closes():
    bars = ALL_DAY.iloc[pd.DatetimeIndex(ALL_DAY["timestamp"]).indexer_between_time("09:30", "16:00")]
    pd.testing.assert_frame_equal(read(bars, **HOURS), load_bars(bars, timezone=HOURS["timezone"]))


def test_the_sessions_last_bar_is_traded():
    settings = HOURS | {"flat_overnight": True, "fee_bps": 0}
    fills = backtest(later(IN_HOURS), **settings).fills
    assert fills.loc[fills["reason"] == "session_end", "price"].tolist() == IN_HOURS["close"][12::13].tolist()


@pytest.mark.parametrize("size", [1, 7])
def test_a_feed_gives_the_opens_of_the_whole_file(size):
    closes = load_bars(later(IN_HOURS.iloc[np.arange(65) % 13 != 5]), timezone=HOURS["timezone"])
    feed = FeedStamps(ConvertSettings.parse(HOURS, {"stamps": "close"}), pd.Timedelta("30min").value)
    parts = [feed.at_open(closes[start : start + size]) for start in range(0, len(closes), size)]
    pd.testing.assert_frame_equal(pd.concat(parts), load_bars(closes, stamps="close"))
    with pytest.raises(InputError, match="--stamps close or --stamps open"):
        FeedStamps(ConvertSettings.parse(HOURS), feed.length_ns).at_open(closes)

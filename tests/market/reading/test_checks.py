import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tradesim.errors import InputError, Notice
from tradesim.market.reading import load_bars, read_bars
from tradesim.market.settings import ReadSettings

pytestmark = pytest.mark.filterwarnings("error")
PRICES = ["open", "high", "low", "close"]
BAR = (10, 12, 9, 11)
NAN = np.nan


def frame(*prices, **columns):
    times = pd.date_range("2024-01-01", periods=len(prices))
    return pd.DataFrame(prices, columns=PRICES, dtype=float).assign(timestamp=times, **columns)


def flat(closes, **columns):
    return frame(*((close,) * 4 for close in closes), **columns)


def repaired(source, notice, **settings):
    """The bars, having shown that the repair is told once only."""
    with pytest.warns(Notice, match=notice):
        bars = load_bars(source, **settings)
    pd.testing.assert_frame_equal(load_bars(bars, **settings), bars)
    return bars


def test_columns_come_in_the_promised_order_and_travel_with_their_rows():
    source = frame(
        BAR, BAR, BAR, signal=[1, 0, -1], note="text", long=[True, False, False], spread_bps=[1, NAN, 3],
        Feature_x=[NAN, 2, 3], symbol=["b", "a", "b"],
    )[::-1]  # fmt: skip
    bars = load_bars(source)
    assert list(bars) == ["timestamp", "symbol", *PRICES, "volume", "feature_x", "spread_bps", "signal", "long"]
    assert bars.index.equals(pd.RangeIndex(3))
    assert bars.timestamp.dtype == "datetime64[ns, UTC]"
    assert list(bars.symbol.cat.categories) == ["a", "b"]
    assert bars.signal.tolist() == [0, 1, -1]
    assert bars.long.tolist() == [False, True, False]
    assert bars.volume.tolist() == [0, 0, 0]
    np.testing.assert_array_equal(bars.feature_x, [2, NAN, 3])


def test_columns_that_only_sound_standard_stay_as_they_are(tmp_path):
    source = frame(BAR, BAR, hour=[9, 10], minute=30, adjusted=True, Last=5.0)
    source["timestamp"] += pd.Timedelta("9h")
    bars = load_bars(source, adjust=True)
    assert list(bars)[7:] == ["hour", "minute", "adjusted", "Last"]
    assert (bars.timestamp.dt.hour.tolist(), bars.close.tolist()) == ([9, 9], [11, 11])
    bars.assign(Close=1.0).to_parquet(tmp_path / "bars")
    pd.testing.assert_frame_equal(load_bars(tmp_path / "bars"), bars.assign(Close=1.0))


def test_other_columns_survive_a_csv(tmp_path):
    frame(BAR, BAR, signal=[NAN, -1], long=[True, False], note=["a", "b"]).to_csv(tmp_path / "bars.csv")
    bars = load_bars(tmp_path / "bars.csv")
    assert list(bars)[7:] == ["signal", "long"]
    assert bars.long.dtype == bool
    np.testing.assert_array_equal(bars.signal, [NAN, -1])


def test_clean_bars_are_not_copied_yet_editing_the_result_leaves_them_alone():
    bars = load_bars(frame(BAR, BAR, feature_x=1.0))
    again = load_bars(bars)
    if pd.__version__ >= "3":  # which copies on write
        for name in [*PRICES, "volume", "feature_x"]:
            assert np.shares_memory(again[name].to_numpy(), bars[name].to_numpy())
        assert np.shares_memory(again.timestamp.array.asi8, bars.timestamp.array.asi8)
    again.loc[0, "close"] = 0.0
    assert bars.close[0] == 11


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (frame(BAR, (10, NAN, 9, 11)), r"high is missing \(NaN\) in 1 row, at row 1 \(2024-01-02\)"),
        (frame(BAR, (10, 12, 9, np.inf)), "close is infinite in 1 row, at row 1"),
        (frame(BAR, (10, 9, 12, 11)), "high is below low in 1 of 2 rows, first at row 1.*swapped.*--columns"),
        (frame(*[(10, 11, 9, 12)] * 10), "outside the range.* 10 of 10 rows.*swapped"),
        (frame(BAR, (10, 12, 9, 0)), "close is 0"),
        (frame(BAR, BAR, volume=[1, -5]), "volume is negative"),
        (frame(BAR, BAR, volume=[1, np.inf]), "volume is infinite"),
        (frame(BAR, BAR, spread_bps=[1, -1]), "spread_bps is negative in 1 row, at row 1"),
        (frame(BAR, BAR, feature_x=[1, -np.inf]), "feature_x is infinite"),
        (frame(BAR, BAR, feature_x=["1", "high"]), "feature_x is 'high' at row 1"),
        (frame(BAR, BAR, symbol=["a", None]), "symbol is missing at row 1"),
        (frame(BAR, (10, 13, 9, 11)).iloc[[0, 1]].assign(timestamp="2024-01-01"), "row 0 and row 1 have a duplicate"),
        (frame(BAR), "too few bars"),
        (frame(BAR).iloc[:0], "no rows"),
        (frame((NAN,) * 4, (NAN,) * 4), "no rows with prices"),
        ([1, 2], "path or a DataFrame, not list"),
    ],
)
def test_refusal(source, message):
    with pytest.raises(InputError, match=message):
        load_bars(source)


def test_rows_without_prices_and_exact_duplicates_are_dropped():
    bars = repaired(frame(BAR, (NAN,) * 4, BAR, signal=[1, 2, 3]), "dropped 1 row, at row 1")
    assert bars.signal.tolist() == [1, 3]
    bars = repaired(
        frame(BAR, BAR, feature_x=[NAN, 1]).iloc[[0, 1, 0, 1]], "dropped 2 rows, first at row 2.*duplicates"
    )
    assert len(bars) == 2


@pytest.mark.parametrize(
    ("given", "expected", "notice"),
    [
        ((8, 12, 9, 13), (8, 13, 8, 13), "outside high–low in 1 row"),
        ((10, 10, 10 + 1e-9, 10), (10, 10 + 1e-9, 10, 10), "rounding"),
        ((0, 12, 9, 11), (11, 12, 9, 11), "open is 0"),
        ((10, 0, 0, 11), (10, 11, 10, 11), "high or low is 0"),
        ((0, 0, 0, 11), (11, 11, 11, 11), "placeholder"),
    ],
)
def test_repair(given, expected, notice):
    assert tuple(repaired(frame(BAR, given), notice).loc[1, PRICES]) == expected


def test_zero_is_a_price_for_a_spread_and_for_a_bankruptcy():
    for source in (frame((0, 1, -1, 0), (0, 0, 0, 0), (0.5, 1, 0, 1)), frame(BAR, (10, 10, 0, 0))):
        pd.testing.assert_frame_equal(load_bars(source)[PRICES], source[PRICES])


def test_swapped_open_and_close_are_pointed_out():
    rising = frame(*((price, price + 1, price, price + 1) for price in range(100, 140)))
    load_bars(rising)
    repaired(rising.rename(columns={"open": "close", "close": "open"}), "wrong open and close")


def test_missing_volume_is_zero():
    assert repaired(frame(BAR, BAR, BAR, volume=[NAN, -1, 5]), "volume is missing in 2").volume.tolist() == [0, 0, 5]


def test_closes_only():
    bars = repaired(frame(BAR, BAR)[["timestamp", "close"]], "fill at the next close")
    assert (bars[PRICES] == 11).all(axis=None)
    bars.loc[0, "open"] = 1.0
    assert bars.close[0] == 11


def test_choosing_symbols_skips_the_faults_of_the_others():
    source = frame(BAR, BAR, (1, 1, 2, 1), symbol=["SPY", "SPY", "QQQ"])
    assert list(load_bars(source, symbol="SPY").symbol.cat.categories) == ["SPY"]
    with pytest.raises(InputError, match=r"no symbol 'spy'\. Did you mean 'SPY'\? It holds QQQ, SPY"):
        load_bars(source, symbol="spy")


def test_adjusting_removes_a_split_once_and_keeps_the_value_traded():
    source = frame((98, 102, 96, 100), (50, 51, 49, 50), volume=[10, 20], **{"Adj Close": [50, 50]})
    assert load_bars(source).adj_close.tolist() == [50, 50]
    bars = repaired(source, "adjusted 1 of 2 bars", adjust=True)
    assert bars.loc[0, [*PRICES, "volume"]].tolist() == [49, 51, 48, 50, 20]
    assert "adj_close" not in bars
    with pytest.warns(Notice, match="adjusted"):
        pd.testing.assert_frame_equal(read_bars(load_bars(source), ReadSettings()), bars)


@pytest.mark.parametrize("adjusted", [NAN, 0, -1])
def test_an_unusable_adjusted_close_is_refused(adjusted):
    with pytest.raises(InputError, match=r"row 1.*--no-adjust"):
        load_bars(frame(BAR, BAR, adj_close=[10, adjusted]), adjust=True)


@pytest.mark.parametrize(("after", "ratio"), [(50.5, "2-for-1"), (1000, "1-for-10"), (66.7, "3-for-2")])
def test_a_split_is_pointed_out(after, ratio):
    repaired(flat([100] * 10 + [after] * 10), f"unadjusted split: {ratio} on 2024-01-11")


def test_a_crash_or_the_next_symbol_is_no_split():
    load_bars(flat([100] * 10 + [58] * 10))
    load_bars(flat([100, 80, 110, 90, 120, 100, 50, 65, 45, 60, 40]))
    load_bars(flat([100] * 10 + [50] * 10, symbol=["a"] * 10 + ["b"] * 10))
    load_bars(flat([1, 2]))


def test_settings_are_checked_and_survive_toml():
    with pytest.raises(InputError, match="Did you mean 'day_first'"):
        load_bars(frame(BAR, BAR), dayfirst=True)
    with pytest.raises(InputError, match="'Last' is not a standard name"):
        ReadSettings.parse({"columns": "Last=close"})
    settings = ReadSettings.parse({"columns": "close=Last", "symbol": "A, B"})
    assert (settings.columns, settings.symbol) == ({"close": "Last"}, ("A", "B"))
    assert ReadSettings.parse(settings.plain()) == settings


@pytest.mark.slow
def test_imports_stay_light():
    code = (
        "import sys, tradesim.market.settings; assert not {'pyarrow', 'pandas'} & set(sys.modules);"
        "import tradesim.market.inspect; assert not {'numba', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("wrong", [(105, 106, 104, 10), (1050, 106, 104, 105)])
def test_a_price_far_outside_its_bar_is_refused(wrong):
    with pytest.raises(InputError, match=r"far outside.*1 row, at row 1 \(2024-01-02\)"):
        load_bars(frame((105, 106, 104, 105), wrong, volume=5))


def test_a_settlement_away_from_a_lone_trade_near_zero_is_only_widened():
    usual = (0.5, 0.6, 0.2, 0.3)
    assert repaired(frame(usual, usual, (0.1, 0.1, 0.1, 0.2), volume=5), "widened").high[2] == 0.2


@pytest.mark.parametrize("rows", [[0, 1, 3, 2, 4], [4, 3, 1, 2, 0]])
def test_rows_out_of_order_are_counted(rows):
    bars = repaired(flat([10, 11, 12, 13, 14]).iloc[rows], r"out of order in 1 row, at row 3 \S+ the bars are sorted.$")
    assert bars.close.tolist() == [10, 11, 12, 13, 14]


@pytest.mark.parametrize("timezone", [None, "Asia/Tokyo"])
def test_days_and_months_swapped_by_a_spreadsheet_are_pointed_out(timezone):
    days = pd.date_range("2024-01-10", "2024-02-14")
    texts = [f"{day:%d/%m/%Y}" if day.day <= 12 else f"{day:%m/%d/%Y}" for day in days]
    repaired(flat([10] * len(days)).assign(timestamp=texts), "in 3 rows.*Swapping day and month", timezone=timezone)


def test_a_symbol_spelled_two_ways():
    assert load_bars(frame(BAR, BAR, symbol=["Nestl\u00e9", "Nestle\u0301"])).symbol.tolist() == ["Nestl\u00e9"] * 2
    bars = repaired(frame(BAR, BAR, symbol=["SPY", "spy"]), "'SPY' and 'spy' are read as different symbols")
    assert bars.symbol.tolist() == ["SPY", "spy"]


def test_usual_orders_are_sorted_quietly(tmp_path):
    one = flat([10, 11, 12, 13])
    both = pd.concat([one.assign(symbol="A"), one.assign(symbol="B")])
    one[2:][::-1].assign(symbol="A").to_csv(tmp_path / "a.csv", index=False)
    one[:2].assign(symbol="A").to_csv(tmp_path / "b.csv", index=False)
    interleaved = both.sort_values("timestamp")
    for source in (interleaved, interleaved[::-1], both[::-1], both.iloc[[0, 1, 2, 3, 7, 6, 5, 4]], tmp_path):
        assert load_bars(source).close.tolist()[:4] == [10, 11, 12, 13]

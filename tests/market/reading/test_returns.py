"""Tables of returns, delisting returns, and a last close of 0."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, several
from tradesim import InputError, backtest, load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
PRICES = ["open", "high", "low", "close"]
NAN = np.nan

CRSP = """PERMNO,date,TICKER,PRC,VOL,RET,DLRET
10001,20200102,AB,100,500,C,
10001,20200103,AB,100,500,0.000000,
10001,20200106,AB,-55,0,0.100000,
10001,20200107,,,,B,
10001,20200108,ABC,54,900,0.000000,
10002,20200102,AB,20,10,0.010000,
10002,20200103,AB,20,10,0.000000,
10002,20200106,AB,10,10,-0.500000,
10002,20200107,,,,,-0.300000
"""
MONTHS = "Returns of two portfolios\n\n,Small,Big\n202001, 10.00, -1.00\n202002, -50.00, -99.99\n202003, 20.00, 2.00\n"


@pytest.fixture
def read(tmp_path):
    """Read text, and show that reading the result again with the same settings changes nothing."""

    def read(content, **settings):
        (tmp_path / "bars.csv").write_text(content)
        bars = load_bars(tmp_path / "bars.csv", **settings)
        pd.testing.assert_frame_equal(load_bars(bars, **settings), bars)
        return bars

    return read


def closes(bars, symbol):
    return bars.loc[bars["symbol"] == symbol, "close"].to_numpy()


@pytest.mark.parametrize(
    "header", ["PERMNO,date,TICKER,PRC,VOL,RET,DLRET", "permno,DlyCalDt,Ticker,DlyPrc,DlyVol,DlyRet,DelRet"]
)
@pytest.mark.parametrize("settings", [{}, {"returns": "fraction"}])
def test_crsp_returns_adjust_its_prices(read, header, settings):
    content = header + CRSP[CRSP.index("\n") :]
    traded = read(content, **settings)
    assert closes(traded, "10001") == pytest.approx([100, 100, 55, 54])
    assert closes(traded, "10002") == pytest.approx([20, 20, 10, 7])
    assert traded["delisted"].tolist() == [False] * 7 + [True]
    assert traded["volume"][0] == 500
    adjusted = closes(read(content, adjust=True, **settings), "10001")
    assert adjusted / adjusted[0] == pytest.approx([1, 1, 1.1, 1.1])
    assert backtest(traded, symbol="10001", fee_bps=0).equity.iloc[-1] == pytest.approx(11_000)


@pytest.mark.parametrize("code", ["10001.0", '"10,001"'])
def test_a_code_that_a_spreadsheet_has_formatted(read, code):
    assert set(read(CRSP.replace("10001", code))["symbol"]) == {"10001", "10002"}


def test_crsp_returns_need_no_prices(read):
    bars = read("PERMNO,date,RET\n1,20200102,0.1\n1,20200103,-66\n1,20200106,-1\n2,20200102,0.5\n")
    assert bars["close"].tolist() == pytest.approx([110, 0, 150])
    assert bars["delisted"].tolist() == [False, True, False]


@pytest.mark.parametrize(
    "below", ["", "\n Annual Returns: January-December\n,Small,Big\n2020, 5.0, 3.0\n\nCopyright\n"]
)
def test_a_table_of_monthly_percentages(read, below):
    bars = read(MONTHS + below, returns="percent")
    assert closes(bars, "Small") == pytest.approx([110, 55, 66])
    assert closes(bars, "Big") == pytest.approx([99, 100.98])
    assert bars["timestamp"].iloc[-1] == pd.Timestamp("2020-03-01", tz="UTC")


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("date,Fund\n2024-01-02,0.1\n2024-01-03,-0.5\n", {"returns": "fraction"}),
        ("date,Fund\n2024-01-03,-50%\n2024-01-02,10%\n", {"returns": "percent"}),
        ("date,symbol,return\n2024-01-02,A,10\n2024-01-03,A,-50\n", {"returns": "percent"}),
        ("date,x,y\n2024-01-02,3,10\n2024-01-03,4,-50\n", {"returns": "percent", "columns": "close=y"}),
        ("date,x,y\n2024-01-02,3,10\n2024-01-03,4,-50\n", {"returns": "percent", "columns": "returns=y"}),
    ],
)
def test_one_column_of_returns(read, content, settings):
    assert read(content, **settings)["close"].tolist() == pytest.approx([110, 55])


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (MONTHS.replace("20.00", "about 20"), {"returns": "percent"}, "about 20' at line 6"),
        (MONTHS, {}, "look like returns.*--returns percent"),
        (MONTHS, {"returns": "fraction"}, "below -100%.*line 5.*--returns percent"),
        ("date,symbol,return\n2024-01-02,A,10\n2024-01-03,A,-50\n", {}, "holds returns.*--returns"),
        ("date,ret\n2024-01-02,-1\n2024-01-03,0.1\n", {"returns": "fraction"}, "has later rows"),
        ("date,close,dlret\n2024-01-02,5,-0.3\n2024-01-03,5,\n", {}, "delisting return in 1 row, at line 2"),
        ("date,open,high,low,close\n2024-01-02,5,5,5,5\n", {"returns": "percent"}, "these are prices"),
    ],
)
def test_returns_that_cannot_be_read_so(read, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, **settings)


def test_a_column_of_returns_beside_prices_is_used_only_on_request():
    bars = bars_of(100, 100, 99, returns=[NAN, 0, 0.1])
    assert load_bars(bars, adjust=True)["returns"][2] == 0.1
    assert load_bars(bars, adjust=True, returns="fraction")["close"].tolist() == pytest.approx([90, 90, 99])


@pytest.mark.parametrize("column", [[NAN, NAN, -0.3], [0, 0, -0.3], -0.3])
def test_a_delisting_return_moves_the_last_close(column):
    bars = load_bars(bars_of(10, 10, (10, 11, 9, 10), delisting_return=column))
    assert bars.loc[2, PRICES].tolist() == pytest.approx([10, 11, 7, 7])
    assert bars["delisted"].tolist() == [False, False, True]
    assert "delisted" not in load_bars(bars_of(10, 10, delisting_return=0.0))


@pytest.mark.parametrize("last", [0, (10, 10, 0, 0), (10, 11, 9, 0)])
@pytest.mark.parametrize("length", [3, 5])
@pytest.mark.parametrize("columns", [{}, {"volume": [5, 5, 0]}, {"adj_close": [5, 5, 0]}])
def test_a_last_close_of_zero_is_a_total_loss(last, length, columns):
    bars = load_bars(several(A=bars_of(*[10] * length), B=bars_of(10, 10, last, **columns))[::-1], adjust=True)
    assert bars["close"].iloc[-1] == 0
    assert bars["open"].iloc[-1] == (bars["close"].iloc[-2] if last else 0)
    assert bars["delisted"].tolist() == [False] * (length + 2) + [True]
    pd.testing.assert_frame_equal(load_bars(bars), bars)


@pytest.mark.parametrize(
    "bars",
    [
        several(A=bars_of(10, 10, 10, 10, 10), B=bars_of(10, 10, 0, 0)),
        several(A=bars_of(10, 10, 10, 10, 10), B=bars_of(10, 0, 10, 0)),
        bars_of(10, 10, 0, volume=[5, 5, 0]),
    ],
    ids=["repeated", "elsewhere too", "perhaps unfinished"],
)
def test_a_zero_that_may_be_a_placeholder_is_asked_about(bars):
    with pytest.raises(InputError, match=r"total loss or a missing price.*--trust zeros"):
        load_bars(bars)
    trusted = load_bars(bars, trust="zeros")
    assert trusted["close"].tolist()[-3:] == [10, 10, 0]
    assert trusted["delisted"].iloc[-1]


def test_a_last_day_without_prices_is_no_loss():
    day = bars_of(10, 10, 0, volume=[5, 5, 0])
    bars = load_bars(several(A=day, B=day))
    assert bars["close"].tolist() == [10] * 4
    assert "delisted" not in bars
    assert "delisted" not in load_bars(random_bars(20))


def test_a_delisting_return_of_0_marks_a_symbol_that_ends_early():
    bars = load_bars(several(A=bars_of(10, 11, 12), B=bars_of(20, 21)).assign(delisting_return=0.0))
    assert bars["delisted"].tolist() == [False, False, False, False, True]
    assert bars["close"].tolist() == [10, 11, 12, 20, 21]


def test_a_return_of_minus_100_percent_keeps_other_symbols_marks():
    bars = several(A=bars_of(10, 10, 10), B=bars_of(20, 20)).assign(ret=[0, 0, -1, 0, 0], delisted=[0, 0, 0, 0, 1])
    assert load_bars(bars, returns="fraction")["delisted"].tolist() == [False, False, True, False, True]

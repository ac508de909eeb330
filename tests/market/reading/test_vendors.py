"""Vendors' habits that would be misread silently, workbooks, wide tables and encodings."""

import os
import sys
import zipfile
from datetime import datetime, time

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, repriced, several
from tradesim import InputError, Notice, backtest, load_bars
from tradesim.market.reading.files import encoding as encodings

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

PRICES = ["open", "high", "low", "close"]
BARS = random_bars(40, every="D").assign(timestamp=pd.date_range("2024-01-01", periods=40)).set_index("timestamp")
BARS = BARS.round(4).reset_index()
CLOSES = pd.DataFrame(
    {name: random_bars(40, seed)["close"].round(3) for seed, name in enumerate(["AAA", "BBB", "CCC"])}
)
CLOSES = CLOSES.set_axis(pd.date_range("2024-01-01", periods=40, name="date"))
CLOSES.iloc[:15, 2] = np.nan


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        (tmp_path / "bars.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_bars(tmp_path / "bars.csv", **settings)

    return read


@pytest.mark.parametrize("name", ["pre_close", "preclose", "前收盘价"])
def test_an_ex_rights_price_adjusts_the_bars_once(name):
    bars = bars_of(20, 20, 10, 11, **{name: [20, 20, 10, 10]})
    with pytest.warns(Notice, match=f"adjusted 2 of 4 bars.*by {name}"):
        assert backtest(bars, fee_bps=0).equity.iloc[-1] == pytest.approx(11_000)
    for again in (load_bars(bars), load_bars(bars, adjust=True), bars.assign(adj_close=[10, 10, 10, 11])):
        assert backtest(again, fee_bps=0).equity.iloc[-1] == pytest.approx(11_000)
    assert backtest(bars, fee_bps=0, adjust=False).equity.iloc[-1] == pytest.approx(5500)


def test_ex_rights_prices_keep_to_their_symbol():
    bars = several(a=bars_of(30, 30, 15, 15, 5, pre_close=[1, 30, 15, 15, 5]), b=bars_of(7, 8, pre_close=[np.nan, 7]))
    assert load_bars(bars, adjust=True)["close"].tolist() == pytest.approx([5] * 5 + [7, 8])


def test_yesterdays_close_on_intraday_bars_adjusts_nothing():
    bars = random_bars(100, pre_close=100.0)
    with pytest.warns(Notice, match="adjusts nothing"):
        assert load_bars(bars, adjust=True)["close"].tolist() == bars["close"].tolist()


@pytest.mark.parametrize("row", [(-0.001, -0.001, -0.001, 0), (-1, -1, -1, -1), (0, 0, 0, 0)])
@pytest.mark.parametrize("every", [2, 9])
def test_holiday_rows_are_dropped_and_counted(row, every):
    bars, holidays = BARS.copy(), BARS.index % every == 1
    bars.loc[holidays, [*PRICES, "volume"]] = (*row, 0)
    with pytest.warns(Notice, match=f"dropped {holidays.sum()} rows"):
        pd.testing.assert_frame_equal(load_bars(bars), load_bars(BARS[~holidays]))


def test_negative_closes_are_no_holidays():
    assert len(load_bars(bars_of(18, -37, 10, volume=0))) == len(load_bars(bars_of(18, -37, 10))) == 3


@pytest.mark.parametrize("factor", [0.3, np.linspace(0.8, 1, 40), np.repeat([0.9, 1], [9, 31])])
def test_a_close_that_alone_is_adjusted_is_read_alone(read, factor):
    bars = several(AAA=BARS.assign(close=BARS["close"] * factor), BBB=BARS).rename(columns={"symbol": "tic"})
    with pytest.warns(Notice, match="the close is adjusted.*40 rows"):
        found = read(bars[["timestamp", "tic", "close", "high", "low", "open", "volume"]].to_csv(index=False))
    assert np.allclose(found[PRICES][:40].T, bars["close"][:40])
    assert np.allclose(found[PRICES][40:], BARS[PRICES])


def test_a_low_and_a_close_that_are_swapped_are_still_refused():
    with pytest.raises(InputError, match="swapped"):
        load_bars(BARS.rename(columns={"low": "close", "close": "low"}))


WIDE = {
    "a DataFrame": lambda read: load_bars(CLOSES),
    "a date column": lambda read: load_bars(CLOSES.reset_index()),
    "csv": lambda read: read(CLOSES.to_csv()),
    "european": lambda read: read(CLOSES[::-1].to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="#N/A")),
    "no name for the dates": lambda read: read(CLOSES.rename_axis(None).to_csv()),
    "dates last": lambda read: read(CLOSES.assign(Remarks="fine", Date=CLOSES.index).to_csv(index=False)),
    "day numbers": lambda read: read(CLOSES.set_axis(pd.RangeIndex(45292, 45332, name="date")).to_csv()),
    "a footer": lambda read: read(CLOSES.to_csv() + "Total,1,2,3\n"),
    "suffixes": lambda read: read(CLOSES.add_suffix("_Close").to_csv()),
    "two header lines": lambda read: read(CLOSES.to_csv().replace("date,AAA,BBB,CCC", "Ticker,AAA,BBB,CCC\nDate,,,")),
}


@pytest.mark.parametrize("form", WIDE)
def test_a_wide_table_of_closes(read, form):
    expected = CLOSES.rename_axis(columns="symbol").stack().dropna().rename("close").reset_index()
    with pytest.warns(Notice, match="closes of 3 symbols"):
        pd.testing.assert_frame_equal(WIDE[form](read), load_bars(expected))


@pytest.mark.parametrize("names", [["LOW", "T", "V"], ["005930", "000660", "600519"], ["BTC-USD", "^GSPC", "BRK.B"]])
def test_a_wide_tables_symbols_stay_as_written(read, names):
    assert set(read(CLOSES.set_axis(names, axis=1).to_csv())["symbol"]) == set(names)


def test_a_wide_tables_first_symbol_may_end_early(read):
    closes = CLOSES.copy()
    closes.iloc[-5:, 0] = None
    for bars in (read(closes.to_csv()), load_bars(closes)):
        assert bars["symbol"].value_counts().to_dict() == closes.count().to_dict()


def test_a_fault_in_a_wide_table_names_its_line(read):
    with pytest.raises(InputError, match=r"'1\.2\.3' at line 22"):
        read(CLOSES.to_csv().replace(str(CLOSES["CCC"].iloc[20]), "1.2.3"))


@pytest.mark.parametrize(
    "table",
    [
        BARS.set_axis(["date", "avaus", "ylin", "alin", "päätös", "vaihto"], axis=1),
        CLOSES.pct_change().reset_index(),
        CLOSES.set_axis(["bid", "ask", "size"], axis=1).reset_index(),
    ],
    ids=["unknown names", "returns", "quotes"],
)
def test_other_tables_are_not_taken_for_closes(table):
    with pytest.raises(InputError, match="--columns close=NAME"):
        load_bars(table)


def test_a_workbooks_first_sheet_gives_the_bars_of_its_csv(read, tmp_path):
    (tmp_path / "book").mkdir()
    with pd.ExcelWriter(path := tmp_path / "book/bars.xlsx") as book:
        BARS.to_excel(book, index=False, startrow=2, startcol=1)
        BARS[:3].to_excel(book, sheet_name="other")
        book.sheets["Sheet1"]["A1"] = "Prices, as of today"
    for source in (path, path.parent):
        pd.testing.assert_frame_equal(load_bars(source), read(BARS.to_csv(index=False)), check_exact=True)


def test_a_workbooks_codes_and_times_of_day(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["code", "date", "time", "close"])
    for hour in (9, 10):
        book.active.append([5930, datetime(2024, 1, 2), time(hour, 30), 1.234])
        book.active.cell(hour - 7, 1).number_format = "000000"
    book.save(tmp_path / "bars.xlsx")
    first = load_bars(tmp_path / "bars.xlsx").iloc[0]
    assert (first["symbol"], first["timestamp"], first["close"]) == ("005930", pd.Timestamp("2024-01-02 09:30Z"), 1.234)


def test_a_damaged_workbook_is_refused_and_one_beside_bars_is_passed_over(tmp_path):
    with zipfile.ZipFile(tmp_path / "notes.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<")
    with pytest.raises(InputError, match="no spreadsheet that can be read"):
        load_bars(tmp_path / "notes.xlsx")
    BARS.to_csv(tmp_path / "bars.csv")
    assert len(load_bars(tmp_path)) == 40


def late_symbols(names):
    return several(AAA=random_bars(1500), **dict.fromkeys(names, random_bars(5))).to_csv(index=False)


def test_cyrillic_symbols_far_into_a_file_stay_apart(read):
    content = late_symbols(["СБЕР", "ГАЗП"]).encode("cp1251")
    with pytest.warns(Notice, match="--encoding"):
        assert read(content)["symbol"].nunique() == 3
    assert "ГАЗП" in set(read(content, encoding="cp1251")["symbol"])


def test_a_byte_that_does_not_fit_names_the_setting(read, monkeypatch):
    content = late_symbols(["Nestlé"]).encode("cp1252")
    assert "Nestlé" in set(read(content)["symbol"])
    with pytest.raises(InputError, match="--encoding"):
        read(content, encoding="utf-8")
    with pytest.raises(InputError, match="no such encoding"):
        read(content, encoding="base64")
    monkeypatch.setattr(encodings, "SAMPLE_BYTES", 1000)
    with pytest.raises(InputError, match="--encoding"):
        read(content)


@pytest.mark.parametrize(
    ("encoding", "header", "name"),
    [
        *((page, "date,symbol,close", "Hermès £") for page in ("utf-8", "utf-8-sig", "utf-16-be", "utf-32", "cp1252")),
        ("cp1252", "date,symbol,close", "Peñoles"),
        ("cp1251", "Дата,symbol,Цена", "ГАЗП"),
        ("gb18030", "日期,股票代码,收盘", "贵州茅台"),
        ("cp932", "日付,symbol,終値", "トヨタ"),
        ("cp949", "날짜,symbol,종가", "삼성전자"),
        ("big5", "日期,symbol,收盤價", "台積電"),
        ("cp1254", "Tarih,symbol,Kapanış", "Şişecam"),
    ],
)
def test_column_names_tell_the_encoding(read, encoding, header, name):
    assert read(f"{header}\n2024-01-02,{name},5\n2024-01-03,{name},6\n".encode(encoding))["symbol"][0] == name


@pytest.mark.parametrize("volume", [0, 7, 329])
def test_a_whole_last_line_with_a_small_volume_is_kept(read, volume):
    above = "".join(f"2024-01-{day:02},10,11,9,10.5,329176\n" for day in range(1, 20))
    assert read(f"date,open,high,low,close,volume\n{above}2024-01-20,10,11,9,10.5,{volume}")["volume"][19] == volume


@pytest.mark.parametrize(
    "header", ["symbol,date,close\n", "code,date,close\n", "종목코드,날짜,종가\n", "id,date,close\n", ""]
)
@pytest.mark.parametrize("codes", [["005930"], ["000660", "005930"]])
def test_numeric_codes_stay_text(read, header, codes):
    content = header + "".join(f"{code},2024-01-0{day},7{day}\n" for code in codes for day in (2, 3, 4))
    assert list(read(content)["symbol"].unique()) == codes
    assert len(read(content, symbol="005930")) == 3


@pytest.mark.parametrize("date", ["2924-01-02", "2924-01-02T00:00:00Z", "1024-01-02 09:30:00"])
def test_a_year_that_a_clock_cannot_hold_is_refused(read, date):
    with pytest.raises(InputError, match="line 3"):
        read(f"date,close\n2024{date[4:]},1\n{date},2\n")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_are_not_utf_8(tmp_path):
    BARS.to_csv(tmp_path / os.fsdecode(b"caf\xe9.csv"), index=False)
    (tmp_path / os.fsdecode(b"th\xe9.parquet")).write_bytes(BARS.assign(close=BARS["open"]).to_parquet())
    assert load_bars(tmp_path)["symbol"].nunique() == 2


def test_polish_names_tell_their_code_page(read):
    rows = "".join(f"2024-01-0{day},Łódź,5,6,4,5\n" for day in (2, 3))
    assert read(f"Data,symbol,Otwarcie,Najwyższy,Najniższy,Zamknięcie\n{rows}".encode("cp1250"))["symbol"][0] == "Łódź"


def test_a_rolled_future_with_numeric_contracts_stays_one_series(read):
    assert read(BARS.assign(code=np.repeat(["0122", "0222"], 20)).to_csv(index=False))["symbol"].nunique() == 1


def test_a_bars_letters_are_not_taken_for_tickers(read):
    with pytest.raises(InputError, match="One-letter names"):
        read(BARS[["timestamp", "close", "volume"]].to_csv(index=False, header=["t", "c", "v"]))


@pytest.mark.parametrize("by_ticker", [False, True])
def test_headings_that_a_workbook_merges(by_ticker, tmp_path):
    parts = {"AAA": BARS.set_index("timestamp"), "BBB": repriced(BARS, 2).set_index("timestamp")}
    frame = pd.concat(parts, axis=1, names=["Ticker", "Price"]).rename_axis("Date")
    frame = frame if by_ticker else frame.swaplevel(axis=1).sort_index(axis=1)
    frame.to_excel(tmp_path / "bars.xlsx")
    pd.testing.assert_frame_equal(load_bars(tmp_path / "bars.xlsx"), load_bars(frame))


def test_a_column_of_dates_for_each_symbol_is_refused_if_they_differ(read):
    with pytest.raises(InputError, match="dates that differ"):
        read("Date,AAA,Date,BBB\n2024-01-02,5,2024-01-05,70\n2024-01-03,6,2024-01-08,71\n")

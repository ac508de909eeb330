"""The same three bars, saved in many ways, read the same."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tradesim.errors import InputError, Notice
from tradesim.market.reading import limits, load_bars
from tradesim.market.reading.tables import text

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.errors.Notice")

TIMES = pd.DatetimeIndex(["2024-01-12", "2024-01-15", "2024-01-16"], tz="UTC").as_unit("ns")
VALUES = {
    "open": [1000.5, 1010.0, 1020.75],
    "high": [1015.0, 1025.5, 1030.0],
    "low": [995.25, 1005.0, 1001.0],
    "close": [1010.0, 1021.0, 1002.5],
    "volume": [1500.0, 2_500_000.0, 300.0],
}
FRAME = pd.DataFrame({"timestamp": TIMES, **VALUES})
HEADER = "Date,Open,High,Low,Close,Volume"
ROW = "{t:%Y-%m-%d},{o},{h},{l},{c},{v}"


def rows(template, newest_first=False):
    lines = []
    for t, *numbers in FRAME.itertuples(index=False):
        named = dict(zip("ohlcv", numbers, strict=True))
        lines.append(template.format(t=t, s=int(t.timestamp()), money=named["v"] * named["c"], **named))
    return "\n".join(lines[::-1] if newest_first else lines) + "\n"


def european(english):
    return english.translate(str.maketrans(",.", ".,"))


def assert_same(bars, symbol="asset"):
    assert bars.timestamp.tolist() == TIMES.tolist()
    assert bars[list(VALUES)].to_dict("list") == VALUES
    assert list(bars.symbol.cat.categories) == [symbol]


def read(tmp_path, content, **settings):
    path = tmp_path / "bars.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_bars(path, **settings)


PLAIN = f"{HEADER}\n{rows(ROW)}"
LAYOUTS = {
    "plain": PLAIN,
    "no last newline": PLAIN.strip(),
    "windows": PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "blank lines": "\n" + PLAIN.replace("\n", "\n\n"),
    "tabs": PLAIN.replace(",", "\t"),
    "pipes": PLAIN.replace(",", " | "),
    "spaces": PLAIN.replace(",", "   "),
    "padded quotes": HEADER + "\n" + rows('{t:%Y-%m-%d}, "{o:,}", "{h:,}", "{l}", "{c}", "{v:,}"'),
    "trailing commas": HEADER + "\n" + rows(ROW + ","),
    "one quoted cell a line": "".join(f'"{line}"\n' for line in PLAIN.splitlines()),
    "titles": "sep=,\nPrices of Acme, Inc.\nFrom,2024-01-01,To,2024-02-01\n\n" + PLAIN,
    "comments": "# made by a script\n# " + HEADER + "\n" + rows(ROW) + "# end\n",
    "units line": HEADER + "\n,USD,USD,USD,USD,shares\n" + rows(ROW),
    "dashes line": HEADER + "\n-,-,-,-,-,-\n" + rows(ROW),
    "header twice": PLAIN + PLAIN,
    "total line": PLAIN + "Average,1010,1020,1000,1011,833933\n",
    "barchart": "Time,Open,High,Low,Last,Change,%Chg,Volume\n"
    + rows("{t:%m/%d/%Y},{o},{h},{l},{c},+1.5,-0.2%,{v}", newest_first=True)
    + '"Downloaded from Barchart.com as of 01-17-2024 10:00am CST"\n',
    "nasdaq": "Date,Close/Last,Volume,Open,High,Low\n" + rows("{t:%m/%d/%Y},${c},{v},${o},${h},${l}", True),
    "yahoo table": "Date\tOpen\tHigh\tLow\tClose*\tVolume\nJan 17, 2024\t0.24 Dividend\n"
    + rows("{t:%b %d, %Y}\t{o:,}\t{h:,}\t{l:,}\t{c:,}\t{v:,.0f}", True),
    "investing": '"Date","Price","Open","High","Low","Vol.","Change %"\n'
    '"01/16/2024","1,002.5","1,020.75","1,030.0","1,001.0","0.30K","-1.81%"\n'
    '"01/15/2024","1,021.0","1,010.0","1,025.5","1,005.0","2.5M","1.09%"\n'
    '"01/12/2024","1,010.0","1,000.5","1,015.0","995.25","1.5K","0.00%"\n',
    "german excel": "Datum;Eröffnung;Hoch;Tief;Schluss;Volumen\n"
    + european(rows("{t:%d,%m,%Y};{o:,} €;{h:,} €;{l:,} €;{c:,} €;{v:,.0f}")),
    "french excel": "Date;Ouverture;Plus haut;Plus bas;Clôture;Volume\n"
    + european(rows("{t:%d/%m/%Y};{o:_};{h:_};{l:_};{c:_};{v:_.0f}")).replace("_", "\u202f"),
    "swiss": HEADER + "\n" + rows("{t:%d.%m.%Y},CHF {o:_},CHF {h:_},CHF {l:_},CHF {c:_},{v:_}").replace("_", "'"),
    "tradingview": "time,open,high,low,close,Volume MA,Volume\n" + rows("{s},{o},{h},{l},{c},NaN,{v}"),
    "dukascopy": "Gmt time,Open,High,Low,Close,Volume\n" + rows("{t:%d.%m.%Y %H:%M:%S}.000,{o},{h},{l},{c},{v}"),
    "sierra chart": "Date, Time, Open, High, Low, Last, Volume, NumberOfTrades, BidVolume, AskVolume\n"
    + rows("{t.year}/{t.month}/{t.day}, 00:00:00, {o}, {h}, {l}, {c}, {v}, 5, 1, 2"),
    "metatrader 5": "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\t<SPREAD>\n"
    + rows("{t:%Y.%m.%d}\t00:00:00\t{o}\t{h}\t{l}\t{c}\t{v}\t0\t5"),
    "tiingo": "date,close,high,low,open,volume,adjClose,adjHigh,adjLow,adjOpen,adjVolume\n"
    + rows("{t:%Y-%m-%d},{c},{h},{l},{o},{v},5,6,4,5,9"),
    "coinmarketcap": "timeOpen;open;high;low;close;volume;timestamp\n"
    + rows("{t:%F}T00:00:00.000Z;{o};{h};{l};{c};{v};{t:%F}T23:59:59.999Z"),
    "money volume first": "unix,date,open,high,low,close,Volume USD,Volume BTC\n"
    + rows("{s}000,{t:%Y-%m-%d},{o},{h},{l},{c},{money},{v}"),
    "quantmod": '"A.Open","A.High","A.Low","A.Close","A.Volume"\n' + rows(ROW),
    "bid and ask": "date,bidopen,bidhigh,bidlow,bidclose,askopen,askhigh,asklow,askclose,volume\n"
    + rows("{t:%Y-%m-%d},{o},{h},{l},{c},1,1,1,1,{v}"),
    "calendar columns": "Year,Month,Day,Open,High,Low,Close,Volume\n"
    + rows("{t.year},{t.month},{t.day},{o},{h},{l},{c},{v}"),
    "pandas index": FRAME.to_csv(),
    "pandas numbered header": "0,1,2,3,4,5\n" + rows("{s}000,{o},{h},{l},{c},{v}"),
    "note over two lines": HEADER + ",Note\n" + rows(ROW + ',"one\ntwo"'),
    "no header": rows(ROW),
    "no header, title": "Acme daily\n" + rows(ROW),
    "ninjatrader": rows("{t:%Y%m%d %H%M%S};{o};{h};{l};{c};{v}"),
    "kraken": rows("{s},{o},{h},{l},{c},{v},17"),
    "compact clock": rows("{t:%Y%m%d},0,{o},{h},{l},{c},{v}"),
    "coinbase json": "[" + rows("[{s},{l},{h},{o},{c},{v}],", True).strip(",\n") + "]",
    "kucoin json": '{"code":"200000","data":[' + rows('["{s}","{o}","{c}","{h}","{l}","{v}"],').strip(",\n") + "]}",
    "kraken json": '{"error":[],"result":{"last":1,"XBTUSD":['
    + rows('[{s},"{o}","{h}","{l}","{c}","{c}","{v}",9],').strip(",\n")
    + "]}}",
    "polygon json": '{"results":['
    + rows('{{"v":{v},"o":{o},"c":{c},"h":{h},"l":{l},"t":{s}000}},').strip(",\n")
    + "]}",
    "oanda json": '{"candles":['
    + rows('{{"volume":{v},"time":"{t:%FT%T}Z","mid":{{"o":"{o}","h":"{h}","l":"{l}","c":"{c}"}}}},').strip(",\n")
    + "]}",
    "alpha vantage json": '{"Meta Data":{"2. Symbol":"A"},"Time Series (Daily)":{'
    + rows('"{t:%F}":{{"1. open":"{o}","2. high":"{h}","3. low":"{l}","4. close":"{c}","5. volume":"{v}"}},')[:-2]
    + "}}",
    "yahoo json": json.dumps(
        {"chart": {"result": [{"timestamp": (TIMES.asi8 // 10**9).tolist(), "indicators": {"quote": [VALUES]}}]}}
    ),
    "json lines": FRAME.to_json(orient="records", lines=True, date_format="iso"),
    **{
        f"pandas json {orient}": FRAME.to_json(orient=orient, date_format="iso")
        for orient in ("records", "columns", "index", "split", "table", "values")
    },
    "pandas json by time": FRAME.set_index("timestamp").to_json(date_format="iso"),
}
WITH_SYMBOL = {
    "finam": "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n"
    + rows("NA,D,{t:%Y%m%d},000000,{o},{h},{l},{c},{v}"),
    "metastock": rows("NA,D,{t:%Y%m%d},{o},{h},{l},{c},{v}"),
    "yfinance": "Price,Close,High,Low,Open,Volume\nTicker,NA,NA,NA,NA,NA\nDate,,,,,\n"
    + rows("{t:%F},{c},{h},{l},{o},{v}"),
    "yfinance by ticker": "Ticker,NA,NA,NA,NA,NA\nPrice,Open,High,Low,Close,Volume\nDate,,,,,\n" + rows(ROW),
    "yfinance reset": HEADER + "\n,NA,NA,NA,NA,NA\n" + rows(ROW),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(tmp_path, name):
    assert_same(read(tmp_path, LAYOUTS[name]))


@pytest.mark.parametrize("name", WITH_SYMBOL)
def test_layout_that_names_its_symbol(tmp_path, name):
    assert_same(read(tmp_path, WITH_SYMBOL[name]), "NA")


@pytest.mark.parametrize(
    ("encoding", "header"),
    [
        *((encoding, HEADER) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        ("cp1252", "Datum,Eröffnung,Hoch,Tief,Schluss,Stück"),
        ("cp1251", "Дата,Откр.,Макс.,Мин.,Цена,Объём"),
        ("gbk", "日期,开盘,最高,最低,收盘,成交量"),
        ("cp932", "日付,始値,高値,安値,終値,出来高"),
    ],
)
def test_encoding(tmp_path, encoding, header):
    assert_same(read(tmp_path, f"{header}\n{rows(ROW)}".encode(encoding)))


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("inner.csv", content)
        file.writestr("__MACOSX/._inner.csv", b"\0")
    return archive.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress, zstd, zipped])
@pytest.mark.parametrize("form", ["to_csv", "to_parquet", "to_feather"])
def test_format_is_known_by_content_not_by_name(tmp_path, pack, form):
    content = io.BytesIO()
    getattr(FRAME, form)(content)
    bars = read(tmp_path, pack(content.getvalue()))
    assert_same(bars)
    bars.loc[0, ["timestamp", "close", "volume"]] = [TIMES[1], 1.0, 2.0]  # nothing is read-only


INDEXED = FRAME.set_index("timestamp")
FRAMES = {
    "unnamed index": INDEXED.rename_axis(None).rename(columns=str.title),
    "index and column": FRAME.set_index("timestamp", drop=False),
    "zoneless seconds": FRAME.assign(timestamp=TIMES.tz_localize(None).as_unit("s")),
    "other zone": FRAME.assign(timestamp=TIMES.tz_convert("Asia/Tokyo")),
    "dates": FRAME.assign(timestamp=TIMES.date),
    "periods": INDEXED.tz_localize(None).to_period("D"),
    "date and clock": FRAME.drop(columns="timestamp").assign(date=TIMES.date, time=TIMES.time),
    "objects": FRAME.astype(object),
    "text": FRAME.astype(str),
    "nullable": FRAME.convert_dtypes(),
    "arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "float32": FRAME.astype(dict.fromkeys(VALUES, "float32")),
    "shuffled": FRAME.iloc[[1, 2, 0]],
    "unnamed columns": pd.DataFrame(np.column_stack([TIMES.asi8 // 10**6, *VALUES.values()])),
}


@pytest.mark.parametrize("name", FRAMES)
def test_frame(name):
    before = FRAMES[name].copy()
    bars = load_bars(FRAMES[name])
    assert_same(bars)
    bars.loc[0, "close"] = -1.0
    pd.testing.assert_frame_equal(FRAMES[name], before)


TWO = {"B": INDEXED, "A": INDEXED * 2}


@pytest.mark.parametrize(
    "frame",
    [
        pd.concat(TWO, axis=1),
        pd.concat(TWO, axis=1).swaplevel(axis=1),
        pd.concat(TWO, axis=1).swaplevel(axis=1).reset_index(),
        pd.concat(TWO),
        pd.concat(TWO, names=["Ticker"]).swaplevel().sort_index(),
        pd.concat(TWO, names=["Name"]).reset_index(),
    ],
)
def test_several_symbols_in_a_frame_and_in_its_csv(tmp_path, frame):
    for bars in (load_bars(frame), read(tmp_path, frame.to_csv())):
        assert bars.symbol.tolist() == ["A"] * 3 + ["B"] * 3
        assert bars.close.tolist() == [2020, 2042, 2005, *VALUES["close"]]


def test_symbols_as_json_keys(tmp_path):
    records = json.loads(FRAME.to_json(orient="records", date_format="iso"))
    assert_same(read(tmp_path, json.dumps({"bars": {"A": records, "B": records}}), symbol="B"), "B")


def test_a_code_keeps_its_zeros_and_a_rolling_contract_is_no_symbol(tmp_path):
    assert_same(read(tmp_path, f"{HEADER},ticker\n" + rows(ROW + ",000001")), "000001")
    assert_same(load_bars(FRAME.assign(contract=["H4", "H4", "M4"])))


@pytest.mark.parametrize(
    "columns",
    [
        "date,open,high,low,close,volume",
        ["timestamp", "open", "high", "low", "close", "volume"],
        "timestamp=When,open=A,high=B,low=D,close=E,volume=F",
        {"date": "when", "open": 2, "high": 3, "low": 4, "close": 5, "volume": 6},
    ],
)
def test_columns_named_by_the_user_also_when_read_again(tmp_path, columns):
    bars = read(tmp_path, "When,A,B,D,E,F\n" + rows(ROW), columns=columns)
    assert_same(bars)
    assert_same(load_bars(bars, columns=columns))


def test_spread_in_points_is_not_spread_bps(tmp_path):
    assert list(read(tmp_path, LAYOUTS["metatrader 5"]).columns[7:]) == ["<VOL>", "<SPREAD>"]


def test_fixed_point_prices(tmp_path):
    raw = (INDEXED * 1e9).astype(int).assign(volume=INDEXED.volume).set_axis(pd.Index(TIMES.asi8, name="ts_event"))
    with pytest.warns(Notice, match="divided by 1e9"):
        assert_same(read(tmp_path, raw.to_csv()))


def test_a_comma_that_reads_both_ways_is_asked_about(tmp_path):
    content = "date;close\n2024-01-15;1,234\n2024-01-16;1,240\n"
    with pytest.raises(InputError, match=r"'1,234', at line 2.*--decimal"):
        read(tmp_path, content)
    assert read(tmp_path, content, decimal=",").close.tolist() == [1.234, 1.24]
    assert read(tmp_path, content, decimal=".").close.tolist() == [1234, 1240]


def test_signs_and_percentages(tmp_path):
    content = "date,close,funding_rate\n2024-01-15,($1.50),0.01%\n2024-01-16,−2.5,\n2024-01-17,-$3,1e-4\n"
    bars = read(tmp_path, content)
    assert bars.close.tolist() == [-1.5, -2.5, -3]
    np.testing.assert_array_equal(bars.funding_rate, [1e-4, np.nan, 1e-4])


def test_a_download_cut_short_loses_its_last_line(tmp_path):
    with pytest.warns(Notice, match="line 5, which is cut short"):
        assert_same(read(tmp_path, PLAIN + "2024-01-17,1002,1003,1001,10"))


def test_lines_are_counted_through_chunks_titles_and_blanks(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARS", 300)
    lines = ["Title", HEADER, *(f"{day:%F},2,3,1,2,5" for day in pd.date_range("2024-01-01", periods=90))]
    lines[30], lines[50] = "", lines[50].removesuffix(",5")
    assert len(read(tmp_path, "\n".join(lines))) == 89
    lines[80] = lines[80].replace(",3,", ",x,")
    with pytest.raises(InputError, match="high is 'x' at line 81"):
        read(tmp_path, "\n".join(lines))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER + "\n", "no rows of bars"),
        ("Dear all,\nno bars today.\n", "no table of bars"),
        ("<!DOCTYPE html><html>", "web page"),
        (bytes(range(256)), "not a file of bars"),
        (b"PAR1 and no more", "damaged"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-20], "damaged"),
        ("[[1705017600, 1, 2", "not valid JSON"),
        ('{"error": "too many requests"}', "holds no bars"),
        ("[" * 5_000, "not a list of bars"),
        ("```json\n[[1705017600, 1, 2, 1, 2, 5], [1705104000, 1, 2, 1, 2, 5]]\n```\n", "JSON from line 2"),
        (PLAIN.replace("Close", "Fin"), r"no column for the close among Date, .*Fin.*--columns close=NAME"),
        (PLAIN.replace("Low", "Other"), "no column for the low"),
        (PLAIN.replace("Volume", "close"), "could both be the close"),
        ("open,high,low,close\n1,2,1,2\n2,3,1,2\n", "no column of dates"),
        (PLAIN.replace("1021.0,", ""), "a field seems to be missing.*line 3"),
        (rows("{s},55,{c},{h},{l},{o},{v}"), "no header.*--columns"),
        (PLAIN.replace("1021.0", "1,021.0"), "line 3 has 7 fields where 6"),
        (PLAIN.replace("1021.0", '"10,21"'), "close is '10,21' at line 3"),
        (PLAIN.replace("1025.5", '"1025.5'), "quote opened at line 3"),
        (rows("{t:%F},{h},{o},{c},{l}"), "no header.*--columns"),
        ("date,close\n2024-01-15,110'165\n2024-01-16,110'310\n", "32nds"),
        ("x" * 1_100_000, "line of over 1,000,000"),
        ("x," * 30_000, "over the limit of 20,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusal_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("MAX_ROWS", FRAME.to_parquet()),
        ("MAX_TEXT_BYTES", gzip.compress(PLAIN.encode())),
        ("MAX_TEXT_BYTES", zipped(PLAIN)),
        ("MAX_JSON_BYTES", LAYOUTS["json lines"]),
    ],
    ids=["rows", "gzip", "zip", "json"],
)
def test_limits(tmp_path, monkeypatch, limit, content):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match="limit"):
        read(tmp_path, content)


def daily(header, template, days=10):
    return header + "\n" + "".join(f"2024-01-{day:02},{template}\n" for day in range(1, days + 1))


@pytest.mark.parametrize(
    ("header", "whole", "cut"),
    [
        ("Date,Open,High,Low,Close", "105.5,106,104.25,104.75", "105.5,106,104.25,10"),
        ("Date,Open,High,Low,Close", "105.5,106,104.25,104.75", "105.5,106,104.25,104"),
        ("Date,Open,High,Low,Close", "105.5,106,104.25,104.70", "105.5,106,104.25,104.7"),
        ("Date,Open,High,Low,Close", "105.5,106,104.25,104.75", "105.5,106,104.25,"),
        ("Date,Close", "104.75", "10"),
        ("Date,Close", "104.75", "104."),
        ("Date,Close", '"104.75"', '"104.7'),
        ("Date,Close,Symbol", "104.75,AAPL", "104.75,AA"),
    ],
)
def test_a_last_line_cut_inside_its_last_field_is_dropped(tmp_path, header, whole, cut):
    above = daily(header, whole)
    with pytest.warns(Notice, match="line 12, which is cut short"):
        bars = read(tmp_path, f"{above}2024-01-11,{cut}")
    pd.testing.assert_frame_equal(bars, read(tmp_path, above))
    assert len(read(tmp_path, f"{above}2024-01-11,{whole}")) == 11


def test_a_short_last_number_that_fits_is_kept(tmp_path):
    above = daily("Date,Open,High,Low,Close", "105.5,106,104.25,104.75")
    assert read(tmp_path, above + "2024-01-11,105.5,106,104.25,105").close.iloc[-1] == 105
    assert read(tmp_path, daily("Date,Close", "100.25") + "2024-01-11,99").close.iloc[-1] == 99


@pytest.mark.parametrize("header", ["Date,AAPL,C,MSFT,V,T", "Date,AAPL,C,MSFT,V,O", "Date,AAPL,C,H,L,O"])
def test_one_letter_tickers_are_not_a_bars_fields(tmp_path, header):
    content = daily(header, "200,100,300,250,50")
    closes = read(tmp_path, content).groupby("symbol")["close"].first()
    assert closes[header.split(",")[1:]].tolist() == [200, 100, 300, 250, 50]
    bars = read(tmp_path, content, columns="close=AAPL")
    assert bars.loc[0, [*VALUES, "C"]].tolist() == [200, 200, 200, 200, 0, 100]


def test_one_letter_names_that_make_bars_are_read(tmp_path):
    assert_same(read(tmp_path, "T;O;H;L;C;V\n" + european(rows("{t:%F};{o:,};{h:,};{l:,};{c:,};{v}"))))
    assert read(tmp_path, daily("Date,V", "250")).close[0] == 250


def test_a_missing_high_can_be_given_by_position(tmp_path):
    content = daily("Date,Open,Close,Low", "10,11,9")
    with pytest.raises(InputError, match="high=3 uses the close: 3 is its position"):
        read(tmp_path, content)
    assert read(tmp_path, content, columns="high=3").high[0] == 11


@pytest.mark.parametrize("names", ["Stuecke,Volumen", "Stück,Volume", "Shares,Volume"])
def test_units_beat_money_as_the_volume(tmp_path, names):
    assert read(tmp_path, daily(f"Date,Close,{names}", "50,700,35100")).volume[0] == 700


def test_up_and_down_add_up_to_the_volume(tmp_path):
    with pytest.warns(Notice, match="'Up' plus 'Down'"):
        assert read(tmp_path, daily("Date,Close,Up,Down", "50,100,200")).volume[0] == 300
    assert read(tmp_path, daily("Date,Close,Up,Down,Vol", "50,100,200,7")).volume[0] == 7
    for signals in ("1,0", "51.5,48.5"):
        assert read(tmp_path, daily("Date,Close,Up,Down", f"50,{signals}")).volume[0] == 0


@pytest.mark.parametrize("path", ["", " "])
def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch, path):
    (tmp_path / "bars.csv").write_text(PLAIN)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="path of the bars is empty"):
        load_bars(path)


def test_a_point_that_reads_both_ways_beside_semicolons_is_asked_about(tmp_path):
    content = "date;close\n2024-01-15;16.993\n2024-01-16;17.022\n"
    with pytest.raises(InputError, match=r"'16\.993', at line 2.*--decimal"):
        read(tmp_path, content)
    assert read(tmp_path, content, decimal=",").close.tolist() == [16993, 17022]
    assert read(tmp_path, content, decimal=".").close.tolist() == [16.993, 17.022]
    with pytest.raises(InputError, match=r"'1\.500', at line 2.*--decimal"):
        read(tmp_path, "date;close;volume\n2024-01-15;16;1.500\n2024-01-16;17;900\n")


@pytest.mark.parametrize(("first", "closes"), [("998", [998, 1002]), ("1", [1, 1.002])])
def test_a_point_is_read_so_that_prices_do_not_leap(tmp_path, first, closes):
    with pytest.warns(Notice, match="thousandfold"):
        assert read(tmp_path, f"date;close\n2024-01-15;{first}\n2024-01-16;1.002\n").close.tolist() == closes

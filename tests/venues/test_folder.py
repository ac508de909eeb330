"""The folder of fetched bars, and the command: updates, interruptions, names, keys and mistakes."""

import json
import logging
import os
import subprocess
import threading
import traceback
from pathlib import Path

import pandas as pd
import pytest
from pyarrow import parquet

import tradesim
from tests.support.commands import in_process
from tests.support.venues import ENVIRONMENT, GUARDED_SCRIPT, KEY, SECRET, Alpaca, Binance, Bybit, Yahoo
from tests.support.venues.fetching import BTC, assert_holds, coin_bars, fetch, record, stock_bars, stored
from tradesim.errors import InputError
from tradesim.venues.fetching.folder import file_name

pytestmark = [pytest.mark.filterwarnings("ignore::tradesim.Notice"), pytest.mark.slow]
PROJECT = Path(__file__).parents[2]
DAILY = {"every": "1d", "start": "2024-01-01"}


def first_asked(venue):
    starts = [int(request.params["start"]) for request in venue.requests if "kline" in request.path]
    return pd.Timestamp(min(starts), unit="ms", tz="UTC")


def test_later_runs_add_new_bars_earlier_bars_and_symbols_and_ask_for_little_else(tmp_path):
    bars = coin_bars(3000)
    ether = coin_bars(3000, "ETH/USDT:USDT", seed=1)
    with Bybit(pd.concat([bars, ether]), now="2020-04-01 00:30") as venue:
        fetch(venue, tmp_path, BTC, start="2020-02-01")
        venue.reset(now="2020-04-02 00:30")
        summary, notices = fetch(venue, tmp_path, BTC, start="2020-02-01")
        assert (summary[BTC]["added"], notices) == (24, "")
        assert first_asked(venue) == pd.Timestamp("2020-03-31 14:00", tz="UTC")

        venue.reset(now="2020-06-01")
        fetch(venue, tmp_path, BTC, end="2020-01-10")  # The hole up to the stored bars is filled too.
        assert_holds(tmp_path, bars[: 92 * 24])
        fetch(venue, tmp_path, BTC, start="2020-05-01")
        _, notices = fetch(venue, tmp_path, "ETH/USDT:USDT")
    assert f"also holds {BTC}, which this command did not update" in notices
    assert_holds(tmp_path, pd.concat([bars, ether]))
    assert len(record(tmp_path, BTC)["searched"]) == 1
    assert record(tmp_path, BTC)["revisions"] == []


def test_a_revision_is_stored_with_the_old_value_and_a_withdrawn_bar_is_kept(tmp_path):
    bars = coin_bars(100)
    revised = bars.copy()
    revised.loc[95, "volume"] = 1234.0
    with Bybit(bars, now="2020-01-05 04:30") as venue:
        fetch(venue, tmp_path)
        venue.list_bars(revised.drop(96))
        summary, notices = fetch(venue, tmp_path)
    assert summary[BTC]["revised"] == 1
    assert "has changed 1 of the stored bars" in notices
    (revision,) = record(tmp_path, BTC)["revisions"]
    assert (revision["timestamp"], revision["column"]) == ("2020-01-04T23:00:00+00:00", "volume")
    assert (revision["old"], revision["new"]) == (bars["volume"][95], 1234)
    assert_holds(tmp_path, revised)


def test_a_fetch_that_is_killed_half_way_leaves_a_readable_folder_and_resumes(tmp_path):
    bars = coin_bars(24_000)
    half_way = threading.Event()
    killed = threading.Event()

    def stall_half_way(request):
        if "kline" in request.path and int(request.params["start"]) >= bars["timestamp"][12_000].value // 10**6:
            half_way.set()
            killed.wait()

    with Bybit(bars) as venue:
        venue.on_request = stall_half_way
        arguments = f"data fetch bybit {BTC} --every 1h --start 2020-01-01 --url {venue.url} --out".split()
        with subprocess.Popen([*GUARDED_SCRIPT, *arguments, tmp_path], cwd=PROJECT, stderr=subprocess.PIPE) as process:
            try:
                assert half_way.wait(300)
                with pytest.raises(InputError, match="Another fetch is writing"):
                    fetch(venue, tmp_path)
            finally:
                process.kill()
                killed.set()
            assert f"{BTC} to 2020-".encode() in process.stderr.read()
        assert len(tradesim.load_bars(tmp_path)) == 10_000
        (tmp_path / f".{file_name(BTC)}.{process.pid}.partial").write_bytes(b"PAR1")  # as a kill during a save leaves

        venue.on_request = None
        venue.reset()
        summary, _ = fetch(venue, tmp_path)
    assert summary[BTC]["added"] == 14_000
    assert first_asked(venue) >= bars["timestamp"][9990]
    assert not list(tmp_path.glob(".*.partial"))
    assert_holds(tmp_path, bars)


def test_an_interrupted_fetch_of_earlier_bars_resumes(tmp_path):
    bars = coin_bars(2000)
    with Binance(bars) as venue:
        fetch(venue, tmp_path, start="2020-03-15")
        venue.faults.script("ban", "kline", after=1)
        with pytest.raises(InputError, match="418"):
            fetch(venue, tmp_path)
        assert len(record(tmp_path, BTC)["searched"]) == 2
        fetch(venue, tmp_path)
    assert_holds(tmp_path, bars)


@pytest.mark.parametrize("vendor", [Yahoo, Alpaca])
def test_any_symbol_makes_a_safe_file_and_keeps_its_text(vendor, tmp_path):
    symbols = ["^GSPC", "../X", "BRK-B", "BRK.B", "CON", "README", "_A", "EURUSD=X", "A?B#C", "NA", "0700", "M&M.NS"]
    out = tmp_path / "bars"
    with vendor(pd.concat([stock_bars(5, symbol, seed=seed) for seed, symbol in enumerate(symbols)])) as venue:
        fetch(venue, out, **DAILY)
    assert list(tmp_path.iterdir()) == [out]
    assert set(tradesim.load_bars(out)["symbol"]) == set(symbols)
    assert not (out / "CON.parquet").exists()


def test_file_names_differ_even_where_case_is_ignored():
    names = [file_name(symbol) for symbol in ("AB", "ab", "A/B", "A:B", "日本", "中国", "x" * 999, "../x")]
    assert len({name.lower() for name in names}) == len(names)
    assert all(len(name) < 100 and name[0].isalnum() and name.isascii() and "/" not in name for name in names)


def test_no_key_is_found_anywhere_after_a_failing_fetch_at_the_debug_level(tmp_path, monkeypatch, caplog, capfd):
    class Echoing(Alpaca):
        def fault_reply(self, fault):
            return super().fault_reply(fault)._replace(body=f"Refused {KEY} with {SECRET}")

    monkeypatch.setattr(os, "environ", os.environ | ENVIRONMENT)
    caplog.set_level(logging.DEBUG)
    with Echoing(pd.concat([stock_bars(10), stock_bars(10, "BBB")])) as venue:
        venue.faults.script("blocked", "corporate-actions", after=1)
        with pytest.raises(InputError, match="Refused") as caught:
            in_process(f"data fetch alpaca AAA BBB --start 2024-01-01 --out {tmp_path} --url {venue.url}")
    assert venue.requests[0].headers["APCA-API-SECRET-KEY"] == SECRET
    assert "/v2/stocks/bars" in caplog.text
    files = [file.read_bytes().decode("latin-1") for file in tmp_path.iterdir()]
    assert len(files) >= 2
    everything = "".join([caplog.text, *capfd.readouterr(), *traceback.format_exception(caught.value), *files])
    assert "MARKER" not in everything


def test_the_command_prints_a_table_or_json_and_other_commands_read_its_folder(tmp_path):
    bars = pd.concat([stock_bars(90, dividends={"2024-04-16": 0.3}), stock_bars(90, "BBB", splits={"2024-04-22": 2})])
    out = tmp_path / "bars"
    with Yahoo(bars) as venue:
        line = f"data fetch yahoo AAA,BBB --start 2024-01-01 --out {out} --url {venue.url}"
        assert in_process(line).splitlines()[1].split()[:5] == ["AAA", "90", "90", "0", "0"]
        result = json.loads(in_process(f"{line} --json"))
    assert (result["symbols"]["BBB"]["added"], result["notices"]) == (0, [])
    assert record(out, "AAA")["url"] == venue.url
    assert json.loads(in_process(f"data inspect {out} --json"))["rows"] == 180
    in_process(f"data convert {out} {tmp_path / 'weekly.parquet'} --resample 1w")
    weekly = tradesim.load_bars(tmp_path / "weekly.parquet", symbol="BBB")
    assert weekly["close"].pct_change().abs().max() < 0.1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("binanse A", "no source 'binanse'. Did you mean 'binance'"),
        ("yahoo A --every 1w", "Fetch 1d, then"),
        ("yahoo A --every 4h", "yahoo has no bars of 4h. It has 1min, 2min"),
        ("bybit A --every 7min", "bybit has no bars of 7min"),
        ("yahoo A --feed iex", "Alpaca's feeds"),
        ("yahoo A --end 01/02/2024", "is not a date"),
        ("yahoo A --end 2019", "no time between"),
        ("yahoo ,", "at least one symbol"),
        ("yfinance A", "Did you mean 'yahoo'"),
        ("bybit a/b A/B", "differ only by case"),
        ("alpaca A", "Set APCA_API_KEY_ID and APCA_API_SECRET_KEY"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(arguments, cause, tmp_path, monkeypatch):
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    with Yahoo(stock_bars(5)) as venue, pytest.raises(InputError, match=cause):
        in_process(f"data fetch {arguments} --start 2024-01-01 --out {tmp_path} --url {venue.url}")
    assert not venue.requests


def test_files_that_are_not_as_they_were_fetched_are_never_overwritten(tmp_path):
    file = tmp_path / "AAA.parquet"

    def assert_refused(cause, out=tmp_path):
        content = file.read_bytes()
        with pytest.raises(InputError, match=cause):
            fetch(venue, out, **DAILY)
        assert file.read_bytes() == content

    with Alpaca(pd.concat([stock_bars(5), stock_bars(5, "BBB")])) as venue:
        fetch(venue, tmp_path, **DAILY)
        table = parquet.read_table(file)
        assert_refused("Cannot use .* as a folder", out=file)

        newer = table.schema.metadata[b"tradesim.fetched"].replace(b'"format_version":1', b'"format_version":2')
        parquet.write_table(table.replace_schema_metadata({"tradesim.fetched": newer}), file)
        assert_refused("format version 2")
        file.write_bytes(file.read_bytes()[:-20])
        assert_refused("is damaged")
        table.to_pandas().assign(feature_mine=1.0).to_parquet(file)
        assert_refused("changed or written by another program")
        (tmp_path / "BBB.parquet").unlink()
        assert_refused("holds other files of bars")

        file.unlink()
        fetch(venue, tmp_path, **DAILY)
    assert len(stored(tmp_path)) == 10

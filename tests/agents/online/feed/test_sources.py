"""Follow mode's sources: growing files and folders, pipes, and what can go wrong in them."""

import json
import signal
import subprocess
import warnings

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support import paper
from tests.support.commands import SCRIPT, json_result
from tests.support.paper import online, runner_at
from tradesim.errors import InputError
from tradesim.market.reading.feed import open_feed, sources
from tradesim.market.synthetic import planted_signal

pytestmark = pytest.mark.slow
BARS = planted_signal(110, 0.15, 3, phi=0.5).drop(columns="symbol").set_index("timestamp").round(4).reset_index()
HEADER, *LINES = BARS.to_csv(index=False).splitlines(keepends=True)
FOLLOW = {"frozen": True, "follow": True}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(sources, "POLL_SECONDS", 0)


def follow(source, policy, folder, steps, **given):
    """Polls after each step of a generator that writes. Returns the faults counted and the notices."""
    source.touch()
    with (
        runner_at(folder, policy, FOLLOW | given, streamed=True) as runner,
        warnings.catch_warnings(record=True, action="always") as notices,
    ):
        files = open_feed(source, runner.settings, runner.state.bar_ns, runner.faults, runner.state)
        for _ in steps:
            if (arrived := files.poll()) is not None:
                list(runner.trade(arrived))
        files.close()
    return +runner.faults.skipped, [str(notice.message) for notice in notices]


def appending(path, content, size):
    with path.open("wb", buffering=0) as file:
        for at in range(0, len(content), size):
            yield file.write(content[at : at + size])


FORMS = {
    "csv": lambda: (HEADER + "".join(LINES)).encode(),
    "windows": lambda: (
        ("Prices\n\n" + BARS.to_csv(index=False, sep=";", decimal=",")).replace("\n", "\r\n").encode("utf-16")
    ),
    "json lines": lambda: BARS.to_json(orient="records", lines=True, date_format="iso").encode(),
    "json": lambda: BARS.to_json(orient="records", date_format="iso", indent=1).encode(),
    "parquet": BARS.to_parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_grows_in_pieces_cut_anywhere(form, tmp_path, band, folder):
    content = FORMS[form]()
    found, _ = follow(tmp_path / "bars", band, folder, appending(tmp_path / "bars", content, len(content) // 70 | 1))
    assert not found
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


@pytest.mark.parametrize("size", [150, 10**6])
def test_bad_lines_are_reported_and_never_traded(size, tmp_path, band, folder):
    lines, stamp = list(LINES), "2000-01-04 06:30:00+00:00"
    lines[80:80] = [
        LINES[79],
        LINES[10].replace(",", ",1", 4),
        "2000-01-02 00:30:00+00:00,1,2,1,1,5,0\n",
        f"{stamp},100,90,110,100,5,0\n",
        f"{stamp},100,abc,90,100,5,0\n",
        f"{stamp},100,101,99,10\n",
        f"{stamp},100,101,99,10{LINES[80]}",
        "2000-01-04 07:30:00+00:00,-1,-1,-1,-1,5,0\n",
        "2200-01-04 07:30:00+00:00,1,1,1,1,5,0\n",
        "not a time,100,101,99,100,5,0\n",
        "\n",
        HEADER,
    ]
    content = (HEADER + "".join(lines) + "2001-01-01 00:00:00+00:00,100,101,99,100,5,0.1").encode()
    found, notices = follow(tmp_path / "bars.csv", band, folder, appending(tmp_path / "bars.csv", content, size))
    assert found == {"repeated": 2, "late": 1, "malformed": 9}
    assert any("skipped line 85, which is malformed: high is below low" in notice for notice in notices)
    assert any("half-written" in notice for notice in notices)
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


def test_a_file_that_is_rewritten_with_its_latest_bars(tmp_path, band, folder):
    def steps():
        for stop in range(30, 111, 20):
            yield (tmp_path / "bars.csv").write_text(HEADER + "".join(LINES[stop - 30 : stop]))

    assert follow(tmp_path / "bars.csv", band, folder, steps())[0] == {"repeated": 40}
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


def test_a_folder_of_pieces_and_then_another_symbol_across_a_restart(tmp_path, band, folder):
    (source := tmp_path / "bars").mkdir()

    def steps():
        yield
        yield BARS[:70].to_csv(source / "btc_9.csv", index=False)
        yield BARS[70:71].to_parquet(source / "btc_10.parquet")
        yield BARS.to_csv(source / "eth.csv.gz", index=False)

    assert not follow(source, band, folder, steps())[0]
    BARS[71:].to_csv(source / "btc_11.csv", index=False)
    assert follow(source, band, folder, [None])[0] == {"repeated": 181}
    fills = tradesim.backtest(BARS, band).fills
    paper.assert_fills(folder, pd.concat([fills, fills.assign(symbol="eth")]))


def test_dates_that_read_two_ways_are_asked_about(tmp_path, band, folder):
    BARS.to_csv(path := tmp_path / "bars.csv", index=False, date_format="%d/%m/%Y %H:%M")
    with pytest.raises(InputError, match="--day-first"):
        follow(path, band, folder, [None])
    follow(path, band, folder, [None], day_first=True)
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


def test_a_source_that_is_wrong_from_its_start_is_refused(tmp_path, band):
    with pytest.raises(InputError, match="No such file"):
        online(tmp_path / "absent.csv", band, None, FOLLOW)
    BARS.drop(columns="feature_signal").to_csv(path := tmp_path / "bars.csv", index=False)
    with pytest.raises(InputError, match="feature_signal"):
        online(path, band, None, FOLLOW)
    BARS.rename(columns={"high": "low", "low": "high"}).to_csv(path, index=False)
    with pytest.raises(InputError, match="high is below low"):
        online(path, band, None, FOLLOW)


def test_following_stops_when_idle_or_past_the_end(tmp_path, band):
    BARS.to_csv(path := tmp_path / "bars.csv", index=False)
    assert online(path, band, None, FOLLOW, idle_seconds=0.01)["bars"] == 110 - 64
    assert online(path, band, None, FOLLOW, end="2000-01-03")["bars"] == 72 - 64


def test_each_bar_on_stdin_gets_its_decision_before_the_next_is_sent(band, folder):
    command = [*SCRIPT, "online", "-", "--follow", "--frozen", "--policy", band, "--registry", folder]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        process.stdin.write(HEADER + "".join(LINES[:64]))
        decisions = [process.stdin.write(line) and json.loads(process.stdout.readline()) for line in LINES[64:90]]
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "Rollbacks: 0" in process.stderr.read()
    expected = tradesim.backtest(BARS, band)
    assert np.array_equal([own["target"] for own in decisions], expected.history["position"][1:27])

    summary = json_result("online", "--follow", "--frozen", "--registry", folder, input=HEADER + "".join(LINES))
    assert (summary["total_return"], summary["skipped"]["repeated"]) == (expected.metrics["total_return"], 90)
    paper.assert_fills(folder, expected.fills)


@pytest.mark.parametrize("size", [150, 10**6])
def test_a_symbol_that_is_renamed_is_told_of(size, tmp_path, band, folder):
    content = BARS.assign(symbol=["abc"] * 100 + ["ABC"] * 10).to_csv(index=False).encode()
    _, notices = follow(tmp_path / "bars", band, folder, appending(tmp_path / "bars", content, size))
    assert [message.split(".")[0] for message in notices if "New" in message] == ["New since trading began: 'ABC'"]


def test_a_feature_that_stops_coming_is_told_of_once(tmp_path, band, folder):
    dead = BARS["feature_signal"].mask((BARS.index < 5) | (BARS.index >= 100))
    BARS.assign(feature_signal=dead).to_csv(path := tmp_path / "bars.csv", index=False)
    with warnings.catch_warnings(record=True, action="always") as notices:
        online(path, band, folder, FOLLOW, idle_seconds=0.01)
    (message,) = [str(notice.message) for notice in notices if "feature_signal" in str(notice.message)]
    assert "2000-01-05 04:00" in message


def test_a_rolling_file_is_told_of_once(tmp_path, band, folder):
    def steps():
        for stop in range(70, 111):
            yield (tmp_path / "bars.csv").write_text(HEADER + "".join(LINES[stop - 70 : stop]))

    assert sum("already taken" in message for message in follow(tmp_path / "bars.csv", band, folder, steps())[1]) == 1


def test_a_line_in_another_encoding_is_skipped_and_names_the_setting(tmp_path, band, folder):
    content = (HEADER + "".join(LINES[:80])).encode() + "ГАЗП\n".encode("cp1251") + "".join(LINES[80:]).encode()
    found, notices = follow(tmp_path / "bars", band, folder, appending(tmp_path / "bars", content, 500))
    assert found == {"malformed": 1}
    assert any("line 82" in message and "--encoding" in message for message in notices)
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


@pytest.mark.parametrize("given", [{"frozen": True}, FOLLOW | {"idle_seconds": 0.01}])
def test_dates_follow_the_feeds_own_zone(given, tmp_path, band):
    bars = BARS.assign(timestamp=BARS["timestamp"].dt.tz_convert("Asia/Tokyo"))
    bars.to_csv(path := tmp_path / "bars.csv", index=False)
    summary = online(path, band, None, given, start="2000-01-04 12:00", end="2000-01-04")
    assert (summary["start"], summary["end"]) == ("2000-01-04T12:00:00+09:00", "2000-01-04T23:00:00+09:00")


def test_an_ex_rights_bar_in_a_feed_is_told_of(tmp_path, band, folder):
    before = BARS["close"].shift()
    content = BARS.assign(pre_close=before.mask(BARS.index == 90, before * 0.98)).to_csv(index=False).encode()
    _, notices = follow(tmp_path / "bars", band, folder, appending(tmp_path / "bars", content, 2000))
    assert (
        sum("split or a dividend in 1 row, at a bar of asset (2000-01-04 18:00:00)" in message for message in notices)
        == 1
    )


def test_a_feed_stamped_at_the_close_trades_as_its_opens_do(tmp_path, band, folder):
    BARS.assign(timestamp=BARS["timestamp"] + pd.Timedelta("1h")).to_csv(path := tmp_path / "bars.csv", index=False)
    online(path, band, folder, FOLLOW, idle_seconds=0.01, stamps="close")
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)


def test_a_split_that_a_feeds_factor_shows_is_no_loss(tmp_path, band, folder):
    factor = np.where(BARS.index >= 90, 2, 1)
    prices = {name: BARS[name] / factor for name in ("open", "high", "low", "close")}
    BARS.assign(**prices, adj_factor=factor, feature_signal=1.0).to_csv(path := tmp_path / "bars.csv", index=False)
    summary = online(path, band, folder, FOLLOW, idle_seconds=0.01)
    expected = tradesim.backtest(BARS.assign(feature_signal=1.0), band).equity.iloc[-1]
    assert summary["final_equity"] == pytest.approx(expected)

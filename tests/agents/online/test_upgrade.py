"""Registries that earlier releases stored open whole, and go on."""

import shutil
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support import paper
from tests.support.paper import NO_RETRAINING, band_policy, online, scripted_bars, table
from tradesim.errors import Notice
from tradesim_agents.online import journal, manage

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[2]
FIXTURE = TESTS / "fixtures/registry-v1"
STORED = sorted(path.parent for path in TESTS.rglob("registry.sqlite"))
BARS = scripted_bars([100, 101, 102, 101, 100, 99, 98, 99, 100, 101], [1, 1, -1, -1, -1, -1, 1, 1, 1, 1])


def upgraded(stored, folder):
    """Return a copy of a stored registry, after a command has written to it."""
    shutil.copytree(stored, folder)
    manage.exclude(folder, "1990-01-01", "1990-01-02", "")
    return folder


def columns(folder):
    with closing(sqlite3.connect(folder / "registry.sqlite")) as sql:
        names = [name for (name,) in sql.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: sql.execute(f"PRAGMA table_info({name})").fetchall() for name in names if name != "log"}


@pytest.mark.parametrize("stored", STORED, ids=lambda path: str(path.relative_to(TESTS)))
def test_an_upgrade_keeps_the_books_and_gives_todays_tables(stored, band, tmp_path):
    old = shutil.copytree(stored, tmp_path / "old")
    listed = manage.list_versions(old)
    assert (old / "registry.sqlite").read_bytes() == (stored / "registry.sqlite").read_bytes()
    new = upgraded(stored, tmp_path / "new")
    assert manage.list_versions(new) | {"exclusions": listed["exclusions"]} == listed
    online(BARS, band, tmp_path / "fresh")
    assert columns(new) == columns(tmp_path / "fresh")
    assert table(new, "formats").equals(table(tmp_path / "fresh", "formats"))

    ledger = table(old, "ledger")
    pd.testing.assert_frame_equal(table(new, "ledger"), ledger[["id", "time", "symbol", "bar"]])
    if "target" not in ledger:  # It already has today's tables.
        for name in ("statements", "fills"):
            assert len(table(old, name)) > 0
            pd.testing.assert_frame_equal(table(new, name), table(old, name))
        return
    if ledger["target"].isna().all():  # a portfolio's, which kept only its bars
        assert len(table(new, "statements")) > 0
        return
    for before, after in (
        (ledger.dropna(subset="target").drop(columns="bar"), table(new, "statements")),
        (table(old, "fills"), paper.traded_fills(new)),
    ):
        kept = before.columns.drop("id")
        before, after = (each[kept].sort_values(["symbol", "time"], ignore_index=True) for each in (before, after))
        pd.testing.assert_frame_equal(after, before, rtol=1e-12)


def test_details_that_are_derived_from_the_books_equal_those_of_a_replay(tmp_path):
    stored = TESTS / "releases/0.1.0/stored/registry"
    replayed = upgraded(stored, tmp_path / "replayed")
    altered = shutil.copytree(stored, tmp_path / "altered")
    # Alter a target of each symbol that led to no fill, so that a replay no longer gives the stored equity.
    ledger = table(altered, "ledger").dropna(subset="target")
    has_fill = ledger["time"].isin(table(altered, "fills")["time"])
    next_has_fill = has_fill.groupby(ledger["symbol"]).shift(-1, fill_value=True)
    quiet_rows = ledger[~has_fill & ~next_has_fill].groupby("symbol")["id"].last()
    with closing(sqlite3.connect(altered / "registry.sqlite")) as sql, sql:
        sql.executemany("UPDATE ledger SET target = 0.5 WHERE id = ?", zip(quiet_rows))
    derived = upgraded(altered, tmp_path / "derived")
    pd.testing.assert_frame_equal(table(derived, "fills"), table(replayed, "fills"), rtol=1e-9)
    ours, theirs = (table(folder, "statements") for folder in (derived, replayed))
    assert ours.pop("reward").isna().all()
    assert theirs.pop("reward").any()
    pd.testing.assert_frame_equal(ours, theirs.assign(target=theirs["target"].mask(ours["target"] == 0.5, 0.5)))


def test_an_upgrade_that_fails_leaves_the_registry_as_it_was(tmp_path, monkeypatch):
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    monkeypatch.setattr(journal, "insert", None)
    with pytest.raises(TypeError):
        manage.rollback(old, None, "")
    monkeypatch.undo()
    assert table(old, "formats")["version"].tolist() == [1, 1, 1]
    assert online(BARS, None, old)["trades"] > 0


def test_a_released_portfolio_has_its_backtests_fills_and_can_then_be_rolled_back(tmp_path):
    stored = TESTS / "releases/0.2.0/stored"
    with pytest.warns(Notice, match="history up to 2021-04-01.* was recomputed under today's trading rules"):
        new = upgraded(stored / "portfolio-registry", tmp_path / "new")
    expected = tradesim.backtest(
        stored / "panel.csv", manage.show(new, "1")["file"], start="2021-03-01", end="2021-04-01"
    )
    paper.assert_fills(new, expected.fills)
    assert manage.rollback(new, None, "")["holders"] == {"flat": 1}
    online(stored / "panel.csv", None, new, frozen=True, end="2021-04-08")
    assert not table(new, "statements")["units"].iloc[-4:].any()


def test_a_registry_of_format_1_still_opens_and_goes_on(band, tmp_path):
    started = tmp_path / "started"  # as the stored one was made
    online(BARS[:68], band, started, NO_RETRAINING)
    manage.promote(started, str(band_policy(tmp_path / "second", 2)), "5%", "")
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    assert [own["status"] for own in manage.list_versions(old)["versions"]] == ["production", "canary"]
    assert manage.export_log(old, tmp_path / "log.parquet")["rows"] == 8
    log = pd.read_parquet(tmp_path / "log.parquet")
    assert (log["obs_feature_signal"].tolist(), log.attrs) == ([1] * 4 + [-1] * 4, {"format_version": 1})
    for folder in (old, started):
        online(BARS, None, folder)
    paper.assert_same_registry(old, started, ("ledger", "statements", "fills", "allocation"))


def test_a_registry_that_used_corrected_rules_keeps_its_books_and_goes_on_under_the_right_ones(tmp_path):
    """0.1.0 traded the first 160 of these bars, with a trailing stop and through their halts."""
    old = shutil.copytree(FIXTURE.with_name("registry-v1-old-rules"), tmp_path / "old")
    bars, fills = pd.read_csv(old / "bars.csv"), table(old, "fills")
    with pytest.warns(
        Notice, match="2000-01-07 15:00 .* 0.1.0, which let orders fill in halts and paid trailing stops too much"
    ):
        assert online(bars[:160], None, old, frozen=True)["final_equity"] == pytest.approx(9857.338843685862, rel=1e-12)
    with pytest.warns(Notice, match="2000-01-07 15:00 .* 0.1.0"):  # at every start, and in the report
        online(bars, None, old, frozen=True, out=tmp_path / "out")
    assert "paid trailing stops too much" in (tmp_path / "out/report.html").read_text()

    made, history = table(old, "fills")[fills.columns], pd.read_parquet(tmp_path / "out/equity.parquet")
    pd.testing.assert_frame_equal(made[: len(fills)], fills)
    assert history["equity"].tolist() == pytest.approx(table(old, "statements")["equity"].tolist(), rel=1e-12)
    assert history["close"].tolist() == bars["close"][64:].tolist()
    later = made[len(fills) :].merge(bars.assign(time=pd.to_datetime(bars["timestamp"]).dt.as_unit("ns").astype(int)))
    assert later["volume"].min() > 0
    trailed = later[(later["reason"] == "trailing_stop") & (later["units"] < 0)]
    assert not np.isclose(trailed["price"], trailed["high"] * 0.996 * 0.9999, rtol=1e-9)[
        trailed["high"] > trailed["open"]
    ].any()
    assert np.isclose(trailed["price"], trailed["close"] * 0.9999).any()


def test_an_old_registry_that_used_neither_rule_hears_nothing_of_them(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as said:
        online(BARS, None, shutil.copytree(FIXTURE, tmp_path / "old"))
    assert not any("0.1.0" in str(notice.message) for notice in said)


def test_bars_under_a_code_that_an_old_registry_left_unnamed_are_a_new_symbol(tmp_path):
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    with pytest.warns(Notice, match="New since trading began: '005930'"):
        assert list(online(BARS.assign(code="005930"), None, old)["symbols"]) == ["005930", "asset"]
    assert online(BARS, None, old)["symbols"]["asset"]["bars"] == 10

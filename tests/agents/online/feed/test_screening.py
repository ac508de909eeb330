"""Bars with wrong times or prices, and bars that are not the registry's."""

import time

import pandas as pd
import pytest

import tradesim
from tests.support import paper
from tests.support.bars import several
from tests.support.paper import hand_over, in_time_order, online, runner_at, scripted_bars, table
from tradesim.errors import InputError, Notice

pytestmark = pytest.mark.slow
BARS = in_time_order(scripted_bars([100, 101, 102, 101] * 5))
PRICES = ["open", "high", "low", "close"]
FOLLOW = {"frozen": True, "follow": True}


def changed(rows, days=0, factor=1):
    bars = BARS.copy()
    bars.loc[rows, "timestamp"] += pd.Timedelta(days=days)
    bars.loc[rows, PRICES] *= factor
    return bars


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([70], {"days": 365}),
        ([70], {"days": 30}),
        ([0], {"days": 365}),
        ([70, 71], {"days": 365 * 60}),
        ([70], {"factor": 100}),
        ([70], {"factor": 0.01}),
    ],
)
def test_a_wrong_time_or_price_costs_only_its_own_bar(rows, fault, size, band, folder):
    with runner_at(folder, band, FOLLOW | {"end": "2020-01-15"}) as runner:
        hand_over(runner, changed(rows, **fault), [size])
    assert (+runner.faults.skipped, runner.validator.past_end) == ({"malformed": len(rows)}, False)
    assert table(folder, "ledger")["time"].tolist() == BARS["timestamp"].drop(rows).array.asi8.tolist()


@pytest.mark.parametrize("change", [{"days": 365}, {"factor": 2}])
def test_a_true_gap_or_jump_is_traded_one_bar_later(change, band, folder):
    bars = changed(BARS.index[70:], **change)
    with runner_at(folder, band, FOLLOW) as runner:
        hand_over(runner, bars[:70], [70])
        assert [len(hand_over(runner, bars[at : at + 1], [1])) for at in range(70, len(bars))][:3] == [0, 2, 1]
    paper.assert_fills(folder, tradesim.backtest(bars, band).fills)


def test_a_replay_recovers_from_a_mistyped_year(band, folder):
    online(changed([70], days=365)[:75], band, folder, frozen=True)
    online(changed([70], days=365), band, folder, frozen=True)
    assert len(table(folder, "ledger")) == len(BARS) - 1


def test_following_ends_once_every_symbol_is_past_the_end(band, folder):
    own = BARS.drop(columns="symbol")
    bars = in_time_order(several(A=own, B=own))
    with runner_at(folder, band, FOLLOW | {"end": "2020-01-01 10:00"}) as runner:
        hand_over(runner, bars[: 2 * 75 + 1], [1000])
        assert not runner.validator.past_end
        hand_over(runner, bars[2 * 75 + 1 : 2 * 76], [1])
        assert runner.validator.past_end


@pytest.mark.parametrize("follow", [False, True])
def test_a_forming_bar_is_traded_only_when_finished(follow, band, folder, monkeypatch):
    early, opened = changed(BARS.index[-1:], factor=1.01), BARS["timestamp"].iloc[-1].value
    with runner_at(folder, band, {"frozen": True, "follow": follow}) as runner:
        monkeypatch.setattr(time, "time_ns", lambda: opened + 1800 * 10**9)
        with pytest.warns(Notice, match="still forming"):
            assert len(hand_over(runner, early, [1000])) == 19
        monkeypatch.setattr(time, "time_ns", lambda: opened + 3600 * 10**9)
        assert [own["close"] for own in hand_over(runner, BARS, [1000])] == [101]
    assert not runner.faults.skipped["malformed"]


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("other", [{"factor": 0.5}, {"factor": 0.99}, {"factor": 20_000, "days": 100}])
def test_an_adjusted_history_or_another_instrument_is_refused(other, follow, band, folder):
    online(BARS[:75], band, folder, frozen=True)
    with runner_at(folder, band, {"follow": follow}) as runner, pytest.raises(InputError, match="new --registry"):
        hand_over(runner, changed(BARS.index, **other), [7])
    assert len(table(folder, "ledger")) == 75


def test_a_newest_first_file_is_followed(band, folder, tmp_path):
    for stop in (75, len(BARS)):
        BARS[:stop][::-1].to_csv(path := tmp_path / "bars.csv", index=False)
        online(path, band, folder, FOLLOW, idle_seconds=0.01)
    paper.assert_fills(folder, tradesim.backtest(BARS, band).fills)

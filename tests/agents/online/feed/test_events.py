"""A feed finds the events that a backtest finds, however its bars are cut into files and sessions."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, random_bars
from tests.support.paper import band_policy, online
from tradesim.errors import InputError
from tradesim.market.reading.feed import sources

pytestmark = pytest.mark.slow
PRICES = ["open", "high", "low", "close"]
ROWS = np.arange(73)
EVENT_ROW = 70
# A cut at any earlier row is like one at the first of these.
CUTS = range(EVENT_ROW - 1, len(ROWS))


def step(before, after):
    """Return a column that changes at the event."""
    return np.where(ROWS < EVENT_ROW, before, after).astype(float)


def once(value, otherwise=0.0):
    """Return a column that has this value only at the event."""
    return np.where(ROWS == EVENT_ROW, value, otherwise)


def moving(before, after, **columns):
    """Return bars whose price changes only at the event. The volume changes, so that none is stale."""
    return bars_of(*step(before, after), volume=1000.0 + ROWS, feature_signal=1.0, **columns)


def fund(before, after, **columns):
    """Return a fund's bars with a payment of 4, of which 3 is a capital gain."""
    return moving(before, after, Dividends=once(4), **{"Capital Gains": once(3)}, **columns)


# In none of these does a holder gain or lose.
EVENTS = {
    "pre_close, dividend": moving(100, 98, pre_close=step(100, 98)),
    "pre_close, split": moving(100, 50, pre_close=step(100, 50)),
    "pre_close beside its dividend": moving(100, 98, pre_close=step(100, 98), dividend=once(2)),
    "pre_close, split and dividend": moving(100, 49, pre_close=step(100, 49), dividend=once(1)),
    "factor, dividend": moving(100, 98, adj_factor=step(0.98, 1)),
    "factor, split": moving(100, 50, adj_factor=step(3, 6)),
    "factor that divides": moving(100, 50, adj_factor=step(2, 1)),
    "factor already applied": moving(50, 50, adj_factor=step(3, 6)),
    "factor with blanks": moving(100, 98, adj_factor=np.where(ROWS == 0, 0.98, once(1, np.nan))),
    "split": moving(100, 25, split=once(4)),
    "split upside down": moving(100, 25, split=once(0.25)),
    "split already applied": moving(25, 25, split=once(4)),
    "dividend": moving(100, 98, dividend=once(2)),
    "dividend already applied": moving(98, 98, dividend=once(2)),
    "dividend in every bar of its day": moving(100, 98, dividend=step(0, 2), every="h"),
    "dividend in the adjusted close": moving(100, 98, dividend=once(2), adj_close=98.0),
    "dividend not in the adjusted close": moving(100, 98, dividend=once(2), adj_close=step(50, 49)),
    "adjustment that starts anew": moving(100, 98, adj_close=np.where(ROWS < EVENT_ROW - 1, 100, 98.0)),
    "gain within the dividend": fund(100, 96),
    "gain beside the dividend": fund(100, 93, adj_close=93.0),
    "gain counted once": fund(100, 96, adj_close=96.0),
    "gain counted twice": fund(100, 96, adj_close=step(93, 96)),
    "gain counted twice, before later payments": fund(100, 96, adj_close=step(93, 96) / 2),
    "roll": moving(100, 103, contract=np.where(ROWS < EVENT_ROW, "H", "M")),
}


@pytest.fixture
def long(tmp_path):
    return band_policy(tmp_path / "long", fee_bps=0)


@pytest.fixture
def follow(tmp_path, long, monkeypatch):
    """Return a function that follows a folder with a file for each table of bars, and gives the final equity."""
    monkeypatch.setattr(sources, "POLL_SECONDS", 0)

    def run(registry, *tables, **given):
        files = tmp_path / "files"
        files.mkdir(exist_ok=True)
        for old in files.iterdir():
            old.unlink()
        for number, bars in enumerate(tables):
            bars.to_csv(files / f"bars_{number}.csv", index=False)
        summary = online(files, long, tmp_path / registry, frozen=True, follow=True, idle_seconds=1e-6, **given)
        return summary["final_equity"]

    return run


def backtested(bars, policy, **given):
    return tradesim.backtest(bars, policy, **given).equity.iloc[-1]


@pytest.mark.parametrize("case", EVENTS)
def test_an_event_counts_once_wherever_the_bars_are_cut(case, follow, long):
    bars = EVENTS[case]
    assert backtested(bars, long) == pytest.approx(10_000)
    assert follow("files apart", bars[:EVENT_ROW], bars[EVENT_ROW:]) == pytest.approx(10_000)
    for cut in CUTS:
        follow(f"cut at {cut}", bars[:cut])
        assert follow(f"cut at {cut}", bars[cut:]) == pytest.approx(10_000), cut


def test_a_feed_that_repeats_replayed_bars_sees_a_factor_change_just_after_them(follow, long, tmp_path):
    bars = EVENTS["factor, split"]
    online(bars[:EVENT_ROW], long, tmp_path / "registry", frozen=True)
    assert follow("registry", bars) == pytest.approx(10_000)


def test_funding_is_paid_once_a_period_across_sessions(follow, long):
    bars = moving(100, 100, every="h", funding_rate=1e-3)
    expected = backtested(bars, long, funding_hours=8)
    assert expected < 10_000
    for rows in (slice(70), slice(70, 71), slice(71, None)):
        equity = follow("registry", bars[rows], funding_hours=8)
    assert equity == pytest.approx(expected)


def test_a_corrected_gain_stays_corrected_after_a_restart_much_later(follow):
    bars = EVENTS["gain counted twice"]
    later = bars.iloc[[-1] * 1_200].assign(volume=np.arange(1_200) + 1.0)
    later["timestamp"] = pd.date_range(bars["timestamp"].iloc[-1], periods=1_201)[1:]
    follow("registry", bars, later[:-5])
    assert follow("registry", later[-5:]) == pytest.approx(10_000)


def test_a_gain_counted_twice_is_refused_without_the_close_as_traded(follow, long):
    bars = fund(93, 96)
    assert backtested(bars, long) == pytest.approx(10_000)
    follow("registry", bars[:EVENT_ROW])
    with pytest.raises(InputError, match=r"adjusted twice for the capital gain.*both Close and Adj Close"):
        follow("registry", bars[EVENT_ROW:])
    assert follow("registry", bars[EVENT_ROW:], trust="dividends") == pytest.approx(10_000 * (96 + 4) / 93)


@pytest.mark.parametrize("column", ["pre_close", "adj_factor", "adj_close"])
def test_moving_prices_in_a_session_for_each_bar_give_the_equity_of_a_backtest(column, follow, long):
    bars = random_bars(80, 0, 0.002, every="D", feature_signal=1.0)
    pays = bars.index.isin([70, 75])
    kept = np.where(pays, 0.96, 1.0)
    bars[PRICES] = bars[PRICES].mul(kept.cumprod(), axis=0)
    previous_close = bars["close"].shift()
    factors_counting_twice = 1 / np.where(pays, 0.93, 1.0).cumprod()
    columns = {
        "pre_close": {"pre_close": previous_close * kept},
        "adj_factor": {"adj_factor": 1 / kept.cumprod()},
        "adj_close": {
            "adj_close": bars["close"] * (factors_counting_twice / factors_counting_twice[-1]),
            "dividends": 0.04 * previous_close * pays,
            "capital_gains": 0.03 * previous_close * pays,
        },
    }
    bars = bars.assign(**columns[column])
    follow("registry", bars[:69])
    for row in range(69, len(bars)):
        equity = follow("registry", bars[row : row + 1])
    assert equity == pytest.approx(backtested(bars, long), rel=1e-9)

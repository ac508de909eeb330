"""The guardrails, with an account per symbol and in a portfolio."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import random_bars, random_policy, several
from tests.support.paper import band_policy, hand_over, in_time_order, relative_policy, runner_at, scripted_bars, table


def _targets(bars, policy, folder, **guard):
    with runner_at(folder, policy, {"frozen": True, "guard": guard}) as runner:
        decisions = hand_over(runner, in_time_order(bars), [70, 1, 1, 1000])
    return [(decision["target"], decision["guard"]) for decision in decisions]


def test_the_position_cap(band, folder):
    found = _targets(scripted_bars([100] * 2, [1, -1]), band, folder, max_position=0.25)
    assert found == [(0.25, "max_position"), (-0.25, "max_position")]
    assert table(folder, "fills")["units"].tolist() == [25]


def test_the_daily_loss_limit_holds_until_the_next_day(band, folder):
    closes = [100, 99, 97, *[100] * 23]
    found = _targets(scripted_bars(closes), band, folder, daily_loss=0.02)
    assert found == [(1, None)] * 2 + [(0, "daily_loss")] * 22 + [(1, None)] * 2


def test_a_stuck_feed_can_close_a_position_but_not_open_one(band, folder):
    bars = scripted_bars([100] * 9, [1] * 6 + [-1] * 3)
    bars.loc[64:71, "volume"] = 5.0
    assert _targets(bars, band, folder) == [(1, None)] * 5 + [(1, "stale"), (0, "stale"), (0, "stale"), (-1, None)]


def test_nights_weekends_holidays_and_summer_time_are_not_staleness_but_an_outage_is(band, folder):
    times = pd.date_range("2023-02-01", "2023-04-30", freq="15min", tz="America/New_York")
    times = times[times.indexer_between_time("09:30", "15:45")]
    times = times[(times.day_of_week < 5) & ~times.strftime("%m-%d").isin(["02-20", "04-07"])]
    times = times[(times < "2023-04-12 11:00-04:00") | (times >= "2023-04-12 14:00-04:00")]
    bars = random_bars(len(times), feature_signal=1.0).assign(timestamp=times)
    random_policy(bars).save(band)
    guards = [guard for _, guard in _targets(bars, band, folder)]
    assert times[64:][np.array(guards) == "stale"].tolist() == [pd.Timestamp("2023-04-12 14:00-04:00")]


def test_a_bar_that_arrives_long_after_its_close_is_stale_when_asked(band, folder):
    with runner_at(folder, band, {"frozen": True, "follow": True, "guard.max_delay_seconds": 9000}) as runner:
        start = pd.Timestamp.now("UTC").tz_localize(None) - pd.Timedelta(hours=5)
        decisions = hand_over(runner, in_time_order(scripted_bars([100] * 4, start=start)), [100])
    assert [decision["target"] for decision in decisions] == [0, 0, 1, 1]


def test_a_ruined_book_stops_trading(tmp_path, folder):
    policy = band_policy(tmp_path / "short", fee_bps=0)
    assert _targets(scripted_bars([100, 250, 100], -1), policy, folder) == [(-1, None), (0, "ended"), (0, "ended")]
    assert table(folder, "statements")["equity"].tolist() == [10_000, 0, 0]


def _pair(closes, signals=5.0):
    """Return bars in which A has these closes and signals, and B stays at 100 with the opposite signals."""
    return several(A=scripted_bars(closes, signals), B=scripted_bars([100] * len(closes), -np.array(signals)))


def test_the_position_cap_cuts_each_of_a_portfolios_weights(tmp_path, folder):
    found = _targets(_pair([100] * 2), relative_policy(tmp_path / "policy"), folder, max_position=0.25)
    assert found == [(0.25, "max_position"), (-0.25, "max_position")] * 2
    assert table(folder, "fills")["units"].tolist() == [25, -25]


def test_a_lowered_position_cap_cuts_a_portfolio_before_its_next_rebalance(tmp_path, folder):
    policy = relative_policy(tmp_path / "policy", rebalance=1000, fee_bps=0)
    bars = _pair([100] * 6)
    day = bars.groupby("symbol").cumcount() - 64  # counted from the first decision
    bars["timestamp"] = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(day, unit="D")
    kept = [(None, None)] * 2
    assert _targets(bars[day < 2], policy, folder) == [(0.5, None), (-0.5, None), *kept]
    assert _targets(bars[day < 3], policy, folder, daily_loss=0.5) == kept
    found = _targets(bars[day < 5], policy, folder, max_position=0.25)
    assert found == [(0.25, "max_position"), (-0.25, "max_position"), *kept]
    assert table(folder, "statements")["units"].tolist()[-4:] == [50, -50, 25, -25]
    assert _targets(bars, policy, folder) == kept  # the registry remembers the cap


def test_a_daily_loss_closes_a_whole_portfolio_between_rebalances_until_the_next_day(tmp_path, folder):
    policy = relative_policy(tmp_path / "policy", rebalance=1000)
    found = _targets(_pair([100, 99, 94, *[94] * 23]), policy, folder, daily_loss=0.02)
    kept = [(None, None)] * 2
    entered = [(0.5, None), (-0.5, None)]
    assert found == entered + kept + [(0, "daily_loss")] * 44 + entered + kept
    units = table(folder, "statements")["units"].to_numpy().reshape(-1, 2)
    assert np.sign(units).tolist() == [[0, 0]] + [[1, -1]] * 2 + [[0, 0]] * 22 + [[1, -1]]


def test_a_stuck_symbol_of_a_portfolio_can_be_closed_but_not_reversed(tmp_path, folder):
    bars = _pair([100] * 9, [5.0] * 6 + [-5.0] * 3)
    is_stuck = (bars["symbol"] == "A") & bars["timestamp"].between("2020-01-01", "2020-01-01 07:00")
    bars.loc[is_stuck, "volume"] = 5.0
    found = _targets(bars, relative_policy(tmp_path / "policy", fee_bps=0), folder)
    assert found[0::2] == [(0.5, None)] * 5 + [(None, "stale"), (0, "stale"), (0, "stale"), (-0.5, None)]
    assert found[1::2] == [(-0.5, None)] * 6 + [(0.5, None)] * 3


def test_a_portfolio_that_reaches_its_drawdown_limit_stops_trading(tmp_path, folder):
    policy = relative_policy(tmp_path / "policy", max_drawdown=0.1, fee_bps=0)
    assert [guard for _, guard in _targets(_pair([100, 70, 100]), policy, folder)] == [None] * 2 + ["ended"] * 4
    assert table(folder, "statements")["equity"].tolist()[::2] == pytest.approx([10_000, 8_500, 8_500])

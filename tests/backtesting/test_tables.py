"""The tables of trades and fills."""

import pytest

from tests.support.bars import bars_of, trade


def columns(table, *names):
    return [pytest.approx(list(table[name])) for name in names]


def test_a_trade_is_one_target_held():
    result = trade(bars_of(100, 100, 105, 110, 120, 90), [10, 10, 30, -10, -10, 0], fee_per_unit=1)
    trades = result.trades
    assert list(trades["side"]) == ["long", "long", "short"]
    assert list(trades["exit_reason"]) == ["order", "order", "open"]
    assert list(trades["entry_time"].dt.day) == [2, 4, 5]
    assert list(trades["exit_time"].isna()) == [False, False, True]
    assert columns(trades, "units", "entry_price", "exit_price") == [[10, 30, -10], [100, 110, 120], [110, 120, 90]]
    assert columns(trades, "bars_held", "costs", "pnl") == [[2, 1, 2], [10, 50, 10], [90, 250, 290]]
    assert columns(trades, "return") == [[90 / 10_000, 250 / 10_090, 290 / 10_340]]
    assert columns(result.fills, "units", "fee", "target") == [[10, 20, -40], [10, 20, 40], [10, 30, -10]]


def test_a_trade_stopped_in_its_first_bar():
    result = trade(bars_of(100, (100, 100, 90, 99), 99), [10, 0, 0], stop_loss=0.05)
    assert result.trades[["exit_reason", "bars_held", "pnl"]].to_numpy().tolist() == [["stop_loss", 0, -50]]
    assert list(result.history["position"]) == [0, 0, 0]
    assert result.metrics["exposure"] == 0.5


def test_carry_belongs_to_the_old_trade_and_funding_to_the_new():
    bars = bars_of(100, 100, 100, funding_rate=[0, 0, 0.001])
    assert columns(trade(bars, [-100, 50, 50], borrow_bps_per_day=2).trades, "costs", "pnl") == [[2, 5], [-2, -5]]


def test_the_win_rate_leaves_out_the_open_trade():
    metrics = trade(bars_of(100, 100, 110, 120, 130), [1, -1, 1, 1, 1]).metrics
    assert (metrics["trades"], metrics["win_rate"]) == (3, 0.5)

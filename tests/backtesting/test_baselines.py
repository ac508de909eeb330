"""What each baseline holds, for one symbol and in a portfolio."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.bars import bars_of, from_closes, random_bars, several
from tests.support.panels import portfolio
from tradesim import backtest

BARS = random_bars(120)


def test_flat_never_trades():
    result = backtest(BARS, "flat", cash=500)
    assert list(result.equity) == [500] * 120
    assert list(result.equity.index) == list(BARS["timestamp"])
    assert result.trades.empty
    assert result.fills.empty


def test_buy_and_hold_buys_at_the_second_open():
    result = backtest(bars_of(50, 100, 120, 90), "buy-and-hold", fee_bps=10, positions=(-3, 0, 3))
    assert list(result.equity) == pytest.approx([10_000, 9_990, 11_990, 8_990])


@pytest.mark.parametrize("lowest", [-1, 0])
def test_momentum_follows_the_last_twenty_bars_as_far_as_it_may(lowest):
    expected = np.sign(BARS["close"].diff(20)).fillna(0).clip(lower=lowest)
    result = backtest(BARS, "momentum", positions=(lowest, 1))
    assert list(result.history["position"][1:]) == list(expected[:-1])


def test_random_follows_its_seed():
    first, again, other = (backtest(BARS, "random", seed=seed, positions=(0, 2)).history for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)
    assert set(first["position"]) == {0, 2}


def test_baselines_take_their_size_from_positions():
    bars = random_bars(300)
    assert set(backtest(bars, "momentum", positions="-2,0,3").history["position"]) == {-2, 0, 3}
    assert backtest(bars, positions="-5,0,2", sizing="units").history["units"].iloc[-1] == 2


def test_the_baselines_weigh_as_they_are_named():
    rates = {"A": 0.002, "B": 0.001, "C": -0.001}
    swings = dict(zip(rates, (0.01, 0.02, 0.04), strict=True))
    steps = np.arange(300)
    bars = several(**{name: from_closes(np.exp(rates[name] * steps + swings[name] * (steps % 2))) for name in rates})

    def last(name, **settings):
        return portfolio(bars, name, **settings).fills.groupby("symbol")["target"].last().reindex([*rates]).fillna(0)

    assert_allclose(last("equal-weight"), [1 / 3] * 3)
    assert_allclose(last("inverse-volatility"), [4 / 7, 2 / 7, 1 / 7], atol=0.01)
    assert_allclose(last("momentum"), [0.5, 0, -0.5])
    assert_allclose(last("momentum", long_only=True), [1, 0, 0])
    assert_allclose(last("trend"), [1 / 3, 1 / 3, -1 / 3])
    assert len(portfolio(bars, "buy-and-hold").fills) == 3

"""Nothing fills in a bar with no volume and no change of price, nor before the price of a bar without an open."""

import numpy as np
import pytest

from tests.support.bars import WARM_UP, bars_of, make_envs, random_bars, with_halts
from tradesim import Notice, backtest, load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

CRASH = (100, 100, 100, 100, 70, 70)
SELL = [1, 1, 0, 0, 0, 0]


def final(bars, targets, **settings):
    return backtest(bars, targets, fee_bps=0, **settings).equity.iloc[-1]


def test_an_order_waits_for_the_next_real_price_and_a_notice_counts_the_bars():
    bars = bars_of(*CRASH, volume=[1, 1, 0, 0, 1, 1])
    with pytest.warns(Notice, match="2 bars are halts.*2020-01-03.*--no-halts"):
        assert final(bars, SELL) == 7000
    assert final(bars, SELL, halts=False) == 10_000


@pytest.mark.parametrize("volume", [0, [0, 0, 0, 0, 1, 1]], ids=["never", "not yet"])
def test_a_symbol_that_has_had_no_volume_still_trades(volume):
    assert final(bars_of(*CRASH, volume=volume), SELL) == 10_000


def test_prices_that_move_without_volume_still_trade():
    assert final(bars_of(100, 100, 101, 102, 70, 70, volume=[1, 1, 0, 0, 0, 0]), SELL) == pytest.approx(10_200)


def test_a_copy_of_the_last_bar_is_a_halt_too():
    rise = (100, 110, 100, 110)
    assert final(bars_of(100, rise, rise, 110, volume=[1, 1, 0, 1]), [0, 1, 1, 1]) == 10_000


def test_a_newer_decision_replaces_one_that_waits():
    assert backtest(bars_of(*CRASH, volume=[1, 1, 0, 0, 1, 1]), [0, 1, 1, 0, 0, 0]).fills.empty


def test_holding_from_the_first_real_price_is_constant():
    assert backtest(bars_of(100, 100, 101, 102, volume=[1, 0, 1, 1])).metrics["constant"]


def test_a_margin_call_waits_but_an_account_that_is_used_up_is_ruined():
    bars, short = bars_of(*[100] * 8, volume=[1, 1, 0, 0, 0, 0, 0, 1]), [-2] * 8
    called = backtest(bars, short, fee_bps=0, borrow_bps_per_day=500, maintenance_margin=0.45).fills
    assert (called["reason"][1], called["timestamp"][1]) == ("margin", bars["timestamp"][7])
    assert backtest(bars, short, borrow_bps_per_day=2000).metrics["ruined"]


def test_an_env_fills_nothing_in_a_halt():
    bars = with_halts(random_bars(WARM_UP + 6), np.isin(range(WARM_UP + 6), [WARM_UP + 1, WARM_UP + 2]))
    with pytest.warns(Notice, match="2 bars are halts"):
        envs = make_envs(1, bars, random_start=False)
    envs.reset(seed=0)
    assert [envs.step(np.array([2]))[4]["position"][0] for _ in range(3)] == [0, 0, 1]


def test_a_fill_at_the_close_of_a_bar_without_an_open_cannot_take_profit_at_its_high():
    bars = bars_of(100, (0, 110, 95, 100), 100)
    assert final(bars, [1, 1, 1], take_profit=0.05) == final(load_bars(bars), [1, 1, 1], take_profit=0.05) == 10_000

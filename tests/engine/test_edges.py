"""Where two rules meet."""

import pytest

from tests.support.bars import WARM_UP, bars_of, make_env, trade

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_funding_cannot_revive_an_account_that_is_gone_at_the_open():
    bars = bars_of(100, 100, (95, 110, 95, 110), funding_rate=[0, 0, -0.001])
    assert list(trade(bars, [2000, 0, 0]).equity) == [10_000, 10_000, 0]


def test_a_stop_at_the_open_pays_no_more_funding_than_an_order_there():
    bars = bars_of(100, 100, 90, funding_rate=[0, 0, 0.01])
    assert trade(bars, [100] * 3, stop_loss=0.05).equity.iloc[-1] == 9_000


def test_a_drawdown_weight_set_later_does_not_charge_for_earlier_falls():
    bars = bars_of(*[(100, 101, 99, 100)] * (WARM_UP + 1), (100, 100, 95, 95), 95, 95)
    env = make_env(bars, fee_bps=0, random_start=False).unwrapped
    env.reset()
    env.step(2)
    env.set_reward(drawdown=1)
    assert env.step(2)[1] == 0


def test_a_gap_past_a_stop_and_past_all_equity_is_ruin():
    assert list(trade(bars_of(100, 100, 90), [2000] * 3, stop_loss=0.01).trades["exit_reason"]) == ["ruin"]


def test_no_costs_make_a_sale_fill_under_zero():
    assert list(trade(bars_of(100, 100), [-1, -1], impact_bps=1e7, slippage_bps=5).fills["price"]) == [0]

"""Fills, costs and forced exits, with figures worked by hand. Cash is 10,000 and targets are units."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, several, trade
from tradesim import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def final(result):
    return result.equity.iloc[-1]


def last_fill(result):
    return result.fills["reason"].iloc[-1], pytest.approx(result.fills["price"].iloc[-1])


def test_an_order_fills_at_the_next_open():
    result = trade(bars_of((100, 110, 100, 110), (112, 112, 111, 111)), [10, 10])
    assert list(result.fills["price"]) == [112]
    assert list(result.equity) == [10_000, 9_990]


def test_a_gain_smaller_than_its_fees_is_a_losing_trade():
    result = trade(bars_of(0.2166, 0.2166, 0.2183), [1500, 0, 0], fee_bps=40)
    assert list(result.trades["pnl"]) == pytest.approx([-0.0594])
    assert result.metrics["win_rate"] == 0


def test_a_reversal_is_one_order_whose_fee_is_shared_by_two_trades():
    result = trade(bars_of(100, 100, 110, 99), [100, -100, 0, 0], fee_bps=10)
    assert list(result.fills["fee"]) == pytest.approx([10, 22, 9.9])
    assert list(result.trades["pnl"]) == pytest.approx([979, 1079.1])
    assert final(result) == pytest.approx(12_058.1)


def test_the_last_position_is_marked_and_not_sold():
    result = trade(bars_of(100, 100, 110), [10, 10, 0], fee_bps=10)
    assert final(result) == pytest.approx(10_099)
    assert list(result.trades["open"]) == [True]


def test_every_round_trip_at_a_constant_price_loses_its_slippage():
    result = trade(bars_of(*[100] * 201), [10, 0] * 100 + [0], slippage_bps=1)
    assert list(result.trades["pnl"]) == pytest.approx([-0.2] * 100)
    assert (result.rewards.iloc[1::2] < 0).all()


def test_the_price_level_does_not_matter():
    tiny, huge = (trade(bars_of(p, p, 1.1 * p), [1, 0, 0], sizing="equity") for p in (1e-8, 1e6))
    assert [final(tiny), final(huge)] == pytest.approx([11_000, 11_000])
    assert list(tiny.rewards) == pytest.approx(list(huge.rewards))


def test_borrow_is_paid_only_while_short():
    result = trade(bars_of(*[100] * 7), [-100] * 3 + [100] * 4, borrow_bps_per_day=1)
    assert final(result) == pytest.approx(9_997)


def test_interest_runs_over_the_weekend_on_borrowed_cash_only():
    bars = bars_of(100, 100, 100, every="B", start="2020-01-02")
    assert final(trade(bars, [300] * 3, interest_bps_per_day=1)) == pytest.approx(9_994)
    assert final(trade(bars, [50] * 3, interest_bps_per_day=1)) == 10_000


@pytest.mark.parametrize(("units", "equity"), [(100, 9_990), (-100, 10_010)])
def test_longs_pay_funding_and_shorts_receive_it(units, equity):
    bars = bars_of(100, 100, 100, funding_rate=[0.5, 0.001, np.nan])
    assert final(trade(bars, [units] * 3)) == pytest.approx(equity)


def test_a_spread_column_replaces_the_setting_in_the_bar_of_the_fill():
    result = trade(bars_of(100, 100, 100, spread_bps=[500, 20, np.nan]), [1, 0, 0], spread_bps=4)
    assert list(result.fills["price"]) == pytest.approx([100.1, 99.98])


def test_impact_uses_the_last_volume_known_at_the_decision():
    with pytest.warns(Notice, match="exceed 10% of the bar's volume"):
        result = trade(bars_of(100, 100, 100, volume=[400, 0, 1e9]), [0, 100, 100], impact_bps=100)
    assert list(result.fills["price"]) == pytest.approx([100.5])


def test_a_futures_contract():
    settings = {"multiplier": 20, "tick_size": 0.25, "lot_size": 1, "fee_per_unit": 2.25, "slippage_bps": 1}
    result = trade(bars_of(100, 100, 110), [2.9, 0, 0], **settings)
    assert result.fills[["units", "price"]].to_numpy().tolist() == [[2, 100.25], [-2, 109.75]]
    assert final(result) == pytest.approx(10_000 + 2 * 20 * 9.5 - 9)


def test_float_error_loses_no_lot_and_adds_no_tick():
    result = trade(bars_of(0.7, 0.7), [0.3, 0.3], lot_size=0.1, tick_size=0.1)
    assert list(result.fills[["units", "price"]].iloc[0]) == pytest.approx([0.3, 0.7])


def test_an_order_of_no_units_costs_nothing():
    with pytest.warns(Notice, match="smaller than lot_size"):
        assert final(trade(bars_of(100, 100), [0.5, 0.5], lot_size=1, fee_fixed=5)) == 10_000


def test_negative_prices_trade_in_units_and_costs_still_hurt():
    bars = bars_of(5, -10, -30)
    result = trade(bars, [-10, 0, 0], slippage_bps=100, fee_bps=100)
    assert list(result.fills["price"]) == pytest.approx([-10.1, -29.7])
    assert final(result) == pytest.approx(10_000 + 196 - 1.01 - 2.97)
    with pytest.raises(InputError, match="sizing units"):
        trade(bars, [1, 0, 0], sizing="equity")


def test_the_no_trade_band_never_blocks_going_flat():
    result = trade(bars_of(*[100] * 6), [2, 3, 5, 0.5, 0, 0], no_trade_band=2)
    assert list(result.history["position"]) == [0, 0, 3, 3, 0.5, 0]


def test_costs_can_differ_by_symbol():
    bars = several(A=bars_of(100, 100), B=bars_of(100, 100))
    result = trade(bars, [10] * 4, fee_fixed=1, per_symbol={"B": {"fee_bps": 100}})
    assert list(result.fills["fee"]) == pytest.approx([1, 11])


@pytest.mark.parametrize(
    ("units", "rows", "settings", "reason", "price", "equity"),
    [
        (100, [100, 85], {"stop_loss": 0.025}, "stop_loss", 85, 8_500),
        (100, [(100, 106, 94, 100)], {"stop_loss": 0.05, "take_profit": 0.05}, "stop_loss", 95, 9_500),
        (-100, [(100, 106, 94, 100)], {"stop_loss": 0.05, "take_profit": 0.05}, "stop_loss", 105, 9_500),
        (100, [(100, 100, 93, 100)], {"stop_loss": 0.07}, "stop_loss", 93, 9_300),
        (100, [(100, 110, 100, 100)], {"take_profit": 0.1}, "take_profit", 110, 11_000),
        (100, [100, (120, 120, 90, 90)], {"stop_loss": 0.05, "take_profit": 0.05}, "take_profit", 120, 12_000),
        (100, [(100, 120, 100, 118), (118, 119, 100, 115)], {"trailing_stop": 0.1}, "trailing_stop", 108, 10_800),
        (100, [(100, 120, 95, 105)], {"trailing_stop": 0.1}, "trailing_stop", 105, 10_500),
        (100, [(100, 120, 95, 110)], {"trailing_stop": 0.1}, "order", 100, 11_000),
        (400, [(100, 100, 80, 99)], {"maintenance_margin": 0.2}, "margin", 93.75, 7_500),
        (400, [(100, 100, 80, 99)], {"maintenance_margin": 0.2, "stop_loss": 0.1}, "margin", 93.75, 7_500),
        (-100, [(100, 170, 100, 100)], {"maintenance_margin": 0.25}, "margin", 160, 4_000),
        (100, [100, 120, (120, 120, 50, 110), 108, 150], {"max_drawdown": 0.1}, "max_drawdown", 108, 10_800),
        (-100, [100, (150, 210, 140, 160), 100], {}, "ruin", 200, 0),
        (2000, [100, 90, 120], {}, "ruin", 90, 0),
    ],
)
def test_forced_exit(units, rows, settings, reason, price, equity):
    result = trade(bars_of(100, *rows), [units] * (len(rows) + 1), **settings)
    assert last_fill(result) == (reason, price)
    assert final(result) == pytest.approx(equity)
    assert np.isfinite(result.rewards).all()
    assert result.metrics["ruined"] == (equity == 0)


def test_after_a_stop_the_same_target_enters_anew():
    result = trade(bars_of(100, (100, 100, 90, 92), 93), [100] * 3, stop_loss=0.05)
    assert list(result.fills["price"]) == pytest.approx([100, 95, 93])


def test_adding_averages_the_entry_price_and_reducing_leaves_it():
    result = trade(bars_of(100, 100, 120, 130, (130, 130, 90, 90)), [10, 20, 5, 5, 5], stop_loss=0.1)
    assert last_fill(result) == ("stop_loss", 99)


@pytest.mark.parametrize(("target", "reason", "held"), [(50, "stop_loss", 0), (0, "order", 0), (-50, "order", -50)])
def test_a_gap_through_a_stop_drops_a_resize_but_not_a_reversal(target, reason, held):
    result = trade(bars_of(100, 100, 85), [100, target, target], stop_loss=0.05)
    assert list(result.fills["reason"]) == ["order", reason]
    assert result.history["units"].iloc[-1] == held


def test_a_deeper_gap_is_never_better():
    results = [trade(bars_of(100, 100, gap), [2000, -2000, 0], reward={"pnl": 1}) for gap in (96, 95, 90, 50)]
    assert [final(result) for result in results] == [2_000, 0, 0, 0]
    assert [result.metrics["shortfall"] for result in results] == [0, 0, 10_000, 90_000]
    assert (np.diff([result.rewards.sum() for result in results]) <= 0).all()


def test_ruin_is_announced_and_its_penalty_is_paid_once():
    with pytest.warns(Notice, match="ruined in the bar at 2020-01-03"):
        result = trade(bars_of(100, 100, 90, 100), [2000] * 4, reward={"v6": 0, "ruin": 3})
    assert list(result.rewards) == [0, -3, 0]


def test_fees_alone_can_ruin_an_account():
    result = trade(bars_of(100, 100, 100), [1, 0, 0], fee_fixed=6_000)
    assert list(result.equity) == [10_000, 4_000, 0]
    assert result.metrics["shortfall"] == 2_000


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("after", [50, 99], ids=["split", "dividend"])
def test_adjusted_prices_hide_corporate_actions(tmp_path, side, after):
    bars = bars_of(100, 100, after, after).assign(**{"Adj Close": after})
    bars.to_csv(tmp_path / "bars.csv", index=False)
    result = trade(tmp_path / "bars.csv", [side] * 4, sizing="equity")
    pd.testing.assert_series_equal(result.equity, result.equity * 0 + 10_000)

"""Orders that the market cannot take in full, or that are not worth placing, and the last bar of a delisting."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, make_env, random_bars, several, with_halts
from tests.support.panels import ragged, random_network, with_worthless_end
from tradesim.backtesting.baselines import BASELINES
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice", "error::RuntimeWarning")
BOTH = pytest.mark.parametrize("portfolio", [False, True], ids=["alone", "portfolio"])
WIDE = (100, 101, 99, 100)


def trade(bars, target=1, **settings):
    return tradesim.backtest(bars, np.broadcast_to(target, len(bars)), **{"fee_bps": 0} | settings)


@BOTH
@pytest.mark.parametrize("side", [1, -1])
def test_a_limit_order_fills_at_most_the_volume_and_pays_impact(side, portfolio):
    bars = bars_of(100, WIDE, volume=[4000, 1000])
    result = trade(bars, side, limit_bps=0.01, impact_bps=50, cash=1e10, portfolio=portfolio)
    assert result.fills["units"].tolist() == [1000 * side]
    assert result.metrics["slippage"] == pytest.approx(1000 * 100 * 0.005 * (1000 / 4000) ** 0.5, rel=1e-5)
    assert result.metrics["partial_fills"] == 1


def test_bars_without_volume_do_not_cap_a_limit_order():
    assert trade(bars_of(100, WIDE, volume=0), limit_bps=1, cash=1e10).fills["units"].tolist() == [1e8]


@pytest.mark.parametrize("fee", ["fee_min", "fee_fixed"])
@pytest.mark.parametrize("weights", [(0.5, 0.5), (0.9, 0.1), (0.5, -0.5)])
def test_no_order_is_placed_for_less_than_its_fee_is_worth(fee, weights):
    bars = several(A=bars_of(*[100] * 250), B=bars_of(*[50] * 250))
    result = tradesim.backtest(bars, dict(zip("AB", weights, strict=True)), portfolio=True, fee_bps=0, **{fee: 1})
    assert (result.equity.iloc[-1], len(result.fills)) == (pytest.approx(9998), 2)


@BOTH
def test_small_changes_add_up_to_an_order_and_a_small_position_can_be_closed(portfolio):
    bars = bars_of(100, 100, 100, 100, 10, 10)
    fills = trade(bars, [0.001, 0.0013, 0.0016, 0.0016, 0, 0], fee_min=1, cash=10_000, portfolio=portfolio).fills
    assert fills["units"].iloc[:2].tolist() == pytest.approx([0.1, 0.06], rel=1e-3)
    assert fills["units"].sum() == pytest.approx(0)


@BOTH
@pytest.mark.parametrize(("side", "prices"), [(1, (100, 110, 121)), (-1, (100, 90, 81)), (1, (3.33, 3.66, 4.03))])
def test_nothing_fills_against_a_locked_price(side, prices, portfolio):
    bars = bars_of(*prices)
    result = trade(bars, side, price_limit=0.1, portfolio=portfolio)
    assert (result.equity.iloc[-1], result.metrics["unfilled_orders"]) == (10_000, 2)
    assert trade(bars, -side, price_limit=0.1, portfolio=portfolio).fills["price"][0] == prices[1]
    assert trade(bars, side, price_limit=0.2, portfolio=portfolio).fills["price"][0] == prices[1]


@BOTH
def test_a_stop_waits_until_the_price_unlocks(portfolio):
    bars = bars_of(100, 100, 90, 81, (75, 80, 74, 78))
    fills = trade(bars, price_limit=0.1, stop_loss=0.05, portfolio=portfolio).fills
    assert fills[["reason", "price"]].to_numpy().tolist() == [["order", 100], ["stop_loss", 75]]


def test_a_days_limit_is_measured_from_the_day_before_and_may_differ_by_symbol():
    bars = bars_of(100, 104, 108, 110, 110, 109, every="h", start="2020-01-01 23:00")
    result = tradesim.backtest(
        several(A=bars, B=bars), np.tile([0, 0, 1, 1, 1, 1], 2), fee_bps=0, per_symbol={"A": {"price_limit": 0.1}}
    )
    assert result.fills[["symbol", "price"]].to_numpy().tolist() == [["A", 109], ["B", 110]]


def test_a_locked_position_is_not_sold_at_the_sessions_end():
    bars = bars_of(100, 100, 100, 100, 90, 90, 85, 85, every="8h", start="2020-01-01 08:00")
    fills = trade(bars, session="00:00-23:00", flat_overnight=True, price_limit=0.1).fills
    assert 90 not in fills.query("units < 0")["price"].tolist()
    assert fills.iloc[-1][["reason", "price"]].tolist() == ["session_end", 85]


def test_an_env_keeps_the_price_limit():
    env = make_env(bars_of(*[100] * 65, 110, 121), price_limit=0.1, fee_bps=0, random_start=False)
    env.reset(seed=0)
    assert [env.step(2)[4]["equity"] for _ in range(2)] == [10_000, 10_000]


def sizing(bars, **settings):
    panel = Panel(tradesim.load_bars(bars))
    return Simulation.build(panel, MarketSettings(**settings), None).market.extras


def test_a_halt_changes_neither_the_leverage_nor_the_stops():
    settings = {"vol_target": 0.15, "stop_atr": 2}
    bars = random_bars(300, every="D")
    halted = pd.Series((bars.index >= 150) & (bars.index < 280))
    with_rows = sizing(with_halts(bars, halted), **settings)
    closed_up = bars[~halted].assign(timestamp=bars["timestamp"].to_numpy()[:170])
    for without_rows in (bars[~halted], closed_up):
        for name in ("leverage", "atr"):
            np.testing.assert_allclose(with_rows[name][~halted], sizing(without_rows, **settings)[name])
    assert set(with_rows["leverage"][149:280]) == {with_rows["leverage"][149]}
    filled_forward = sizing(with_halts(bars, halted).assign(volume=0), vol_target=0.15)
    np.testing.assert_allclose(filled_forward["leverage"][280:], with_rows["leverage"][280:], rtol=0.15)


@BOTH
@pytest.mark.parametrize("last", [0, (100, 100, 0, 0)], ids=["no open", "an open"])
@pytest.mark.parametrize(
    ("target", "settings", "equity"),
    [(0.5, {}, 5000), (-0.5, {}, 15_000), (1, {}, 0), (0.5, {"stop_loss": 0.1}, 5000), (0.5, {"limit_bps": 0}, 5000)],
)
def test_a_last_close_of_zero_is_what_holders_get(last, target, settings, equity, portfolio):
    assert trade(bars_of(100, WIDE, WIDE, last), target, portfolio=portfolio, **settings).equity.iloc[-1] == equity


@BOTH
def test_nothing_is_bought_at_a_price_of_zero(portfolio):
    assert trade(bars_of(100, 100, 0), [0, 1, 1], portfolio=portfolio).equity.tolist() == [10_000] * 3


@pytest.mark.parametrize("policy", [*BASELINES, "network"])
def test_a_worthless_symbol_leaves_no_nan(policy):
    bars = with_worthless_end(ragged(320), "E")
    result = tradesim.backtest(bars, random_network(bars) if policy == "network" else policy, portfolio=True)
    for table in (result.equity, result.weights, result.rewards, result.fills[["units", "price"]]):
        assert np.isfinite(table.to_numpy(float)).all()
    assert result.weights["E"].iloc[-1] == 0


def test_rows_whose_volume_is_filled_forward_too_do_not_raise_the_leverage():
    bars = random_bars(300, every="D", volume=1000.0)
    is_filled = pd.Series((bars.index >= 150) & (bars.index < 280))
    filled, halted = (sizing(with_halts(bars, is_filled, volume), vol_target=0.15) for volume in (1000.0, 0.0))
    np.testing.assert_allclose(filled["leverage"][280:], halted["leverage"][280:], rtol=0.15)

"""A record is made from plain arrays, and every table and metric is read from it without simulating."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.support.bars import bars_of, random_bars, several
from tests.support.panels import portfolio, ragged, random_weights
from tradesim import backtest
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.fills import FILL_DTYPE, RecordedFill
from tradesim.backtesting.record import Record
from tradesim.backtesting.spans import account_spans
from tradesim.engine.types import Reason
from tradesim.evaluation.backtest import prepare
from tradesim.evaluation.result import build_result

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def only_span(bars, **settings):
    simulation, _, _ = prepare(bars, "flat", {"cash": 1000} | settings)
    (span,) = account_spans(simulation, simulation.usable())
    return span


def order(step, units, price, *, held, target, boundary, leg=0, fee=0.0):
    return RecordedFill(step, leg, Reason.ORDER, units, price, fee, 0.0, boundary, target, held)


def test_a_symbols_result_is_read_from_a_record_written_by_hand():
    """Five units are bought at 100 and sold at 120, for a fee of 1 each way and 2 of financing."""
    fills = [
        order(1, 5, 100, fee=1, held=5, target=0.5, boundary=1000),
        order(3, -5, 120, fee=1, held=0, target=0, boundary=1096),
    ]
    financing = np.zeros((4, 1, 2))
    financing[2, 0, 0] = 2
    equity = np.array([1000.0, 999, 1047, 1096])
    span = only_span(bars_of(100, 100, 110, 120))
    result = build_result([Record(span, equity, np.array([0.5, 0.5, 0]), np.array(fills, FILL_DTYPE), financing)])

    assert result.history["units"].tolist() == [0, 5, 5, 0]
    assert result.history["reward"].isna().all()
    assert result.trades[["pnl", "costs", "bars_held"]].to_numpy().tolist() == [[96, 4, 2]]
    expected = {
        "total_return": 0.096,
        "turnover": 500 / 1000 + 600 / 1047,
        "exposure": 2 / 3,
        "max_leverage": 550 / 1047,
        "fees": 2,
        "financing": 2,
        "trades": 1,
        "win_rate": 1,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)


def test_a_portfolios_result_is_read_from_a_record_written_by_hand():
    """It is long five units of A, which gains 10, and short twenty of B, which gains 1 and misses a bar."""
    bars = several(A=bars_of(100, 100, 104, 110), B=bars_of(10, 10, 99, 11).drop(2))
    fills = [
        order(1, 5, 100, leg=0, held=5, target=0.5, boundary=1000),
        order(1, -20, 10, leg=1, held=-20, target=-0.2, boundary=1000),
    ]
    decisions = np.array([[0.5, -0.2], [np.nan, np.nan], [np.nan, np.nan]])
    equity = np.array([1000.0, 1000, 1020, 1030])
    result = build_result([Record(only_span(bars, portfolio=True), equity, decisions, np.array(fills, FILL_DTYPE))])

    assert_allclose(result.weights.mul(equity, axis=0), [[0, 0], [500, -200], [520, -200], [550, -220]])
    assert {name: row["profit"] for name, row in result.metrics["symbols"].items()} == pytest.approx(
        {"A": 50, "B": -20}
    )
    assert result.trades["pnl"].tolist() == [50, -20]
    assert result.history.query("symbol == 'B'")["equity"].tolist() == [1000, 1000, 980]


@pytest.mark.parametrize("is_portfolio", [False, True])
def test_no_table_or_metric_steps_the_market_again(is_portfolio, monkeypatch):
    result = backtest(ragged(), "random", portfolio=is_portfolio)
    monkeypatch.setattr(Episode, "__init__", lambda *_: pytest.fail("A second backtest was started."))
    assert len(result.fills) == sum(len(record.fills) for record in result.records)
    assert len(result.trades) == result.metrics["trades"]
    assert result.history["reward"].notna().any()


def test_a_portfolios_tables_and_metrics_agree():
    bars = ragged()
    result = portfolio(bars, random_weights(bars), fee_bps=5, slippage_bps=3, borrow_bps_per_day=2)
    symbols = pd.DataFrame(result.metrics["symbols"]).T.astype(float)
    trades = result.trades.groupby("symbol")

    assert_allclose(trades["pnl"].sum(), symbols["profit"])
    assert_allclose(trades["costs"].sum(), symbols["costs"])
    assert_allclose(result.fills.groupby("symbol")["fee"].sum(), symbols["fees"])
    assert symbols["profit"].sum() == pytest.approx(result.equity.iloc[-1] - result.equity.iloc[0])
    assert result.records[0].costs().sum() == pytest.approx(result.metrics["costs"])


def test_one_symbol_has_the_same_turnover_alone_as_in_a_portfolio():
    """The second session's bars stop early, so its position is sold at a close that was not known to be the last."""
    bars = random_bars(72).drop([38, 39]).assign(target=lambda frame: 0.5 * (-1) ** np.arange(len(frame)))
    settings = {"session": "09:00-16:00", "flat_overnight": True, "fee_bps": 50}
    alone = backtest(bars, "column:target", **settings)
    together = portfolio(bars, "column:target", **settings)

    assert pd.Timestamp("2020-01-02 13:00", tz="UTC") in set(alone.fills.query("reason == 'session_end'")["timestamp"])
    assert_allclose(together.equity, alone.equity)
    assert together.metrics["turnover"] == pytest.approx(alone.metrics["turnover"], rel=1e-12)

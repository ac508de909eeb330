"""Forced exits after a limit order's fill, and while the market cannot be traded."""

import pandas as pd
import pytest

from tests.support.bars import bars_of
from tradesim import backtest

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

LIMIT_ORDERS = {"sizing": "units", "positions": (-1000, 1000), "cash": 1e6, "fee_bps": 0, "limit_bps": 100}


def test_a_stop_after_a_limit_fill_with_impact_exits_at_a_price_that_traded():
    bars = bars_of(100, (100, 100, 98, 99), volume=1000)
    fills = backtest(bars, [1000, 1000], impact_bps=500, stop_loss=0.01, **LIMIT_ORDERS).fills
    assert fills["reason"].tolist() == ["order", "stop_loss"]
    # Both trade at the limit of 99, and each pays 5% of impact.
    assert fills["price"].tolist() == pytest.approx([99 * 1.05, 99 * 0.95])


@pytest.mark.parametrize("targets", [[1, 1, 1], [1, 2, 2]], ids=["holding", "adding at a limit"])
def test_a_trailing_stop_follows_the_open_of_the_bar_in_which_a_limit_order_adds(targets):
    bars = bars_of(100, (100, 100, 98, 99), (110, 110, 96, 100))
    last_fill = backtest(bars, targets, trailing_stop=0.12, **LIMIT_ORDERS).fills.iloc[-1]
    assert last_fill["reason"] == "trailing_stop"
    assert last_fill["price"] == pytest.approx(110 * 0.88)


@pytest.mark.parametrize(("close", "equity"), [(85, 4000), (70, 0)])
def test_a_fall_outside_the_session_is_not_stopped_even_if_it_ruins_the_account(close, equity):
    bars = bars_of(100, 100, (100, 100, close, close), close)
    bars["timestamp"] = pd.date_range("2020-01-06 14:00", periods=4, freq="h")
    result = backtest(bars, [4] * 4, session="09:00-16:00", stamps="open", stop_loss=0.01, fee_bps=0)
    assert result.equity.iloc[-1] == pytest.approx(equity)
    assert "stop_loss" not in result.fills["reason"].tolist()

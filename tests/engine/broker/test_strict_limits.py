"""The pessimistic fill of limit orders that the verdict replays an edge under."""

import numpy as np
import pandas as pd
import pytest

from tradesim.backtesting.run import run_backtest
from tradesim.evaluation.backtest import prepare
from tradesim.validation.stress import with_costs


def fill_prices(open_, low, portfolio, **settings):
    """Buy with a limit at 99 and a tick of 0.1% of it, and return the fills' prices under the usual and strict rule."""
    bars = pd.DataFrame(
        {"open": [100, open_], "high": [100, 101], "low": [100, low], "close": [100, 100], "volume": 1e6},
        pd.date_range("2024-01-01", periods=2),
    )
    settings |= {"portfolio": portfolio, "limit_bps": 100, "fee_bps": 0}
    usual, actor, _ = prepare(bars, "buy-and-hold", settings)
    strict = with_costs(usual.with_strict_limit_fills(np.array([0.001])), 1)
    replays = [run_backtest(each, each.usable(), actor)[0] for each in (usual, strict)]
    return [replay.legs[0].fills["price"].tolist() for replay in replays]


@pytest.mark.parametrize("portfolio", [False, True])
def test_a_strict_fill_needs_two_ticks_and_gets_no_better_open(portfolio):
    assert fill_prices(100, 98.85, portfolio) == [[99], []]
    assert fill_prices(100, 98.80, portfolio) == [[99], [99]]
    assert fill_prices(97, 97, portfolio) == [[97], [99]]
    assert fill_prices(100, 98.75, portfolio, tick_size=0.25) == [[99], []]
    assert fill_prices(100, 98.50, portfolio, tick_size=0.25) == [[99], [99]]

"""`vol_target` and `max_leverage`."""

import numpy as np
import pytest

from tests.support.bars import bars_of, random_bars, trade
from tradesim import InputError, backtest


@pytest.mark.parametrize("volatility", [0.001, 0.02])
def test_a_target_of_one_has_the_volatility_asked_for(volatility):
    result = backtest(random_bars(6000, volatility=volatility), "buy-and-hold", vol_target=0.15, fee_bps=0)
    assert result.equity.pct_change().std() * np.sqrt(24 * 365.25) == pytest.approx(0.15, rel=0.1)
    assert result.metrics["trades"] == 1  # resizing ends no trade


def test_later_bars_cannot_change_a_size():
    bars = random_bars(600)
    wild = bars.copy()
    wild.loc[400:, ["open", "high", "low", "close"]] *= np.tile([1.0, 1.3], 100)[:, None]
    calm, stormy = (backtest(each, "buy-and-hold", vol_target=0.3).equity for each in (bars, wild))
    assert calm[:400].equals(stormy[:400])


def test_max_leverage_trims_a_short_that_drifts_past_it():
    result = trade(bars_of(100, 100, 120, 120, 120), [-3] * 5, sizing="equity", max_leverage=2)
    # Short 200 units; at 120 the equity is 6,000, which may carry 100.
    assert result.fills["units"].tolist() == pytest.approx([-200, 100])
    assert result.fills["reason"].tolist() == ["order", "resize"]


def test_vol_target_with_units_names_both():
    with pytest.raises(InputError, match=r"vol_target.*sizing = units"):
        backtest(random_bars(), "flat", vol_target=0.1, sizing="units")


def test_trend_follows_the_last_256_bars():
    bars = random_bars(700)
    assert backtest(bars, "trend").equity.equals(backtest(bars, np.sign(bars["close"].diff(256).fillna(0))).equity)

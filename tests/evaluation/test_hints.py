"""What a backtest says so that its figures do not mislead."""

import warnings

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import EVERY_RULE, bars_of, random_bars, random_policy, several
from tradesim import InputError, Notice, backtest
from tradesim.evaluation import result as results

NQ = {"sizing": "units", "multiplier": 20, "fee_per_unit": 2.25, "cash": 1e6}


def test_the_greatest_leverage_shows_a_shorts_drift():
    metrics = backtest(several(a=bars_of(100, 100, 150, 120), b=bars_of(*[100] * 4)), [-1] * 8, fee_bps=0).metrics
    assert (metrics["exposure"], metrics["max_leverage"], metrics["symbols"]["b"]["max_leverage"]) == (1, 3, 1)


def test_the_default_fee_is_pointed_out_beside_a_fee_for_each_unit():
    bars = bars_of(21_000, 21_000, symbol="NQ")
    for settings in (NQ, {"per_symbol": {"NQ": {"multiplier": 20, "fee_fixed": 1}}}):
        with pytest.warns(Notice, match="210.00 more for a unit of NQ.*--fee-bps 0"):
            backtest(bars, **settings)
    with warnings.catch_warnings(action="error"):
        assert backtest(bars, **NQ, fee_bps=0).metrics["costs"] == 2.25
        assert backtest(bars, **NQ, fee_bps=5).metrics["costs"] == 212.25


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
def test_the_decisions_fed_back_repeat_the_result():
    bars = random_bars(300, volatility=0.002)
    first = backtest(bars, random_policy(bars, **EVERY_RULE))
    decisions = first.history.set_index("timestamp")["decision"]
    again = backtest(bars, decisions, start=decisions.index[0], **EVERY_RULE)
    pd.testing.assert_frame_equal(again.fills, first.fills)
    plain = backtest(bars, "momentum").history
    assert np.array_equal(plain["decision"][:-1], plain["position"][1:])


def test_a_raw_forecast_is_pointed_out():
    bars = random_bars(forecast=np.random.default_rng(0).normal(0, 0.002, 200))
    with pytest.warns(Notice, match="not a forecast"):
        backtest(bars, "column:forecast")
    with warnings.catch_warnings(action="error"):
        backtest(bars, 0.01 * np.sign(bars["forecast"]))


def test_a_symbol_named_as_the_total_stays_apart_from_it():
    with pytest.warns(Notice, match="lists the total as"):
        history = backtest(several(**{"(total)": random_bars(9), "a": random_bars(9)})).history
    assert history["symbol"].value_counts().to_dict() == {"(total)": 9, "a": 9, "((total))": 9}


def test_a_save_that_fails_leaves_the_earlier_backtest_whole(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    backtest(random_bars()).save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(results, "parts_to_parquet", full)
    with pytest.raises(InputError, match="No space"):
        backtest(random_bars(), "momentum").save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

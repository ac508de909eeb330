"""Every kind of policy, several symbols, periods, saved tables and bad input."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tests.support.bars import WARM_UP, bars_of, random_bars, random_policy, several, trade
from tradesim import InputError, backtest

BARS = random_bars(120)
TARGETS = np.random.default_rng(0).choice([-1.0, 0.0, 1.0], 120)


def test_arrays_columns_and_series_agree(tmp_path):
    expected = backtest(BARS, TARGETS).equity
    path = tmp_path / "bars.parquet"
    BARS.assign(signal=TARGETS).to_parquet(path)
    dated = pd.Series(TARGETS, BARS["timestamp"])
    for bars, policy in [(path, "column:signal"), (path, list(TARGETS)), (BARS, dated[::-1])]:
        pd.testing.assert_series_equal(backtest(bars, policy).equity, expected)


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
def test_targets_stay_with_their_bars_when_rows_are_sorted():
    assert_array_equal(backtest(BARS[::-1], TARGETS[::-1]).equity, backtest(BARS, TARGETS).equity)


@pytest.mark.parametrize(("action_type", "offset"), [("discrete", 1), ("continuous", 0)])
def test_a_function_trades_from_the_end_of_the_warm_up(action_type, offset):
    bars = BARS.assign(feature_target=TARGETS)
    chosen = {"features": ["feature_target"], "action_type": action_type}
    result = backtest(bars, lambda observation: observation[0] + offset, **chosen)
    expected = backtest(bars, TARGETS, start=str(BARS["timestamp"][WARM_UP]))
    pd.testing.assert_frame_equal(result.history, expected.history)


def test_start_and_end_are_both_included_and_the_account_starts_afresh():
    result = backtest(bars_of(1, 2, 100, 110, 120, 7), "buy-and-hold", start="2020-01-02", end="2020-01-05", fee_bps=0)
    assert list(result.equity.index.day) == [2, 3, 4, 5]
    assert list(result.equity) == pytest.approx([10_000, 10_000, 11_000, 12_000])


def test_the_total_is_the_mean_of_accounts_that_wait_in_cash():
    bars = several(A=bars_of(100, 100, 120), B=bars_of(10, 10, 9, 6, start="2020-01-02"))
    result = backtest(bars, "buy-and-hold", fee_bps=0)
    assert list(result.equity) == pytest.approx([10_000, 10_000, 11_000, 10_500, 9_000])
    assert list(result.rewards) == pytest.approx([0, 5, 0, 0.5 * result.history["reward"].iloc[5]])
    returns = {name: own["total_return"] for name, own in result.metrics["symbols"].items()}
    assert returns == pytest.approx({"A": 0.2, "B": -0.4})
    assert (result.metrics["total_return"], result.metrics["trades"]) == pytest.approx((-0.1, 2))
    assert list(result.history["symbol"]) == ["A"] * 3 + ["B"] * 4 + ["(total)"] * 5


@pytest.mark.parametrize("policy", ["flat", "momentum"])
def test_save_writes_tables_that_name_the_symbol(tmp_path, policy):
    result = backtest(several(A=BARS, B=random_bars(90, seed=1)), policy)
    result.save(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "metrics.json").read_text()) == result.metrics
    for name, table in {"equity": result.history, "trades": result.trades, "fills": result.fills}.items():
        saved = pd.read_parquet(tmp_path / "out" / f"{name}.parquet")
        pd.testing.assert_frame_equal(saved, table)
        assert "symbol" in saved


def test_save_never_replaces_the_results_of_a_run(tmp_path):
    (tmp_path / "manifest.json").touch()
    for folder in (tmp_path, tmp_path / "test"):
        with pytest.raises(InputError, match="belongs to a run"):
            backtest(BARS, "flat").save(folder)


@pytest.mark.slow
def test_a_saved_policy_gives_the_same_result_in_a_new_process_without_torch(tmp_path):
    BARS.to_parquet(tmp_path / "bars.parquet")
    policy = random_policy(BARS)
    policy.save(tmp_path / "policy.safetensors")
    script = """
import sys, tradesim
result = tradesim.backtest("bars.parquet", "policy.safetensors")
result.save("out")
assert not {"torch", "tradesim_agents"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out/equity.parquet"), backtest(BARS, policy).history)


def test_equity_beyond_a_float_is_refused():
    with pytest.raises(InputError, match="shorter periods"):
        trade(bars_of(*[1000, 1] * 120), [1, 0] * 120, sizing="equity", trust="jumps")


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("buy_and_hold", {}, "Did you mean 'buy-and-hold'"),
        ("column:signal", {}, "no numeric column 'signal'"),
        ([1, 0], {}, "2 targets for 120 bars"),
        (np.ones((120, 2)), {}, "flat array"),
        (None, {}, "policy must be"),
        (np.where(np.arange(120) == 3, np.nan, 1), {}, "nan for the bar at 2020-01-01 03:00"),
        (lambda observation: 7, {}, "bad action 7 for the bar at 2020-01-03 16:00.*from 0 to 2"),
        (lambda observation: None, {}, "bad action None"),
        ("flat", {"slipage_bps": 1}, "Did you mean 'slippage_bps'"),
        ("flat", {"start": "01/02/2020"}, "Write it as 2024-01-31"),
        ("flat", {"start": "2020-01-03", "end": "2020-01-02"}, "is after end"),
        ("flat", {"start": "2021-01-01"}, "The bars run from 2020-01-01 to 2020-01-05"),
    ],
)
def test_bad_input(policy, settings, message):
    with pytest.raises(InputError, match=message):
        backtest(BARS, policy, **settings)


def test_impact_needs_volume():
    with pytest.raises(InputError, match="impact_bps needs volume"):
        backtest(BARS.assign(volume=0.0), "flat", impact_bps=5)

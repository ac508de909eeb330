"""The metrics of a backtest, on equity curves chosen by hand."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, trade
from tradesim import backtest

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

STOCK_DAYS = pd.bdate_range("2019-01-01", "2022-12-31", tz="UTC").delete(slice(10, None, 29))  # nine holidays a year
SESSION = pd.timedelta_range("14:30:00", periods=26, freq="15min")
CALENDARS = {
    252: STOCK_DAYS,
    365: pd.date_range("2020-01-01", periods=400, tz="UTC"),
    6552: pd.DatetimeIndex([day + time for day in STOCK_DAYS[:300] for time in SESSION]),
}


def metrics_of(equity, times=None):
    """Return the metrics of a fully invested account whose closes, and so its equity, are these values."""
    opens = [equity[0], *equity[:-1]]
    bars = bars_of(*[(a, max(a, b), min(a, b), b) for a, b in zip(opens, equity, strict=True)])
    return trade(
        bars if times is None else bars.assign(timestamp=times), [1] * len(bars), cash=equity[0], sizing="equity"
    ).metrics


def test_sharpe_and_sortino_of_four_returns():
    metrics = metrics_of(100 * np.cumprod([1, 1.02, 0.99, 1.02, 0.99]))
    assert metrics["periods_per_year"] == pytest.approx(365.25)
    assert metrics["sharpe"] == pytest.approx(0.288675 * 365.25**0.5)
    assert metrics["sortino"] == pytest.approx(0.5**0.5 * 365.25**0.5)


@pytest.mark.parametrize("per_year", CALENDARS)
def test_bars_a_year_come_from_the_timestamps(per_year):
    times = CALENDARS[per_year]
    returns = np.resize([0.02, -0.01], len(times) - 1)
    metrics = metrics_of(100 * np.cumprod(np.r_[1, 1 + returns]), times)
    assert metrics["periods_per_year"] == pytest.approx(per_year, rel=0.01)
    assert metrics["sharpe"] == pytest.approx(returns.mean() / returns.std(ddof=1) * per_year**0.5, rel=0.01)


@pytest.mark.parametrize("rows", [2, 3, 488])
def test_cagr_does_not_depend_on_the_row_count(rows):
    metrics = metrics_of(np.linspace(100, 121, rows), pd.date_range("2020-01-01", "2021-12-31 12:00", rows, tz="UTC"))
    assert (metrics["cagr"], metrics["total_return"]) == pytest.approx((0.1, 0.21))


@pytest.mark.parametrize(("hours", "expected"), [(22, None), (24, 1.01**365.25 - 1)])
def test_a_yearly_return_needs_a_day_of_bars(hours, expected):
    times = pd.date_range("2020-01-01", periods=hours + 1, freq="h", tz="UTC")
    assert metrics_of(np.linspace(100, 101, hours + 1), times)["cagr"] == pytest.approx(expected)


def test_a_huge_yearly_return_is_printed_as_a_bound():
    assert "over +1,000,000%" in str(trade(bars_of(100, 100, 150), "buy-and-hold", positions=(0, 90)))


@pytest.mark.slow
def test_a_few_minute_bars_get_no_yearly_return_in_the_verdict_or_the_report(tmp_path):
    bars = random_bars(90, every="min")
    result = backtest(bars, "momentum", benchmark=bars.set_index("timestamp")["close"])
    test = result.assessment["net_return"]
    assert (result.metrics["cagr"], test["yearly"], test["yearly_interval"]) == (None, None, None)
    assert result.assessment["benchmark"]["active_return"] is None
    assert f"The net return is {test['bps']:+.2f} bp a bar (95% interval" in str(result)
    assert "% a year" not in str(result)
    result.save(tmp_path / "saved")
    assert not re.search(r"\de\+\d+%", (tmp_path / "saved" / "report.html").read_text())


@pytest.mark.parametrize(("equity", "deepest"), [([100, 90, 75], -0.25), ([50, 55, 52, 60, 54, 58], -0.1), ([1, 2], 0)])
def test_drawdown(equity, deepest):
    assert metrics_of(equity)["max_drawdown"] == pytest.approx(deepest)


def test_a_policy_that_never_changes_position_is_marked():
    flat, held, moving = (backtest(random_bars(), policy).metrics for policy in ("flat", "buy-and-hold", "momentum"))
    assert [metrics["constant"] for metrics in (flat, held, moving)] == [True, True, False]
    assert [flat[name] for name in ("sharpe", "sortino", "win_rate")] == [None] * 3
    assert [flat[name] for name in ("total_return", "cagr", "trades", "turnover", "exposure", "costs")] == [0] * 6


def test_turnover_exposure_and_costs():
    metrics = trade(bars_of(*[100] * 5), [50, 0, 0, 0, 0], fee_fixed=2, slippage_bps=10).metrics
    expected = {"turnover": 5005 / 10_000 + 4995 / 9993, "exposure": 0.25, "costs": 14, "fees": 4, "final_equity": 9986}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_time_after_ruin_does_not_flatter_the_sharpe():
    short, long = (
        trade(bars_of(100, 100, 101, *[50] * after), "buy-and-hold", positions=(0, 500)).metrics for after in (1, 4)
    )
    assert (long["total_return"], long["cagr"], long["max_drawdown"]) == (-1, -1, -1)
    assert long["sharpe"] == pytest.approx(short["sharpe"])

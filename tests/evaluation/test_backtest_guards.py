"""Ways in which a backtest could mislead, or cost the user a file."""

import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, random_bars
from tradesim import InputError, Notice
from tradesim.evaluation.comparison import Comparison

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_start_and_end_are_read_in_the_bars_zone():
    bars = bars_of(*range(101, 111)).assign(timestamp=pd.date_range("2024-01-01", periods=10))
    result = tradesim.backtest(bars, timezone="Asia/Tokyo", start="2024-01-03", end="2024-01-05")
    assert list(result.history["close"]) == [103, 104, 105]


def test_far_dates_are_no_limit_and_empty_ones_are_refused():
    assert len(tradesim.backtest(random_bars(9), start="1000-01-01", end="9999-12-31").equity) == 9
    with pytest.raises(InputError, match="not a date"):
        tradesim.backtest(random_bars(9), end="")


def test_a_negative_price_matters_only_within_the_dates_traded():
    bars = bars_of(10, 10, 11, -5, 12)
    assert tradesim.backtest(bars, end="2020-01-03", fee_bps=0).metrics["total_return"] == pytest.approx(0.1)
    with pytest.raises(InputError, match=r"2020-01-04.*--sizing units"):
        tradesim.backtest(bars)


def test_the_buy_and_hold_baseline_has_no_stops():
    bars = random_bars(300)
    stopped = tradesim.backtest(bars, "momentum", stop_loss=0.01, per_symbol={"asset": {"take_profit": 0.01}})
    assert Comparison([stopped]).baselines["buy-and-hold"].results[0].metrics == tradesim.backtest(bars).metrics


def test_a_ruined_account_has_no_positive_sharpe_and_wild_targets_get_a_notice():
    with pytest.warns(Notice, match="100 times equity"):
        metrics = tradesim.backtest(bars_of(100, 100, 110, 90), policy=[100] * 4).metrics
    assert (metrics["total_return"], metrics["sharpe"], metrics["sortino"]) == (-1, None, None)


@pytest.mark.parametrize("name", ["equity.parquet", "metrics.json", "report.html"])
def test_saving_replaces_an_earlier_backtest_and_nothing_else(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not from a backtest"):
        tradesim.backtest(random_bars(9)).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    for count in (9, 20):
        tradesim.backtest(random_bars(count)).save(tmp_path / "out")
    table = pd.read_parquet(tmp_path / "out/equity.parquet")
    assert (len(table), table.attrs["format_version"]) == (20, 1)

"""However the targets are handed over, each must land on its own bar."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import random_bars
from tradesim import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
ONE = random_bars(60, every="D").assign(target=np.random.default_rng(0).integers(-1, 2, 60))
TWO = pd.concat([ONE.assign(symbol="A"), ONE.assign(symbol="B", target=-ONE["target"][::-1].to_numpy())])
TWO = TWO.sort_values("timestamp", ignore_index=True)
NEWEST_FIRST = ONE[::-1].reset_index(drop=True)


@pytest.mark.parametrize(
    ("bars", "targets"),
    [
        (NEWEST_FIRST, NEWEST_FIRST["target"].to_numpy()),
        (NEWEST_FIRST, NEWEST_FIRST.sort_values("timestamp")["target"]),
        (NEWEST_FIRST, ONE.set_index("timestamp")["target"]),
        (NEWEST_FIRST, ONE["target"].set_axis(ONE["timestamp"].dt.date)),
        (TWO, TWO.set_index(["symbol", "timestamp"])["target"].sort_index()),
        (TWO, TWO.set_index(["timestamp", "symbol"])["target"][::-1]),
        (TWO.set_index("timestamp"), TWO.set_index("timestamp")["target"]),
    ],
)
def test_targets_follow_their_labels(bars, targets):
    expected = tradesim.backtest(bars, policy="column:target").equity
    pd.testing.assert_series_equal(tradesim.backtest(bars, policy=targets).equity, expected)


@pytest.mark.parametrize("targets", [TWO.set_index("timestamp")["target"], TWO["target"].set_axis(range(5, 125))])
def test_labels_that_match_nothing_are_refused(targets):
    with pytest.raises(InputError, match="cannot be matched"):
        tradesim.backtest(TWO, policy=targets)


def test_an_array_for_a_reordered_file_gets_a_notice(tmp_path):
    path = tmp_path / "bars.csv"
    NEWEST_FIRST.to_csv(path, index=False)
    with pytest.warns(Notice, match="not the file's"):
        result = tradesim.backtest(path, policy=ONE["target"].to_numpy())
    assert result.equity.iloc[-1] == pytest.approx(tradesim.backtest(ONE, policy="column:target").equity.iloc[-1])

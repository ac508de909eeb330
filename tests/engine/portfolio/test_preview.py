"""The weights that are shown before a step are those that the step then orders."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, several
from tradesim import backtest
from tradesim.engine.previews import limited_weights

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_legs_that_are_kept_leave_less_of_max_gross_for_the_others():
    bars = several(A=bars_of(100, 100, 100), B=bars_of(50, 50, 50), C=bars_of(20, 20, 20))
    targets = [[0.4, 0, 0], [np.nan, 0.9, -0.3], [np.nan] * 3]
    table = pd.DataFrame(targets, index=bars["timestamp"].unique(), columns=["A", "B", "C"])
    result = backtest(bars, table, portfolio=True, fee_bps=0, max_weight=0.7)
    held = result.weights.to_numpy()

    shown = limited_weights(result.records[0].simulation, 1, table.to_numpy()[1], held[1]).weights
    assert shown == pytest.approx([np.nan, 0.42, -0.18], nan_ok=True)
    assert held[2] == pytest.approx([0.4, 0.42, -0.18])

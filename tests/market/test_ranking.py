"""Ranks, against pandas."""

import threading
import time

import numpy as np
import pandas as pd
import pytest

from tests.support.panels import ragged
from tradesim import load_bars
from tradesim.compiler import threads
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import layout_for
from tradesim.market import features
from tradesim.market.panel import Panel
from tradesim.market.ranking import average_ranks, distinct


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (1, 40_000), (3000, 30), (5, 2)])
@pytest.mark.parametrize("decimals", [0, 2, 12])
def test_ranks_are_those_of_pandas_with_ties_gaps_and_infinities(shape, decimals):
    random = np.random.default_rng(1)
    table = random.normal(size=shape).round(decimals)
    for odd_value in (np.nan, np.inf, -np.inf):
        table[random.random(shape) < 0.1] = odd_value
    expected = pd.DataFrame(table).rank(axis=1).to_numpy()
    np.testing.assert_array_equal(average_ranks(table), expected)
    np.testing.assert_array_equal(average_ranks(np.asfortranarray(table)), expected)
    np.testing.assert_array_equal(average_ranks(table[0]), expected[0])


@pytest.mark.parametrize("count", [0, 1, 500])
def test_distinct_values_are_those_of_numpy(count):
    values = np.random.default_rng(1).integers(100, size=count)
    np.testing.assert_array_equal(distinct(values), np.unique(values))


def test_few_threads_hold_a_table_of_ranks_however_many_cores_there_are(monkeypatch):
    def slowly(panel, values, rank=features.cross_sectional_ranks):
        ranking_threads.add(threading.get_ident())
        time.sleep(0.01)  # so that no thread is free when the next column is handed out
        return rank(panel, values)

    signals = [f"feature_{number}" for number in range(9)]
    bars = ragged()
    bars = bars.assign(**{name: np.sin(number + bars["close"]) for number, name in enumerate(signals)})
    panel = Panel(load_bars(bars))
    layout = layout_for(
        panel, MarketSettings.parse({"portfolio": True, "features": [f"rank_{name}" for name in signals]})
    )
    monkeypatch.setattr(threads, "_thread_count", lambda: 64)
    monkeypatch.setattr(features, "cross_sectional_ranks", slowly)
    ranking_threads = set()

    values = features.compute(panel, layout).values
    assert len(ranking_threads) <= features.MAX_COMPARING_THREADS
    monkeypatch.setattr(features, "MAX_COMPARING_THREADS", 1)
    np.testing.assert_array_equal(values, features.compute(panel, layout).values)

"""Ranks, against pandas."""

import numpy as np
import pandas as pd
import pytest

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

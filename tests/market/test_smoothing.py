"""Recent means of the user's features."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tradesim.market.smoothing import smoothed

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(1, 2, 700)
UNITS = RANDOM.uniform(0.01, 0.02, 700)


def mean(values, bars):
    return pd.Series(values).rolling(bars, min_periods=1).mean()


def test_they_are_the_means_that_pandas_gives():
    assert_allclose(smoothed("steady_feature_x", VALUES, UNITS), mean(VALUES, 64) / np.sqrt(mean(VALUES**2, 256)))
    assert_allclose(smoothed("per_risk_feature_x", VALUES, UNITS), mean(VALUES / (100 * UNITS), 64))
    assert not smoothed("steady_feature_x", 0 * VALUES, UNITS).any()


@pytest.mark.parametrize("name", ["steady_feature_x", "per_risk_feature_x"])
def test_neither_later_nor_much_earlier_bars_change_a_bit(name):
    whole = smoothed(name, VALUES, UNITS)
    assert_array_equal(smoothed(name, VALUES[:300], UNITS[:300]), whole[:300])
    assert_array_equal(smoothed(name, VALUES[101:], UNITS[101:])[255:], whole[356:])

"""Observations are causal, forgetful, free of price scale and finite."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.bars import WARM_UP, bars_of, make_env, observations, random_bars, repriced, several
from tradesim import InputError, Notice
from tradesim.market import indicators
from tradesim.market.feature_tables import Scaling
from tradesim.market.slow_features import last_finished
from tradesim.market.synthetic import planted_signal

LAYOUTS = [{}, {"window": 5}, {"slow_timeframe": "3h"}, {"window": 2, "slow_timeframe": "3h"}]


def market(seed, count=280):
    return random_bars(count, seed, feature_own=np.random.default_rng(seed).normal(size=count))


def named(bars, **chosen):
    return pd.DataFrame(observations(bars, **chosen), columns=make_env(bars, **chosen).unwrapped.observation_names)


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31), later=st.integers(1, 40))
def test_later_bars_never_change_earlier_observations(layout, seed, later):
    bars = market(seed)
    bars.loc[3::7, "feature_own"] = np.nan
    bars = bars.drop(index=range(100, 280, 11))
    rewritten = pd.concat([bars[:-later], market(seed + 1).loc[bars.index[-later:]]])
    original, changed = observations(bars, **layout), observations(rewritten, **layout)
    known = len(original) + 1 - later
    assert_array_equal(changed[:known], original[:known])
    assert_array_equal(observations(bars[:-later], **layout), original[: known - 1])
    assert later == 1 or not np.array_equal(changed[known], original[known])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropped", [1, 59])
def test_features_forget_how_much_history_was_loaded(layout, dropped):
    bars = market(0)
    short = observations(bars[dropped:], action=1, **layout)
    assert_array_equal(short, observations(bars, action=1, **layout)[-len(short) :])


def test_the_account_features_forget_too():
    bars, start = market(0), "2020-01-09"
    assert_array_equal(observations(bars[100:], start=start), observations(bars, start=start))


@pytest.mark.parametrize("factor", [1e-10, 0.37, 1e7])
def test_the_scale_of_prices_and_volume_does_not_show(factor):
    bars = market(1)
    scaled = repriced(bars, factor).assign(volume=bars["volume"] / factor)
    assert_allclose(observations(scaled, slow_timeframe="3h"), observations(bars, slow_timeframe="3h"), atol=1e-5)


def test_one_symbol_does_not_show_in_another():
    first, second = market(0, 100), market(1, 100)
    apart = np.concatenate([observations(first, window=3), observations(second, window=3)])
    assert_array_equal(observations(several(A=first, B=second), window=3), apart)


HARD_MARKETS = {
    "flat": bars_of(*[100] * 90),
    "no volume": random_bars(90, volume=0.0),
    "through zero": bars_of(*np.linspace(75, -14, 90)),
    "staying at zero": bars_of(*[-1, 1] * 5, *[0] * 80, -1),
    "negative": repriced(random_bars(90), shift=-200),
    "a jump after stillness": bars_of(*[1e-6] * 80, *[1e9] * 10),
    "a huge feature": random_bars(90, feature_own=1e300),
}


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
@pytest.mark.parametrize("name", HARD_MARKETS)
def test_observations_and_rewards_stay_finite(name):
    env = make_env(HARD_MARKETS[name], sizing="units", random_start=False, reward={"pnl": 1, "drawdown": 1})
    env.reset(seed=0)
    for step in range(100):
        observation, reward, terminated, truncated, _ = env.step(2 * (step // 3 % 2))
        assert observation in env.observation_space
        assert np.isfinite([*observation, reward]).all()
        if terminated or truncated:
            env.reset()


def test_values_on_a_steady_climb():
    first = named(bars_of(*[(price, price + 1, price, price + 1) for price in range(35, 105)])).iloc[0]
    expected = {
        **{"return_1": 1, "return_4": 2, "return_16": 4, "return_64": 8, "gap": 0, "range": 0, "close_location": 1},
        **{"volatility": 0, "volatility_change": 0, "trend": 6, "channel": 1, "volume": 0, "day_sin": 0, "day_cos": 1},
    }
    assert first[list(expected)].to_dict() == pytest.approx(expected, abs=1e-6)


def test_a_window_holds_the_chosen_features_oldest_first():
    bars = random_bars(70, feature_a=np.arange(70), feature_b=-np.arange(70))
    first = named(bars, features=["feature_b", "feature_a"], window=2).iloc[0]
    assert list(first.items())[:4] == [
        ("feature_b[-1]", -64),
        ("feature_a[-1]", 64),
        ("feature_b", -65),
        ("feature_a", 65),
    ]


def test_a_slow_bar_shows_only_once_it_has_finished():
    closes = np.array([9, 9, 9, 9, 1, 2, 3, 4])
    times = pd.date_range("2020-01-01", periods=8, freq="15min", unit="ns").asi8
    firsts, finished = last_finished(times, 15 * 60 * 10**9, "1h")
    assert list(closes[firsts + 3][finished[4:]]) == [9, 9, 9, 4]

    bars = bars_of(*[9] * 4 * (WARM_UP + 1), 1, 2, 3, 4, 4, every="15min")
    moves = named(bars, slow_timeframe="1h")["slow_return_1"]
    assert list(np.sign(moves[-4:])) == [0, 0, 0, -1]


@pytest.mark.filterwarnings("ignore:feature_own starts late")
def test_a_missing_value_takes_the_one_before():
    own = np.r_[np.full(66, np.nan), 1, np.nan, 3, 4]
    with pytest.warns(Notice, match="feature_own is missing in 1 row"):
        assert list(observations(random_bars(70, feature_own=own), features=["feature_own"])[:, 0]) == [1, 1, 3]


def test_scaling_keeps_to_what_it_was_fitted_on():
    scaling = Scaling.fit([np.float32([[1, 5], [2, 5]]), np.float32([[3, 5]])])
    values = np.float32([[10, 5], [20, 6]])
    scaling.apply(values, limit=np.inf)
    assert_allclose(values, [[9.798, 0], [22.045, 1]], atol=1e-3)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"features": ["trnd"]}, "Did you mean 'trend'"),
        ({"features": ["feature_onw"]}, "Did you mean 'feature_own'"),
        ({"slow_timeframe": "1h"}, "must be longer than the bars"),
    ],
)
def test_bad_choices(chosen, message):
    with pytest.raises(InputError, match=message):
        make_env(market(0), **chosen)


def test_features_made_in_pieces_are_those_of_one_pass(monkeypatch):
    bars = planted_signal(1000, 0, seed=0)
    ohlcv = [bars[name].to_numpy() for name in ("open", "high", "low", "close", "volume")]
    whole = indicators.bar_features(*ohlcv)
    monkeypatch.setattr(indicators, "BARS_PER_TASK", 37)
    np.testing.assert_equal(indicators.bar_features(*ohlcv), whole)

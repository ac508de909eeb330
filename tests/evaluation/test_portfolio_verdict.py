"""The verdict on a portfolio, and its comparison with the baselines."""

import numpy as np
import pytest

import tradesim
from tests.support.bars import from_closes, several
from tests.support.panels import following, portfolio, random_weights, wide
from tradesim.evaluation.comparison import Comparison
from tradesim.market.synthetic import relative_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def moving_together(half_spread=0.0, count=1000):
    """Return ten symbols that share most of each move, and bounce between bid and ask by this half spread."""
    random = np.random.default_rng(0)
    common = random.normal(0, 0.02, count)
    mids = (common + random.normal(0, 0.003, (10, count))).cumsum(1)
    paths = mids + half_spread * random.choice([-1, 1], (10, count))
    return several(**{f"S{at}": from_closes(100 * np.exp(path)) for at, path in enumerate(paths)})


@pytest.mark.slow
def test_a_common_move_hides_neither_look_ahead_nor_the_bounce():
    def blamed(bars, lag, sign):
        ranks = wide(bars).pct_change().shift(lag).rank(axis=1) - 5.5
        return [each["kind"] for each in portfolio(bars, sign * ranks / 25, fee_bps=0).assessment["artefacts"]]

    assert blamed(moving_together(), -1, 1)[0] == "look-ahead"
    assert blamed(moving_together(0.002), 0, -1) == ["bounce"]


@pytest.mark.parametrize(
    ("name", "every", "bars"), [("crypto30_4h", "1D", 7), ("dow30_1d", "W-MON", 4), ("dow30_1d", "MS", 3)]
)
@pytest.mark.slow
def test_weights_resampled_onto_their_periods_first_bar_are_no_edge(real_data, name, every, bars):
    frame = tradesim.load_bars(real_data / "bars" / f"{name}.parquet")
    closes = wide(frame)
    ranks = closes.resample(every, label="left", closed="left").last().pct_change(bars).rank(axis=1, pct=True)
    weights = ((ranks > 0.8) * 1.0 - (ranks <= 0.2)) / 12
    on_every_bar = portfolio(frame, weights.reindex(closes.index, method="ffill").fillna(0))
    assert portfolio(frame, weights).metrics["sharpe"] < 1.5 < 3 < on_every_bar.metrics["sharpe"]
    assert on_every_bar.assessment["artefacts"][0]["kind"] == "look-ahead"


@pytest.mark.slow
def test_a_relative_signal_is_an_edge_and_survives_the_comparison():
    bars = relative_signal(12, 1200, 0.1, seed=0)
    summary = Comparison([portfolio(bars, following(bars), fee_bps=3)]).summary
    assert summary["verdict"] == "edge"
    assert "alpha over the equal-weight portfolio" in summary["reasons"][1]
    assert list(summary["baselines"]) == [
        "flat",
        "equal-weight",
        "inverse-volatility",
        "momentum",
        "trend",
        "matched-random",
    ]
    free, paid, *_ = (row["total_return"] for row in summary["stress"]["costs"])
    assert free > paid == pytest.approx(summary["metrics"]["total_return"])
    assert summary["baselines"]["matched-random"]["total_return"] < paid / 3


@pytest.mark.slow
def test_noise_and_the_markets_own_rise_are_no_edge():
    for seed in range(10):
        bars = relative_signal(8, 500, 0, seed)
        rise = np.exp(0.004 * bars.groupby("symbol").cumcount())
        bars = bars.assign(**{name: bars[name] * rise for name in ("open", "high", "low", "close")})
        assessment = portfolio(bars, 1 / 8 + following(bars) / 2, max_gross=3, fee_bps=0).assessment
        assert assessment["net_return"]["p_value"] < 0.01
        assert assessment["verdict"] != "edge"


@pytest.mark.slow
def test_weights_that_look_ahead_are_no_edge():
    bars = relative_signal(6, 400, 0, seed=0)
    assessment = portfolio(bars, np.sign(wide(bars).diff().shift(-1)).fillna(0) / 6).assessment
    assert (assessment["verdict"], assessment["artefacts"][0]["kind"]) == ("inconclusive", "look-ahead")


def test_rebalancing_on_the_bounce_between_bid_and_ask_is_no_edge():
    random = np.random.default_rng(0)

    def closes(half_spread, volatility=0.001):
        mids = 100 * (1 + random.normal(0, volatility, 2000)).cumprod()
        return from_closes(mids * np.exp(half_spread * random.choice([-1, 1], 2000)))

    bars = several(A=closes(0.06), B=closes(0.06), **{name: closes(0, 0.1) for name in "CDEFGHIJKLMNOP"})
    weights = 0.5 + random_weights(bars, size=1e-3, keeping=0)[["A", "B"]]
    assessment = portfolio(bars, weights, fee_bps=0).assessment
    assert assessment["net_return"]["p_value"] < 0.01
    assert (assessment["verdict"], "average holdings" in assessment["summary"]) == ("no-edge", True)

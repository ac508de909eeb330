"""Profits that no trader could have had never get `edge`, and true ones still do."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, from_closes, random_policy, repriced, several, with_halts
from tradesim import Notice, backtest, load_bars
from tradesim.market.panel import Panel
from tradesim.market.synthetic import band_rule, planted_signal
from tradesim.validation.leaks.columns import measure_features

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

COUNT = 5000
PLANTED = planted_signal(COUNT, 0.15, seed=0)


def walk(seed=0, volatility=0.003):
    return 100 * np.exp(np.random.default_rng(seed).normal(0, volatility, COUNT).cumsum())


def assert_blamed(bars, targets, kind, *words, **settings):
    """Only that artefact stands between these targets and `edge`."""
    result = backtest(bars, targets, **settings)
    (artefact,) = result.assessment["artefacts"]
    assert (result.verdict, artefact["kind"]) == ("inconclusive", kind)
    assert artefact["reason"] in result.assessment["reasons"]
    for word in (*words, f"--vouch {artefact['name']}"):
        assert word in artefact["reason"]
    vouched = backtest(bars, targets, **settings, vouch=[artefact["name"], "targets"])
    assert vouched.verdict == "edge"
    assert "Taken on trust" in vouched.assessment["reasons"][-1]


def test_a_trailing_stop_earns_nothing_on_a_martingale():
    steps = np.random.default_rng(0).normal(0, 0.02 / 2000**0.5, (COUNT, 2000))
    ticks = 100 * np.cumprod(1 + steps).reshape(steps.shape)
    bars = bars_of(*zip(ticks[:, 0], ticks.max(1), ticks.min(1), ticks[:, -1], strict=True))
    result = backtest(bars, np.ones(COUNT), trailing_stop=0.005, fee_bps=1)
    assert result.verdict != "edge"
    assert result.assessment["net_return"]["p_value"] > 0.05


def test_stops_that_ignore_jumps_are_named():
    assert_blamed(
        from_closes(walk(volatility=0.01)), np.ones(COUNT), "stops", "slippage_bps", trailing_stop=0.002, fee_bps=1
    )


@pytest.mark.parametrize("knows_the_mid", [False, True])
@pytest.mark.parametrize("half_spread", [0.003, 0.001])
def test_the_bounce_between_bid_and_ask_is_named(half_spread, knows_the_mid):
    side = np.random.default_rng(1).choice([-1, 1], COUNT)
    bars = from_closes(walk(volatility=0.001) * (1 + half_spread * side))
    targets = -side if knows_the_mid else -np.sign(bars["close"].diff().fillna(0))
    assert_blamed(bars, targets, "bounce", "spread_bps", fee_bps=1)
    assert backtest(bars, targets, fee_bps=1, spread_bps=1).verdict == "inconclusive"
    assert backtest(bars, targets, fee_bps=1, spread_bps=2e4 * half_spread).verdict == "no-edge"


def half_stale(volume):
    live, stale = walk(), np.r_[False, np.random.default_rng(2).random(COUNT - 1) < 0.5]
    bars = with_halts(from_closes(live), stale, volume)
    return bars, np.sign(live - bars["close"])


def test_knowing_the_live_price_in_a_halt_earns_nothing():
    result = backtest(*half_stale(0), fee_bps=0)
    assert result.assessment["net_return"]["p_value"] > 0.05


def test_stale_bars_that_are_not_held_back_are_named():
    assert_blamed(*half_stale(0), "stale", "Leave `halts` on", "2020-01-01", fee_bps=0, halts=False)
    assert_blamed(*half_stale(1000), "stale", "volume of 0", fee_bps=0)
    bars, targets = half_stale(0)
    assert_blamed(from_closes(bars["close"].to_numpy(), volume=bars["volume"]), targets, "stale", fee_bps=0)


@pytest.mark.parametrize("sizing", ["equity", "units"])
def test_suspected_splits_are_named(sizing):
    splits = np.arange(200, COUNT, 200)
    sides = np.where(np.arange(len(splits)) % 2, 1, -1)
    bars, targets = repriced(from_closes(walk()), 2.0 ** np.bincount(splits, sides, COUNT).cumsum()), np.zeros(COUNT)
    targets[splits - 2] = sides * (100 if sizing == "units" else 1)
    assert_blamed(bars, targets, "splits", "2020-01-09 08:00", "adjust", sizing=sizing)


@pytest.mark.slow
def test_a_true_edge_survives_oddities_that_it_does_not_rest_on():
    random, signal = np.random.default_rng(3), PLANTED["feature_signal"].to_numpy()
    bouncing = from_closes(PLANTED["close"].to_numpy() * (1 + 0.002 * random.choice([-1, 1], COUNT)))
    split = repriced(PLANTED, np.where(np.arange(COUNT) < 2500, 2, 1))
    stale = with_halts(PLANTED, np.r_[False, random.random(COUNT - 1) < 0.1], volume=5)
    targets = band_rule(signal, 0.3).copy()
    targets[2490:2510] = 0
    assert [backtest(bars, targets).verdict for bars in (bouncing, split, stale)] == ["edge"] * 3
    assert backtest(bouncing, targets, stop_loss=0.004, fee_bps=0).verdict == "edge"
    assert backtest(PLANTED, targets, stop_loss=0.01, trailing_stop=0.02).verdict == "edge"


@pytest.mark.parametrize(("strength", "phi"), [(0.3, 0.0), (0.3, 0.5), (0.5, 0.95)])
def test_a_true_signal_is_an_edge_however_short_lived(strength, phi):
    bars = planted_signal(20_000, strength, seed=1, phi=phi)
    assert backtest(bars, band_rule(bars["feature_signal"].to_numpy(), 0.3), fee_bps=2).verdict == "edge"


@pytest.mark.slow
def test_targets_that_look_ahead_are_named_by_their_source():
    bars = from_closes(walk())
    centred = bars["close"].rolling(21, center=True, min_periods=1).mean()
    targets = np.sign(centred - bars["close"])
    assert_blamed(bars, targets, "look-ahead", "targets probably looks ahead")
    assert_blamed(bars.assign(mine=targets), "column:mine", "look-ahead", "mine probably looks ahead")
    assert_blamed(bars.assign(feature_mean=centred), targets, "look-ahead", "feature_mean probably looks ahead")


def test_a_leak_counts_only_against_a_policy_that_uses_it():
    bars = PLANTED.assign(feature_label=PLANTED["close"].pct_change().shift(-1))
    assert backtest(bars, band_rule(bars["feature_signal"].to_numpy(), 0.3)).verdict == "edge"
    for features, named in ((["feature_signal"], []), (None, ["feature_label"])):
        found = backtest(bars, random_policy(bars, features=features)).assessment["artefacts"]
        assert [own["name"] for own in found] == named


@pytest.mark.parametrize(
    ("make", "too_good"),
    [
        (lambda close: close.shift(-1), True),
        (lambda close: -np.sign(close.diff().shift(-1)), True),
        (lambda close: close.pct_change().shift(-1) + np.random.default_rng(0).normal(0, 0.01, len(close)), True),
        (lambda close: close.shift(-20) / close, True),
        (lambda close: close.groupby(close.index // 24).transform("last"), True),
        *((lambda close, bars=bars: close.rolling(bars, center=True).mean(), True) for bars in (3, 11, 51, 201)),
        (lambda close: close.rolling(51, center=True).mean() / close, True),
        (lambda close: np.log(close).diff().rolling(21, center=True).mean(), True),
        (lambda close: close.rolling(41, center=True, win_type="gaussian").mean(std=8), True),
        *((lambda close, bars=bars: close.rolling(bars).mean(), False) for bars in (3, 11, 201)),
        (lambda close: close, False),
        (lambda close: close.pct_change(), False),
        (lambda close: np.sin(close.index / 4), False),
        (lambda close: 1.0, False),
        (lambda close: close.where(close.index == 7), False),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_look_ahead_is_told_from_honest_features(make, too_good):
    bars = PLANTED.assign(feature_x=make(PLANTED["close"]))
    assert measure_features(Panel(bars))["feature_x"].too_good == too_good


def test_a_leak_is_found_among_many_short_symbols():
    parts = (from_closes(walk(seed)[:300]) for seed in range(12))
    peeking = (own.assign(feature_x=own["close"].rolling(11, center=True).mean()) for own in parts)
    bars = several(**{f"s{at}": own for at, own in enumerate(peeking)})
    assert backtest(bars, random_policy(bars)).assessment["artefacts"][0]["name"] == "feature_x"


def test_fixed_sizes_are_judged_on_money_over_starting_cash():
    equity = np.r_[np.geomspace(100_000, 396, 200), np.geomspace(396, 50_000, 6)[1:]]
    result = backtest(from_closes(equity + 1e6), np.ones(205), sizing="units", cash=100_000, fee_bps=0)
    gained = pd.Series(equity).diff() / 100_000
    assert result.metrics["total_return"] == pytest.approx(-0.5)
    assert result.metrics["sharpe"] == pytest.approx(gained.mean() / gained.std() * (24 * 365.25) ** 0.5)
    assert result.metrics["sortino"] < 0
    assert result.assessment["net_return"]["bps"] == pytest.approx(1e4 * gained.mean())


@pytest.mark.slow
def test_a_leak_in_one_symbol_one_stretch_or_a_few_rows_is_found():
    bars, random = from_closes(walk()), np.random.default_rng(0)
    knowing = np.sign(bars["close"].rolling(11, center=True, min_periods=1).mean() - bars["close"])
    others = {f"s{seed}": from_closes(walk(seed), mine=0.0) for seed in range(1, 20)}
    assert_blamed(several(**others, z=bars.assign(mine=knowing)), "column:mine", "look-ahead", fee_bps=0)
    idle = random.choice([-1, 1], COUNT)
    rare, rises = random.random(COUNT) < 0.05, np.sign(bars["close"].diff().shift(-1).fillna(0))
    assert_blamed(bars, rises.where(bars.index < 1100, idle), "look-ahead", fee_bps=0)
    assert_blamed(bars, rises * rare, "look-ahead", fee_bps=0)
    assert_blamed(bars, rises.clip(0) * rare, "look-ahead", fee_bps=0)


def test_other_symbols_do_not_hide_a_bounce():
    side = np.random.default_rng(1).choice([-1, 1], COUNT)
    bars = several(
        **{f"s{seed}": from_closes(walk(seed)) for seed in range(4)}, thin=from_closes(walk(9) * (1 + 0.003 * side))
    )
    moves = np.sign(bars.groupby("symbol")["close"].diff().fillna(0))
    assert_blamed(bars, moves.mask(bars["symbol"] == "thin", -moves), "bounce", "closes of thin", fee_bps=0)


def test_a_mistyped_vouch_is_told():
    with pytest.warns(Notice, match="Did you mean 'bounce'"):
        backtest(PLANTED, vouch="bonce")


@pytest.mark.parametrize("flips", [0.4, 0.25])
def test_a_bounce_whose_side_persists_is_named(flips):
    side = (-1.0) ** (np.random.default_rng(1).random(COUNT) < flips).cumsum()
    bars = from_closes(walk(volatility=0.002) * (1 + 0.003 * side))
    for targets in (-side, -np.sign(bars["close"].diff().fillna(0))):
        assert_blamed(bars, targets, "bounce", fee_bps=0)


def test_prices_interpolated_over_bars_without_volume_are_stale():
    lull = np.r_[False, np.random.default_rng(2).random(COUNT - 2) < 0.5, False]
    bars = from_closes(pd.Series(walk()).mask(lull).interpolate().to_numpy(), volume=1000.0 * ~lull)
    assert_blamed(bars, np.sign(bars["close"].diff().fillna(0)), "stale", fee_bps=0)


def test_opens_from_the_past_are_named():
    close = walk()
    open_ = pd.Series(close).ewm(alpha=0.5, adjust=False).mean().shift().bfill()  # as Heikin-Ashi bars have them
    bars = bars_of(*zip(open_, np.maximum(open_, close), np.minimum(open_, close), close, strict=True))
    assert_blamed(bars, np.sign(close - open_), "opens", "Heikin-Ashi", fee_bps=0)


@pytest.mark.parametrize("bars_in_one", [5, 24])
def test_a_slower_bars_return_written_on_all_its_rows_looks_ahead(bars_in_one):
    bars = from_closes(walk())
    slower = bars.groupby(bars.index // bars_in_one)
    own = slower["close"].transform("last") / slower["open"].transform("first")
    found = measure_features(Panel(load_bars(bars.assign(feature_own=own, feature_last=own.shift(bars_in_one)))))
    assert [prediction.too_good for prediction in found.values()] == [True, False]


@pytest.mark.parametrize("width", [11, 21])
def test_the_side_of_a_centred_slope_looks_ahead(width):
    bars = from_closes(walk())
    assert_blamed(bars, np.sign(bars["close"].rolling(width, center=True).mean().diff().fillna(0)), "look-ahead")


def test_true_mean_reversion_does_not_look_ahead():
    spread = pd.Series(np.random.default_rng(0).normal(0, 0.05, COUNT)).ewm(alpha=0.15, adjust=False).mean()
    bars = from_closes(100 * np.exp(spread.to_numpy()), feature_z=spread - spread.rolling(50).mean())
    assert not measure_features(Panel(load_bars(bars)))["feature_z"].too_good


@pytest.mark.slow
def test_a_true_signal_in_many_symbols_that_revert_is_no_bounce():
    def reverting(seed):
        bars = planted_signal(3000, 0.1, seed)
        noise = np.random.default_rng(seed + 100).normal(0, 0.002, 3000)
        return from_closes(bars["close"].to_numpy() * (1 + noise), mine=band_rule(bars["feature_signal"].to_numpy(), 0))

    assert (
        backtest(several(**{f"s{seed}": reverting(seed) for seed in range(30)}), "column:mine", fee_bps=0).verdict
        == "edge"
    )


def test_a_signal_of_one_bar_is_no_bounce_where_prices_happen_to_revert():
    bars = planted_signal(COUNT, 0.25, seed=0, phi=0)
    reverting = from_closes(bars["close"].to_numpy() * (1 + np.random.default_rng(7).normal(0, 0.0015, COUNT)))
    assert backtest(reverting, band_rule(bars["feature_signal"].to_numpy(), 0.3), fee_bps=1).verdict == "edge"

"""Inputs that look like an edge and are none, each with the reason that it gets. True signals still pass."""

import numpy as np
import pandas as pd
import pytest

from tests.support import flawed
from tests.support.panels import following, wide
from tradesim import InputError, backtest, load_bars
from tradesim.market.synthetic import band_rule, planted_signal, relative_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def seeded(seed=0):
    return np.random.default_rng(seed)


def martingales(symbols, bars, every="D"):
    return flawed.table(100 * np.cumprod(1 + seeded().normal(0, 0.01, (symbols, bars)), axis=1), every=every)


def long_short(scores):
    ranks = scores.rank(axis=1)
    centred = ranks.sub(ranks.mean(axis=1), axis=0)
    return centred.div(centred.abs().sum(axis=1), axis=0).fillna(0)


def assert_denied(bars, policy, kinds, cure, **settings):
    """These artefacts alone stand between the policy and `edge`, and the first one's reason names the cure."""
    assessment = backtest(bars, policy, **settings).assessment
    assert assessment["verdict"] == "inconclusive"
    assert [artefact["kind"] for artefact in assessment["artefacts"]] == kinds
    assert cure in assessment["reasons"][0]
    vouched = [artefact["name"] for artefact in assessment["artefacts"]]
    assert backtest(bars, policy, **settings, vouch=[*vouched, "targets"]).verdict == "edge"


SLOW_RULES = {
    "ranks": lambda close: long_short(close.pct_change(42)),
    "signs": lambda close: np.sign(close.diff(100)) / 12,
    "leaders": lambda close: (close.pct_change(60).rank(axis=1) > 9) / 3,
    "smoothed": lambda close: long_short(close.pct_change(42)).ewm(span=10).mean(),
}


@pytest.mark.parametrize("bars_early", [1, 3])
@pytest.mark.parametrize("rule", SLOW_RULES)
def test_a_slow_rule_that_is_shifted_early_looks_ahead(rule, bars_early):
    bars = martingales(12, 2000)
    weights = SLOW_RULES[rule](wide(bars)).shift(-bars_early).fillna(0)
    assessment = backtest(bars, weights, portfolio=True, fee_bps=0).assessment
    assert (assessment["verdict"], assessment["artefacts"][0]["kind"]) == ("inconclusive", "look-ahead")


@pytest.mark.slow
def test_shifted_momentum_on_real_bars_looks_ahead_and_honest_momentum_does_not(real_data):
    bars = load_bars(real_data / "bars" / "crypto30_4h.parquet")
    weights = SLOW_RULES["ranks"](wide(bars))
    assert_denied(bars, weights.shift(-1).fillna(0), ["look-ahead"], "only its own bar", portfolio=True)
    honest = backtest(bars, weights, portfolio=True, fee_bps=0).assessment
    assert (honest["verdict"], honest["artefacts"]) == ("edge", [])


def test_a_function_that_reads_the_future_looks_ahead():
    bars = martingales(1, 1500)
    actions = iter(np.sign(bars["close"].diff(20).shift(-1).fillna(0)).astype(int)[64:] + 1)
    assessment = backtest(bars, lambda observation: next(actions)).assessment
    assert (assessment["verdict"], assessment["artefacts"][0]["kind"]) == ("inconclusive", "look-ahead")


@pytest.mark.slow
def test_a_weeks_last_close_on_sunday_morning_is_no_edge():
    bars = martingales(20, 6300, every="4h")
    weights = long_short(wide(bars).resample("W").last().pct_change())
    assert abs(backtest(bars, weights, portfolio=True, fee_bps=0).metrics["sharpe"]) < 1.5
    on_every_bar = weights.reindex(wide(bars).index, method="ffill").fillna(0)
    assert_denied(bars, on_every_bar, ["look-ahead"], "resampled", portfolio=True)


@pytest.mark.parametrize("every", ["2h", "3h"])
def test_short_periods_that_are_filled_onto_every_bar_look_ahead(every):
    bars = martingales(1, 6000, every="h")
    close = wide(bars)["S00"]
    targets = np.sign(close.resample(every).last().diff()).reindex(close.index, method="ffill").fillna(0)
    assert_denied(bars, targets, ["look-ahead"], "only its own bar")


@pytest.mark.parametrize(("every", "period"), [("h", "W"), ("D", "ME"), ("D", "QE")])
def test_targets_that_are_made_from_their_periods_mean_look_ahead(every, period):
    bars = martingales(1, 12_000, every=every)
    close = wide(bars)["S00"]
    assert_denied(bars, np.sign(close.resample(period).transform("mean") - close), ["look-ahead"], "its own bar")


@pytest.mark.parametrize(("bars_averaged", "noise"), [(20, 0.002), (10, 0.003)])
def test_noise_does_not_hide_that_closes_are_averaged(bars_averaged, noise):
    close = martingales(1, 6000)["close"].rolling(bars_averaged, min_periods=1).mean().to_numpy()
    bars = flawed.table(close[None] * (1 + seeded(1).normal(0, noise, len(close))))
    assert_denied(bars, "momentum", ["last-bar"], "smoothed")


def test_holding_cash_only_over_weekends_is_interest():
    days = pd.bdate_range("2001-01-01", periods=3000, tz="UTC")
    close = 100 * 1.05 ** ((days - days[0]).days.to_numpy() / 365) * np.cumprod(1 + seeded().normal(0, 8e-4, 3000))
    bars = flawed.table(close[None]).assign(timestamp=days)
    assert_denied(bars, 1.0 * (days.day_of_week == 4), ["interest"], "risk_free", fee_bps=0)


def test_a_symbol_that_is_silent_over_the_end_is_not_delisted():
    bars = pd.concat([planted_signal(3000, 0.08, seed).assign(symbol=f"S{seed}") for seed in (0, 1)], ignore_index=True)
    bars = bars.assign(target=1.0 * (bars["feature_signal"] > 0)).drop(range(5800, 5950))
    bars.loc[5790:5799, "target"] = 1.0
    assert backtest(bars, "column:target", end=bars["timestamp"][2900].isoformat(), fee_bps=0).verdict == "edge"


def test_days_that_overlap_are_refused_in_a_portfolio_and_are_no_edge_outside_one():
    bars = flawed.offset_in_time(seeded())
    leaders_move = np.sign(wide(bars).pct_change().iloc[:, :2].mean(axis=1)).fillna(0)
    bars.loc[bars["symbol"] < "S02", "timestamp"] += pd.Timedelta("16h")
    with pytest.raises(InputError, match="overlap"):
        backtest(bars, "equal-weight", portfolio=True, timezone="UTC")
    targets = np.r_[np.zeros(2 * flawed.BARS), leaders_move, leaders_move]
    assert_denied(bars, targets, ["overlap"], "close at the same moment")


@pytest.mark.slow
def test_a_lag_between_many_symbols_is_no_edge():
    bars = flawed.offset_in_time(seeded(), symbols=30)
    moves = wide(bars).pct_change()
    weights = np.sign(moves.rsub(moves.mean(axis=1), axis=0)).fillna(0) / 30
    assert_denied(bars, weights, ["overlap"], "one bar later", portfolio=True, fee_bps=0)


def test_averaged_closes_are_named():
    bars = flawed.averaged(seeded()).query("symbol == 'S00'")
    assert_denied(bars, np.sign(bars["close"].diff().fillna(0)), ["last-bar"], "last traded price")


def test_a_spread_that_widens_at_one_hour_is_no_edge():
    """The bars are of the bid, which dips once a day. Nothing but the clock is needed to buy that dip."""
    close = flawed.true_prices(seeded(), 1, 24_000, volatility=0.001)[..., -1]
    is_wide = np.arange(24_000) % 24 == 21
    bars = flawed.table(close * (1 - 0.0006 * is_wide), every="h")
    assert_denied(bars, 1.0 * is_wide, ["bounce"], "spread_bps", fee_bps=0)


@pytest.mark.parametrize(
    ("bars", "policy", "settings"),
    [
        (flawed.with_bills(seeded()), "inverse-volatility", {"portfolio": True}),
        (flawed.table(100 * 1.0002 ** np.arange(3000)[None]), "momentum", {}),
    ],
)
def test_interest_is_no_edge(bars, policy, settings):
    assessment = backtest(bars, policy, **settings).assessment
    assert assessment["net_return"]["p_value"] < 0.01
    assert assessment["verdict"] == "no-edge"
    assert "risk_free" in assessment["reasons"][0]


def test_holding_bills_only_while_they_pay_is_still_interest():
    bars = flawed.with_changing_rates(seeded()).query("symbol == 'S03'")
    assessment = backtest(bars, "momentum", fee_bps=0).assessment
    assert assessment["timing"]["p_value"] < 0.01
    assert (assessment["verdict"], assessment["artefacts"][0]["kind"]) == ("inconclusive", "interest")


def test_funding_that_is_always_received_is_no_timing():
    bars = martingales(2, 2000).assign(funding_rate=np.repeat([0.004, 0], 2000))
    weights = pd.DataFrame({"S00": -0.5 + 0.01 * (np.arange(2000) % 2), "S01": 0.5}, wide(bars).index)
    assessment = backtest(bars, weights, portfolio=True, max_gross=2).assessment
    assert assessment["alpha"]["p_value"] < 0.01
    assert assessment["verdict"] == "no-edge"


def test_a_fixed_mix_of_bonds_has_one_verdict_whether_or_not_it_changes_a_little(real_data):
    bars = load_bars(real_data / "bars" / "etf20_1d_long.parquet")
    bars = bars[bars["timestamp"] < "2019"]
    fixed = pd.DataFrame({"SPY": 0.2, "TLT": 0.3, "LQD": 0.5}, wide(bars).index)
    changed = fixed.assign(SPY=np.where(fixed.index.year < 2010, 0.2, 0.1999))
    for weights in (fixed, changed):
        assessment = backtest(bars, weights, portfolio=True, start="2003", rebalance="1mo").assessment
        assert assessment["alpha"]["p_value"] < 0.01
        assert assessment["verdict"] == "no-edge"


def test_timing_is_the_return_over_the_average_position():
    bars = flawed.table(np.array([[100.0, 110, 121, 121, 133.1]]))
    # It holds 10 units over two rises, which is 4 on average at the five closes. Those would gain 33.1 each.
    result = backtest(bars, [10, 10, 0, 0, 0], sizing="units", fee_bps=0, cash=1000)
    assert result.assessment["timing"]["bps"] == pytest.approx(1e4 * (210 - 4 * 33.1) / 1000 / 4)


@pytest.mark.slow
def test_an_edge_must_survive_a_loss_on_each_delisting_unless_the_loss_is_given():
    """A price drifts up only while a warning is on, and only then can it go to zero."""
    random, shape = seeded(), (40, 1500)
    warned = np.arange(shape[1]) // 100 % 2 == np.arange(shape[0])[:, None] % 2
    hazard = 0.002 * warned
    close = 100 * np.cumprod((1 + random.normal(0, 0.005, shape)) / (1 - hazard), axis=1)
    failures = (random.random(shape) < hazard).cumsum(axis=1)
    is_listed = (np.c_[np.zeros((shape[0], 3)), failures[:, :-3]] == 0).ravel()
    bars = flawed.table(close, warned=1.0 * np.roll(warned, -1, axis=1))[is_listed]
    assessment = backtest(bars, "column:warned", fee_bps=0).assessment
    assert (assessment["verdict"], assessment["artefacts"][0]["kind"]) == ("inconclusive", "delistings")
    assert "delisting_return" in assessment["reasons"][0]

    contracts = {f"S{number:02}": f"NQ{'HMUZ'[number % 4]}{number // 4}" for number in range(shape[0])}
    assert backtest(bars.replace({"symbol": contracts}), "column:warned", fee_bps=0).verdict == "edge"

    is_last = ~bars.duplicated("symbol", keep="last")
    paid_in_full = bars.assign(delisting_return=np.where(is_last, 0.0, np.nan))
    assert backtest(paid_in_full, "column:warned", fee_bps=0).verdict == "edge"


@pytest.mark.parametrize("jump", [0.015, -0.015], ids=["rolls", "dividends"])
def test_gaps_that_no_column_marks_are_named(jump):
    random, days = seeded(), np.arange(6000)
    bodies = 1 + random.normal(0, 0.01, len(days))
    close = 100 * np.cumprod(bodies * (1 + random.normal(0, 0.002, len(days)) + jump * (days % 63 == 0)))
    bars = flawed.table(close[None], (close / bodies)[None])
    assert_denied(bars, np.sign(jump) * (days % 63 > 59), ["splits"], "dividend, split or contract column", fee_bps=0)


def test_a_price_that_is_several_bars_late_is_named():
    close = 100 * np.cumprod(1 + seeded().normal(0, 0.01, 3005))
    fresh, late = close[5:], close[:-5]
    diluted = np.sign(fresh / late - 1 + seeded(1).normal(0, 0.08, 3000))
    assert_denied(
        flawed.table(np.array([fresh, late])), np.r_[np.zeros(3000), diluted], ["overlap"], "older", fee_bps=0
    )


@pytest.mark.slow
def test_doubling_each_losing_bet_is_no_edge():
    verdicts = []
    for seed in range(40):
        moves = seeded(seed).normal(0, 0.01, 1000)
        bets = [0.01]
        for move in moves[1:]:
            bets.append(0.01 if move > 0 else min(2 * bets[-1], 10))
        verdicts.append(backtest(flawed.table(100 * np.cumprod(1 + moves)[None]), bets, fee_bps=0).verdict)
    assert "edge" not in verdicts


def test_limit_orders_that_buy_bad_ticks_are_named():
    bars = flawed.bad_lows(seeded())
    assert_denied(bars, np.ones(len(bars)), ["ticks", "limits"], "another source", limit_bps=300, take_profit=0.01)


def test_limit_orders_that_need_the_front_of_the_queue_are_named():
    """The mid price walks in ticks of 0.25, and trades print two ticks to either side of it."""
    mids = 5000 + 0.25 * seeded().choice([-1, 0, 1], 20_000 * 4).cumsum().reshape(1, -1, 4)
    bars = flawed.true_bars(mids, high=mids.max(axis=2) + 0.5, low=mids.min(axis=2) - 0.5, every="min")
    assert_denied(bars, "random", ["limits"], "two ticks through", limit_bps=0.3, tick_size=0.25, fee_bps=0)


@pytest.mark.slow
@pytest.mark.parametrize(("strength", "phi"), [(0.15, 0.95), (0.25, 0.0)], ids=["lasting", "one bar"])
@pytest.mark.parametrize("has_its_feature", [True, False])
def test_planted_signals_get_edge(strength, phi, has_its_feature):
    edges = 0
    for seed in range(10):
        bars = planted_signal(3000, strength, seed, phi=phi)
        targets = band_rule(bars["feature_signal"].to_numpy(), 0.3)
        edges += backtest(bars if has_its_feature else bars.iloc[:, :-1], targets, fee_bps=1).verdict == "edge"
    assert edges >= 9


def test_a_smoothed_fast_signal_is_honest_if_its_source_is_in_the_bars():
    bars = planted_signal(20_000, 0.25, seed=0, phi=0)
    targets = bars["feature_signal"].ewm(span=40).mean()
    assert backtest(bars, targets, fee_bps=0).verdict == "edge"
    assert_denied(bars.drop(columns="feature_signal"), targets, ["look-ahead"], "--vouch targets", fee_bps=0)


def test_true_trends_and_slow_reversion_get_edge_from_prices_alone():
    trending = planted_signal(10_000, 0.25, seed=0).drop(columns="feature_signal")
    assert backtest(trending, "momentum", fee_bps=1).verdict == "edge"
    spread = pd.Series(seeded().normal(0, 0.1, 10_000)).ewm(alpha=0.05, adjust=False).mean().to_numpy()
    assert backtest(flawed.table(100 * np.exp(spread)[None]), -np.sign(spread), fee_bps=1).verdict == "edge"


def test_a_true_signal_gets_edge_through_limit_orders():
    bars = planted_signal(8000, 0.15, seed=0)
    assert backtest(bars, band_rule(bars["feature_signal"].to_numpy(), 0.3), limit_bps=5, fee_bps=1).verdict == "edge"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"portfolio": True, "vol_target": 0.15, "max_gross": 10}])
def test_trend_on_futures_gets_edge(real_data, settings):
    assert backtest(real_data / "bars" / "futures_1d_to_2009.parquet", "trend", **settings).verdict == "edge"


@pytest.mark.slow
@pytest.mark.parametrize(("calm_drift", "wild_drift", "max_weight"), [(12e-4, -6e-4, None), (2e-4, 40e-4, 0.1)])
def test_resizing_by_portfolio_vol_is_not_the_policys_timing(calm_drift, wild_drift, max_weight):
    """A fixed choice of two good symbols is resized, or `max_weight` stops that. Either could pass for timing."""
    random = seeded()
    is_wild = np.arange(4000) // 250 % 2 == 1
    good = random.normal(np.where(is_wild, wild_drift, calm_drift), np.where(is_wild, 0.02, 0.004), (2, 4000))
    bars = flawed.table(100 * np.cumprod(1 + np.r_[good, random.normal(0, 0.01, (2, 4000))], axis=1), every="D")
    weights = wide(bars) * 0 + random.normal(0.5, 0.005, (4000, 4)) * [1, 1, 0, 0]
    limits = {"portfolio_vol": 0.15, "max_gross": 5, "max_weight": max_weight}
    assessment = backtest(bars, weights, portfolio=True, fee_bps=0, **limits).assessment
    assert assessment["alpha"]["p_value"] < 0.01
    assert assessment["verdict"] == "no-edge"


@pytest.mark.slow
def test_real_timing_is_an_edge_under_portfolio_vol():
    bars = relative_signal(8, 1000, 0.1, 0)
    assert backtest(bars, following(bars), portfolio=True, fee_bps=0, portfolio_vol=0.1, max_gross=5).verdict == "edge"


@pytest.mark.slow
def test_a_universe_that_is_known_only_at_each_months_end_looks_ahead():
    bars = martingales(30, 1200)
    close = wide(bars)
    growth = close / close.shift(120).bfill()
    at_month_end = growth.groupby([close.index.year, close.index.month]).transform("last")
    settings = {"portfolio": True, "fee_bps": 0, "universe": "member", "max_net": 0}

    def with_largest(sizes):
        return bars.assign(member=(sizes.rank(axis=1, pct=True) > 0.5).unstack().to_numpy())

    assert_denied(with_largest(at_month_end), long_short(-growth), ["look-ahead"], "member probably looks", **settings)
    honest = backtest(with_largest(growth), "momentum", **settings).assessment
    assert not honest["artefacts"]
    assert any("depends on member, which came with the bars" in reason for reason in honest["reasons"])

"""The check for look-ahead: what it catches, whom it leaves alone, and what it costs."""

import functools
import itertools
import types

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import random_bars, several
from tests.support.strategies import HONEST, LEAKY, RANDOM, by_symbol, closes, market, returns, trend
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim.strategies import check, decide

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


@pytest.fixture(scope="module")
def bars():
    return tradesim.load_bars(market())


def finding(function, bars, portfolio=True, period=None, **options):
    strategy = tradesim.Strategy(function, **options)
    return decide(strategy, Panel(bars), portfolio, period or Period()).causality


@pytest.mark.parametrize("portfolio", [True, False])
@pytest.mark.parametrize("name", LEAKY)
def test_every_leak_is_caught(bars, name, portfolio):
    assert finding(LEAKY[name], bars, portfolio, cuts=check.DEFAULT_CUTS).status == "violated"


@pytest.mark.parametrize("portfolio", [True, False])
@pytest.mark.parametrize("name", HONEST)
def test_honest_functions_are_verified(bars, name, portfolio):
    found = finding(HONEST[name], bars, portfolio, cuts=30)
    assert found.status == "verified", found.reason


@pytest.mark.parametrize("name", RANDOM)
def test_randomness_is_named_and_not_taken_for_look_ahead(bars, name):
    found = finding(RANDOM[name], bars, cuts=30)
    assert found.status != "violated", found.reason
    assert found.status == "verified" or "random" in found.reason


def test_the_first_date_and_symbol_that_differ_are_named(bars):
    def leaks_later(bars):
        weights = np.tanh(returns(bars) * 10)
        if "B" in weights:
            weights.loc["2020-09-01":, "B"] = weights["B"].shift(-1)
        return weights

    assert "leaks_later looks ahead. Its weight for B at 2020-09-01 is" in finding(leaks_later, bars).reason


@pytest.mark.parametrize("rule", ["D", "4h", "W"])
def test_a_period_of_intraday_bars_must_be_labelled_by_its_end(rule):
    bars = tradesim.load_bars(random_bars(800))

    def resampled(bars, **labelling):
        return trend(bars).resample(rule, **labelling).last()

    assert finding(resampled, bars, cuts=20).status == "violated"
    assert finding(resampled, bars, cuts=20, label="right", closed="left").status == "verified"


def test_only_the_traded_decisions_must_be_causal(bars):
    def scaled_on_2020(bars):
        return trend(bars) * 0.01 / returns(bars).loc[:"2020"].std()

    assert finding(scaled_on_2020, bars, cuts=10).status == "violated"
    assert finding(scaled_on_2020, bars, period=Period.parse("2021-01-01", None), cuts=10).status == "verified"


def test_a_function_that_does_not_depend_on_its_bars_is_not_verified(bars, tmp_path):
    table = LEAKY["next return"](bars)
    table.set_axis(list(table), axis=1).to_parquet(tmp_path / "weights.parquet")
    array = LEAKY["next open"](bars).to_numpy()
    holder = types.SimpleNamespace(future=table)
    as_list = np.zeros(len(bars)).tolist()

    def helper(given):
        return table.reindex(closes(given).index)

    functions = {
        "whatever values": [
            lambda given: table,
            lambda given: table.loc[: given["timestamp"].max()],
            lambda given: pd.Series(array, given.index),
            lambda given: pd.read_parquet(tmp_path / "weights.parquet"),
            lambda given: LEAKY["next return"](bars),
        ],
        "the variable table": [
            lambda given: helper(given) * trend(given).abs().pow(0) + trend(given) / 100,
            functools.partial(lambda given, table: trend(given) + table, table=table),
        ],
        "the variable holder.future": [lambda given: trend(given) + holder.future],
        "the variable as_list": [lambda given: by_symbol(given).diff().fillna(0) + as_list[: len(given)]],
        "a file, with read_parquet": [lambda given: pd.read_parquet(tmp_path / "weights.parquet") + trend(given)],
    }
    for cause, group in functions.items():
        for function in group:
            found = finding(function, bars, cuts=8)
            assert (found.status, cause in found.reason) == ("unverified", True), found.reason


def test_a_function_that_runs_only_on_all_the_bars_is_not_verified(bars):
    def needs_all(given):
        assert len(given) == 1440
        return trend(given)

    found = finding(needs_all, bars, cuts=8)
    assert found.status == "unverified"
    assert "AssertionError" in found.reason


def test_a_slow_function_gets_few_calls_and_shows_progress(bars, monkeypatch, capsys):
    clock = itertools.count(0, 60)
    monkeypatch.setattr(check, "time", types.SimpleNamespace(monotonic=clock.__next__, thread_time=clock.__next__))
    calls = itertools.count()

    def slow(bars):
        next(calls)
        print("fitting")
        return trend(bars)

    found = finding(slow, bars)
    assert found.status == "verified"
    assert f"at {check.MIN_CUTS} points" in found.reason
    assert next(calls) == check.MIN_CUTS + 3
    printed = capsys.readouterr()
    assert "checking slow for look-ahead" in printed.err
    assert (printed.out, printed.err.count("fitting")) == ("", 1)
    for name in ("next return", "z-score of all bars", "mean of the month", "survivors", "swing lows"):
        assert finding(LEAKY[name], bars).status == "violated", name


def test_a_busy_machine_makes_as_many_cuts(bars, monkeypatch):
    clock = itertools.count(0, 0.1)  # The clock passes the limit, but the CPU's time does not.
    monkeypatch.setattr(check, "time", types.SimpleNamespace(monotonic=clock.__next__, thread_time=lambda: 0))
    monkeypatch.setattr(check, "DEFAULT_CUTS", 60)
    assert finding(HONEST["by row"], bars).reason.endswith("at 60 points.")


def test_too_few_cuts_verify_nothing(bars):
    found = finding(trend, bars, cuts=check.MIN_CUTS - 1)
    assert (found.status, "too few" in found.reason) == ("unverified", True)


@pytest.mark.parametrize("portfolio", [True, False])
@pytest.mark.parametrize("listing", [0, 30])
def test_a_filter_on_the_length_of_a_symbols_history_is_survivorship_bias(portfolio, listing):
    a, b, c = (random_bars(300, seed, every="B") for seed in range(3))
    bars = tradesim.load_bars(several(A=a, B=b[listing:], DEAD=c[:50]))

    def rising(bars, count):
        return ((by_symbol(bars).diff(5) > 0) & (count(by_symbol(bars)) >= 60)) / 4

    found = finding(rising, bars, portfolio, cuts=8, count=lambda closes: closes.transform("size"))
    assert (found.status, "survivorship" in found.reason) == ("violated", True)
    assert finding(rising, bars, portfolio, cuts=8, count=lambda closes: closes.cumcount()).status == "verified"

    def waits_for_bars(bars):
        return trend(bars, 5)[["A"]] * (bars["timestamp"].nunique() >= 60)

    assert finding(waits_for_bars, bars, portfolio, cuts=8).status == "verified"


def test_a_long_bar_is_known_only_when_it_closes():
    hourly = random_bars(24 * 12)
    daily = hourly.resample("D", on="timestamp").agg({"open": "first", "high": "max", "low": "min", "close": "last"})
    bars = tradesim.load_bars(several(D=daily.reset_index().assign(volume=1.0), H=hourly))

    def follows_the_day(bars, hours_later):
        days = bars[bars["symbol"] == "D"].set_index("timestamp")
        side = np.sign(days["close"] - days["open"]).shift(hours_later, freq="h")
        return side.reindex(bars["timestamp"], method="ffill").to_numpy() * (bars["symbol"] == "H")

    found = [finding(follows_the_day, bars, False, cuts=30, hours_later=hours).status for hours in (0, 22, 23)]
    assert found == ["violated", "violated", "verified"]


def test_rows_that_are_numbered_anew_get_a_hint(bars):
    assert (
        "do not reset the index"
        in finding(lambda bars: HONEST["rows dropped"](bars).reset_index(drop=True), bars).reason
    )


def test_the_callers_random_generator_is_left_alone(bars):
    np.random.seed(5)
    expected = np.random.rand()
    np.random.seed(5)
    finding(RANDOM["global by row"], bars, cuts=2)
    assert np.random.rand() == expected


@pytest.mark.slow
def test_look_ahead_is_never_an_edge_and_cannot_be_vouched_for():
    bars = planted_signal(3000, strength=0.3, seed=0)

    def honest(bars):
        return np.sign(bars["feature_signal"])

    def scaled(bars):
        return np.tanh(bars["feature_signal"] / bars["feature_signal"].std())

    result = tradesim.backtest(bars, tradesim.Strategy(honest, cuts=10), fee_bps=0)
    assert (result.verdict, result.assessment["causality"]) == ("edge", "verified")

    with pytest.warns(tradesim.Notice, match="scaled looks ahead"):
        result = tradesim.backtest(bars, tradesim.Strategy(scaled), fee_bps=0, vouch="targets,code")
    assert (result.verdict, result.assessment["causality"]) == ("inconclusive", "violated")
    assert result.assessment["reasons"][0].startswith("scaled looks ahead")

    for policy in (scaled(bars), scaled(bars).to_numpy(), "column:feature_signal", tradesim.Strategy(honest, cuts=0)):
        assessment = tradesim.backtest(bars, policy, fee_bps=0).assessment
        assert assessment["causality"] == "unverified"
        assert any(reason.startswith("Causality is unverified") for reason in assessment["reasons"])


def test_fixed_weights_and_constant_targets_need_no_check():
    bars = tradesim.load_bars(symbol="IBM")[-60:]
    changing = np.r_[np.ones(59), 0.5]
    for policy, portfolio, causality in [
        ({"IBM": 0.6}, True, "verified"),
        (np.ones(60), False, "verified"),
        (changing[:, None], True, "unverified"),
        (changing, False, "unverified"),
    ]:
        assessment = tradesim.backtest(bars, policy, portfolio=portfolio).assessment
        assert assessment["causality"] == causality
        assert any("chosen with hindsight" in reason for reason in assessment["reasons"]) == (causality == "verified")


def test_fixed_weights_that_were_chosen_with_hindsight_are_no_edge():
    bars = relative_signal(20, 300, 0.0, 0)
    closes = bars.pivot(index="timestamp", columns="symbol", values="close")
    returns = closes.pct_change().mean()
    weights = (returns - returns.mean()) / (returns - returns.mean()).abs().sum()
    assessment = tradesim.backtest(bars, weights.to_dict(), portfolio=True, fee_bps=0).assessment
    assert assessment["net_return"]["p_value"] < 0.01
    assert assessment["verdict"] == "no-edge"


def test_adjusted_prices_do_not_tell_of_later_dividends():
    raw = random_bars(300, every="B")
    raw["adj_close"] = raw["close"] * np.where(np.arange(300) < 200, 0.97, 1)
    seen = []

    def remember(bars):
        seen.append(bars)
        return np.sign(by_symbol(bars).diff())

    unpaid = raw.assign(adj_close=raw["close"])
    for source in (raw, unpaid):
        tradesim.backtest(several(A=source, B=raw), tradesim.Strategy(remember, cuts=0))
    with_dividend, without = (bars[:200] for bars in seen)
    pd.testing.assert_frame_equal(with_dividend, without, rtol=1e-12)
    assert seen[0]["close"][200] == pytest.approx(raw["close"][200] / 0.97)

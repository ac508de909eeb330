"""What a portfolio's backtest takes and refuses, its baselines, and its verdict."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tradesim
from tests.support import commands
from tests.support.bars import from_closes, random_bars, several
from tests.support.panels import portfolio, ragged, random_weights, wide
from tradesim import InputError, Notice
from tradesim.evaluation.comparison import Comparison
from tradesim.market import calendar
from tradesim.market.synthetic import relative_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = ragged()
WEIGHTS = random_weights(BARS, keeping=0).where(wide(BARS).notna())


def test_every_form_of_the_same_weights_gives_the_same_result():
    long = BARS.merge(WEIGHTS.stack().rename("weight").reset_index())
    expected = portfolio(BARS, WEIGHTS).equity
    forms = [
        *(
            WEIGHTS.to_numpy(),
            WEIGHTS.iloc[::-1, ::-1],
            WEIGHTS.tz_localize(None),
            WEIGHTS.set_axis(WEIGHTS.index.date),
        ),
        *(WEIGHTS.tz_convert("Asia/Tokyo"), WEIGHTS.astype("Float64"), WEIGHTS.stack().dropna(), "column:weight"),
    ]
    for form in forms:
        assert portfolio(long, form).equity.equals(expected)


def test_fixed_weights_and_a_function_that_gives_them_agree():
    fixed, start, seen = {"A": 0.5, "C": -0.3}, "2020-04-01", []
    expected = portfolio(BARS, fixed, start=start, rebalance=7).equity
    for form in (pd.Series(fixed), lambda _: fixed, lambda rows: seen.append(rows.shape) or [0.5, 0, -0.3, 0, 0]):
        assert portfolio(BARS, form, start=start, rebalance=7).equity.equals(expected)
    assert seen == [(5, 29)] * 10


def test_daily_bars_meet_by_their_local_date():
    days = pd.bdate_range("2020-01-01", periods=60)
    tokyo, york = (random_bars(60, seed).assign(timestamp=days) for seed in range(2))
    plain = several(T=tokyo, Y=york)
    stamped = several(
        T=tokyo.assign(timestamp=days.tz_localize("Asia/Tokyo").tz_convert("UTC")),
        Y=york.assign(timestamp=(days + pd.Timedelta("9.5h")).tz_localize("America/New_York").tz_convert("UTC")),
    )
    weights = random_weights(plain, keeping=0)
    by_stamp = pd.concat([weights[[name]].set_axis(rows["timestamp"]) for name, rows in stamped.groupby("symbol")])
    for form in (weights, by_stamp):
        result, together = (portfolio(*given) for given in ((stamped, form), (plain, weights)))
        assert_allclose(result.fills[["target", "price"]], together.fills[["target", "price"]])


def changed(row, column, value):
    weights = WEIGHTS.astype(object if isinstance(value, str) else float)
    weights.iloc[row, column] = value
    return weights


HOURLY = random_bars(60)
REFUSALS = [
    (BARS, {"A": 1, "Cc": 1}, {}, "The weights name 'Cc', which the bars lack"),
    (BARS, WEIGHTS.rename(columns={"B": "A"}), {}, "name 'A' twice"),
    (BARS, changed(30, 1, -np.inf), {}, "The weight of B at 2020-01-31 00:00:00 is -inf"),
    (BARS, changed(3, 2, "n/a"), {}, "The weight of C at 2020-01-04.* is 'n/a'"),
    (BARS, lambda _: {"D": np.inf}, {}, "The weight of D at 2020-03-05"),
    (BARS, lambda _: [1, 0], {}, r"shape \(2,\) for the bars at 2020-03-05.* 5 weights"),
    (BARS, WEIGHTS.shift(-2, "D"), {}, r"time 2019-12-30.* matches no bar \(2 of 160"),
    (several(A=HOURLY), wide(several(A=HOURLY)).shift(1, "min"), {}, "time 2020-01-01 00:01.* matches no bar"),
    (BARS, WEIGHTS.shift(23, "h"), {}, "time 2020-01-01 23:00.* matches no bar"),
    (BARS, WEIGHTS.set_axis(WEIGHTS.index.astype(str)), {}, "Try pandas.to_datetime"),
    (BARS, pd.concat([WEIGHTS, WEIGHTS[5:6]]), {}, "two weights for A at 2020-01-06"),
    (BARS, WEIGHTS.reset_index(drop=True), {}, "needs times as its index"),
    (BARS, WEIGHTS.to_numpy()[1:], {}, "160 times and 5 symbols"),
    (
        several(A=HOURLY, B=random_bars(every="D")),
        "flat",
        {},
        "mixed bar lengths: 1h from the bar of A at 2020.*1d from the bar of B",
    ),
    (
        several(A=HOURLY, B=random_bars(start="2020-01-01 00:30")),
        "flat",
        {},
        "bar of B at 2020-01-01 00:30:00 opens before",
    ),
    (BARS, "flat", {"sizing": "units"}, "takes weights, so sizing cannot"),
    (BARS, "flat", {"positions": (0, 1)}, "long_only"),
    (BARS, "flat", {"rebalance": "1q"}, "a whole number of bars, a period such as"),
    (BARS, "flat", {"max_gross": 5, "maintenance_margin": 0.25}, "liquidated at once.*max_gross"),
    (BARS, "flat", {"portfolio": False, "long_only": True}, "long_only is for portfolios"),
    (BARS, "flat", {"portfolio": False, "features": "rank_trend"}, "rank_trend is for portfolios"),
    (BARS, "equal-weight", {"portfolio": False}, "Add --portfolio"),
    (BARS, {"A": 1}, {"portfolio": False}, "Add --portfolio"),
    (BARS, WEIGHTS, {"portfolio": False}, "With portfolio=True"),
]


@pytest.mark.parametrize(("bars", "policy", "settings", "message"), REFUSALS, ids=[row[-1] for row in REFUSALS])
def test_bad_input_is_named(bars, policy, settings, message):
    with pytest.raises(InputError, match=message):
        tradesim.backtest(bars, policy, **{"portfolio": True} | settings)


def test_too_many_weights_are_refused(monkeypatch):
    monkeypatch.setattr(calendar, "MAX_CELLS", 799)
    with pytest.raises(InputError, match="160 times × 5 symbols"):
        portfolio(BARS, "flat")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"A": 1, "C": 1}, "In 159 decisions the weights were scaled back to max_gross = 1"),
        ({"B": 1}, "20 weights are for symbols before their first bar"),
        (changed(3, 0, np.nan), "starting with A at 2020-01-04.*write 0 to sell"),
        (WEIGHTS / 1000, "The targets are tiny"),
    ],
)
def test_weights_that_may_not_do_what_was_meant_get_a_notice(policy, message):
    with pytest.warns(Notice, match=message):
        portfolio(BARS, policy)


def test_a_band_that_blocks_every_order_gets_a_notice():
    with pytest.warns(Notice, match="Every order in A was smaller than no_trade_band"):
        portfolio(BARS, {"A": 0.03, "C": 0.9}, no_trade_band=0.04)


def test_weights_from_before_the_start_still_stand():
    result = portfolio(BARS, pd.DataFrame({"A": [0.2, 0.5]}, WEIGHTS.index[[0, 9]]), start="2020-02-01")
    assert result.fills["target"].tolist() == [0.5]


def test_an_order_at_an_open_is_not_sized_by_another_symbols_later_close(tmp_path):
    HOURLY.to_csv(tmp_path / "A.csv", index=False)
    random_bars(60, 1)[["timestamp", "close"]].to_csv(tmp_path / "B.csv", index=False)
    result = portfolio(tmp_path, {"A": 0.5, "B": 0.5})
    fills = result.fills.query("symbol == 'A'")
    assert_allclose(fills["price"], HOURLY["open"][1:])
    assert_allclose(fills["units"].cumsum() * fills["price"], 0.5 * result.equity[:-1])


def moving_together(half_spread=0.0, count=1000):
    random = np.random.default_rng(0)
    common = random.normal(0, 0.02, count)
    paths = (common + random.normal(0, 0.003, (10, count))).cumsum(1) + half_spread * random.choice(
        [-1, 1], (10, count)
    )
    return several(**{f"S{at}": from_closes(100 * np.exp(path)) for at, path in enumerate(paths)})


def test_a_common_move_hides_neither_look_ahead_nor_the_bounce():
    def blamed(bars, lag, sign):
        ranks = wide(bars).pct_change().shift(lag).rank(axis=1) - 5.5
        return [each["kind"] for each in portfolio(bars, sign * ranks / 25, fee_bps=0).assessment["artefacts"]]

    assert blamed(moving_together(), -1, 1)[0] == "look-ahead"
    assert blamed(moving_together(0.002), 0, -1) == ["bounce"]


@pytest.mark.parametrize(
    ("name", "every", "bars"), [("crypto30_4h", "1D", 7), ("dow30_1d", "W-MON", 4), ("dow30_1d", "MS", 3)]
)
def test_weights_resampled_onto_their_periods_first_bar_are_no_edge(real_data, name, every, bars):
    closes = wide(frame := tradesim.load_bars(real_data / "bars" / f"{name}.parquet"))
    ranks = closes.resample(every, label="left", closed="left").last().pct_change(bars).rank(axis=1, pct=True)
    weights = ((ranks > 0.8) * 1.0 - (ranks <= 0.2)) / 12
    on_every_bar = portfolio(frame, weights.reindex(closes.index, method="ffill").fillna(0))
    assert portfolio(frame, weights).metrics["sharpe"] < 1.5 < 3 < on_every_bar.metrics["sharpe"]
    assert on_every_bar.assessment["artefacts"][0]["kind"] == "look-ahead"


def test_the_baselines_weigh_as_they_are_named():
    rates = {"A": 0.002, "B": 0.001, "C": -0.001}
    swings = dict(zip(rates, (0.01, 0.02, 0.04), strict=True))
    steps = np.arange(300)
    bars = several(**{name: from_closes(np.exp(rates[name] * steps + swings[name] * (steps % 2))) for name in rates})

    def last(name, **settings):
        return portfolio(bars, name, **settings).fills.groupby("symbol")["target"].last().reindex([*rates]).fillna(0)

    assert_allclose(last("equal-weight"), [1 / 3] * 3)
    assert_allclose(last("inverse-volatility"), [4 / 7, 2 / 7, 1 / 7], atol=0.01)
    assert_allclose(last("momentum"), [0.5, 0, -0.5])
    assert_allclose(last("momentum", long_only=True), [1, 0, 0])
    assert_allclose(last("trend"), [1 / 3, 1 / 3, -1 / 3])
    assert len(portfolio(bars, "buy-and-hold").fills) == 3


def following(bars):
    feature = wide(bars, "feature_signal")
    return feature.sub(feature.mean(axis=1), axis=0) / feature.shape[1]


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


def test_noise_and_the_markets_own_rise_are_no_edge():
    for seed in range(10):
        bars = relative_signal(8, 500, 0, seed)
        rise = np.exp(0.004 * bars.groupby("symbol").cumcount())
        bars = bars.assign(**{name: bars[name] * rise for name in ("open", "high", "low", "close")})
        assessment = portfolio(bars, 1 / 8 + following(bars) / 2, max_gross=3, fee_bps=0).assessment
        assert assessment["net_return"]["p_value"] < 0.01
        assert assessment["verdict"] != "edge"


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


def test_the_commands_write_a_panel_and_backtest_it(tmp_path):
    commands.tradesim("data", "synth", "panel.parquet", "--symbols", 24, "--bars", 300, cwd=tmp_path)
    flags = "panel.parquet", "--portfolio", "--policy", "momentum", "--rebalance", "1w", "--out", "out"
    assert "the 10 best and the 10 worst of 24 symbols" in commands.tradesim("backtest", *flags, cwd=tmp_path).stdout
    history = pd.read_parquet(tmp_path / "out" / "equity.parquet").groupby("symbol")["equity"].last() - 10_000
    assert history["(total)"] == pytest.approx(history.drop("(total)").sum())

"""The forms of weights that a portfolio's backtest takes, and those that it refuses or warns of."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tradesim
from tests.support import commands
from tests.support.bars import random_bars, several
from tests.support.panels import portfolio, ragged, random_weights, wide
from tradesim import InputError, Notice
from tradesim.market import calendar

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
    fixed = {"A": 0.5, "C": -0.3}
    start = "2020-04-01"
    seen = []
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


@pytest.mark.slow
def test_the_commands_write_a_panel_and_backtest_it(tmp_path):
    commands.tradesim("data", "synth", "panel.parquet", "--symbols", 24, "--bars", 300, cwd=tmp_path)
    flags = "panel.parquet", "--portfolio", "--policy", "momentum", "--rebalance", "1w", "--out", "out"
    assert "the 10 best and the 10 worst of 24 symbols" in commands.tradesim("backtest", *flags, cwd=tmp_path).stdout
    history = pd.read_parquet(tmp_path / "out" / "equity.parquet").groupby("symbol")["equity"].last() - 10_000
    assert history["(total)"] == pytest.approx(history.drop("(total)").sum())

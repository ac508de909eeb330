"""Purchases that wait for sales, and orders that fill at different moments."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.support.bars import bars_of, from_closes, random_bars, several
from tests.support.panels import PRICES, portfolio, random_weights, wide, with_closes_only
from tradesim import InputError

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
NAN = np.nan
WIDE = (100, 101, 99, 100)
ACCOUNTS = pytest.mark.parametrize("cash_account", [True, False], ids=["cash", "margin"])


def trade(rows, settings, **symbols):
    bars = several(**symbols).dropna()
    weights = pd.DataFrame(rows, wide(bars).index[: len(rows)], list(symbols))
    return portfolio(bars, weights, **{"fee_bps": 0} | settings)


@ACCOUNTS
@pytest.mark.parametrize(
    ("stuck", "settings"),
    [
        (bars_of(100, 100, NAN, 100, 100, 100), {}),
        (bars_of(*[100] * 6, volume=[9, 9, 0, 9, 9, 9]), {}),
        (bars_of(*[100] * 6, volume=[1e3, 1e3, 300, 1e3, 1e3, 1e3]), {"max_volume_share": 0.1}),
        (bars_of(100, (100, 112, 100, 111.11), 100, WIDE, 100, 100), {"price_limit": 0.1}),
        (bars_of(100, 100), {}),
    ],
    ids=["no bar", "halt", "little volume", "locked", "delisted"],
)
def test_a_purchase_is_made_once_the_sale_that_pays_for_it_is(stuck, settings, cash_account):
    rising = bars_of(100, 100, 100, 100, 100, (100, 120, 100, 120), volume=1e6)
    result = trade([[1, 0], [0, 1]], settings | {"cash_account": cash_account}, A=stuck, B=rising)
    assert result.equity.iloc[-1] == pytest.approx(12_000)
    assert result.metrics["max_leverage"] == pytest.approx(1)


@ACCOUNTS
def test_a_purchase_waits_for_a_sale_at_a_limit(cash_account):
    stuck = bars_of(100, WIDE, NAN, WIDE, WIDE, WIDE)
    rising = bars_of(100, WIDE, WIDE, WIDE, WIDE, (100, 120, 100, 120))
    result = trade([[1, 0], [0, 1]], {"cash_account": cash_account, "limit_bps": 10}, A=stuck, B=rising)
    # A is bought at 99.9 and sold at 100.1. Then 100.2 units of B are bought at 99.9.
    assert result.equity.iloc[-1] == pytest.approx(10_020 + 100.2 * 20.1)
    assert result.metrics["unfilled_orders"] == 2


def test_a_purchase_that_only_its_fee_cuts_is_not_placed_again():
    result = trade([[0.5, 0.5]], {"cash_account": True, "fee_bps": 10}, A=bars_of(*[100] * 5), B=bars_of(*[50] * 5))
    assert (len(result.fills), result.metrics["partial_fills"]) == (2, 0)


@pytest.mark.parametrize("side", [1, -1])
def test_silent_legs_never_take_the_gross_past_its_limit(side):
    symbols = {"A": bars_of(100, 100, *[NAN] * 28, 100), "B": bars_of(100, 100, 100, *[NAN] * 27, 100)}
    result = trade(side * np.eye(3), {}, **symbols, C=bars_of(*[100] * 31))
    assert result.weights.abs().sum(axis=1).max() == pytest.approx(1)
    assert result.weights.iloc[-2:].to_numpy() == pytest.approx(side * np.array([[1, 0, 0], [0, 0, 1]]))


def test_purchases_share_the_room_that_there_is():
    still = bars_of(*[100] * 4)
    result = trade([[0.4, 0, 0], [0, 0.75, -0.25]], {}, A=bars_of(100, 100, NAN, 100), B=still, C=still)
    assert_allclose(result.weights.iloc[2:], [[0.4, 0.45, -0.15], [0, 0.75, -0.25]])


@ACCOUNTS
def test_a_symbol_with_only_closes_and_no_weight_changes_nothing(cash_account):
    bars = several(**{name: random_bars(80, seed, every="D") for seed, name in enumerate("ABCZ")})
    others = bars[bars["symbol"] != "Z"]
    weights = random_weights(others)
    result = portfolio(with_closes_only(bars, "Z"), weights, cash_account=cash_account)
    assert_allclose(result.equity, portfolio(others, weights, cash_account=cash_account).equity, rtol=1e-12)


def stamped(bars, hour, zone):
    local = pd.bdate_range("2020-01-06", periods=len(bars)) + pd.Timedelta(hours=hour)
    return bars.assign(timestamp=local.tz_localize(zone).tz_convert("UTC"))


@pytest.mark.parametrize("settings", [{}, {"cash_account": True}, {"max_gross": 4, "maintenance_margin": 0.2}], ids=str)
@pytest.mark.parametrize("layout", ["closes", "opens", "one stamp"])
def test_an_order_knows_no_price_that_comes_after_it(layout, settings):
    early, late = random_bars(60, 0, every="D"), random_bars(60, 1, every="D")
    if layout != "one stamp":
        early, late = stamped(early, 15, "Asia/Tokyo"), stamped(late, 16, "America/New_York")
    bars = several(Early=early, Late=late)
    for name in {"closes": ["Early", "Late"], "opens": [], "one stamp": ["Late"]}[layout]:
        bars = with_closes_only(bars, name)
    weights = np.resize([[0.3, 0.7], [0.7, 0.3]], (60, 2)) * settings.get("max_gross", 1)

    def last_order(factor):
        changed = bars.copy()
        changed.loc[119, list(PRICES)] *= factor
        fills = portfolio(changed, weights, **settings).fills.query("symbol == 'Early'")
        return fills.iloc[-1][["timestamp", "units", "price"]].tolist()

    assert last_order(1) == last_order(1.1) == last_order(0.7)


def test_a_margin_call_at_a_later_close_sells_at_the_next_prices():
    early = stamped(bars_of(100, 100, 100, 90, 90, 90), 15, "Asia/Tokyo")
    late = stamped(bars_of(100, 100, 85, 85, 85, 85), 10, "America/New_York")
    weights = np.r_[[[2, 2]], np.full((5, 2), NAN)]
    result = portfolio(several(Early=early, Late=late), weights, max_gross=4, maintenance_margin=0.2, fee_bps=0)
    assert result.fills.query("reason == 'margin'")["price"].tolist() == [90, 85]


def test_days_that_overlap_are_refused_where_the_stamps_prove_it():
    def round_the_clock(seed, hour):
        bars = from_closes(random_bars(60, seed)["close"].to_numpy())
        return bars.assign(timestamp=pd.date_range(f"2020-01-01 {hour}:00", periods=60, freq="D", tz="UTC"))

    with pytest.raises(InputError, match=r"bars overlap: the bar of B .* opens before the bar of A"):
        portfolio(several(A=round_the_clock(0, 0), B=round_the_clock(1, 16)), "equal-weight")
    shares = stamped(random_bars(40), 0, "Asia/Tokyo")
    assert portfolio(several(A=round_the_clock(0, 0), B=shares), "equal-weight").metrics["trades"] == 2

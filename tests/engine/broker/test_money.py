"""Account terms, limit orders, ATR stops, dividends, splits and rolls, each against a value worked by hand."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, random_bars, several
from tradesim import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BOTH = pytest.mark.parametrize("portfolio", [False, True], ids=["alone", "portfolio"])


def trade(bars, target=1, **settings):
    return tradesim.backtest(bars, np.broadcast_to(target, len(bars)), **{"fee_bps": 0} | settings)


def final(bars, target=1, **settings):
    return trade(bars, target, **settings).equity.iloc[-1]


@BOTH
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    "bars",
    [
        bars_of(100, 100, 98, 98, dividend=[0, 0, 2, 0]),
        bars_of(100, 100, 98, 98, Dividends=[0, 0, 2, 0], **{"Stock Splits": 0.0}),
        bars_of(100, 100, 98, 98, dividend=[0, 0, 2, 0], adj_close=98.0),
        bars_of(100, 100, 93, 93, Dividends=[0, 0, 2, 0], **{"Capital Gains": [0, 0, 5, 0]}),
        bars_of(98, 98, 98, 98, dividend=[0, 0, 2, 0]),
        bars_of(100, 100, 25, 25, split=[0, 0, 4, 0]),
        bars_of(100, 100, 25, 25, splitFactor=[1, 1, 0.25, 1]),
        bars_of(100, 100, 1000, 1000, split=["", "", "1:10", ""]),
        bars_of(100, 100, 25, 25, split=[0, 0, 4, 0], adj_close=25.0),
        bars_of(25, 25, 25, 25, split=[0, 0, 4, 0]),
        bars_of(100, 100, 24, 24, split=[0, 0, 4, 0], divCash=[0, 0, 1, 0]),
        bars_of(25, 25, 24, 24, 24, dividend=[0, 0, 1, 0, 0], split=[0, 0, 0, 4, 0]),
    ],
)
def test_a_dividend_or_a_split_counts_once(bars, side, portfolio):
    assert list(trade(bars, side, portfolio=portfolio).equity) == pytest.approx([10_000] * len(bars))
    assert final(tradesim.load_bars(bars, adjust=True), side) == pytest.approx(10_000)


def test_a_dividend_is_paid_in_cash_and_the_shares_stay():
    result = trade(bars_of(100, 100, 98, 107.8, dividend=[0, 0, 2, 0]))
    assert result.equity.iloc[-1] == pytest.approx(100 * 107.8 + 200)
    assert list(result.history["units"]) == pytest.approx([0, 100, 100, 100])
    assert list(result.history["close"]) == pytest.approx([100, 100, 98, 107.8])
    assert (len(result.fills), len(result.trades), result.metrics["constant"]) == (1, 1, True)


@pytest.mark.parametrize("held", [False, True])
def test_many_small_dividends_show_whether_the_prices_hold_them(held):
    bars = random_bars(2000, every="D", volatility=0.005)
    before = np.where(np.arange(2000) % 60 == 30, 0.992, 1).cumprod()
    real = bars.assign(**{name: bars[name] * before for name in ("open", "high", "low", "close")})
    dividends = real["close"].shift() * 0.008 * (np.arange(2000) % 60 == 30)
    reinvested = final(bars, portfolio=True)
    assert final((bars if held else real).assign(dividend=dividends), portfolio=True) == pytest.approx(
        reinvested, rel=0.01
    )
    assert final(real, portfolio=True) < 0.8 * reinvested


def test_a_dividend_that_the_gaps_cannot_place_is_asked_about():
    bars = random_bars(50, every="D").assign(dividend=lambda bars: 0.01 * (bars.index == 20))
    with pytest.warns(Notice, match="--dividends-in-prices"):
        assert final(bars) > final(bars, dividends_in_prices=True) == final(bars, adjust=False)


def test_a_yearly_figure_is_no_dividend():
    with pytest.warns(Notice, match="repeats from day to day"):
        assert final(bars_of(*[100] * 20, dividend=2.0)) == 10_000


def test_a_dividend_on_all_of_a_days_bars_counts_once():
    bars = bars_of(*[100] * 24, *[98] * 48, every="h", dividend=np.repeat([0, 2, 0], 24))
    assert final(bars) == pytest.approx(10_000)


def test_bars_that_were_adjusted_in_part_are_refused():
    bars = bars_of(100, 100, 98, 98, 96, 96, dividend=[0, 0, 2, 0, 2, 0], symbol="A")
    with pytest.raises(InputError, match="adjusted before they were joined"):
        trade(pd.concat([tradesim.load_bars(bars[:4], adjust=True), bars[4:]]))


def test_an_adjusted_close_that_lacks_the_dividends_is_pointed_out():
    with pytest.warns(Notice, match="does not hold dividend"):
        trade(bars_of(100, 100, 98, 49, dividend=[0, 0, 2, 0], adj_close=[50, 50, 49, 49]))


def test_a_rate_that_is_given_beats_the_column():
    assert final(bars_of(100, 100, 100, risk_free=4.5), 0, risk_free=0) == 10_000


@BOTH
@pytest.mark.parametrize(
    "bars",
    [
        bars_of(400, 400, 100, 100, adj_close=100.0),
        bars_of(400, 400, 100, 100, split=[0, 0, 4, 0]),
        bars_of(100, 100, 100, 100, split=[0, 0, 4, 0]),
    ],
)
def test_units_lots_and_ticks_are_those_of_the_days_real_price(bars, portfolio):
    result = trade(bars, [1, np.nan, np.nan, np.nan] if portfolio else 1, fee_per_unit=0.01, portfolio=portfolio)
    assert result.fills.loc[0, ["units", "price", "fee"]].tolist() == pytest.approx([25, 400, 0.25])
    assert result.history["units"][:4].tolist() == pytest.approx([0, 25, 100, 100])
    fill = trade(bars, lot_size=10, tick_size=1, slippage_bps=1, portfolio=portfolio).fills.iloc[0]
    assert (fill["units"], fill["price"]) == pytest.approx((20, 401))


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("contracts", [list("HHMMM"), [202403, None, 202406, None, 202406]])
def test_a_roll_is_no_profit_and_pays_a_round_trip(side, contracts):
    bars, terms = bars_of(80, 80, 84, 84, 85, contract=contracts), {"sizing": "units", "multiplier": 1000, "cash": 1e5}
    assert list(trade(bars, side, **terms).equity - 1e5) == pytest.approx([0, 0, 0, 0, 1000 * side], abs=1e-9)
    result = trade(bars, side, fee_per_unit=2, fee_bps=1, tick_size=0.01, slippage_ticks=1, **terms)
    roll = result.fills.iloc[1]
    assert (roll["reason"], roll["units"], roll["price"], roll["slippage"]) == (
        "roll",
        0,
        pytest.approx(84),
        pytest.approx(20),
    )
    assert roll["fee"] == pytest.approx(4 + 8 + 8.4)
    assert result.equity.iloc[-1] == pytest.approx(1e5 + 1000 * side - result.metrics["costs"])
    assert result.trades["costs"].tolist() == pytest.approx([result.metrics["costs"]])
    assert list(result.history["units"][1:]) == pytest.approx([side] * 4)


def test_a_rolls_gap_is_in_no_feature():
    def seen(bars):
        rows = []
        tradesim.backtest(bars, lambda observation: rows.append(observation) or 1)
        return np.array(rows)

    bars, later = random_bars(), np.arange(200) >= 100
    bars.loc[100, "open"], bars.loc[100, "low"], bars.loc[100, "high"] = bars["close"][99], 50, 200
    rolled = bars.assign(**{name: bars[name] * np.where(later, 1.3, 1) for name in ("open", "high", "low", "close")})
    rolled = rolled.assign(contract=np.where(later, "M", "H"), volume=bars["volume"] / np.where(later, 1.3, 1))
    np.testing.assert_allclose(seen(rolled), seen(bars), atol=1e-5)


def test_fees_have_a_least_and_may_be_rebates_and_slippage_may_be_in_ticks():
    bars, units = bars_of(100, 100, 100), {"sizing": "units"}
    assert trade(bars, 2, fee_bps=10, fee_min=1, **units).metrics["fees"] == 1
    assert trade(bars, 20, fee_bps=10, fee_min=1, **units).metrics["fees"] == pytest.approx(2)
    assert final(bars, fee_bps=-2) == pytest.approx(10_002)
    fills = trade(bars, [2, 0, 0], multiplier=20, tick_size=0.25, slippage_ticks=1, **units).fills
    assert list(fills["slippage"]) == [10, 10]


def test_rebates_on_market_orders_are_no_edge():
    result = trade(random_bars(2000, volatility=1e-4), np.resize([1, -1], 2000), fee_bps=-2)
    assert (result.verdict, result.assessment["artefacts"][0]["name"]) == ("inconclusive", "rebates")


@BOTH
@pytest.mark.parametrize(("fees", "shares", "cash"), [({"fee_bps": 10}, 99, 90.10), ({"fee_min": 101}, 98, 99)])
def test_a_cash_account_buys_what_it_can_pay_for(fees, shares, cash, portfolio):
    last = trade(bars_of(100, 100), lot_size=1, cash_account=True, portfolio=portfolio, **fees).history.iloc[1]
    assert (last["units"], last["equity"] - 100 * last["units"]) == pytest.approx((shares, cash))


@pytest.mark.parametrize("limit", [None, 20])
def test_a_portfolios_cash_never_goes_below_zero_whatever_the_symbols_order(limit):
    symbols = {name: random_bars(seed=seed) for seed, name in enumerate("ABC")}
    weights = np.random.default_rng(0).dirichlet([0.5] * 3, 200)
    terms = {"portfolio": True, "cash_account": True, "fee_bps": 30, "spread_bps": 20, "limit_bps": limit}
    one, other = (
        tradesim.backtest(
            several(**dict(zip(names, symbols.values(), strict=True))),
            pd.DataFrame(weights, symbols["A"]["timestamp"], list(names)),
            **terms,
        )
        for names in ("ABC", "CBA")
    )
    assert 0.99 < one.weights.sum(axis=1).max() <= 1 + 1e-12
    np.testing.assert_allclose(one.equity, other.equity, rtol=1e-12)


@BOTH
@pytest.mark.parametrize("rate", [0.05, "5%", None, "bills"])
def test_spare_cash_earns_the_risk_free_rate_and_ratios_are_over_it(rate, portfolio):
    years, noise = np.arange(1462) / 365.25, 1e-5 * np.resize([1, -1], 1462)
    bars = bars_of(
        *100 * 1.05**years * (1 + noise), **{None: {"risk_free": 0.05}, "bills": {"bills": 0.05}}.get(rate, {})
    )
    flat, half, whole = (trade(bars, size, risk_free=rate, portfolio=portfolio) for size in (0, 0.5, 1))
    for result in (flat, half, whole):
        assert result.equity.iloc[-1] == pytest.approx(10_000 * 1.05**4, rel=1e-4)
        assert abs(result.metrics["sharpe"] or 0) < 0.05
    assert (flat.verdict, flat.assessment["summary"]) == ("no-edge", "No edge: the policy stayed flat.")
    switching = trade(
        bars,
        np.arange(1462) // 100 % 2 * 3,
        risk_free=rate,
        portfolio=portfolio,
        **{"max_gross": 3} if portfolio else {},
    )
    assert abs(switching.assessment["net_return"]["bps"]) < 0.01


def test_a_future_ties_up_no_cash_and_a_short_sale_earns_on_none_of_its_proceeds():
    bars, year = bars_of(*[100] * 1462), 10_000 * 1.05**4
    assert final(bars, 5, risk_free=0.05, futures=True) == pytest.approx(year)
    assert final(bars, 5, risk_free=0.05, multiplier=20) == pytest.approx(year)
    assert final(bars, 1, risk_free=0.05, multiplier=20, cash_account=True) == pytest.approx(10_000, rel=1e-3)
    assert final(bars, -1, risk_free=0.05) == pytest.approx(year)
    assert final(bars, 1, risk_free=0.05) == pytest.approx(10_000, rel=1e-3)


@BOTH
@pytest.mark.parametrize(("side", "stop", "profit"), [(1, 97, 104), (-1, 103, 96)])
def test_atr_stops_are_fixed_at_the_decision(side, stop, profit, portfolio):
    bars = bars_of((100, 101, 99, 100), (100, 102.9, 97.1, 100), (100, 104, 96, 100))
    for given, level in (({"stop_atr": 1.5}, stop), ({"take_profit_atr": 2}, profit)):
        fills = trade(bars, side, portfolio=portfolio, no_trade_band=0.1, **given).fills
        assert (fills["timestamp"][1], fills["price"][1]) == (bars["timestamp"][2], level)


@BOTH
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(("open_", "low", "price"), [(100, 99.5, None), (100, 99.4, 99.5), (99, 98, 99)])
def test_a_limit_order_fills_only_if_the_price_trades_through_it(open_, low, price, side, portfolio):
    def mirrored(value):
        return 100 + side * (value - 100)

    bar = (mirrored(open_), *sorted(map(mirrored, (100, low)), reverse=True), 100)
    result = trade(
        bars_of(100, bar), side, limit_bps=50, spread_bps=9, fee_bps=7, maker_fee_bps=-1, portfolio=portfolio
    )
    assert result.metrics["unfilled_orders"] == (price is None)
    expected = [[100 * side, mirrored(price), -mirrored(price) / 100, 0]] if price else []
    np.testing.assert_allclose(result.fills[["units", "price", "fee", "slippage"]], np.reshape(expected, (-1, 4)))


@BOTH
@pytest.mark.parametrize(
    ("bar", "exits"),
    [
        ((100, 103, 99.4, 100), []),
        ((100, 103, 99.4, 102), [100.495]),
        ((99, 103, 99, 100), [99.99]),
        ((100, 103, 97, 102), [97.51]),
    ],
)
def test_a_limits_own_bar_takes_a_profit_only_if_the_order_of_events_is_sure(bar, exits, portfolio):
    result = trade(bars_of(100, bar), limit_bps=50, take_profit=0.01, stop_loss=0.02, portfolio=portfolio)
    assert list(result.fills["price"][1:]) == pytest.approx(exits)


def test_a_stop_that_may_have_come_first_cancels_the_limit_order():
    bars = bars_of(100, (100, 100, 99, 100), (100, 101, 97, 100))
    fills = trade(bars, [1, -1, -1], limit_bps=50, stop_loss=0.02).fills
    assert list(fills["reason"]) == ["order", "stop_loss"]


@BOTH
def test_a_cap_on_volume_fills_an_order_in_parts(portfolio):
    bars = bars_of(*[100] * 5, volume=[1000, 355, 5, 400, 1000])
    result = trade(bars, [1, *[np.nan if portfolio else 1] * 4], max_volume_share=0.1, lot_size=1, portfolio=portfolio)
    assert list(result.fills["units"]) == [35, 40, 25]
    assert (result.metrics["partial_fills"], result.metrics["unfilled_orders"]) == (2, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"flat_overnight": True}, "flat_overnight.*session or calendar"),
        ({"slippage_ticks": 1}, "slippage_ticks.*tick_size"),
        ({"slippage_ticks": 1, "per_symbol": {"other": {"tick_size": 1}}}, "slippage_ticks.*tick_size"),
        ({"maker_fee_bps": -1}, "maker_fee_bps.*limit_bps"),
        ({"cash_account": True, "positions": (-1, 1)}, "cash_account.*positions"),
        ({"cash_account": True, "positions": (0, 2)}, "cash_account.*positions"),
        ({"cash_account": True, "max_leverage": 2}, "cash_account.*max_leverage"),
        ({"cash_account": True, "portfolio": True, "max_gross": 2}, "cash_account.*max_gross"),
        ({"cash_account": True, "portfolio": True, "long_only": False}, "cash_account.*long_only"),
        ({"cash_account": True, "futures": True}, "cash_account.*futures"),
        ({"risk_free": 5}, "0.05 is 5%"),
        ({"risk_free": "volume"}, "volume is 1000 in the bar"),
        ({"risk_free": "bills"}, "risk_free names the column 'bills'"),
        ({"session": "9-16"}, "09:30-16:00"),
        ({"session": "09:30-16:00"}, "session needs bars shorter than a day"),
        ({"calendar": "XNYX"}, "no calendar 'XNYX'.*XNYS"),
    ],
    ids=str,
)
def test_settings_that_cannot_hold_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        trade(bars_of(100, 100, 100), **given)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"dividend": [0, 200, 0]}, "dividend is as large as the price in 1 row"),
        ({"dividend": [0, -1, 0]}, "dividend is negative"),
        ({"split": [0, -2, 0]}, "split is negative"),
        ({"contract": list("HHM")}, "changes its sign, at the roll in the bar of asset at 2020-01-03"),
    ],
)
def test_events_that_cannot_be_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        trade(bars_of(100, 100, -5, **columns), sizing="units")

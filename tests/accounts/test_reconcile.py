"""Tests `tradesim reconcile` on files of fills in which each cause of a gap is planted."""

import json
import tomllib

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, random_bars, several
from tests.support.commands import in_process
from tradesim import InputError, Notice
from tradesim.accounts import reconcile_file
from tradesim.market.synthetic import planted_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

UNITS = {"sizing": "units", "fee_bps": 0, "cash": 10_000}
# The simulation buys 10 at 101, and sells them at 110.
OPENS = (100, 101, 103, 104, 106, 105, 107, 108, 109, 110, 110, 110)
BARS = several(AAA=bars_of(*((price, price + 1, price - 1, price) for price in OPENS), every="h"))
TARGETS = np.array([10.0] * 8 + [0] * 4)


def fills_of(*rows, **columns):
    """Each row is the bar's number, the units and the price."""
    bars, units, prices = zip(*rows, strict=True)
    times = BARS["timestamp"].iloc[list(bars)].to_numpy() + pd.Timedelta("2s")
    return pd.DataFrame({"time": times, "symbol": "AAA", "units": units, "price": prices, "fee": 0.0} | columns)


def gap_of(fills, bars=BARS, targets=TARGETS, **settings):
    result = reconcile_file(bars, targets, fills, UNITS | {"start": "2020-01-01"} | settings, None)
    assert sum(result["gap"].values()) == pytest.approx(result["real_profit"] - result["simulated_profit"])
    return {cause: round(amount, 6) for cause, amount in result["gap"].items() if abs(amount) > 1e-6}


@pytest.mark.parametrize(
    ("fills", "expected"),
    [
        (fills_of((1, 10, 101), (9, -10, 110)), {}),
        (fills_of((1, 10, 101.2), (9, -10, 109.9)), {"slippage": -3}),
        (fills_of((1, 10, 101), (9, -10, 110), fee=[1, 1.5]), {"fees": -2.5}),
        (fills_of((3, 10, 104), (9, -10, 110)), {"delay": -30}),
        (fills_of((1, 10, 101.5), (9, -10, 110), quote=[101.4, 110]), {"delay": -4, "slippage": -1}),
        (fills_of((1, 4, 101), (2, 6, 103), (9, -10, 110)), {"delay": -12}),
        (fills_of((1, 6, 101), (9, -6, 110)), {"missed": -36}),
        (fills_of((1, 9.9, 101), (9, -9.9, 110)), {"rounding": -0.9}),
    ],
)
def test_each_cause_gets_its_own_part_of_the_gap(fills, expected):
    assert gap_of(fills) == expected


def test_costs_that_the_simulation_paid_too_make_no_gap():
    fills = fills_of((1, 10, 101.101), (9, -10, 109.89), fee=2.0)
    assert gap_of(fills, slippage_bps=10, fee_fixed=2) == {}


def test_funding_is_paid_on_the_real_position():
    bars = BARS.assign(funding_rate=np.where(BARS.index == 4, 0.001, 0))
    assert gap_of(fills_of((1, 6, 101), (9, -6, 110)), bars) == {"missed": -36, "funding": 0.424}


def test_shares_held_through_a_split_and_a_dividend_make_no_gap():
    bars = several(
        AAA=bars_of(100, 100, 51, 50, 50, 50, every="h", split=[1, 1, 2, 1, 1, 1], dividend=[0, 0, 0, 1, 0, 0])
    )
    fills = fills_of((1, 100, 100), (4, -200, 50))
    assert gap_of(fills, bars, np.array([1.0, 1, 1, 0, 0, 0]), sizing="equity") == {}


def test_a_dividend_is_paid_in_cash_and_does_not_share_in_the_next_move():
    bars = several(AAA=bars_of(100, 100, 100, 99, 99, every="h", dividend=[0, 0, 0, 10, 0]))
    settings = UNITS | {"dividends_in_prices": False, "trust": "dividends"}
    result = reconcile_file(bars, np.full(5, 10.0), fills_of((1, 10, 100)), settings, None)
    assert result["real_profit"] == pytest.approx(10 * (99 + 10 - 100))
    assert result["gap"]["other"] == pytest.approx(0, abs=1e-9)


def test_fills_of_another_account_get_a_notice():
    with pytest.warns(Notice, match="far from the simulated ones in 100% of the bars"):
        gap_of(fills_of((1, 30, 101), (9, -30, 110)))


def test_a_notice_says_that_each_symbol_has_the_whole_cash():
    bars = pd.concat([BARS, BARS.assign(symbol="BBB")])
    with pytest.warns(Notice, match="each of the 2 symbols starts with cash of 10,000"):
        assert reconcile_file(bars, "buy-and-hold", fills_of((1, 1, 101)), UNITS, None)["cash"] == 20_000


@pytest.mark.slow
@pytest.mark.parametrize("portfolio", [False, True])
def test_planted_costs_are_recovered_and_their_config_repeats_the_real_account(tmp_path, monkeypatch, portfolio):
    monkeypatch.chdir(tmp_path)
    several(AAA=random_bars(300, 1), BBB=random_bars(300, 2)).to_parquet("bars.parquet")
    real = tradesim.backtest("bars.parquet", "momentum", portfolio=portfolio, slippage_bps=7, fee_bps=3, cash=50_000)
    real.fills.to_csv("fills.csv", index=False)
    command = f"reconcile bars.parquet --policy momentum --fills fills.csv --cash 50000 {'--portfolio' * portfolio}"

    result = json.loads(in_process(f"{command} --fee-bps 1 --out costs.toml --json"))
    costs = tomllib.loads((tmp_path / "costs.toml").read_text())
    assert {name: value for name, value in costs.items() if value} == pytest.approx(
        {"slippage_bps": 7, "fee_bps": 3}, abs=0.01
    )
    assert result["gap"]["missed"] == result["gap"]["funding"] == 0
    assert result["backtests"]["true"]["total_return"] == pytest.approx(real.metrics["total_return"], abs=1e-4)
    assert result["backtests"]["assumed"]["total_return"] > result["backtests"]["true"]["total_return"]

    assert "true costs" in in_process(f"{command} --config costs.toml --out costs.toml")
    again = json.loads(in_process(f"{command} --config costs.toml --json"))
    assert again["real_profit"] == pytest.approx(again["simulated_profit"], abs=5)


@pytest.mark.slow
def test_an_edge_is_lost_at_the_true_costs():
    bars = planted_signal(6_000, 0.2, seed=3)
    rule = tradesim.Strategy(lambda bars: np.sign(bars["feature_signal"]))
    fills = tradesim.backtest(bars, rule, fee_bps=0, slippage_bps=40, end=bars["timestamp"].iloc[300]).fills
    settings = {"fee_bps": 0, "end": bars["timestamp"].iloc[300]}
    backtests = reconcile_file(bars, rule, fills, settings, None)["backtests"]
    assert (backtests["assumed"]["verdict"], backtests["true"]["verdict"]) == ("edge", "no-edge")


@pytest.mark.parametrize(
    ("fees", "expected"),
    [
        ([1.0, 1.0, 1.0], {"fee_fixed": 1}),
        ([0.02, 0.08, 0.1], {"fee_per_unit": 0.01}),
        ([0.202, 0.824, 1.1], {"fee_bps": 10}),
    ],
)
def test_the_form_of_the_fee_is_recognised(fees, expected):
    fills = fills_of((1, 2, 101), (2, 8, 103), (9, -10, 110), fee=fees)
    settings = reconcile_file(BARS, TARGETS, fills, UNITS, None)["settings"]
    assert {name: value for name, value in settings.items() if value} == expected


def test_fills_that_beat_the_market_give_no_negative_slippage():
    result = reconcile_file(BARS, TARGETS, fills_of((1, 10, 100.9), (9, -10, 110.1)), UNITS, None)
    assert result["costs"]["slippage"]["bps"] < 0
    assert result["settings"]["slippage_bps"] == 0


@pytest.mark.parametrize(
    "text",
    [
        "Date(UTC),Pair,Side,Price,Executed,Amount,Fee\n"
        "2020-01-01 09:00:03,AAAUSDT,SELL,110,10AAA,1100USDT,1.5USDT\n"
        "2020-01-01 01:00:03,AAAUSDT,BUY,101,10AAA,1010USDT,0.01AAA\n",
        'Trades\nSymbol,Date/Time,Quantity,T. Price,Comm/Fee\nAAA/USDT,"2020-01-01, 01:00:03",10,101,-1.01\n'
        'AAA/USDT,"2020-01-01, 09:00:03",-10,110,-1.5\nTotal,,0,,-2.51\n',
        "Date;Time;Symbol;Action;Qty;Price;Commission\n2020-01-01;01:00;\uff41aa-usdt;Buy;10;101,00;1,01\n"
        "2020-01-01;09:00;aaa-usdt;Sell;10;110,00;1,50\nTotal;;;;20;211,00;2,51\n",
        '[{"transaction_time": "2019-12-31T20:00:01-05:00", "symbol": "AAAUSDT", "side": "buy", "qty": "10", '
        '"price": "101", "fee": 1.01}, {"transaction_time": "2020-01-01T04:00:01-05:00", "symbol": "AAAUSDT", '
        '"side": "sell", "qty": "10", "price": "110", "fee": 1.5}]',
        # Schwab's history of transactions, and Fidelity's.
        "Date,Action,Symbol,Quantity,Price,Fees & Comm\n01/13/2020,Cash Dividend,AAAUSDT,,,\n"
        "01/13/2020,Stock Split,AAAUSDT,10,$55.00,\n01/13/2020,Bank Interest,,,,\n"
        "2020-01-02 00:00 as of 2020-01-01 09:00,Sell,AAAUSDT,10,$110.00,$1.50\n"
        "2020-01-01 01:00,Buy,AAAUSDT,10,$101.00,$1.01\n",
        "\n\nRun Date,Action,Symbol,Type,Quantity,Price ($),Commission ($),Fees ($)\n"
        "2020-01-01 09:00,YOU SOLD A DIVIDEND FUND,AAAUSDT,Cash,-10,110,1,0.5\n"
        "2020-01-01 05:00,DIVIDEND RECEIVED,AAAUSDT,Cash,0.000,,,\n"
        '2020-01-01 01:00,YOU BOUGHT A DIVIDEND FUND,AAAUSDT,Cash,10,101,1.01,\n\n"Date downloaded 01/13/2020"\n',
        # Interactive Brokers' Flex query, with a rebate, and its activity statement.
        "Symbol,DateTime,Quantity,TradePrice,IBCommission,LevelOfDetail\nAAAUSDT,20200101;010003,10,101,-3,ORDER\n"
        "AAAUSDT,20200101;010003,10,101,-3,EXECUTION\nAAAUSDT,20200101;090003,-10,110,0.49,ORDER\n"
        "AAAUSDT,20200101;090003,-10,110,0.49,EXECUTION\n",
        "Statement,Header,Field Name,Field Value\nTrades,Header,DataDiscriminator,Symbol,Date/Time,Quantity,T. Price,"
        'Comm/Fee\nTrades,Data,Order,AAAUSDT,"2020-01-01, 01:00:03",10,101,-1.01\n'
        'Trades,Data,Order,AAAUSDT,"2020-01-01, 09:00:03",-10,110,-1.5\n'
        "Trades,Data,ClosedLot,AAAUSDT,2020-01-01,10,101,\nTrades,SubTotal,,AAAUSDT,,0,,-2.51\n",
        "Datum;Uhrzeit;Ticker;Typ;Anzahl;Kurs;Provision\n01.01.2020;01:00;AAAUSDT;Kauf;10;101,00;1,01\n"
        "01.01.2020;09:00;AAAUSDT;Verkauf;10;110,00;1,50\n",
    ],
)
def test_fills_are_read_as_brokers_save_them(tmp_path, text):
    (tmp_path / "fills.csv").write_text(text)
    assert gap_of(tmp_path / "fills.csv", BARS.assign(symbol="AAA/USDT:USDT")) == {"fees": -2.51}


@pytest.mark.parametrize(
    ("fills", "message"),
    [
        (fills_of((1, 10, 110), (9, -10, 101)), "outside their bar's range"),
        (fills_of((1, 10, 101), fee=0.1, fee_coin="BNB"), "paid in 'BNB'"),
        (fills_of((1, 10, 101), side="hold"), "the side is 'hold'"),
        (fills_of((1, 10, 101), (9, -10, 110), account=["Z1", "IRA2"]), "2 accounts"),
        (fills_of((1, 10, np.nan)), "price is blank"),
        (fills_of((0, 10, 100)), "begin before the fills"),
        (fills_of((1, 0, 101)), "no fills"),
    ],
)
def test_doubtful_fills_are_refused_with_the_cause(fills, message):
    with pytest.raises(InputError, match=message):
        reconcile_file(BARS, TARGETS, fills, UNITS, None)


def test_fills_after_the_last_bar_are_left_out_and_counted():
    with pytest.warns(Notice, match="Left out 1 of 2 fills"):
        assert gap_of(fills_of((1, 10, 101), (9, -10, 110)), end="2020-01-01T05:00") == {}


def test_the_users_own_config_is_not_replaced(tmp_path):
    (tmp_path / "costs.toml").write_text("fee_bps = 2\n")
    with pytest.raises(InputError, match="already exists"):
        reconcile_file(BARS, TARGETS, fills_of((1, 10, 101)), UNITS, tmp_path / "costs.toml")
    assert (tmp_path / "costs.toml").read_text() == "fee_bps = 2\n"

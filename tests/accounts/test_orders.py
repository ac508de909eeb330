"""Tests `tradesim.orders` and its command, against numbers worked by hand and against backtests."""

import json

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, from_closes, random_policy, several
from tests.support.commands import in_process
from tradesim import InputError, Notice

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

BARS = several(AAA=bars_of(48, 49, 50), BBB=bars_of(21, 19, 20), CCC=bars_of(99, 101, 100))
ONE = several(AAA=bars_of(48, 49, 50))


def units_of(table):
    return list(zip(table["symbol"], table["units"], strict=True))


def rebalance(weights, holdings, cash, **settings):
    return tradesim.orders(BARS, weights, holdings, cash=cash, **{"portfolio": True, "lot_size": 1} | settings)


def walk(count, seed):
    return from_closes(100 * np.exp(np.random.default_rng(seed).normal(0, 0.01, count).cumsum()))


def test_orders_close_the_gap_in_whole_lots_with_sales_first():
    # The account is worth 1,030 + 10 × 50 + 25 × 100 = 4,030.
    table = rebalance({"AAA": 0.5, "BBB": 0.3, "CCC": 0.1}, {"AAA": 10, "CCC": 25}, 1_030, fee_bps=10, spread_bps=20)

    assert units_of(table) == [("CCC", -21), ("AAA", 30), ("BBB", 60)]
    assert table["price"].tolist() == [100, 50, 20]
    assert table["held_after"].tolist() == [4, 40, 60]
    assert table["slippage"].tolist() == pytest.approx([2.1, 1.5, 1.2])
    assert table["fee"].tolist() == pytest.approx([2.0979, 1.5015, 1.2012])


def test_an_account_at_its_targets_gets_no_orders():
    table = rebalance({"AAA": 0.5, "CCC": 0.5}, {"AAA": 20, "CCC": 10}, 0, lot_size=None)
    assert table.empty
    assert {"symbol", "units", "price"} <= set(table)


def test_fractional_lots_have_no_rounding_error():
    table = rebalance({"CCC": 0.3}, {"CCC": 0.1}, 90, lot_size=0.1)
    assert units_of(table) == [("CCC", 0.2)]


def test_a_position_is_closed_whole_even_if_it_is_an_odd_lot():
    assert units_of(rebalance({"AAA": 0}, {"AAA": 10.37}, 100)) == [("AAA", -10.37)]


def test_a_portfolios_limits_apply():
    table = rebalance({"AAA": 0.9, "BBB": -0.9}, {}, 1_000, max_weight=0.2)
    assert units_of(table) == [("BBB", -10), ("AAA", 4)]


def test_a_cash_accounts_purchases_fit_its_cash_after_costs():
    table = rebalance({"AAA": 0.5, "BBB": 0.5}, {"CCC": 10}, 0, cash_account=True, fee_bps=100)
    assert units_of(table) == [("CCC", -10), ("AAA", 9), ("BBB", 24)]
    with pytest.warns(Notice, match="leave the cash at about -20.00"):
        rebalance({"AAA": 0.5, "BBB": 0.5}, {"CCC": 10}, 0, fee_bps=100)


def test_borrowed_cash_and_a_short_position_count_toward_equity():
    assert units_of(tradesim.orders(ONE, "buy-and-hold", {"AAA": 30}, cash=-500)) == [("AAA", -10)]
    assert units_of(tradesim.orders(ONE, "buy-and-hold", {"AAA": -10}, cash=1_500)) == [("AAA", 30)]


def test_symbols_with_their_own_accounts_share_the_equity_equally():
    table = tradesim.orders(BARS, "buy-and-hold", {"CCC": 30}, cash=0)
    assert units_of(table) == [("CCC", -20), ("AAA", 20), ("BBB", 50)]


def test_units_and_prices_are_as_traded_after_a_split_and_a_dividend():
    bars = several(AAA=bars_of(100, 100, 50, 49, split=[1, 1, 2, 1], dividend=[0, 0, 0, 1]))
    table = tradesim.orders(bars, "buy-and-hold", {"AAA": 20}, cash=500, lot_size=1)
    assert units_of(table) == [("AAA", 10)]
    assert table["price"].tolist() == [49]


def test_impact_and_the_cap_on_volume_use_the_last_bars_volume():
    with pytest.warns(Notice, match="max_volume_share cut the order for AAA"):
        table = tradesim.orders(ONE, "buy-and-hold", {}, cash=50_000, impact_bps=100, max_volume_share=0.25)
    assert units_of(table) == [("AAA", 250)]
    assert table["slippage"].tolist() == pytest.approx([250 * 50 * 0.01 * 0.25**0.5])


def test_a_limit_order_is_given_with_its_limit():
    table = tradesim.orders(ONE, "buy-and-hold", {}, cash=1_000, limit_bps=100, lot_size=1)
    assert table[["units", "price", "type"]].values.tolist() == [[20, 49.5, "limit"]]


@pytest.mark.parametrize(("exposure", "seen"), [(0, 0), (0.5, 0.5), (-0.97, -1), (-0.6, -0.6)])
def test_the_policy_sees_the_true_position(exposure, seen):
    bars = several(AAA=walk(80, 0))
    price = bars["close"].iloc[-1]
    positions = []

    def always_long(observation):
        positions.append(observation[-3])
        return 2

    tradesim.orders(bars, always_long, {"AAA": 1_000 * exposure / price}, cash=1_000 * (1 - exposure))
    assert positions[-2:] == pytest.approx([1, seen])


@pytest.mark.slow
@pytest.mark.parametrize("portfolio", [False, True])
def test_following_the_orders_at_every_bar_repeats_the_backtests_fills(portfolio):
    """Each bar opens at the last close, so the orders are sized at the price at which the backtest fills."""
    if portfolio:
        bars = several(AAA=walk(84, 1), BBB=walk(84, 2))
        settings = {"portfolio": True, "lot_size": 1, "fee_bps": 5}

        def policy(observation):
            return 0.3 * np.tanh(observation[:, 0]) + 0.1 * np.tanh(observation[:, -5:].sum(axis=1))
    else:
        bars = several(AAA=walk(84, 1))
        settings = {"sizing": "units", "positions": (-20, 0, 20), "fee_bps": 5}
        policy = random_policy(bars, seed=0, hold_bias=0, **settings)
    expected = tradesim.backtest(bars, policy, cash=10_000, **settings).fills

    cash = 10_000.0
    holdings = dict.fromkeys(bars["symbol"], 0.0)
    placed = []
    for time in bars["timestamp"].iloc[64:83]:
        table = tradesim.orders(bars[bars["timestamp"] <= time], policy, holdings, cash=cash, **settings)
        cash -= table[["value", "fee", "slippage"]].to_numpy().sum()
        holdings |= dict(zip(table["symbol"], table["held_after"], strict=True))
        placed += [(symbol, time + pd.Timedelta("1h"), units) for symbol, units in units_of(table)]

    assert len(placed) > 4
    assert sorted(placed) == sorted(expected[["symbol", "timestamp", "units"]].itertuples(index=False, name=None))


def test_a_simulated_account_that_was_stopped_does_not_sell_the_real_one():
    bars = several(AAA=bars_of(100, 100, 70, 70, 70))
    with pytest.warns(Notice, match="do not carry out max_drawdown"):
        assert tradesim.orders(bars, "buy-and-hold", {"AAA": 10}, cash=0, max_drawdown=0.2).empty


def test_between_rebalances_nothing_is_ordered():
    with pytest.warns(Notice, match="no rebalance"):
        assert rebalance({"AAA": 1}, {}, 1_000, rebalance="month-end").empty


@pytest.mark.parametrize(
    "text",
    [
        "symbol,units\nAAA,1200\nBBB,-5.5",
        "\ufeffPositions for account 12\r\n\r\nSymbol,Description,Qty (Quantity),Price\r\n"
        'aaa,"A, Inc.","1,200",$50.00\r\nBBB,B,(5.5),$20.00\r\nCash,--,--,--\r\nAccount Total,--,--,--\r\n',
        "Ticker;Anzahl\nAAA;1.200\nBBB;-5,5\n",
        "symbol\tside\tqty\nAAA\tlong\t1000\nBBB\tshort\t5.5\nAAA\tlong\t200\nZZZ\tlong\t3\n",
        '{"AAA": 1200, "BBB": -5.5}',
        '[{"symbol": "AAA", "qty": "1200", "side": "long"}, {"symbol": "BBB", "qty": "-5.5", "side": "short"}]',
        # Fidelity lists a symbol once for each type of position, and ends with notes.
        "Account Number,Symbol,Quantity,Current Value,Type\nZ1,SPAXX**,,$5000.00,Cash,\nZ1,AAA,1000,$1.00,Margin,\n"
        'Z1,AAA,200,$1.00,Cash,\nZ1,BBB,-5.5,-$1.00,Short,\nZ1,Pending Activity,,-$1.00,,\n\n"Downloaded, Dec-24"\n',
        # Interactive Brokers' Flex query, and its activity statement.
        "Symbol,Quantity,Side,LevelOfDetail\nAAA,1200,Long,SUMMARY\nAAA,700,Long,LOT\nAAA,500,Long,LOT\n"
        "BBB,-5.5,Short,SUMMARY\nBBB,-5.5,Short,LOT\n",
        "Statement,Header,Field Name,Field Value\r\nTrades,Header,Symbol,Quantity\r\nTrades,Data,AAA,100\r\n"
        'Open Positions,Header,DataDiscriminator,Symbol,Quantity\r\nOpen Positions,Data,Summary,AAA,"1,200"\r\n'
        "Open Positions,Data,Lot,AAA,700\r\nOpen Positions,Total,,,1200\r\n"
        "Open Positions,Header,DataDiscriminator,Symbol,Mult,Quantity\r\nOpen Positions,Data,Summary,BBB,1,-5.5\r\n",
    ],
)
def test_holdings_are_read_as_people_save_them(tmp_path, text):
    path = tmp_path / "holdings.csv"
    path.write_bytes(text.encode())
    assert units_of(rebalance({"AAA": 0}, path, 100)) == [("AAA", -1200), ("BBB", 5.5)]


@pytest.mark.parametrize("write", ["to_excel", "to_parquet"])
def test_holdings_are_read_from_a_workbook_and_from_parquet(tmp_path, write):
    path = tmp_path / f"holdings.{'xlsx' if write == 'to_excel' else 'parquet'}"
    getattr(pd.DataFrame({"Symbol": ["AAA"], "Shares": [12]}), write)(path, index=False)
    assert units_of(rebalance({"AAA": 0}, path, 100)) == [("AAA", -12)]


def test_a_file_with_only_a_header_holds_nothing(tmp_path):
    (tmp_path / "holdings.csv").write_text("symbol,units\n")
    assert units_of(rebalance({"AAA": 1}, tmp_path / "holdings.csv", 100)) == [("AAA", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("AAA,10\n", "needs a header line .* symbol,units"),
        ("symbol,weight\nAAA,0.5\n", "no column named units. Found symbol, weight"),
        ("My positions\nName,Shares\nA,1\n", "no column named symbol. Found Name, Shares"),
        ("Account Number,Symbol,Quantity\nZ1,AAA,1\nIRA2,AAA,2\n", r"2 accounts \(Z1, IRA2\)"),
        ("Action,Symbol,Quantity\nBuy,AAA,5\nSell,AAA,5\n", "lists trades or orders"),
        ("symbol,units,held,held_after\nAAA,5,1,6\n", "lists trades or orders"),
        ("Trades,Header,Symbol,Quantity\nTrades,Data,AAA,100\n", "no section named Open Positions"),
        ("symbol,units\nAAA,ten\n", "'ten' at line 2"),
        ("symbol,units\nAAA,50%\n", "not a plain number"),
        ("symbol,units\nAAA,\n", "units is blank .* line 2"),
        ("symbol,units\nAAA,1,200\n", "3 fields where 2"),
        ("symbol;units\nAAA;1.200\n", "decimals or thousands"),
        ("symbol,units\nAAA,1\n,5\n", "symbol is missing at line 3"),
        ("symbol,units\nApple,10\n", r"none of its symbols \(Apple\).* --holdings none"),
        ("symbol,units,side\nAAA,-10,long\n", "is negative"),
    ],
)
def test_doubtful_holdings_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "holdings.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        rebalance({"AAA": 1}, tmp_path / "holdings.csv", 100)


@pytest.mark.parametrize("units", [float("nan"), float("inf"), None, True, "ten"])
def test_a_dict_of_holdings_must_hold_numbers(units):
    with pytest.raises(InputError, match="units is"):
        rebalance({"AAA": 1}, {"AAA": units}, 100)


@pytest.mark.parametrize(
    ("cash", "message"), [(None, "Give the account's cash"), (float("nan"), "plain number"), (-600, "worth -100.00")]
)
def test_bad_cash_is_refused(cash, message):
    with pytest.raises(InputError, match=message):
        rebalance({"AAA": 1}, {"AAA": 10}, cash)


def test_a_weight_in_small_letters_gets_a_hint():
    with pytest.raises(InputError, match="Did you mean 'AAA'"):
        rebalance({"aaa": 1}, {}, 100)


def test_a_holding_without_bars_is_left_alone_and_named():
    with pytest.warns(Notice, match="left out ZZZ"):
        assert units_of(rebalance({"AAA": 1}, {"AAA": 1, "ZZZ": 7}, 50)) == [("AAA", 1)]


def test_the_command_prints_and_writes_the_orders_and_keeps_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BARS.replace({"symbol": {"BBB": "=B"}}).to_csv("bars.csv", index=False)
    (tmp_path / "held.csv").write_text("symbol,units\n=B,50\n")
    command = "orders bars.csv --policy AAA=1 --portfolio --lot-size 1 --holdings held.csv --cash -10"

    printed = in_process(f"{command} --out orders.csv")
    assert "worth 990.00: cash of -10.00 and holdings of 1,000.00" in printed
    assert "sell" in printed
    assert "holdings of 0.00" in in_process(f"{command} --holdings None --cash 100")
    result = json.loads(in_process(f"{command} --out orders.csv --json"))
    assert [(order["symbol"], order["units"]) for order in result["orders"]] == [("=B", -50), ("AAA", 19)]
    assert pd.read_csv("orders.csv")["symbol"].tolist() == ["'=B", "AAA"]
    with pytest.raises(InputError, match="already exists"):
        in_process(f"{command} --out held.csv")

"""A portfolio's step, against numbers worked by hand, a plain ledger, and the step of one symbol."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tradesim
from tests.support.bars import EVERY_RULE, bars_of, random_bars, several, with_broker_columns, with_halts
from tests.support.panels import portfolio, ragged, random_network, random_weights, share_ledger, wide
from tradesim import Notice

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
FREE = {"cash": 1000, "fee_bps": 0}
NAN = np.nan


def trade(symbols, rows, **settings):
    bars = several(**{name: bars_of(*prices).dropna() for name, prices in symbols.items()})
    times = wide(bars).index
    return portfolio(bars, pd.DataFrame(rows, times[: len(rows)], list(symbols)), **FREE | settings)


def fills(result, *columns):
    return [tuple(row) for row in result.fills[["symbol", *columns]].round(6).itertuples(index=False)]


def test_legs_are_sized_by_one_equity_and_paid_from_one_cash():
    result = trade({"A": [100, (100, 110, 100, 110)], "B": [50, (50, 50, 40, 40)]}, [[0.5, -0.25]], fee_bps=10)
    assert fills(result, "units") == [("A", 5), ("B", -5)]
    assert result.equity.iloc[-1] == pytest.approx(1000 + 50 + 50 - 0.75)
    assert result.metrics["symbols"]["A"]["profit"] == pytest.approx(50 - 0.5)
    assert result.weights.iloc[-1].tolist() == pytest.approx([550 / 1099.25, -200 / 1099.25])


def test_a_repeated_weight_rebalances_unless_it_is_near_and_nan_keeps():
    prices = {"A": [100, 100, 150], "B": [100, 100, 100]}
    assert fills(trade(prices, [[0.5, 0.5]] * 2), "reason", "units")[1] == ("A", "resize", round(625 / 150 - 5, 6))
    assert len(trade(prices, [[0.5, 0.5]] * 2, no_trade_band=0.11).fills) == 2
    assert len(trade(prices, [[0.5, 0.5], [NAN, NAN]]).fills) == 2


def test_a_weight_that_has_not_drifted_pays_no_fixed_fee():
    assert len(trade({"A": [30] * 9, "B": [7] * 9}, [[0.1, 0.7]] * 9).fills) == 2


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [0.75, -0.25]),
        ({"max_gross": 5}, [1.5, -0.5]),
        ({"max_weight": 0.4}, [0.4, -0.4]),
        ({"long_only": True}, [1, 0]),
        ({"max_gross": 5, "max_leverage": 0.7}, [0.7, -0.5]),
    ],
)
def test_weights_past_the_limits_are_scaled_back(limits, expected):
    assert trade({"A": [10, 10], "B": [10, 10]}, [[1.5, -0.5]], **limits).weights.iloc[1].tolist() == pytest.approx(
        expected
    )


def test_a_leg_that_is_kept_counts_toward_the_gross():
    result = trade({"A": [10] * 3, "B": [10] * 3}, [[0.7, 0], [NAN, 0.9]])
    assert result.weights.iloc[2].tolist() == pytest.approx([0.7, 0.3])


def test_an_order_waits_for_a_missing_bar_or_a_newer_decision():
    prices = {"A": [10] * 4, "B": [10, NAN, NAN, 20]}
    assert fills(trade(prices, [[0, 0.5]]), "units", "price") == [("B", 25, 20)]
    assert fills(trade(prices, [[0, 0.5], [0, -0.2]]), "units") == [("B", -10)]


def test_a_symbol_cannot_be_held_before_it_lists_and_is_sold_when_it_ends():
    with pytest.warns(Notice) as said:
        result = trade({"A": [10] * 5, "B": [NAN, 10, 10, 12, NAN]}, [[0, 0.5]] * 2, fee_bps=100)
    assert fills(result, "reason", "units", "price") == [("B", "order", 50, 10), ("B", "delisted", -50, 12)]
    assert result.equity.tolist() == pytest.approx([1000, 1000, 995, 1095, 1089])
    assert any("The bars of B end early" in str(notice.message) for notice in said)


def test_stops_act_on_each_leg():
    result = trade({"A": [100, (100, 100, 80, 100)], "B": [100, (100, 101, 99, 100)]}, [[0.5, 0.5]], stop_loss=0.1)
    assert fills(result, "reason", "price")[1:] == [("A", "stop_loss", 90), ("B", "order", 100)]
    assert result.equity.iloc[-1] == pytest.approx(950)


def test_margin_is_called_at_closes_and_opens_and_never_at_lows():
    def reasons(*later):
        symbols = {"A": [100, 100, *later], "B": [100] * (2 + len(later))}
        result = trade(symbols, [[2, 2]], max_gross=4, maintenance_margin=0.2)
        return fills(result, "reason", "price")[1::2], result.equity.iloc[-1]

    assert reasons((100, 100, 40, 100)) == ([("B", "order", 100)], 1000)
    assert reasons((100, 100, 85, 85)) == ([("A", "margin", 85), ("B", "margin", 100)], 700)
    assert reasons((85, 100, 85, 100)) == ([("A", "margin", 85), ("B", "margin", 100)], 700)


def test_ruin_and_the_drawdown_limit_end_the_account():
    ruined = trade({"A": [100, 100, (40, 100, 40, 100), 100], "B": [100, 100, NAN, 100]}, [[2, 1]], max_gross=3)
    assert ruined.equity.tolist() == [1000, 1000, 0, 0]
    assert (ruined.metrics["shortfall"], ruined.metrics["ruined"]) == (pytest.approx(200), True)
    assert set(ruined.trades["exit_reason"]) == {"ruin"}
    stopped = trade({"A": [100, 100, (100, 100, 70, 70), 200], "B": [100] * 4}, [[0.5, 0.5]] * 4, max_drawdown=0.1)
    assert stopped.equity.tolist() == [1000, 1000, 850, 850]
    assert set(stopped.trades["exit_reason"]) == {"max_drawdown"}


def test_interest_is_on_the_accounts_debt_and_borrow_on_each_short():
    rates = {"interest_bps_per_day": 10, "borrow_bps_per_day": 100, "max_gross": 4}
    result = trade(dict.fromkeys("ABC", [100] * 3), [[1.5, 1, -0.5]], **rates)
    assert result.metrics["financing"] == pytest.approx(1000 * 0.001 + 500 * 0.01)
    assert result.equity.iloc[-1] == pytest.approx(994)


@pytest.mark.parametrize(("rebalance", "days"), [(20, [2, 22, 11]), ("1mo", [2, 2]), ("1w", [2, 7, 14, 21, 28, 4, 11])])
def test_decisions_count_only_on_the_schedule(rebalance, days):
    bars = several(A=random_bars(45, every="D"), B=random_bars(45, 1, every="D"))
    assert portfolio(bars, {"A": 0.5}, rebalance=rebalance).fills["timestamp"].dt.day.tolist() == days


def test_a_rebalance_takes_the_latest_weights_since_the_last():
    result = trade({"A": [10] * 6}, [[0.1], [0.2], [0.3], [NAN], [0.9]], rebalance=3)
    assert result.weights["A"].tolist() == pytest.approx([0, 0.1, 0.1, 0.1, 0.3, 0.3])


def test_each_symbol_gets_an_equal_share_of_the_volatility():
    calm, wild = random_bars(60, 0, 0.005, "D"), random_bars(60, 1, 0.02, "D")
    together = portfolio(several(A=calm, B=wild), {"A": 1, "B": -1}, vol_target=0.1, max_gross=9, **FREE).fills
    for name, bars, side in (("A", calm, 1), ("B", wild, -1)):
        alone = tradesim.backtest(bars, np.full(60, side), vol_target=0.1, **FREE).fills
        assert together[together["symbol"] == name]["units"].iloc[0] == pytest.approx(alone["units"].iloc[0] / 2)


def assert_equals_the_ledger(bars, size):
    weights, costs = random_weights(bars, size=size), {"fee_bps": 7, "slippage_bps": 3, "max_gross": 2}
    result = portfolio(bars, weights, **costs)
    assert_allclose(result.equity, share_ledger(bars, weights, **costs), rtol=1e-9)
    assert result.weights.min(axis=None) < 0
    assert result.metrics["max_leverage"] > 1.5
    assert not result.metrics["ruined"]
    gain, symbols = result.equity.iloc[-1] - 10_000, pd.DataFrame(result.metrics["symbols"]).T
    assert [symbols["profit"].sum(), result.trades["pnl"].sum()] == pytest.approx([gain, gain])
    assert result.trades["costs"].sum() == pytest.approx(result.metrics["costs"])
    closed = result.trades[~result.trades["open"]]
    assert (len(result.trades), (closed["pnl"] > 0).mean()) == (result.metrics["trades"], result.metrics["win_rate"])


def test_it_equals_a_plain_share_ledger():
    assert_equals_the_ledger(ragged(), 0.6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dow30_1d", "crypto30_4h"])
def test_it_equals_a_plain_share_ledger_on_real_bars(real_data, name):
    assert_equals_the_ledger(tradesim.load_bars(real_data / "bars" / f"{name}.parquet"), 0.08)


@pytest.mark.parametrize("seed", range(4))
def test_a_portfolio_of_one_symbol_equals_that_symbols_own_backtest(seed):
    """They agree where a position is changed only by changing its side, and margin is not called."""
    random, bars = np.random.default_rng(seed), with_broker_columns(random_bars(300, seed), seed)
    bars = with_halts(bars, pd.Series(random.random(300) < 0.1 * (seed == 3)))
    rules = {
        name: EVERY_RULE[name] for name in EVERY_RULE.keys() - {"positions", "maintenance_margin", "no_trade_band"}
    }
    rules = rules | {"max_drawdown": 0.3} if seed % 3 else {"interest_bps_per_day": 9, "reward": rules["reward"]}
    targets = random.choice([-1.5, 0, 2], 100).repeat(3)
    alone = tradesim.backtest(bars, targets, **rules)
    held = alone.history["position"].to_numpy()
    together = portfolio(
        bars,
        np.where(targets == held, NAN, targets) if seed < 3 else targets,
        max_gross=2,
        no_trade_band=0.9 * (seed == 3),
        **rules,
    )
    assert len(alone.trades) > 10
    assert_allclose(together.equity, alone.equity, rtol=1e-9)
    assert_allclose(together.rewards, alone.rewards, atol=1e-7)
    pd.testing.assert_frame_equal(together.fills, alone.fills)
    pd.testing.assert_frame_equal(together.trades.drop(columns="return"), alone.trades.drop(columns="return"))


def test_v6_is_paid_on_a_legs_own_profit_when_its_side_changes():
    symbols = {"A": [100, 100, 101, 101, 101, 101], "B": [100, 100, 50, 50, 50, 50]}
    rewards = trade(symbols, [[0.1, 0.5], [0.2, 0.4], [0, NAN]]).rewards
    assert rewards.iloc[:2].tolist() == [0, 0]
    # 1 gained on 1,000, over two bars, where A's true range has averaged a third.
    assert rewards.iloc[2] == pytest.approx(10 * np.tanh(0.001 / (1 / 3 / 101 * 2**0.5)))


def test_the_symbols_names_and_order_change_nothing():
    bars, names = ragged(), dict(zip("ABCDE", "ZMXBA", strict=True))
    renamed = bars.assign(symbol=bars["symbol"].map(names)).sample(frac=1, random_state=0)
    weights, network = random_weights(bars), random_network(bars)
    for ours, theirs in ((weights, weights.rename(columns=names).iloc[:, ::-1]), (network, network), ("momentum",) * 2):
        one, other = portfolio(bars, ours), portfolio(renamed, theirs)
        assert_allclose(other.weights[[*names.values()]], one.weights, atol=1e-12)
        assert_allclose(other.equity, one.equity, rtol=1e-12)


@pytest.mark.parametrize("policy", ["network", "inverse-volatility", "momentum", "trend"])
def test_later_bars_cannot_change_earlier_weights(policy):
    bars = ragged(400)
    policy = random_network(bars, rebalance="1w") if policy == "network" else policy
    cut = wide(bars).dropna().index[-30]
    early, whole = bars[bars["timestamp"] <= cut], portfolio(bars, policy).weights[:cut]
    later = bars[bars["timestamp"] > cut].sample(frac=0.5, random_state=0)
    later = later.assign(**{name: 3 * later[name] for name in ("open", "high", "low", "close")})
    assert whole.iloc[-1].any()
    for changed in (early, pd.concat([early, later, later.assign(symbol=later["symbol"] + "2")])):
        weights = portfolio(changed, policy, trust="jumps").weights
        pd.testing.assert_frame_equal(weights[:cut][[*"ABCDE"]], whole, rtol=0, atol=1e-12)

"""Portfolios and brokers' terms against the plain-Python ledger, on random bars under random mixtures of rules."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tradesim
from tests.support import random_markets as markets
from tests.support import reference

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

BARS = 60
MIXTURES = 200
SHARED_REASONS = {"order", "resize", "roll", "session_end", "ruin", "margin", "max_drawdown"}
SHARED_REASONS |= {"stop_loss", "trailing_stop", "take_profit"}
DUST = 1e-9  # an order for fewer units comes from rounding alone
READING = {"trust": "jumps,dividends", "vouch": "splits", "dividends_in_prices": False, "stamps": "open"}

# Each rule is a setting with the values to draw from. A few need others beside them, which `scenario` adds.
SETTINGS = {
    "fee_bps": (0, 40),
    "fee_per_unit": (0.01, 0.1),
    "fee_fixed": (1, 30),
    "fee_min": (3, 40),
    "spread_bps": (3, 80),
    "slippage_bps": (2, 50),
    "slippage_ticks": (1, 3),
    "impact_bps": (15, 300),
    "borrow_bps_per_day": (2, 40),
    "interest_bps_per_day": (3, 30),
    "multiplier": (0.1, 5),
    "lot_size": (0.1, 5),
    "tick_size": (0.01, 0.25),
    "no_trade_band": (0.033, 0.257),
    "maintenance_margin": (0.05, 0.13),
    "stop_loss": (0.013, 0.061),
    "take_profit": (0.017, 0.083),
    "trailing_stop": (0.023, 0.071),
    "stop_atr": (0.7, 2),
    "take_profit_atr": (0.8, 3),
    "max_drawdown": (0.15, 0.5),
    "vol_target": (0.2, 1.5),
    "max_leverage": (0.4, 0.9),
    "limit_bps": (3, 70),
    "maker_fee_bps": (-1, 2),
    "max_volume_share": (0.01, 0.1),
    "risk_free": (0.08, -0.02),
    "cash_account": (True,),
    "price_limit": (markets.PRICE_LIMIT,),
    "session": ("03:00-17:00", "18:00-09:00"),
    "flat_overnight": (True,),
    "per_symbol": ({"AAA": {"fee_bps": 12, "multiplier": 2, "stop_loss": 0.031}},),
}
PORTFOLIO_SETTINGS = {"max_gross": (0.7, 2), "max_weight": (0.25, 0.6), "long_only": (True,), "rebalance": (2, 5)}


def pay_distinct_dividends(dice, bars):
    """Add dividends that never repeat from one day to the next, which the reader would take for a yearly figure."""
    bars = markets.pay_dividends(dice, bars)
    return bars.assign(dividend=bars["dividend"].mask(bars["dividend"] == bars["dividend"].shift(), 0.0))


FLAWS = {
    "missing_bars": markets.drop_bars,
    "late_listings": markets.list_late,
    "leverage": markets.shock,
    "price_limit": markets.lock_prices,
    "halts": markets.halt,
    "funding": markets.add_funding,
    "spreads": markets.add_spreads,
    "dividends": pay_distinct_dividends,
    "splits": markets.split_shares,
    "rolls": markets.roll_contracts,
    "delistings": markets.end_early,
}
RULES = list(SETTINGS | PORTFOLIO_SETTINGS | FLAWS)


def scenario(dice, rules, portfolio):
    """Return random bars, settings and the largest target, with the named rules on, less any that contradict others."""
    rules = set(rules)
    for rule, needed in (
        ("slippage_ticks", "tick_size"),
        ("maker_fee_bps", "limit_bps"),
        ("flat_overnight", "session"),
    ):
        if rule in rules:
            rules.add(needed)
    if "maintenance_margin" in rules:
        rules.add("leverage")
    if "cash_account" in rules:
        rules -= {"leverage", "max_gross"}
    if "leverage" in rules:
        rules -= {"vol_target", "max_leverage", "max_weight"}
    if "session" in rules:
        rules -= {"price_limit", "dividends", "splits", "missing_bars"}
    if "halts" in rules:  # a bar with one of these events does not stand still
        rules -= {"dividends", "splits", "rolls"}
    if "rolls" in rules:
        rules -= {"dividends", "splits"}

    choices = SETTINGS | (PORTFOLIO_SETTINGS if portfolio else {})
    settings = {name: dice.pick(*values) for name, values in choices.items() if name in rules}
    if "vol_target" in rules:
        settings.setdefault("max_leverage", 1 if "cash_account" in rules else 3)
    if "leverage" in rules and portfolio:
        settings["max_gross"] = 7

    frequency = "h" if "session" in rules else "B"
    times = pd.date_range("2021-01-04", periods=BARS, freq=frequency, tz="UTC")
    symbols = markets.SYMBOLS[: 3 if portfolio else 1]
    flaws = [flaw for name, flaw in FLAWS.items() if name in rules]
    size = 6 if "leverage" in rules else 1
    return markets.draw_bars(dice, times, symbols, flaws, volatility=0.02), settings, size


def draw_targets(dice, shape, size):
    """Return random targets up to `size` either way, each held for a few bars. Some are 0."""
    targets = dice.state.uniform(-size, size, shape).round(2)
    targets[dice.state.random_sample(shape) < 0.15] = 0.0
    return np.repeat(targets, dice.state.randint(1, 6, BARS), axis=0)[:BARS]


def is_real(reason, units):
    return reason == "roll" or abs(units) > DUST


def assert_same_fills(result, ledger, bars_by_symbol):
    """Assert that each symbol has the same fills in the same order."""
    for symbol, bars in bars_by_symbol.items():
        found = [row for row in result.fills.itertuples() if row.symbol == symbol and is_real(row.reason, row.units)]
        expected = [fill for fill in ledger.account.fills if fill.symbol == symbol and is_real(fill.reason, fill.units)]
        expected_events = [(bars[fill.bar]["timestamp"], fill.reason) for fill in expected]
        assert [(row.timestamp, row.reason) for row in found] == expected_events, symbol
        for name in ("units", "price", "fee"):
            values = [getattr(row, name) for row in found]
            expected_values = [getattr(fill, name) for fill in expected]
            assert_allclose(values, expected_values, rtol=1e-7, atol=1e-7, err_msg=f"{symbol} {name}")


def assert_same_books(result, ledger, bars_by_symbol):
    assert_same_fills(result, ledger, bars_by_symbol)
    after_the_end = ledger.equity[-1:] * (len(result.equity) - len(ledger.equity))
    assert_allclose(result.equity, ledger.equity + after_the_end, rtol=1e-9, atol=1e-6)
    account = ledger.account
    assert result.metrics["shortfall"] == pytest.approx(account.shortfall, abs=1e-5)
    assert result.metrics["financing"] == pytest.approx(account.financing, abs=1e-5)
    assert result.metrics["costs"] == pytest.approx(account.trading_costs + account.financing, abs=1e-5)
    if isinstance(ledger, reference.Ledger):
        assert_allclose(result.rewards.iloc[: len(ledger.rewards)], ledger.rewards, atol=1e-6)


def run_both(name, rules, portfolio, **fixed):
    """Return the engine's result and the reference ledger for the scenario of this name, and its bars by symbol."""
    dice = markets.Dice(name)
    bars, settings, size = scenario(dice, rules, portfolio)
    settings |= fixed
    by_symbol = {symbol: rows.to_dict("records") for symbol, rows in bars.groupby("symbol")}
    if not portfolio:
        targets = draw_targets(dice, BARS, size)
        targets = np.abs(targets) if "cash_account" in settings else targets
        result = tradesim.backtest(bars, targets, **READING, **settings)
        return result, reference.play(by_symbol["AAA"], targets, **settings), by_symbol

    weights = draw_targets(dice, (BARS, len(by_symbol)), 0.7 * size)
    weights[dice.state.random_sample(weights.shape) < dice.pick(0, 0.2)] = np.nan
    table = pd.DataFrame(weights, bars["timestamp"][:BARS], list(by_symbol))
    result = tradesim.backtest(bars, table, portfolio=True, **READING, **settings)
    return result, reference.play_portfolio(by_symbol, table.to_dict("records"), **settings), by_symbol


def check(name, rules, account, **fixed):
    """Assert that the engine and the ledger agree on a scenario, and return the reasons of its fills."""
    result, ledger, bars_by_symbol = run_both(name, rules, portfolio=account == "portfolio", **fixed)
    assert_same_books(result, ledger, bars_by_symbol)
    return set(result.fills["reason"])


def draw_rules(number):
    dice = markets.Dice(f"rules-{number}")
    return [rule for rule in RULES if dice.chance(0.25)]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("account", ["single", "portfolio"])
def test_each_rule_alone(account, rule):
    assert "order" in check(f"{rule}-0", [rule], account)


@pytest.mark.slow
@pytest.mark.parametrize(("account", "own_reasons"), [("single", set()), ("portfolio", {"delisted"})])
def test_mixtures_of_rules(account, own_reasons):
    reasons = set()
    for number in range(MIXTURES):
        rules = draw_rules(number)
        try:
            reasons |= check(f"mixture-{number}", rules, account)
        except AssertionError as error:
            error.add_note(f"In mixture-{number}, with {', '.join(rules)}.")
            raise
    assert reasons == SHARED_REASONS | own_reasons


@pytest.mark.slow
@pytest.mark.parametrize(
    "rules",
    [
        "flat_overnight",
        "cash_account halts",
        "cash_account missing_bars fee_min",
        "cash_account limit_bps",
        "cash_account max_volume_share lot_size",
        "price_limit maintenance_margin",
    ],
)
def test_a_portfolios_orders_wait_between_rebalances(rules):
    for number in range(5):
        check(f"waiting-{number}", rules.split(), "portfolio", rebalance=19)

"""The `orders` function: what to trade so that a real account holds what a policy wants."""

import math
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd

from tradesim.accounts.holdings import read_holdings
from tradesim.accounts.sizing import PlannedOrder, plan_orders
from tradesim.accounts.state import AccountState
from tradesim.accounts.symbols import MAX_NAMES
from tradesim.backtesting.run import decide
from tradesim.backtesting.spans import account_spans
from tradesim.config import shows_settings
from tradesim.engine.checks import warn_of_default_fee
from tradesim.engine.contract_settings import STOPS
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, format_list, grouping_notices, notify
from tradesim.evaluation.settings import BacktestSettings
from tradesim.evaluation.signal import LatestBars
from tradesim.keywords import BacktestKeywords
from tradesim.market.panel import Source
from tradesim.market.periods import stamps

_NUMBERS = ("units", "price", "value", "fee", "slippage", "held", "held_after")


@shows_settings(BacktestSettings)
def orders(bars: Source, policy: Any, holdings: Any, **settings: Unpack[BacktestKeywords]) -> pd.DataFrame:
    """Return the orders that take a real account from what it holds to what a policy wants at the last close.

    The policy sees the account's true positions. Nothing is sent anywhere.

    Args:
        bars: A file, a folder, a glob or a DataFrame, which should end with the latest bar.
        policy: Anything that `backtest` takes as a policy.
        holdings: The units held of each symbol, which are negative for a short position. Give a dict, or a file or a
            DataFrame with the columns `symbol` and `units`. An account that holds only cash has `{}`.
        **settings: Costs and trading rules, as for `backtest`. `cash` is required, and is the account's cash now,
            apart from its holdings. It is negative if the account has borrowed.

    Returns:
        A row for each order, with the sales first. `units` is negative for a sale. `price` is the last close, or
        the limit of a limit order. `value`, `fee` and `slippage` are estimates in money. `held` and `held_after`
        are the position before and after the order, and `timestamp` is the last bar's time.

    Raises:
        InputError: If the bars, the policy, the holdings or a setting is wrong.

    Example:
        >>> weights = {"AAPL": 0.4, "IBM": 0.5}
        >>> table = tradesim.orders(None, weights, {"AAPL": 10}, cash=5_000, portfolio=True, lot_size=1)
        >>> dict(zip(table["symbol"], table["units"]))
        {'AAPL': 29.0, 'IBM': 15.0}
    """
    return orders_with(bars, policy, holdings, dict(settings))[0]


def orders_with(bars: Source, policy: Any, holdings: Any, settings: dict[str, Any]) -> tuple[pd.DataFrame, float]:
    """Run `orders` with its settings given as a dict, as the command line has them. Also return the account's value."""
    settings = dict(settings)
    cash = _checked_cash(settings.pop("cash", None))
    with grouping_notices():
        latest = LatestBars.read(bars, policy, settings)
        simulation = latest.simulation
        warn_of_default_fee(simulation.panel, simulation.settings)
        assert isinstance(simulation.settings, BacktestSettings)
        units = read_holdings(holdings, simulation.panel.symbols, simulation.settings)
        state = AccountState.of(simulation, latest.usable, units, cash)
        planned = plan_orders(simulation, state, _targets(latest, state))
        table = _table(simulation, state, planned)
        latest.stale_symbols()
        _warn_of_what_is_left_to_the_user(simulation, table, cash)
    return table, state.equity


def _checked_cash(cash: Any) -> float:
    if cash is None:
        raise InputError("Give the account's cash, apart from its holdings, as --cash 5000 (cash=5000).")
    try:
        is_number = isinstance(cash, Real | str) and not isinstance(cash, bool) and math.isfinite(float(cash))
    except ValueError:
        is_number = False
    if not is_number:
        raise InputError(f"cash must be a plain number, such as 5000.25, not {cash!r}.")
    return float(cash)


def _targets(latest: LatestBars, state: AccountState) -> dict[int, float]:
    """Return what the policy wants of each symbol, given the true positions: a target or, in a portfolio, a weight.

    A symbol that is to be left as it is has no entry.
    """
    simulation = latest.simulation
    targets: dict[int, float] = {}
    for span in account_spans(simulation, latest.usable):
        record, decision = decide(span, latest.actor, latest.due(span), partial(state.write_into, span))
        if simulation.settings.portfolio:
            targets = dict(enumerate(latest.limited_weights(record, decision, state.weights).tolist()))
        else:
            targets[span.symbol] = float(decision)
    targets |= dict.fromkeys(latest.delisted, 0.0)
    return {symbol: targets[symbol] for symbol in latest.usable if not math.isnan(targets[symbol])}


def _table(simulation: Simulation, state: AccountState, planned: list[PlannedOrder]) -> pd.DataFrame:
    """Return the orders as a table, with the sales first."""
    panel = simulation.panel
    planned = sorted(planned, key=lambda order: order.units > 0)
    symbols = [order.symbol for order in planned]
    return pd.DataFrame(
        {
            "symbol": pd.array([panel.symbols[symbol] for symbol in symbols], "str"),
            **{name: np.array([getattr(order, name) for order in planned], float) for name in _NUMBERS},
            "type": pd.array(["limit" if order.is_limit else "market" for order in planned], "str"),
            "timestamp": stamps(panel.times[state.rows[symbols]]),
        }
    )


def _warn_of_what_is_left_to_the_user(simulation: Simulation, table: pd.DataFrame, cash: float) -> None:
    """Warn of exits that a backtest would make but these orders lack, and of orders that a broker may refuse."""
    settings = simulation.settings
    exits = [name for name in STOPS if any(getattr(contract, name) for contract in settings.contracts())]
    exits += [name for name in ("max_drawdown", "flat_overnight") if getattr(settings, name)]
    if exits:
        notify(f"These orders do not carry out {format_list(exits)}. You must make those exits yourself.")

    fractional = [
        symbol
        for symbol, units in zip(table["symbol"], table["units"], strict=True)
        if units % 1 and not settings.contract(symbol).lot_size
    ]
    if fractional:
        notify(f"The units of {format_list(fractional, MAX_NAMES)} are not rounded. For whole ones, give --lot-size 1.")

    cash_after = cash - table[["value", "fee", "slippage"]].to_numpy().sum()
    if cash_after < 0 <= cash and (table["units"] > 0).any():
        notify(
            f"The orders would leave the cash at about {cash_after:,.2f}. "
            "If the account cannot borrow, give --cash-account (cash_account=True)."
        )

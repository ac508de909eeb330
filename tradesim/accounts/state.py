"""A real account's positions at the last close, and how a policy is shown them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tradesim.backtesting.spans import AccountSpan
from tradesim.engine.accounting import opening_account
from tradesim.engine.conditions import leverage
from tradesim.engine.ledger import (
    LegState,
    load_account,
    load_leg_state,
    load_position,
    store_account,
    store_leg,
    store_single,
)
from tradesim.engine.legs import flat_position
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Position
from tradesim.errors import InputError

# Prices move a position away from its target. Within this share of a discrete target, it is seen as that target.
DRIFT_TOLERANCE = 0.1


@dataclass(frozen=True)
class AccountState:
    """A real account, valued at each symbol's last close. Prices and units are as traded, and not adjusted."""

    simulation: Simulation
    rows: np.ndarray  # (symbols,) each symbol's last bar that has closed
    prices: np.ndarray  # (symbols,)
    units: np.ndarray  # (symbols,)
    cash: float
    accounts: int  # how many equal parts the equity is split into: 1 in a portfolio, and else one for each symbol

    @classmethod
    def of(cls, simulation: Simulation, usable: dict[int, range], units: np.ndarray, cash: float) -> Self:
        """Value these units and this cash at the last of each symbol's `usable` rows."""
        panel = simulation.panel
        rows = np.array(panel.bounds[1:]) - 1
        rows[list(usable)] = [symbol_rows[-1] for symbol_rows in usable.values()]
        # Dividing by the factor leaves an error in the last digit, which would show in the orders.
        prices = np.array([float(f"{price:.12g}") for price in panel.column("close")[rows] / panel.factors[rows]])
        state = cls(simulation, rows, prices, units, cash, 1 if simulation.settings.portfolio else len(usable))
        if not state.equity > 0:
            raise InputError(
                f"The account is worth {state.equity:,.2f}: cash of {cash:,.2f} and holdings of "
                f"{state.values.sum():,.2f}. It needs a positive value. The cash must include what short sales "
                "brought in."
            )
        return state

    @property
    def values(self) -> np.ndarray:
        """Each position's market value, which is negative for a short."""
        return self.units * self.prices * self.simulation.market.rules["multiplier"]

    @property
    def equity(self) -> float:
        """The value of the cash and all the positions."""
        return float(self.cash + self.values.sum())

    @property
    def sizing_equity(self) -> float:
        """The equity of which each symbol's target is a fraction."""
        return self.equity / self.accounts

    @property
    def weights(self) -> np.ndarray:
        """Each position's value as a fraction of `sizing_equity`."""
        return self.values / self.sizing_equity

    def target_held(self, symbol: int, units: float) -> float:
        """Return the target that these units of a symbol stand for, when each symbol has its own account."""
        simulation = self.simulation
        rules = simulation.market.rules[symbol]
        size = units
        if not rules.sized_in_units:
            size = units * self.prices[symbol] * rules.multiplier / self.sizing_equity
        return float(size / (leverage(simulation.variant, simulation.market, rules, self.rows[symbol]) or 1.0))

    def write_into(self, span: AccountSpan, ledger: np.ndarray) -> None:
        """Replace the cash and the positions in a backtest's ledger, at the end of `span`, with the true ones.

        A policy may also see its drawdown, and the age and profit of a trade, which holdings do not tell. Those are
        kept from the backtest where it holds the same side. Otherwise the trade counts as just opened.
        """
        simulated = load_account(ledger)
        equity = self.sizing_equity
        scale = equity / simulated.equity if simulated.equity > 0 else 0.0
        past = simulated._replace(peak=simulated.peak * scale) if scale else opening_account(equity)

        if not self.simulation.settings.portfolio:
            account = past._replace(cash=equity - self.values[span.symbol], equity=equity)
            position = self._position(span.symbol, self._observed_target(span.symbol), load_position(ledger, 0), scale)
            store_single(account, position, ledger[None, :], 0)
            return

        store_account(past._replace(cash=self.cash, equity=equity), ledger)
        closes = self.simulation.market.bars["close"][self.rows]
        unit_values = closes * self.simulation.market.rules["multiplier"]
        for symbol, (weight, value) in enumerate(zip(self.weights, self.values, strict=True)):
            held = load_position(ledger, symbol)
            trade_equity = equity
            if held.units * weight * scale > 0:
                trade_equity = scale * (load_leg_state(ledger, symbol).segment_cash + held.units * unit_values[symbol])
            position = self._position(symbol, weight, held, scale)
            store_leg(position, LegState(trade_equity - value, math.nan), ledger, symbol)

    def _position(self, symbol: int, target: float, simulated: Position, scale: float) -> Position:
        """Return the true position in the engine's adjusted units. `scale` is the true equity over the backtest's."""
        row = self.rows[symbol]
        units = self.units[symbol] / self.simulation.panel.factors[row]
        if simulated.units * units * scale > 0 or simulated.units == units == 0:
            return simulated._replace(target=target, units=units, start_equity=simulated.start_equity * scale)
        return flat_position()._replace(target=target, units=units, start_equity=self.sizing_equity)

    def _observed_target(self, symbol: int) -> float:
        """Return the position that a policy sees. It is a discrete target if only drift or lots set the two apart.

        A policy with discrete actions has only ever seen those targets, and favours the one that it holds.
        """
        settings = self.simulation.settings
        target = self.target_held(symbol, self.units[symbol])
        if settings.action_type != "discrete" or target == 0:
            return target
        nearest = min(settings.positions, key=lambda position: abs(position - target) if position else math.inf)
        one_lot = abs(self.target_held(symbol, self.simulation.market.rules[symbol].lot_size))
        is_near = nearest * target > 0 and abs(nearest - target) <= DRIFT_TOLERANCE * abs(nearest) + one_lot
        return nearest if is_near else target

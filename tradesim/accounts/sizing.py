"""Sizes and prices a real account's orders with the simulator's own rules, as if the next open were the last close."""

import math
from typing import NamedTuple

import numpy as np

from tradesim.accounts.state import AccountState
from tradesim.accounts.symbols import MAX_NAMES
from tradesim.engine.conditions import leverage
from tradesim.engine.execution import cash_needed, execute, is_limit_order
from tradesim.engine.legs import flat_position, new_leg
from tradesim.engine.portfolio.sizing import size_to_weight
from tradesim.engine.previews import weight_per_target
from tradesim.engine.simulation import Simulation
from tradesim.engine.sizing import size_order
from tradesim.engine.types import Group, Leg, Market, Order, Reason
from tradesim.errors import format_list, notify

DUST = 1e-6  # as a fraction of equity: a smaller order is only rounding error
DIGITS = 12  # of an order's units, so that three lots of 0.1 make 0.3


class PlannedOrder(NamedTuple):
    """An order for one symbol, with its estimated costs in money."""

    symbol: int
    units: float  # negative for a sale
    price: float  # the last close, or a limit order's limit
    value: float  # negative for a sale
    fee: float
    slippage: float
    held: float
    held_after: float
    is_limit: bool


class _Sized(NamedTuple):
    """An order that has its number of units, with the two bars and the position that it was sized on."""

    market: Market
    leg: Leg
    order: Order


def plan_orders(simulation: Simulation, state: AccountState, targets: dict[int, float]) -> list[PlannedOrder]:
    """Return the orders that take each symbol to its target or, in a portfolio, to its weight.

    A cash account's purchases share the cash that there is after its sales.
    """
    planner = _Planner(simulation, state)
    sized = [planner.size(symbol, target) for symbol, target in targets.items()]
    sized = [each for each in sized if planner.is_worth_placing(each)]
    sales = [planner.price(each, math.inf) for each in sized if each.order.units < each.leg.position.units]
    purchases = [each for each in sized if each.order.units > each.leg.position.units]

    cash = state.cash - sum(sale.value + sale.fee + sale.slippage for sale in sales if not sale.is_limit)
    needs = [planner.cash_needed(each) for each in purchases]
    share = max(cash, 0.0) / sum(needs) if sum(needs) > 0 else math.inf
    bought = [planner.price(each, share * need) for each, need in zip(purchases, needs, strict=True)]
    if planner.capped:
        notify(f"max_volume_share cut the order for {format_list(planner.capped, MAX_NAMES)}. Order the rest later.")
    return [order for order in sales + bought if order.units]


class _Planner:
    """Calls the engine's rules for one symbol at a time, in plain Python, on its last bar and an imagined next one."""

    def __init__(self, simulation: Simulation, state: AccountState) -> None:
        self.simulation = simulation
        self.state = state
        self.variant = simulation.variant
        self.equity = state.sizing_equity
        self.capped: list[str] = []  # the symbols whose orders were cut to a share of the volume
        # Stops need an entry price, which holdings do not tell.
        self.rules = simulation.market.rules.copy()
        self.rules["groups"] &= ~int(Group.EXITS)
        self.bands = self.rules["no_trade_band"]
        if simulation.settings.portfolio:
            last_time = simulation.panel.calendar.time_indices[state.rows].max()
            self.bands = self.bands * weight_per_target(simulation, last_time)

    def size(self, symbol: int, target: float) -> _Sized:
        """Return the order that takes a symbol from its true position to this target."""
        market = self._two_bars(symbol)
        units = float(self.state.units[symbol])
        position = flat_position()._replace(target=self.state.target_held(symbol, units), units=units)
        leg = new_leg(symbol, 0, target, position)
        if self.simulation.settings.portfolio:
            return _Sized(market, leg, size_to_weight(self.variant, market, leg, self.equity, self.bands[symbol]))
        if leverage(self.variant, market, self.rules[symbol], 0) == 0:  # `vol_target` has no estimate yet
            return _Sized(market, leg, Order(Reason.NONE, target, units, math.nan))
        price = self.state.prices[symbol]
        cash = self.equity - units * price * self.rules[symbol].multiplier
        return _Sized(market, leg, size_order(self.variant, market, leg, cash, price))

    def is_worth_placing(self, sized: _Sized) -> bool:
        """Return whether an order closes its position, or is more than rounding error."""
        if sized.order.reason == Reason.NONE:
            return False
        rules = self.rules[sized.leg.symbol]
        value = (sized.order.units - sized.leg.position.units) * sized.order.price * rules.multiplier
        return sized.order.units == 0 or bool(rules.sized_in_units) or abs(value) > DUST * self.equity

    def cash_needed(self, sized: _Sized) -> float:
        """Return the cash that a purchase takes, with its costs."""
        market, leg, order = sized
        is_limit = is_limit_order(order, self.rules[leg.symbol])
        return cash_needed(self.variant, market, leg, order.units - leg.position.units, is_limit)

    def price(self, sized: _Sized, budget: float) -> PlannedOrder:
        """Return an order with its estimated costs. A cash account's purchase is cut to fit the `budget`."""
        market, leg, order = sized
        rules = self.rules[leg.symbol]
        fill = execute(self.variant, market, leg, order, budget, math.inf)
        if fill.unfilled:
            self.capped.append(self.simulation.panel.symbols[leg.symbol])
        units = _tidy(fill.units, max(abs(leg.position.units), abs(fill.units_after)))
        return PlannedOrder(
            symbol=leg.symbol,
            units=units if fill.units_after else -leg.position.units,
            price=_tidy(fill.quote, fill.quote),
            value=fill.units * fill.quote * rules.multiplier,
            fee=fill.fee,
            slippage=fill.slippage,
            held=leg.position.units,
            held_after=_tidy(fill.units_after, fill.units_after),
            is_limit=is_limit_order(order, rules),
        )

    def _two_bars(self, symbol: int) -> Market:
        """Return a market of a symbol's last bar and a next one that opens at its close, in prices as traded."""
        market = self.simulation.market
        row = self.state.rows[symbol]
        bars = _twice(market.bars, row)
        bars["open"] = bars["close"] = self.state.prices[symbol]
        bars["high"] = math.inf  # so that any limit order is reached
        bars["low"] = -math.inf

        factor = self.simulation.panel.factors[row]
        volume = _twice(market.volume, row) * factor
        extras = _twice(market.extras, row)
        extras["volume_cap"] *= factor
        extras["factor"] = extras["units_kept"] = 1
        extras["events"] = extras["locked"] = 0
        return market._replace(bars=bars, extras=extras, halted=np.zeros(2, bool), volume=volume, rules=self.rules)


def _twice(by_row: np.ndarray, row: int) -> np.ndarray:
    """Return two copies of a row of one of the market's arrays. An array that is not in use has only a dummy row."""
    return by_row[[row, row] if len(by_row) > 1 else [0, 0]]


def _tidy(number: float, scale: float) -> float:
    """Return a number without the rounding error of arithmetic on numbers as large as `scale`."""
    return round(float(number), DIGITS - math.ceil(math.log10(abs(scale)))) if scale else 0.0

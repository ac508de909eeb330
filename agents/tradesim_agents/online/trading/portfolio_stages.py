"""The trading loop's functions for a portfolio: measure volatility, set each policy's weights, and blend them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tradesim.compiler import compiled
from tradesim.engine import (
    LEG_FIELDS,
    NO_VOL_STATE,
    Market,
    Preview,
    Simulation,
    Variant,
    legs_of,
    limited_weights,
    load_account,
    load_vol_state,
    observe_legs,
    store_vol_state,
    weight_per_target,
)
from tradesim.policies import Policy
from tradesim_agents.online.broker import fill_portfolio_on_paper
from tradesim_agents.online.guardrails import limit_target
from tradesim_agents.online.trading.batch import BatchArrays, MarketSlice
from tradesim_agents.online.trading.loop import Stages
from tradesim_agents.online.types import BOOK, Accounts, Array, Guard, Row

VOLATILITY_WINDOW = 64  # past bars that a set of weights is tried on; the features' warm-up has as many
RANGE_PER_RETURN = 2.0  # a random walk's mean range in a bar, over its mean absolute return

_UNITS = LEG_FIELDS.index("units")
_PENDING_WEIGHT = LEG_FIELDS.index("pending_weight")


class PortfolioMarket(MarketSlice):
    """A simulation of part of a portfolio's bar history, which can also measure the volatility of a set of weights."""

    def trading_times(self, rows: np.ndarray) -> np.ndarray:
        calendar = self.panel.calendar
        return calendar.times[calendar.time_indices[rows]]

    @cached_property
    def _returns(self) -> np.ndarray:
        """Return each symbol's return at each time index, which is 0 where it has no bar."""
        close = self.panel.column("close")
        returns = np.r_[0.0, close[1:] / np.where(close[:-1] > 0, close[:-1], np.inf) - 1]
        returns[self.panel.bounds[:-1]] = 0.0
        return np.nan_to_num(self.panel.calendar.table(self.panel, returns))

    def volatility_unit(self, time_index: int, weights: np.ndarray) -> float:
        """Estimate the recent mean high-low range of a portfolio with these weights, per unit of gross exposure.

        The estimate is twice the portfolio's mean absolute return, since the symbols' highs and lows do not happen
        together. It is 0 if all the weights are 0.
        """
        held = np.flatnonzero(weights)
        if not len(held):
            return 0.0
        window = self._returns[max(time_index + 1 - VOLATILITY_WINDOW, 0) : time_index + 1].take(held, axis=1)
        returns = (np.ascontiguousarray(window) * weights[held]).sum(axis=1)
        return float(RANGE_PER_RETURN * np.abs(returns).mean() / np.abs(weights[held]).sum())


class Context:
    """The market data and policies that the trading loop needs for a portfolio, with helpers that compute weights.

    `policies` has an entry for each deployment slot, which is None if the slot is empty.
    """

    def __init__(self, market: PortfolioMarket, policies: Sequence[Policy | None], max_position: float) -> None:
        self.market = market
        self.simulation: Simulation = market.simulation
        self.variant = self.simulation.variant
        self.symbols = len(market.panel.symbols)
        self.policies = policies
        self.views = [market.observed_by(policy) for policy in policies]
        self.markets = (*(view.market for view in self.views), self.simulation.market)
        self.max_position = max_position
        self._weights_per_target: dict[int, np.ndarray] = {}

    def weight_per_target(self, time_index: int) -> np.ndarray:
        """Return each symbol's portfolio weight for a target position of 1, or 0 if the symbol cannot be held."""
        if time_index not in self._weights_per_target:
            self._weights_per_target = {time_index: weight_per_target(self.simulation, time_index)}
        return self._weights_per_target[time_index]

    def as_targets(self, time_index: int, weights: np.ndarray) -> np.ndarray:
        """Convert portfolio weights to target positions. The two differ only when `vol_target` sizes positions."""
        per_target = self.weight_per_target(time_index)
        return np.divide(weights, per_target, out=np.zeros(len(weights)), where=per_target > 0)

    def held_weights(self, time_index: int, ledger: np.ndarray) -> np.ndarray:
        """Return each position's value over the account's equity, at this time's close."""
        market = self.simulation.market
        equity = load_account(ledger).equity
        closes = market.bars["close"][market.rows[time_index]]
        values = legs_of(ledger, self.symbols)[:, _UNITS] * market.rules["multiplier"] * closes
        return values / equity if equity > 0 else np.zeros(len(values))

    def kept_weights(self, time_index: int, ledger: np.ndarray) -> np.ndarray:
        """Return each symbol's weight if no new order is placed: its pending order's, or else its current one."""
        pending = legs_of(ledger, self.symbols)[:, _PENDING_WEIGHT]
        return np.where(np.isnan(pending), self.held_weights(time_index, ledger), pending)

    def limited_weights(
        self, time_index: int, targets: np.ndarray, ledger: np.ndarray, is_sized: bool = False
    ) -> Preview:
        """Return the weights that this account would order for these targets, within the portfolio's limits.

        `is_sized` says that `portfolio_vol` has scaled the targets already, and must not do so again.
        """
        simulation = self._without_portfolio_vol if is_sized else self.simulation
        held = self.held_weights(time_index, ledger)
        pending = legs_of(ledger, self.symbols)[:, _PENDING_WEIGHT]
        state = load_vol_state(ledger, self.symbols) if self.simulation.market.limits else NO_VOL_STATE
        return limited_weights(simulation, time_index, targets, held, pending, state)

    @cached_property
    def _without_portfolio_vol(self) -> Simulation:
        return self.simulation.with_settings(self.simulation.settings.model_copy(update={"portfolio_vol": None}))

    def full_gross(self, time_index: int, max_position: float) -> float:
        """Return the largest gross weight that the market's limits allow, if no target is above `max_position`."""
        settings = self.simulation.settings
        largest_target = min(max_position, 1.0 if settings.sized_by_risk else settings.max_gross)
        largest_weights = largest_target * self.weight_per_target(time_index)
        largest_weights = np.minimum(largest_weights, self.simulation.market.rules["max_weight"])
        return min(settings.max_gross, math.fsum(largest_weights))


def _measure(context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, equity: float) -> None:
    """Record a portfolio's volatility in its account's status, as the mean bar range at the largest gross exposure.

    If `holder` is a deployed policy's index, that policy's weights are measured. For `BOOK` it is equal targets in
    all symbols, which stand for the market. Rollback limits are multiples of this volatility, and the market's would be
    too lax for a hedged portfolio. The market's volatility ignores `guard.max_position`, because the offline gate
    applies it to backtests that have no guardrails.
    """
    time_index = int(batch.bars[index]["row"])
    if holder == BOOK:
        weights = context.weight_per_target(time_index) * context.simulation.members[time_index]
        max_position = math.inf
    else:
        weights = context.held_weights(time_index, accounts.ledgers[0, holder])
        max_position = context.max_position
    unit = context.market.volatility_unit(time_index, weights)
    accounts.statuses["volatility"][0, holder] = unit * context.full_gross(time_index, max_position)


def _decide(
    context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, guard: Guard, limits: Row
) -> None:
    """Set the target positions of the policy at index `holder`, within the guardrails, if a rebalance is due.

    If the policy gives no valid action, as when its outputs overflow, its account goes flat.
    """
    time_index = int(batch.bars[index]["row"])
    view = context.views[holder]
    policy = context.policies[holder]
    assert policy is not None
    is_due = bool(batch.bars["is_rebalance"][index] or accounts.statuses["must_decide"][0, holder])
    symbols = len(view.panel.symbols)
    observation = np.empty((symbols, view.observation_size), np.float32)
    _observe(
        context.variant, view.market, time_index, is_due, accounts.ledgers[0, holder], observation, np.empty(symbols)
    )
    first = policy.layout.window * len(policy.layout.columns)
    batch.account_features[index, holder] = observation[:, first : first + len(policy.layout.account)]

    targets = np.full(symbols, np.nan)
    strategy = context.market.strategy_weights
    if is_due and guard != Guard.ENDED and strategy is not None:
        targets = (strategy.standing if accounts.statuses["must_decide"][0, holder] else strategy.scheduled)[time_index]
    elif is_due and guard != Guard.ENDED:
        targets = policy.portfolio_targets(observation, view.settings)
        if policy.lacks_action(targets):
            guard = Guard.UNDECIDED
    targets = context.simulation.with_sales(time_index, targets, is_due)
    decisions = batch.decisions[index, holder]
    decisions["action"] = targets
    decisions["probability"] = 1.0
    _set_targets(context, batch, index, holder, accounts, guard, limits, targets)


def _blend(
    context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, guard: Guard, limits: Row
) -> None:
    """Set the book's targets to the sum of each policy's weights times its share of capital, within the guardrails.

    A symbol gets an order only when a policy with capital orders it, or when the shares have changed. A policy that
    places no order contributes its current, drifted weight, so that a policy with a small share cannot trigger a
    rebalance of all the capital.

    `portfolio_vol` sizes each policy's weights, and not their sum. Otherwise a policy with a small share would get the
    whole risk whenever the others were flat.
    """
    time_index = int(batch.bars[index]["row"])
    shares = accounts.policies["share"]
    funded = np.flatnonzero(shares)
    orders = accounts.legs["target"][:, funded]
    is_ordered = ~np.isnan(orders).all(axis=1)
    for decisions in batch.decisions[index, funded]:
        if decisions["guard"].any():  # Its orders may be waiting in its ledger, and not among its targets.
            is_ordered |= ~np.isnan(decisions["target"])
    if accounts.statuses["must_decide"][0, BOOK] or (batch.bars["is_rebalance"][index] and not len(funded)):
        is_ordered[:] = True

    # If one policy's own targets reach the book unchanged, the book scales them just as that policy's account does.
    is_passed_on = shares[funded].tolist() == [1] and not np.isnan(orders[is_ordered]).any()
    is_sized = bool(context.simulation.settings.portfolio_vol) and not is_passed_on
    if context.simulation.settings.portfolio_vol and is_passed_on:
        _take_over_overshoot(accounts.ledgers[0, funded[0]], accounts.ledgers[0, BOOK], context.symbols)

    blend = np.zeros(len(orders))
    for policy, order in zip(funded, orders.T, strict=True):
        if not is_ordered.any():
            break
        ledger = accounts.ledgers[0, policy]
        if is_sized:
            order = context.as_targets(time_index, batch.decisions[index, policy]["shown_target"])
        targets = np.where(np.isnan(order), _standing_targets(context, time_index, ledger), order)
        if shares[policy] < 1 and not is_sized:  # Asking for more than `max_gross` must not get it more than its share.
            weights = context.limited_weights(time_index, targets, ledger).weights
            weights = np.where(np.isnan(weights), context.held_weights(time_index, ledger), weights)
            targets = context.as_targets(time_index, weights)
        blend += shares[policy] * targets
    _set_targets(context, batch, index, BOOK, accounts, guard, limits, np.where(is_ordered, blend, np.nan), is_sized)


def _take_over_overshoot(policy_ledger: np.ndarray, book_ledger: np.ndarray, symbols: int) -> None:
    """Make the book correct `portfolio_vol` by this policy's past returns, since its own may be of other policies."""
    of_policy = load_vol_state(policy_ledger, symbols)
    state = load_vol_state(book_ledger, symbols)._replace(surprises=of_policy.surprises, years=of_policy.years)
    store_vol_state(state, book_ledger, symbols)


def _standing_targets(context: Context, time_index: int, ledger: np.ndarray) -> np.ndarray:
    """Return each symbol's target position if no new order is placed: its pending order's, or else its current one."""
    return context.as_targets(time_index, context.kept_weights(time_index, ledger))


def _set_targets(
    context: Context,
    batch: BatchArrays,
    index: int,
    holder: int,
    accounts: Accounts,
    guard: Guard,
    limits: Row,
    targets: np.ndarray,
    is_sized: bool = False,
) -> None:
    """Apply the guardrails to an account's target positions, and store the result to be traded in the next bar.

    `holder` is a deployed policy's index, or `BOOK`. The portfolio's limits act before the guardrails. In the other
    order, cutting one target would enlarge the others, and `max_turnover` would slow an order to go flat.
    `is_sized` says that `portfolio_vol` has scaled the targets already.
    """
    time_index = int(batch.bars[index]["row"])
    ledger = accounts.ledgers[0, holder]
    current = context.as_targets(time_index, context.held_weights(time_index, ledger))
    decisions = batch.decisions[index, holder]
    weights, vol_state = context.limited_weights(time_index, targets, ledger, is_sized)
    scaled = np.where(np.isnan(targets + weights), np.nan, context.as_targets(time_index, weights))
    _limit_targets(scaled, current, batch.stale[index], guard, limits, decisions)
    is_final = is_sized or not np.array_equal(decisions["target"], scaled, equal_nan=True)
    if is_final:
        weights = decisions["target"] * context.weight_per_target(time_index)
    else:
        decisions["target"] = targets  # the step scales them itself, to the last bit as in a backtest
    legs = legs_of(ledger, context.symbols)
    decisions["shown_target"] = weights
    decisions["units"] = legs[:, _UNITS]
    accounts.legs["target"][:, holder] = decisions["target"]
    if is_final and context.simulation.market.limits:  # The step applies no limit to a pending order.
        np.copyto(legs[:, _PENDING_WEIGHT], weights, where=~np.isnan(weights))
        store_vol_state(vol_state, ledger, context.symbols)
        accounts.legs["target"][:, holder] = np.nan


@compiled(_nrt=False)
def _limit_targets(targets: Array, current: Array, stale: Array, account_guard: Guard, limits: Row, out: Array) -> None:
    """Apply the guardrails to each symbol's target, and write the result and the guardrail that acted into `out`."""
    for symbol in range(targets.size):
        target = targets[symbol]
        guard = Guard.NONE
        if account_guard != Guard.NONE or not math.isnan(target):
            target, guard = limit_target(target, current[symbol], stale[symbol], account_guard, limits)
        if guard == Guard.STALE and target == current[symbol] and target != 0.0:
            target = math.nan  # repeating a weight would trade back to it from the next open
        out[symbol].target = target
        out[symbol].guard = guard


@compiled(_nrt=False)
def _observe(
    variant: Variant, market: Market, time_index: int, is_due: bool, ledger: Array, out: Array, weights: Array
) -> None:
    """Write each symbol's observation at this time's close into `out`, and its weight into `weights`."""
    observe_legs(variant, market, time_index, is_due, ledger, out, weights)


STAGES = Stages(fill_portfolio_on_paper, _measure, _decide, _blend)

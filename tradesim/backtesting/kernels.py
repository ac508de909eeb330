"""The Numba-compiled backtest loops, which simulate each bar and record equity, decisions and fills.

There is one loop for single-symbol accounts and one for portfolios. Both write into the same `Buffers`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from tradesim.backtesting.fills import write_fill
from tradesim.compiler.jit import compiled, index, rule
from tradesim.compiler.prefetching import prefetch
from tradesim.engine.ledger import load_account, load_single, store_single
from tradesim.engine.legs import new_leg
from tradesim.engine.observation import Snapshot, decode, observe
from tradesim.engine.portfolio.observation import observe_legs
from tradesim.engine.portfolio.step import LegResult, make_advance
from tradesim.engine.step import advance
from tradesim.engine.types import Array, Leg, Market, Reason, StepResult, Transaction, Variant
from tradesim.policies.actor import TargetPlan
from tradesim.policies.network import act

MAX_EQUITY = 1e290  # Past this, sums and products of money overflow a float.
MAX_FILLS_PER_LEG = 4  # in one step: an overnight event, an order, a stop, and a margin call at the close
PREFETCH_LEGS = 4  # A symbol's bars are asked for this many symbols before its turn.


class Progress(NamedTuple):
    """The fields of the one-row structured array in which a running backtest keeps its counters and flags."""

    fills: int
    unfilled_orders: int
    partial_fills: int
    ended: int  # the step at which the episode ended early, or 0
    shortfall: float  # money that ruin left unpaid
    has_financing: bool
    has_no_action: bool  # whether the loop stopped because the network's scores were not finite


class Buffers(NamedTuple):
    """The output arrays that a running backtest writes: equity, decisions, fills, financing and bookkeeping."""

    equity: Array
    decisions: Array  # only the latest one, in a lean backtest
    fills: Array  # with spare rows at the end; empty if fills are not kept
    financing: Array  # empty if fills are not kept
    reward_terms: Array  # (planes, terms, steps − 1), as the step writes them
    leg_cash: Array  # (legs,) the cash that each of a portfolio's legs has brought in so far
    limits_acted: Array  # (steps − 1,) for a portfolio: the `Limit` bits of each decision
    progress: Array  # (1,) of `Progress`


class Kernels(NamedTuple):
    """The two compiled functions of a backtest: `run` simulates bars, and `observe` builds a policy's observation.

    Each pair is specialised for one kind of account (single-symbol or portfolio) and one set of trading rules.
    """

    run: Any  # steps the account, and returns the step that it has reached
    observe: Any


@rule
def _is_full(buffers: Buffers, legs: int) -> bool:
    """Return whether the array of fills could overflow in the next bar, for an account that holds `legs` symbols."""
    capacity = buffers.fills.size
    return capacity > 0 and buffers.progress[0].fills + MAX_FILLS_PER_LEG * legs > capacity


@rule
def _record_fill(transaction: Transaction, step: int, leg: int, boundary: float, buffers: Buffers) -> None:
    """Count an executed trade and, if this backtest keeps its fills, append it to `buffers.fills`.

    `leg` is the symbol's index in the account. `boundary` is that symbol's equity between closing its old position and
    opening the new one, from which each round trip's profit is later computed.
    """
    progress = buffers.progress[0]
    if buffers.fills.size:
        out = buffers.fills[index(progress.fills)]
        write_fill(transaction, step, leg, out)
        out.boundary = boundary
    progress.fills += 1


@rule
def _record_leg(
    leg: Leg, number: int, step: int, event_step: int, leg_cash: float, starting_cash: float, buffers: Buffers
) -> None:
    """Record one symbol's fills, unfilled orders and financing costs for the bar at `step`.

    `number` is the symbol's index in the account. A fill from before the open, such as a dividend, is dated
    `event_step`. In a portfolio, `leg_cash` and `starting_cash` are added to each fill's `boundary` field, so that it
    holds the starting cash plus this symbol's profit. A single-symbol account passes 0 for both.
    """
    if leg.event.fill.reason != Reason.NONE:
        _record_fill(leg.event, event_step, number, leg.event.boundary + leg_cash + starting_cash, buffers)
    if leg.trade.fill.reason != Reason.NONE:
        _record_fill(leg.trade, step, number, leg.trade.boundary + leg_cash + starting_cash, buffers)
    if leg.exit.fill.reason != Reason.NONE:
        _record_fill(leg.exit, step, number, leg.exit.boundary + leg_cash + starting_cash, buffers)

    progress = buffers.progress[0]
    if leg.trade.fill.unfilled == 1.0:
        progress.unfilled_orders += 1
    elif leg.trade.fill.unfilled > 0.0:
        progress.partial_fills += 1

    if (leg.carry != 0.0 or leg.funding != 0.0) and buffers.financing.size:
        buffers.financing[step, number, 0] = leg.carry
        buffers.financing[step, number, 1] = leg.funding
        progress.has_financing = True


@rule
def _record_close(equity: float, result: StepResult, step: int, buffers: Buffers) -> bool:
    """Store the account's equity at the close of bar `step`, and return whether the backtest ends there.

    It ends if `result` says that the episode terminated, or if equity overflows. Later bars then get the same equity.
    """
    buffers.equity[step] = equity
    ends = result.terminated or not equity < MAX_EQUITY
    if ends:
        buffers.progress[0].ended = step
        buffers.progress[0].shortfall = result.shortfall
        for later in range(step, buffers.equity.size):
            buffers.equity[later] = equity
    return ends


@cache
def symbol_kernels(variant: Variant) -> Kernels:
    """Return the compiled `run` and `observe` functions for backtesting an account that trades one symbol."""

    @compiled(variant, _nrt=False)
    def run_symbol(
        market: Market,
        symbol: int,
        first_row: int,
        start: int,
        stop: int,
        final_step: int,
        plan: TargetPlan,
        scratch: Array,
        memory: Array,
        ledger: Array,
        buffers: Buffers,
    ) -> int:
        """Simulate one symbol's account from bar `start` to before `stop`, and return the index of the bar reached.

        `plan` gives either the target positions or a network that chooses them. The account in `ledger` is updated, and
        the results go into `buffers`. It returns sooner if the episode ends, the array of fills is full, or the network
        gives NaN.
        """
        rules = market.rules[symbol]
        account, position = load_single(ledger, 0)
        step = index(start)
        while step < stop and not _is_full(buffers, 1):
            row = index(first_row + step)
            if plan.targets.size:
                target = plan.targets[index(step - start)]
            else:
                action = act(variant, market, rules, row, account, position, plan.network, scratch, memory)
                if math.isnan(action):
                    buffers.progress[0].has_no_action = True
                    break
                target = decode(market, rules, action)
            buffers.decisions[min(step, len(buffers.decisions) - 1)] = target

            leg = new_leg(index(symbol), row, target, position)
            is_last = step + 1 == final_step
            account, leg, result = advance(variant, market, account, leg, is_last, buffers.reward_terms[:, :, step])
            position = leg.position

            event_step = step + 1
            if leg.event.fill.reason == Reason.SESSION_END:
                # The session's bars stopped early, so the position was sold at the last close. Only now is that known.
                event_step = step
                if leg.event.cash > 0.0:
                    buffers.equity[step] = leg.event.cash
            step = index(step + 1)
            _record_leg(leg, 0, step, event_step, 0.0, 0.0, buffers)
            if _record_close(account.equity, result, step, buffers):
                break
        store_single(account, position, ledger, 0)
        return step

    @compiled(variant, _nrt=False)
    def observe_symbol(market: Market, symbol: int, row: int, ledger: Array, out: Array) -> None:
        """Write into `out` the policy's observation at the close of bar `row`, given the account in `ledger`."""
        account, position = load_single(ledger, 0)
        observe(variant, market, row, Snapshot(account, position, market.rules[symbol], market.bars[row], True), out)

    return Kernels(run_symbol, observe_symbol)


@rule
def _record_portfolio_leg(market: Market, result: LegResult, context: tuple[Buffers, int, int]) -> None:
    """Record one symbol's fills and cash flow in a portfolio's bar. The engine calls this for each symbol in turn."""
    buffers, step, first_time = context
    leg = result.leg
    symbol = index(leg.symbol)
    event_step = step
    if leg.event.fill.reason == Reason.SESSION_END:
        # The session's bars stopped early, so the leg was sold at its last close. Only now is that known, and the
        # other symbols may have had several bars since.
        while event_step > 0 and market.rows[first_time + event_step - 1, symbol] == leg.row:
            event_step -= 1
            buffers.equity[event_step] -= leg.event.fill.fee + leg.event.fill.slippage
    # The engine counts a leg's cash from 0 in each step, and a record counts it from the account's starting cash.
    _record_leg(leg, symbol, step, event_step, buffers.leg_cash[symbol], market.rules[symbol].cash, buffers)
    buffers.leg_cash[symbol] += result.cash
    _prefetch_bars(market, first_time + step, min(symbol + PREFETCH_LEGS, market.rules.size - 1))


@rule
def _prefetch_bars(market: Market, time_index: int, symbol: int) -> None:
    """Ask the CPU for a symbol's bars at this time and the next.

    Each symbol's bars lie in a page of memory of their own. With thousands of symbols, waiting for those pages would
    take as long as the trading.
    """
    row = market.rows[index(time_index), index(symbol)]
    bar = market.bars.ctypes.data + row * market.bars.itemsize
    prefetch(bar)
    prefetch(bar + 2 * market.bars.itemsize - 1)
    if market.volume.size > 1:
        prefetch(market.volume.ctypes.data + (row - 1) * market.volume.itemsize)
    if market.extras.size > 1:
        prefetch(market.extras.ctypes.data + row * market.extras.itemsize)


_advance_portfolio = make_advance(_record_portfolio_leg)


@cache
def portfolio_kernels(variant: Variant) -> Kernels:
    """Return the compiled `run` and `observe` functions for backtesting a portfolio from given target weights."""

    @compiled(variant, _nrt=False)
    def run_portfolio(
        market: Market,
        first_time: int,
        start: int,
        stop: int,
        final_step: int,
        targets: Array,
        ledger: Array,
        buffers: Buffers,
    ) -> int:
        """Simulate a portfolio from bar `start` to before `stop`, and return the index of the bar reached.

        `targets` has a row of weights for each bar. The account in `ledger` is updated, and the results go into
        `buffers`. It returns sooner if the episode ends or the array of fills is full.
        """
        step = index(start)
        while step < stop and not _is_full(buffers, market.rules.size):
            decision = buffers.decisions[min(step, len(buffers.decisions) - 1)]
            decides = False
            for symbol in range(decision.size):
                decision[symbol] = targets[index(step - start), symbol]
                decides |= not math.isnan(decision[symbol])

            is_last = step + 1 == final_step
            terms = buffers.reward_terms[:, :, step]
            context = (buffers, step + 1, first_time)
            result, limits_acted = _advance_portfolio(
                variant, market, first_time + step, decision, decides, is_last, ledger, terms, context
            )
            buffers.limits_acted[step] = limits_acted
            step = index(step + 1)
            if _record_close(load_account(ledger).equity, result, step, buffers):
                break
        return step

    @compiled(variant, _nrt=False)
    def observe_portfolio(
        market: Market, time_index: int, decides: bool, ledger: Array, out: Array, weights: Array
    ) -> None:
        """Write each symbol's observation at this time's close into `out`, and its portfolio weight into `weights`.

        `ledger` holds the account's cash and positions, and `decides` says whether a rebalance is due now.
        """
        observe_legs(variant, market, time_index, decides, ledger, out, weights)

    return Kernels(run_portfolio, observe_portfolio)

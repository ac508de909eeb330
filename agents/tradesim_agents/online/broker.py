"""The paper brokers, which simulate the fills that take an account to its target positions.

Each deployed policy trades a notional account of its own, and the book holds the capital. All of them are simulated.
A real account follows the book afterwards, as `live` describes.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from tradesim.backtesting import FILL_DTYPE, write_fill
from tradesim.compiler import compiled, rule
from tradesim.engine import (
    TERMS,
    Leg,
    LegResult,
    Market,
    Reason,
    StepResult,
    Transaction,
    Variant,
    advance,
    load_account,
    load_position,
    make_advance,
    new_leg,
    record_type,
    store_single,
    sum_rewards,
    total_costs,
)
from tradesim_agents.online.types import Array, Row

# A leg's fills in one bar, in order: an overnight event such as a dividend, the order, and a forced exit.
EVENT, TRADE, EXIT = range(3)
FILLS_PER_LEG = 3
TERM_PLANES = 2  # the engine writes each reward term in two parts


class NewBar(NamedTuple):
    """The time and indices of a newly arrived price bar, which tell the trading loop what to trade next.

    It holds no prices. For a portfolio it stands for all the symbols' bars at one timestamp.
    """

    time: int  # in nanoseconds
    row: int  # in the panel, or for a portfolio the time index
    symbol: int  # in the panel; 0 for a portfolio
    account: int  # in the loop's state
    completes_time: int  # 1 if no other account's bar can come for this time
    is_latest: int  # 1 for the account's last bar in its batch
    is_rebalance: int  # 1 if a portfolio's schedule lets a decision at its close count
    cash_return: float  # the log return of cash since the bar before
    draw: float  # uniform from 0 to 1, for the explorer


class AccountResult(NamedTuple):
    """An account's outcome in one bar: its reward, whether it was closed down, and any debt that ruin left unpaid."""

    ended: int  # 1 if ruin or `max_drawdown` ended the account
    shortfall: float  # the money that ruin left unpaid
    limits_acted: int  # in a portfolio: the `Limit` bits of the limits that changed the bar's orders
    reward: float
    final_reward: float  # for an account's latest bar: the reward if the episode ended there, as a backtest's does


class LegCosts(NamedTuple):
    """The costs that an account paid on one symbol in one bar, and the fraction of its order that went unfilled."""

    cost: float  # money: fees, slippage, carry and funding
    carry: float  # money paid before the order, for borrowing
    funding: float  # money paid after the order
    unfilled: float  # the share of the order
    # If a session's bars stopped early, the position was sold at the close before. This is then the equity at that
    # close, for an account of one symbol. It is NaN for a portfolio, whose equity falls by the sale's costs.
    restated_equity: float


class Statement(NamedTuple):
    """One account's fills, costs and reward in one bar, as zeroed arrays that a broker function fills in."""

    account: Array  # (1,) AccountResult
    legs: Array  # (legs,) LegCosts
    fills: Array  # (legs, FILLS_PER_LEG) of `FILL_DTYPE`, with the reason NONE where there was none
    reward_terms: Array  # (TERM_PLANES, terms, 1). Afterwards the first plane has the weighted terms

    @classmethod
    def blank(cls, legs: int, shape: tuple[int, ...] = ()) -> Self:
        """Return a zeroed statement for an account of `legs` symbols. `shape` adds leading axes to every array."""
        return cls(
            np.zeros((*shape, 1), record_type(AccountResult)),
            np.zeros((*shape, legs), record_type(LegCosts)),
            np.zeros((*shape, legs, FILLS_PER_LEG), FILL_DTYPE),
            np.zeros((*shape, TERM_PLANES, len(TERMS), 1)),
        )


@rule
def statement_at(statements: Statement, bar: int, holder: int) -> Statement:
    """Return a view of one account's statement for one bar, out of a batch's statements.

    `holder` selects the account: it is a deployed policy's index, or `BOOK` for the account with the capital.
    """
    return Statement(
        statements.account[bar, holder],
        statements.legs[bar, holder],
        statements.fills[bar, holder],
        statements.reward_terms[bar, holder],
    )


@compiled(_nrt=False)
def fill_symbol_on_paper(
    variant: Variant, market: Market, bar: Row, legs: Array, ledger: Array, statement: Statement
) -> None:
    """Simulate trading one symbol to its target position over one bar, with the fills that a backtest would make.

    The target is in `legs[0]`. The cash and position in `ledger` are updated, and the bar's fills, costs and reward are
    written to `statement`.
    """
    before = load_account(ledger)
    decided = new_leg(bar.symbol, bar.row - 1, legs[0].target, load_position(ledger, 0))
    # The latest bar is first simulated as if it ended the episode. Only the reward of that trial is kept.
    for is_last in range(bar.is_latest, -1, -1):
        account, leg, result = advance(variant, market, before, decided, is_last == 1, statement.reward_terms[:, :, 0])
        _report_account(market, result, is_last == 1, statement)
        if not is_last:
            store_single(account, leg.position, ledger[None, :], 0)
            _report_leg(leg, 0, 0.0, 0.0, statement)
            statement.legs[0].restated_equity = leg.event.cash if leg.event.cash > 0.0 else before.equity


def fill_portfolio_on_paper(
    variant: Variant, market: Market, bar: Row, legs: Array, ledger: Array, statement: Statement
) -> None:
    """Simulate trading a portfolio to its target positions over one bar, with the fills that a backtest would make.

    The targets are in `legs`, one row per symbol. The cash and positions in `ledger` are updated, and the bar's fills,
    costs and reward are written to `statement`.
    """
    if bar["is_latest"]:  # it is first tried as the episode's last, on copies of all but the account's result
        trial = Statement.blank(len(legs))._replace(account=statement.account)
        _step_portfolio(variant, market, bar["row"], True, legs.copy(), ledger.copy(), trial)
    _step_portfolio(variant, market, bar["row"], False, legs, ledger, statement)
    statement.legs["restated_equity"] = math.nan


@rule
def _report_portfolio_leg(market: Market, result: LegResult, context: tuple[Array, Statement]) -> None:
    """Write one symbol's fills and costs in a portfolio's bar into the statement, and update the symbol's cash total.

    The engine calls this for each symbol in turn. `context` is the symbols' `LegStatus` records and the statement.
    """
    legs, statement = context
    symbol = result.leg.symbol
    # The engine counts a leg's cash from 0 in each step, and a record counts it from the account's starting cash.
    _report_leg(result.leg, symbol, legs[symbol].cash, market.rules[symbol].cash, statement)
    legs[symbol].cash += result.cash


_advance_portfolio = make_advance(_report_portfolio_leg)


@compiled(_nrt=False)
def _step_portfolio(
    variant: Variant, market: Market, time_index: int, is_last: bool, legs: Array, ledger: Array, statement: Statement
) -> None:
    """Simulate a portfolio over the bar at `time_index`, updating `ledger` and filling in `statement`."""
    terms = statement.reward_terms[:, :, 0]
    context = (legs, statement)
    decides = False
    for target in legs.target:
        decides |= not math.isnan(target)
    result, limits_acted = _advance_portfolio(
        variant, market, time_index - 1, legs.target, decides, is_last, ledger, terms, context
    )
    statement.account[0].limits_acted = limits_acted
    _report_account(market, result, is_last, statement)


@rule
def _report_account(market: Market, result: StepResult, is_last: bool, statement: Statement) -> None:
    """Write a bar's reward, whether the account was closed down, and any unpaid debt into the statement.

    With `is_last`, the bar was simulated as if it ended the episode, and the reward goes into `final_reward` instead.
    """
    rewards = statement.account.final_reward if is_last else statement.account.reward
    sum_rewards(market, statement.reward_terms, 0, 1, rewards)
    statement.account[0].ended = result.terminated
    statement.account[0].shortfall = result.shortfall


@rule
def _report_leg(leg: Leg, number: int, leg_cash: float, starting_cash: float, statement: Statement) -> None:
    """Add the fills and costs of one symbol's position (`leg`) in one bar to row `number` of the statement.

    Fills record cash and equity, which a portfolio's simulation counts from 0 in every bar. To make them running
    totals, the symbol's earlier cash flows (`leg_cash`) and the account's `starting_cash` are added.
    """
    fills = statement.fills[number]
    _report_fill(leg.event, leg_cash, starting_cash, fills[EVENT])
    _report_fill(leg.trade, leg_cash, starting_cash, fills[TRADE])
    _report_fill(leg.exit, leg_cash, starting_cash, fills[EXIT])
    costs = statement.legs[number]
    costs.cost += total_costs(leg)
    costs.carry += leg.carry
    costs.funding += leg.funding
    costs.unfilled += leg.trade.fill.unfilled


@rule
def _report_fill(transaction: Transaction, leg_cash: float, starting_cash: float, out: Row) -> None:
    if transaction.fill.reason != Reason.NONE:
        write_fill(transaction, 0, 0, out)
        out.boundary = transaction.boundary + leg_cash + starting_cash

"""The one loop that trades a batch of bars, for an account per symbol or for a portfolio.

It is plain Python that Numba can also compile. With an account per symbol, the whole loop is compiled. For a
portfolio, whose policies decide in Python, the loop runs uncompiled.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tradesim.backtesting import RUIN_FLOOR, AccountSpan
from tradesim.compiler import compiled, rule
from tradesim.engine import load_account, open_ledger, opening_account
from tradesim.market import FeedFaults, Layout, Period
from tradesim.policies import Policy
from tradesim_agents.online.broker import Statement, statement_at
from tradesim_agents.online.guardrails import check_account, track_day
from tradesim_agents.online.history import History, NewBars, Open
from tradesim_agents.online.own_code import OwnCode
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.trading.batch import Batch, BatchArrays
from tradesim_agents.online.trading.canary_metrics import finish_time
from tradesim_agents.online.types import BOOK, HOLDERS, Accounts, Role, Row


class Stages(NamedTuple):
    """The trading loop's steps that differ between an account per symbol and a portfolio, as four functions.

    They simulate fills, measure volatility, get each policy's target positions, and blend those into the targets that
    go to the broker. All but `paper_broker` start with the arguments `(context, batch, index, holder, accounts)`.
    `index` is the bar's place in the batch. `holder` is a deployed policy's index, or `BOOK` for the account that holds
    the money. Each kind of account defines its own `context`, which must have the simulator's compile options as
    `variant`, and `markets` with a `Market` for each value of `holder`.
    """

    paper_broker: Callable[..., None]  # trades an account to its targets over a bar, and fills in a `Statement`
    measure: Callable[..., None]  # notes the volatility unit after a bar; it also takes the equity before
    decide: Callable[..., None]  # sets a policy's targets; it also takes the account's guardrail, and the limits
    blend: Callable[..., None]  # sets the book's targets from the policies'; it takes the same


def make_trading_loop(stages: Stages) -> Callable[[Any, BatchArrays, int, Accounts, Row], int]:
    """Return a function that trades a batch of bars, in which the book holds a blend of the deployed policies.

    Each policy also trades a notional account of its own, with simulated fills. `stages` has the functions that are
    specific to an account per symbol, or to a portfolio.
    """
    paper_broker, measure, decide, blend = stages

    def trade(context: Any, batch: BatchArrays, start: int, accounts: Accounts, limits: Row) -> int:
        """Trade the batch from bar `start`, and return the bar index to resume at, or the batch's length if done.

        Trading pauses early if a deployed policy breaches one of the `limits`, or a scheduled review is due. The pause
        comes after a bar's fills and before the decisions at its close, so a policy that is then withdrawn does not
        decide at that close.
        """
        clock = accounts.clock[0]
        for index in range(start, batch.bars.size):
            bar = batch.bars[index]
            statuses = accounts.statuses[bar.account]
            if bar.time > clock.time:
                if clock.is_open and finish_time(accounts, limits):
                    return index
                clock.time = bar.time
                clock.is_open = 1

            # Carry out the targets of the close before, unless that was done before a review.
            for holder in range(HOLDERS):
                status = statuses[holder]
                if not status.started or status.ended or status.time == bar.time:
                    continue
                market = context.markets[holder]
                legs = accounts.legs[bar.account : bar.account + batch.stale.shape[1], holder]
                ledger = accounts.ledgers[bar.account, holder]
                statement = statement_at(batch.statements, index, holder)
                equity_before = load_account(ledger).equity
                paper_broker(context.variant, market, bar, legs, ledger, statement)
                _record_statement(statement, batch, index, holder, accounts, equity_before)
                measure(context, batch, index, holder, accounts, equity_before)
            if not statuses[BOOK].started:
                _open_account(context.markets[BOOK].rules[bar.symbol].cash, bar, BOOK, accounts)
            if bar.completes_time and clock.is_open and finish_time(accounts, limits):
                return index

            # Each policy decides, and then the book, which is the last holder.
            for holder in range(HOLDERS):
                status = statuses[holder]
                if holder != BOOK and accounts.policies[holder].role == Role.VACANT:
                    continue
                if not status.started:
                    _open_account(load_account(accounts.ledgers[bar.account, BOOK]).equity, bar, holder, accounts)
                equity = _begin_decision(batch, index, holder, accounts)
                guard = check_account(status, equity, limits)
                if holder == BOOK:
                    blend(context, batch, index, holder, accounts, guard, limits)
                else:
                    decide(context, batch, index, holder, accounts, guard, limits)
                status.must_decide = status.halted  # so that a portfolio goes back in when its halt is over
        return batch.bars.size

    return trade


@rule
def _open_account(equity: float, bar: Row, holder: int, accounts: Accounts) -> None:
    """Open the account of a deployed policy or the book (`holder`) at this bar's close, with `equity` in cash."""
    status = accounts.statuses[bar.account, holder]
    status.started = 1
    status.ended = equity <= 0.0
    status.time = bar.time
    status.must_decide = 1
    status.day_equity = equity
    track_day(status, bar.time, equity)
    open_ledger(opening_account(equity), accounts.ledgers[bar.account, holder])


# The two functions below are compiled even where the loop is not, since Python is slow to read a record's fields.


@compiled(_nrt=False)
def _record_statement(
    statement: Statement, batch: BatchArrays, index: int, holder: int, accounts: Accounts, equity_before: float
) -> None:
    """Record one account's log return and costs over bar `index` of the batch, from the broker's statement.

    `holder` selects the account: a deployed policy's index, or `BOOK` for the account that holds the money. The
    figures go into the account's running status, which the risk limits and rollback checks read. The return also goes
    into the batch, which is later saved to the database.
    """
    bar = batch.bars[index]
    status = accounts.statuses[bar.account, holder]
    result = statement.account[0]
    equity = load_account(accounts.ledgers[bar.account, holder]).equity
    log_return = math.log(max(equity / equity_before, RUIN_FLOOR)) - bar.cash_return

    entry = batch.entries[index, holder]
    entry.settled = 1
    entry.decided_at = status.time
    entry.log_return = log_return
    if holder != BOOK and accounts.policies[holder].role == Role.PRODUCTION:
        batch.entries[index, BOOK].earned = log_return

    track_day(status, bar.time, equity_before)
    status.time = bar.time
    status.ended = result.ended
    status.final_reward = 0.0 if result.ended else result.final_reward
    status.log_return += log_return
    status.cost += statement.legs["cost"].sum() / equity_before


@compiled(_nrt=False)
def _begin_decision(batch: BatchArrays, index: int, holder: int, accounts: Accounts) -> float:
    """Start the record of one account's decision at bar `index` of the batch, and return its closing equity.

    The record gets that equity and, for a policy, its version, its role (such as production or canary) and its share of
    the money. `holder` is a deployed policy's index, or `BOOK` for the account that holds the money.
    """
    entry = batch.entries[index, holder]
    entry.decided = 1
    entry.equity = load_account(accounts.ledgers[batch.bars[index].account, holder]).equity
    if holder != BOOK:
        policy = accounts.policies[holder]
        entry.version = policy.version
        entry.role = policy.role
        entry.share = policy.share
    return entry.equity


class Delivery(NamedTuple):
    """Newly arrived bars to save in one database transaction, and the batch of bars, if any, that can now be traded."""

    stored: dict[str, range]  # each symbol's rows of the history that are not yet in the journal
    batch: Batch | None  # None if there is nothing to decide yet


class NextPosition(NamedTuple):
    """What the book will hold of one symbol once its latest decision has been carried out."""

    units: float  # not adjusted for dividends and splits
    trades: bool  # whether it takes an order to get there
    equity: float  # of the account that holds the symbol, before the costs of trading

    @classmethod
    def after(cls, statement: Statement, leg: int, units: float, equity: float) -> "NextPosition":
        """Return the position in one of an account's symbols, from the statement and the equity after a trial bar."""
        fills = statement.fills
        costs = fills["fee"].sum() + fills["slippage"].sum()
        return cls(float(units), bool(fills["units"][leg].any()), float(equity + costs))


class Trading(ABC):
    """Base class that groups new bars into batches and trades them, with an account per symbol or as a portfolio.

    `open_ended` says that more bars may follow the ones given. `code` has the user's own functions.
    """

    def __init__(
        self,
        history: History,
        state: LoopState,
        settings: OnlineSettings,
        faults: FeedFaults,
        open_ended: bool,
        code: OwnCode,
    ) -> None:
        self.history = history
        self.state = state
        self.settings = settings
        self.market = settings.market()
        self.faults = faults
        self.open_ended = open_ended
        self.code = code

    @property
    def gate_scale(self) -> float:
        """Return the factor, at most 1, that scales the loss and cost limits at which a deployed policy is withdrawn.

        It is below 1 if the `guard.max_position` setting caps positions below the largest that a policy can ask for.
        """
        return 1.0

    @abstractmethod
    def deliveries(self, new_bars: NewBars) -> Iterator[Delivery]:
        """Add newly arrived bars to the in-memory history, and yield them in batches to be saved and traded.

        The caller must trade each batch before it takes the next.
        """

    @abstractmethod
    def run(self, batch: Batch, start: int, policies: Sequence[Policy | None], limits: Row) -> int:
        """Trade the batch from bar `start`, and return the bar index to resume at, or the batch's length if done.

        Trading pauses early if one of the deployed `policies` breaches a loss or cost limit in `limits`, or if a
        scheduled review of the policies is due.
        """

    @abstractmethod
    def preview(self, time_ns: int, opens: Mapping[str, Open]) -> dict[str, NextPosition]:
        """Return what the book would hold of these symbols if their next bars, stamped `time_ns`, opened like this.

        The engine's own step is run on a copy of the book, so every rule of sizing and every limit applies. The book
        must have decided on the latest bar of each of the symbols.
        """

    @abstractmethod
    def traded_spans(self, periods: dict[str, Period], layout: Layout | None) -> list[AccountSpan]:
        """Return the range of bars that each account has paper-traded, in a form that can be backtested again.

        `periods` gives the times of each symbol's first and last decision. Each range comes with a simulation that
        observes the features in `layout`. An account with fewer than two bars is left out.
        """

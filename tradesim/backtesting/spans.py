"""Describes the range of bars that an account trades, hiding how single-symbol and portfolio accounts index them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import numpy as np

from tradesim.backtesting.blocks import ColumnReader
from tradesim.backtesting.legs import AccountArrays, LegRecord, LegSpan, PortfolioLegRecord
from tradesim.engine.broker_terms import earns_interest
from tradesim.engine.legs import keeps_segment
from tradesim.engine.portfolio.weights import is_due
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Reason
from tradesim.market.periods import Period


class AccountSpan(ABC):
    """An unbroken run of bars that one account trades. A step is an index into that run."""

    LEG_RECORD: ClassVar[type[LegRecord]]

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        """Describe an account that trades `symbol` over these `rows` of the price panel.

        For a portfolio, `symbol` is 0 and `rows` are indices into the calendar that its symbols share.
        """
        self.simulation = simulation
        self.symbol = symbol
        self.rows = rows
        self.rules = simulation.market.rules[symbol]

    def under(self, simulation: Simulation) -> Self:
        """Return a span of the same bars in another simulation of the same prices, such as one with other costs."""
        return type(self)(simulation, self.symbol, self.rows)

    def part(self, start: int | None = None, stop: int | None = None) -> Self:
        """Return a span of only the bars `[start:stop]` of this one, indexed as in a Python slice."""
        return type(self)(self.simulation, self.symbol, self.rows[start:stop])

    @property
    def period(self) -> Period:
        """The period from the first bar's time to the last's."""
        times = self.times
        return Period(int(times[0]), int(times[-1]), self.zone)

    @property
    def leg_count(self) -> int:
        """The number of symbols that the account can hold."""
        return len(self.multipliers)

    @property
    def earns_interest(self) -> bool:
        """Whether cash earns a risk-free rate."""
        return earns_interest(self.simulation.panel, self.simulation.settings)

    def discounted(self, equity: np.ndarray, ended: int) -> np.ndarray:
        """Return an equity curve divided by the growth of cash at the risk-free rate.

        `ended` is the step at which the account stopped early, and so stopped earning, or 0 if it did not.
        """
        if not self.earns_interest:
            return equity
        growth = np.r_[1, 1 + self._interest_rates()[self.rows.start + 1 : self.rows.stop]]
        if ended:
            growth[ended + 1 :] = 1
        return equity / growth.cumprod()

    def excess_equity(self, equity: np.ndarray, ended: int, has_traded: bool) -> np.ndarray:
        """Return an equity curve divided by the growth of cash at the risk-free rate.

        It is exactly flat for an account that never traded. `ended` is the index of the bar at which the account
        stopped early, and so stopped earning interest, or 0 if it did not.
        """
        if self.earns_interest and not has_traded:
            return np.full(len(self.rows), self.rules.cash)
        return self.discounted(equity, ended)

    @property
    @abstractmethod
    def times(self) -> np.ndarray:
        """The timestamp of each bar in this span, in nanoseconds since 1970 UTC."""

    @property
    @abstractmethod
    def zone(self) -> str | None:
        """The time zone in which the bars' times are shown."""

    @property
    @abstractmethod
    def multipliers(self) -> np.ndarray:
        """The contract multiplier of each symbol in the account."""

    @property
    @abstractmethod
    def decision_shape(self) -> tuple[int, ...]:
        """The shape of one step's decision, which is a single target or a weight for each symbol."""

    @abstractmethod
    def closes(self) -> np.ndarray:
        """Return each symbol's latest close, as (bars, symbols). It is meaningless while a symbol is unlisted."""

    @abstractmethod
    def due(self, elapsed: int = 0) -> np.ndarray:
        """Return a boolean mask of the bars at which the account may rebalance: every bar, unless it is a portfolio.

        `elapsed` is the number of bars that the rebalance schedule had already run before this span's first bar.
        """

    @abstractmethod
    def steps_in(self, period: Period) -> range:
        """Return the indices, counted from this span's first bar, of the bars that lie in the period."""

    @abstractmethod
    def describe(self, step: int) -> str:
        """Return a phrase that identifies the bar at index `step` by its time, for use in a message."""

    @abstractmethod
    def leg_spans(self) -> Iterator[LegSpan]:
        """Yield a `LegSpan`, with the indices of its bars, for each symbol that has any bars in this span."""

    @abstractmethod
    def leg_records(self, account: AccountArrays) -> Iterator[LegRecord]:
        """Yield a per-symbol view of the account's arrays, for each symbol with at least two bars in this span."""

    @abstractmethod
    def is_constant(self, decisions: np.ndarray, read_fills: Callable[[], np.ndarray]) -> bool:
        """Return whether these decisions and fills show a policy that never changed its first target."""

    @abstractmethod
    def _interest_rates(self) -> np.ndarray:
        """Return the per-bar interest rate on cash for the whole simulation. Index it by `self.rows` for this span."""


class SymbolSpan(AccountSpan):
    """Consecutive bars of one symbol, which has an account to itself."""

    LEG_RECORD = LegRecord

    @property
    def times(self) -> np.ndarray:
        return self.simulation.panel.times[self.rows.start : self.rows.stop]

    @property
    def zone(self) -> str | None:
        return self.simulation.panel.zones[self.symbol]

    @property
    def multipliers(self) -> np.ndarray:
        return np.array([self.rules["multiplier"]])

    @property
    def decision_shape(self) -> tuple[int, ...]:
        return ()

    def closes(self) -> np.ndarray:
        return self.simulation.closes[self.rows.start : self.rows.stop, None]

    def due(self, elapsed: int = 0) -> np.ndarray:
        return np.broadcast_to(True, len(self.rows))

    def steps_in(self, period: Period) -> range:
        rows = self.simulation.panel.rows(self.symbol, period)
        first = self.rows.start
        return range(max(rows.start - first, 0), min(rows.stop, self.rows.stop) - first)

    def describe(self, step: int) -> str:
        return self.simulation.panel.describe_row(self.rows[step])

    def leg_spans(self) -> Iterator[LegSpan]:
        yield LegSpan(0, self.symbol, self.rows, slice(None))

    def leg_records(self, account: AccountArrays) -> Iterator[LegRecord]:
        return (LegRecord(self.simulation, span, account) for span in self.leg_spans())

    def is_constant(self, decisions: np.ndarray, read_fills: Callable[[], np.ndarray]) -> bool:
        """Return whether the policy held its first target throughout, as buy-and-hold does.

        Trades that only resize the position to stay at that target do not count as changes.
        """
        settings = self.simulation.settings
        fills = read_fills()
        segment_starts = np.flatnonzero(~keeps_segment(fills["reason"]))
        if settings.has_hours or settings.max_volume_share:  # Under these, one decision may take many orders.
            reasons = set(fills["reason"][segment_starts])
            return not np.ptp(decisions) and reasons <= {Reason.ORDER, Reason.SESSION_END}
        return len(segment_starts) <= 1 and all(decisions[0] == fills["target"][segment_starts])

    def _interest_rates(self) -> np.ndarray:
        return self.simulation.market.extras["interest"]


class PortfolioSpan(AccountSpan):
    """The consecutive times that a portfolio trades, on the calendar that all the panel's symbols share."""

    LEG_RECORD = PortfolioLegRecord

    @property
    def times(self) -> np.ndarray:
        return self.simulation.panel.calendar.times[self.rows.start : self.rows.stop]

    @property
    def zone(self) -> str | None:
        return self.simulation.panel.zone

    @property
    def multipliers(self) -> np.ndarray:
        return self.simulation.market.rules["multiplier"].copy()

    @property
    def decision_shape(self) -> tuple[int, ...]:
        return (self.leg_count,)

    @property
    def latest_rows(self) -> np.ndarray:
        """The price table's row for each symbol's most recent bar at each time, as (times, symbols).

        It is −1 while the symbol cannot be held.
        """
        return self.simulation.market.rows[self.rows.start : self.rows.stop]

    def closes(self) -> np.ndarray:
        return self.simulation.closes.take(self.latest_rows.T).T  # It is quicker to read one symbol at a time.

    def due(self, elapsed: int = 0) -> np.ndarray:
        scheduled = self.simulation.market.calendar["scheduled"][self.rows.start : self.rows.stop]
        return is_due(self.rules, elapsed + np.arange(len(self.rows)), scheduled)

    def steps_in(self, period: Period) -> range:
        return range(self.times.searchsorted(period.start), self.times.searchsorted(period.end, "right"))

    def describe(self, step: int) -> str:
        return self.simulation.panel.describe_time(self.rows[step])

    def leg_spans(self) -> Iterator[LegSpan]:
        time_indices = self.simulation.panel.calendar.time_indices
        first_rows = np.maximum(self.latest_rows[0], self.simulation.ready)  # One that lists later does so when ready.
        last_rows = self.latest_rows.max(axis=0)
        for symbol, (first, last) in enumerate(zip(first_rows.tolist(), last_rows.tolist(), strict=True)):
            rows = range(first, last + 1)
            if len(rows) == len(self.rows):  # It has a bar at every time.
                yield LegSpan(symbol, symbol, rows, slice(None))
            elif rows:
                # The symbol's first bar may be from before the span begins.
                steps = np.maximum(time_indices[first : last + 1] - self.rows.start, 0)
                yield LegSpan(symbol, symbol, rows, steps)

    def leg_records(self, account: AccountArrays) -> Iterator[LegRecord]:
        leg_count = self.leg_count
        fills = account.fills
        legs = fills["leg"].astype(np.min_scalar_type(leg_count))  # NumPy sorts small integers in linear time.
        if (legs[1:] < legs[:-1]).any():
            fills = fills.take(np.argsort(legs, kind="stable"))
            legs.sort(kind="stable")
        bounds = legs.searchsorted(np.arange(leg_count + 1, dtype=legs.dtype))
        decisions = ColumnReader(account.decisions)
        for span in self.leg_spans():
            if len(span.rows) > 1:
                own_fills = fills[bounds[span.leg] : bounds[span.leg + 1]]
                yield PortfolioLegRecord(self.simulation, span, account, own_fills, decisions)

    def is_constant(self, decisions: np.ndarray, read_fills: Callable[[], np.ndarray]) -> bool:
        """Return whether each symbol was asked for the same weight at every rebalance."""
        return not (np.fmax.reduce(decisions) > np.fmin.reduce(decisions)).any()

    def _interest_rates(self) -> np.ndarray:
        return self.simulation.market.calendar["interest"]


def account_span(simulation: Simulation, symbol: int, rows: range) -> AccountSpan:
    """Return an object that describes the consecutive bars which one account trades in a backtest.

    For a single-symbol account, `rows` are that symbol's rows of the price table. For a portfolio, `symbol` is 0 and
    `rows` are indices into the calendar that its symbols share.
    """
    kind = PortfolioSpan if simulation.settings.portfolio else SymbolSpan
    return kind(simulation, symbol, rows)


def account_spans(simulation: Simulation, usable: dict[int, range]) -> list[AccountSpan]:
    """Return the bars that each account trades, given each symbol's `usable` rows.

    There is one `AccountSpan` per symbol, or a single one for a portfolio.
    """
    return [account_span(simulation, symbol, rows) for symbol, rows in simulation.accounts(usable).items()]

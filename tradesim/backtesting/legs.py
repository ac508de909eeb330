"""Per-symbol views of a backtest's record. A leg is one symbol's position, fills and profit within an account."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tradesim.backtesting.blocks import ColumnReader
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Reason


class LegSpan(NamedTuple):
    """The indices of one symbol's bars, both as rows of the price panel and as steps of its account's backtest."""

    leg: int  # its place among the account's legs
    symbol: int
    rows: range  # of the panel
    steps: np.ndarray | slice  # selects the account's step for each of those rows


class AccountArrays(NamedTuple):
    """An account's equity, decisions, fills and financing arrays, from which per-symbol records are derived."""

    equity: np.ndarray
    decisions: np.ndarray
    fills: np.ndarray
    financing: np.ndarray | None


class LegRecord:
    """The fills, equity and positions of one symbol (a leg) in a backtest where it has its own account.

    Arrays have a value for each of the symbol's own bars, and a fill's `step` indexes those bars. The subclass
    `PortfolioLegRecord` is for a symbol in a portfolio.
    """

    EQUITY_FLOOR = 0.0  # Ruin ends the account, so no trade loses more than the equity behind it.

    def __init__(self, simulation: Simulation, span: LegSpan, account: AccountArrays) -> None:
        self.simulation = simulation
        self.symbol = span.symbol
        self.rows = span.rows
        self.steps: np.ndarray | slice = span.steps
        self.rules = simulation.market.rules[span.symbol]
        self._leg = span.leg
        self._account = account

    @property
    def times(self) -> np.ndarray:
        """The time of each bar, in nanoseconds."""
        return self.simulation.panel.times[self.rows.start : self.rows.stop]

    @property
    def bars(self) -> np.ndarray:
        """The symbol's `Bar` records, with prices adjusted for splits and dividends, as the simulator trades them."""
        return self.simulation.market.bars[self.rows.start : self.rows.stop]

    @property
    def closes(self) -> np.ndarray:
        """The close of each of `bars`."""
        return self.simulation.closes[self.rows.start : self.rows.stop]

    @property
    def name(self) -> str:
        """The name of the symbol that this leg trades."""
        return self.simulation.panel.symbols[self.symbol]

    @cached_property
    def fills(self) -> np.ndarray:
        """The symbol's fills in time order, as a structured NumPy array with one row per fill."""
        return self._account.fills

    @property
    def orders(self) -> np.ndarray:
        """The fills that carried out a decision, as opposed to stops, dividends and automatic resizing."""
        fills = self.fills
        return fills.compress((fills["reason"] == Reason.ORDER) & (fills["units"] != 0))

    @cached_property
    def equity(self) -> np.ndarray:
        """The starting cash plus this symbol's profit, at each close."""
        return self._account.equity

    @property
    def decisions(self) -> np.ndarray:
        """The target position that the policy asked for at each bar's close, except the backtest's last."""
        return self._account.decisions

    @property
    def has_financing(self) -> bool:
        """Whether the account paid any borrowing or funding costs."""
        return self._account.financing is not None

    @property
    def financing(self) -> np.ndarray:
        """The borrowing and funding costs paid before and after each bar's order, with the shape (bars, 2)."""
        if self._account.financing is None:
            return np.zeros((len(self.rows), 2))
        return self._account.financing[self.steps, self._leg]

    @cached_property
    def held(self) -> np.ndarray:
        """The number of units held at each close, adjusted for splits and dividends."""
        return self._at_each_close(self.fills["held"])

    @property
    def positions(self) -> np.ndarray:
        """The target position in force at each bar's close: that of the latest fill, or 0 before the first fill."""
        return self._at_each_close(self.fills["target"])

    def price_factors(self, steps: np.ndarray | None = None) -> np.ndarray:
        """Return the ratio of adjusted to unadjusted price at the bars in `steps`, or by default at every bar."""
        if steps is None:
            steps = np.arange(len(self.rows))
        return self.simulation.price_factors(self.symbol, self.rows.start + steps)

    def equity_at_risk(self, opening_fills: np.ndarray) -> np.ndarray:
        """Return the account's equity at each trade's opening fill, which is the denominator of that trade's return."""
        return opening_fills["boundary"]

    def rewards_from(self, account_rewards: np.ndarray) -> np.ndarray:
        """Return this symbol's reward for each decision: the account's rewards, since it trades no other symbol."""
        return account_rewards

    def _at_each_close(self, values_after_fills: np.ndarray) -> np.ndarray:
        """Forward-fill a value given for each fill to every bar's close. Bars before the first fill get 0."""
        changes = np.concatenate([[0], self.fills["step"], [len(self.rows)]])
        return np.concatenate([[0.0], values_after_fills]).repeat(changes[1:] - changes[:-1])


class PortfolioLegRecord(LegRecord):
    """The fills, profit and weights of one symbol (a leg) in a portfolio's backtest, indexed by its own bars."""

    EQUITY_FLOOR = -np.inf  # The other legs can pay for a loss of any size.

    def __init__(
        self, simulation: Simulation, span: LegSpan, account: AccountArrays, fills: np.ndarray, decisions: ColumnReader
    ) -> None:
        """Build one symbol's view of a portfolio's record, from its own fills and a reader of all the decisions."""
        super().__init__(simulation, span, account)
        self._own_fills = fills
        self._all_decisions = decisions

    @cached_property
    def fills(self) -> np.ndarray:
        """The symbol's fills in time order. A fill made while the symbol had no bar is dated to its previous bar."""
        if isinstance(self.steps, slice):  # The symbol has a bar at every step.
            return self._own_fills
        fills = self._own_fills.copy()
        fills["step"] = np.searchsorted(self.steps, fills["step"], "right") - 1
        return fills

    @property
    def orders(self) -> np.ndarray:
        """The fills that the policy ordered, including rebalancing resizes, but not stops or other forced exits."""
        reasons = self.fills["reason"]
        is_order = (reasons == Reason.ORDER.value) | (reasons == Reason.RESIZE.value)
        return self.fills if is_order.all() else self.fills.compress(is_order)

    @cached_property
    def equity(self) -> np.ndarray:
        """The account's starting cash plus this symbol's profit, at each close."""
        fills = self.fills
        bought = fills["held"].copy()
        bought[1:] -= fills["held"][:-1]
        spent = bought * fills["price"] * self.rules["multiplier"] + fills["fee"]
        spent += fills["slippage"] * (fills["reason"] == Reason.ROLL)  # Any other fill has it in the price.
        paid = np.bincount(fills["step"], spent, len(self.rows))
        if self.has_financing:
            paid = paid + self.financing.sum(axis=1)
        return self.rules["cash"] - paid.cumsum() + self._values()

    @property
    def decisions(self) -> np.ndarray:
        """The latest weight that the policy had asked for, at each close but the last. It is 0 before the first."""
        asked = self._all_decisions[self._leg].copy()
        is_blank = np.isnan(asked)
        if is_blank.any():
            asked[is_blank] = 0.0
            asked = asked[np.maximum.accumulate(np.arange(len(asked)) * ~is_blank)]
        return asked if isinstance(self.steps, slice) else asked[self.steps[:-1]]

    @property
    def positions(self) -> np.ndarray:
        """The position's value over the account's equity, at each close."""
        equity = self._account.equity[self.steps]
        return np.divide(self._values(), equity, out=np.zeros(len(equity)), where=equity > 0)

    def equity_at_risk(self, opening_fills: np.ndarray) -> np.ndarray:
        """Return the whole portfolio's equity at the close before each of these fills opened a trade."""
        return self._account.equity[self.steps][opening_fills["step"] - 1]

    def rewards_from(self, account_rewards: np.ndarray) -> np.ndarray:
        """Return NaN for each of this symbol's decisions, since a portfolio's rewards belong to the whole account."""
        return np.full(len(self.rows) - 1, np.nan)

    def _values(self) -> np.ndarray:
        """Return what the position is worth at each close."""
        return self.held * self.rules["multiplier"] * self.closes

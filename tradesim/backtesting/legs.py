"""One symbol's part of a record, on that symbol's own bars."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Reason


class LegSpan(NamedTuple):
    """Where one symbol's bars lie in the panel, and in the account that trades it."""

    leg: int  # its place among the account's legs
    symbol: int
    rows: range  # of the panel
    steps: np.ndarray | slice  # selects the account's step for each of those rows


class AccountArrays(NamedTuple):
    """The arrays of an account's `Record` that its legs read. That class gives their shapes."""

    equity: np.ndarray
    decisions: np.ndarray
    fills: np.ndarray
    financing: np.ndarray | None


class LegRecord:
    """What happened in one symbol that has an account to itself. `PortfolioLegRecord` is one that shares an account.

    Arrays have a value for each of the symbol's own bars, and a fill's `step` counts those bars.
    """

    EQUITY_FLOOR = 0.0  # Ruin ends the account, so no trade loses more than the equity behind it.

    def __init__(self, simulation: Simulation, span: LegSpan, account: AccountArrays) -> None:
        self.simulation = simulation
        self.symbol = span.symbol
        self.rows = span.rows
        self.steps = span.steps
        self.rules = simulation.market.rules[span.symbol]
        self._leg = span.leg
        self._account = account

    @property
    def times(self) -> np.ndarray:
        """The time of each bar, in nanoseconds."""
        return self.simulation.panel.times[self.rows.start : self.rows.stop]

    @property
    def bars(self) -> np.ndarray:
        """The symbol's `Bar` records, at the adjusted prices that the step trades."""
        return self.simulation.market.bars[self.rows.start : self.rows.stop]

    @property
    def name(self) -> str:
        """The name of the symbol that this leg trades."""
        return self.simulation.panel.symbols[self.symbol]

    @cached_property
    def fills(self) -> np.ndarray:
        """The symbol's fills in time order, as an array of `FILL_DTYPE`."""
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

    @cached_property
    def decisions(self) -> np.ndarray:
        """The target that the policy asked for at each close but the last."""
        return self._account.decisions

    @property
    def financing(self) -> np.ndarray:
        """The borrowing and funding costs paid before and after each bar's order, with the shape (bars, 2)."""
        if self._account.financing is None:
            return np.zeros((len(self.rows), 2))
        return self._account.financing[self.steps, self._leg]

    @property
    def held(self) -> np.ndarray:
        """The adjusted units held at each close."""
        return self._at_each_close(self.fills["held"])

    @property
    def positions(self) -> np.ndarray:
        """The position at each close as a result's history shows it, which is the target being held."""
        return self._at_each_close(self.fills["target"])

    def price_factors(self, steps: np.ndarray | None = None) -> np.ndarray:
        """Return the adjusted price over the real price in these bars, or in all of them."""
        if steps is None:
            steps = np.arange(len(self.rows))
        return self.simulation.price_factors(self.symbol, self.rows.start + steps)

    def equity_at_risk(self, opening_fills: np.ndarray) -> np.ndarray:
        """Return the account's equity as each of these fills opened a trade. A trade's return is measured on it."""
        return opening_fills["boundary"]

    def rewards_from(self, account_rewards: np.ndarray) -> np.ndarray:
        """Return the rewards to list beside this symbol's decisions, given those of its account."""
        return account_rewards

    def _at_each_close(self, values_after_fills: np.ndarray) -> np.ndarray:
        """Return, for each close, the value that the latest fill left. It is 0 before the first fill."""
        bars_in_force = np.diff(self.fills["step"], prepend=0, append=len(self.rows))
        return np.repeat(np.r_[0.0, values_after_fills], bars_in_force)


class PortfolioLegRecord(LegRecord):
    """What happened in one of a portfolio's symbols, which may lack bars at some of the portfolio's times."""

    EQUITY_FLOOR = -np.inf  # The other legs can pay for a loss of any size.

    def __init__(self, simulation: Simulation, span: LegSpan, account: AccountArrays, fill_indices: np.ndarray) -> None:
        """`fill_indices` says which of the account's fills are this symbol's."""
        super().__init__(simulation, span, account)
        self._fill_indices = fill_indices

    @cached_property
    def fills(self) -> np.ndarray:
        """The symbol's fills in time order. One made while the symbol had no bar counts as in its latest bar."""
        fills = self._account.fills.take(self._fill_indices)
        fills["step"] = np.searchsorted(np.asarray(self.steps), fills["step"], "right") - 1
        return fills

    @property
    def orders(self) -> np.ndarray:
        """The fills that carried out a decision. In a portfolio, those that keep the side have the reason `resize`."""
        return self.fills.compress(np.isin(self.fills["reason"], (Reason.ORDER, Reason.RESIZE)))

    @cached_property
    def equity(self) -> np.ndarray:
        """The account's starting cash plus this symbol's profit, at each close."""
        fills = self.fills
        spent = np.diff(fills["held"], prepend=0) * fills["price"] * self.rules.multiplier + fills["fee"]
        spent += fills["slippage"] * (fills["reason"] == Reason.ROLL)  # Any other fill has it in the price.
        paid = np.bincount(fills["step"], spent, len(self.rows)) + self.financing.sum(axis=1)
        return self.rules.cash - paid.cumsum() + self._values()

    @cached_property
    def decisions(self) -> np.ndarray:
        """The latest weight that the policy had asked for, at each close but the last. It is 0 before the first."""
        asked = np.r_[0.0, self._account.decisions[:, self._leg]]
        latest = np.maximum.accumulate(np.arange(len(asked)) * ~np.isnan(asked))
        return asked[latest[1:]][np.asarray(self.steps)[:-1]]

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
        return self.held * self.rules.multiplier * self.bars["close"]

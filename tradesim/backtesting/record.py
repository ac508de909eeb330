"""What an account did over its bars. Every table, metric and report is read from a `Record`."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tradesim.backtesting.legs import AccountArrays, LegRecord
from tradesim.backtesting.spans import AccountSpan
from tradesim.backtesting.totals import RunningTotals, Totals
from tradesim.engine.ledger import NO_VOL_STATE, VolState
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Limit
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor
from tradesim.strategies.causality import Causality


class Record:
    """The raw outcome of trading one account (one symbol or a portfolio): equity, decisions, fills and financing.

    It is made from plain arrays, so a backtest and a paper-trading journal can both supply one. Holdings, weights and
    costs are derived from the fills, without simulating again.
    """

    def __init__(
        self,
        span: AccountSpan,
        equity: np.ndarray,
        decisions: np.ndarray,
        fills: np.ndarray | Callable[[], np.ndarray],
        financing: np.ndarray | None = None,
        *,
        totals: Totals | None = None,
        rewards: np.ndarray | Callable[[], np.ndarray] | None = None,
        is_replayable: bool = False,
        ended: int = 0,
        shortfall: float = 0.0,
        unfilled_orders: int = 0,
        partial_fills: int = 0,
        limits_acted: np.ndarray | None = None,
        vol_state: VolState = NO_VOL_STATE,
        actor: Actor | None = None,
        in_sample: bool = False,
        causality: Causality | None = None,
    ) -> None:
        self.span = span
        self.equity = equity  # (steps,) at each close
        # (steps − 1,) the target asked for at each close, or (steps − 1, symbols) in a portfolio, where NaN is none
        self.decisions = decisions
        self.financing = financing  # (steps, legs, 2) money paid before and after each bar's order; None if none was
        self.is_replayable = is_replayable  # whether these decisions give this equity in this simulation
        self.ended = ended  # the step at which ruin or the drawdown limit ended trading, or 0
        self.shortfall = shortfall  # money that ruin left unpaid
        self.unfilled_orders = unfilled_orders  # orders of which nothing filled
        self.partial_fills = partial_fills
        self.limits_acted = limits_acted  # the `Limit` bits of each of a portfolio's decisions; None if not recorded
        self.vol_state = vol_state  # what `portfolio_vol` remembers at the last close
        self.actor = actor  # the last to decide; None if the decisions were given as an array
        self.in_sample = in_sample  # whether any actor had learned from the dates that it traded
        self.causality = causality  # the worst finding about the strategies that decided; None if no `Strategy` did
        self._fills = fills  # or a function that is called once if they are read, which needs `totals` too
        self._totals = totals
        self._rewards = rewards  # (steps − 1,), or a function that is called once if they are read

    @property
    def simulation(self) -> Simulation:
        """The `Simulation` (bars and trading rules) in which the account traded."""
        return self.span.simulation

    @property
    def symbol(self) -> int:
        """The position of the account's symbol in the data's list of symbols, or 0 for a portfolio."""
        return self.span.symbol

    @property
    def rows(self) -> range:
        """The range of bars traded: rows of the price panel or, for a portfolio, indices into its shared calendar."""
        return self.span.rows

    @property
    def rules(self) -> Any:
        """The account's `Rules` record, which has its costs and starting cash."""
        return self.span.rules

    @property
    def times(self) -> np.ndarray:
        """The timestamp of each of the account's bars, in nanoseconds since 1970 UTC."""
        return self.span.times

    @property
    def period(self) -> Period:
        """The period from the first bar's time to the last's."""
        return self.span.period

    @property
    def targets_name(self) -> str | None:
        """The column name (or "targets") of the user's precomputed targets, or None if the account followed none."""
        return self.actor.targets_name if self.actor else None

    @property
    def has_fixed_size(self) -> bool:
        """Whether positions are counted in units, so that their gains do not compound."""
        return bool(self.rules["sized_in_units"])

    @cached_property
    def fills(self) -> np.ndarray:
        """The executed orders, as an array of `FILL_DTYPE`. Each leg's are in time order."""
        return self._fills() if callable(self._fills) else self._fills

    @property
    def fill_count(self) -> int:
        """The number of fills, which is known without reading them."""
        return int(self.totals.legs["fills"].sum()) if callable(self._fills) else len(self._fills)

    @cached_property
    def rewards(self) -> np.ndarray:
        """The reward for each decision, or NaN if rewards were not recorded."""
        if self._rewards is None:
            return np.full(len(self.decisions), np.nan)
        return self._rewards() if callable(self._rewards) else self._rewards

    @property
    def excess(self) -> np.ndarray:
        """The equity at each close, divided by the growth of cash at the risk-free rate."""
        return self.span.excess_equity(self.equity, self.ended, has_traded=self.fill_count > 0)

    @cached_property
    def is_constant(self) -> bool:
        """Whether the policy never changed its target after its first decision, as with buy-and-hold."""
        return self.span.is_constant(self.decisions, lambda: self.fills)

    def times_limited(self, limit: Limit) -> int:
        """Return the number of a portfolio's decisions at which this limit acted."""
        return 0 if self.limits_acted is None else int(np.count_nonzero(self.limits_acted & int(limit)))

    @cached_property
    def totals(self) -> Totals:
        """The costs, turnover, trade counts and holdings, summed from the fills for each symbol and for each bar."""
        return self._totals or RunningTotals(self.span, self.equity).finish(self.fills, self.financing, self.ended)

    @property
    def holdings(self) -> np.ndarray:
        """The units held at each close, adjusted for splits and dividends, as a (bars, symbols) array."""
        return self.totals.holdings

    def weights(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return each position's value as a fraction of equity at each close, as (bars, symbols), or 0 after ruin.

        `start` and `stop` select some of the bars.
        """
        equity = self.equity[start:stop]
        weights = self.holdings[start:stop] * self.span.multipliers
        weights *= self.span.part(start, stop).closes()
        weights /= np.where(equity > 0, equity, np.inf)[:, None]
        return weights

    def costs(self) -> np.ndarray:
        """Return the money paid in each bar for fees, slippage and financing."""
        return self.totals.costs

    def cost_shares(self) -> np.ndarray:
        """Return the costs of each bar but the first, as a fraction of the equity at the close before."""
        equity_before = self.equity[:-1]
        return np.divide(self.costs()[1:], equity_before, out=np.zeros(len(equity_before)), where=equity_before > 0)

    @cached_property
    def legs(self) -> list[LegRecord]:
        """A `LegRecord` for each symbol in the account, with that symbol's own fills, profit and positions."""
        return list(self.iter_legs())

    def iter_legs(self) -> Iterator[LegRecord]:
        """Yield a `LegRecord` for each symbol, without caching them as `legs` does, to save memory."""
        return self.span.leg_records(AccountArrays(self.equity, self.decisions, self.fills, self.financing))

    def over_legs(self, amounts: Callable[[LegRecord], np.ndarray]) -> np.ndarray:
        """Return a per-bar quantity, such as profit, summed over the account's symbols at each of the account's bars.

        `amounts` takes one symbol's trading record (a leg), and returns a value for each of that symbol's bars.
        """
        total = np.zeros(len(self.rows))
        for leg in self.legs:
            total[leg.steps] += amounts(leg)
        return total

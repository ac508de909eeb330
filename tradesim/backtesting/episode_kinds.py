"""The two kinds of `Episode`, for one symbol and for a portfolio, which differ in their ledger and their kernel."""

from functools import cached_property

import numpy as np

from tradesim.backtesting.episode import Episode
from tradesim.backtesting.kernels import (
    portfolio_kernels,
    symbol_kernels,
)
from tradesim.backtesting.spans import AccountSpan, PortfolioSpan, SymbolSpan
from tradesim.engine.accounting import opening_account
from tradesim.engine.ledger import (
    LEDGER_FIELDS,
    NO_VOL_STATE,
    VolState,
    ledger_width,
    legs_of,
    load_vol_state,
    open_ledger,
    store_single,
)
from tradesim.engine.legs import flat_position
from tradesim.engine.types import Market, Variant
from tradesim.engine.variants import without_rewards
from tradesim.policies.actor import Actor, TargetPlan

# From this many symbols times bars, a portfolio's lean backtests have a kernel of their own, which leaves out the
# rewards. It is a third faster, but takes seconds to compile.
MIN_LEAN_DECISIONS = 1_000_000


class SymbolEpisode(Episode):
    """A backtest in progress of an account that trades one symbol, with one target position at each bar."""

    NO_DECISION = 0.0

    def _opening_ledger(self) -> np.ndarray:
        ledger = np.zeros((1, len(LEDGER_FIELDS)))
        store_single(opening_account(self.span.rules.cash), flat_position(), ledger, 0)
        return ledger

    def _observe(self, step: int) -> np.ndarray:
        span = self.span
        simulation = span.simulation
        observation = np.empty(simulation.observation_size, np.float32)
        kernels = symbol_kernels(simulation.variant)
        kernels.observe(simulation.market, span.symbol, span.rows[step], self._ledger, observation)
        return observation

    def _run_kernel(self, plan: TargetPlan, start: int, stop: int) -> int:
        span = self.span
        return symbol_kernels(span.simulation.variant).run(
            span.simulation.market,
            span.symbol,
            span.rows.start,
            start,
            stop,
            self._final_step,
            plan,
            plan.network.scratch(),
            self._memory,
            self._ledger,
            self._buffers,
        )


class PortfolioEpisode(Episode):
    """A backtest in progress of one account that trades all the symbols, with a target weight for each."""

    NO_DECISION = np.nan

    @property
    def _may_drop_fills(self) -> bool:
        # A session that ends early changes the equity of earlier bars, by which their fills have been summed.
        return self._has_one_simulation and not self.span.simulation.settings.flat_overnight

    def _opening_ledger(self) -> np.ndarray:
        ledger = np.zeros(self.span.simulation.ledger_width)
        # Python would take long to open thousands of legs, so it opens one and copies that.
        open_ledger(opening_account(self.span.rules.cash), ledger[: ledger_width(symbols=1)])
        legs = legs_of(ledger, self._legs)
        legs[1:] = legs[0]
        return ledger

    def _vol_state(self) -> VolState:
        return load_vol_state(self._ledger, self._legs) if self.span.simulation.market.limits else NO_VOL_STATE

    def _plan(self, actor: Actor, start: int, stop: int) -> TargetPlan:
        """Return the actor's plan, with a sale at each rebalance of any symbol outside the universe."""
        targets = super()._plan(actor, start, stop).targets[: stop - start]
        steps = slice(start, start + len(targets))
        times = self.span.rows[steps]
        return TargetPlan(self.span.simulation.with_sales(slice(times.start, times.stop), targets, self.due[steps]))

    def _observe(self, step: int) -> np.ndarray:
        simulation = self.span.simulation
        observation = np.empty((self._legs, simulation.observation_size), np.float32)
        weights = np.empty(self._legs)
        kernels = portfolio_kernels(simulation.variant)
        kernels.observe(simulation.market, self.span.rows[step], self.due[step], self._ledger, observation, weights)
        return observation

    def _run_kernel(self, plan: TargetPlan, start: int, stop: int) -> int:
        span = self.span
        variant, market = span.simulation.variant, span.simulation.market
        if self._is_lean and len(span.rows) * self._legs >= MIN_LEAN_DECISIONS:
            variant, market = self._lean_inputs
        return portfolio_kernels(variant).run(
            market,
            span.rows.start,
            start,
            stop,
            self._final_step,
            plan.targets,
            self._ledger,
            self._buffers,
        )

    @cached_property
    def _lean_inputs(self) -> tuple[Variant, Market]:
        """The compile options and the market for the kernel without rewards.

        If all the symbols have the same rules, they read one record of them, which then stays in the CPU's cache.
        """
        simulation = self.span.simulation
        rules = simulation.market.rules
        if (rules == rules[:1]).all():
            rules = np.broadcast_to(rules[:1], rules.shape)
        return without_rewards(simulation.variant), simulation.market._replace(rules=rules)


_EPISODE_TYPES: dict[type[AccountSpan], type[Episode]] = {SymbolSpan: SymbolEpisode, PortfolioSpan: PortfolioEpisode}


def new_episode(span: AccountSpan, due: np.ndarray | None = None) -> Episode:
    """Return a new backtest of the account and bars in `span`, at its first bar and holding only cash.

    `due` is a boolean mask of the bars at which a portfolio rebalances, which overrides the schedule in the settings.
    """
    return _EPISODE_TYPES[type(span)](span, keep_fills=True, is_lean=False, due=due)


def lean_episode(span: AccountSpan, keep_fills: bool = True) -> Episode:
    """Return a backtest like `new_episode`'s that is faster and smaller, but gives no rewards or observations.

    It must be given all its targets in one table, which its record then shares. Without `keep_fills`, it gives only an
    equity curve and no `Record`.
    """
    return _EPISODE_TYPES[type(span)](span, keep_fills, is_lean=True, due=None)

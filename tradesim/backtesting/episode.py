"""Runs one account's backtest: gets target positions from an actor, simulates the trades, and builds a `Record`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self

import numpy as np

from tradesim.backtesting.fills import FILL_DTYPE
from tradesim.backtesting.kernels import (
    MAX_EQUITY,
    MAX_FILLS_PER_LEG,
    Buffers,
    Progress,
)
from tradesim.backtesting.record import Record
from tradesim.backtesting.rewards import rewards_from_terms
from tradesim.backtesting.sorting import FillsByLeg
from tradesim.backtesting.spans import AccountSpan
from tradesim.backtesting.totals import RunningTotals
from tradesim.engine.ledger import (
    NO_VOL_STATE,
    VolState,
)
from tradesim.engine.observation import decode
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import record_type
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan
from tradesim.policies.graph import no_action_error
from tradesim.strategies.causality import Causality, worst

MAX_FIRST_CAPACITY = 2**23  # fills, which reserve 600 MB of address space
MAX_PORTFOLIO_FILLS = 2**18  # A portfolio that makes more keeps only their totals, and is replayed if they are read.

# Python reads the fields of a plain structured row several times as fast as those of a `numpy.record`.
_PROGRESS_DTYPE = np.dtype((np.void, record_type(Progress)))


class Episode(ABC):
    """A backtest in progress, of one account over consecutive bars. `episode_kinds.py` has the subclasses.

    A *lean* backtest gives no rewards or observations, and takes all its targets at once. Replays and baselines need
    no more, and it is faster.
    """

    NO_DECISION: ClassVar[float]  # what the record shows where no decision was made

    def __init__(self, span: AccountSpan, keep_fills: bool, is_lean: bool, due: np.ndarray | None) -> None:
        self.span = span
        self.due = span.due() if due is None else due  # (steps,) whether a decision at each close counts
        self._legs = span.leg_count
        self._is_lean = is_lean
        self._has_one_simulation = True
        self._take_fills: Callable[[np.ndarray], None] | None = None  # is given the fills that are dropped
        self._totals: RunningTotals | None = None  # of the fills that were dropped
        self._buffers = self._allocate(keep_fills)
        self._decisions = self._buffers.decisions
        self._progress = self._buffers.progress[0]
        self._ledger = self._opening_ledger()
        self._final_step = len(span.rows) - 1  # where open segments are scored; 0 if more bars may follow
        self._actor: Actor | None = None
        self._memory = np.zeros(0, np.float32)  # of the actor's network, which starts blank with each plan
        self._in_sample = False
        self._causality: Causality | None = None

    @property
    def equity(self) -> np.ndarray:
        """The equity at each bar's close. Entries for bars that have not been simulated yet are uninitialised."""
        return self._buffers.equity

    @property
    def excess(self) -> np.ndarray:
        """The equity at each close, divided by the growth of cash at the risk-free rate."""
        return self.span.excess_equity(self.equity, self.ended, has_traded=self._progress["fills"] > 0)

    @property
    def ended(self) -> int:
        """The index of the bar at which bankruptcy or the drawdown limit stopped the backtest, or 0 if neither has."""
        return int(self._progress["ended"])

    @property
    def incomplete_orders(self) -> int:
        """The number of orders so far that filled only in part, or not at all."""
        return int(self._progress["unfilled_orders"] + self._progress["partial_fills"])

    def continued_in(self, simulation: Simulation) -> Self:
        """Return a copy of this episode that carries on with the same account in another simulation of the same bars.

        The two share their buffers, so the original episode must not be used afterwards.
        """
        episode = copy.copy(self)
        episode.span = self.span.under(simulation)
        episode._has_one_simulation = False
        return episode

    def run(self, actor: Actor, start: int = 0, stop: int | None = None) -> Self:
        """Let the actor decide at each step from `start` to before `stop`, or to the end, and return this episode."""
        span = self.span
        if stop is None:
            stop = len(span.rows) - 1
        times = span.times
        traded = Period(int(times[start]), int(times[stop]), span.zone)
        self._in_sample |= any(map(traded.overlaps, actor.seen))
        self._causality = worst([self._causality, actor.causality])
        self._actor = actor

        while start < stop and not self.ended:
            plan = self._plan(actor, start, stop)
            self._memory = plan.network.blank_memory()
            plan_stop = min(start + len(plan.targets), stop) if len(plan.targets) else stop
            self._carry_out(plan, start, plan_stop)
            start = plan_stop
        return self

    def follow(self, decisions: np.ndarray) -> Self:
        """Simulate given targets, treating `decisions[i]` as decided at bar i's close, and return this episode."""
        self._carry_out(TargetPlan(decisions), 0, len(self.span.rows) - 1)
        return self

    def decide(self, actor: Actor, restate: Callable[[np.ndarray], None] | None = None) -> np.ndarray:
        """Backtest the actor over all the bars, and return the target that it chooses at the last bar's close.

        The last bar is not treated as the end of the episode, because the target is for a bar that is still to come.
        `restate` may put another account into the ledger before that decision, such as a real one.
        """
        span = self.span
        self._final_step = 0
        self.run(actor)
        if restate is not None:
            restate(self._ledger.reshape(-1))
        elif self.ended:
            return np.zeros(span.decision_shape)

        last = len(span.rows) - 1
        plan = self._plan(actor, last, last + 1)
        if len(plan.targets):
            return plan.targets[0]
        memory = self._memory if last else plan.network.blank_memory()
        action = plan.network.action(self._observe(last), memory)
        if math.isnan(action):
            raise no_action_error(f" for {span.describe(last)}")
        return np.array(decode(span.simulation.market, span.rules, action))

    def finish(self) -> Record:
        """Return this completed backtest's equity, decisions, fills and rewards as a `Record`.

        The episode must have been created with `keep_fills`, and cannot be run again afterwards.
        """
        buffers = self._buffers
        progress = self._progress
        # Shrinking in place frees the spare rows without a copy. It is safe, since no view of the buffer was kept.
        buffers.fills.resize(progress["fills"], refcheck=False)
        fills: np.ndarray | Callable[[], np.ndarray] = buffers.fills
        financing = buffers.financing if progress["has_financing"] else None
        decisions = self._decisions
        if self._is_lean and self.ended:  # The later targets were never acted on.
            decisions = decisions.copy()
            decisions[self.ended :] = self.NO_DECISION
        totals = None
        if self._totals is not None:
            totals = self._totals.finish(buffers.fills, financing, self.ended)
            fills = partial(self.replay_fills, self.span, decisions, totals.legs["fills"])
        rewards = partial(rewards_from_terms, self.span.simulation, buffers.reward_terms)
        return Record(
            self.span,
            buffers.equity,
            decisions,
            fills,
            financing,
            totals=totals,
            rewards=None if self._is_lean else rewards,
            is_replayable=self._has_one_simulation,
            ended=self.ended,
            shortfall=float(progress["shortfall"]),
            unfilled_orders=int(progress["unfilled_orders"]),
            partial_fills=int(progress["partial_fills"]),
            limits_acted=buffers.limits_acted,
            vol_state=self._vol_state(),
            actor=self._actor,
            in_sample=self._in_sample,
            causality=self._causality,
        )

    @classmethod
    def replay_fills(cls, span: AccountSpan, decisions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return a backtest's fills, sorted by symbol, from its decisions and each symbol's number of fills."""
        by_leg = FillsByLeg(counts)
        episode = cls(span, keep_fills=True, is_lean=True, due=None)
        episode._take_fills = by_leg.add
        episode.follow(decisions)._make_room_for_fills()
        assert by_leg.is_complete
        return by_leg.fills

    def _allocate(self, keep_fills: bool) -> Buffers:
        """Return the arrays that the backtest writes into, with room for about one fill per symbol and bar.

        Unused room costs no physical memory, since its pages are never touched.
        """
        simulation = self.span.simulation
        steps = len(self.span.rows)
        max_fills = MAX_FIRST_CAPACITY
        if self._may_drop_fills:  # Each thread holds on to the memory of its largest buffer, so lean ones are small.
            max_fills = MAX_PORTFOLIO_FILLS // 4 if self._is_lean else MAX_PORTFOLIO_FILLS
        capacity = min(steps * self._legs, max_fills) + MAX_FILLS_PER_LEG * self._legs
        equity = np.empty(steps)
        equity[0] = self.span.rules.cash
        return Buffers(
            equity=equity,
            decisions=np.full((1 if self._is_lean else steps - 1, *self.span.decision_shape), self.NO_DECISION),
            fills=np.empty(capacity if keep_fills else 0, FILL_DTYPE),
            financing=np.zeros((steps if keep_fills else 0, self._legs, 2)),
            reward_terms=simulation.new_terms(steps - 1),
            leg_cash=np.zeros(self._legs),
            limits_acted=np.zeros(steps - 1 if simulation.settings.portfolio else 0, np.uint16),
            progress=np.zeros(1, _PROGRESS_DTYPE),
        )

    def _vol_state(self) -> VolState:
        """Return what `portfolio_vol` remembers of the account."""
        return NO_VOL_STATE

    def _plan(self, actor: Actor, start: int, stop: int) -> TargetPlan:
        """Return the actor's plan for the bars from `start` to before `stop`, or for the first of them."""
        return actor.plan(self._context(start, stop))

    def _context(self, start: int, stop: int) -> DecisionContext:
        """Return the inputs from which a policy chooses its targets for the bars from `start` to before `stop`.

        They are the market data, those bars' rows, a function that gives the current observation, and a mask of the
        bars at which a rebalance is due.
        """
        span = self.span
        observe = partial(self._observe, start)
        return DecisionContext(span.simulation, span.symbol, span.rows[start:stop], observe, self.due[start:stop])

    def _carry_out(self, plan: TargetPlan, start: int, stop: int) -> None:
        """Simulate the plan's targets from step `start` to `stop`, making room whenever the fills' buffer is full."""
        # Targets are always passed read-only, since a writable array would compile a second kernel.
        targets = np.ascontiguousarray(plan.targets, np.float64).view()
        targets.flags.writeable = False
        if self._is_lean:
            assert start == 0
            assert stop == len(self.span.rows) - 1, "A lean backtest takes all its targets at once."
            self._decisions = targets[:stop]

        step = start
        while True:
            step = self._run_kernel(TargetPlan(targets[step - start :], plan.network), step, stop)
            if self._progress["has_no_action"]:
                raise no_action_error(f" for {self.span.describe(step)}")
            if step == stop or self.ended:
                break
            self._make_room_for_fills()

        if self.ended and not self.equity[step] < MAX_EQUITY:
            raise InputError(
                f"Equity passes {MAX_EQUITY:g} in {self.span.describe(step)}, beyond what a float can add up. "
                "Backtest shorter periods, with --start and --end."
            )

    def _make_room_for_fills(self) -> None:
        """Empty the array that records executed trades or, if they must all be kept, double its capacity."""
        count = self._progress["fills"]
        if self._may_drop_fills:
            if self._take_fills is None:
                self._totals = RunningTotals(self.span, self.equity)
                self._take_fills = self._totals.add
            self._take_fills(self._buffers.fills[:count])
            self._progress["fills"] = 0
            return
        fills = np.empty(2 * len(self._buffers.fills), FILL_DTYPE)
        fills[:count] = self._buffers.fills[:count]
        self._buffers = self._buffers._replace(fills=fills)

    @property
    def _may_drop_fills(self) -> bool:
        """Whether the backtest may keep only the totals of its fills, and replay them when they are read."""
        return False

    @abstractmethod
    def _opening_ledger(self) -> np.ndarray:
        """Return a new ledger, the array in which the engine keeps cash and positions, with only the starting cash."""

    @abstractmethod
    def _observe(self, step: int) -> np.ndarray:
        """Return the policy's observation at the close of bar `step`, which must be the latest bar simulated."""

    @abstractmethod
    def _run_kernel(self, plan: TargetPlan, start: int, stop: int) -> int:
        """Simulate the plan's trades in compiled code from bar `start` towards `stop`, and return the bar reached.

        It stops short if, for example, the episode ends or the array that records fills is full.
        """

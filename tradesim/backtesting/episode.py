"""An account's one unbroken episode, which any actor can be run over. It is one symbol's, or a portfolio's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from tradesim.backtesting.track import Track
from tradesim.compiler.enums import IntEnum
from tradesim.compiler.jit import compiled, rule
from tradesim.engine.broker import earns
from tradesim.engine.custom_reward import not_finite
from tradesim.engine.legs import Fill
from tradesim.engine.observation import decode
from tradesim.engine.reward import pay
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Array, Market
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan
from tradesim.policies.graph import no_action_error
from tradesim.policies.network import best_action

MAX_EQUITY = 1e290  # past this, sums and products of money overflow a float


class Tally(IntEnum):
    FILLS = 0  # so far
    ENDED = 1  # the bar at which the episode ended early, or 0
    SHORTFALL = 2
    UNDECIDED = 3  # 1 if it ended because the network's scores were not finite
    SCALED = 4  # decisions whose weights `max_gross` cut back
    UNFILLED = 5  # orders of which nothing filled
    PARTIAL = 6


@rule
def tally_unfilled(order: Fill, totals: Array) -> None:
    if order.unfilled > 0.0:
        totals[Tally.UNFILLED if order.unfilled == 1.0 else Tally.PARTIAL] += 1


@compiled(_nrt=False)
def _pay(market: Market, terms: Array, rewards: Array) -> None:
    pay(market, terms, 0, rewards.size, rewards)


class Episode(ABC):
    """`run` an actor over it to the end, and read its tape: `equity`, `decisions`, `terms` and `totals`."""

    tape: Any

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        """As `Simulation.accounts` gives them."""
        self.simulation, self.symbol, self.rows = simulation, symbol, rows
        self.rules = simulation.market.rules[symbol]
        self.in_sample = False  # whether what decides has learned from these dates
        self.script: str | None = None  # the name of the user's targets, if it follows any
        self.actor: Actor | None = None  # the last to decide
        self.memory = np.zeros(0, np.float32)  # its network's, which starts blank in each run
        self.final = len(rows) - 1  # the bar at which the episode ends; 0 if more may come

    @property
    @abstractmethod
    def times(self) -> np.ndarray: ...

    @property
    @abstractmethod
    def period(self) -> Period: ...

    @property
    @abstractmethod
    def legs(self) -> Sequence[Track]: ...

    @property
    @abstractmethod
    def is_constant(self) -> bool:
        """Whether it only ever keeps to its first decision."""

    @abstractmethod
    def costs(self) -> np.ndarray:
        """All that was paid in each bar."""

    @abstractmethod
    def over_legs(self, amounts: Callable[[Track], np.ndarray]) -> np.ndarray:
        """The sum in each bar, of an amount for each of a leg's own bars."""

    @abstractmethod
    def steps(self, period: Period) -> range:
        """The bars of this period, counted from the episode's first."""

    @abstractmethod
    def describe(self, step: int) -> str: ...

    @abstractmethod
    def _look(self, step: int) -> np.ndarray: ...

    @abstractmethod
    def _play(self, start: int, stop: int, course: TargetPlan) -> None: ...

    @cached_property
    def due(self) -> np.ndarray:
        """For each bar, whether a decision at its close counts."""
        return np.broadcast_to(True, len(self.rows))

    @property
    def ended(self) -> int:
        """The bar at which ruin or the drawdown limit ended the episode, or 0."""
        return int(self.tape.totals[Tally.ENDED])

    @cached_property
    def rewards(self) -> np.ndarray:
        """Of each decision, once the episode is over."""
        _pay(self.simulation.market, self.tape.terms, rewards := np.empty(len(self.rows) - 1))
        if self.simulation.variant.own and not (finite := np.isfinite(rewards)).all():
            raise not_finite(self.simulation.variant, self.tape.terms[:, :, finite.argmin()])
        return rewards

    @property
    def excess(self) -> np.ndarray:
        """Its equity, less what cash would have earned."""
        return (
            self.discounted(self.tape.equity)
            if self.tape.totals[Tally.FILLS] or not self.earns
            else np.full(len(self.rows), self.rules.cash)
        )

    @property
    def earns(self) -> bool:
        return earns(self.simulation.panel, self.simulation.settings)

    def discounted(self, equity: np.ndarray) -> np.ndarray:
        if not self.earns:
            return equity
        market = self.simulation.market
        rates = (market.slots if self.simulation.settings.portfolio else market.extras)["interest"]
        growth = np.r_[1, 1 + rates[self.rows.start + 1 : self.rows.stop]]
        growth[(self.ended or len(growth)) + 1 :] = 1
        return equity / growth.cumprod()

    def unfilled(self) -> dict[str, int]:
        return {
            "unfilled_orders": int(self.tape.totals[Tally.UNFILLED]),
            "partial_fills": int(self.tape.totals[Tally.PARTIAL]),
        }

    def cost_shares(self) -> np.ndarray:
        """All that was paid in each bar but the first, as a fraction of the equity before it."""
        before = self.tape.equity[:-1]
        return np.divide(self.costs()[1:], before, out=np.zeros(len(before)), where=before > 0)

    def again(self, simulation: Simulation | None = None) -> Self:
        """A new episode over the same bars."""
        return type(self)(simulation or self.simulation, self.symbol, self.rows)

    def run(self, actor: Actor, start: int = 0, stop: int | None = None) -> Self:
        """Let it decide at the closes of the episode's bars from `start` to before `stop`, or else to the end."""
        stop, zone = len(self.rows) - 1 if stop is None else stop, self.period.zone
        decided = Period(int(self.times[start]), int(self.times[stop]), zone)
        self.in_sample, self.script = self.in_sample or any(map(decided.overlaps, actor.seen)), actor.targets_name
        self.actor = actor
        while start < stop and not self.ended:
            rows, look = self.rows[start:stop], partial(self._look, start)
            course = actor.plan(DecisionContext(self.simulation, self.symbol, rows, look, self.due[start:stop]))
            self.memory = course.network.blank_memory()
            begun, start = start, min(start + (len(course.targets) or len(rows)), stop)
            self._follow(begun, start, course)
        return self

    def decide(self, actor: Actor) -> np.ndarray:
        """Run as an episode that has no end yet. Returns the decision at the last close, still to be carried out."""
        last, self.final, simulation = len(self.rows) - 1, 0, self.simulation
        if self.run(actor).ended:
            return np.zeros(simulation.symbols_shape)
        look = partial(self._look, last)
        targets, network = actor.plan(DecisionContext(simulation, self.symbol, self.rows[last:], look, self.due[last:]))
        if len(targets):
            return targets[0]
        (scratch := network.scratch())[0, : simulation.observation_size] = look()
        if math.isnan(action := best_action(network, scratch, self.memory if last else network.blank_memory())):
            raise no_action_error(f" for {self.describe(last)}")
        return np.array(decode(simulation.market, self.rules, action))

    def follow(self, decisions: np.ndarray) -> Self:
        """`decisions[t]` is made at the close of the episode's bar t."""
        self._follow(0, len(self.rows) - 1, TargetPlan(decisions))
        return self

    def _follow(self, start: int, stop: int, course: TargetPlan) -> None:
        targets = np.ascontiguousarray(course.targets, np.float64).view()
        targets.flags.writeable = False
        self._play(start, stop, TargetPlan(targets, course.network))
        if self.tape.totals[Tally.UNDECIDED]:
            raise no_action_error(f" for {self.describe(self.ended)}")
        if self.ended and not self.tape.equity[self.ended] < MAX_EQUITY:
            raise InputError(
                f"Equity passes {MAX_EQUITY:g} in {self.describe(self.ended)}, beyond "
                "what a float can add up. Backtest shorter periods, with --start and --end."
            )

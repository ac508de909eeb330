"""Whatever decides an episode's targets is an `Actor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tradesim.engine.observation import decode, is_action
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.network import Network


class DecisionContext(NamedTuple):
    simulation: Simulation
    symbol: int
    rows: range  # at whose closes decisions are wanted; the first is now. A portfolio's are slots
    observe: Callable[[], np.ndarray]  # the observation now
    due: np.ndarray  # for each of those rows, whether a decision there counts

    def hold_until_next_rebalance(self, weights: np.ndarray) -> "TargetPlan":
        """A portfolio's weights now, if they count, and no others until the next decision that does."""
        wait = 1 + int(self.due[1:].argmax()) if len(self.due) > 1 else 1
        targets = np.full((wait if self.due[wait % len(self.due)] else len(self.due), len(weights)), np.nan)
        targets[0] = weights if self.due[0] else np.nan
        return TargetPlan(targets)


class TargetPlan(NamedTuple):
    """What compiled code follows until it must ask the actor again: a target for each of the next bars (in a
    portfolio, a row of them) or, without any, a network to the end."""

    targets: np.ndarray = np.zeros(0)
    network: Network = Network.absent()


class Actor(ABC):
    seen: Sequence[Period] = ()  # the dates that it was trained on or chosen by
    targets_name: str | None = None  # its name, if it follows targets of the user's

    @property
    def forecast_rule(self) -> "Actor | None":
        """The band rule on its forecast, if it has one."""
        return None

    @abstractmethod
    def plan(self, now: DecisionContext) -> TargetPlan: ...


class Targets(Actor):
    """A target for each of the panel's rows from `first` on."""

    def __init__(self, values: np.ndarray, targets_name: str | None = None, first: int = 0) -> None:
        self.values, self.targets_name, self.first = values, targets_name, first

    def plan(self, now: DecisionContext) -> TargetPlan:
        targets = self.values[now.rows.start - self.first : now.rows.stop - self.first]
        if not np.isfinite(targets).all():
            bad = int(np.isfinite(targets).argmin())
            source = "The policy's array" if self.targets_name in (None, "targets") else f"column:{self.targets_name}"
            where = now.simulation.panel.describe_row(now.rows[bad])
            raise InputError(f"{source} holds {targets[bad]} for {where}. Give every bar a target; 0 is flat.")
        return TargetPlan(targets)


class FunctionActor(Actor):
    """The user's function from an observation to an action, asked at every bar."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function = function

    def plan(self, now: DecisionContext) -> TargetPlan:
        market, answer = now.simulation.market, np.asarray(self.function(now.observe()))
        rules = market.rules[now.symbol]
        if answer.size != 1 or answer.dtype.kind not in "biuf" or not is_action(market, rules, answer.item()):
            where, rule = now.simulation.panel.describe_row(now.rows[0]), now.simulation.settings.action_rule
            raise InputError(f"The policy gave the bad action {answer!s} for {where}. {rule}")
        return TargetPlan(np.array([decode(market, rules, answer.item())]))

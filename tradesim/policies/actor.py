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


class Situation(NamedTuple):
    simulation: Simulation
    symbol: int
    rows: range  # at whose closes decisions are wanted; the first is now. A portfolio's are slots
    look: Callable[[], np.ndarray]  # the observation now
    due: np.ndarray  # for each of those rows, whether a decision there counts

    def holding_after(self, weights: np.ndarray) -> "Course":
        """A portfolio's weights now, if they count, and no others until the next decision that does."""
        wait = 1 + int(self.due[1:].argmax()) if len(self.due) > 1 else 1
        targets = np.full((wait if self.due[wait % len(self.due)] else len(self.due), len(weights)), np.nan)
        targets[0] = weights if self.due[0] else np.nan
        return Course(targets)


class Course(NamedTuple):
    """What compiled code follows until it must ask the actor again: a target for each of the next bars (in a
    portfolio, a row of them) or, without any, a network to the end."""

    targets: np.ndarray = np.zeros(0)
    network: Network = Network.absent()


class Actor(ABC):
    seen: Sequence[Period] = ()  # the dates that it was trained on or chosen by
    script: str | None = None  # its name, if it follows targets of the user's

    @property
    def forecast_rule(self) -> "Actor | None":
        """The band rule on its forecast, if it has one."""
        return None

    @abstractmethod
    def course(self, now: Situation) -> Course: ...


class Targets(Actor):
    """A target for each of the panel's rows from `first` on."""

    def __init__(self, values: np.ndarray, script: str | None = None, first: int = 0) -> None:
        self.values, self.script, self.first = values, script, first

    def course(self, now: Situation) -> Course:
        targets = self.values[now.rows.start - self.first : now.rows.stop - self.first]
        if not np.isfinite(targets).all():
            bad = int(np.isfinite(targets).argmin())
            source = "The policy's array" if self.script in (None, "targets") else f"column:{self.script}"
            where = now.simulation.panel.describe_row(now.rows[bad])
            raise InputError(f"{source} holds {targets[bad]} for {where}. Give every bar a target; 0 is flat.")
        return Course(targets)


class Function(Actor):
    """The user's function from an observation to an action, asked at every bar."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function = function

    def course(self, now: Situation) -> Course:
        market, answer = now.simulation.market, np.asarray(self.function(now.look()))
        rules = market.rules[now.symbol]
        if answer.size != 1 or answer.dtype.kind not in "biuf" or not is_action(market, rules, answer.item()):
            where, rule = now.simulation.panel.describe_row(now.rows[0]), now.simulation.settings.action_rule
            raise InputError(f"The policy gave the bad action {answer!s} for {where}. {rule}")
        return Course(np.array([decode(market, rules, answer.item())]))

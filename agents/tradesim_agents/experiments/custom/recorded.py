"""What the user's model decided, which stands in for it once its worker is done."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import cloudpickle
import numpy as np

from tradesim.backtesting.run import decide
from tradesim.backtesting.spans import account_spans
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, DecisionContext, FunctionActor, TargetPlan
from tradesim.policies.foreign import is_agent


@dataclass(frozen=True, eq=False)
class RecordedDecisions(Actor):
    kind: ClassVar[str] = "decisions"
    layout: ClassVar[None] = None

    rows: np.ndarray  # sorted; a portfolio's are slots
    targets: np.ndarray
    settings: MarketSettings
    algo: str
    seen: tuple[Period, ...] = ()
    targets_name: str | None = "targets"  # so that it is checked for look-ahead, as custom targets are do

    def plan(self, now: DecisionContext) -> TargetPlan:
        places = self.rows.searchsorted(now.rows).clip(max=len(self.rows) - 1)
        targets = self.targets[places]
        targets[self.rows[places] != now.rows] = np.nan if self.settings.portfolio else 0
        return TargetPlan(targets)

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        about = {"kind": self.kind, "algo": self.algo, "script": self.targets_name, "settings": self.settings.plain()}
        return {"rows": self.rows, "targets": self.targets}, about | {"seen": [each.plain() for each in self.seen]}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        settings, seen = MarketSettings.parse(about["settings"]), tuple(Period.parse(**each) for each in about["seen"])
        return cls(arrays["rows"], arrays["targets"], settings, about["algo"], seen, about["script"])


def _copier(actor: Actor) -> Callable[[], Actor]:
    """Symbols are played one after another, so whatever a function remembered of one would be the next one's future."""
    if not isinstance(actor, FunctionActor):
        return lambda: actor
    models: list[Any] = []

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if is_agent(value):  # it has no memory of its own, and holds envs and open files
                models.append(value)
                return len(models)
            return None

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return models[number - 1]

    try:
        Packer(file := io.BytesIO()).dump(actor)
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"The policy that fit returned must be copied for each symbol, and cannot be: {error}."
        ) from None
    return lambda: Unpacker(io.BytesIO(file.getvalue())).load()


def record_decisions(simulation: Simulation, actor: Actor, periods: dict[Period, Period]) -> tuple[np.ndarray, np.ndarray]:
    """Its decisions in each period, begun flat. Each period is part of a longer one, whose rebalances it keeps to."""
    fresh = _copier(actor) if len(periods) * len(simulation.accounts(simulation.usable())) > 1 else lambda: actor
    rows, targets = [np.full(1, -1)], [np.zeros((1, *simulation.symbols_shape))]
    for period, whole in periods.items():
        whole_rows = simulation.accounts(simulation.usable(whole))
        for span in account_spans(simulation, simulation.usable(period)):
            elapsed = span.rows.start - whole_rows[span.symbol].start
            backtest, last = decide(span, fresh(), span.due(elapsed))
            rows.append(np.array(span.rows))
            targets += [backtest.decisions, last[None]]
    order = np.argsort(every := np.concatenate(rows))
    return every[order], np.concatenate(targets)[order]

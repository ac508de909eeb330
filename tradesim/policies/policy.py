"""A saved policy: its weights, and everything needed to show it the market as it was trained to see it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import migrations, storage
from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError
from tradesim.files import write_bytes
from tradesim.market.features import Layout, Scaling
from tradesim.market.forecast import Forecast
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan
from tradesim.policies.graph import no_action_error
from tradesim.policies.imported import Imported
from tradesim.policies.models import KINDS, Model, band_rule
from tradesim.policies.network import Network, best_action
from tradesim.policies.shared import best_targets

FORMAT_VERSION = 2  # version 1 names no kind, and is an MLP without a forecast
# Settings that give the network's inputs and outputs their meaning.
FIXED_SETTINGS = ("portfolio", "positions", "sizing", "action_type", "features", "window", "slow_timeframe")


@dataclass(frozen=True, eq=False)
class Policy(Actor):
    """Call it with observations of an env made with `policy.env_settings`, to get its best actions.

    One that remembers also takes `memory`, from `policy.blank_memory(envs)`, and updates it in place.
    """

    model: Model
    layout: Layout
    settings: MarketSettings
    algo: str
    seen: tuple[Period, ...] = ()
    # The rest of what training needs to go on from here, such as a critic.
    learner_state: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def env_settings(self) -> dict[str, Any]:
        return {**self.settings.plain(), "features": list(self.layout.names)}

    @cached_property
    def network(self) -> Network:
        return self.model.network(self.layout, self.settings)

    @property
    def uses_onnx(self) -> bool:
        """Return whether some or all of its network is an ONNX graph, which tradesim cannot train further."""
        return bool(self.network.callback)

    @property
    def memory_size(self) -> int:
        """Return the number of values that its network computes before the layers and keeps between bars."""
        return self.network.memory

    @classmethod
    def from_forecast(
        cls,
        layout: Layout,
        settings: MarketSettings,
        algo: str = "forecast",
        seen: Iterable[Period] = (),
        hidden: Iterable[int] = (),
    ) -> Self:
        """Return the policy that trades the layout's forecast by its band rule alone."""
        return cls(band_rule(layout, settings, tuple(hidden)), layout, settings, algo, tuple(seen))

    def __getstate__(self) -> dict[str, Any]:
        """A network may point into this process."""
        return {name: value for name, value in vars(self).items() if name != "network"}

    def having_seen(self, periods: Iterable[Period]) -> Self:
        """Return this policy with these dates counted as seen too, because they helped to choose it."""
        added = [period for period in dict.fromkeys(periods) if period not in self.seen]
        return replace(self, seen=(*self.seen, *added)) if added else self

    def blank_memory(self, *envs: int) -> np.ndarray:
        return self.network.blank_memory(*envs)

    @property
    def forecast_rule(self) -> "Policy | None":
        if self.layout.forecast is None:
            return None
        return Policy(band_rule(self.layout, self.settings), self.layout, self.settings, "forecast", self.seen)

    def plan(self, now: DecisionContext) -> TargetPlan:
        if not self.layout.portfolio:
            return TargetPlan(network=self.network)
        return now.hold_until_next_rebalance(self._weights(now.observe(), now.simulation.settings))

    def _weights(self, observation: np.ndarray, settings: MarketSettings) -> np.ndarray:
        if isinstance(self.model, Imported):
            return self.model.weights(observation, settings)
        return _finite(best_targets(self.network, settings, observation))

    def __call__(self, observations: Any, memory: np.ndarray | None = None) -> Any:
        given, portfolio = np.array(observations, np.float32, ndmin=1), self.layout.portfolio
        size = len(self.layout.observed) - (self.layout.forecast is not None)
        if given.ndim - portfolio not in (1, 2) or given.shape[-1] != size:
            each = " for each symbol" * portfolio
            raise InputError(
                f"This policy observes {size} values{each}, not {given.shape[-1]}. Use policy.env_settings."
            )
        if not np.isfinite(given).all():
            raise InputError("An observation holds NaN or infinity, so the policy has no action for it.")
        rows = self._as_trained(given.reshape(-1, size))
        if portfolio:
            accounts = rows.reshape(-1, given.shape[-2], rows.shape[1])
            return np.reshape([self._weights(observation, self.settings) for observation in accounts], given.shape[:-1])
        scratch, actions, after = self.network.scratch(), np.empty(len(rows)), self.blank_memory(len(rows))
        if self.model.remembers:
            if memory is None or memory.size != after.size:
                raise InputError(
                    "This policy remembers. Give it memory=policy.blank_memory(envs), zeroed at each reset."
                )
            after[:] = memory.reshape(after.shape)
        for index, row in enumerate(rows):
            scratch[0, : len(row)] = row
            actions[index] = best_action(self.network, scratch, after[index])
        if memory is not None and self.model.remembers:
            memory[...] = after.reshape(memory.shape)
        actions = _finite(actions).astype(np.int64) if self.network.held.size else _finite(actions)[:, None]
        return actions[0] if given.ndim == 1 else actions

    def _as_trained(self, rows: np.ndarray) -> np.ndarray:
        """An env's observations, scaled and with the forecast."""
        if self.layout.scaling is None:
            return rows
        width, forecast = len(self.layout.columns), self.layout.forecast
        for start in range(0, self.layout.window * width, width):
            self.layout.scaling.apply(rows[:, start : start + width])
        return rows if forecast is None else np.c_[rows, forecast.values(rows, rows.shape[1] * np.arange(len(rows)))]

    def default_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Its market settings, to layer `given` over. A cost given for all symbols replaces its per-symbol ones."""
        saved = self.settings.plain()
        if saved["fee_bps"] == MarketSettings().fee_bps:  # so that another kind of fee can still point it out
            del saved["fee_bps"]
        for contract in saved["per_symbol"].values():
            for name in contract.keys() & given.keys():
                del contract[name]
        return saved

    def check_fits(self, settings: MarketSettings) -> None:
        for name in FIXED_SETTINGS:
            asked, trained = getattr(settings, name), getattr(self.settings, name)
            if asked != trained and not (name == "features" and asked == self.layout.names):
                raise InputError(f"The policy was trained with {name} = {trained}, so it cannot run with {asked}.")

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Its arrays and its description, which `from_parts` puts together again."""
        arrays, about = self.model.parts()
        arrays |= storage.prefixed("scaling", self.layout.scaling._asdict() if self.layout.scaling else {})
        arrays |= storage.prefixed("learner", self.learner_state)
        if self.layout.forecast is not None:
            arrays |= storage.prefixed("forecast", self.layout.forecast.parts())
        description = {
            "kind": self.model.kind,
            **about,
            "algo": self.algo,
            "features_version": self.layout.version,
            "features": self.layout.names,
            "account": self.layout.account,
            "bar_ns": self.layout.bar_ns,
            "settings": self.settings.plain(),
            "seen": [period.plain() for period in self.seen],
        }
        return arrays, description

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        """Raises KeyError or ValueError for parts that this version would run wrongly."""
        about = migrations.upgrade_policy(about)
        if (kind := about["kind"]) not in KINDS:
            raise ValueError(f"its kind is {kind!r}, and this tradesim runs only {', '.join(KINDS)}")
        model, settings = KINDS[kind].from_parts(arrays, about), MarketSettings.parse(about["settings"])
        scaling = None if kind == Imported.kind else Scaling(arrays["scaling.mean"], arrays["scaling.deviation"])
        names, slow = tuple(about["features"]), settings.slow_timeframe
        layout = Layout(names, settings.window, slow, about["bar_ns"], scaling, about["features_version"])
        layout = replace(layout, portfolio=settings.portfolio)
        if tuple(about["account"]) != layout.account:
            raise ValueError(f"its account is {about['account']!r}, and this tradesim runs only {[*layout.account]!r}")
        if scaling and {part.shape for part in scaling} != {(len(layout.columns),)}:
            raise ValueError("its scaling does not fit its features")
        if parts := storage.under("forecast", arrays):
            layout = replace(layout, forecast=Forecast.from_parts(parts, layout.window * len(layout.columns)))
        seen = tuple(Period.parse(**period) for period in about["seen"])
        policy = cls(model, layout, settings, about["algo"], seen, storage.under("learner", arrays))
        finite = all(np.isfinite(part).all() for part in (*policy.network, *(scaling or ())))
        if not finite or (scaling and not scaling.deviation.all()):
            raise ValueError("its weights or its scaling are not finite")
        return policy

    def to_bytes(self) -> bytes:
        return storage.pack(*self.parts(), FORMAT_VERSION)

    def save(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())


def _finite(actions: np.ndarray) -> np.ndarray:
    if np.isnan(actions).any():
        raise no_action_error()
    return actions

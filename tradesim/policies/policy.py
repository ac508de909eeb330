"""A saved policy: its weights, and everything needed to show it the market as it was trained to see it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import runs, storage
from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError, notify
from tradesim.files import write_bytes
from tradesim.market.feature_names import FEATURES_VERSION
from tradesim.market.features import Layout, Scaling
from tradesim.market.forecast import Forecast
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, Course, Situation
from tradesim.policies.models import KINDS, Model, band_rule
from tradesim.policies.network import Network, best_action
from tradesim.policies.shared import best_targets

FORMAT_VERSION = 2  # version 1 names no kind, and is an MLP without a forecast
# Settings that give the network's inputs and outputs their meaning.
FIXED_SETTINGS = ("portfolio", "positions", "sizing", "action_type", "features", "window", "slow_timeframe")


@dataclass(frozen=True, eq=False)
class Policy(Actor):
    """Call it with observations of an env made with `policy.env_settings`, to get its best actions."""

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
    def forecast_rule(self) -> "Policy | None":
        if self.layout.forecast is None:
            return None
        return Policy(band_rule(self.layout, self.settings), self.layout, self.settings, "forecast", self.seen)

    def course(self, now: Situation) -> Course:
        if not self.layout.portfolio:
            return Course(network=self.network)
        return now.holding_after(_finite(best_targets(self.network, now.simulation.settings, now.look())))

    def __call__(self, observations: Any) -> Any:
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
            targets = [best_targets(self.network, self.settings, observation) for observation in accounts]
            return _finite(np.reshape(targets, given.shape[:-1]))
        scratch, actions = self.network.scratch(), np.empty(len(rows))
        for index, row in enumerate(rows):
            scratch[0, : len(row)] = row
            actions[index] = best_action(self.network, scratch)
        actions = _finite(actions).astype(np.int64) if self.network.held.size else _finite(actions)[:, None]
        return actions[0] if given.ndim == 1 else actions

    def _as_trained(self, rows: np.ndarray) -> np.ndarray:
        """An env's observations, scaled and with the forecast."""
        assert self.layout.scaling is not None
        width, forecast = len(self.layout.columns), self.layout.forecast
        for start in range(0, self.layout.window * width, width):
            self.layout.scaling.apply(rows[:, start : start + width])
        return rows if forecast is None else np.c_[rows, forecast.values(rows, rows.shape[1] * np.arange(len(rows)))]

    def defaults_under(self, given: dict[str, Any]) -> dict[str, Any]:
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
        assert self.layout.scaling is not None
        arrays, about = self.model.parts()
        arrays |= storage.prefixed("scaling", self.layout.scaling._asdict())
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
        if (kind := about.get("kind", "mlp")) not in KINDS:
            raise ValueError(f"its kind is {kind!r}, and this tradesim runs only {', '.join(KINDS)}")
        model, settings = KINDS[kind].from_parts(arrays, about), MarketSettings.parse(about["settings"])
        scaling = Scaling(arrays["scaling.mean"], arrays["scaling.deviation"])
        names, slow = tuple(about["features"]), settings.slow_timeframe
        layout = Layout(names, settings.window, slow, about["bar_ns"], scaling, about["features_version"])
        layout = replace(layout, portfolio=settings.portfolio)
        if tuple(about["account"]) != layout.account:
            raise ValueError(f"its account is {about['account']!r}, and this tradesim runs only {[*layout.account]!r}")
        if {part.shape for part in scaling} != {(len(layout.columns),)}:
            raise ValueError("its scaling does not fit its features")
        if parts := storage.under("forecast", arrays):
            layout = replace(layout, forecast=Forecast.from_parts(parts, layout.window * len(layout.columns)))
        seen = tuple(Period.parse(**period) for period in about["seen"])
        policy = cls(model, layout, settings, about["algo"], seen, storage.under("learner", arrays))
        if not all(np.isfinite(part).all() for part in (*policy.network, *scaling)) or not scaling.deviation.all():
            raise ValueError("its weights or its scaling are not finite")
        return policy

    def to_bytes(self) -> bytes:
        return storage.pack(*self.parts(), FORMAT_VERSION)

    def save(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())


def _finite(actions: np.ndarray) -> np.ndarray:
    if np.isnan(actions).any():
        raise InputError("The policy's scores are not finite. Its weights have blown up: train anew.")
    return actions


def load_policy(path: str | PathLike[str]) -> Policy:
    """Open a run folder's policy, or a policy file."""
    path = Path(path).expanduser()
    if path.is_dir():
        if "command" in (manifest := runs.read_manifest(path)):
            raise InputError(
                f"{path} holds a {manifest['command']} of many runs. Give one file of {path / 'policies'}."
            )
        if manifest.get("status") == "training":
            if not (path / runs.POLICY).exists():
                raise InputError(f"{path} has not trained far enough to have a policy. Resume it, or train anew.")
            notify(f"{path} has not finished training; this is its best policy so far.")
        path /= runs.POLICY
    arrays, about = storage.read(path, FORMAT_VERSION)
    try:
        storage.check_version(path, about["features_version"], FEATURES_VERSION)
        return Policy.from_parts(arrays, about)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError) as error:
        raise storage.damaged(path, error) from None

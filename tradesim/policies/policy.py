"""A saved policy: its weights, and everything needed to show it the market as it was trained to see it."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from tradesim import runs, storage
from tradesim.engine.settings import MarketSettings
from tradesim.engine.tables import ACCOUNT_FEATURES
from tradesim.errors import InputError, notify
from tradesim.files import write_bytes
from tradesim.market.feature_names import FEATURES_VERSION
from tradesim.market.features import Layout, Scaling
from tradesim.market.periods import Period
from tradesim.policies.network import Network, best_action

FORMAT_VERSION = 1
# Settings that give the network's inputs and outputs their meaning.
FIXED_SETTINGS = ("positions", "sizing", "action_type", "features", "window", "slow_timeframe")


@dataclass(frozen=True, eq=False)
class Policy:
    """Call it with observations of a `Trading-v0` made with `policy.env_settings`, to get its best actions."""

    layers: list[tuple[np.ndarray, np.ndarray]]  # (weight, bias)
    hold_bias: float
    layout: Layout
    settings: MarketSettings
    algo: str
    seen: tuple[Period, ...]  # the dates that it was trained on or chosen by
    learner_state: dict[str, np.ndarray]  # the rest of what training needs to go on from here, such as a critic

    @property
    def env_settings(self) -> dict[str, Any]:
        return {**self.settings.plain(), "features": list(self.layout.names)}

    @cached_property
    def network(self) -> Network:
        positions = self.settings.positions
        return Network.of(self.layers, held_positions(self.settings), self.hold_bias, min(positions), max(positions))

    def __call__(self, observations: Any) -> Any:
        rows, size = np.array(observations, np.float32, ndmin=2), self.network.sizes[0]
        if rows.ndim != 2 or rows.shape[1] != size:
            raise InputError(f"This policy observes {size} values, not {rows.shape[-1]}. Use policy.env_settings.")
        if not np.isfinite(rows).all():
            raise InputError("An observation holds NaN or infinity, so the policy has no action for it.")
        assert self.layout.scaling is not None
        width = len(self.layout.columns)
        for start in range(0, self.layout.window * width, width):
            self.layout.scaling.apply(rows[:, start : start + width])
        scratch, actions = self.network.scratch(), np.empty(len(rows))
        for index, row in enumerate(rows):
            scratch[0, :size] = row
            actions[index] = best_action(self.network, scratch)
        if np.isnan(actions).any():
            raise InputError("The policy's scores are not finite. Its weights have blown up: train anew.")
        actions = actions.astype(np.int64) if self.network.held.size else actions[:, None]
        return actions[0] if np.ndim(observations) == 1 else actions

    def defaults_under(self, given: dict[str, Any]) -> dict[str, Any]:
        """Its market settings, to layer `given` over. A cost given for all symbols replaces its per-symbol ones."""
        saved = self.settings.plain()
        if saved["fee_bps"] == MarketSettings().fee_bps:  # so that another kind of fee can still point it out
            del saved["fee_bps"]
        for own in saved["per_symbol"].values():
            for name in own.keys() & given.keys():
                del own[name]
        return saved

    def check_fits(self, settings: MarketSettings) -> None:
        for name in FIXED_SETTINGS:
            asked, own = getattr(settings, name), getattr(self.settings, name)
            if asked != own and not (name == "features" and asked == self.layout.names):
                raise InputError(f"The policy was trained with {name} = {own}, so it cannot run with {asked}.")

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Its arrays and its description, which `from_parts` puts together again."""
        assert self.layout.scaling is not None
        arrays = storage.prefixed("scaling", self.layout.scaling._asdict())
        arrays |= storage.prefixed("learner", self.learner_state)
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
        description = {
            "algo": self.algo,
            "layers": len(self.layers),
            "activation": "relu",
            "hold_bias": self.hold_bias,
            "features_version": self.layout.version,
            "features": self.layout.names,
            "account": list(ACCOUNT_FEATURES),
            "bar_ns": self.layout.bar_ns,
            "settings": self.settings.plain(),
            "seen": [period.plain() for period in self.seen],
        }
        return arrays, description

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        """Raises KeyError or ValueError for parts that this version would run wrongly."""
        for name, known in (("activation", "relu"), ("account", list(ACCOUNT_FEATURES))):
            if about[name] != known:
                raise ValueError(f"its {name} is {about[name]!r}, and this tradesim runs only {known!r}")
        settings = MarketSettings.parse(about["settings"])
        scaling = Scaling(arrays["scaling.mean"], arrays["scaling.deviation"])
        policy = cls(
            [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(about["layers"])],
            about["hold_bias"],
            Layout(
                tuple(about["features"]),
                settings.window,
                settings.slow_timeframe,
                about["bar_ns"],
                scaling,
                about["features_version"],
            ),
            settings,
            about["algo"],
            tuple(Period.parse(**period) for period in about["seen"]),
            storage.under("learner", arrays),
        )
        policy._check_shapes()
        return policy

    def _check_shapes(self) -> None:
        """The compiled forward pass trusts them."""
        features, settings = len(self.layout.columns), self.settings
        sizes = [self.layout.window * features + len(ACCOUNT_FEATURES), *(bias.size for _, bias in self.layers[:-1])]
        sizes.append(len(settings.positions) if settings.action_type == "discrete" else 1)
        needed = [shape for inputs, outputs in pairwise(sizes) for shape in ((outputs, inputs), (outputs,))]
        arrays = [*(array for layer in self.layers for array in layer), *(self.layout.scaling or ())]
        if [array.shape for array in arrays] != [*needed, (features,), (features,)]:
            raise ValueError("its layers do not fit its features and actions")
        if not all(np.isfinite(array).all() for array in (*arrays, self.hold_bias)) or not arrays[-1].all():
            raise ValueError("its weights or its scaling are not finite")

    def to_bytes(self) -> bytes:
        return storage.pack(*self.parts(), FORMAT_VERSION)

    def save(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())


def held_positions(settings: MarketSettings) -> np.ndarray:
    """For each action, the observed position at which it places no order. Continuous actions have none."""
    positions = np.array(settings.positions if settings.action_type == "discrete" else [])
    return (positions * settings.position_scale).astype(np.float32)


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

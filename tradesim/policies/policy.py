"""The `Policy` class: a trained model with the features, scaling and market settings that it was trained with."""

import hashlib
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
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.forecast import Forecast
from tradesim.market.periods import Period
from tradesim.market.reading.side_data.releases import is_shorter_delay
from tradesim.market.settings import ReadSettings
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan
from tradesim.policies.graph import no_action_error
from tradesim.policies.imported import OnnxModel
from tradesim.policies.models import KINDS, Model, band_rule
from tradesim.policies.network import Network
from tradesim.policies.placeholder import StrategyPlaceholder
from tradesim.policies.portfolio import ObservationReader, portfolio_targets
from tradesim.policies.trunk import TrunkKind

FORMAT_VERSION = 3
METADATA_KEY = "tradesim"  # under which an exported ONNX file holds the policy's description
# These settings give the network's inputs and outputs their meaning, so a policy cannot run with others.
FIXED_SETTINGS = ("portfolio", "positions", "sizing", "action_type", "features", "window", "slow_timeframe")


@dataclass(frozen=True, eq=False)
class Policy(Actor):
    """A trained policy. Call it with observations of an env made with `policy.env_settings`, to get its best actions.

    A policy with a GRU also takes `memory`, from `policy.blank_memory(envs)`, and updates it in place.
    """

    model: Model
    layout: Layout  # the features that it observes, their scaling and any forecast
    settings: MarketSettings  # the market that it was trained in
    algo: str
    seen: tuple[Period, ...] = ()  # the dates that it was trained on or chosen by
    learner_state: dict[str, np.ndarray] = field(default_factory=dict)  # what more training needs, such as a critic

    @classmethod
    def from_forecast(
        cls,
        layout: Layout,
        settings: MarketSettings,
        algo: str = "forecast",
        seen: Iterable[Period] = (),
        hidden: Iterable[int] = (),
    ) -> Self:
        """Return a policy that only trades the return forecast in `layout`, through a no-trade band.

        Its network's weights are all zero. `hidden` sets the widths of its layers, so that training can start from it.
        """
        return cls(band_rule(layout, settings, tuple(hidden)), layout, settings, algo, tuple(seen))

    @property
    def env_settings(self) -> dict[str, Any]:
        """Return the keyword arguments for an env whose observations and actions are those that this policy expects."""
        return {**self.settings.plain(), "features": list(self.layout.names)}

    @cached_property
    def network(self) -> Network:
        """Return the policy's model converted to the form that compiled Numba code can run.

        Raise ValueError if the model does not fit the policy's observations.
        """
        return self.model.network(self.layout, self.settings)

    @property
    def uses_onnx(self) -> bool:
        """Return whether some or all of the model is an ONNX graph, which tradesim cannot train further."""
        return self.network.trunk.kind in (TrunkKind.CUSTOM, TrunkKind.ONNX)

    @property
    def memory_size(self) -> int:
        """Return the number of values in one env's memory, such as the width of a GRU."""
        return self.network.memory_size

    @property
    def forecast_rule(self) -> "Policy | None":
        """Return a baseline that trades this policy's return forecast through a no-trade band, or None without one."""
        if self.layout.forecast is None:
            return None
        return Policy.from_forecast(self.layout, self.settings, seen=self.seen)

    def __getstate__(self) -> dict[str, Any]:
        """Return what is pickled. That leaves out the cached network, which may hold an address in this process."""
        return {name: value for name, value in vars(self).items() if name != "network"}

    def having_seen(self, periods: Iterable[Period]) -> Self:
        """Return this policy with `periods` added to `seen`, the dates that count as in-sample for it."""
        added = [period for period in dict.fromkeys(periods) if period not in self.seen]
        return replace(self, seen=(*self.seen, *added)) if added else self

    def blank_memory(self, *envs: int) -> np.ndarray:
        """Return the all-zero recurrent state, such as a GRU's, that the policy starts an episode with.

        Its shape is (memory_size,), or (envs, memory_size) if a number of envs is given.
        """
        return self.network.blank_memory(*envs)

    def plan(self, context: DecisionContext) -> TargetPlan:
        """Tell a backtest how to trade from the current bar on.

        For a single symbol, the result holds the network, for the backtest to run at every bar. For a portfolio, it
        holds the target positions to keep until the next rebalance.
        """
        if not self.layout.portfolio:
            return TargetPlan(network=self.network)
        targets = self._checked_targets(context.observe(), context.simulation.settings)
        return context.hold_until_next_rebalance(targets)

    def portfolio_targets(self, observation: np.ndarray, settings: MarketSettings) -> np.ndarray:
        """Return each symbol's target position for a portfolio's scaled (symbols, values) observation.

        A target is NaN where the network's output for that symbol is not finite.
        """
        if isinstance(self.model, OnnxModel):
            return self.model.portfolio_targets(observation, settings)
        return portfolio_targets(self.network, self._reader, settings, observation)

    def lacks_action(self, targets: np.ndarray) -> bool:
        """Return whether NaN in these portfolio targets means that the network failed.

        It never does for an ONNX model, whose NaN means "keep the current position".
        """
        return bool(np.isnan(targets).any()) and not isinstance(self.model, OnnxModel)

    def _checked_targets(self, observation: np.ndarray, settings: MarketSettings) -> np.ndarray:
        """Return each symbol's target position for a portfolio's scaled observation. Raise if the network fails."""
        targets = self.portfolio_targets(observation, settings)
        if self.lacks_action(targets):
            raise no_action_error()
        return targets

    @cached_property
    def _reader(self) -> ObservationReader:
        return ObservationReader.of(self.layout)

    def __call__(self, observations: Any, memory: np.ndarray | None = None) -> Any:
        """Return the best action for an env's unscaled observation, or for each of a batch of them."""
        given = np.array(observations, np.float32, ndmin=1, order="C")
        if self.layout.portfolio:
            self._check_observations(given, dimensions=2, unit="values for each symbol")
            return self._portfolio_actions(given)
        self._check_observations(given, dimensions=1, unit="values")
        actions = self._single_actions(np.atleast_2d(given), memory)
        return actions[0] if given.ndim == 1 else actions

    def _check_observations(self, given: np.ndarray, dimensions: int, unit: str) -> None:
        """Raise InputError unless `given` is one finite observation of the size that the policy expects, or a batch.

        `dimensions` is the number of axes in one observation. `unit` is the error message's name for the last axis's
        items.
        """
        size = len(self.input_names)
        if given.ndim not in (dimensions, dimensions + 1) or given.shape[-1] != size:
            raise InputError(f"This policy observes {size} {unit}, not {given.shape[-1]}. Use policy.env_settings.")
        if not np.isfinite(given).all():
            raise InputError("An observation holds NaN or infinity, so the policy has no action for it.")

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """Return the name of each value that the policy expects in an env's observation.

        The return forecast is not among them, because the policy computes it from the others.
        """
        observed = self.layout.observed
        return observed if self.layout.forecast is None else observed[:-1]

    def _portfolio_actions(self, given: np.ndarray) -> np.ndarray:
        """Return the (..., symbols) target positions for unscaled (..., symbols, values) observations."""
        symbols, size = given.shape[-2:]
        rows = self._preprocess(given.reshape(-1, size))
        observations = rows.reshape(-1, symbols, rows.shape[1])
        targets = np.array([self._checked_targets(observation, self.settings) for observation in observations])
        return targets.reshape(given.shape[:-1])

    def _single_actions(self, given: np.ndarray, memory: np.ndarray | None) -> np.ndarray:
        """Return an action for each single-symbol env, given their unscaled (envs, values) observations.

        A recurrent policy needs its hidden state in `memory`, which is updated in place.
        """
        rows = self._preprocess(given)
        memories = self.blank_memory(len(rows))
        if not self.model.remembers:
            actions = self.network.actions(rows, memories)
        elif memory is None or memory.size != memories.size:
            raise InputError("This policy remembers. Give it memory=policy.blank_memory(envs), zeroed at each reset.")
        else:
            memories[:] = memory.reshape(memories.shape)
            actions = self.network.actions(rows, memories)
            memory[...] = memories.reshape(memory.shape)
        _require_actions(actions)
        return actions.astype(np.int64) if self.settings.action_type == "discrete" else actions[:, None]

    def _preprocess(self, rows: np.ndarray) -> np.ndarray:
        """Return rows of an env's observations as the network sees them: scaled in place, with the forecast added."""
        layout = self.layout
        if layout.scaling is None:
            return rows
        bar_size = len(layout.columns)
        for start in range(0, layout.window * bar_size, bar_size):
            layout.scaling.apply(rows[:, start : start + bar_size])
        if layout.forecast is None:
            return rows
        window_starts = rows.shape[1] * np.arange(len(rows))
        return np.c_[rows, layout.forecast.values(rows, window_starts)]

    def default_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the market settings that the policy was trained with, as defaults for the user's `given` ones.

        A cost that is given for all symbols replaces the per-symbol values that the policy has for it.
        """
        self._check_account_kind(given)
        saved = self.settings.plain()
        if saved["fee_bps"] == MarketSettings().fee_bps:  # left unset, a notice can still say that it is the default
            del saved["fee_bps"]
        for contract in saved["per_symbol"].values():
            for name in contract.keys() & given.keys():
                del contract[name]
        return saved

    def _check_account_kind(self, given: dict[str, Any]) -> None:
        """Raise InputError if `given` asks for the other kind of account, which the saved settings would not suit."""
        trained = self.settings.portfolio
        asked = MarketSettings.parse({"portfolio": given.get("portfolio", trained)}).portfolio
        if asked != trained:
            flag = "--portfolio" if asked else "--no-portfolio"
            raise InputError(
                f"The policy was trained with portfolio = {trained}, so it cannot run with {asked}. Leave {flag} out."
            )

    def check_fits(self, settings: MarketSettings) -> None:
        """Raise InputError if these settings would change the meaning of the policy's observations or actions."""
        for name in FIXED_SETTINGS:
            asked = getattr(settings, name)
            trained = getattr(self.settings, name)
            spells_out_features = name == "features" and asked == self.layout.names
            if asked != trained and not spells_out_features:
                raise InputError(f"The policy was trained with {name} = {trained}, so it cannot run with {asked}.")
        trained_with = self.settings.feature_fn
        is_other_code = trained_with and settings.feature_fn not in (trained_with, None)
        if is_other_code and "code" not in (settings.vouch or ()):
            raise InputError(
                f"The policy was trained with feature_fn = {trained_with}, and {settings.feature_fn} is other code. "
                "If it computes the same features, add --vouch code."
            )
        self.check_side_delay(settings)

    def check_side_delay(self, settings: MarketSettings, advice: str = "") -> None:
        """Raise InputError if the settings' `side_delay` would show the policy side data sooner than in training.

        Any `advice` ends the message.
        """
        asked = settings.side_delay if isinstance(settings, ReadSettings) else None
        trained = self.layout.side_delay
        if asked and trained and is_shorter_delay(asked, trained) and "side-delay" not in (settings.vouch or ()):
            message = (
                f"The policy was trained with side_delay = {trained}, so with {asked} it could see values before they "
                f"were published. Give --side-delay {trained} or, if they really are known sooner, --vouch side-delay."
            )
            raise InputError(f"{message} {advice}".rstrip())

    def weights_hash(self) -> str:
        """Return the SHA-256 of the model's arrays, the scaling and the forecast. Dates and settings do not count."""
        model_arrays, _ = self.model.parts()
        arrays = [*model_arrays.values(), *(self.layout.scaling or ())]
        if self.layout.forecast is not None:
            stored = self.layout.forecast.parts()
            arrays += [stored[name] for name in ("inputs", "low", "high", "weights", "band")]
        return hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in arrays)).hexdigest()

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the policy in a form for saving: its arrays by name, such as weights, and its metadata as a JSON dict.

        `from_parts` rebuilds the policy from the two.
        """
        layout = self.layout
        arrays, model_description = self.model.parts()
        if layout.scaling is not None:
            arrays |= storage.prefixed("scaling", layout.scaling._asdict())
        arrays |= storage.prefixed("learner", self.learner_state)
        if layout.forecast is not None:
            arrays |= storage.prefixed("forecast", layout.forecast.parts())
        description = {
            "kind": self.model.kind,
            **model_description,
            "algo": self.algo,
            "features_version": layout.version,
            "features": layout.names,
            "account": layout.account,
            "bar_ns": layout.bar_ns,
            "settings": self.settings.plain(),
            "seen": [period.plain() for period in self.seen],
        }
        if layout.side_delay:
            description["side_delay"] = layout.side_delay
        return arrays, description

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> Self:
        """Rebuild a saved policy from its named `arrays`, such as weights, and the JSON metadata in `description`.

        Raise KeyError or ValueError if they are incomplete, or this version of tradesim would run the policy wrongly.
        """
        arrays, description = migrations.upgrade_policy(arrays, description)
        kind = description["kind"]
        if kind not in KINDS:
            raise ValueError(f"its kind is {kind!r}, and this tradesim runs only {', '.join(KINDS)}")
        model = KINDS[kind].from_parts(arrays, description)
        settings = MarketSettings.parse(description["settings"])
        # An ONNX graph does its own scaling, and a strategy has no features.
        is_unscaled = kind in (OnnxModel.kind, StrategyPlaceholder.kind)
        scaling = None if is_unscaled else Scaling(arrays["scaling.mean"], arrays["scaling.deviation"])
        layout = _layout_from_parts(arrays, description, settings, scaling)
        seen = tuple(Period.parse(**period) for period in description["seen"])
        policy = cls(model, layout, settings, description["algo"], seen, storage.under("learner", arrays))
        can_scale = scaling is None or (np.isfinite(scaling).all() and scaling.deviation.all())
        if not (policy.network.is_finite() and can_scale):
            raise ValueError("its weights or its scaling are not finite")
        return policy

    def to_bytes(self) -> bytes:
        """Return the content of the policy's safetensors file. Equal policies give equal bytes."""
        arrays, description = self.parts()
        return storage.pack(arrays, description, FORMAT_VERSION)

    def save(self, path: Path) -> None:
        """Write the policy to a safetensors file."""
        write_bytes(path, self.to_bytes())


def _layout_from_parts(
    arrays: dict[str, np.ndarray], description: dict[str, Any], settings: MarketSettings, scaling: Scaling | None
) -> Layout:
    """Rebuild a saved policy's observation layout (its features, scaling and forecast) from the file's contents.

    Raise ValueError if the scaling does not match the features, or the account features are not this version's.
    """
    layout = Layout(
        names=tuple(description["features"]),
        window=settings.window,
        slow_timeframe=settings.slow_timeframe,
        bar_ns=description["bar_ns"],
        scaling=scaling,
        version=description["features_version"],
        portfolio=settings.portfolio,
        side_delay=description.get("side_delay"),
    )
    if tuple(description["account"]) != layout.account:
        raise ValueError(
            f"its account is {description['account']!r}, and this tradesim runs only {[*layout.account]!r}"
        )
    if scaling and {part.shape for part in scaling} != {(len(layout.columns),)}:
        raise ValueError("its scaling does not fit its features")
    forecast_arrays = storage.under("forecast", arrays)
    if not forecast_arrays:
        return layout
    return replace(layout, forecast=Forecast.from_parts(forecast_arrays, layout.window * len(layout.columns)))


def _require_actions(actions: np.ndarray) -> None:
    """Raise an error if any of these actions is NaN, which is how a network signals that it could not choose one."""
    if np.isnan(actions).any():
        raise no_action_error()

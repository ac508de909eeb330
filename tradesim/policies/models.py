"""The kinds of model that a saved policy can hold. Each can be stored, and turned into a compiled `Network`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tradesim import storage
from tradesim.engine.settings import MarketSettings
from tradesim.market.features import Layout
from tradesim.market.forecast import Forecast
from tradesim.policies.band import NoTradeBand
from tradesim.policies.encoders import Encoder, Gru, encoder_from_parts
from tradesim.policies.head import Head, HeadKind, action_positions, bracket_width
from tradesim.policies.imported import OnnxModel
from tradesim.policies.network import Network
from tradesim.policies.placeholder import StrategyPlaceholder
from tradesim.policies.trunk import Layer, Trunk, TrunkKind, pack_layers

Layers = list[Layer]


class Model(Protocol):
    """The trained part of a policy, which maps observations to actions."""

    kind: ClassVar[str]  # its name in stored files

    @property
    def hidden(self) -> list[int]:
        """Return the widths of the hidden layers, which further training must keep."""

    @property
    def remembers(self) -> bool:
        """Return whether the model carries a memory from one bar to the next."""

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Return the model as a `Network`, the flat arrays from which the compiled forward pass computes an action.

        Raise ValueError unless it fits the observations in `layout` and the actions in `settings`, since the forward
        pass checks no bounds.
        """

    def interpolate(self, toward: Self, share: float) -> Self:
        """Return a model whose weights are `share` of the way from this one's to those of another of the same shape."""

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the model's arrays and its JSON description, for storing."""

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> Self:
        """Rebuild a model from the named arrays and the JSON description that were saved in a policy file."""


@dataclass(frozen=True, eq=False)
class LayeredModel(ABC):
    """A `Model` of linear layers with ReLU between them, after an optional encoder. Each subclass adds a head."""

    head_parameters: ClassVar[dict[str, str]]  # the stored name of each of a subclass's fields, which are all numbers
    layers: Layers
    encoder: Encoder | None = field(default=None, kw_only=True)

    @property
    def hidden(self) -> list[int]:
        """Return the widths of the hidden layers."""
        return [bias.size for _, bias in self.layers[:-1]]

    @property
    def remembers(self) -> bool:
        """Return whether the model has a GRU, which carries a memory from one bar to the next."""
        return isinstance(self.encoder, Gru)

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Return the model as a `Network`, the flat arrays from which the compiled forward pass computes an action.

        Raise ValueError if it does not fit the observations in `layout` or the actions in `settings`.
        """
        trunk = self._trunk(layout, settings)
        head = self._head(_plain_head(layout, settings), layout.forecast)
        if layout.portfolio and self.remembers:
            raise ValueError("it is for a portfolio, and a portfolio's network cannot have a memory")
        if layout.portfolio and head.kind != HeadKind.BANDED:
            raise ValueError("it is for a portfolio, and has no no-trade band")
        return Network(trunk, head)

    def _trunk(self, layout: Layout, settings: MarketSettings) -> Trunk:
        """Pack the encoder and layers into a `Trunk` for the compiled forward pass. Raise ValueError on a bad size."""
        sizes = self._sizes(layout, settings)
        if self.encoder:
            sizes[0] += self.encoder.width
        needed_shapes = [((outputs, inputs), (outputs,)) for inputs, outputs in pairwise(sizes)]
        if [(weight.shape, bias.shape) for weight, bias in self.layers] != needed_shapes:
            raise ValueError("its layers do not fit its features and actions")
        trunk = Trunk(TrunkKind.MLP.value, np.array(sizes, np.int64), pack_layers(self.layers))
        return self.encoder.prepend_to(trunk) if self.encoder else trunk

    def _sizes(self, layout: Layout, settings: MarketSettings) -> list[int]:
        """Return the numbers of inputs, hidden units and outputs that the layers must have, without any encoder."""
        return _layer_sizes(layout, settings, self.hidden)

    @abstractmethod
    def _head(self, plain: Head, forecast: Forecast | None) -> Head:
        """Return the parameters that turn this network's outputs into an action, such as a no-trade band's width.

        Each subclass starts from `plain`, which maps the outputs directly to actions.
        """

    def interpolate(self, toward: Self, share: float) -> Self:
        """Return a model whose layers and head parameters are `share` of the way from this one's to another's."""

        def between(old: Any, new: Any) -> Any:
            return old + share * (new - old)

        layers = [
            (between(weight, new_weight), between(bias, new_bias))
            for (weight, bias), (new_weight, new_bias) in zip(self.layers, toward.layers, strict=True)
        ]
        parameters = {name: between(getattr(self, name), getattr(toward, name)) for name in self.head_parameters}
        return replace(self, layers=layers, **parameters)

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the model's arrays and its JSON description, for storing."""
        arrays = storage.prefixed("encoder", self.encoder.parts()) if self.encoder else {}
        for index, (weight, bias) in enumerate(self.layers):
            arrays[f"layers.{index}.weight"] = weight
            arrays[f"layers.{index}.bias"] = bias
        parameters = {stored: getattr(self, name) for name, stored in self.head_parameters.items()}
        return arrays, {"layers": len(self.layers), "activation": "relu", **parameters}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> Self:
        """Rebuild a model from the weight arrays and the JSON description that were saved in a policy file.

        Raise KeyError if an entry is missing, or ValueError if the activation is not ReLU.
        """
        if description["activation"] != "relu":
            raise ValueError(f"its activation is {description['activation']!r}, and this tradesim runs only 'relu'")
        layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(description["layers"])]
        parameters = {name: description[stored] for name, stored in cls.head_parameters.items()}
        return cls(layers, encoder=encoder_from_parts(storage.under("encoder", arrays)), **parameters)


@dataclass(frozen=True, eq=False)
class Perceptron(LayeredModel):
    """An MLP that scores each discrete action, or gives one continuous target.

    With a nonzero `rule_weight`, its outputs are a residual on top of a rule that trades the return forecast through a
    no-trade band.
    """

    kind: ClassVar[str] = "mlp"
    head_parameters: ClassVar[dict[str, str]] = {"hold_bias": "hold_bias", "rule_weight": "rule_weight"}
    hold_bias: float = 0.0  # added to the score of the action that keeps the position
    rule_weight: float = 0.0  # multiplies the band rule's scores; with continuous actions, it only switches the rule on

    def _head(self, plain: Head, forecast: Forecast | None) -> Head:
        """Return the parameters that turn this network's outputs into an action, starting from the defaults in `plain`.

        They add a bonus for keeping the current position (`hold_bias`). With a nonzero `rule_weight`, they also add a
        rule that trades the return `forecast` through a no-trade band.
        """
        head = plain._replace(hold_bias=float(self.hold_bias), rule_weight=float(self.rule_weight))
        if not self.rule_weight:
            return head
        rule = _required(forecast).rule
        if plain.kind == HeadKind.CONTINUOUS:
            return head._replace(kind=HeadKind.CONTINUOUS_WITH_RULE.value, band=NoTradeBand.from_rule(rule))
        if rule is None:
            return head._replace(kind=HeadKind.DISCRETE_FLAT.value, flat_action=int(np.abs(head.positions).argmin()))
        return head._replace(
            kind=HeadKind.DISCRETE_WITH_RULE.value,
            threshold=float(rule.threshold),
            risk_aversion=float(rule.risk_aversion),
            rate=float(rule.rate),
        )


@dataclass(frozen=True, eq=False)
class QPerceptron(Perceptron):
    """DQN's MLP, which scores each discrete action's position, and also the size of the order that would reach it.

    Its first outputs are the positions' scores. The rest are the scores for each unit traded in each bracket of sizes.
    """

    kind: ClassVar[str] = "q"

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Return the model as a `Network`. Raise ValueError if it does not fit the observations or the actions."""
        if settings.action_type != "discrete":
            raise ValueError("it scores discrete actions, and its settings have none")
        trunk, head = super().network(layout, settings)
        return Network(trunk, head._replace(bracket_width=bracket_width(settings)))

    def _sizes(self, layout: Layout, settings: MarketSettings) -> list[int]:
        """Return the numbers of inputs, hidden units and outputs: one for each action, and one for each bracket."""
        *sizes, actions = _layer_sizes(layout, settings, self.hidden)
        return [*sizes, 2 * actions - 1]


@dataclass(frozen=True, eq=False)
class BandedPerceptron(LayeredModel):
    """An MLP that gives an ideal position, toward which the policy trades only when it is over `half_width` away.

    The ideal position, the centre of this no-trade band, is the MLP's one output plus `signal_gain` times the return
    forecast. Each decision trades the fraction `rate` of the way to the band's edge.
    """

    kind: ClassVar[str] = "banded"
    head_parameters: ClassVar[dict[str, str]] = {"signal_gain": "lean", "half_width": "width", "rate": "rate"}
    signal_gain: float
    half_width: float
    rate: float = 1.0

    def _head(self, plain: Head, forecast: Forecast | None) -> Head:
        """Return `plain`, the default mapping from network outputs to actions, with this model's no-trade band added.

        Raise ValueError unless actions are continuous, or if the model needs a return `forecast` and it is None.
        """
        if plain.kind != HeadKind.CONTINUOUS or self.half_width < 0 or not 0 < self.rate <= 1:
            raise ValueError("its band does not fit its actions")
        if self.signal_gain:
            _required(forecast)
        band = NoTradeBand(float(self.signal_gain), float(self.half_width), float(self.rate))
        return plain._replace(kind=HeadKind.BANDED.value, band=band)


KINDS: dict[str, type[Model]] = {
    model.kind: model for model in (Perceptron, QPerceptron, BandedPerceptron, OnnxModel, StrategyPlaceholder)
}


def band_rule(layout: Layout, settings: MarketSettings, hidden: Sequence[int] = ()) -> Perceptron | BandedPerceptron:
    """Return an untrained model that trades the return forecast in `layout` through a no-trade band.

    Its layers, of the widths `hidden`, are all zeros, so they add nothing to that rule. If the forecast has no signal,
    the model holds whichever of `settings.positions` is nearest to flat.
    """
    sizes = _layer_sizes(layout, settings, hidden)
    layers = [
        (np.zeros((outputs, inputs), np.float32), np.zeros(outputs, np.float32)) for inputs, outputs in pairwise(sizes)
    ]
    if layout.portfolio:
        return BandedPerceptron(layers, *NoTradeBand.from_rule(_required(layout.forecast).rule))
    return Perceptron(layers, rule_weight=1.0)


def _layer_sizes(layout: Layout, settings: MarketSettings, hidden: Sequence[int]) -> list[int]:
    """Return the numbers of inputs, hidden units and outputs of a network without an encoder."""
    inputs = len(layout.network_inputs)
    if layout.portfolio:  # it also sees the mean observation over the symbols
        inputs *= 2
    outputs = len(settings.positions) if settings.action_type == "discrete" else 1
    return [inputs, *hidden, outputs]


def _plain_head(layout: Layout, settings: MarketSettings) -> Head:
    """Return the default `Head`, which maps network outputs directly to actions, with no bias, band or forecast."""
    kind = HeadKind.DISCRETE if settings.action_type == "discrete" else HeadKind.CONTINUOUS
    observed = layout.observed
    low, high = settings.target_range
    return Head(
        kind.value,
        position_index=observed.index("position"),
        forecast_index=len(observed) - 1,
        positions=action_positions(settings),
        low=float(low),
        high=float(high),
        position_unit=float(settings.largest_position),
    )


def _required(forecast: Forecast | None) -> Forecast:
    """Return `forecast` unchanged, or raise ValueError if it is None, for a model that needs a return forecast."""
    if forecast is None:
        raise ValueError("it follows a forecast, and has none")
    return forecast

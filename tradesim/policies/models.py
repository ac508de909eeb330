"""The kinds of model that a saved policy can hold. Each lays itself out for the one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.market.features import Layout
from tradesim.policies.network import Network, held_positions


class Model(Protocol):
    kind: ClassVar[str]

    @property
    def hidden(self) -> list[int]:
        """The widths of the hidden layers that training would go on with."""

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Raises ValueError unless it fits these observations and actions, since the forward pass trusts it."""

    def moved(self, toward: Self, share: float) -> Self:
        """With its weights this share of the way to those of another of its shape."""

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Its arrays and its description."""

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self: ...


@dataclass(frozen=True, eq=False)
class Perceptron:
    """Linear layers with ReLU between them. With a `rule_weight`, they only correct the forecast's band rule."""

    kind: ClassVar[str] = "mlp"
    layers: list[tuple[np.ndarray, np.ndarray]]  # (weight, bias) as torch keeps them, the weight (outputs, inputs)
    hold_bias: float = 0.0
    rule_weight: float = 0.0

    @classmethod
    def band_rule(cls, layout: Layout, settings: MarketSettings, hidden: Sequence[int] = ()) -> Self:
        """The rule alone. On a forecast of nothing, it goes as near to flat as `positions` let it."""
        sizes = [len(layout.observed), *hidden, max(len(held_positions(settings)), 1)]
        layers = [(np.zeros((outputs, inputs), "f4"), np.zeros(outputs, "f4")) for inputs, outputs in pairwise(sizes)]
        return cls(layers, rule_weight=1.0)

    @property
    def hidden(self) -> list[int]:
        return [bias.size for _, bias in self.layers[:-1]]

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        held, positions = held_positions(settings), settings.positions
        sizes = [len(layout.observed), *self.hidden, max(len(held), 1)]
        needed = [((outputs, inputs), (outputs,)) for inputs, outputs in pairwise(sizes)]
        if [(weight.shape, bias.shape) for weight, bias in self.layers] != needed:
            raise ValueError("its layers do not fit its features and actions")
        if self.rule_weight and layout.forecast is None:
            raise ValueError("it follows a forecast, and has none")
        weights = np.concatenate([part for weight, bias in self.layers for part in (bias, weight.T.ravel())])
        return Network(
            np.array(sizes, np.int64),
            weights.astype(np.float32),
            layout.observed.index("position"),
            held,
            float(self.hold_bias),
            min(positions),
            max(positions),
            float(self.rule_weight),
            *((layout.forecast.band, layout.forecast.risk) if layout.forecast else ()),
        )

    def moved(self, toward: Self, share: float) -> Self:
        layers = [
            (weight + share * (new_weight - weight), bias + share * (new_bias - bias))
            for (weight, bias), (new_weight, new_bias) in zip(self.layers, toward.layers, strict=True)
        ]
        return replace(self, layers=layers, hold_bias=self.hold_bias + share * (toward.hold_bias - self.hold_bias))

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays: dict[str, np.ndarray] = {}
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
        about = {"layers": len(self.layers), "activation": "relu", "hold_bias": self.hold_bias}
        return arrays, about | {"rule_weight": self.rule_weight}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        if about["activation"] != "relu":
            raise ValueError(f"its activation is {about['activation']!r}, and this tradesim runs only 'relu'")
        layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(about["layers"])]
        return cls(layers, about["hold_bias"], about.get("rule_weight", 0.0))


KINDS: dict[str, type[Model]] = {model.kind: model for model in (Perceptron,)}

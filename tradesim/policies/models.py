"""The kinds of model that a saved policy can hold. Each lays itself out for the one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tradesim import storage
from tradesim.engine.settings import MarketSettings
from tradesim.market.features import Layout
from tradesim.policies.encoders import Encoder, Gru, encoder_of
from tradesim.policies.imported import Imported
from tradesim.policies.network import Network, action_positions, laid_out


class Model(Protocol):
    kind: ClassVar[str]

    @property
    def hidden(self) -> list[int]:
        """The widths of the hidden layers that training would go on with."""

    @property
    def remembers(self) -> bool: ...

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Raises ValueError unless it fits these observations and actions, since the forward pass trusts it."""

    def interpolate(self, toward: Self, share: float) -> Self:
        """With its weights this share of the way to those of another of its shape."""

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Its arrays and its description."""

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self: ...


Layers = list[tuple[np.ndarray, np.ndarray]]  # (weight, bias) as torch keeps them, the weight (outputs, inputs)


@dataclass(frozen=True, eq=False)
class _Layered:
    """Linear layers with ReLU between them. A kind's other fields are single numbers."""

    layers: Layers
    encoder: Encoder | None = field(default=None, kw_only=True)

    @staticmethod
    def sizes(layout: Layout, settings: MarketSettings, hidden: Sequence[int]) -> list[int]:
        """A portfolio's network also sees the mean over its symbols."""
        return [len(layout.observed) * (1 + layout.portfolio), *hidden, max(len(action_positions(settings)), 1)]

    @property
    def hidden(self) -> list[int]:
        return [bias.size for _, bias in self.layers[:-1]]

    @property
    def remembers(self) -> bool:
        return isinstance(self.encoder, Gru)

    def interpolate(self, toward: Self, share: float) -> Self:
        layers = [
            (weight + share * (new_weight - weight), bias + share * (new_bias - bias))
            for (weight, bias), (new_weight, new_bias) in zip(self.layers, toward.layers, strict=True)
        ]
        numbers = {name: old + share * (getattr(toward, name) - old) for name, old in self._numbers().items()}
        return replace(self, layers=layers, **numbers)

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays = storage.prefixed("encoder", self.encoder.parts() if self.encoder else {})
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
        return arrays, {"layers": len(self.layers), "activation": "relu", **self._numbers()}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        if about["activation"] != "relu":
            raise ValueError(f"its activation is {about['activation']!r}, and this tradesim runs only 'relu'")
        layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(about["layers"])]
        numbers = (about[number.name] for number in fields(cls)[2:])
        return cls(layers, *numbers, encoder=encoder_of(storage.under("encoder", arrays)))

    def _numbers(self) -> dict[str, Any]:
        return {number.name: getattr(self, number.name) for number in fields(self)[2:]}

    def _network(self, layout: Layout, settings: MarketSettings, follows_forecast: bool) -> Network:
        sizes = self.sizes(layout, settings, self.hidden)
        sizes[0] += self.encoder.width if self.encoder else 0
        needed = [((outputs, inputs), (outputs,)) for inputs, outputs in pairwise(sizes)]
        if [(weight.shape, bias.shape) for weight, bias in self.layers] != needed:
            raise ValueError("its layers do not fit its features and actions")
        if follows_forecast and layout.forecast is None:
            raise ValueError("it follows a forecast, and has none")
        if self.remembers and layout.portfolio:
            raise ValueError("it is a portfolio's, and has a memory")
        network = Network(
            np.array(sizes, np.int64),
            laid_out(self.layers),
            sizes[0] - len(layout.observed) + layout.observed.index("position"),
            action_positions(settings),
            0.0,
            *settings.target_range,
            unit=settings.largest_position,
            listed_at=layout.observed.index("listed") if layout.portfolio else 0,
        )
        return self.encoder.before(network) if self.encoder else network


@dataclass(frozen=True, eq=False)
class Perceptron(_Layered):
    """It scores the actions. With a `rule_weight`, it only corrects the forecast's band rule."""

    kind: ClassVar[str] = "mlp"
    hold_bias: float = 0.0
    rule_weight: float = 0.0

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        band, risk = (layout.forecast.band, layout.forecast.risk) if layout.forecast else (1.0, 1.0)
        return self._network(layout, settings, bool(self.rule_weight))._replace(
            hold_bias=float(self.hold_bias), rule_weight=float(self.rule_weight), band=band, risk=risk
        )


@dataclass(frozen=True, eq=False)
class BandedPerceptron(_Layered):
    """Its output plus `lean` times the forecast is an aim. The position moves only as far as the nearer edge of a band
    round that, which is the best way to trade under proportional costs (Imaki et al., 2021)."""

    kind: ClassVar[str] = "banded"
    lean: float
    width: float

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        if settings.action_type != "continuous" or self.width < 0:
            raise ValueError("its band does not fit its actions")
        return self._network(layout, settings, bool(self.lean))._replace(lean=float(self.lean), width=float(self.width))


def band_rule(layout: Layout, settings: MarketSettings, hidden: Sequence[int] = ()) -> Perceptron | BandedPerceptron:
    """The forecast's rule alone. On a forecast of nothing, it goes as near to flat as `positions` let it."""
    assert layout.forecast is not None
    sizes = _Layered.sizes(layout, settings, hidden)
    layers = [(np.zeros((outputs, inputs), "f4"), np.zeros(outputs, "f4")) for inputs, outputs in pairwise(sizes)]
    return (
        BandedPerceptron(layers, *layout.forecast.lean_and_width)
        if layout.portfolio
        else Perceptron(layers, rule_weight=1.0)
    )


KINDS: dict[str, type[Model]] = {"mlp": Perceptron, "banded": BandedPerceptron, "onnx": Imported}

"""A policy that is all one ONNX graph: from the env's observation, and perhaps a memory, to the action."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError
from tradesim.market.features import Layout
from tradesim.policies.graph import Callback, Graph
from tradesim.policies.network import Network, action_positions


def action_of(answer: np.ndarray, settings: MarketSettings) -> Any:
    """Of another library's model, for one observation. It may score the actions, and may overshoot a Box."""
    if answer.dtype.kind not in "biuf":
        return answer
    if settings.action_type == "continuous":
        return answer.ravel().clip(*(settings.weight_range if settings.portfolio else settings.target_range))
    return answer.argmax() if answer.size == len(settings.positions) and np.isfinite(answer).all() else answer


@dataclass(frozen=True, eq=False)
class Imported:
    kind: ClassVar[str] = "onnx"
    graph: Graph
    _callbacks: list[Callback] = field(default_factory=list, repr=False)  # which its networks point to

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, (self.graph,)

    @property
    def hidden(self) -> list[int]:
        return []

    @property
    def remembers(self) -> bool:
        return len(self.graph.inputs) > 1

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        size, memory = len(layout.observed), self.graph.inputs[1].shape[-1] if self.remembers else 0
        if isinstance(taken := self.graph.inputs[0].shape[-1], int) and taken != size:
            raise ValueError(
                f"its graph takes {taken} values, and an observation has {size}: {', '.join(layout.observed)}"
            )
        if not isinstance(memory, int) or (memory and layout.portfolio):
            raise ValueError("its second input is not one symbol's memory, of a fixed size")
        if not layout.portfolio:
            answers = self.graph(*(np.zeros((1, width), np.float32) for width in (size, memory) if width))
            if memory and [answer.shape for answer in answers[1:2]] != [(1, memory)]:
                raise ValueError("its second output is not its memory")

        def decide(observation: np.ndarray, remembered: np.ndarray) -> float:
            answer, *rest = self.graph(observation, *[remembered] * self.remembers)
            remembered[:] = rest[0] if memory else 0
            return _checked(np.asarray(action_of(answer, settings)), settings)

        self._callbacks.append(callback := Callback(decide, size, memory))
        nothing = Network.absent()._replace(sizes=np.array([size]), held=action_positions(settings))
        return nothing._replace(memory=memory, callback=callback.address)

    def weights(self, observation: np.ndarray, settings: MarketSettings) -> np.ndarray:
        """A portfolio's, for (symbols, values)."""
        try:
            weights = action_of(self.graph(observation[None])[0], settings).astype(float)
        except ValueError as error:
            raise InputError(f"The ONNX policy does not fit these bars: {error}") from None
        if weights.shape != observation.shape[:1]:
            raise InputError(f"The ONNX policy gave {weights.size:,} weights for {len(observation):,} symbols.")
        return weights

    def interpolate(self, toward: Self, share: float) -> Self:
        return toward

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return {"onnx": np.frombuffer(self.graph.content, np.uint8)}, {}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Self:
        return cls(Graph(arrays["onnx"].tobytes()))


def _checked(action: np.ndarray, settings: MarketSettings) -> float:
    discrete = settings.action_type == "discrete"
    if action.size != 1 or not (action.item() in range(len(settings.positions)) if discrete else np.isfinite(action)):
        raise InputError(f"The ONNX policy gave the bad action {action.ravel()!s:.60}. {settings.action_rule}")
    unit = settings.largest_position  # a target is rounded as it will be observed, so that holding it is no order
    return float(action.item()) if discrete else float(np.float32(action.item() / unit)) * unit

"""A policy model loaded from an ONNX graph, which maps an observation and any recurrent state to an action."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError
from tradesim.market.features import Layout
from tradesim.policies.graph import Callback, Graph
from tradesim.policies.head import Head, HeadKind, round_as_observed
from tradesim.policies.network import Network
from tradesim.policies.trunk import Trunk, TrunkKind


def action_from_output(output: np.ndarray, settings: MarketSettings) -> Any:
    """Return the action that another library's model means by its output for one observation.

    A score for each discrete action becomes the best action, and a continuous output is clipped to its range.
    Anything else is returned unchanged, for the caller to check.
    """
    if output.dtype.kind not in "biuf":
        return output
    if settings.action_type == "continuous":
        low, high = settings.weight_range if settings.portfolio else settings.target_range
        return output.ravel().clip(low, high)
    is_scores = output.size == len(settings.positions) and np.isfinite(output).all()
    return output.argmax() if is_scores else output


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """A `Model` that is an ONNX graph. It takes unscaled observations, and cannot be trained further."""

    kind: ClassVar[str] = "onnx"
    graph: Graph
    _callbacks: list[Callback] = field(default_factory=list, repr=False)  # kept alive for the networks that call them

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the ONNX graph, since compiled code calls it by an address that is local to this process."""
        return OnnxModel, (self.graph,)

    @property
    def hidden(self) -> list[int]:
        """Return an empty list of hidden-layer widths, since an ONNX graph cannot be trained further."""
        return []

    @property
    def remembers(self) -> bool:
        """Return whether the graph has a second input, which is a memory that it carries from bar to bar."""
        return len(self.graph.inputs) > 1

    def network(self, layout: Layout, settings: MarketSettings) -> Network:
        """Return a `Network` through which compiled backtests call back into Python to run the ONNX graph.

        Raise ValueError if the graph's inputs do not fit the observations in `layout`.
        """
        size = len(layout.observed)
        memory_size = self._check_inputs(layout)

        def decide(observation: np.ndarray, memory: np.ndarray) -> float:
            if memory_size:
                output, next_memory, *_ = self.graph(observation, memory)
                memory[:] = next_memory
            else:
                output = self.graph(observation)[0]
            return _checked_action(np.asarray(action_from_output(output, settings)), settings)

        callback = Callback(decide, size, memory_size)
        self._callbacks.append(callback)
        trunk = Trunk(TrunkKind.ONNX.value, np.array([size]), memory_size=memory_size, callback=callback.address)
        return Network(trunk, Head(HeadKind.ABSENT.value))

    def _check_inputs(self, layout: Layout) -> int:
        """Check that the graph's inputs fit the observation layout, and return the size of its recurrent state, or 0.

        Raise ValueError if they do not fit.
        """
        size = len(layout.observed)
        input_size = self.graph.inputs[0].shape[-1]
        if isinstance(input_size, int) and input_size != size:
            raise ValueError(
                f"its graph takes {input_size} values, and an observation has {size}: {', '.join(layout.observed)}"
            )
        memory_size = self.graph.inputs[1].shape[-1] if self.remembers else 0
        is_portfolio = layout.portfolio
        if not isinstance(memory_size, int) or (memory_size and is_portfolio):
            raise ValueError("its second input is not one symbol's memory, of a fixed size")
        if not is_portfolio:  # a portfolio's number of symbols is not known yet
            self._try_on_zeros(size, memory_size)
        return memory_size

    def _try_on_zeros(self, size: int, memory_size: int) -> None:
        """Test the ONNX graph on an all-zero observation of `size` values, and raise ValueError if it fails.

        A recurrent graph (`memory_size` > 0) must also return its next hidden state as its second output.
        """
        inputs = [np.zeros((1, width), np.float32) for width in (size, memory_size) if width]
        outputs = self.graph(*inputs)
        if memory_size and (len(outputs) < 2 or outputs[1].shape != (1, memory_size)):
            raise ValueError("its second output is not its memory")

    def portfolio_targets(self, observation: np.ndarray, settings: MarketSettings) -> np.ndarray:
        """Return the graph's target for each symbol of a portfolio, given a (symbols, values) observation."""
        try:
            output = self.graph(observation[None])[0]
            targets = action_from_output(output, settings).astype(float)
        except ValueError as error:
            raise InputError(f"The ONNX policy does not fit these bars: {error}") from None
        if targets.shape != (len(observation),):
            raise InputError(
                f"The ONNX policy gave {targets.size:,} weights for {len(observation):,} symbols. "
                "Its first output must have one weight for each symbol."
            )
        return targets

    def interpolate(self, toward: Self, share: float) -> Self:
        """Return `toward` unchanged, since the weights of ONNX graphs cannot be interpolated."""
        return toward

    def parts(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return what a policy file stores of this model: the ONNX graph as a named byte array, and an empty dict."""
        return self.graph.parts(), {}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], description: dict[str, Any]) -> Self:
        """Rebuild the model from the ONNX graph's bytes, which a policy file stores in `arrays`."""
        return cls(Graph.from_parts(arrays))


def _checked_action(action: np.ndarray, settings: MarketSettings) -> float:
    """Return a graph's action as one number. Raise InputError if it is not a valid action."""
    if action.size == 1:
        value = action.item()
        if settings.action_type == "discrete":
            if value in range(len(settings.positions)):
                return float(value)
        elif np.isfinite(action):
            return float(round_as_observed(value, settings.largest_position))
    raise InputError(f"The ONNX policy gave the bad action {action.ravel()!s:.60}. {settings.action_rule}")

"""What may come before a model's layers. They then see its values, followed by the observation."""

from typing import NamedTuple, Self

import numpy as np

from tradesim.policies.graph import Callback, Graph
from tradesim.policies.network import Network, laid_out


class Gru(NamedTuple):
    """As torch's `GRUCell` keeps them: the reset, update and new gates, one above the other."""

    weight_ih: np.ndarray
    bias_ih: np.ndarray
    weight_hh: np.ndarray
    bias_hh: np.ndarray

    @property
    def width(self) -> int:
        return self.weight_hh.shape[-1]

    def before(self, network: Network) -> Network:
        inputs, gates = network.sizes[0] - self.width, 3 * self.width
        if [part.shape for part in self] != [(gates, inputs), (gates,), (gates, self.width), (gates,)]:
            raise ValueError("its GRU does not fit its features")
        return network._replace(memory=self.width, gates=laid_out([self[:2], self[2:]]))

    def parts(self) -> dict[str, np.ndarray]:
        return self._asdict()


class CustomEncoder:
    """The user's own network, from one row of inputs to one row of `width` values."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.inputs = graph, graph.inputs[0].shape[1]
        self.width = graph(np.zeros((1, self.inputs), np.float32))[0].shape[1]
        self._callback = Callback(self._encode, self.inputs, self.width)

    def __reduce__(self) -> tuple[type[Self], tuple[Graph]]:
        return type(self), (self.graph,)

    def before(self, network: Network) -> Network:
        if network.sizes[0] != self.width + self.inputs:
            raise ValueError("its own network does not fit its features")
        return network._replace(memory=self.width, callback=self._callback.address)

    def parts(self) -> dict[str, np.ndarray]:
        return {"onnx": np.frombuffer(self.graph.content, np.uint8)}

    def _encode(self, inputs: np.ndarray, values: np.ndarray) -> float:
        values[:] = self.graph(inputs)[0]
        return 0.0


Encoder = Gru | CustomEncoder


def encoder_of(arrays: dict[str, np.ndarray]) -> Encoder | None:
    if "onnx" in arrays:
        return CustomEncoder(Graph(arrays["onnx"].tobytes()))
    return Gru(*(arrays[name] for name in Gru._fields)) if arrays else None

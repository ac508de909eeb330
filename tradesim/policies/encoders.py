"""Optional observation encoders (a GRU or the user's network), whose output joins the observation as MLP input."""

from typing import NamedTuple, Self

import numpy as np

from tradesim.policies.graph import Callback, Graph
from tradesim.policies.trunk import GRU_GATES, Layer, Trunk, TrunkKind, pack_layers


class Gru(NamedTuple):
    """A GRU cell's weights, as `torch.nn.GRUCell` keeps them, with the reset, update and candidate gates stacked."""

    weight_ih: np.ndarray  # (3 × width, inputs)
    bias_ih: np.ndarray  # (3 × width,)
    weight_hh: np.ndarray  # (3 × width, width)
    bias_hh: np.ndarray  # (3 × width,)

    @property
    def width(self) -> int:
        """Return the size of the hidden state."""
        return self.weight_hh.shape[-1]

    @property
    def input_layer(self) -> Layer:
        """Return the linear layer from the observation to the gates."""
        return self.weight_ih, self.bias_ih

    @property
    def memory_layer(self) -> Layer:
        """Return the linear layer from the hidden state to the gates."""
        return self.weight_hh, self.bias_hh

    def prepend_to(self, trunk: Trunk) -> Trunk:
        """Return a copy of `trunk`, a policy's packed MLP, that runs this GRU first and feeds its state to the MLP.

        Raise ValueError unless the MLP's input size is that of the hidden state plus the observation.
        """
        inputs = trunk.sizes[0] - self.width
        gates = GRU_GATES * self.width
        if [part.shape for part in self] != [(gates, inputs), (gates,), (gates, self.width), (gates,)]:
            raise ValueError("its GRU does not fit its features")
        packed = pack_layers([self.input_layer, self.memory_layer])
        return trunk._replace(kind=TrunkKind.GRU.value, memory_size=self.width, gates=packed)

    def parts(self) -> dict[str, np.ndarray]:
        """Return the weights as named arrays, for storing."""
        return self._asdict()


class CustomEncoder:
    """The user's own network, as an ONNX graph that encodes one observation as extra inputs for the policy's MLP.

    The observation has `inputs` values, and its encoding has `width`.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inputs = graph.inputs[0].shape[1]
        trial_output = graph(np.zeros((1, self.inputs), np.float32))[0]
        self.width = trial_output.shape[1]
        self._callback = Callback(self._encode, self.inputs, self.width)

    def __reduce__(self) -> tuple[type[Self], tuple[Graph]]:
        """Pickle only the ONNX graph, since compiled code calls it by an address that is local to this process."""
        return type(self), (self.graph,)

    def prepend_to(self, trunk: Trunk) -> Trunk:
        """Return a copy of `trunk`, a policy's packed MLP, that runs this encoder first and feeds the MLP its output.

        Raise ValueError unless the MLP's input size is that of the encoding plus the observation.
        """
        if trunk.sizes[0] != self.width + self.inputs:
            raise ValueError("its custom network does not fit its features")
        return trunk._replace(kind=TrunkKind.CUSTOM.value, memory_size=self.width, callback=self._callback.address)

    def parts(self) -> dict[str, np.ndarray]:
        """Return the graph as a named array of bytes, for storing."""
        return self.graph.parts()

    def _encode(self, inputs: np.ndarray, outputs: np.ndarray) -> float:
        """Write the encoding of `inputs` into `outputs`, and return 0 for success."""
        outputs[:] = self.graph(inputs)[0]
        return 0.0


Encoder = Gru | CustomEncoder


def encoder_from_parts(arrays: dict[str, np.ndarray]) -> Encoder | None:
    """Return the encoder that was stored as these arrays, or None if there are none."""
    if not arrays:
        return None
    if "onnx" in arrays:
        return CustomEncoder(Graph.from_parts(arrays))
    return Gru(*(arrays[name] for name in Gru._fields))

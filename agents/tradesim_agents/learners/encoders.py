"""The encoders that PPO can train beneath its actor and critic: a GRU, or a custom torch module.

Each maps (observations, memory) to `width` values for each row, which are also the next step's memory.
"""

import copy
import io
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.errors import InputError
from tradesim.policies import CustomEncoder, Graph, Gru
from tradesim_agents.learners.networks import to_numpy

LONGEST_MEMORY = 100  # bars that the GRU's slowest unit averages over at first
CHECKED_ROWS = 32  # random rows on which a custom network is compared with its ONNX graph
ONNX_TOLERANCE = 1e-3  # in that comparison, as a share of the largest output


class GruEncoder(nn.Module):
    """A GRU that also learns to predict the next return, since rewards are too noisy to teach it what to remember."""

    sequence_length = 32  # bars that a gradient goes back through

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.cell = nn.GRUCell(inputs, width)
        self.prediction = nn.Linear(width, 1, bias=False)
        # Chrono initialisation (Tallec and Ollivier, 2018): each unit starts as an average over its own number of bars.
        with torch.no_grad():
            self.cell.bias_ih.zero_()
            self.cell.bias_hh.zero_()
            update_gate = slice(width, 2 * width)
            self.cell.bias_hh[update_gate] = torch.linspace(1, np.log(LONGEST_MEMORY), width)

    def forward(self, observations: Tensor, memory: Tensor) -> Tensor:
        """Return the (batch, width) memory after seeing one more observation in each row."""
        return self.cell(observations, memory)

    def export(self) -> Gru:
        """Return the GRU's weights in the form that a saved policy holds them."""
        return Gru(*(to_numpy(getattr(self.cell, name)) for name in Gru._fields))


class ModuleEncoder(nn.Module):
    """An encoder that wraps a copy of the user's torch module.

    The module stays in eval mode, since dropout or batch statistics would add noise to PPO's probability ratios.
    """

    sequence_length = 1

    def __init__(self, inputs: int, module: nn.Module) -> None:
        """Copy the module, and check that it can serve as an encoder.

        Raise an InputError unless it accepts (batch, inputs) tensors, treats each row independently, and exports to
        ONNX.
        """
        super().__init__()
        self.inputs = inputs
        self.module = copy.deepcopy(module).cpu().float().eval()
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass in eval mode, which only turns dropout off
                part.dropout = 0.0
                part.train()
        self.width = self._measure_width()
        self._check_rows_are_independent()
        self.export()  # so that a module that cannot be stored is refused before it trains

    def _measure_width(self) -> int:
        """Return how many values the module gives for each row, by running it once."""
        try:
            values = self.module(torch.zeros(2, self.inputs))
        except RuntimeError as error:
            raise InputError(
                f"network must take rows of {self.inputs} values here, and said: {error}. "
                "Start it with torch.nn.LazyLinear, which takes any number."
            ) from error
        if not isinstance(values, Tensor) or values.shape[:-1] != (2,):
            raise InputError("network must return one tensor, with a row of values for each row that it is given.")
        return values.shape[1]

    def _check_rows_are_independent(self) -> None:
        """Raise an InputError if the module's output for one row depends on the other rows in the batch."""
        rows = torch.linspace(-1, 1, 2 * self.inputs).view(2, self.inputs)
        beside_another = self.module(rows)[0]
        beside_itself = self.module(rows[[0, 0]])[0]
        if not torch.allclose(beside_another, beside_itself, atol=1e-5):
            raise InputError("network must treat each row alone, since it will decide on one at a time.")

    def forward(self, observations: Tensor, memory: Tensor) -> Tensor:
        """Return the module's (batch, width) values for the observations. It has no use for the memory."""
        return self.module(observations)

    def export(self) -> CustomEncoder:
        """Return the module as an ONNX graph, or raise an InputError if the graph's outputs would differ from torch's.

        Tracing can fix the batch size, so the module is traced on a batch of one row, as a saved policy calls it.
        """
        from tradesim.policies import OPSET

        module = copy.deepcopy(self.module).cpu()
        traced = nn.Sequential(module, _OneRow()).eval()
        rows = 2 * torch.randn(CHECKED_ROWS, self.inputs, generator=torch.Generator().manual_seed(0))
        file = io.BytesIO()
        try:
            # The newer exporter takes seconds, and there is a checkpoint to export at each validation. This one warns
            # of whatever a trace might get wrong, which the comparison below settles.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(traced, (rows[:1],), file, dynamo=False, opset_version=OPSET)  # type: ignore[arg-type]
            encoder = CustomEncoder(Graph(file.getvalue()))
            actual = np.concatenate([encoder.graph(row[None])[0] for row in rows.numpy()])
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"network cannot be stored as ONNX: {str(error).splitlines()[0]}") from error

        expected = to_numpy(module(rows))
        tolerance = ONNX_TOLERANCE * np.abs(np.nan_to_num(expected)).max()
        if actual.shape != expected.shape or not np.allclose(actual, expected, atol=tolerance, equal_nan=True):
            raise InputError(
                "network gives other values once it is stored as ONNX. It must treat each row alone, however many "
                "there are, and must not take a tensor's values into Python: use torch.where in place of `if`."
            )
        return encoder


class _OneRow(nn.Module):
    """Restores the batch dimension that a network's `squeeze()` drops when it is given only one row."""

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(1, -1)

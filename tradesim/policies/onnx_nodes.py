"""Builds an ONNX graph from ordinary array code, by recording each operation as a node."""

from functools import partialmethod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Node:
    """A tensor in a graph that is being built. Operating on it appends ONNX nodes to the shared list `nodes`.

    Numbers and NumPy arrays in an operation become constants of this tensor's dtype.
    """

    __array_ufunc__ = None  # so that `array + node` calls this class, and not NumPy

    def __init__(self, nodes: list[onnx.NodeProto], name: str, dtype: type = np.float32) -> None:
        self.nodes = nodes
        self.name = name
        self.dtype = dtype

    def op(self, op_type: str, *others: Any, reverse: bool = False, **attributes: Any) -> "Node":
        """Return the result of an ONNX operator on this tensor and the others, or on them in `reverse` order."""
        operands = [each if isinstance(each, Node) else self._constant(each) for each in (self, *others)]
        if reverse:
            operands.reverse()
        return self._append(op_type, [operand.name for operand in operands], **attributes)

    __add__ = __radd__ = partialmethod(op, "Add")
    __mul__ = __rmul__ = partialmethod(op, "Mul")
    __sub__ = partialmethod(op, "Sub")
    __rsub__ = partialmethod(op, "Sub", reverse=True)
    __truediv__ = partialmethod(op, "Div")
    __rtruediv__ = partialmethod(op, "Div", reverse=True)
    __abs__ = partialmethod(op, "Abs")
    __pow__ = partialmethod(op, "Pow")
    __matmul__ = partialmethod(op, "MatMul")

    def __getitem__(self, indices: Any) -> "Node":
        """Return the values at these indices of the last axis. A single integer drops that axis.

        As in NumPy, `...` may come first, and `None` adds an axis.
        """
        if isinstance(indices, tuple):
            _, indices = indices
        if indices is None:
            return self.op("Unsqueeze", self._constant([-1], np.int64))
        if isinstance(indices, slice):
            indices = np.arange(indices.start, indices.stop)
        return self.op("Gather", self._constant(indices, np.int64), axis=-1)

    def swapaxes(self, first: int, second: int) -> "Node":
        """Return a tensor of three axes with two of them exchanged."""
        order = [0, 1, 2]
        order[first], order[second] = order[second], order[first]
        return self.op("Transpose", perm=order)

    def sum(self, axis: int, keepdims: bool = False) -> "Node":
        """Return the sum along an axis."""
        return self.op("ReduceSum", self._constant([axis], np.int64), keepdims=int(keepdims))

    def clip(self, low: Any, high: Any) -> "Node":
        """Return the values limited to the range from `low` to `high`."""
        return self.op("Max", low).op("Min", high)

    def astype(self, dtype: type) -> "Node":
        """Return the values cast to a NumPy dtype."""
        cast = self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return Node(self.nodes, cast.name, dtype)

    def concatenate(self, other: "Node") -> "Node":
        """Return this tensor followed by another, along the last axis."""
        return self.op("Concat", other, axis=-1)

    def reshape(self, *shape: int) -> "Node":
        """Return the values in a new shape, in which −1 is inferred and 0 keeps that axis's size."""
        return self.op("Reshape", self._constant(shape, np.int64))

    def linear(self, weight: np.ndarray, bias: np.ndarray) -> "Node":
        """Return the output of a linear layer, whose weight is (outputs, inputs)."""
        return self.op("MatMul", weight.T) + bias

    def _constant(self, value: Any, dtype: type | None = None) -> "Node":
        """Return a constant tensor with this value, by default of this tensor's dtype."""
        return self._append("Constant", [], value=numpy_helper.from_array(np.array(value, dtype or self.dtype)))

    def _append(self, op_type: str, inputs: list[str], **attributes: Any) -> "Node":
        """Append one ONNX node that reads the named tensors, and return its output."""
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return Node(self.nodes, name, self.dtype)

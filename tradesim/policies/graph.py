"""An ONNX graph, run by onnxruntime. Compiled code reaches it through a C callback, and so needs no loop of its own."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tradesim.errors import InputError

_FLOATS = ctypes.POINTER(ctypes.c_float)
_raised: list[BaseException] = []  # by the latest callback that failed, which could only return NaN


@dataclass(frozen=True, eq=False)
class Graph:
    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.content,)

    @cached_property
    def session(self) -> Any:
        import onnx
        import onnxruntime
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load_from_string(self.content)
        except DecodeError as error:
            raise ValueError(f"its graph is not ONNX: {error}") from None
        if needs_other_files(model):
            raise ValueError("its graph keeps tensors in other files (external data), and a policy reads no other file")

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was just checked
        try:
            return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise ValueError(f"onnxruntime cannot load its graph: {error}") from None

    @cached_property
    def inputs(self) -> list[Any]:
        return self.session.get_inputs()

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        try:
            return self.session.run(None, {put.name: value for put, value in zip(self.inputs, values, strict=True)})
        except Exception as error:
            raise ValueError(f"its graph cannot take float32 of shape {values[0].shape}: {error}") from None


def needs_other_files(message: Any) -> bool:
    """Return whether an ONNX model names external data anywhere: in a subgraph, a function or an attribute too."""
    if message.DESCRIPTOR.name == "TensorProto":
        return message.data_location == message.EXTERNAL or bool(message.external_data)
    for field, value in message.ListFields():
        if field.message_type is not None:
            parts = value if isinstance(value, Sequence) else [value]
            if any(map(needs_other_files, parts)):
                return True
    return False


class Callback:
    """`function(inputs, memory)` as `best_action` calls it. Its `address` is good for as long as this object lives."""

    def __init__(self, function: Callable[[np.ndarray, np.ndarray], float], inputs: int, memory: int) -> None:
        def call(first: Any, second: Any) -> float:
            try:
                return function(np.ctypeslib.as_array(first, (1, inputs)), np.ctypeslib.as_array(second, (1, memory)))
            except BaseException as error:
                _raised[:] = [error]
                return math.nan

        self._pointer = ctypes.CFUNCTYPE(ctypes.c_double, _FLOATS, _FLOATS)(call)
        self.address = int(ctypes.cast(self._pointer, ctypes.c_void_p).value or 0)


def no_action_error(where: str = "") -> BaseException:
    """Why a policy gave NaN for an action."""
    if _raised:
        return _raised.pop()
    return InputError(f"The policy's scores are not finite{where}. Its weights have blown up: train anew.")

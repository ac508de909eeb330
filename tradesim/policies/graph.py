"""Runs ONNX graphs with onnxruntime, and provides the C callback through which Numba kernels can call them."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tradesim.errors import InputError

_FLOAT_POINTER = ctypes.POINTER(ctypes.c_float)
_CALLBACK_TYPE = ctypes.CFUNCTYPE(ctypes.c_double, _FLOAT_POINTER, _FLOAT_POINTER)
_LOG_FATAL_ONLY = 4  # onnxruntime's highest log severity

# A callback cannot raise through compiled code. It returns NaN, and leaves its latest exception here.
_callback_errors: list[BaseException] = []


@dataclass(frozen=True, eq=False)
class Graph:
    """A serialised ONNX model, which can be called on NumPy arrays."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the ONNX model's bytes, since an onnxruntime session cannot be pickled."""
        return Graph, (self.content,)

    @cached_property
    def session(self) -> Any:
        """Return a single-threaded onnxruntime session. Raise ValueError if the graph is invalid or reads files."""
        import onnx
        import onnxruntime
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load_from_string(self.content)
        except DecodeError as error:
            raise ValueError(f"its graph is not ONNX: {error}") from None
        if has_external_data(model):
            raise ValueError("its graph keeps tensors in other files (external data), and a policy reads no other file")

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_FATAL_ONLY
        options.add_session_config_entry("session.load_model_format", "ONNX")  # the format that was just checked
        try:
            return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base class
            raise ValueError(f"onnxruntime cannot load its graph: {error}") from None

    @cached_property
    def inputs(self) -> list[Any]:
        """Return onnxruntime's description of each of the graph's inputs, with its `name` and `shape`."""
        return self.session.get_inputs()

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs, given one array for each input. Raise ValueError if it cannot take them."""
        try:
            feed = {described.name: value for described, value in zip(self.inputs, values, strict=True)}
            return self.session.run(None, feed)
        except Exception as error:
            raise ValueError(f"its graph cannot take float32 of shape {values[0].shape}: {error}") from None

    def parts(self) -> dict[str, np.ndarray]:
        """Return `{"onnx": the serialised model as a uint8 array}`, so that it can be saved among a policy's arrays."""
        return {"onnx": np.frombuffer(self.content, np.uint8)}

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray]) -> Self:
        """Rebuild a graph from saved arrays, in which `arrays["onnx"]` holds the bytes of the serialised ONNX model."""
        return cls(arrays["onnx"].tobytes())


def has_external_data(message: Any) -> bool:
    """Return whether an ONNX model keeps any tensor in another file, even in a subgraph, function or attribute."""
    if message.DESCRIPTOR.name == "TensorProto":
        return message.data_location == message.EXTERNAL or bool(message.external_data)
    for field, value in message.ListFields():
        if field.message_type is not None:
            children = value if isinstance(value, Sequence) else [value]
            if any(map(has_external_data, children)):
                return True
    return False


class Callback:
    """Wraps a Python `function(inputs, memory) -> float` as a C function that Numba code can call at `address`.

    The function gets two one-row float32 views of the caller's arrays: a network's inputs, and a buffer for its
    recurrent state or encoded output. If it raises, the caller gets NaN. The address is valid while this object lives.
    """

    def __init__(self, function: Callable[[np.ndarray, np.ndarray], float], input_size: int, memory_size: int) -> None:
        def call(input_pointer: Any, memory_pointer: Any) -> float:
            try:
                inputs = np.ctypeslib.as_array(input_pointer, (1, input_size))
                memory = np.ctypeslib.as_array(memory_pointer, (1, memory_size))
                return function(inputs, memory)
            except BaseException as error:
                _callback_errors[:] = [error]
                return math.nan

        self._pointer = _CALLBACK_TYPE(call)
        self.address = int(ctypes.cast(self._pointer, ctypes.c_void_p).value or 0)


def no_action_error(where: str = "") -> BaseException:
    """Return the exception to raise when a network's action is NaN.

    That is the exception caught in its Python callback, if there was one, and otherwise an `InputError` about diverged
    weights. `where` names the bar, as in " for the bar at ...".
    """
    if _callback_errors:
        return _callback_errors.pop()
    return InputError(f"The policy's scores are not finite{where}. Its weights have diverged, so train it again.")

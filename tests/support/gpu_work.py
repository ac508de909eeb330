"""Counts what code asks of a GPU, by watching torch's operations and the stand-in GPU's driver."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.stand_in_gpu import driver

# These launch nothing, and nor does a view.
FREE = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh", "_local_scalar_dense")
# These make the host wait: they read a value, give a shape that depends on values, or check their result.
READS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique", "unique", "bincount", "equal", "is_nonzero")
CHECKS = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_inv_ex")  # the last, beyond 16 rows
FROM_HOST = ("lift_fresh",)  # a tensor made of Python's or NumPy's values, whose copy to a GPU waits too


class GpuWork:
    """Records the launches and host waits in a `with` block, as if every tensor were on a GPU.

    Each torch operation that computes counts as one launch, though on a GPU a few take more than one.
    """

    def __init__(self):
        self.shapes = []  # for each launch by torch, the operation's name and the shapes of its tensors
        self.numbers = []  # for each of those launches, its arguments that are plain numbers
        self.waits = []  # their causes
        self.kernel_launches = 0  # of tradesim's own kernels
        self._modes = (_HostReads(self), _Operations(self))

    @property
    def launches(self):
        return len(self.shapes) + self.kernel_launches

    def __enter__(self):
        self._before = driver.Log.from_buffer_copy(driver.log())
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)
        log = driver.log()
        self.kernel_launches = log.launches - self._before.launches
        self.waits += ["copy"] * (log.copies - self._before.copies)
        self.waits += ["synchronise"] * (sum(log.waits) - sum(self._before.waits))


class _Operations(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        indices = arguments[1] if name.startswith("index") and isinstance(arguments[1], list | tuple) else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        if by_mask or name.startswith(READS + CHECKS + FROM_HOST):
            self.work.waits.append(name)
        result = function(*arguments, **(keywords or {}))
        if not (function.is_view or name.startswith(FREE)):
            values = tree_leaves((arguments, keywords, result))
            self.work.shapes.append((name, [value.shape for value in values if isinstance(value, torch.Tensor)]))
            self.work.numbers.append([value for value in values if isinstance(value, int | float)])
        return result


class _HostReads(TorchFunctionMode):
    """Sees the reads that a CPU tensor serves without any operation."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy):
            self.work.waits.append(function.__name__)
        return function(*arguments, **(keywords or {}))

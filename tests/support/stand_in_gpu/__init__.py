"""A stand-in GPU, on which tradesim's real CUDA path runs on a CPU.

numba-cuda types and lowers each kernel, NVVM compiles it, and tradesim launches it through NVIDIA's bindings, all as
they would for an H100. Only the driver is replaced. It runs the lowered code, compiled for the CPU, on the launch's own
parameter block. Torch's CPU tensors play the card's.

It does not run what NVVM makes, so it cannot show a fused multiply-add. Nor does it have streams, or a speed.

`install` cannot be undone, so it needs a process of its own. To run the GPU's tests on it:

    python -m pytest -p tests.support.stand_in_gpu.plugin -m gpu tests/engine/test_cuda.py
"""

import shutil
import sys
from collections import Counter
from functools import cache
from importlib import metadata
from types import SimpleNamespace

from tests.support.stand_in_gpu import driver

LOADED = {}  # numba-cuda's library of each kernel that has been loaded, with its CPU code, by the kernel's handle


def what_is_missing():
    """Return why the stand-in cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not shutil.which("cc"):
        return "it needs a C compiler"
    if not list(metadata.distributions(name="numba-cuda")):
        return "it needs numba-cuda"
    from numba.cuda.cudadrv import nvvm

    return None if nvvm.is_available() else "it needs NVIDIA's NVVM compiler"


def is_installed():
    return driver.library.cache_info().currsize > 0


def install(runs_kernels=True):
    """Make the stand-in this process's GPU. Unless `runs_kernels` is true, a launch does nothing."""
    from numba.cuda.cudadrv.driver import driver as numba_driver

    driver.library()
    numba_driver.__init__()  # it looked for a driver when it was imported
    _cache_kernels_apart()
    _give_nvvm_fewer_copies()
    if runs_kernels:
        _compile_kernels_as_they_load()
    _let_torch_use_the_card()


def _cache_kernels_apart():
    """Keep the kernels that are cached here from a real GPU, since the stand-in's linker gives them no machine code."""
    from numba.cuda.codegen import JITCUDACodegen

    real_key = JITCUDACodegen.magic_tuple
    JITCUDACodegen.magic_tuple = lambda codegen: (*real_key(codegen), "stand-in")


def _give_nvvm_fewer_copies():
    """Save the time that numba-cuda spends on a copy of each function for every chain of calls that leads to it.

    NVVM makes the same code from one copy. Two are kept, so that it still refuses whatever cannot be linked twice.
    """
    from numba.cuda.codegen import CUDACodeLibrary

    text_of = cache(str)

    def llvm_strs(library):
        if library._llvm_strs is None:
            copies = Counter(library.modules)
            library._llvm_strs = [text_of(module) for module, count in copies.items() for _ in range(min(count, 2))]
        return library._llvm_strs

    CUDACodeLibrary.llvm_strs = property(llvm_strs)


def _compile_kernels_as_they_load():
    from numba.cuda.codegen import CUDACodeLibrary

    from tests.support.stand_in_gpu.host_code import HostCode

    load = CUDACodeLibrary.get_cufunc

    def load_with_host_code(library):
        function = load(library)
        handle = int(function.handle)
        if handle not in LOADED:
            code = HostCode(library.llvm_strs, function.name)
            driver.library().stand_in_set_host_code(handle, code.address)
            LOADED[handle] = (library, code)
        return function

    CUDACodeLibrary.get_cufunc = load_with_host_code


def _let_torch_use_the_card():
    import torch

    from tradesim.engine import devices
    from tradesim.envs import torch_cuda

    def array_interface(tensor):
        assert not tensor.requires_grad, "torch refuses to share a tensor that requires a gradient"
        size = tensor.element_size()
        return {
            "version": 2,
            "typestr": torch.empty(0, dtype=tensor.dtype).numpy().dtype.str,
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(stride * size for stride in tensor.stride()),
            "data": (tensor.data_ptr() if tensor.numel() else 0, False),
        }

    class TorchWithCard:
        cuda = SimpleNamespace(current_device=lambda: 0, current_stream=lambda _: SimpleNamespace(cuda_stream=0))

        def device(self, *_):
            return torch.device("cpu")

        def __getattr__(self, name):
            return getattr(torch, name)

    torch.Tensor.__cuda_array_interface__ = property(array_interface)
    torch_cuda.torch = TorchWithCard()
    devices._torch_problem = lambda: None

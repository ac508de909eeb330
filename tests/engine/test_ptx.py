"""What can be known of the real CUDA kernels without a GPU. The simulator runs Python, and hides typing faults."""

import ctypes
import importlib.metadata
import shutil
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

if not list(importlib.metadata.distributions(name="numba-cuda")):
    pytest.skip("numba-cuda is not installed", allow_module_level=True)

from numba.cuda.cudadrv import devicearray, nvvm

from benchmarks import kernel_resources as resources
from tradesim.engine import cuda

if cuda.SIMULATED or not nvvm.is_available():
    pytest.skip("needs NVIDIA's NVVM compiler, with the simulator off", allow_module_level=True)

KERNELS = ["step_cuda", "step_cuda, every rule", "reset_cuda", "step_cuda, portfolio", "reset_cuda, portfolio"]
KERNELS += ["step_cuda, reward_fn", "step_cuda, portfolio and broker"]
KERNELS += [rule.__name__ for rule in resources.CONTROLLERS]


@pytest.fixture(scope="module", params=list(product(KERNELS, resources.ARCHITECTURES)), ids="-".join)
def compiled(request):
    name, architecture = request.param
    return resources.to_ptx(*resources.kernels()[name], architecture), architecture


def test_it_compiles(compiled):
    ptx, architecture = compiled
    assert f".target {architecture}" in ptx
    assert ptx.count(".entry") == 1


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas, from the CUDA toolkit")
def test_it_assembles_with_no_spills(compiled):
    used = resources.assemble(*compiled)
    assert (used.spilled_bytes, used.stack_bytes) == (0, 0)


def memory_of(array):
    return SimpleNamespace(device_ctypes_pointer=ctypes.c_void_p(array.ctypes.data))


class Driverless(cuda.Cuda):
    """numba-cuda's own array types over host memory. Nothing reads them."""

    def put(self, array):
        return devicearray.DeviceNDArray(array.shape, array.strides, array.dtype, gpu_data=memory_of(array))

    def mailbox(self, size):
        box = np.zeros(size, np.int64).view(devicearray.MappedNDArray)
        box.device_setup(memory_of(box))
        return box


def test_a_launch_passes_every_parameter_that_the_kernel_takes():
    launch = mock.Mock()
    stand_ins = {
        "dispatcher.get_current_device": lambda: SimpleNamespace(compute_capability=(8, 0)),
        "codegen.CUDACodeLibrary._ensure_cc": lambda *_: (8, 0),
        "codegen.CUDACodeLibrary.get_cufunc": lambda library: SimpleNamespace(kernel=library),
        "dispatcher._Kernel.bind": lambda _: None,
        "cudadrv.driver._to_core_stream": lambda stream: stream,
        "dispatcher.LaunchConfig": SimpleNamespace,
        "dispatcher.launch": launch,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(f"numba.cuda.{name}", stand_in))
        stack.enter_context(
            mock.patch.dict(cuda.kernels(resources.default_batch().variant)[0].specializations, clear=True)
        )
        resources.default_batch(300, Driverless()).step()
        _, config, library, *parameters = launch.call_args.args
        declared = library.get_asm_str().partition(".entry")[2].partition(")")[0]
    assert (config.grid, config.block) == ((3, 1, 1), (128, 1, 1))
    assert len(parameters) == declared.count(".param")

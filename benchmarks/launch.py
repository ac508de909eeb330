"""The Python that a CUDA launch costs, on the stand-in GPU with its kernels left empty. It needs no real GPU.

python -m benchmarks.launch
"""

import timeit
from unittest import mock

from benchmarks import kernel_resources
from tests.support import stand_in_gpu
from tradesim.engine import cuda, devices


def main():
    stand_in_gpu.install(runs_kernels=False)
    with mock.patch.object(devices, "_gpu_problem", return_value=None):  # empty kernels would fail that check
        batch = kernel_resources.default_batch(4096)
    kernel = cuda.kernels(batch.variant).step.specialize(*batch.step_arguments)
    launches = {"numba-cuda's launch": lambda: kernel[32, (1, 128)](*batch.step_arguments), "a step": batch.step}
    for name, launch in launches.items():
        print(f"{name}: {1e3 * min(timeit.repeat(launch, number=1000)):.1f} µs")


if __name__ == "__main__":
    main()

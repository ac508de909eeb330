"""The Python that a CUDA launch costs, over a stand-in for the driver that runs nothing. It needs gcc, and no GPU."""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path


def over_stand_in(folder):
    """The environment of a process that takes it for the driver."""
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("driver.c")
    subprocess.run(["gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": paths, "NUMBA_CUDA_DRIVER": str(library), "NUMBA_ENABLE_CUDASIM": "0"}


def measure():
    import kernel_resources

    from tradesim.engine import cuda

    batch = kernel_resources.default_batch(4096, cuda.Cuda())
    buffers = batch.market, batch._spans, int(batch.autoreset), batch.actions, batch.state, batch.out
    kernel = cuda.kernels(batch.variant)[0].specialize(*buffers)
    for name, launch in {"numba-cuda's launch": lambda: kernel[32, 128](*buffers), "a step": batch.step}.items():
        print(f"{name}: {1e3 * min(timeit.repeat(launch, number=1000)):.1f} µs")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure()
    else:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-W", "ignore", __file__, "measure"], env=over_stand_in(folder), check=True)

"""Builds the stand-in for NVIDIA's driver, and loads it in the real one's place."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

NAME = "libcuda.so.1"


class Log(ctypes.Structure):
    """How often the driver has launched, copied and waited for each card, and where and how it last launched."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("copies", ctypes.c_int64),
        ("waits", ctypes.c_int64 * 2),
        *((name, ctypes.c_int64) for name in ("card", "stream", "blocks", "block_x", "block_y")),
    )


@cache
def library():
    """Return the loaded stand-in. From then on, any code in this process that asks for the driver gets it."""
    sources = sorted(Path(__file__).parent.glob("*.c"))
    # A fortified `longjmp` refuses to change stacks.
    flags = ["-O1", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-pthread", f"-Wl,-Bsymbolic,-soname,{NAME}"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, NAME)
        subprocess.run(["cc", *flags, "-o", path, *sources, "-ldl"], check=True)
        loaded = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    loaded.stand_in_set_host_code.argtypes = (ctypes.c_size_t, ctypes.c_void_p)
    return loaded


def log():
    """Return the driver's log, which stays up to date."""
    return Log.in_dll(library(), "stand_in_log")

"""The pytest plugin that runs a session's tests on the stand-in GPU."""

import os

from tests.support import stand_in_gpu


def pytest_configure():
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TRADESIM_REQUIRE_GPU"] = "1"
    stand_in_gpu.install()

import gc
import importlib
import os
from pathlib import Path

import pytest

from tests.support.network import connecting_only_to

# Test processes run side by side, and torch is slower on shared cores with two threads than with one.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def real_data():
    if "TRADESIM_REAL_DATA" not in os.environ:
        pytest.skip("TRADESIM_REAL_DATA is not set")
    return Path(os.environ["TRADESIM_REAL_DATA"])


@pytest.fixture(scope="session", autouse=True)
def _no_other_host():
    with connecting_only_to():
        yield


@pytest.fixture(scope="session")
def cuda():
    """The module `tradesim.engine.cuda`, if there is a GPU or the stand-in for one."""
    try:
        module = importlib.import_module("tradesim.engine.cuda")
        missing = module.missing_gpu()
    except ImportError as error:
        missing = str(error)
    if missing:
        give_up = pytest.fail if os.environ.get("TRADESIM_REQUIRE_GPU") == "1" else pytest.skip
        give_up(f"no GPU: {missing}")
    return module


def pytest_collection_finish():
    """Collect garbage seldom. Compiling makes millions of objects, and each collection scans every module."""
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)

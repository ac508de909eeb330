"""Runs the tests that need a GPU on the stand-in for one, all in one process so that they share compiled code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import stand_in_gpu

# The last file checks the kernels that the others have compiled.
FILES = ("engine/test_cuda.py", "agents/learners/test_cuda.py", "engine/test_cuda_launch.py")


@pytest.mark.slow
def test_the_gpu_tests_pass_on_the_stand_in():
    missing = stand_in_gpu.what_is_missing()
    if missing:
        give_up = pytest.fail if os.environ.get("TRADESIM_REQUIRE_STAND_IN_GPU") else pytest.skip
        give_up(f"The stand-in GPU cannot run here, since {missing}.")
    paths = [Path(__file__).parent / name for name in FILES]
    options = ["-q", "--tb=short", "-rs", "-p", "no:cacheprovider", "-p", "tests.support.stand_in_gpu.plugin"]
    variables = os.environ | {"PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", *options, *paths]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all("ptxas" in line for line in done.stdout.splitlines() if line.startswith("SKIPPED")), done.stdout

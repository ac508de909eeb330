"""Choosing a device, and the CUDA tests in numba's simulator, which must be switched on before numba loads."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.bars import make_envs
from tradesim import InputError, Notice
from tradesim.engine import devices

needs_numba_cuda = pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="numba-cuda")), reason="numba-cuda is not installed"
)


@pytest.mark.slow
@needs_numba_cuda
def test_the_cuda_tests_pass_in_the_simulator():
    variables = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "TRADESIM_REQUIRE_GPU": "0", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).with_name("test_cuda.py"))]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.slow
@needs_numba_cuda
def test_without_a_gpu_cuda_is_an_error_and_auto_says_why():
    script = """
import gymnasium
print(gymnasium.make_vec("tradesim:tradesim/Trading-v0", 2000).device_reason)
gymnasium.make_vec("tradesim:tradesim/Trading-v0", 2, device="cuda")
"""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout.startswith("no CUDA GPU was found")
    assert "InputError: device is cuda, but no GPU can be used: no CUDA GPU was found" in done.stderr


def test_a_gpu_that_fails_the_parity_check_is_passed_over_aloud(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_problem", lambda: devices.Unusable("it failed the parity check", True))
    with pytest.warns(Notice, match="Using the CPU, not the GPU: it failed the parity check"):
        assert make_envs(2000, device="auto").device == "cpu"
    with pytest.raises(InputError, match="it failed the parity check"):
        make_envs(device="cuda")


def test_auto_keeps_a_small_job_on_the_cpu_and_says_why(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_problem", None)  # which is not even asked
    envs = make_envs(1000, device="auto")
    assert (envs.device, envs.device_reason[:22]) == ("cpu", "with under 1,024 envs,")

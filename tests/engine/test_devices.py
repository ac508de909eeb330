"""Choosing a device."""

import importlib.metadata
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.bars import make_envs
from tradesim import InputError, Notice
from tradesim.engine import device_trial, devices

needs_numba_cuda = pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="numba-cuda")), reason="numba-cuda is not installed"
)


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


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with a sound GPU, and a clock that moves only as the trials' work does, by each device's `seconds`."""
    machine = SimpleNamespace(seconds={"cpu": 0.1, "cuda": 0.01}, now=0.0, timed=[], cache=tmp_path / "cache")
    simulation = make_envs().batch.simulation

    def prepare(device):
        def work():
            machine.now += machine.seconds[device]
            return 1000

        machine.timed.append(device)
        return work

    def choose(legs=4096, asked="auto", **details):
        return devices.select_device(asked, legs=legs, trial=device_trial.Trial(simulation, details, prepare))

    machine.choose = choose
    machine.start_new_process = lambda: monkeypatch.setattr(device_trial, "_known_speeds", {})
    machine.start_new_process()
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.cache))
    monkeypatch.setattr(device_trial, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(devices, "_gpu_problem", lambda: None)
    monkeypatch.setattr(devices, "_gpu_name", lambda: "the GPU")
    return machine


def test_auto_takes_the_gpu_only_if_it_is_clearly_faster(machine):
    assert machine.choose() == ("cuda", "the GPU ran a trial of this job 10.0 times as fast as the CPU")
    machine.seconds["cuda"] = 0.09
    with pytest.warns(Notice, match="Using the CPU, not the GPU: the GPU ran a trial of this job 1.1 times as fast"):
        assert machine.choose(output="numpy").device == "cpu"
    assert machine.choose(asked="cuda", output="numpy").device == "cuda"


def test_auto_remembers_its_answer_for_jobs_of_about_the_same_size(machine):
    first = machine.choose()
    machine.start_new_process()
    machine.seconds["cuda"] = 0.05
    assert machine.choose(legs=4500) == first
    assert machine.timed == ["cpu", "cuda"]
    assert "2.0 times" in machine.choose(legs=8192).reason


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: "",
        lambda stored: "[]",
        lambda stored: json.dumps(stored)[:-20],
        lambda stored: json.dumps(stored | {"format_version": 2}),
        lambda stored: json.dumps(stored | {"steps_per_second": {"cpu": 0, "cuda": 1}}),
        lambda stored: json.dumps(stored | {"steps_per_second": {"cpu": "fast", "cuda": None}}),
    ],
)
def test_a_damaged_answer_is_measured_again_and_replaced(machine, damage):
    first = machine.choose()
    [path] = machine.cache.rglob("*.json")
    path.write_text(damage(json.loads(path.read_text())))
    for _ in range(2):
        machine.start_new_process()
        assert machine.choose() == first
    assert machine.timed == ["cpu", "cuda"] * 2


def test_an_answer_that_cannot_be_stored_holds_for_the_process(machine):
    machine.cache.write_text("a file, where a folder should be")
    assert machine.choose().device == machine.choose().device == "cuda"
    assert machine.timed == ["cpu", "cuda"]


def test_a_trial_that_fails_leaves_the_job_on_the_cpu_and_is_not_remembered(machine):
    del machine.seconds["cuda"]
    with pytest.warns(Notice, match=r"a trial of this job failed \(KeyError"):
        assert machine.choose().device == "cpu"
    assert not machine.cache.exists()

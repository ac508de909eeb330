"""The choice of a device to train on, and training on several ranks."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import commands
from tests.support.learners import make_problem
from tradesim import Notice, runs, storage
from tradesim.engine import devices
from tradesim.market.synthetic import planted_signal
from tradesim_agents.training.devices import choose_device


@pytest.fixture
def large_run(monkeypatch):
    """The settings and simulation of a run that is large enough for a GPU, on a machine whose GPU must not be timed."""
    monkeypatch.setattr(devices, "_gpu_problem", lambda: None)
    monkeypatch.setattr(devices, "_torch_problem", lambda: None)
    monkeypatch.setattr(devices, "_gpu_name", lambda: "a GPU")
    monkeypatch.setattr(devices, "_faster_device", None)
    problem, settings = make_problem(planted_signal(600, 0, seed=0), device="auto", steps=10**8)
    return settings, problem.simulation


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_auto_resumes_a_run_on_the_device_that_it_began_on(large_run, device):
    assert choose_device(*large_run, began_on=device) == (device, "the run began on it")


def test_auto_resumes_a_run_on_the_cpu_if_its_gpu_is_gone(large_run, monkeypatch):
    monkeypatch.setattr(devices, "_gpu_problem", lambda: devices.Unusable("it is broken", True))
    with pytest.warns(Notice, match="it is broken"):
        assert choose_device(*large_run, began_on="cuda").device == "cpu"


def test_ranks_take_their_gpus_without_timing_them(large_run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert choose_device(*large_run).device == "cuda"


@pytest.mark.slow
def test_two_ranks_train_one_policy_on_envs_of_their_own(tmp_path):
    planted_signal(5000, 0.3, seed=0).to_parquet(bars := tmp_path / "bars.parquet")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # So small a target stops updates early: ranks that disagreed on when would hang, or drift apart.
    flags = [
        "--steps",
        "90000",
        "--device",
        "cpu",
        "--set",
        "ppo.target_kl=2e-5",
        "--set",
        "rollout.target=4",
        "--json",
    ]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port"]
    done = subprocess.run(
        [sys.executable, *launcher, str(port), *commands.SCRIPT[1:], "train", bars, "--out", tmp_path / "run", *flags],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] >= 90_000
    arrays, _ = storage.read(tmp_path / "run" / runs.STATE, 2)
    first, second = (storage.under(f"rank{rank}", arrays) for rank in (0, 1))
    for name in ("weights", "adam.count", "bus", "reward_scale"):
        np.testing.assert_array_equal(first[name], second[name])
    assert not (first["envs.cursor"] == second["envs.cursor"]).all(1).any()
    log = runs.read_log(tmp_path / "run")
    assert log[0]["step"] == 2 * 256
    assert any(line["stopped_early"] == 1 for line in log)
    assert len({line["rollout_steps"] for line in log}) > 1

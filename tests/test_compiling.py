"""The disk cache of kernels, tried on a small package that holds a copy of `compiling.py`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tradesim import compiling, linking

HELPER = """
from tradesim.compiling import rule

@rule
def fee():
    return {}
"""
KERNEL = """
from tradesim.compiling import compiled
from tradesim.helper import fee

@compiled()
def kernel():
    return fee()
"""


def test_the_cache_is_used_until_a_rule_in_another_file_changes(tmp_path):
    def run():
        command = [sys.executable, "-B", "-c", "from tradesim.kernel import kernel; print(kernel())"]
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
        return int(done.stdout), "Compiling" in done.stderr

    (package := tmp_path / "tradesim").mkdir()
    for module in (compiling, linking):
        shutil.copy(module.__file__, package)
    for name, text in {"__init__": "", "kernel": KERNEL, "helper": HELPER.format(1)}.items():
        (package / f"{name}.py").write_text(text)
    assert run() == (1, True)
    assert run() == (1, False)
    (package / "helper.py").write_text(HELPER.format(2))
    assert run() == (2, True)


def test_kernels_still_run_where_no_cache_can_be_written(tmp_path):
    (package := tmp_path / "tradesim").mkdir()
    for module in (compiling, linking):
        shutil.copy(module.__file__, package)
    for name, text in {"__init__": "", "kernel": KERNEL, "helper": HELPER.format(1)}.items():
        (package / f"{name}.py").write_text(text)
    (blocked := package / "__pycache__").touch()  # a file, so that nothing can be made in it
    variables = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    command = [sys.executable, "-B", "-c", "from tradesim.kernel import kernel; print(kernel())"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
    assert (done.stdout, "NUMBA_CACHE_DIR" in done.stderr) == ("1\n", True)


def test_each_variant_of_the_step_is_compiled_once_and_stays_itself():
    script = (
        "from tests.bars import bars_of, trade\n"
        "import gymnasium\n"
        "for envs in (1, 4096): gymnasium.make_vec('tradesim/Trading-v0', envs, device='cpu').reset()\n"
        "for stop in (None, 0.05): print(trade(bars_of(100, 100, 90), [1] * 3, stop_loss=stop).fills['units'].sum())"
    )
    for _ in range(2):
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
        )
        assert done.stdout.split() == ["1.0", "0.0"]
    assert "Compiling" not in done.stderr


def test_a_second_training_compiles_nothing():
    script = (
        "from tests.agents.training.test_devices import trainer_on\n"
        "for algo in ('ppo', 'dqn'): trainer_on('cpu', algo=algo).advance()"
    )
    for _ in range(2):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)
    assert "Compiling" not in done.stderr

"""The disk cache of kernels, tried on a small package that holds a copy of the compiler helpers."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from filelock import FileLock

from tradesim.compiler import jit
from tradesim.compiler.enums import IntEnum

COMPILING = "Compiling tradesim's kernels for this machine; later runs will reuse them.\n"
HELPER = """
from tradesim.compiler.jit import rule
from tradesim.constants import SCALE

@rule
def fee():
    return {} * SCALE
"""
KERNEL = """
from tradesim.compiler.jit import compiled
from tradesim.helper import fee

@compiled()
def kernel():
    return fee()
"""
CLOSURE = """
import os
from tradesim.compiler.jit import compiled, rule

def paying(amount):
    @rule
    def fee():
        return amount

    return compiled()(lambda: fee())

kernel = paying(int(os.environ["AMOUNT"]))
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "tradesim"
    shutil.copytree(Path(jit.__file__).parent, folder / "compiler", ignore=shutil.ignore_patterns("__pycache__"))
    files = {"__init__": "", "kernel": KERNEL, "helper": HELPER.format(1), "constants": "SCALE = 1"}
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def run_kernel(package, first="", **variables):
    """Return the kernel's result in a new process, and what that process logged."""
    command = [sys.executable, "-B", "-c", f"{first}\nfrom tradesim.kernel import kernel; print(kernel())"]
    variables = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")} | variables
    done = subprocess.run(command, cwd=package.parent, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stdout), done.stderr


@pytest.mark.slow
def test_the_cache_is_used_until_a_rule_in_another_file_changes(package):
    assert run_kernel(package) == (1, COMPILING)
    assert run_kernel(package) == (1, "")
    (package / "helper.py").write_text(HELPER.format(2))
    assert run_kernel(package) == (2, COMPILING)


@pytest.mark.slow
def test_a_constant_from_a_file_without_compiled_code_counts_by_its_value(package):
    assert run_kernel(package) == (1, COMPILING)
    (package / "constants.py").write_text("SCALE = 1  # a new comment")
    assert run_kernel(package) == (1, "")
    (package / "constants.py").write_text("SCALE = 3")
    assert run_kernel(package) == (3, COMPILING)


@pytest.mark.slow
def test_a_rule_that_is_handed_to_a_kernel_counts_too(package):
    factory = """
from tradesim.compiler.jit import compiled

def calling(function):
    return compiled()(lambda: function())
"""
    (package / "factory.py").write_text(factory)
    (package / "kernel.py").write_text("from tradesim import factory, helper\nkernel = factory.calling(helper.fee)")
    assert run_kernel(package) == (1, COMPILING)
    (package / "helper.py").write_text(HELPER.format(2))
    assert run_kernel(package) == (2, COMPILING)


@pytest.mark.slow
def test_a_kernel_is_cached_by_what_its_closure_holds_and_not_by_how_python_loaded_it(package):
    (package / "kernel.py").write_text(CLOSURE)
    assert run_kernel(package, AMOUNT="1") == (1, COMPILING)
    compileall.compile_dir(package, quiet=1)
    assert run_kernel(package, AMOUNT="1") == (1, "")
    assert run_kernel(package, AMOUNT="2") == (2, COMPILING)


@pytest.mark.slow
def test_kernels_still_run_where_no_cache_can_be_written(package):
    blocked = package / "__pycache__"
    blocked.touch()  # a file, so that nothing can be made in it
    result, logged = run_kernel(package, **dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked)))
    assert (result, "NUMBA_CACHE_DIR" in logged) == (1, True)


@pytest.mark.parametrize("free_bytes", [0, 2000])  # the second leaves room for the index, but not for the code
@pytest.mark.slow
def test_kernels_still_run_on_a_full_disk(package, free_bytes):
    fill_disk = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({free_bytes}, {free_bytes}))"
    result, logged = run_kernel(package, fill_disk)
    assert (result, "Cannot cache tradesim's kernels" in logged) == (1, True)
    assert not list(package.parent.glob("cache/*/*"))


@pytest.mark.slow
def test_a_truncated_cache_file_is_compiled_and_cached_again(package):
    run_kernel(package)
    for suffix, kept_bytes in (("nbi", 0), ("nbi", 100), ("nbc", 100)):
        (file,) = package.parent.glob(f"cache/*/*.{suffix}")
        os.truncate(file, kept_bytes)
        assert run_kernel(package) == (1, COMPILING)
    assert run_kernel(package) == (1, "")


@pytest.mark.slow
def test_a_process_that_never_finishes_compiling_holds_up_no_other_for_long(package):
    run_kernel(package)
    (index,) = package.parent.glob("cache/*/*.nbi")
    index.unlink()
    impatient = "import tradesim.compiler.disk_cache as cache; cache.MAX_WAIT_SECONDS = 0.1"
    with FileLock(index.with_suffix(".lock")):
        assert run_kernel(package, impatient) == (1, COMPILING)


@pytest.mark.slow
def test_an_untested_numba_gets_its_own_compiler(package):
    (package / "linking.py").write_text("raise ImportError")
    pretend = "import numba; numba.version_info = numba.version_info._replace(short=(0, 99))"
    assert run_kernel(package, pretend) == (1, COMPILING)


class Column(IntEnum):
    FIRST, SECOND = range(2)


def test_a_kernel_sees_a_member_of_an_enum_as_an_integer():
    @numba.njit
    def copy_column(table):
        table[:, Column.FIRST] = table[0, Column.SECOND]
        return Column.SECOND

    table = np.array([[1, 2], [3, 4]])
    assert type(copy_column(table)) is int
    assert table.tolist() == [[2, 2], [2, 4]]


@pytest.mark.slow
def test_each_variant_of_the_step_is_compiled_once_and_stays_itself():
    script = (
        "from tests.support.bars import bars_of, trade\n"
        "import gymnasium\n"
        "for envs in (1, 4096): gymnasium.make_vec('tradesim/Trading-v0', envs, device='cpu').reset()\n"
        "for stop in (None, 0.05): print(trade(bars_of(100, 100, 90), [1] * 3, stop_loss=stop).fills['units'].sum())"
    )
    for _ in range(2):
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        assert done.stdout.split() == ["1.0", "0.0"]
    assert "Compiling" not in done.stderr


@pytest.mark.slow
def test_a_second_training_compiles_nothing():
    script = (
        "from tradesim_agents import train\n"
        "for algo in ('ppo', 'dqn'):\n"
        "    train(algo=algo, symbol='FB,IBM', start='2009', steps=8192, num_envs=32, validations=1, device='cpu')"
    )
    for _ in range(2):
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "Compiling" not in done.stderr

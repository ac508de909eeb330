"""The first training run compiles on two cores: it must compile the right kernels, and leave no process behind."""

import os
import select
import subprocess
import sys
from unittest import mock

import numba
import pytest

from tradesim import InputError
from tradesim.backtesting.kernels import symbol_kernels
from tradesim.cli import precompiling
from tradesim.engine import cpu
from tradesim_agents import train
from tradesim_agents.learners.factory import compile_accelerator
from tradesim_agents.learners.fused import ppo_epilogues
from tradesim_agents.learners.fused.mlp import network_kernel, task_maker
from tradesim_agents.training import plan, run
from tradesim_agents.training.settings import RunOptions

# The helper's work is replaced by a long sleep. The script prints the helper's process id, and waits for a line.
SCRIPT = """
import multiprocessing, os, sys, time
from tradesim.cli import precompiling
os.sched_getaffinity = lambda pid: set(range({cores}))
precompiling._is_first_run = lambda: True
precompiling._remember_arithmetic_types = lambda: None
precompiling._compile_simulator = lambda given: time.sleep(600)
with precompiling.precompiling({given}):
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    sys.stdin.readline()
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The helper is forked only on Linux.")


def start(cores=2, given=None, **variables):
    script = SCRIPT.format(cores=cores, given=given or {})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", script], env=os.environ | variables, text=True, **pipes)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [0, 2, 9], ids=["finished", "interrupted", "killed"])
def test_the_helper_ends_with_the_main_process(signal_number):
    with start() as main:
        ended = os.pidfd_open(int(main.stdout.readline()))
        if signal_number:
            main.send_signal(signal_number)
        main.communicate("\n")
    assert select.select([ended], [], [], 60)[0] == [ended]
    os.close(ended)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("case", [{"cores": 1}, {"RANK": "0"}, {"given": {"reward_fn": "mine.py:reward"}}])
def test_no_helper_starts_where_it_would_not_help(case):
    with start(**case) as main:
        assert main.communicate("\n") == ("\n", "")


def test_no_helper_starts_once_torch_is_loaded(monkeypatch):
    monkeypatch.setattr(precompiling, "_is_first_run", lambda: True)
    with precompiling.precompiling({}) as has_helper:
        assert not has_helper


def test_remembering_the_types_of_arithmetic_changes_no_result(monkeypatch):
    def mixed(whole, real):
        return whole + whole, whole + real, whole + 1, real + real, whole / 2, whole // 2, (whole > real) + (real > 0)

    function_type = numba.core.types.Function
    monkeypatch.setattr(function_type, "get_call_type", function_type.get_call_type, raising=False)  # to undo it
    precompiling._remember_arithmetic_types()
    assert repr(numba.njit(mixed)(3, 0.5)) == repr(mixed(3, 0.5))


def test_an_untested_numba_is_not_patched(monkeypatch):
    monkeypatch.setattr("tradesim.compiler.jit.LINKING_TESTED_ON", set())
    before = numba.core.types.Function.get_call_type
    precompiling._remember_arithmetic_types()
    assert numba.core.types.Function.get_call_type is before


def test_an_accelerator_that_is_switched_off_is_not_compiled(monkeypatch):
    monkeypatch.setenv("TRADESIM_ACCELERATOR", "off")
    before = (network_kernel.cache_info(), task_maker.cache_info())
    compile_accelerator("ppo")
    assert (network_kernel.cache_info(), task_maker.cache_info()) == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tradesim.Notice")
def test_a_default_run_needs_just_the_kernels_that_are_compiled_ahead(tmp_path):
    factories = (symbol_kernels, cpu._kernels, task_maker)
    for factory in factories:
        factory.cache_clear()
    precompiling._compile_simulator({})
    compile_accelerator("ppo")
    made = [factory.cache_info().currsize for factory in factories]

    train(out=tmp_path, symbol="FB,IBM", start="2009", steps=8192, num_envs=32, validations=1, device="cpu")

    assert [factory.cache_info().currsize for factory in factories] == made
    widths = {
        ppo_epilogues.sample_categorical: 3,
        ppo_epilogues.categorical_gradient: 3,
        ppo_epilogues.value_gradient: 1,
    }
    assert [len(task_maker(*each).signatures) for each in widths.items()] == [1, 1, 1]
    assert not cpu.step_was_never_compiled()


def test_a_first_run_reports_missing_bars_before_it_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "compile_accelerator", lambda algo: pytest.fail("It compiled first."))
    options = RunOptions(resume=False, overwrite=False, progress=False)
    with pytest.raises(InputError, match=r"missing\.csv"):
        run.run_training(tmp_path / "missing.csv", {}, tmp_path / "run", options, compile_ahead=True)


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
def test_a_first_run_compiles_the_learner_before_it_needs_the_simulator(monkeypatch):
    events = []
    monkeypatch.setattr(plan, "compile_accelerator", events.append)
    monkeypatch.setattr("tradesim.backtesting.episode.Episode.run", mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        plan.new(None, {"symbol": "IBM"}, compile_ahead=True)
    assert events == ["ppo"]

"""What the CUDA driver is asked to do, and on which card. Only the stand-in GPU can tell, so these need it."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import gymnasium
import numpy as np
import pytest

from tests.support import stand_in_gpu
from tests.support.bars import make_envs
from tests.support.panels import ENV_ID, ragged
from tests.support.stand_in_gpu import driver


@pytest.fixture(autouse=True)
def _needs_the_stand_in():
    if not stand_in_gpu.is_installed():
        pytest.skip("tests/test_stand_in_gpu.py runs these")


def in_new_thread(function):
    """A new thread has no current card, as a worker's has none."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_a_step_from_another_thread_launches_and_waits_on_its_own_card(cuda):
    def make_on_second_card():
        with mock.patch.dict(sys.modules, torch=SimpleNamespace(cuda=mock.Mock(current_device=lambda: 1))):
            return make_envs(300, device="cuda")

    def step_on_first_card():
        cuda.cuda.current_context(0)
        envs.step(np.zeros(300))

    make_envs(2, device="cuda")  # so that the check of the GPU is over
    envs = in_new_thread(make_on_second_card)
    in_new_thread(lambda: envs.reset(seed=0))
    envs.batch.device.stream = lambda: 77
    log = driver.log()
    for step in (lambda: envs.step(np.zeros(300)), step_on_first_card):
        waits = list(log.waits)
        in_new_thread(step)
        assert (log.card, log.stream, log.blocks, log.block_x, log.block_y) == (1, 77, 3, 1, 128)
        assert log.waits[0] == waits[0]
        assert log.waits[1] > waits[1]


def test_a_portfolio_has_a_thread_for_each_symbol():
    envs = gymnasium.make_vec(ENV_ID, 40, bars=ragged(96), device="cuda", stop_loss=0.1)
    envs.reset(seed=0)
    envs.step(np.zeros((40, 5)))
    log = driver.log()
    assert (log.blocks, log.block_x, log.block_y) == (3, 8, 16)


def test_a_kernel_is_loaded_from_the_disk_cache_the_second_time(cuda):
    batch = make_envs(2, device="cuda").batch
    again = cuda.kernels.__wrapped__(batch.variant).step
    batch.device.launcher(again, 2, *batch.step_arguments)
    assert again.stats.cache_hits


def test_threads_that_wait_for_others_that_never_come_fail_the_launch(cuda):
    threads = cuda.cuda

    def lopsided():
        if threads.threadIdx.x == 0:
            threads.syncwarp(0b11)

    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_FAILED"):
        cuda.Cuda().launcher(threads.jit(lopsided), 1, team_size=2)()


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas, from the CUDA toolkit")
def test_the_largest_kernel_of_each_kind_that_has_run_assembles_with_no_spills():
    from benchmarks.kernel_resources import assemble

    make_envs(2, device="cuda")
    libraries = [library for library, _ in stand_in_gpu.LOADED.values()]
    libraries.sort(key=lambda library: len(library.get_asm_str()))
    largest = {library.name.partition("_cuda_")[0]: library.get_asm_str() for library in libraries}
    for kind, ptx in largest.items():
        used = assemble(ptx, "sm_90a")
        assert used.spilled_bytes == 0, kind
        # These pick an action's entry from a short vector, which they keep on the stack for that.
        assert used.stack_bytes == 0 or kind in ("sample", "gradient", "rollout"), kind

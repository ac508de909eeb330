"""Shortens the first training run on a machine, by compiling the simulator's kernels on a second core.

A child process compiles them into the disk cache, while the main process loads torch and compiles the learner's.
If the main process needs a kernel that the child is still compiling, the cache makes it wait for that one.
"""

import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any


@contextmanager
def precompiling(given: dict[str, Any]) -> Iterator[bool]:
    """Compile the simulator's kernels for the `given` settings during the `with` block, if they never have been.

    Yield whether a child process is doing so. It ends with the block, or with this process.
    """
    if not _can_fork_a_helper() or given.get("reward_fn") or not _is_first_run():
        yield False
        return
    child = multiprocessing.get_context("fork").Process(target=_run_child, args=(given,), daemon=True)
    try:
        child.start()
    except OSError:  # There is no room for another process.
        yield False
        return
    try:
        yield True
    finally:
        child.kill()
        child.join()


def _can_fork_a_helper() -> bool:
    """Return whether there is a core to spare, and forking is safe: on Linux, before any threads or torch."""
    if sys.platform != "linux" or "RANK" in os.environ:  # Under torchrun, the other ranks have the other cores.
        return False
    is_alone = threading.active_count() == 1 and multiprocessing.parent_process() is None
    return is_alone and "torch" not in sys.modules and len(os.sched_getaffinity(0)) > 1


def _is_first_run() -> bool:
    from tradesim.engine.cpu import step_was_never_compiled

    return step_was_never_compiled()


def _run_child(given: dict[str, Any]) -> None:
    """Compile the kernels in silence. The main process reports any mistake in the settings."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()
    with suppress(BaseException):
        _remember_arithmetic_types()
        _compile_simulator(given)
    os._exit(0)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


def _remember_arithmetic_types() -> None:
    """Make Numba work out the type of an operation such as float + float once, and not at every use.

    That saves a twentieth of the compiling. It patches Numba, so it is only for a process that runs nothing else.
    What that process compiles is cached for all later ones, so an untested version of Numba is left alone.
    """
    import numba
    from numba.core import types

    from tradesim.compiler.jit import LINKING_TESTED_ON

    if numba.version_info.short not in LINKING_TESTED_ON:
        return
    resolve = types.Function.get_call_type
    resolve_once = cache(lambda function, context, arguments: resolve(function, context, arguments, {}))

    def get_call_type(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        is_operator = getattr(function.typing_key, "__module__", None) == "_operator"
        if is_operator and all(isinstance(argument, types.Number | types.Boolean) for argument in arguments):
            return resolve_once(function, context, tuple(arguments))
        return resolve(function, context, arguments, keywords)

    types.Function.get_call_type = get_call_type  # type: ignore[method-assign, assignment]


def _compile_simulator(given: dict[str, Any]) -> None:
    """Compile the backtest, its score and then the envs' step, which is the order in which training needs them.

    They are run on the sample. Bars with dividends or halts need other variants, which the main process compiles.
    """
    from tradesim.backtesting.baselines import Baseline
    from tradesim.backtesting.run import run_backtest
    from tradesim.backtesting.scoring import score_records
    from tradesim.engine.batch import Batch
    from tradesim.engine.buffers import Autoreset
    from tradesim.engine.cpu import Cpu
    from tradesim.engine.settings import MarketSettings
    from tradesim.engine.simulation import Simulation
    from tradesim.market.panel import Panel
    from tradesim.market.settings import ReadSettings

    without_code = {name: value for name, value in given.items() if name != "feature_fn"}
    settings = MarketSettings.parse(MarketSettings.take(without_code))
    simulation = Simulation.build(Panel.read(None, ReadSettings()), settings, None)
    usable = simulation.usable()
    score_records(run_backtest(simulation, usable, Baseline("flat")))
    Batch(simulation, simulation.spans(usable), 1, Autoreset.SAME_STEP, Cpu())

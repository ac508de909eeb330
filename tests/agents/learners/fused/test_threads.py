"""Numba's threads beside torch's. Each case has a process of its own, since threads start only once."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

IMPORTS = """
import contextlib, os, threading, numba, tradesim.envs.vector, torch
from tests.support.learners import make_trainer
from tests.support.networks import fused_outputs_and_gradient, random_mlp
from tradesim_agents.experiments import jobs
from tradesim_agents.learners.fused.mlp import FusedMlp

SHORT = {"rollout.fixed_steps": 256, "validations": 1}
"""


def printed(code, **variables):
    variables = os.environ | {"NUMBA_NUM_THREADS": "4"} | variables
    done = subprocess.run([sys.executable, "-c", IMPORTS + code], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("count", "work"),
    [
        (1, "tradesim.envs.vector.TradingVectorEnv(4096, device='cpu')"),
        (1, "with contextlib.suppress(AttributeError): jobs.perform(None, None)"),
        (2, "FusedMlp(random_mlp((4, 8, 2))[0]).forward(torch.ones(1024, 4).numpy())"),
    ],
    ids=["a parallel env", "a worker's first job", "a parallel pass"],
)
def test_starting_numbas_threads_leaves_torch_the_count_it_was_given(count, work):
    code = f"torch.set_num_threads({count})\ntorch.get_num_threads()\n{work}\nprint(torch.get_num_threads())"
    assert printed(code) == str(count)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_keeps_its_threads_where_numba_has_more_than_torch():
    """As on most machines: numba counts logical cores, and torch physical ones."""
    code = """
torch.set_num_threads(2)
trainer = make_trainer(num_envs=2048, steps=10**6, **SHORT)
seen = []
step = trainer.learner.optimiser.step
trainer.learner.optimiser.step = lambda: (step(), seen.append(set(os.listdir("/proc/self/task"))))
for _ in range(4):
    trainer.advance()
print(len(set().union(*seen[16:]) - seen[16]))
"""
    assert printed(code) == "0"


def test_a_small_training_on_one_thread_starts_none_of_numbas():
    code = """
torch.set_num_threads(1)
make_trainer(num_envs=32, **SHORT).advance()
with contextlib.suppress(ValueError):
    print(numba.threading_layer())
"""
    assert printed(code) == ""


def test_no_bit_of_a_pass_depends_on_the_number_of_threads():
    code = """
mlp, generator = random_mlp((19, 64, 64, 3))
inputs = torch.randn(5000, 19, generator=generator)
found = []
for count in (1, 4, 3, 2):
    torch.set_num_threads(count)
    with tradesim.compiler.threads.limited(count):
        found.append(torch.cat([part.flatten() for part in fused_outputs_and_gradient(FusedMlp(mlp), inputs)]))
print(len(torch.stack(found).unique(dim=0)))
"""
    assert printed(code) == "1"


def test_two_python_threads_can_train_at_once_where_there_is_no_openmp():
    code = """
torch.set_num_threads(2)
trainers = [make_trainer(num_envs=2048, steps=10**6, **SHORT) for _ in range(2)]
workers = [threading.Thread(target=lambda one=one: [one.advance() for _ in range(8)]) for one in trainers]
for call in (threading.Thread.start, threading.Thread.join):
    list(map(call, workers))
print([one.updates for one in trainers])
"""
    assert printed(code, NUMBA_THREADING_LAYER="workqueue") == "[8, 8]"

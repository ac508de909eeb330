"""The learners on CUDA. These need a GPU, and `tests/test_stand_in_gpu.py` runs them on a stand-in."""

import json
import logging
from functools import partial

import numpy as np
import pytest
import torch

import tradesim
from tests.support import stand_in_gpu
from tests.support.bars import several
from tests.support.gpu_work import GpuWork
from tests.support.learners import WITH_FORECAST, make_problem, make_trainer
from tradesim.engine import device_trial
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners import ppo
from tradesim_agents.training.devices import choose_device

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

# With a stop, a portfolio shares its kernels with the tests of the simulator.
PORTFOLIO = {"portfolio": True, "num_envs": 8, "stop_loss": 0.1}
LEARNERS = {
    "ppo without a forecast": {"forecast.mode": "off"},
    "ppo": {},
    "continuous ppo": {"action_type": "continuous"},
    "grpo": {"algo": "grpo"},
    "dqn": {"algo": "dqn", "dqn.prioritised": True, "dqn.replay_size": 256},
    "portfolio ppo": PORTFOLIO,
    "direct": {"algo": "direct", "direct.bars": 8, "steps": 20_000},
    "portfolio direct": {"algo": "direct", "direct.bars": 8, "steps": 20_000, "portfolio": True},
}
IN_ONE_LAUNCH = ["ppo without a forecast", "ppo", "continuous ppo", "grpo"]


def trainer_on(device, learner, **more):
    given = {"device": device, "num_envs": 32, "steps": 10**6, "validations": 1, "episode_bars": 5}
    given |= {"rollout.fixed_steps": 256} | WITH_FORECAST | LEARNERS[learner] | more
    symbols = range(3 if given.get("portfolio") else 1)
    bars = tradesim.load_bars(several(**{f"S{seed}": planted_signal(600, 0.5, seed) for seed in symbols}))
    trainer = make_trainer(bars, **given)
    assert (trainer.problem.forecast is None) == (trainer.settings.forecast.mode == "off")
    return trainer


def only_on_the_stand_in():
    if not stand_in_gpu.is_installed():
        pytest.skip("only the stand-in GPU can tell")


@pytest.mark.parametrize("learner", IN_ONE_LAUNCH)
def test_a_rollout_in_one_launch_equals_one_taken_step_by_step(learner):
    given = {"num_envs": 136, "hidden": "16,8,24"}
    in_one_launch = trainer_on("cuda", learner, **given)
    in_one_launch.learner.collector.envs.step = None
    by_step = trainer_on("cuda", learner, **given)
    by_step.learner.collect = partial(ppo.Ppo.collect, by_step.learner)

    for _ in range(3):
        in_one_launch.advance()
        by_step.advance()
    rollout, expected = (trainer.learner.collector.buffers.first(8) for trainer in (in_one_launch, by_step))
    # A real GPU may fuse a multiplication and an addition in one kernel and not in the other.
    tolerance = 0 if stand_in_gpu.is_installed() else 1e-4
    torch.testing.assert_close(rollout, expected, rtol=tolerance, atol=tolerance)
    weights = [trainer.learner.optimiser.weights for trainer in (in_one_launch, by_step)]
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)
    assert rollout.ended.any()


@pytest.mark.parametrize(
    ("symbols", "given"),
    [
        (5, {"forecast.mode": "off", "rebalance": 2}),
        (37, {"max_net": 0, "max_beta": 0, "portfolio_vol": 0.1, "impact_bps": 5, "universe_top": 20}),
    ],
)
def test_a_portfolios_rollout_from_kernels_equals_one_taken_in_torch(symbols, given):
    rows = (slice(None), slice(160), slice(60, None))  # a third of the symbols end early, and a third list late
    frames = {f"S{seed}": planted_signal(300, 0.5, seed).iloc[rows[seed % 3]] for seed in range(symbols)}
    given = {"device": "cuda", "episode_bars": 5, "hidden": "8", "reward.drawdown": 1} | WITH_FORECAST | given
    bars = tradesim.load_bars(several(**frames))
    with_kernels, in_torch = (make_trainer(bars, **PORTFOLIO | given).learner for _ in range(2))
    with_kernels.collector.envs.step = None

    for _ in range(2):
        with torch.no_grad():
            rollout, log_probs = with_kernels.collect(10)
            expected = ppo.Ppo.collect(in_torch, 10)
        torch.testing.assert_close((rollout, log_probs), expected, rtol=1e-4, atol=1e-4)
        for learner, collected in ((with_kernels, rollout), (in_torch, expected[0])):
            learner.collector.finish_update(0, collected, {"loss": 0}, learner.optimiser.weights)
    listed = rollout.observations[..., in_torch.collector.envs.observation_names.index("listed")]
    assert listed.unique().tolist() == [0, 1]
    assert rollout.ended[listed == 1].any()
    assert rollout.rewards.std() > 0.1


@pytest.mark.parametrize("learner", [*IN_ONE_LAUNCH, "portfolio ppo"])
def test_the_kernels_update_as_plain_torch_does(learner, monkeypatch):
    with_kernels = trainer_on("cuda", learner)
    monkeypatch.setenv("TRADESIM_ACCELERATOR", "off")
    in_torch = trainer_on("cuda", learner)
    assert type(with_kernels.learner) is not type(in_torch.learner)
    for _ in range(2):
        expected = in_torch.advance() | {"seconds": 0}
        assert with_kernels.advance() | {"seconds": 0} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_an_edited_loss_is_trained_on_in_place_of_the_kernels(monkeypatch, caplog):
    value_loss = ppo.value_loss
    monkeypatch.setattr(ppo, "value_loss", lambda *arguments: 2 * value_loss(*arguments))
    with caplog.at_level(logging.WARNING, "tradesim"):
        assert type(trainer_on("cuda", "ppo").learner) is ppo.Ppo
    assert "The GPU accelerator no longer matches" in caplog.text


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_update_never_waits_for_the_gpu(learner):
    trainer = trainer_on("cuda", learner)
    trainer.advance()
    if stand_in_gpu.is_installed():
        with GpuWork() as work:
            trainer.advance()
        assert work.waits == ["tolist"]  # in which the trainer reads the update's statistics
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, statistics = trainer.learner.update(trainer.step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert statistics["loss"].is_cuda
    assert statistics["loss"].isfinite()


@pytest.mark.parametrize("learner", LEARNERS)
def test_an_update_on_the_stand_in_agrees_with_the_cpu(learner):
    only_on_the_stand_in()  # a real GPU draws other random numbers
    expected = trainer_on("cpu", learner).advance() | {"seconds": 0}
    assert trainer_on("cuda", learner).advance() | {"seconds": 0} == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("learner", [*IN_ONE_LAUNCH, "portfolio ppo"])
def test_on_the_stand_in_a_64_step_update_takes_under_1400_launches(learner):
    only_on_the_stand_in()
    trainer = trainer_on("cuda", learner, hidden="8,8", **{"rollout.fixed_steps": 2048, "ppo.target_kl": 1e9})
    trainer.advance()
    with GpuWork() as work:
        trainer.advance()
    assert [name for name, _ in work.shapes].count("_fused_adamw_") == 8
    assert work.launches < 1400


@pytest.mark.parametrize("learner", [name for name in LEARNERS if "direct" not in name])
def test_on_the_stand_in_the_number_of_chunks_alone_decides_an_updates_shapes(learner):
    def shapes_of_update(rollout_steps):
        trainer.bus["rollout_steps"] = rollout_steps
        with GpuWork() as work:
            steps, _ = trainer.learner.update(trainer.step)
        return steps, work.kernel_launches, work.shapes

    only_on_the_stand_in()
    trainer = trainer_on("cuda", learner, **{"rollout.fixed_steps": None, "rollout.first_steps": 512})
    trainer.advance()  # which fills DQN's replay
    two_chunks = shapes_of_update(440)
    assert shapes_of_update(600) == two_chunks
    assert shapes_of_update(700)[0] == 1.5 * two_chunks[0]


@pytest.mark.parametrize("learner", ["direct", "portfolio direct"])
def test_on_the_stand_in_every_update_of_direct_has_the_same_shapes(learner):
    only_on_the_stand_in()
    trainer = trainer_on("cuda", learner)
    works = [GpuWork(), GpuWork()]
    for work in works:
        with work:
            trainer.learner.update(0)
    assert works[0].shapes == works[1].shapes


@pytest.mark.parametrize("learner", LEARNERS)
def test_on_the_stand_in_only_the_schedules_pass_numbers_that_change_between_updates(learner):
    only_on_the_stand_in()
    given = {"dqn.n_step": 2, "dqn.replay_size": 288, "dqn.batch_size": 64} if learner == "dqn" else {}
    trainer = trainer_on("cuda", learner, **given)
    for _ in range(2):  # which fills DQN's replay
        trainer.advance()
    first, second = GpuWork(), GpuWork()
    for work, step in ((first, 1000), (second, 2000)):
        with work:
            trainer.learner.update(step)
    launches = zip(first.shapes, first.numbers, second.numbers, strict=True)
    changed = [operation for operation, before, after in launches if before != after]
    # A schedule sets or scales one value on the GPU.
    assert changed
    assert all(name in ("fill_", "mul_") and shapes[0] == () for name, shapes in changed), changed


@pytest.mark.filterwarnings("ignore:Using the CPU")
def test_auto_times_an_update_on_both_devices_and_leaves_the_random_streams_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(device_trial, "TRIAL_SECONDS", 0)
    given = {"device": "auto", "num_envs": 1024, "hidden": "8", "rollout.fixed_steps": 256}
    problem, settings = make_problem(planted_signal(600, 0.5, seed=0), **given)
    before = (torch.get_rng_state().numpy(), np.random.get_state())

    choice = choose_device(settings, problem.simulation)
    [speeds] = (json.loads(path.read_text())["steps_per_second"] for path in tmp_path.rglob("*.json"))
    assert choice.device == ("cuda" if speeds["cuda"] >= 1.2 * speeds["cpu"] else "cpu")
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()), before)

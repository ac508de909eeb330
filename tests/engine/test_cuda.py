"""The CUDA kernels against the CPU's. They need a GPU, and `tests/test_stand_in_gpu.py` runs them on a stand-in.

Each new set of kernel options takes seconds to compile, and a new reward function much longer. So tests share them.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from tests.support import stand_in_gpu
from tests.support.all_actions import assert_all_actions_equal_single_steps
from tests.support.bars import (
    BROKERS,
    EVERY_RULE,
    make_envs,
    random_bars,
    repriced,
    several,
    with_broker_columns,
    with_events,
    with_halts,
)
from tests.support.panels import ENV_ID, EVERY_LIMIT, ragged, with_closes_only, with_members, with_worthless_end
from tradesim import InputError
from tradesim.engine import device_trial, devices
from tradesim.engine.batch import AllActions
from tradesim.engine.buffers import Value

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]

BARS = several(A=random_bars(100, 0, volatility=0.02), B=random_bars(90, 1, volatility=0.02))


def every_value(step):
    """Reads every value of a step. It returns NaN in the position 0.75, and raises in the position −0.75."""
    if step.position == 0.75:
        return max(-5.0, min(math.log(-step.exposure), 5.0)), 0.0
    if step.position == -0.75:
        return (1.0, 2.0)[int(step.holding_time) + 2], 0.0
    paid = numpy_functions(step) + step.market_return + step.position + step.exposure + step.done
    return paid - step.costs - step.turnover - step.drawdown, step.holding_time + step.worst_drawdown + step.equity


def numpy_functions(step):
    gain = step.bar_return / step.volatility
    shaped = np.sign(gain) * np.sqrt(np.abs(gain)) + np.clip(gain, -0.5, 0.5) + np.exp(-np.square(gain))
    return shaped + np.log1p(step.exposure) + np.floor(step.holding_time / 2) + np.power(step.exposure, 1.5)


OWN_REWARD = {"reward_fn": every_value, "max_drawdown": 0.03, "features": ["gap", "drawdown"]}
FAILING_REWARD = OWN_REWARD | {"positions": (-0.75, 0.5, 0.75)}
MARKETS = {
    "reward_fn": (BARS, OWN_REWARD),
    "defaults": (BARS, {}),
    "every rule": (with_broker_columns(BARS), EVERY_RULE | {"per_symbol": {"B": {"fee_bps": 30}}, "window": 2}),
    "halts": (with_halts(BARS, (BARS.index % 100 % 5 > 2)), EVERY_RULE),
    "sized by risk": (BARS, {"vol_target": 3, "max_leverage": 1.5, "max_drawdown": 0.03}),
    **{
        name: (with_events(BARS), terms | {"dividends_in_prices": False, "max_drawdown": 0.02})
        for name, terms in BROKERS.items()
    },
    "ruin": (
        repriced(BARS, shift=-100),
        {"sizing": "units", "positions": (-3000, 3000), "action_type": "continuous", "reward": {"ruin": 1}},
    ),
}
MODES = ["NextStep", "SameStep", "Disabled"]
OUTPUTS = ["numpy", "torch"]


@pytest.fixture
def count():
    """Envs in a batch: at least one block of threads, and part of another."""
    return 140 if stand_in_gpu.is_installed() else 1_000


def host(values):
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = tuple(ours.values()), tuple(theirs.values())
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        tolerance = 1e-5 if ours.dtype == np.float32 else 1e-9
        assert_allclose(host(theirs), ours, rtol=tolerance, atol=max(tolerance, 1e-7))
        assert host(theirs).dtype == ours.dtype


def pair(count, market="defaults", output="numpy", **more):
    bars, settings = MARKETS[market]
    cpu = make_envs(count, bars, episode_bars=6, **settings, **more)
    gpu = make_envs(count, bars, "cuda", output=output, episode_bars=6, **settings, **more)
    assert gpu.device == "cuda"
    assert_same(cpu.reset(seed=0), gpu.reset(seed=0))
    cpu.action_space.seed(0)
    return cpu, gpu


@pytest.mark.parametrize("market", [name for name, (_, given) in MARKETS.items() if "action_type" not in given])
def test_all_actions_at_once_equal_each_action_stepped_alone(count, market):
    bars, settings = MARKETS[market]
    gpu = make_envs(count // 2, bars, "cuda", episode_bars=4, autoreset_mode="NextStep", **settings)
    endings, _ = assert_all_actions_equal_single_steps(gpu, steps=6)
    assert endings > 0


def test_a_reward_function_that_fails_for_an_action_not_taken_is_reported():
    envs = make_envs(2, BARS, "cuda", **FAILING_REWARD)
    envs.reset(seed=0)
    all_actions = AllActions(envs.batch)

    def run_twice():
        all_actions.run()
        envs.batch.device.wait()
        all_actions.run()

    with pytest.raises(InputError, match="every_value"):
        run_twice()


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("market", MARKETS)
def test_cuda_matches_the_cpu_across_resets(count, market, mode, output):
    cpu, gpu = pair(count, market, output, autoreset_mode=mode)
    endings = np.zeros(2)
    for step in range(24):
        actions = cpu.action_space.sample()
        _, _, terminated, truncated, _ = expected = cpu.step(actions)
        assert_same(expected, gpu.step(torch.from_numpy(actions) if output == "torch" else actions))
        endings += terminated.sum(), truncated.sum()
        if mode == "Disabled":
            options = {"reset_mask": terminated | truncated}
            assert_same(cpu.reset(options=options), gpu.reset(options=options))
        if step == 10:
            cpu.set_reward(pnl=3)
            gpu.set_reward(pnl=3)
    assert endings[1] > 0
    assert endings[0] > 0 or market == "defaults"


def test_the_parity_test_fails_for_a_kernel_that_is_broken_on_purpose(cuda, count, monkeypatch):
    variant = pair(2)[0].batch.variant
    step_env = cuda.cuda_env_step(variant)

    def step_that_pays_too_much(market, spans, autoreset, actions, state, out):
        env = team_number()
        if env < len(actions):
            step_env(env, market, spans, autoreset, actions, state, out)
            if env == len(actions) - 1:
                out.values[Value.REWARD, env] += 1e-6

    team_number = cuda.team_number
    broken = cuda.kernels(variant)._replace(step=cuda.cuda.jit(step_that_pays_too_much))
    monkeypatch.setattr(cuda, "kernels", lambda variant: broken)
    with pytest.raises(AssertionError, match=f"Mismatched elements: 1 / {count}"):
        test_cuda_matches_the_cpu_across_resets(count, "defaults", "NextStep", "numpy")


# The numbers of symbols that fill part of a warp, part of a block, and more than the largest team of threads.
WIDTHS = [5, 40, 260]


@cache
def ragged_of(symbols, **columns):
    """Return the five ragged symbols, followed by enough others, of which every third lists late."""
    others = {f"F{seed}": random_bars(96, seed, 0.02, every="D", **columns) for seed in range(5, symbols)}
    others = {name: bars[20:] if seed % 3 == 0 else bars for seed, (name, bars) in enumerate(others.items())}
    return pd.concat([ragged(96, **columns), *([several(**others)] if others else [])], ignore_index=True)


def assert_portfolios_agree(count, steps, output="numpy", **given):
    cpu = gymnasium.make_vec(ENV_ID, count, device="cpu", **given)
    gpu = gymnasium.make_vec(ENV_ID, count, device="cuda", output=output, **given)
    assert_same(cpu.reset(seed=0), gpu.reset(seed=0))
    cpu.action_space.seed(0)
    for step in range(steps):
        actions = cpu.action_space.sample()
        actions[:, step % 7 :: 7] = np.nan
        assert_same(cpu.step(actions), gpu.step(actions))


@pytest.mark.parametrize("symbols", WIDTHS)
@pytest.mark.parametrize(
    ("output", "mode", "settings"),
    [
        ("numpy", "NextStep", {"rebalance": 2, "reward_fn": every_value}),
        ("torch", "SameStep", {"vol_target": 2, "max_gross": 3, "long_only": True, "max_drawdown": 0.03}),
        (
            "torch",
            "NextStep",
            {name: EVERY_RULE[name] for name in EVERY_RULE.keys() - {"positions"}} | {"max_gross": 4},
        ),
        ("numpy", "SameStep", EVERY_LIMIT),
    ],
)
def test_a_portfolio_on_cuda_matches_the_cpu(count, output, mode, settings, symbols):
    bars = with_members(with_broker_columns(ragged_of(symbols)))
    settings = settings | ({"universe_top": symbols - 1} if "universe_top" in settings else {})
    envs = count if symbols == 5 else 2
    assert_portfolios_agree(envs, 16, output, bars=bars, episode_bars=6, autoreset_mode=mode, **settings)


@pytest.mark.parametrize("symbols", WIDTHS[:2])
@pytest.mark.parametrize(
    "settings", [{"cash_account": True, "fee_min": 90}, {"limit_bps": 5, "impact_bps": 30, "stop_loss": 0.05}]
)
def test_locks_delistings_and_waiting_purchases_in_a_portfolio_match_the_cpu(settings, symbols):
    bars = with_worthless_end(with_closes_only(ragged_of(symbols, volume=20.0), "A"), "E")
    given = {"price_limit": 0.02, "rebalance": "2d", "random_start": False, "cash": 2000 * symbols}
    assert_portfolios_agree(2, 24, bars=bars, **given, **settings)


def test_a_bad_weight_for_one_symbol_holds_the_whole_portfolio():
    def step_and_wait():
        gpu.step([[0.1] * 5, [0.1, 0.1, 0.1, 1e200, 0.1]])
        gpu.close_extras()

    cpu, gpu = (gymnasium.make_vec(ENV_ID, 2, bars=ragged(96), device=name, stop_loss=0.1) for name in ("cpu", "cuda"))
    assert_same(cpu.reset(seed=0), gpu.reset(seed=0))
    cpu.step([[0.1] * 5, [np.nan] * 5])
    with pytest.raises(InputError, match="Env 1 got a bad action"):
        step_and_wait()
    assert_same(*(envs.step(np.full((2, 5), np.nan)) for envs in (cpu, gpu)))


@pytest.mark.parametrize("output", OUTPUTS)
def test_one_env_staggered_and_reseeded(output):
    cpu, gpu = pair(1, output=output, first_env=5)
    assert_same(*(envs.reset(seed=4, options={"stagger": True}) for envs in (cpu, gpu)))
    for _ in range(8):
        assert_same(cpu.step([2]), gpu.step([2]))


@pytest.mark.parametrize("output", OUTPUTS)
def test_state_saved_on_one_device_goes_on_on_the_other(count, output):
    cpu, gpu = pair(count, output=output)
    for source, target in ((cpu, gpu), (gpu, cpu)):
        source.step(cpu.action_space.sample())
        target.batch.restore(source.batch.save())
        assert_same(*(envs.step(np.full(count, 2))[:4] for envs in (cpu, gpu)))


def test_the_parity_check_passes_a_sound_device_and_catches_a_wrong_one(cuda, count):
    class Drifting(cuda.Cuda):
        def put(self, array):
            return super().put(array * (1 + 1e-5) if array.dtype == float else array)

    simulation = pair(2, "every rule")[0].batch.simulation
    assert devices.disagreement(simulation, cuda.Cuda(), count, steps=20) == ""
    assert "differ from the CPU's" in devices.disagreement(simulation, Drifting(), count, steps=20)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("bad", [3, -1, np.nan, 1e30])
def test_a_bad_action_holds_the_position_and_is_raised_later(output, bad):
    def step_and_wait():
        gpu.step([0, bad, 0])
        gpu.close_extras()

    cpu, gpu = pair(3, output=output)
    for envs in (cpu, gpu):
        envs.step([2, 2, 2])
    cpu.step([0, 2, 0])
    with pytest.raises(InputError, match="Env 1 got a bad action, and held its position"):
        step_and_wait()
    assert_same(cpu.step([1, 2, 1]), gpu.step([1, 2, 1]))


@pytest.mark.parametrize(("action", "message"), [(2, "returned NaN.*math.log"), (0, r"raised IndexError.*\(1.0, 2")])
def test_a_reward_fn_pays_and_fails_alike_on_both_devices(action, message):
    market = FAILING_REWARD | {"episode_bars": 20, "max_drawdown": 0.9}
    cpu, gpu = (make_envs(3, BARS, device, **market) for device in ("cpu", "cuda"))
    assert_same(cpu.reset(seed=0), gpu.reset(seed=0))
    for _ in range(6):
        assert_same(cpu.step([1, 1, 1]), gpu.step([1, 1, 1]))

    def step_and_wait(envs):
        envs.step([1, action, 1])
        envs.close_extras()

    for envs in (cpu, gpu):
        with pytest.raises(InputError, match=message):
            step_and_wait(envs)


def test_a_torch_step_is_one_launch_with_no_copy_and_no_wait(count):
    _, gpu = pair(count, output="torch", copy=False, autoreset_mode="SameStep")
    device, observations = gpu.batch.device, gpu.reset()[0]
    actions = torch.ones(count, dtype=torch.int64, device=observations.device)
    with mock.patch.multiple(device, put=None, get=None, write=None, wait=None, stream=mock.Mock(wraps=device.stream)):
        for _ in range(8):
            assert gpu.step(actions)[0].data_ptr() == observations.data_ptr()
        assert device.stream.call_count == 8  # looked up once at each launch


def test_steps_follow_the_current_torch_stream(count):
    cpu, gpu = pair(count, output="torch")
    actions, device = np.array([cpu.action_space.sample() for _ in range(10)]), gpu.batch.device
    device.wait()
    with torch.cuda.stream(None if stand_in_gpu.is_installed() else torch.cuda.Stream()):
        seen = torch.stack([gpu.step(own)[0] for own in torch.from_numpy(actions).to(device.torch_device)]).cpu()
    assert_same(np.array([cpu.step(own)[0] for own in actions]), seen)


def test_the_controllers_match_the_cpu(cuda):
    from benchmarks.kernel_resources import CONTROLLERS
    from tradesim_agents.control.slots import Slot

    device, bus = cuda.Cuda(), np.random.default_rng(0).uniform(0.1, 0.9, len(Slot)).astype(np.float32)
    bus[[Slot.ROLLOUT_STEPS, Slot.NOISE_COUNT]] = 0
    on_device = device.put(bus.copy())
    for controller in CONTROLLERS * 7:
        controller(bus)
        device.run_once(controller, on_device)
    assert_allclose(device.get(on_device), bus, rtol=1e-4, atol=1e-6)


def cube_root(step):
    gain = step.bar_return / step.volatility
    return np.cbrt(gain)


def test_a_reward_fn_that_only_a_cpu_can_compile_is_refused_at_its_line():
    with pytest.raises(InputError, match=r"cube_root cannot be compiled for a GPU, at line .*: return np.cbrt"):
        make_envs(2, BARS, "cuda", reward_fn=cube_root)


@pytest.mark.parametrize("output", OUTPUTS)
def test_another_thread_can_step_the_envs(count, output):
    cpu, gpu = pair(count, output=output)
    actions = cpu.action_space.sample()
    with ThreadPoolExecutor(1) as thread:
        assert_same(cpu.step(actions), thread.submit(gpu.step, actions).result())


@pytest.mark.filterwarnings("ignore:Using the CPU")
@pytest.mark.parametrize("output", OUTPUTS)
def test_auto_times_both_devices_with_this_output_and_takes_the_faster(output, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(device_trial, "TRIAL_SECONDS", 0)
    envs = make_envs(1024, device="auto", output=output)
    [stored] = (json.loads(path.read_text()) for path in tmp_path.rglob("*.json"))
    speeds = stored["steps_per_second"]
    assert stored["job"]["output"] == output
    assert envs.device == ("cuda" if speeds["cuda"] >= 1.2 * speeds["cpu"] else "cpu")

"""The controllers, against traces worked by hand."""

import numpy as np
import pytest
import torch

from tradesim import InputError
from tradesim.engine.cpu import Cpu
from tradesim_agents.control import rules
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.controllers import Controllers, noise_ratio, steps_per_env
from tradesim_agents.ranks import Ranks
from tradesim_agents.training.settings import TrainSettings

# The first length, target, Wiener gain, inputs, and rollout_steps after each.
ROLLOUTS = {
    "bootstrap, cold start, noise floor": (0, 5, 0, [99, 0, 0.049, 5], [256] * 4),
    "the first move is in full": (256, 5, 0, [1, 9, 9], [256, 384, 460.8]),
    "band edges hold": (2048, 5, 0, [5, 7.5, 3.34, 5], [2048] * 4),
    "widens to the cap": (3072, 5, 0, [1e6] * 10, [
        3686.4, 4423.68, 5308.417, 6370.1, 7098.86, 7536.116, 7798.47, 7955.882, 8050.329, 8106.998]),
    "shrinks to the floor": (1365.333, 5, 0.1, [1] * 16, [
        1183.289, 1025.517, 888.782, 770.277, 667.574, 578.564, 501.422, 434.566, 376.624, 328.374,
        299.425, 282.055, 271.633, 265.38, 261.628, 259.377]),
    "gain above its floor": (3072, 5, 0.8, [9, 1, 1, 5, 9], [4300.8, 3153.92, 2312.875, 2312.875, 3238.025]),
    "just above the noise floor": (1365.333, 5, 0, [0.049, 0.051], [1365.333, 1183.289]),
    "another target": (3072, 20, 0.5, [29, 13, 0.19, 31], [3072, 2560, 2560, 3200]),
}  # fmt: skip
DIVERSITY = {
    "healthy": ([0.7, 0.55, 0.9], [0.15] * 3),
    "dip and recovery": ([0.438] * 4 + [0.725] * 4, [
        0.153192, 0.1562244, 0.1591052, 0.1618419, 0.1612498, 0.1606873, 0.160153, 0.1596453]),
    "collapse reaches the cap": ([0] * 24, [
        0.165675, 0.1805662, 0.1947129, 0.2081523, 0.2209197, 0.2330487, 0.2445713, 0.2555177, 0.2659168, 0.275796,
        0.2851812, 0.2940971, 0.3025673, 0.3106139, 0.3182582, 0.3255203, 0.3324193, 0.3389733, 0.3451996,
        *[0.35] * 5]),
}  # fmt: skip


def controllers(anchored=False, **settings):
    return Controllers(TrainSettings.parse(settings), Bus(Cpu()), Ranks(), anchored, has_entropy=True)


def trace(bus, controller, given, values, watched):
    seen = []
    for value in values:
        bus[given] = value
        bus.apply(controller)
        seen.append(bus.slot(watched).item())
    return seen


def lengths(control, noise_ratios):
    seen = []
    for noise in noise_ratios:
        control.after_update(torch.tensor(float(noise)), torch.tensor(0.5), torch.tensor(0.0))
        seen.append(control.bus.slot("rollout_steps").item())
    return seen


@pytest.mark.parametrize("case", ROLLOUTS)
def test_rollout_controller_traces(case):
    first, target, gain, inputs, expected = ROLLOUTS[case]
    bus = controllers().bus
    bus["rollout_steps"], bus["noise_target"], bus["noise_gain"] = first, target, gain
    assert trace(bus, rules.control_rollout, "noise_ratio", inputs, "rollout_steps") == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("case", DIVERSITY)
def test_diversity_homeostasis_traces(case):
    measured, expected = DIVERSITY[case]
    weights = trace(controllers().bus, rules.control_diversity, "diversity", measured, "diversity_weight")
    assert weights == pytest.approx(expected, abs=1e-6)


def test_the_lagrangian_multiplier_climbs_without_a_cap_and_stops_at_zero():
    weights = trace(
        controllers().bus, rules.constrain_diversity, "diversity", [0.05, 0.05, 1, 1, 1, 1], "diversity_weight"
    )
    assert weights == pytest.approx([0.3, 0.45, 0.315, 0.18, 0.045, 0], abs=1e-6)


def test_entropy_homeostasis_releases_decays_and_clamps():
    coefs = trace(controllers().bus, rules.control_entropy, "entropy", [0.5, 0.03, 0.5, *[0] * 5], "entropy_coef")
    assert coefs[:3] == pytest.approx([0.001, 0.00195, 0.0019025])
    assert coefs[-1] == pytest.approx(0.01)


def test_the_kl_coefficient_follows_its_target_and_stays_off_when_off():
    assert trace(controllers(True).bus, rules.control_kl, "kl", [0.2, 0.05, 0.001], "kl_coef") == pytest.approx(
        [0.075, 0.075, 0.05]
    )
    assert trace(controllers(True, kl={"coef": 0}).bus, rules.control_kl, "kl", [9], "kl_coef") == [0]


def test_the_default_target_is_the_median_of_the_first_five_updates():
    control = controllers()
    assert lengths(control, [30, 10, 50, 20]) == [256] * 4
    assert control.bus.slot("noise_target") == 0
    assert lengths(control, [24, 24]) == [256] * 2
    assert control.bus.slot("noise_target") == 24 * 2048 / 256


@pytest.mark.parametrize(("target", "last"), [(None, 10), (80, 80)])
def test_only_the_default_target_tightens_and_the_rollout_follows_it(target, last):
    control = controllers(rollout={"target": target})
    seen = lengths(control, [10] * 5)
    for part in range(100):
        control.anneal_noise_target(part / 100, (part + 1) / 100)
        seen += lengths(control, [10])
    assert control.bus.slot("noise_target").item() == pytest.approx(last, rel=1e-4)
    assert seen == sorted(seen)
    assert seen[30] == 256
    assert 10 * 2048 / last / 1.5 < seen[-1] <= 10 * 2048 / last


def test_the_rollout_widens_settles_and_comes_back():
    seen = lengths(controllers(), [10] * 10 + [80] * 40 + [10] * 40)
    assert seen[9] == 256
    assert 2048 / 1.5 < seen[49] < 2048 * 1.5
    assert seen[35] == seen[49]
    assert seen[-1] <= 384


def test_the_rollout_holds_while_nothing_is_measured():
    seen = lengths(controllers(), [10] * 10 + [99] * 3 + [0] * 20)
    assert seen[12] > 256
    assert set(seen[12:]) == {seen[12]}


def test_a_rank_that_measured_nothing_does_not_dilute_the_noise_ratio():
    class BesideAFlatRank(Ranks):
        def mean(self, tensor):
            return tensor / 2

    control = Controllers(TrainSettings.parse(), Bus(Cpu()), BesideAFlatRank(), False, True)
    lengths(control, [10])
    assert control.bus.slot("noise_ratio") == 10 * 2048 / 256


def test_controllers_that_are_off_leave_their_slots_alone():
    control = controllers(True, rollout={"fixed_steps": 256}, entropy={"adaptive": False}, kl={"adaptive": False})
    for noise in [1] * 5 + [99] * 5:
        control.after_update(torch.tensor(float(noise)), torch.tensor(0.0), torch.tensor(9.0))
    control.bus.read({})
    assert [control.bus[name] for name in ("rollout_steps", "entropy_coef", "kl_coef")] == pytest.approx(
        [256, 0.001, 0.05]
    )
    assert not controllers(diversity={"mode": "off"}).after_rollout(torch.tensor([1.0, 0, 99])).any()


def test_the_mean_bonus_is_the_weight_times_the_diversity():
    control, counts = controllers(), torch.tensor([50.0, 50, 0])
    bonus = control.after_rollout(counts.clone())
    assert control.bus.slot("diversity").item() == pytest.approx(np.log(2) / np.log(3))
    assert (bonus @ counts).item() / 100 == pytest.approx(0.15 * np.log(2) / np.log(3))
    assert bonus[2].item() == pytest.approx(0.15 * np.log(100) / np.log(3))


def test_the_noise_ratio_does_not_grow_with_the_rollout():
    advantages = 3 * torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    expected = 9 / (3 / np.sqrt(8) * np.sqrt(2 / np.pi))
    ratios = [noise_ratio(advantages[:steps], advantages[:steps]).item() for steps in (8, 256)]
    assert ratios == pytest.approx([expected] * 2, rel=0.1)


def test_envs_that_sit_flat_do_not_lower_the_noise_ratio():
    trading = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    rewards = torch.cat([trading, torch.zeros(64, 500)], 1)
    assert noise_ratio(rewards + 0.01, rewards).item() == pytest.approx(noise_ratio(trading + 0.01, trading).item())
    assert noise_ratio(trading, 0 * trading) == 0


def test_rollout_steps_count_per_group_of_32_envs():
    assert [steps_per_env(*case) for case in ((256, 4096), (8192, 32), (2048, 4), (1365.3, 64))] == [8, 256, 512, 43]


def test_the_bus_refuses_unknown_slots_and_bad_values():
    bus = controllers().bus
    with pytest.raises(InputError, match="entropy_coef"):
        bus["entropy_cof"] = 1
    for bad in (float("nan"), 1e39, "1", None):
        with pytest.raises(InputError, match="finite"):
            bus["entropy_coef"] = bad

"""Measures each rollout on the device, and runs the controllers that are switched on."""

import math

import torch
from torch import Tensor

from tradesim_agents.control import rules
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.settings import (
    DEFAULT_ROLLOUT_STEPS,
    MAX_ROLLOUT_STEPS,
    MIN_ROLLOUT_STEPS,
    ControlSettings,
)
from tradesim_agents.ranks import Ranks

GROUP = 32  # `rollout_steps` counts the transitions of this many envs
NOISE_WINDOW = 8
LOGGED_SLOTS = (
    *("rollout_steps", "noise_ratio", "noise_target", "noise_gain"),
    *("diversity", "diversity_weight", "entropy", "entropy_coef", "kl", "kl_coef"),
)


def within_bounds(rollout_steps: float) -> float:
    """The bus may have been steered past them."""
    return float(min(max(rollout_steps, MIN_ROLLOUT_STEPS), MAX_ROLLOUT_STEPS))


def steps_per_env(rollout_steps: float, num_envs: int) -> int:
    return math.ceil(within_bounds(rollout_steps) / min(num_envs, GROUP))


def noise_ratio(advantages: Tensor, rewards: Tensor) -> Tensor:
    """var(A) / |mean A| for (steps, envs) advantages, with the mean taken over short windows of each env.

    Over a whole batch the mean tends to zero, and the ratio would grow without end as the rollout does.
    Windows without a reward are left out, since a policy that sits flat has not found a quieter market. With none left
    the ratio is 0, which the controller takes as no input.
    """
    window = min(NOISE_WINDOW, len(advantages))
    advantages, rewards = (x[: len(x) // window * window].unflatten(0, (-1, window)) for x in (advantages, rewards))
    counted = rewards.abs().sum(1).sign()
    shares, means = counted / counted.sum().clamp_min(1), advantages.mean(1)
    variance = (shares * (advantages - (shares * means).sum()).square().mean(1)).sum()
    return variance / (shares * means.abs()).sum().clamp_min(1e-8)


class Controllers:
    def __init__(
        self, settings: ControlSettings, bus: Bus, ranks: Ranks, has_reference: bool, has_entropy: bool
    ) -> None:
        """The learner says whether it is held near a reference policy, and whether its loss has an entropy bonus."""
        self.settings, self.bus, self.ranks, self.has_entropy = settings, bus, ranks, has_entropy
        # How far above the first noise ratios the default target starts, so that the first length holds.
        self.slack = DEFAULT_ROLLOUT_STEPS / (settings.rollout.first_steps or MIN_ROLLOUT_STEPS)
        for group in ("diversity", "entropy"):
            for name, value in getattr(settings, group).plain().items():
                if f"{group}_{name}" in rules.SLOTS:
                    bus[f"{group}_{name}"] = value
        bus["diversity_weight"] = settings.diversity.baseline * (settings.diversity.mode != "off")
        bus["entropy_coef"] = settings.entropy.baseline * has_entropy
        bus["kl_coef"], bus["kl_target"] = settings.kl.coef * has_reference, settings.kl.target
        bus["noise_target"] = settings.rollout.target or 0
        bus["rollout_steps"] = settings.rollout.fixed_steps or settings.rollout.first_steps or 0
        bus.apply(rules.control_rollout)
        bus.read({})

    def rollout_length(self, num_envs: int) -> int:
        return steps_per_env(self.bus["rollout_steps"], num_envs)

    def after_steps(self, before: float, now: float) -> None:
        """Given the shares of the run that had passed. Early updates need only a rough direction, and later ones a fine
        one, so the default target falls, along half a cosine, until the first noise would call for the usual length."""
        if self.settings.rollout.target is None:
            fall = (math.cos(math.pi * before) - math.cos(math.pi * now)) / 2
            self.bus.slot("noise_target").mul_(self.slack**-fall)

    def after_rollout(self, action_counts: Tensor) -> Tensor:
        """Each action's diversity bonus, in the reward's own units."""
        counts = self.ranks.mean(action_counts)
        shares = counts / counts.sum().clamp_min(1e-9)
        # An action that nobody took is paid as if it had been taken once.
        surprise = -(counts.clamp_min(1 / self.ranks.size) / counts.sum().clamp_min(1)).log() / math.log(len(counts))
        self.bus.slot("diversity").copy_((shares * surprise).sum())
        if (mode := self.settings.diversity.mode) != "off":
            self.bus.apply(rules.control_diversity if mode == "weighted" else rules.constrain_diversity)
        return self.bus.slot("diversity_weight") * surprise

    def after_update(self, noise: Tensor, entropy: Tensor, kl: Tensor) -> None:
        bus, settings = self.bus, self.settings
        measuring, noise, entropy, kl = self.ranks.mean(torch.stack([noise.sign(), noise, entropy, kl]))
        for name, value in {"noise_measured": noise / measuring, "entropy": entropy, "kl": kl}.items():
            bus.slot(name).copy_(value.nan_to_num(0, 0, 0))
        target = bus.slot("noise_target")
        scale = torch.where(target > 0, 1, self.slack)
        bus.apply(rules.smooth_noise)
        target.mul_(scale)  # when it has just been set
        if settings.rollout.fixed_steps is None:
            bus.apply(rules.control_rollout)
        if settings.entropy.adaptive and self.has_entropy:
            bus.apply(rules.control_entropy)
        if settings.kl.adaptive:
            bus.apply(rules.control_kl)

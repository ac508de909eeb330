"""Tunes hyperparameters during training: records each update's measurements, and runs the enabled feedback rules."""

import math

import torch
from torch import Tensor

from tradesim_agents.control import rules
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.settings import (
    DEFAULT_ROLLOUT_STEPS,
    MAX_ROLLOUT_STEPS,
    MIN_ROLLOUT_STEPS,
    ROLLOUT_ENVS,
    ControlSettings,
)
from tradesim_agents.control.slots import SLOT_NAMES
from tradesim_agents.ranks import Ranks

NOISE_WINDOW = 8  # steps over which the noise ratio takes each mean advantage
REWARD_MEMORY = 30_000  # independent transitions, over which the reward ratio is averaged
REVERSAL_RATIO = 0.02  # about five times that average's sampling noise, on a given set of bars
CONSTANT_POLICY_DIVERSITY = 0.1  # under this, a policy takes the same action about 98% of the time
LOGGED_SLOTS = (
    "rollout_steps",
    "noise_ratio",
    "noise_target",
    "noise_gain",
    "diversity",
    "diversity_weight",
    "entropy",
    "entropy_coef",
    "kl",
    "kl_coef",
)


def clamp_rollout_steps(rollout_steps: float) -> float:
    """Return the rollout length clamped to its allowed range, since the user may set any length during training."""
    return float(min(max(rollout_steps, MIN_ROLLOUT_STEPS), MAX_ROLLOUT_STEPS))


def steps_per_env(rollout_steps: float, num_envs: int) -> int:
    """Return how many steps each env takes in a rollout: `rollout_steps` divided by the number of envs, up to 32.

    So with more than 32 envs, the rollout holds more transitions instead of getting shorter.
    """
    return math.ceil(clamp_rollout_steps(rollout_steps) / min(num_envs, ROLLOUT_ENVS))


def in_whole_chunks(steps: int, num_envs: int) -> int:
    """Return the whole number of chunks that is nearest to `steps`, in steps. A chunk is the shortest rollout."""
    chunk = steps_per_env(MIN_ROLLOUT_STEPS, num_envs)
    return chunk * round(steps / chunk)


def noise_ratio(advantages: Tensor, rewards: Tensor) -> Tensor:
    """Return the noise ratio var(A) / |mean A| of (steps, envs) advantages A, by which the rollout length is tuned.

    |mean A| is averaged over short windows of one env's steps. The mean of a whole batch tends to zero, so the ratio
    would otherwise grow without bound with the rollout's length. Windows whose rewards are all zero are left out, so
    that staying flat does not look like low noise. If none is left, the result is 0, which means no measurement.
    """
    window = min(NOISE_WINDOW, len(advantages))
    whole_windows = len(advantages) // window * window
    advantages = advantages[:whole_windows].unflatten(0, (-1, window))  # (windows, window, envs)
    rewards = rewards[:whole_windows].unflatten(0, (-1, window))

    has_reward = rewards.abs().sum(1).sign()
    weights = has_reward / has_reward.sum().clamp_min(1)
    window_means = advantages.mean(1)
    mean = (weights * window_means).sum()
    variance = (weights * (advantages - mean).square().mean(1)).sum()
    return variance / (weights * window_means.abs()).sum().clamp_min(1e-8)


class Controllers:
    """Tunes a learner's rollout length, action-diversity bonus, entropy bonus and KL penalty while it trains."""

    def __init__(
        self, settings: ControlSettings, bus: Bus, ranks: Ranks, has_reference: bool, has_entropy: bool
    ) -> None:
        """Write the hyperparameters' initial values to `bus`, the array through which the learner reads them.

        `has_reference` says whether a KL penalty holds the learner near a reference policy, and `has_entropy` whether
        its loss has an entropy bonus.
        """
        self.settings = settings
        self.bus = bus
        self.ranks = ranks
        self.has_entropy = has_entropy
        # The default noise target starts this many times above the first noise ratios, so that the first length holds.
        self._target_headroom = DEFAULT_ROLLOUT_STEPS / (settings.rollout.first_steps or MIN_ROLLOUT_STEPS)

        for controller in ("diversity", "entropy"):
            for name, value in getattr(settings, controller).plain().items():
                if f"{controller}_{name}" in SLOT_NAMES:
                    bus[f"{controller}_{name}"] = value
        bus["diversity_weight"] = 0 if settings.diversity.mode == "off" else settings.diversity.baseline
        bus["entropy_coef"] = settings.entropy.baseline if has_entropy else 0
        bus["kl_coef"] = settings.kl.coef if has_reference else 0
        bus["kl_target"] = settings.kl.target
        bus["noise_target"] = settings.rollout.target or 0
        bus["rollout_steps"] = settings.rollout.fixed_steps or settings.rollout.first_steps or 0
        bus.apply(rules.control_rollout)
        bus.read({})

    def after_rollout(self, action_counts: Tensor) -> Tensor:
        """Tune the diversity bonus from how often a rollout took each action, and return each action's bonus.

        The bonus is the action's surprisal, −ln(frequency) / ln(actions), times a weight. It is in units of reward.
        """
        counts = self.ranks.mean(action_counts)
        frequencies = counts / counts.sum().clamp_min(1e-9)
        # An action that no env took is paid as if it had been taken once.
        nonzero_frequencies = counts.clamp_min(1 / self.ranks.size) / counts.sum().clamp_min(1)
        surprisal = -nonzero_frequencies.log() / math.log(len(counts))
        self.bus.slot("diversity").copy_((frequencies * surprisal).sum())

        if self.settings.diversity.mode == "weighted":
            self.bus.apply(rules.control_diversity)
        elif self.settings.diversity.mode == "lagrangian":
            self.bus.apply(rules.constrain_diversity)
        return self.bus.slot("diversity_weight") * surprisal

    def after_update(self, noise: Tensor, entropy: Tensor, kl: Tensor) -> None:
        """Adjust the rollout length and the entropy and KL coefficients, from the latest gradient update's
        measurements.

        `noise` is the advantages' variance over their absolute mean, or 0 if it was not measured, and it sets the
        rollout length. `entropy` is the policy's entropy, and `kl` its divergence from the reference policy.
        """
        bus = self.bus
        # A rank that measured no noise ratio reports 0, and must not dilute the others' mean.
        share_measuring, noise, entropy, kl = self.ranks.mean(torch.stack([noise.sign(), noise, entropy, kl]))
        measurements = {"noise_measured": noise / share_measuring, "entropy": entropy, "kl": kl}
        for name, value in measurements.items():
            bus.slot(name).copy_(value.nan_to_num(0, 0, 0))

        # If `smooth_noise` calibrates the target in this update, the target gets its headroom.
        target = bus.slot("noise_target")
        headroom = torch.where(target > 0, 1, self._target_headroom)
        bus.apply(rules.smooth_noise)
        target.mul_(headroom)

        if self.settings.rollout.fixed_steps is None:
            bus.apply(rules.control_rollout)
        if self.settings.entropy.adaptive and self.has_entropy:
            bus.apply(rules.control_entropy)
        if self.settings.kl.adaptive:
            bus.apply(rules.control_kl)

    def track_rewards(self, rewards: Tensor, independent_envs: int) -> None:
        """Add a rollout's (steps, envs) rewards to the moving average by which `has_reversed` judges.

        `independent_envs` says how many of this rank's envs have rewards that do not move together.
        """
        root_mean_square = torch.linalg.vector_norm(rewards) / math.sqrt(rewards.numel())
        ratio = self.ranks.mean(rewards.mean() / root_mean_square.clamp_min(1e-20))
        transitions = len(rewards) * independent_envs * self.ranks.size
        average = self.bus.slot("reward_ratio")
        average.lerp_(ratio, 1 - math.exp(-transitions / REWARD_MEMORY))
        self.bus.slot("best_reward_ratio").clamp_min_(average)

    @property
    def has_reversed(self) -> bool:
        """Whether a policy that clearly earned its rewards is clearly losing, or has stopped trading and earning."""
        has_stopped_trading = self.bus["diversity"] < CONSTANT_POLICY_DIVERSITY
        lowest_ratio = 0.0 if has_stopped_trading else -REVERSAL_RATIO
        return self.bus["best_reward_ratio"] > REVERSAL_RATIO and self.bus["reward_ratio"] < lowest_ratio

    def restart(self) -> None:
        """Forget the past rewards and drop any KL penalty, for a learner that starts again from untrained weights."""
        for name in ("reward_ratio", "best_reward_ratio", "kl_coef"):
            self.bus[name] = 0

    def anneal_noise_target(self, progress_before: float, progress_after: float) -> None:
        """Lower the target for the advantages' noise on a cosine schedule, so that later rollouts are longer.

        The arguments are the fractions of training done before and after this update. Early updates need only a rough
        gradient, and later ones a precise one. The schedule ends at the target for which the noise that was measured at
        the start would need the default rollout length. A target that the user set is not changed.
        """
        if self.settings.rollout.target is None:
            fall = (math.cos(math.pi * progress_before) - math.cos(math.pi * progress_after)) / 2
            self.bus.slot("noise_target").mul_(self._target_headroom**-fall)

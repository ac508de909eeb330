"""Turns a rollout into PPO's training samples with compiled loops, as `Ppo.prepare_samples` does in torch."""

import math
from typing import NamedTuple

import numpy as np

from tradesim.compiler import compiled, index, rule
from tradesim.engine import Array
from tradesim_agents.control.controllers import NOISE_WINDOW


class AdvantageArguments(NamedTuple):
    """A rollout's arrays, and the settings from which its advantages are estimated."""

    rewards: Array  # (steps, envs), as are the next two
    action_bins: Array
    terminated: Array
    ended: Array  # (steps + 1, envs), as is the next
    values: Array
    bonuses: Array  # (bins,): the diversity bonus for an action in each
    reward_unit: float
    gamma: float
    gae_lambda: float


@compiled(_nrt=False)
def fill_samples(given: AdvantageArguments, advantages: Array, standardised: Array, weights: Array) -> None:
    """Write the (steps, envs) advantages, their standardised form and the loss's weights.

    A step in which an env only reset gets an advantage and a weight of 0.
    """
    _estimate(given, advantages)
    steps, envs = advantages.shape
    count = total = squares = 0.0
    for step in range(steps):
        for env in range(envs):
            is_valid = not given.ended[step, env]
            advantage = advantages[step, env] * is_valid
            advantages[step, env] = advantage
            count += is_valid
            total += advantage
            squares += np.float64(advantage) * advantage

    count = max(count, 1.0)
    mean = total / count
    scale = 1 / (math.sqrt(max(squares / count - mean * mean, 0.0)) + 1e-8)
    valid_weight = steps * envs / count
    for step in range(steps):
        for env in range(envs):
            standardised[step, env] = (advantages[step, env] - mean) * scale
            weights[step, env] = 0.0 if given.ended[step, env] else valid_weight


@rule
def _estimate(given: AdvantageArguments, advantages: Array) -> None:
    """Write the generalised advantage estimates, as `gae` computes them from the scaled rewards and their bonuses."""
    steps, envs = advantages.shape
    reward_scale = 1 / given.reward_unit
    for step in range(steps - 1, -1, -1):
        for env in range(envs):
            reward = (given.rewards[step, env] + given.bonuses[given.action_bins[step, env]]) * reward_scale
            next_value = 0.0 if given.terminated[step, env] else given.values[step + 1, env]
            advantage = reward + given.gamma * next_value - given.values[step, env]
            if step + 1 < steps and not given.ended[step + 1, env]:
                advantage += given.gamma * given.gae_lambda * advantages[step + 1, env]
            advantages[step, env] = advantage


@compiled(_nrt=False)
def noise_ratio(advantages: Array, rewards: Array) -> float:
    """Return var(A) / |mean A| of the (steps, envs) advantages A, as `controllers.noise_ratio` does in torch."""
    steps, envs = advantages.shape
    window = min(NOISE_WINDOW, steps)
    windows = total = squares = absolute_total = 0.0
    for first in range(0, steps - window + 1, window):
        for env in range(envs):
            window_total = window_squares = 0.0
            has_reward = False
            for count in range(first, first + window):
                step = index(count)
                window_total += advantages[step, env]
                window_squares += np.float64(advantages[step, env]) * advantages[step, env]
                has_reward |= rewards[step, env] != 0
            windows += has_reward
            total += has_reward * window_total
            squares += has_reward * window_squares
            absolute_total += has_reward * abs(window_total)

    samples = window * max(windows, 1.0)
    variance = max(squares / samples - (total / samples) ** 2, 0.0)
    return variance / max(absolute_total / samples, 1e-8)

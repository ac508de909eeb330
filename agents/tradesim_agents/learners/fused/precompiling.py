"""Compiles the kernels of the default learner before there is a learner, while a run would otherwise wait."""

from typing import Any

import numpy as np
import torch

from tradesim.compiler import threads
from tradesim.engine import MarketSettings
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.fused import ppo_epilogues as epilogues
from tradesim_agents.learners.fused.advantages import AdvantageArguments, fill_samples, noise_ratio
from tradesim_agents.learners.fused.band import for_kernels
from tradesim_agents.learners.fused.mlp import network_kernel, task_maker
from tradesim_agents.learners.fused.optimiser import FusedOptimiser
from tradesim_agents.ranks import Ranks


def compile_network() -> None:
    """Compile the kernels that run and update a small network, which are the same for PPO, GRPO and DQN."""
    network_kernel(parallel=torch.get_num_threads() > 1)
    FusedOptimiser(torch.nn.LayerNorm(1), max_grad_norm=1.0, ranks=Ranks()).step()  # This layer draws no random number.


def compile_default_ppo() -> None:
    """Compile PPO's sampling, advantages and losses for the default positions. Only the arguments' types matter."""
    settings = MarketSettings()
    band_rule = for_kernels(BandRule.of(settings, None, 0.0, 0, "cpu"))
    table = np.zeros((0, 0), np.float32)
    column = np.zeros(0, np.float32)
    scalar: Any = np.float32(0)
    sampling = epilogues.SamplingArguments(table, band_rule, scalar, table, column, column)
    policy_loss = epilogues.PolicyLossArguments(
        table, band_rule, scalar, False, table, scalar, column, column, column, column, 0.0, scalar, scalar, table
    )
    value_loss = epilogues.ValueLossArguments(column, column, column, 0.0, 0.0, table)

    buffer = threads.TaskBuffer()
    actions = len(settings.positions)
    task_maker(epilogues.sample_categorical, actions)(buffer.address, table, sampling)
    task_maker(epilogues.categorical_gradient, actions)(buffer.address, table, policy_loss)
    task_maker(epilogues.value_gradient, 1)(buffer.address, table, value_loss)

    step = np.zeros((1, 0), np.float32)  # of no envs
    flags = step.astype(bool)
    fill_samples(
        AdvantageArguments(step, step.astype(np.int64), flags, flags, step, column, 1.0, 0.0, 0.0), step, step, step
    )
    noise_ratio(step, step)

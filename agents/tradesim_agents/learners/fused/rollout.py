"""Collects a whole rollout of discrete actions in one compiled call, which alternates forward passes and env steps.

Envs are independent, so each small block of them takes all its steps on one core, and no core waits for another. The
envs are stepped by the same compiled code that `envs.step` runs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tradesim.compiler import compiled, index, rule, threads
from tradesim.engine import Array, Cursor, Flag, Moment, Output, Value
from tradesim_agents.learners.fused.mlp import Epilogue, FusedMlp
from tradesim_agents.learners.rollouts import Collector, Rollout


def collect_in_one_call(
    collector: Collector,
    steps: int,
    network: FusedMlp,
    choose_action: Epilogue,
    make_arguments: Callable[[np.ndarray, np.ndarray], Any],
) -> Rollout:
    """Run `network` in each of the collector's envs for `steps` steps, in one compiled call, and return the rollout.

    The rollout is the same as that of the collector's Python loop. `choose_action` is a compiled function that writes
    one row's action, given the network's outputs for that row. `make_arguments(observations, actions)` builds its
    arguments from those two arrays of the rollout, which have a row for each step of each env.
    """
    rollout = collector.buffers.first(steps)
    arrays = Rollout(*(buffer.numpy() for buffer in rollout))  # type: ignore[arg-type]
    observations = rollout.observations[:-1].flatten(0, 1).numpy()
    arguments = make_arguments(observations, rollout.actions.flatten().numpy())

    batch: Any = collector.envs.batch
    task_buffer = threads.TaskBuffer()
    step_envs = _make_step_task(
        task_buffer.address, (batch.stepper.task, batch.actions, batch.state.cursor, batch.out, arrays)
    )
    network.forward(observations, choose_action, arguments, steps, step_envs)
    batch.check()

    collector.adjust_rewards(rollout)
    return rollout


@rule
def record_outcome(step: int, env: int, out: Output, rollout: Any) -> None:
    """Copy the reward, the ending and the equity of the step that an env has just taken into the rollout."""
    rollout.rewards[step, env] = out.values[Value.REWARD, env]
    rollout.terminated[step, env] = out.flags[Flag.TERMINATED, env]
    rollout.ended[step + 1, env] = out.flags[Flag.DONE, env]
    rollout.equity[step + 1, env] = out.values[Value.EQUITY, env]


@rule
def _step_and_record(
    first_row: int, stop_row: int, step_envs: threads.Task, env_actions: Array, cursor: Array, out: Output, rollout: Any
) -> None:
    """Step a range of envs with their chosen actions, and write the rewards and next observations into the rollout.

    `first_row` and `stop_row` index the rollout flattened to (steps × envs), and must lie within one step.
    """
    step = index(first_row // len(env_actions))
    first_env = index(first_row % len(env_actions))
    stop_env = first_env + stop_row - first_row
    for count in range(first_env, stop_env):
        env = index(count)
        env_actions[env] = rollout.actions[step, env]
        rollout.rows[step, env] = cursor[env, Cursor.ROW]

    threads.run_task(step_envs, first_env, stop_env)

    for count in range(first_env, stop_env):
        env = index(count)
        record_outcome(step, env, out, rollout)
    observed = out.observations[Moment.CURRENT, first_env:stop_env].flat
    recorded = rollout.observations[step + 1, first_env:stop_env].flat
    for cell in range((stop_env - first_env) * out.observations.shape[2]):
        recorded[index(cell)] = observed[index(cell)]


@compiled(_nrt=False)
def _make_step_task(buffer_address: int, arguments: Any) -> threads.Task:
    """Return a callback for compiled code that steps a range of envs and writes their results into the rollout.

    The callback's `arguments` are copied to the memory at `buffer_address`.
    """
    return threads.make_task(_step_and_record, arguments, buffer_address)

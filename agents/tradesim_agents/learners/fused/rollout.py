"""Steps the envs between a network's passes, so that a whole rollout is one call.

Envs are independent, so each tile of them takes all its steps on one core, and no core waits for another.
"""

from typing import Any

from tradesim.compiler import threads
from tradesim.compiler.jit import compiled, index, rule
from tradesim.engine.buffers import Cursor, Flag, Moment, Output, Value
from tradesim.engine.types import Array


@rule
def _step(
    top: int, bottom: int, step_envs: threads.Task, actions: Array, cursor: Array, out: Output, rollout: Any
) -> None:
    step, first = index(top // len(actions)), index(top % len(actions))
    stop = first + bottom - top
    for each in range(first, stop):
        env = index(each)
        actions[env], rollout.rows[step, env] = rollout.actions[step, env], cursor[env, Cursor.ROW]
    threads.run_task(step_envs, first, stop)
    for each in range(first, stop):
        env = index(each)
        rollout.rewards[step, env] = out.values[Value.REWARD, env]
        rollout.terminated[step, env] = out.flags[Flag.TERMINATED, env]
        rollout.ended[step + 1, env] = out.flags[Flag.DONE, env]
        rollout.equity[step + 1, env] = out.values[Value.EQUITY, env]
    seen, kept = out.observations[Moment.CURRENT, first:stop].flat, rollout.observations[step + 1, first:stop].flat
    for cell in range((stop - first) * out.observations.shape[2]):
        kept[index(cell)] = seen[index(cell)]


@compiled(_nrt=False)
def stepping(room: int, arguments: Any) -> threads.Task:
    """The task that takes the actions in a range of a rollout's rows, and records what follows."""
    return threads.make_task(_step, arguments, room)

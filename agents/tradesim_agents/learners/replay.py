"""DQN's n-step transitions, and the replay buffer that keeps them on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tradesim_agents.learners.rollouts import Rollout

PRIORITY_EXPONENT = 0.6  # of the TD errors, in prioritised replay
PRIORITY_OFFSET = 0.01  # added to each absolute TD error, so that every transition can be drawn


class Transitions(NamedTuple):
    """A batch of n-step transitions for DQN.

    The fields are views of the columns of one replay table, so sampling a batch needs only one gather.
    """

    observations: Tensor  # (rows, size)
    next_observations: Tensor  # (rows, size): up to n steps later
    # (rows, actions): how often each action was taken on the way, discounted. The diversity bonus is worked out
    # from these when a row is drawn, so the replay never holds a stale one.
    action_counts: Tensor
    actions: Tensor  # (rows,): the first action, as float32
    returns: Tensor  # (rows,): the discounted sum of the rewards on the way
    discounts: Tensor  # (rows,): by which the value of `next_observations` is multiplied; 0 after ruin
    valid: Tensor  # (rows,): 0 where the step only restarted an env; such rows are all zeros and carry no weight


SCALAR_COLUMNS = 4  # the fields from `actions` on
VALID_COLUMN = -1


def n_step_transitions(rollout: Rollout, n: int, gamma: float, num_actions: int) -> Tensor:
    """Return a 2-D tensor with one n-step transition per row, for each step of each env in the rollout.

    A row holds the observation, the one n steps later, each action's discounted count, the first action, the discounted
    return, the bootstrap discount, and a validity flag. A transition stops early at the end of its episode or of the
    rollout.
    """
    steps, envs = rollout.actions.shape
    device = rollout.actions.device
    valid = rollout.valid

    # The actions' counts are discounted exactly as the rewards are, so both are summed in one tensor.
    one_hot_actions = rollout.actions[..., None] == torch.arange(num_actions, device=device)
    terms = torch.cat([one_hot_actions, rollout.rewards[..., None]], 2)
    sums = torch.zeros_like(terms)
    discounts = torch.ones_like(rollout.rewards)
    end_steps = torch.arange(steps, device=device)[:, None].repeat(1, envs)
    unfinished = valid.clone()
    for ahead in range(min(n, steps)):
        starts = slice(steps - ahead)  # the transitions that are still within the rollout this many steps ahead
        running = unfinished[starts]
        sums[starts] += (discounts[starts] * running)[..., None] * terms[ahead:]
        discounts[starts] *= torch.where(running, gamma * ~rollout.terminated[ahead:], 1)
        end_steps[starts] += running
        running &= ~rollout.ended[ahead + 1 :]
    action_counts = sums[..., :-1]
    returns = sums[..., -1]

    end_rows = (end_steps * envs + torch.arange(envs, device=device)).flatten()
    observations = rollout.observations[:-1].flatten(0, 1)
    next_observations = rollout.observations.flatten(0, 1).index_select(0, end_rows)
    scalars = torch.stack([rollout.actions, returns, discounts, valid], 2)
    table = torch.cat([observations, next_observations, action_counts.flatten(0, 1), scalars.flatten(0, 1)], 1)
    return table.mul_(valid.reshape(-1, 1).float())


class ReplayBuffer:
    """A ring buffer of transitions, drawn uniformly or by the size of their TD errors (Schaul et al., 2016)."""

    def __init__(
        self, capacity: int, observation_size: int, num_actions: int, prioritised: bool, device: torch.device
    ) -> None:
        self.prioritised = prioritised
        self._widths = [observation_size, observation_size, num_actions, SCALAR_COLUMNS]
        self.table = torch.zeros(capacity, sum(self._widths), device=device)
        self.priorities = torch.zeros(capacity, device=device)  # without priorities, 1 for a valid row and otherwise 0
        self.added = 0  # rows, including those that have since been overwritten

    def __len__(self) -> int:
        return min(self.added, len(self.table))

    def unpack(self, table: Tensor) -> Transitions:
        """Split a 2-D tensor with one transition per row into named views, such as observations and actions."""
        observations, next_observations, action_counts, scalars = table.split_with_sizes(self._widths, 1)
        return Transitions(observations, next_observations, action_counts, *scalars.unbind(1))

    def fetch(self, rows: Tensor) -> Transitions:
        """Return a copy of the transitions in these rows of the buffer."""
        return self.unpack(self.table.index_select(0, rows))

    def add(self, table: Tensor, td_errors: Tensor) -> None:
        """Store a table of transitions over the oldest ones, with priorities that follow from their TD errors."""
        rows = torch.arange(self.added, self.added + len(table), device=table.device) % len(self.table)
        self.table.index_copy_(0, rows, table)
        valid = table[:, VALID_COLUMN]
        self.priorities[rows] = _priorities(td_errors) * valid if self.prioritised else valid
        self.added += len(table)

    def draw(
        self, batch_count: int, batch_size: int, importance_exponent: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return random rows for several batches, and the rows' weights in the loss, both (batch_count, batch_size).

        With priorities, the weights undo the bias of the draw, fully once `importance_exponent` reaches 1.
        """
        priorities = self.priorities[: len(self)]
        shape = (batch_count, batch_size)
        device = self.table.device
        if not self.prioritised:
            # Invalid rows are so rare that weighting them out is cheaper than drawing around them.
            rows = torch.randint(len(self), shape, generator=generator, device=device)
            return rows, priorities[rows]

        cumulative = priorities.double().cumsum(0)
        points = torch.rand(shape, generator=generator, device=device, dtype=torch.float64) * cumulative[-1]
        rows = torch.searchsorted(cumulative, points, right=True).clamp_max(len(self) - 1)
        weights = priorities[rows].pow(-importance_exponent).nan_to_num(posinf=0)
        return rows, weights / weights.mean().clamp_min(1e-9)

    def reprioritise(self, rows: Tensor, td_errors: Tensor) -> None:
        """Set the priorities of these rows from their latest TD errors, if the buffer is prioritised."""
        if self.prioritised:
            self.priorities[rows] = _priorities(td_errors) * self.table[rows, VALID_COLUMN]


def _priorities(td_errors: Tensor) -> Tensor:
    """Return the relative chances with which prioritised replay draws transitions that have these TD errors."""
    return (td_errors.abs() + PRIORITY_OFFSET) ** PRIORITY_EXPONENT

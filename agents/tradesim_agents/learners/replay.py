"""DQN's replay buffer: a table on the training device, in which each row holds one step's outcome for every action."""

from typing import NamedTuple

import torch
from torch import Tensor

PRIORITY_EXPONENT = 0.6  # of the TD error, in a transition's chance of being drawn
PRIORITY_OFFSET = 0.01  # so that a transition with no TD error can still be drawn


class Transitions(NamedTuple):
    """A batch of env steps, with the outcome of every action at each.

    The fields are views of the columns of one replay table, so sampling a batch needs only one gather.
    """

    observations: Tensor  # (rows, size)
    next_observations: Tensor  # (rows, size): after the action that was taken
    # (rows, actions × account features): what each action would put in place of those features of
    # `next_observations`. It has no columns if the network does not see the account.
    next_accounts: Tensor
    rewards: Tensor  # (rows, actions), without any diversity bonus
    survives: Tensor  # (rows, actions): 0 where the action would ruin the account or breach its drawdown limit
    valid: Tensor  # (rows,): 0 where the step only restarted an env, so that the row carries no weight


class ReplayBuffer:
    """A ring buffer of transitions, drawn uniformly or by the size of their TD errors (Schaul et al., 2016).

    Rows must be added step by step, with the envs always in the same order.
    """

    def __init__(
        self, capacity: int, widths: dict[str, int], num_envs: int, prioritised: bool, device: torch.device
    ) -> None:
        """Allocate the table. `widths` has the number of columns of each field of `Transitions`."""
        self.capacity = capacity
        self.num_envs = num_envs
        self.prioritised = prioritised
        self._widths = [widths[field] for field in Transitions._fields]
        self.table = torch.zeros(capacity, sum(self._widths), device=device)
        self.priorities = torch.zeros(capacity, device=device)  # without priorities, 1 for a valid row and otherwise 0
        self.added = 0  # rows, including those that have since been overwritten
        self._fetched = self.table.new_empty(0, self.table.shape[1])  # the latest batch
        self._fetched_fields = self.unpack(self._fetched)
        self._added_on_device = torch.zeros((), dtype=torch.int64, device=device)  # a CUDA graph would freeze `added`

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def set_added(self, added: int) -> None:
        """Record how many rows have been added in all, which says where the next one goes."""
        self.added = added
        self._added_on_device.fill_(added)

    def unpack(self, table: Tensor) -> Transitions:
        """Split a 2-D tensor with one transition per row into named views, such as observations and rewards."""
        *fields, valid = table.split_with_sizes(self._widths, 1)
        return Transitions._make([*fields, valid.squeeze(1)])

    def fetch(self, rows: Tensor, steps: int) -> list[Transitions]:
        """Return copies of the transitions in these rows, and of those in the same envs at the next `steps` − 1 steps.

        A later transition is marked as not valid if it has not been added yet. The next call overwrites the first copy.
        """
        # Fresh memory for each batch would have to be paged in, which takes longer than the copying.
        if rows.shape != self._fetched.shape[:1]:
            self._fetched = self.table.new_empty(len(rows), self.table.shape[1])
            self._fetched_fields = self.unpack(self._fetched)
        torch.index_select(self.table, 0, rows, out=self._fetched)
        batches = [self._fetched_fields]
        for ahead in range(self.num_envs, steps * self.num_envs, self.num_envs):
            later = self.unpack(self.table.index_select(0, (rows + ahead) % self.capacity))
            rows_added_since = (self._added_on_device - 1 - rows) % self.capacity
            later.valid.mul_(rows_added_since >= ahead)
            batches.append(later)
        return batches

    def add(self, table: Tensor) -> None:
        """Store a table of transitions over the oldest ones. They start with the highest priority of any so far."""
        rows = (self._added_on_device + torch.arange(len(table), device=table.device)) % self.capacity
        self.table.index_copy_(0, rows, table)
        first_priority = self.priorities.max().clamp_min(PRIORITY_OFFSET) if self.prioritised else 1.0
        self.priorities[rows] = first_priority * self.unpack(table).valid
        self.added += len(table)
        self._added_on_device += len(table)

    def draw(
        self, batch_count: int, batch_size: int, importance_exponent: Tensor | float, generator: torch.Generator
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
        """Set these rows' priorities from their latest (rows, actions) TD errors, if the buffer is prioritised."""
        if self.prioritised:
            priorities = (td_errors.abs().mean(-1) + PRIORITY_OFFSET) ** PRIORITY_EXPONENT
            self.priorities[rows] = priorities * self.unpack(self.table).valid[rows]

"""DQN's n-step transitions, and the replay that keeps them on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tradesim_agents.learners.rollouts import Rollout

PRIORITY_EXPONENT = 0.6


class Transitions(NamedTuple):
    """Columns of one table, so that drawing a batch is one read of each row."""

    observations: Tensor  # (rows, size)
    following: Tensor  # (rows, size), up to n steps later
    # (rows, actions): how often each action was taken on the way, discounted. The diversity bonus is worked out
    # from these when a row is drawn, so the replay never holds a stale one.
    taken: Tensor
    actions: Tensor  # (rows, 1), like the rest
    returns: Tensor
    discounts: Tensor  # of the value of `following`; 0 after ruin
    real: Tensor  # 0 where the step only restarted an env; such rows are blank and carry no weight


def n_step(rollout: Rollout, n: int, gamma: float, actions: int) -> Tensor:
    """A table of `Transitions`. Each runs for n steps, or to the end of its episode or of the rollout."""
    steps, device = len(rollout.actions), rollout.actions.device
    chosen = rollout.actions[..., None] == torch.arange(actions, device=device)
    gains = torch.cat([chosen, rollout.rewards[..., None]], 2)
    sums, discounts = torch.zeros_like(gains), torch.ones_like(rollout.rewards)
    reached = torch.arange(steps, device=device)[:, None].repeat(1, rollout.actions.shape[1])
    running = rollout.real.clone()
    for ahead in range(min(n, steps)):
        rows, going = slice(steps - ahead), running[: steps - ahead]
        sums[rows] += (discounts[rows] * going)[..., None] * gains[ahead:]
        discounts[rows] *= torch.where(going, gamma * ~rollout.terminated[ahead:], 1)
        reached[rows] += going
        going &= ~rollout.ended[ahead + 1 :]
    envs = rollout.actions.shape[1]
    following = rollout.observations.flatten(0, 1).index_select(
        0, (reached * envs + torch.arange(envs, device=device)).flatten()
    )
    scalars = torch.stack([rollout.actions, sums[..., -1], discounts, rollout.real], 2)
    parts = (rollout.observations[:-1].flatten(0, 1), following, sums[..., :-1].flatten(0, 1), scalars.flatten(0, 1))
    return torch.cat(parts, 1).mul_(rollout.real.reshape(-1, 1).float())


class ReplayBuffer:
    def __init__(self, capacity: int, size: int, actions: int, prioritised: bool, device: torch.device) -> None:
        self.widths, self.prioritised = [size, size, actions, 1, 1, 1, 1], prioritised
        self.table = torch.zeros(capacity, sum(self.widths), device=device)
        self.priorities = torch.zeros(capacity, device=device)  # 1 or 0 when not prioritised
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.table))

    def columns(self, table: Tensor) -> Transitions:
        return Transitions(*table.split_with_sizes(self.widths, 1))

    def add(self, table: Tensor, errors: Tensor) -> None:
        rows = torch.arange(self.added, self.added + len(table), device=table.device) % len(self.table)
        self.table.index_copy_(0, rows, table)
        self.priorities[rows] = self._priority(errors) * table[:, -1] if self.prioritised else table[:, -1]
        self.added += len(table)

    def draw(self, batches: int, size: int, correction: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Rows and their loss weights for a burst of gradient steps, each (batches, size)."""
        priorities, shape, device = self.priorities[: len(self)], (batches, size), self.table.device
        if not self.prioritised:
            # Blank rows are so rare that weighting them out is cheaper than drawing around them.
            rows = torch.randint(len(self), shape, generator=generator, device=device)
            return rows, priorities[rows]
        running = priorities.double().cumsum(0)
        points = torch.rand(shape, generator=generator, device=device, dtype=torch.float64) * running[-1]
        rows = torch.searchsorted(running, points, right=True).clamp_max(len(self) - 1)
        # Importance weights undo the skew, fully once `correction` reaches 1.
        weights = priorities[rows].pow(-correction).nan_to_num(posinf=0)
        return rows, weights / weights.mean().clamp_min(1e-9)

    def reprioritise(self, rows: Tensor, errors: Tensor) -> None:
        if self.prioritised:
            self.priorities[rows] = self._priority(errors) * self.table[rows, -1]

    @staticmethod
    def _priority(errors: Tensor) -> Tensor:
        return (errors.abs() + 0.01) ** PRIORITY_EXPONENT

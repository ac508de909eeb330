"""PPO and DQN for tradesim's vector env. Importing this package does not load torch; training does."""

from typing import TYPE_CHECKING

from tradesim.lazy import exports

if TYPE_CHECKING:
    from tradesim_agents.training.run import train

__all__ = ["train"]
__getattr__ = exports(__name__, {"train": "tradesim_agents.training.run"})

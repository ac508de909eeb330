"""Agents for tradesim, and the experiments that judge any model. Importing this package does not load torch."""

from typing import TYPE_CHECKING

from tradesim.lazy import exports

if TYPE_CHECKING:
    from tradesim_agents.experiments.api import sweep, walk_forward
    from tradesim_agents.training.run import train

__all__ = ["sweep", "train", "walk_forward"]
__getattr__, __dir__ = exports(
    __name__,
    {"train": "tradesim_agents.training.run"}
    | dict.fromkeys(("sweep", "walk_forward"), "tradesim_agents.experiments.api"),
)

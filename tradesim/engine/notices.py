"""Warns of bars in which a simulation cannot trade."""

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.errors import notify


def warn_of_halts(simulation: Simulation, usable: dict[int, range]) -> None:
    """Warn the user if any of these rows is a trading halt: a bar with no volume and no change of price.

    `usable` has each symbol's range of rows. During a halt, orders and stops wait for the next real price.
    """
    halted = simulation.panel.halted
    halts = np.concatenate([rows.start + np.flatnonzero(halted[rows.start : rows.stop]) for rows in usable.values()])
    if simulation.settings.halts and len(halts):
        count = "1 bar is a halt" if len(halts) == 1 else f"{len(halts):,} bars are halts"
        notify(
            f"{count}, with no volume and no change of price, starting with {simulation.panel.describe_row(halts[0])}. "
            "Orders and stops wait for the next real price; --no-halts lets them fill."
        )


def warn_of_empty_universe(simulation: Simulation, time_index: int) -> None:
    """Warn if a decision at this close would sell everything, because no symbol is in the universe."""
    if simulation.universe is not None and not simulation.universe[time_index].any():
        cause = f"{simulation.settings.universe!r} is true" if simulation.settings.universe else "there is volume"
        notify(f"The universe is empty at the latest bar, so nothing may be held. Check that {cause} there.")

"""Helpers shared by the checks for artefacts: backtest profits that come from flawed data or unrealistic fills."""

from typing import NamedTuple

import numpy as np

from tradesim.backtesting.legs import LegRecord
from tradesim.engine.types import Reason
from tradesim.errors import format_list
from tradesim.validation.evidence import Backtests, Evidence, is_significant

# The share of the profit that an artefact must explain. Any amount would tip a result that barely passes.
MATERIAL = 0.1
# An artefact that is measured only roughly is blamed if it explains this share of the gross gain from timing.
DECISIVE_SHARE = 0.75


class Artefact(NamedTuple):
    """A flaw in the data or the fills that explains a backtest's profit."""

    name: str  # what the user gives to `vouch` to overrule it
    kind: str
    reason: str  # the cause and the cure
    in_brief: str  # ends the sentence "It made money, but ..."


def blame(kind: str, in_brief: str, reason: str) -> Artefact:
    """Build an `Artefact` (a finding of spurious profit), adding to `reason` how to overrule it with `--vouch`."""
    return Artefact(kind, kind, f"{reason} If the profit is real, use --vouch {kind}.", in_brief)


def takes_the_edge(backtests: Backtests, rest: Evidence) -> bool:
    """Return whether the backtests stop being significant once a suspect part of their profit is removed.

    `rest` holds the significance tests rerun without that profit. A test that passed before must now fail, and its
    estimated return must have fallen by more than 10%.
    """
    return any(
        is_significant(before) and not is_significant(after) and after["bps"] < (1 - MATERIAL) * before["bps"]
        for before, after in zip(backtests.evidence, rest, strict=True)
    )


def without_price_errors(
    backtests: Backtests, gap_errors: np.ndarray, body_errors: np.ndarray | None = None
) -> Evidence:
    """Rerun the significance tests with the profit from suspect price changes removed, and return the results.

    Both arrays give a suspect price change for each bar: `gap_errors` from the previous close to the open, and
    `body_errors` from the open to the close.
    """

    def money(leg: LegRecord) -> np.ndarray:
        rows = slice(leg.rows.start, leg.rows.stop)
        points = np.r_[0.0, leg.held[:-1]] * gap_errors[rows]
        if body_errors is not None:
            points += units_after_order(leg) * body_errors[rows]
        return points * leg.rules.multiplier

    return backtests.without(money, gap_errors if body_errors is None else gap_errors + body_errors)


def units_after_order(leg: LegRecord) -> np.ndarray:
    """Return one symbol's units held in each bar, after the policy's order fills and before any stop-loss."""
    exits = forced_exits(leg)
    return leg.held - by_bar(leg, exits["step"], exits["units"])


def by_bar(leg: LegRecord, steps: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Sum `amounts` by their bar indices in `steps`, and return a total for each of the symbol's bars."""
    return np.bincount(steps, amounts, len(leg.rows))


def forced_exits(leg: LegRecord) -> np.ndarray:
    """Return the fills that the policy did not order, such as stops."""
    fills = leg.fills
    exits = fills.compress(fills["reason"] > Reason.RESIZE.value)
    return exits.compress(exits["units"] != 0)


def relative_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the price change divided by the mean of the two prices, so that a move and its reversal sum to zero."""
    level = np.abs(before)
    level += np.abs(after)
    level[level == 0] = 1
    return 2 * (after - before) / level


def moves_into(prices: np.ndarray) -> np.ndarray:
    """Return each price's relative change from the previous one. The first is 0."""
    return np.concatenate([[0.0], relative_change(prices[:-1], prices[1:])])


def symbol_names(backtests: Backtests, symbols: list[int]) -> str:
    """Return the tickers of the first few symbols at these indices, as one string for a message."""
    return format_list([backtests.simulation.panel.symbols[symbol] for symbol in symbols], 4)

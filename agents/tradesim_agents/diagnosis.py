"""What a finished run should say about itself before anyone trusts it."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # it loads torch
    from tradesim_agents.trainer import Best

FEW_UPDATES = 20  # a fifth of what the default num_envs aims at


def findings(best: "Best", log: list[dict[str, Any]], test: dict[str, Any]) -> list[str]:
    """The gravest first."""
    found = []
    if not best.beats_flat:
        found.append(
            "No checkpoint beat staying flat on the validation bars "
            f"(the best returned {best.validation['return']:+.2%}). Do not trade this policy.{brevity(len(log))}"
        )
    if reward_rose_as_equity_fell(log):
        found.append(
            "Reward rose while equity fell in training, so the agent is earning reward without earning money. "
            "Raise the pnl weight (--set reward.pnl=8), and check the settings with `tradesim audit`."
        )
    if test["constant"]:
        held = "stays flat" if test["exposure"] == 0 else "never changes its position"
        found.append(f"The policy is constant: it {held} throughout the test period.")
    return found


def brevity(updates: int) -> str:
    """What to add when a run found nothing, so that a short one is not taken for proof that there is no edge."""
    if updates >= FEW_UPDATES:
        return ""
    count = f"{updates} update{'s' * (updates != 1)}"
    return f" Training ended after only {count}, which may be too few to learn: raise steps, or lower num_envs."


def reward_rose_as_equity_fell(log: list[dict[str, Any]]) -> bool:
    """Compares the first quarter of the updates with the last, and asks for more than their noise."""
    quarter = len(log) // 4
    if quarter < 3:
        return False
    reward, returns = (np.array([line[name] for line in log]) for name in ("reward", "return_bps"))

    def clearly_positive(values: np.ndarray) -> bool:
        return bool(values.mean() > 3 * values.std(ddof=1) / np.sqrt(len(values)))

    early, late = slice(quarter), slice(-quarter, None)
    if not clearly_positive(-returns[late]):
        return False
    if clearly_positive(reward[late]):  # the rise can be over within a few updates
        return bool(reward[late].mean() > reward[0])
    # Learning to trade less also raises the reward while money is still lost, but then the losses shrink.
    return clearly_positive(reward[late] - reward[early]) and clearly_positive(returns[early] - returns[late])

"""What a finished run should say about itself before anyone trusts it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tradesim.backtesting.metrics import RUIN_FLOOR
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS

if TYPE_CHECKING:  # they load numba
    from tradesim_agents.forecast.fitted import FittedForecast
    from tradesim_agents.training.selection import Best

FEW_UPDATES = 20  # of the usual length
KEPT = 1 / 3  # of its return a bar in training, below which a policy's test shows overfitting


def findings(
    best: "Best",
    log: list[dict[str, Any]],
    training: dict[str, float],
    test: dict[str, Any],
    fitted: "FittedForecast | None" = None,
) -> list[str]:
    """The gravest first. `training` is as `judge` gives it, and `test` a backtest's metrics."""
    doubts = []
    if fitted is not None and fitted.forecast.is_nothing and best.step == 0 and test["constant"]:
        why = (
            "There are too few bars for a forecast" if fitted.too_few else "No forecast held up out of fold after costs"
        )
        nor = ", and no checkpoint beat staying flat by more than luck" if log[-1]["step"] else ""
        does = "only holds the smallest of positions, which has no 0" if test["exposure"] else "stays flat"
        doubts.append(f"{why}{nor}. So the policy {does}.{'' if fitted.too_few else brevity(log)}")
    elif not best.beats_flat:
        doubts.append(
            "No checkpoint beat staying flat on the validation bars "
            f"(the best returned {best.validation['return']:+.2%}). Do not trade this policy.{brevity(log)}"
        )
    test_bps = 1e4 * math.log(max(1 + test["total_return"], RUIN_FLOOR)) / (test["bars"] - 1)
    if not test["constant"] and training["return_bps"] > max(test_bps / KEPT, 0):
        doubts.append(
            f"It made {_percent(training['return'])} on the training bars ({training['return_bps']:+.2f} bp a "
            f"bar) and {_percent(test['total_return'])} on the test bars ({test_bps:+.2f} bp). Most of what it "
            "learned was those bars' noise, or a pattern that has ended. Only the test figure says what to expect."
        )
    if reward_rose_as_equity_fell(log):
        doubts.append(
            "Reward rose while equity fell in training, so the agent is earning reward without earning money. "
            "Raise the pnl weight (--set reward.pnl=8), and check the settings with `tradesim audit`."
        )
    if test["constant"]:
        held = "stays flat" if test["exposure"] == 0 else "never changes its position"
        doubts.append(f"The policy is constant: it {held} throughout the test period.")
    return doubts


def stall(step: int, budget: int, improved_at: int) -> str:
    since = f"the one at step {improved_at:,}" if improved_at else "the policy that it started from"
    return (
        f"Training stopped at {step:,} of {budget:,} steps, as it had stopped improving: no later checkpoint did "
        f"better on the validation bars than {since}. A new run with patience=0 takes every step."
    )


def _percent(value: float) -> str:
    return f"{value:+,.1%}" if abs(value) < 1e10 else f"{100 * value:+.3g}%"


def brevity(log: list[dict[str, Any]]) -> str:
    """What to add when a run found nothing, so that a short one is not taken for proof that there is no edge."""
    updates, length = log[-1]["update"], min(log[0].get("rollout_steps") or math.inf, DEFAULT_ROLLOUT_STEPS)
    if updates * length >= FEW_UPDATES * DEFAULT_ROLLOUT_STEPS or not log[-1]["step"] or "stalled" in log[-1]:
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

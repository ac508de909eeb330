"""The warnings that a finished run gives about itself, such as overfitting, before anyone trusts it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tradesim.backtesting import RUIN_FLOOR, describe_return
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS

if TYPE_CHECKING:  # they load numba
    from tradesim_agents.forecast.fitted import FittedForecast
    from tradesim_agents.training.selection import BestCheckpoint

MIN_UPDATES = 20  # with rollouts of the default length; fewer may be too few to learn from
MIN_SHARE_KEPT = 1 / 3  # of the return a bar in training; a test that keeps less shows overfitting
MIN_QUARTER_UPDATES = 3  # to compare the first quarter of a run with the last
CLEAR_STANDARD_ERRORS = 3

LogLines = list[dict[str, Any]]  # a dict for each update


def diagnose(
    best: "BestCheckpoint",
    log: LogLines,
    training_scores: dict[str, float],
    test_metrics: dict[str, Any],
    fitted: "FittedForecast | None" = None,
) -> list[str]:
    """Return a warning for each reason to distrust a training run's best checkpoint, the gravest first.

    The reasons are not beating a flat position in validation, overfitting, earning reward while losing money, and never
    changing position in the test period.
    """
    findings = []
    has_empty_forecast = fitted is not None and fitted.forecast.is_nothing
    if fitted is not None and has_empty_forecast and best.step == 0 and test_metrics["constant"]:
        findings.append(_describe_nothing_found(fitted.too_few, log, test_metrics))
    elif not best.beats_flat:
        findings.append(
            f"No checkpoint beat staying flat on the validation bars (the best returned "
            f"{best.validation['return']:+.2%}). Do not trade this policy.{short_run_hint(log)}"
        )
    if overfitting := _describe_overfitting(training_scores, test_metrics):
        findings.append(overfitting)
    if reward_rose_as_equity_fell(log):
        findings.append(
            "Reward rose while equity fell in training, so the agent is earning reward without earning money. "
            "Raise the pnl weight (--set reward.pnl=8), and check the settings with `tradesim audit`."
        )
    if test_metrics["constant"]:
        behaviour = "stays flat" if test_metrics["exposure"] == 0 else "never changes its position"
        findings.append(f"The policy is constant: it {behaviour} throughout the test period.")
    if best.validation.get("from_dqn"):
        findings.append("This policy was learned by DQN. PPO started from it, and found none that did better.")
    return findings


def _describe_nothing_found(too_few_bars: bool, log: LogLines, test_metrics: dict[str, Any]) -> str:
    """Return the warning for a training run in which neither the return forecast nor the RL agent found an edge.

    `too_few_bars` says that there was too little data to fit a forecast at all.
    """
    cause = "There are too few bars for a forecast" if too_few_bars else "No forecast held up out of fold after costs"
    if log[-1]["step"]:
        cause += ", and no checkpoint beat staying flat by more than luck"
    behaviour = "only holds the smallest of positions, which has no 0" if test_metrics["exposure"] else "stays flat"
    hint = "" if too_few_bars else short_run_hint(log)
    return f"{cause}. So the policy {behaviour}.{hint}"


def _describe_overfitting(training_scores: dict[str, float], test_metrics: dict[str, Any]) -> str | None:
    """Return a warning if the policy profited in training but earned under a third as much per bar in the test."""
    training_bps = training_scores["return_bps"]
    test_growth = max(1 + test_metrics["total_return"], RUIN_FLOOR)
    test_bps = 1e4 * math.log(test_growth) / (test_metrics["bars"] - 1)
    if test_metrics["constant"] or training_bps <= max(test_bps / MIN_SHARE_KEPT, 0):
        return None
    bars_per_year = test_metrics["periods_per_year"]
    test_bars = test_metrics["bars"] - 1  # They decide for both figures, so that the two can be compared.
    return (
        f"It made {describe_return(training_bps, bars_per_year, test_bars)} on the training bars, and "
        f"{describe_return(test_bps, bars_per_year, test_bars)} on the test bars. Most of what it "
        "learned was those bars' noise, or a pattern that has ended. Only the test figure says what to expect."
    )


def describe_early_stop(step: int, budget: int, improved_at: int) -> str:
    """Return the notice for a run that stopped before its step budget, having last improved at step `improved_at`."""
    last_better = f"the one at step {improved_at:,}" if improved_at else "the policy that it started from"
    return (
        f"Training stopped at {step:,} of {budget:,} steps, as it had stopped improving: no later checkpoint did "
        f"better on the validation bars than {last_better}. A new run with patience=0 takes every step."
    )


def short_run_hint(log: LogLines) -> str:
    """Return a sentence to append to a warning if the run made too few updates to learn, or else an empty string.

    It keeps a short run that found nothing from being taken for proof that there is no edge.
    """
    last = log[-1]
    if last["step"] == 0 or "stalled" in last:
        return ""
    updates = last["update"]
    rollout_steps = min(log[0].get("rollout_steps") or DEFAULT_ROLLOUT_STEPS, DEFAULT_ROLLOUT_STEPS)
    if updates * rollout_steps >= MIN_UPDATES * DEFAULT_ROLLOUT_STEPS:
        return ""
    count = "1 update" if updates == 1 else f"{updates} updates"
    return f" Training ended after only {count}, which may be too few to learn: raise steps, or lower num_envs."


def reward_rose_as_equity_fell(log: LogLines) -> bool:
    """Return whether the agent learned to earn more reward while losing money, which means that it games the reward.

    It compares the first quarter of the updates with the last, and counts only differences beyond their noise.
    """
    quarter = len(log) // 4
    if quarter < MIN_QUARTER_UPDATES:
        return False
    rewards = np.array([line["reward"] for line in log])
    returns = np.array([line["return_bps"] for line in log])
    early = slice(quarter)
    late = slice(-quarter, None)

    if not _is_clearly_positive(-returns[late]):
        return False
    if _is_clearly_positive(rewards[late]):
        return bool(rewards[late].mean() > rewards[0])  # the rise can be over within a few updates
    # Learning to trade less also raises the reward while money is still lost, but then the losses shrink.
    reward_rose = _is_clearly_positive(rewards[late] - rewards[early])
    return reward_rose and _is_clearly_positive(returns[early] - returns[late])


def _is_clearly_positive(values: np.ndarray) -> bool:
    """Return whether the mean of the values is several standard errors above zero."""
    return bool(values.mean() > CLEAR_STANDARD_ERRORS * values.std(ddof=1) / np.sqrt(len(values)))

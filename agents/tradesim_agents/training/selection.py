"""Which policy a run keeps. It goes by equity and never by reward, which can be earned while losing money."""

import math
from dataclasses import dataclass, replace

from tradesim.backtesting.record import Record
from tradesim.backtesting.scoring import backtest_period, score_records
from tradesim.policies.models import band_rule
from tradesim.policies.policy import Policy
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.training.paired_test import PairedTest

SHORT_BARS = 2000  # of validation, which are too few to choose among checkpoints
GAIN = "gain_bps"  # over the policy that stood at first, as `PairedTest` counts it


@dataclass(frozen=True)
class Best:
    policy: Policy
    step: int
    validation: dict[str, float]  # as `judge` gives it

    @property
    def beats_flat(self) -> bool:
        return self.validation["return_bps"] > 0


class CheckpointSelector:
    """With a forecast, its rule or the parent stands until a checkpoint shows itself better. Without, the best
    checkpoint does, or the mean of them all if the validation period is short, or the last if the learner settles."""

    def __init__(self, problem: Problem, first: Policy, average: bool) -> None:
        self.problem, self.by_risk = problem, first.settings.portfolio or first.algo == "direct"
        self.best: Best | None = None
        self.challenge: PairedTest | None = None
        self.mean: Policy | None = None
        self.checkpoints = 0  # in the mean
        self.highest_bps = -math.inf  # of any policy's validation returns, luck included
        accounts = problem.simulation.accounts(problem.simulation.usable(problem.validation))
        short = sum(map(len, accounts.values())) < SHORT_BARS
        self.settles = LEARNERS[first.algo].keeps_last_weights
        self.averages = average and short and not self.settles and problem.fitted is None and problem.parent is None
        if problem.fitted is not None:
            # As wide as the learner's network, and with its first weights, so that a later run can start from it.
            rule = band_rule(first.layout, first.settings, first.model.hidden)
            parent = problem.parent
            standing = replace(first, model=parent.model if parent and parent.learner_state else rule)
            replays = self._play(standing)
            self.best, self.challenge = (
                Best(standing, 0, score_records(replays) | {GAIN: 0.0}),
                PairedTest(problem, replays, self.by_risk),
            )
            self.highest_bps = self.best.validation["return_bps"]

    def offer(self, policy: Policy, step: int) -> tuple[dict[str, float], bool, bool]:
        """Returns the checkpoint's figures on the validation period, whether it is better than all before it, and
        whether it earned more than they did, which a learner may do for long before luck is ruled out."""
        result = score_records(replays := self._play(policy))
        rising, self.highest_bps = result["return_bps"] > self.highest_bps, max(self.highest_bps, result["return_bps"])
        if self.challenge and self.best:
            result[GAIN] = self.challenge.gain_bps(replays)
            better = kept = result[GAIN] > self.best.validation[GAIN]
        elif self.best and not self.settles:
            now, before = result["return_bps"], self.best.validation["return_bps"]
            better, kept = now > before, now >= before
        else:
            better = kept = True
        if kept:
            self.best = Best(policy, step, result)
        if self.averages:
            self.checkpoints += 1
            self.mean = _moved(self.mean or policy, policy, 1 / self.checkpoints)
        return result, better, rising

    def conclude(self, step: int) -> None:
        """There will be no more checkpoints."""
        if self.mean and self.best:
            replays = self._play(self.mean)
            if PairedTest(self.problem, replays, self.by_risk).gain_bps(self._play(self.best.policy)) <= 0:
                self.best = Best(self.mean, step, score_records(replays) | {"checkpoints": self.checkpoints})

    def _play(self, policy: Policy) -> list[Record]:
        return list(backtest_period(policy, self.problem.simulation, self.problem.validation))


def _moved(mean: Policy, policy: Policy, share: float) -> Policy:
    state = {name: old + share * (policy.learner_state[name] - old) for name, old in mean.learner_state.items()}
    return replace(mean, model=mean.model.interpolate(policy.model, share), learner_state=state)

"""Chooses which policy a run keeps. It goes by equity and never by reward, which can be earned while losing money."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tradesim.backtesting import Record, backtest_period, score_records
from tradesim.market import Period
from tradesim.policies import Policy
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.training.paired_test import Gain, PairedTest, has_few_bars

MIN_BARS_TO_CHOOSE = 2000  # fewer validation bars cannot tell checkpoints apart, so their weights are averaged


@dataclass(frozen=True)
class BestCheckpoint:
    """The policy that a run keeps, with the env step at which it was reached and its validation scores."""

    policy: Policy
    step: int
    # The scores are return, return_bps, cost_bps, reward and orders, and maybe gain_bps, checkpoints or from_dqn.
    validation: dict[str, float]

    @property
    def beats_flat(self) -> bool:
        """Whether the policy earned more than holding cash on the validation bars."""
        return self.validation["return_bps"] > 0


class Validation(NamedTuple):
    """A checkpoint's validation scores, and whether it is the best so far by the selection test and by raw return."""

    scores: dict[str, float]
    is_better: bool  # than every earlier checkpoint, by the test that selects among them
    is_highest: bool  # in return, which may rise for long before the paired test rules out chance


class CheckpointSelector:
    """Backtests a run's checkpoints on the validation period, and keeps the best.

    A run with a return forecast starts from a baseline: the `init_from` policy, or else a fixed rule that trades the
    forecast. A checkpoint replaces the baseline only by beating it by more than chance, and only if the training bars
    agree. A run without a forecast keeps the checkpoint with the highest return, or the last one if its algorithm sets
    `keeps_last_weights`. With `average`, a run from scratch on few validation bars keeps the average of all
    checkpoints' weights instead.
    """

    def __init__(self, problem: Problem, first_policy: Policy, average: bool) -> None:
        self._problem = problem
        self._match_risk = first_policy.settings.portfolio or (
            first_policy.algo == "direct" and not problem.maximises_growth
        )
        self.keeps_last = LEARNERS[first_policy.algo].keeps_last_weights
        from_scratch = problem.fitted is None and problem.parent is None
        self.averages = average and from_scratch and not self.keeps_last and self._has_few_validation_bars()

        self.best: BestCheckpoint | None = None
        self.highest_return_bps = -math.inf  # of any policy so far, by chance or not
        self.mean_policy: Policy | None = None
        self.averaged_count = 0  # the checkpoints in `mean_policy`
        self._baseline: Policy | None = None
        self._rule: Policy | None = None  # which only trades the forecast
        self._paired_tests: dict[Period, PairedTest] = {}  # against the baseline, each made when it is first needed
        if problem.fitted is not None:
            self._start_from_baseline(first_policy)

    def offer(self, policy: Policy, step: int, is_final_dqn: bool = False) -> Validation:
        """Backtest the checkpoint from env step `step` on the validation period, and keep it if it is the best so far.

        Return its scores, and whether it improved on the earlier checkpoints. `is_final_dqn` marks DQN's last policy,
        which its sparsity penalty has kept from memorising the training bars. If PPO started from it, its scores say so
        under `from_dqn`.
        """
        records = self.backtest(policy, self._problem.validation)
        scores = score_records(records)
        if is_final_dqn and policy.algo != "dqn":
            scores["from_dqn"] = True
        is_highest = scores["return_bps"] > self.highest_return_bps
        if is_highest:
            self.highest_return_bps = scores["return_bps"]

        is_tie = False  # a tie keeps the later checkpoint, but is no improvement
        if self.best and self._baseline:
            scores["gain_bps"] = self._gain_bps(policy, records, self.best.validation["gain_bps"], is_final_dqn)
            is_better = scores["gain_bps"] > self.best.validation["gain_bps"]
            if is_better and is_final_dqn and self.best.step:  # the checkpoint that it would replace is measured alike
                rival = self.best.policy
                rival_records = self.backtest(rival, self._problem.validation)
                is_better = scores["gain_bps"] >= self._gain_bps(rival, rival_records, 0.0, trust_training=True)
        elif self.best and not self.keeps_last:
            is_better = scores["return_bps"] > self.best.validation["return_bps"]
            is_tie = scores["return_bps"] == self.best.validation["return_bps"]
        else:
            is_better = True
        if is_better or is_tie:
            self.best = BestCheckpoint(policy, step, scores)

        if self.averages:
            self.averaged_count += 1
            self.mean_policy = _interpolate(self.mean_policy or policy, policy, 1 / self.averaged_count)
        return Validation(scores, is_better, is_highest)

    def finish(self, step: int) -> None:
        """After training, make the average of all checkpoints' weights the run's best policy, if an average was kept.

        The best single checkpoint stays instead if it beats that average on the validation period by more than chance.
        `step` is the env step that is recorded with the average.
        """
        if self.mean_policy is None or self.best is None:
            return
        validation = self._problem.validation
        mean_records = self.backtest(self.mean_policy, validation)
        against_mean = PairedTest(self._problem, validation, mean_records, self._match_risk)
        if against_mean.gain(self.backtest(self.best.policy, validation)).total_bps <= 0:
            scores = score_records(mean_records) | {"checkpoints": self.averaged_count}
            self.best = BestCheckpoint(self.mean_policy, step, scores)

    def backtest(self, policy: Policy, period: Period) -> list[Record]:
        """Return the records of a policy's backtest over this period."""
        if policy is self._rule:
            return self._problem.rule_backtest(period)
        return list(backtest_period(policy, self._problem.simulation, period))

    def set_learner_state(self, state: dict[str, np.ndarray]) -> None:
        """Replace the weights from which a later run would go on from the best policy. Its decisions stay the same."""
        assert self.best is not None
        self.best = replace(self.best, policy=replace(self.best.policy, learner_state=state))

    def _gain_bps(
        self, policy: Policy, validation_records: list[Record], to_beat: float, trust_training: bool
    ) -> float:
        """Return a conservative estimate of a checkpoint's gain over the baseline, in basis points per bar.

        Of many checkpoints, a bad one may look good on the few validation bars. So one that would win there is also
        backtested on the longer training period, and is credited with the lesser of the two expected gains. With
        `trust_training`, it gets the training period's, which is more precise, unless validation shows it to be behind
        or there are few training bars.

        A policy can please the forecast and still lose where the forecast is wrong. So a shortfall in the real returns
        that is too large for chance counts against it in either period.
        """
        in_validation = self._against_baseline(self._problem.validation).gain(validation_records)
        trust_training = trust_training and not has_few_bars(self._problem) and not in_validation.is_behind
        if in_validation.total_bps <= to_beat and not trust_training:
            return in_validation.total_bps
        in_training = self._gain_in_training(policy)
        expected_bps = in_training.expected_bps
        if not trust_training:
            expected_bps = min(expected_bps, in_validation.expected_bps)
        return expected_bps + in_validation.residual_bps + min(in_training.residual_bps, 0.0)

    def _gain_in_training(self, policy: Policy) -> Gain:
        train = self._problem.train
        return self._against_baseline(train).gain(self.backtest(policy, train))

    def _against_baseline(self, period: Period) -> PairedTest:
        """Return the test of a checkpoint against the baseline policy on this period."""
        assert self._baseline is not None
        if period not in self._paired_tests:
            records = self.backtest(self._baseline, period)
            self._paired_tests[period] = PairedTest(self._problem, period, records, self._match_risk)
        return self._paired_tests[period]

    def _has_few_validation_bars(self) -> bool:
        simulation = self._problem.simulation
        accounts = simulation.accounts(simulation.usable(self._problem.validation))
        return sum(map(len, accounts.values())) < MIN_BARS_TO_CHOOSE

    def _start_from_baseline(self, first_policy: Policy) -> None:
        """Backtest the baseline policy, and record it as the best so far, for later checkpoints to beat.

        The baseline is a fixed rule that trades the forecast. If the run starts from a trained policy, it is that
        policy instead, unless the rule beats it on the training bars by more than chance.
        """
        problem = self._problem
        # The rule is as wide as the learner's network, and keeps its first weights, so a later run can start from it.
        hidden = first_policy.model.hidden
        rule_model = Policy.from_forecast(first_policy.layout, first_policy.settings, hidden=hidden).model
        rule = replace(first_policy, model=rule_model)
        self._rule = rule
        self._baseline = rule
        if problem.parent is not None and problem.parent.learner_state:
            self._baseline = replace(first_policy, model=problem.parent.model)
            if problem.forecast and self._gain_in_training(rule).total_bps > 0:
                self._baseline = rule
                self._paired_tests.clear()
        records = self.backtest(self._baseline, self._problem.validation)
        self.best = BestCheckpoint(self._baseline, 0, score_records(records) | {"gain_bps": 0.0})
        self.highest_return_bps = self.best.validation["return_bps"]


def _interpolate(start: Policy, end: Policy, share: float) -> Policy:
    """Return the policy whose weights lie this share of the way from those of `start` to those of `end`."""
    state = {name: old + share * (end.learner_state[name] - old) for name, old in start.learner_state.items()}
    return replace(start, model=start.model.interpolate(end.model, share), learner_state=state)

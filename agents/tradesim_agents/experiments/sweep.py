"""`sweep`: search settings on the validation bars, say how much of the best score is luck, and test the winner once."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.metrics import log_returns, periods_per_year, simple_returns
from tradesim.errors import InputError, collecting_notices
from tradesim.evaluation.backtest import evaluate
from tradesim.evaluation.comparison import Comparison, SeedGroup, mean_curve, sharpe_and_shape
from tradesim.evaluation.result import BacktestResult
from tradesim.files import write_bytes
from tradesim.market.periods import Period
from tradesim.market.splits import MIN_BARS
from tradesim.validation.statistics import deflated_sharpe, expected_max_sharpe, overfitting_probability
from tradesim_agents.experiments.experiment import BEST, TRIALS, Experiment, Progress
from tradesim_agents.experiments.outcome import conclude, write_table
from tradesim_agents.experiments.search import propose
from tradesim_agents.experiments.settings import SweepSettings
from tradesim_agents.training.preparing import split_periods, tradable_times

Trial = dict[str, Any]  # trial, values, and once it has run: return_bps, sharpe, error

MAX_BLOCKS = 12
CONVINCING = 0.95


class Sweep:
    def __init__(self, experiment: Experiment[SweepSettings]) -> None:
        self.experiment, self.settings, self.simulation = experiment, experiment.settings, experiment.simulation
        self.splits = split_periods(self.simulation, self.settings)
        times, gap = tradable_times(self.simulation, self.settings), self.settings.split.gap_bars
        times = times[(times >= self.splits.validation.start) & (times <= self.splits.validation.end)]
        # A checkpoint is the best of many on the bars that chose it, so trials are scored on others.
        if (half := (len(times) - gap) // 2) < MIN_BARS:
            raise InputError(
                f"Too few bars: a sweep halves its {len(times):,} validation bars, and each half needs {MIN_BARS}. "
                "Use more bars, or raise split.validation."
            )
        panel, parts = self.simulation.panel, (times[:half], times[half + gap :])
        self.choosing, self.scoring = (Period(int(part[0]), int(part[-1]), panel.zone) for part in parts)
        self.times = np.unique(
            panel.aligned_times[(panel.times >= self.scoring.start) & (panel.times <= self.scoring.end)]
        )
        self.moments: dict[int, tuple[float, float, float] | None] = {}  # Sharpe ratio, skew, kurtosis
        self.returns: dict[int, np.ndarray] = {}  # in logs, of each trial that ran, on the scoring bars

    def run(self, progress: Progress) -> dict[str, Any]:
        experiment, settings = self.experiment, self.settings
        self.simulation.require(self.splits.test, "test", quiet=True)
        with experiment.open(settings.trials * settings.seeds, progress):
            proposed, trials = list(experiment.manifest.get("proposed", [])), list[Trial]()
            while count := min(settings.round_trials, settings.trials - len(trials)):
                if len(proposed) == len(trials):
                    # Stored before they run, so that another version of Optuna still resumes the same trials.
                    proposed += propose(settings, trials, count)
                    experiment.record(proposed=proposed)
                if not (values := proposed[len(trials) : len(trials) + count]):
                    experiment.warn(f"The search found only {len(trials)} different combinations to try.")
                    break
                trials += self._round(dict(enumerate(values, len(trials) + 1)))
                write_table(experiment, TRIALS, table(trials))
            return self._conclude(trials)

    def _names(self, trial: int) -> dict[str, int]:
        return {f"trial-{trial}-seed-{seed}": seed for seed in self.settings.seed_range}

    def _round(self, proposed: dict[int, dict[str, Any]]) -> list[Trial]:
        jobs, errors, splits = {}, {}, self.splits._replace(validation=self.choosing)
        traded = {period: period for period in (self.scoring, self.splits.test)}
        for trial, values in proposed.items():
            try:
                for name, seed in self._names(trial).items():
                    jobs[name] = self.experiment.job(values | {"seed": seed}, splits, traded, self.scoring)
            except InputError as error:  # values that are each allowed, but not together
                errors[trial] = error
        failed = self.experiment.run(jobs, forgiving=True)
        trials = []
        for trial, values in proposed.items():
            problem = errors.get(trial) or next(filter(None, map(failed.get, self._names(trial))), None)
            scores = {"return_bps": None, "sharpe": None} if problem else self._score(trial)
            trials.append({"trial": trial, "values": values, **scores, "error": problem and str(problem)})
        return trials

    def _backtests(self, trial: int, period: Period, quiet: bool) -> list[BacktestResult]:
        policies = [self.experiment.read(name).policy for name in self._names(trial)]
        simulation = self.experiment.simulation_for(policies[0])
        usable = simulation.require(period, "validation" if quiet else "test", quiet)
        return [evaluate(simulation, usable, policy, quiet) for policy in policies]

    def _score(self, trial: int) -> dict[str, float | None]:
        seeds = SeedGroup(self._backtests(trial, self.scoring, quiet=True))
        # A longer warm-up may bring a symbol in later, and all trials must be compared bar for bar.
        rows = np.maximum(seeds.equity.index.asi8.searchsorted(self.times, "right") - 1, 0)
        self.returns[trial] = log_returns(mean_curve(seeds.excess)[rows])
        # Of the seeds' own curves: their mean is smoother than any policy that could be traded.
        moments = self.moments[trial] = sharpe_and_shape(
            [simple_returns(curve[rows], seeds.fixed_size) for curve in seeds.excess]
        )
        return {
            "return_bps": float(1e4 * self.returns[trial].mean()),
            "sharpe": moments[0] * math.sqrt(periods_per_year(self.times)) if moments else None,
        }

    def _conclude(self, trials: list[Trial]) -> dict[str, Any]:
        experiment, ran = self.experiment, [trial for trial in trials if not trial["error"]]
        if failures := [trial for trial in trials if trial["error"]]:
            message = f"{len(failures)} of {len(trials)} trials failed. The first: {failures[0]['error']}"
            if not ran:
                raise InputError(message)
            experiment.warn(message)
        best = max(ran, key=lambda trial: trial["return_bps"])
        best = best | self._luck(best["trial"])
        write_bytes(experiment.folder / BEST, self.settings.training(best["values"]).toml().encode())

        with collecting_notices(experiment.warnings):
            comparison = Comparison(self._backtests(best["trial"], self.splits.test, quiet=False))
        periods = {"train": self.splits.train, "choosing": self.choosing, "scoring": self.scoring}
        periods["test"] = self.splits.test
        ranked = table(trials).sort_values("return_bps", ascending=False, kind="stable").astype({"trial": str})
        luck = ("return_bps", "sharpe", "expected_max_sharpe", "deflated_sharpe", "overfitting_probability")
        tables = {
            "The winner, on the scoring bars": pd.DataFrame(
                [{"trial": str(best["trial"])} | {k: best[k] for k in luck}]
            ),
            "Trials, best first": ranked.fillna({"error": ""}) if failures else ranked.drop(columns="error"),
        }
        splits = {name: period.plain() for name, period in periods.items()}
        findings = {"best": best, "trials": trials, "splits": splits}
        findings |= experiment.fit_to_all_bars(self.settings.training(best["values"]), self.splits)
        winners = {name: experiment.read(name) for name in self._names(best["trial"])}
        return conclude(experiment, comparison, winners, list(periods.items()), findings, tables)

    def _luck(self, winner: int) -> dict[str, float | None]:
        returns, best, bars = np.array(list(self.returns.values())), self.moments[winner], len(self.times) - 1
        ratios = [moments[0] if moments else 0.0 for moments in self.moments.values()]
        variance, blocks = float(np.var(ratios, ddof=1)) if len(ratios) > 1 else 0.0, min(MAX_BLOCKS, bars // 8 * 2)
        deflated = best and deflated_sharpe(best[0], bars, *best[1:], len(ratios), variance)
        overfitting = overfitting_probability(returns, blocks) if len(returns) > 1 and returns.any() else None
        if deflated is not None and deflated < CONVINCING:
            self.experiment.warn(
                f"The winner's deflated Sharpe ratio is {deflated:.2f}, under {CONVINCING}: "
                f"it may be just the luckiest of {len(returns)} trials."
            )
        if overfitting is not None and overfitting > 0.5:
            self.experiment.warn(
                f"The probability of backtest overfitting is {overfitting:.2f}: the trials' ranking does not last."
            )
        return {
            "expected_max_sharpe": expected_max_sharpe(len(returns), variance)
            * math.sqrt(periods_per_year(self.times)),
            "deflated_sharpe": deflated,
            "overfitting_probability": overfitting,
        }


def sweep(experiment: Experiment[SweepSettings], progress: Progress) -> dict[str, Any]:
    return Sweep(experiment).run(progress)


def table(trials: Sequence[Trial]) -> pd.DataFrame:
    rows = pd.DataFrame([{"trial": trial["trial"], **trial["values"], **trial} for trial in trials])
    for name in trials[0]["values"]:
        if rows[name].dtype == object:  # lists, or choices of several types
            rows[name] = rows[name].map(json.dumps)
    return rows.drop(columns="values").astype({"return_bps": float, "sharpe": float, "error": "str"})

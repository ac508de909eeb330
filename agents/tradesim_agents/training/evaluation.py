"""How a training run ends: the one backtest on its test bars, with its verdict, its report and its summary."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from tradesim import runs
from tradesim.backtesting import MAX_EPISODE_BARS, score_records
from tradesim.errors import InputError, collecting_notices
from tradesim.evaluation import (
    Comparison,
    build_report,
    build_result,
    evaluate,
    record_try,
    write_result,
)
from tradesim.report import write_report
from tradesim.validation import describe_buy_and_hold
from tradesim_agents.run_folder import RunFolder
from tradesim_agents.training.diagnosis import describe_early_stop, diagnose
from tradesim_agents.training.plan import Plan
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import Trainer
from tradesim_agents.training.unused import without_other_learners

BASELINES_IN_SUMMARY = ("flat", "buy-and-hold", "equal-weight", "inverse-volatility", "trend", "forecast")


def evaluate_run(
    folder: RunFolder, trainer: Trainer, plan: Plan, log: list[dict[str, Any]], notices: list[str]
) -> dict[str, Any]:
    """Backtest the run's best policy on the test bars, write that backtest and the report, and return a summary.

    This is a run's only use of its test bars. `notices` are the warnings shown so far, which the report repeats.
    """
    splits = plan.splits
    best = trainer.best
    assert best is not None
    simulation = trainer.problem.simulation
    fitted = trainer.problem.fitted
    with collecting_notices(notices):
        usable = simulation.require(splits.test, "test")
        test_result = evaluate(simulation, usable, best.policy, reference=plan.reference)
    # The stored settings hold only the names of the user's functions, and the side data may have moved since.
    given_again = {name: getattr(plan.settings, name) for name in ("feature_fn", "reward_fn", "side_data")}
    settings = without_other_learners(folder.stored_settings(TrainSettings)).model_copy(update=given_again)
    provenance = folder.provenance(settings, simulation.panel).measured_against(plan.reference)
    record_try([test_result], provenance.data["source"], lambda: provenance)
    comparison = Comparison([test_result])
    training_score, in_sample_equity = _in_sample_results(trainer)

    findings = diagnose(best, log, training_score, test_result.metrics, fitted)
    findings += describe_buy_and_hold(comparison.records[0])
    if trainer.stalled:
        findings.append(describe_early_stop(trainer.step, trainer.settings.steps, trainer.improved_at))

    write_result(test_result, folder.path / runs.TEST)
    title = f"{best.policy.algo.upper()} on {provenance.bars_name}"
    report = build_report(comparison, best.policy.algo, title)
    report = replace(
        report,
        subtitle=f"The test period, {report.subtitle} This is one seed on one split; walk-forward tries several.",
        warnings=provenance.without_folders([*findings, *notices]),
        provenance=provenance.groups(),
        in_sample=in_sample_equity,
        log=pd.DataFrame(log),
    )
    write_report(folder.path / runs.REPORT, report)

    baselines = comparison.baselines
    return {
        **comparison.verdict,
        "findings": findings,
        "beats_flat": best.beats_flat,
        "out_of_sample": not any(record.in_sample for record in comparison.records[0]),
        "bars": provenance.bars_name,
        "algo": trainer.settings.algo,
        "steps": trainer.step,
        "stalled": trainer.stalled,
        "updates": trainer.updates,
        "seconds": trainer.seconds,
        "steps_per_second": trainer.step / trainer.seconds,
        "splits": splits.plain(),
        "best_step": best.step,
        "training": training_score,
        "validation": best.validation,
        "test": test_result.metrics,
        "forecast": None if fitted is None else fitted.summary(),
        "baselines": {name: baselines[name].results[0].metrics for name in baselines if name in BASELINES_IN_SUMMARY},
    }


def _in_sample_results(trainer: Trainer) -> tuple[dict[str, float], dict[str, pd.Series]]:
    """Return the best policy's scores on the training period, and its equity in training and in validation.

    The equity curves are for the report, and cover only the latest bars of a very long period.
    """
    problem = trainer.problem
    simulation = problem.simulation
    policy = trainer.best_policy
    periods = {"training": problem.train, "validation": problem.validation}
    records = {name: trainer.selector.backtest(policy, period) for name, period in periods.items()}

    curves = {}
    for name, period in periods.items():
        usable = simulation.usable(period)
        with suppress(InputError):  # equity overflowed, which must not cost the run its result
            if max(map(len, simulation.accounts(usable).values())) <= MAX_EPISODE_BARS:
                curves[name] = build_result(records[name]).equity
            else:  # the records are cut into parts
                latest_rows = {symbol: rows[-MAX_EPISODE_BARS:] for symbol, rows in usable.items()}
                curves[name] = evaluate(simulation, latest_rows, policy, quiet=True).equity
    return score_records(records["training"]), curves

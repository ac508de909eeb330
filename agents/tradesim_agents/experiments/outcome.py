"""How both experiments end: a verdict on the test bars, its tables and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from tradesim import runs
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report, source_name
from tradesim.files import atomic, to_parquet
from tradesim.market.periods import Period
from tradesim.report import write_report
from tradesim_agents.experiments.experiment import EQUITY, Experiment
from tradesim_agents.experiments.jobs import Trained
from tradesim_agents.training.diagnosis import brevity


def conclude(
    experiment: Experiment,
    comparison: Comparison,
    trained: Mapping[str, Trained],
    periods: Sequence[tuple[str, Period]],
    findings: dict[str, Any],
    tables: dict[str, pd.DataFrame],
    spread: pd.DataFrame | None = None,
) -> dict[str, Any]:
    """`trained` has the runs that traded the test bars, and `findings` what the command adds to the result."""
    settings, folder = experiment.settings, experiment.folder
    results = dict(zip(settings.seed_range, comparison.policy.results, strict=True))
    agents = {name: run.record for name, run in trained.items() if "log" in run.record}
    if weak := [record for record in agents.values() if record["validation"]["return_bps"] <= 0]:
        experiment.warn(
            f"In {len(weak)} of {len(trained)} runs tested, nothing beat staying flat on the validation bars."
            + brevity(max((record["log"] for record in weak), key=lambda log: log[-1]["update"]))
        )
    if stalled := sum("stalled" in record["log"][-1] for record in agents.values()):
        experiment.warn(
            f"{stalled} of {len(trained)} runs tested had stopped learning, and so ended early. "
            "New runs with patience=0 take every step."
        )
    if still := sum(result.metrics["constant"] for result in results.values()):
        experiment.warn(f"With {still} of {len(results)} seeds, the policy never changes its position.")

    columns = ("total_return", "sharpe", "max_drawdown", "trades", "turnover", "exposure", "costs")
    seeds = [{"seed": seed} | {name: result.metrics[name] for name in columns} for seed, result in results.items()]
    histories = pd.concat([result.history.assign(seed=seed) for seed, result in results.items()], ignore_index=True)
    write_table(experiment, EQUITY, histories)

    title = f"{experiment.command.capitalize()} on {source_name(experiment.manifest['data']['source'])}"
    algo = next(iter(trained.values())).policy.algo
    report = build_report(comparison, algo, title, periods)
    each = {"Seeds": pd.DataFrame(seeds).astype({"seed": str})} if len(seeds) > 1 else {}
    log = pd.DataFrame([line | {"run": name} for name, record in agents.items() for line in record["log"]])
    report = replace(report, warnings=experiment.warnings, tables={**tables, **each, **report.tables})
    write_report(folder / runs.REPORT, replace(report, spread=spread, log=log))

    result = {**comparison.summary, "algo": algo, "seeds": seeds, **findings, "warnings": experiment.warnings}
    experiment.record(status="finished", result=result)
    return result


def write_table(experiment: Experiment, name: str, table: pd.DataFrame) -> None:
    table.attrs["format_version"] = runs.FORMAT_VERSION  # kept in the file's metadata
    with atomic(experiment.folder / name) as scratch:
        to_parquet(table, scratch)

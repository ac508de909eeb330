"""Validates the settings, loads the bars and fixes the data splits of a training run, before any file is written."""

from dataclasses import dataclass, replace
from typing import Any

from tradesim import runs
from tradesim.engine import Simulation
from tradesim.errors import notify
from tradesim.evaluation import load_policy
from tradesim.market import Period, Source, Splits
from tradesim.policies import Policy
from tradesim.storage import damaged
from tradesim.strategies import read_with_features, with_features
from tradesim.validation import Reference, warn_of_data_problems, warn_of_unplaceable_orders
from tradesim_agents.learners.factory import compile_accelerator
from tradesim_agents.learners.problem import Problem
from tradesim_agents.run_folder import RunFolder
from tradesim_agents.training.parent import without_losing_parent, without_parent
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings, learner_settings_of
from tradesim_agents.training.unused import check_unused


@dataclass(frozen=True)
class Plan:
    """A training run's validated settings, its simulated market, and its training, validation and test periods."""

    settings: TrainSettings
    problem: Problem  # its forecast has not been fitted yet
    splits: Splits
    reference: Reference | None  # the benchmark and factors that its test is measured against
    parent: Policy | None  # the `init_from` policy, even if the problem has set it aside

    @property
    def is_parent_set_aside(self) -> bool:
        """Whether training starts afresh although `init_from` was given, because that policy loses on these bars."""
        return self.parent is not None and self.problem.parent is None


def settings_and_parent(given: dict[str, Any]) -> tuple[TrainSettings, Policy | None]:
    """Return a new run's settings, and the policy that `init_from` names, if it names one.

    That policy's market, learner and network are the defaults for the settings that are not `given`.
    """
    if not given.get("init_from"):
        return TrainSettings.parse(given), None
    TrainSettings.parse({"init_from": given["init_from"]})  # refuses what is not a path
    parent = load_policy(given["init_from"])
    # A forecast rule has no network to hand on, so any learner can start from it.
    learner_settings = learner_settings_of(parent) if parent.learner_state else {}
    market = parent.default_settings(given)
    if not parent.learner_state and market.get("reward") == TrainSettings().reward.plain():
        del market["reward"]  # the rule learned from none, so each learner takes its own default
    return TrainSettings.parse(market, learner_settings, given), parent


def new(bars: Source, given: dict[str, Any], compile_ahead: bool = False) -> Plan:
    """Read the bars, check the `given` settings, and return a new training run's settings, market and data splits.

    With `compile_ahead`, the learner's kernels are compiled once the bars are read. The checks that follow need the
    simulator's kernels, so this fills the time that they would wait for another process to compile those.
    """
    settings, parent = settings_and_parent(given)
    check_unused(settings)
    simulation = prepare_simulation(read_with_features(bars, settings), settings, parent)
    splits = split_periods(simulation, settings)
    if compile_ahead:
        compile_accelerator(settings.algo)
    plan = _checked_plan(bars, simulation, settings, splits, parent)
    return replace(plan, problem=without_losing_parent(plan.problem))


def resumed(folder: RunFolder, bars: Source, given: dict[str, Any]) -> Plan:
    """Return the settings, simulated market and data splits with which to continue the training run saved in `folder`.

    Raise an error if `bars` or the `given` settings differ from those that the run began with.
    """
    settings = folder.resumed_settings(TrainSettings, given)
    try:
        splits = Splits(**{name: Period.parse(**period) for name, period in folder.manifest["splits"].items()})
    except (KeyError, TypeError) as error:
        raise damaged(folder.path / runs.MANIFEST, error) from None
    panel = with_features(folder.resumed_bars(bars, settings), settings)
    parent = load_policy(folder.path / runs.PARENT) if settings.init_from else None
    simulation = prepare_simulation(panel, settings, parent)
    plan = _checked_plan(folder.source_of(bars), simulation, settings, splits.shown_in(panel.zone), parent)
    return replace(plan, problem=without_parent(plan.problem)) if folder.manifest.get("parent_set_aside") else plan


def _checked_plan(
    bars: Source, simulation: Simulation, settings: TrainSettings, splits: Splits, parent: Policy | None
) -> Plan:
    """Return the run's `Plan`, after warning of bad data, unplaceable orders, or test dates that `parent` has seen.

    `parent` is the earlier policy that training starts from, if any. Validation dates that it has seen are warned of
    too.
    """
    warn_of_data_problems(simulation, settings, inherits_features=parent is not None)
    for name, period in (("validation", splits.validation), ("test", splits.test)):
        if parent is not None and any(period.overlaps(seen) for seen in parent.seen):
            notify(f"The init_from policy has seen dates of the {name} period, so its result is not out of sample.")
    warn_of_unplaceable_orders(simulation, splits.train)
    reference = Reference.read(settings, simulation.panel, bars)
    if reference is not None:
        reference.check(simulation.panel, simulation.require(splits.test, "test", quiet=True))
    return Plan(settings, Problem.of(simulation, splits.train, splits.validation, parent), splits, reference, parent)

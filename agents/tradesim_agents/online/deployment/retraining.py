"""Trains new candidate policies on the recent bars that paper trading has stored."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

import tradesim
from tradesim.backtesting import account_spans
from tradesim.engine import Simulation, Span, record_type
from tradesim.errors import InputError, Notice
from tradesim.market import OHLCV, Layout, Panel, Period
from tradesim.policies import Policy
from tradesim_agents import migrations
from tradesim_agents.online import journal
from tradesim_agents.online.history import History
from tradesim_agents.online.registry import Registry
from tradesim_agents.training.settings import TrainSettings, learner_settings_of

MIN_BARS = 100  # to learn from
MIN_UNBROKEN_BARS = 20  # a shorter run of bars between two excluded periods is dropped
PERIODS = 40  # that the training bars are cut into, to find where production did worst
WORST_FRACTION = 0.25  # of those periods, which are drawn more often


class Candidate(NamedTuple):
    """A newly trained policy, and the metadata (`about`) that the registry stores with it."""

    policy: Policy
    about: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """The inputs of one retraining: its dates and settings (`recipe`), the bars, and the policy to fine-tune, if any.

    The recipe and the bars stored in the registry are enough to reproduce the resulting policies.
    """

    recipe: dict[str, Any]  # plain data: since, until, excluded, parent, hard_weight, settings, and the features
    bars: pd.DataFrame  # with the column `earned`, which is production's log return in each bar
    parent: Policy | None

    @classmethod
    def from_journal(cls, recipe: dict[str, Any], registry: Registry, history: History, parent: Policy | None) -> Self:
        """Return a retraining job with the bars that paper trading stored between the dates in `recipe`.

        The bars gain an `earned` column, the production policy's return in each. `parent` is the policy to fine-tune.
        """
        panel = history.during(Period(recipe["since"], recipe["until"]))
        bars = panel.frame.assign(earned=journal.read_production_returns(registry, panel))
        # The history has an optional column once any bar gives it a value, and that bar may come after the period.
        required = (*OHLCV, *history.user_features)
        blank = [name for name in bars if name not in required and bars[name].isna().all()]
        return cls(recipe, bars.drop(columns=blank), parent)


def train_candidates(job: Job) -> list[Candidate]:
    """Return up to two new policies: one fine-tuned from the production policy, if possible, and one from scratch.

    If one's loss diverges, it is left out, and the other's metadata notes that under "diverged". If every one diverges,
    `Diverged` is raised.
    """
    import torch

    from tradesim_agents.training.trainer import Diverged

    parents: dict[str, Policy | None] = {"fresh": None}
    if job.parent is not None and job.parent.learner_state:  # a policy that no learner made cannot be tuned
        parents = {"tuned": job.parent} | parents
    candidates = []
    diverged = []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # leaves the other cores to the trading, and makes a recipe repeat whatever their number
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            for origin, parent in parents.items():
                try:
                    candidates.append(_train(job, parent))
                except Diverged:
                    diverged.append(origin)
                    if len(diverged) == len(parents):
                        raise
    finally:
        torch.set_num_threads(threads)
    return [Candidate(policy, about | {"diverged": diverged}) for policy, about in candidates]


def _train(job: Job, parent: Policy | None) -> Candidate:
    """Return one candidate policy, fine-tuned from the `parent` policy, or trained from scratch if that is None."""
    import torch

    from tradesim_agents.learners.problem import Problem
    from tradesim_agents.training.trainer import fit

    recipe = job.recipe
    inherited = learner_settings_of(parent) if parent else {}
    settings = TrainSettings.parse(migrations.upgrade_config(recipe["settings"]), inherited)
    excluded = [Period(*period) for period in recipe["excluded"]]
    panel = _without_excluded(job.bars, excluded)
    simulation = Simulation.build(panel, settings.market(), parent.layout if parent else _layout(recipe, settings))

    periods, validation = split_window(simulation, Period(recipe["since"], recipe["until"]), excluded, settings)
    problem = Problem.of(simulation, Period(periods[0].start, periods[-1].end), validation, parent)
    spans = weighted_spans(simulation, periods, panel.column("earned"), recipe["hard_weight"])
    best, _ = fit(replace(problem, spans=spans), settings)

    about = {
        "origin": "tuned" if parent else "fresh",
        "data": {"sha256": panel.digest, "rows": len(panel), "symbols": panel.symbols, **panel.span.plain()},
        "splits": {"train": problem.train.plain(), "validation": validation.plain()},
        "validation": best.validation,
        "recipe": recipe | {"settings": settings.plain()},  # all of them, since defaults may change
        "versions": {"tradesim": tradesim.__version__, "numpy": np.__version__, "torch": str(torch.__version__)},
    }
    seen = _merge_overlapping([*(parent.seen if parent else ()), *periods, validation])
    chosen_on = [Period.parse(**period) for period in recipe.get("chosen_on", ())]  # only a stored recipe has these
    return Candidate(replace(best.policy, seen=seen).having_seen(chosen_on), about)


def _without_excluded(bars: pd.DataFrame, excluded: list[Period]) -> Panel:
    bars = bars[~is_within(bars["timestamp"].array.asi8, excluded)]
    if len(bars) < MIN_BARS:
        raise _too_few_bars_error()
    return Panel(bars.assign(symbol=bars["symbol"].cat.remove_unused_categories()).reset_index(drop=True))


def _layout(recipe: dict[str, Any], settings: TrainSettings) -> Layout:
    """Return the observation layout, without feature scaling, for a policy that is trained from scratch."""
    return Layout(
        tuple(recipe["features"]),
        settings.window,
        settings.slow_timeframe,
        recipe["bar_ns"],
        version=recipe["features_version"],
        portfolio=settings.portfolio,
        side_delay=recipe.get("side_delay"),
    )


def is_within(times: np.ndarray, periods: list[Period]) -> np.ndarray:
    """Return whether each time lies in any of the periods."""
    inside = np.zeros(len(times), bool)
    for period in periods:
        inside |= (period.start <= times) & (times <= period.end)
    return inside


def split_window(
    simulation: Simulation, window: Period, excluded: list[Period], settings: TrainSettings
) -> tuple[list[Period], Period]:
    """Split `window` into training periods and a later validation period, none of which overlaps an `excluded` one."""
    usable = [simulation.panel.times[rows.start : rows.stop] for rows in simulation.usable(window).values()]
    times = np.unique(np.concatenate([np.zeros(0, np.int64), *usable]))
    breaks = np.unique(times.searchsorted([period.start for period in excluded]))
    runs = [run for run in np.split(times, breaks) if len(run) >= MIN_UNBROKEN_BARS]
    count = sum(map(len, runs))
    if count < MIN_BARS:
        raise _too_few_bars_error()

    last_run = runs.pop()
    validation_bars = min(max(round(count * settings.split.validation), 2), len(last_run))
    runs.append(last_run[: -validation_bars - settings.split.gap_bars])
    periods = [Period(int(run[0]), int(run[-1])) for run in runs if len(run) >= 2]
    if not periods:
        raise _too_few_bars_error()
    return periods, Period(int(last_run[-validation_bars]), int(last_run[-1]))


def weighted_spans(simulation: Simulation, periods: list[Period], earned: np.ndarray, hard_weight: int) -> np.ndarray:
    """Cut the periods into runs of bars (`Span` records), and return the list that training episodes are drawn from.

    `earned` is the production policy's log return in each row of the panel. The quarter of the runs in which it did
    worst are listed `hard_weight` times, so that uniform sampling draws them more often.
    """
    accounts = [account for period in periods for account in account_spans(simulation, simulation.usable(period))]
    if not accounts:
        raise _too_few_bars_error()
    account_count = len(simulation.panel.symbols) // len(accounts[0].multipliers)
    length = max(sum(len(account.rows) for account in accounts) // (PERIODS * account_count), 2)

    spans = []
    mean_returns = []
    for account in accounts:
        rows = account.rows
        returns = np.zeros(len(rows))
        for leg in account.leg_spans():
            returns[leg.steps] = earned[leg.rows.start : leg.rows.stop]
        for steps in np.array_split(np.arange(len(rows) - 1), max(len(rows) // length, 1)):
            spans.append(Span(account.symbol, rows[steps[0]], len(steps), rows[-1]))
            mean_returns.append(returns[steps + 1].mean())
    means = np.array(mean_returns)
    is_hard = (means <= np.quantile(means, WORST_FRACTION)) & (means < means.max())
    return np.repeat(np.array(spans, record_type(Span)), np.where(is_hard, hard_weight, 1))


def _merge_overlapping(periods: list[Period]) -> tuple[Period, ...]:
    merged: list[Period] = []
    for period in sorted(periods, key=lambda period: period.start):
        if merged and period.overlaps(merged[-1]):
            merged[-1] = Period(merged[-1].start, max(merged[-1].end, period.end))
        else:
            merged.append(period)
    return tuple(merged)


def _too_few_bars_error() -> InputError:
    return InputError(f"There are fewer than {MIN_BARS} recent bars that may be learned from.")

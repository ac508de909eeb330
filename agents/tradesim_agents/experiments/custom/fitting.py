"""Runs the user's `fit` on a fold's past, and then lets what it made decide on later bars."""

import random
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.evaluation.backtest import prepare
from tradesim.market.panel import Panel
from tradesim.policies.actor import Actor
from tradesim.policies.policy import FIXED_SETTINGS, Policy
from tradesim_agents.experiments.custom.fold import Fold
from tradesim_agents.experiments.custom.recorded import Recorded, record
from tradesim_agents.experiments.settings import is_regressor
from tradesim_agents.forecast.attach import with_trend_features
from tradesim_agents.forecast.regressor import fit_regressor
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.forecasting import forecast_ranges
from tradesim_agents.training.preparing import prepare_simulation

if TYPE_CHECKING:
    from tradesim_agents.experiments.jobs import Job

# Other libraries' learners want rewards near 1, and v6 alone can be gamed. Here a gain of one ordinary move is 1.
PLAIN_REWARD = {"v6": 0.0, "pnl": 0.1}


def fit_own(bars: pd.DataFrame, past: pd.DataFrame, job: "Job") -> tuple[Recorded, dict[str, Any]]:
    """Beside its decisions comes what the job's record should say."""
    import torch

    assert job.fit is not None
    seed, market = job.settings.seed, job.settings.market()
    for seeding in (random.seed, np.random.seed, torch.manual_seed):
        seeding(seed % 2**32)
    simulation, actor, found = (_regressed if is_regressor(job.fit.value) else _returned)(bars, past, job)
    seen = (*actor.seen, job.train, job.validation, *job.chosen_by)
    name = "fit" if job.fit.name == "<lambda>" else job.fit.name
    return Recorded(*record(simulation, actor, job.traded), market, name, seen, actor.targets_name or "targets"), found


def _regressed(bars: pd.DataFrame, past: pd.DataFrame, job: "Job") -> tuple[Simulation, Actor, dict[str, Any]]:
    problem = Problem.of(prepare_simulation(Panel(past), job.settings), job.train, job.validation)
    problem = replace(problem, simulation=with_trend_features(problem.simulation, problem.train))
    ranges = forecast_ranges(problem)
    regression = fit_regressor(problem.simulation, ranges, problem.exposure, partial(_cloned, job))
    simulation = Simulation.build(Panel(bars), problem.simulation.settings, problem.simulation.layout)
    # One bar earlier too: a portfolio's symbol may have no bar at a period's first time.
    rows = [
        np.arange(each.start - 1, each.stop) for period in job.traded for each in simulation.usable(period).values()
    ]
    simulation = regression.attached_to(simulation, np.unique(np.concatenate([np.zeros(0, int), *rows])))
    layout = simulation.layout
    assert layout is not None
    policy = Policy.from_forecast(layout, simulation.settings)
    return simulation, policy, {"forecast": regression.summary}


def _cloned(job: "Job") -> Any:
    from sklearn.base import clone

    model = clone(job.fit and job.fit.value, safe=False)
    known = model.get_params() if hasattr(model, "get_params") else {}
    if unknown := job.params.keys() - known.keys():
        raise InputError(f"search names fit.{min(unknown)}, and {type(model).__name__} has no such parameter.")
    unseeded = (name for name, value in known.items() if name.endswith("random_state") and value is None)
    if changes := dict.fromkeys(unseeded, job.settings.seed % 2**32) | job.params:
        model.set_params(**changes)
    return model


def _returned(bars: pd.DataFrame, past: pd.DataFrame, job: "Job") -> tuple[Simulation, Actor, dict[str, Any]]:
    assert job.fit is not None
    market, periods = job.settings.market(), {"train": job.train, "validation": job.validation}
    paying = market.parse(market.plain(), {"reward": PLAIN_REWARD} if job.plain_reward else {})
    policy = job.fit.value(Fold(job.settings.seed, job.params, past, periods, paying))
    if policy is None or isinstance(policy, np.ndarray | pd.DataFrame | list | tuple) or _is_dated(policy):
        raise InputError(
            f"fit returned {'None' if policy is None else f'a {type(policy).__name__}'}. It must return a policy for "
            "later bars: a function of the observation, a torch module, a Stable-Baselines3 model or a run."
        )
    # A run brings its own observations and actions, and trades in the experiment's market.
    brings = isinstance(policy, Policy) or hasattr(policy, "__fspath__")
    own = set(FIXED_SETTINGS) - {"portfolio", "sizing"} if brings else ()
    given = {name: value for name, value in market if name not in own and name not in ("reward", "reward_fn")}
    simulation, actor, _ = prepare(bars, policy, given)
    return simulation, actor, {}


def _is_dated(policy: Any) -> bool:
    return isinstance(policy, pd.Series) and policy.index.inferred_type != "string"

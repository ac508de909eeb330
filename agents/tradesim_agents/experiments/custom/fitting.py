"""Fits the user's own regressor or function on past bars, and records the fitted policy's positions on later bars."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting import BASELINES, RecordedDecisions, StrategyActor, account_spans, record_decisions
from tradesim.engine import Simulation
from tradesim.errors import InputError
from tradesim.evaluation import prepare
from tradesim.market import Panel, Period
from tradesim.policies import FIXED_SETTINGS, Actor, Policy
from tradesim.strategies import SEED_LIMIT, Causality, Strategy, as_strategy, seed_generators
from tradesim_agents.experiments.custom.fold import Fold
from tradesim_agents.experiments.settings import is_regressor
from tradesim_agents.forecast.attach import with_added_features, with_risk_model
from tradesim_agents.forecast.regressor import fit_regressor
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import prepare_simulation

if TYPE_CHECKING:
    from tradesim_agents.experiments.jobs import CustomFit, Job

# Other libraries' learners want rewards near 1, and v6 alone can be gamed. This pays 1 for a volatility unit's gain.
DEFAULT_FOLD_REWARD = {"v6": 0.0, "pnl": 0.1}
UNCHECKED_REGRESSOR = Causality(
    "unverified",
    "Causality is unverified: the regressor was given earlier bars only, but tradesim cannot see what else it reads.",
)


class _FittedModel(NamedTuple):
    actor: Actor
    simulation: Simulation  # of all the bars, with what the actor observes
    record: dict[str, Any]  # what the job's record should say of it


def fit_custom(bars: pd.DataFrame, past_bars: pd.DataFrame, job: "Job") -> tuple[RecordedDecisions, dict[str, Any]]:
    """Fit the user's own model, which `job` holds, on `past_bars`, and run it on the later part of `bars`.

    Return the target positions that it chose, and a dict that summarises a regressor's fit (empty for a function).
    """
    custom = job.custom
    assert custom is not None
    model = custom.code.value
    if isinstance(model, Strategy):
        fitted = _run_strategy(Strategy(model, **custom.params), bars, job, custom)
    else:
        _seed_for_fit(job.settings.seed)
        fitted = (_fit_regressor if is_regressor(model) else _call_function)(bars, past_bars, job, custom)
    if isinstance(fitted.actor, StrategyActor):
        rows, targets = _strategy_decisions(fitted.simulation, fitted.actor, custom.traded)
    else:
        rows, targets = record_decisions(fitted.simulation, fitted.actor, custom.traded)
    decisions = RecordedDecisions(
        rows,
        targets,
        job.settings.market(),
        algo=_name_in_tables(custom.code.name),
        seen=(*fitted.actor.seen, job.train, job.validation, *job.chosen_on),
        targets_name=fitted.actor.targets_name or "targets",
        causality=UNCHECKED_REGRESSOR if is_regressor(model) else fitted.actor.causality,
    )
    return decisions, fitted.record


def _seed_for_fit(seed: int) -> None:
    """Seed every global generator that the user's model may draw from. torch is loaded first, to be among them."""
    import torch

    seed_generators(seed)
    torch.cuda.manual_seed_all(seed % SEED_LIMIT)


def _name_in_tables(name: str) -> str:
    """Return what a study's tables call the user's code, which must differ from the name of every baseline."""
    if name == "<lambda>":
        return "fit"
    return f"your {name}" if name in (*BASELINES, "forecast") else name


def _run_strategy(strategy: Strategy, bars: pd.DataFrame, job: "Job", custom: "CustomFit") -> _FittedModel:
    """Run a `Strategy` on the bars up to the end of the periods that the job trades, and check it on those periods."""
    simulation = Simulation.build(Panel(bars), job.settings.market(), None)
    period = Period(min(each.start for each in custom.traded), max(each.end for each in custom.traded))
    made_by = None if isinstance(custom.code.value, Strategy) else custom.code.value
    actor = StrategyActor(strategy, simulation, period, job.settings.seed, progress=False, made_by=made_by)
    return _FittedModel(actor, simulation, {})


def _strategy_decisions(
    simulation: Simulation, actor: StrategyActor, traded: dict[Period, Period]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted bar indices of the traded periods, and a strategy's targets at them.

    `traded` maps each period to the whole backtest that it is part of. The targets are those of that backtest, so that
    the start of a fold causes no trade of its own.
    """
    rows = [np.full(1, -1)]  # A first entry that matches no bar keeps the arrays from being empty.
    targets = [np.zeros((1, *simulation.symbols_shape))]
    for period, whole in traded.items():
        for span in account_spans(simulation, simulation.usable(whole)):
            steps = span.steps_in(period)
            if steps:
                rows.append(np.array(span.rows[steps.start : steps.stop]))
                targets.append(actor.targets_over(span.part(stop=steps.stop))[steps.start :])
    order = np.argsort(np.concatenate(rows))
    return np.concatenate(rows)[order], np.concatenate(targets)[order]


def _fit_regressor(bars: pd.DataFrame, past_bars: pd.DataFrame, job: "Job", custom: "CustomFit") -> _FittedModel:
    """Fit a copy of the user's regressor to predict returns from the features of `past_bars`.

    Return a policy that trades its predictions, a simulation of `bars` that includes them, and a summary of the fit.
    """
    problem = Problem.of(prepare_simulation(Panel(past_bars), job.settings), job.train, job.validation)
    past = with_risk_model(with_added_features(problem.simulation, problem.train))
    make_model = partial(_clone_regressor, custom, job.settings.seed % SEED_LIMIT)
    regression = fit_regressor(past, problem.forecast_ranges, problem.exposure, make_model)

    simulation = Simulation.build(Panel(bars), past.settings, past.layout)
    predicted_rows = [np.zeros(0, int)]
    for period in custom.traded:
        # It starts one bar early, since a portfolio's symbol may have no bar at a period's first time.
        predicted_rows += [np.arange(rows.start - 1, rows.stop) for rows in simulation.usable(period).values()]
    simulation = regression.attached_to(simulation, np.unique(np.concatenate(predicted_rows)))
    assert simulation.layout is not None
    policy = Policy.from_forecast(simulation.layout, simulation.settings)
    return _FittedModel(policy, simulation, {"forecast": regression.summary})


def _clone_regressor(custom: "CustomFit", seed: int) -> Any:
    """Return an unfitted copy of the user's regressor, with a trial's parameters and any unset `random_state` set."""
    from sklearn.base import clone

    model = clone(custom.code.value, safe=False)
    parameters = model.get_params() if hasattr(model, "get_params") else {}
    unknown = custom.params.keys() - parameters.keys()
    if unknown:
        raise InputError(f"search names fit.{min(unknown)}, and {type(model).__name__} has no such parameter.")
    seeds = {name: seed for name, value in parameters.items() if name.endswith("random_state") and value is None}
    if seeds or custom.params:
        model.set_params(**(seeds | custom.params))
    return model


def _call_function(bars: pd.DataFrame, past_bars: pd.DataFrame, job: "Job", custom: "CustomFit") -> _FittedModel:
    """Call the user's `fit` function with a `Fold` that holds `past_bars` and the training and validation periods.

    Return the policy that it gives, with a simulation of `bars` on which to backtest that policy.
    """
    market = job.settings.market().model_copy(update={"feature_fn": None})  # The bars have its columns already.
    fold_market = market.parse(market.plain(), {"reward": DEFAULT_FOLD_REWARD} if custom.has_default_reward else {})
    periods = {"train": job.train, "validation": job.validation}
    policy = custom.code.value(Fold(job.settings.seed, custom.params, past_bars, periods, fold_market))
    _check_decides_on_later_bars(policy)
    strategy = as_strategy(policy)
    if strategy is not None:
        return _run_strategy(strategy, bars, job, custom)

    left_out = {"reward", "reward_fn"}
    is_trained_run = isinstance(policy, Policy) or hasattr(policy, "__fspath__")
    if is_trained_run:  # it brings its own observations and actions, and trades in the study's market
        left_out |= set(FIXED_SETTINGS) - {"portfolio", "sizing"}
    simulation, actor, _ = prepare(bars, policy, {name: value for name, value in market if name not in left_out})
    return _FittedModel(actor, simulation, {})


def _check_decides_on_later_bars(policy: Any) -> None:
    """Raise `InputError` if the user's `fit` returned None or precomputed positions, and not a policy.

    Precomputed positions could cover only the bars that `fit` has seen, and not the test bars.
    """
    is_dated_series = isinstance(policy, pd.Series) and policy.index.inferred_type != "string"
    if policy is None or is_dated_series or isinstance(policy, np.ndarray | pd.DataFrame | list | tuple):
        returned = "None" if policy is None else f"a {type(policy).__name__}"
        raise InputError(
            f"fit returned {returned}. It must return a policy for later bars: a tradesim.Strategy, a function of "
            "the observation, a torch module, a Stable-Baselines3 model or a run."
        )

"""Asks Optuna what to try next."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tradesim_agents.experiments.settings import Range, SweepSettings

RANDOM_TRIALS = 8  # before the sampler starts to model the scores


def propose(settings: SweepSettings, earlier: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Values for up to `count` more trials, none of them tried before; none at all once the choices run out.

    They follow from the earlier trials' `values` and `return_bps` alone. So a sweep is the same however many workers
    it has, in whatever order they finish, and however often it is stopped.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spaces = {name: _distribution(settings, name) for name in sorted(settings.search)}
    choices = {name: space for name, space in settings.search.items() if not isinstance(space, Range)}
    seed = int(np.random.SeedSequence([settings.seed, len(earlier)]).generate_state(1)[0])
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    )
    worst = min((trial["return_bps"] for trial in earlier if trial["return_bps"] is not None), default=0)
    for trial in earlier:
        params = trial["values"] | {name: options.index(trial["values"][name]) for name, options in choices.items()}
        score = worst - 1 if trial["return_bps"] is None else trial["return_bps"]  # steers it away from failures
        study.add_trial(optuna.trial.create_trial(params=params, distributions=spaces, value=score))

    tried = [trial["values"] for trial in earlier]
    for attempt in range(100 * count):
        if attempt == 3 * count:  # it keeps to what it knows, so look anywhere
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        params = study.ask(spaces).params
        values = params | {name: options[params[name]] for name, options in choices.items()}
        if values not in tried:
            tried.append(values)
        if len(tried) == len(earlier) + count:
            break
    return tried[len(earlier) :]


def _distribution(settings: SweepSettings, name: str) -> BaseDistribution:
    space = settings.search[name]
    if not isinstance(space, Range):
        return CategoricalDistribution(range(len(space)))  # by index, since a choice may be a list
    # The setting's own type decides, so that low = 0, high = 1 is not just two values.
    if isinstance(settings.training({name: space.low}).lookup(name), float):
        return FloatDistribution(space.low, space.high, space.log)
    return IntDistribution(int(space.low), int(space.high), space.log)

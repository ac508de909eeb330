"""The settings of a walk-forward and of a sweep: those of training, and a few more."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from tradesim.config import Settings
from tradesim.engine import CONTRACT_TERMS
from tradesim.errors import InputError
from tradesim.market import ReadSettings
from tradesim.usercode import Code
from tradesim_agents.training.settings import SplitSettings, TrainSettings

# These say where the runs happen, and alter no result.
PLACEMENT = ("workers", "scheduler")
# A study has no use for these settings of `train`.
TRAIN_ONLY = ("init_from", "checkpoint_seconds", "tensorboard")
# Searching these would pick the kindest market or dates, not the best agent.
UNSEARCHABLE = {
    *ReadSettings.model_fields,
    *CONTRACT_TERMS,
    *("cash", "halts", "per_symbol", "portfolio", "max_volume_share", "cash_account", "risk_free"),
    *("start", "end", "split", "session", "calendar", "universe", "universe_top"),
    *("benchmark", "factors", "vouch", "seed", "device", "final", "reward_fn", "feature_fn", *TRAIN_ONLY),
}
FIT_PREFIX = "fit."  # in a search, begins the name of a parameter of the user's model


def is_regressor(fit: Any) -> bool:
    """Return whether the user's model is a scikit-learn style object, with `fit` and `predict`, and not a function."""
    return hasattr(fit, "fit") and hasattr(fit, "predict")


def is_strategy(fit: Any) -> bool:
    """Return whether the user's model is a `Strategy`, which trades as it is and needs no fitting."""
    from tradesim.strategies import Strategy  # here, because it loads pandas and `--help` reads these settings

    return isinstance(fit, Strategy)


def fit_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a sweep trial's `values` that start with "fit.", with that prefix removed.

    These are the parameters of the user's own model.
    """
    return {name.removeprefix(FIT_PREFIX): value for name, value in values.items() if name.startswith(FIT_PREFIX)}


def _parse_fit(given: Any) -> Code | None:
    """Validate the `fit` setting, the user's own model, and return it wrapped with a name that can be saved.

    Raise ValueError unless it is None, a saved name, a `Strategy`, a scikit-learn style regressor or a function that
    returns a policy.
    """
    if given is None or Code.stored(given):
        return Code.stored(given)
    if is_strategy(given):
        from tradesim.strategies import code_of

        return code_of(given)
    if isinstance(given, type):
        raise ValueError(f"give an instance, such as {given.__name__}()")
    if hasattr(given, "predict_proba"):
        raise ValueError("it is fitted to returns, so give a regressor and not a classifier")
    if is_regressor(given):
        parameters = given.get_params() if hasattr(given, "get_params") else vars(given)
        return Code.of(given, parameters)
    if not callable(given) or hasattr(given, "named_parameters"):
        raise ValueError("from Python, give a scikit-learn style regressor, or a function from a fold to a policy")
    if isinstance(given, partial):
        return Code.of(given, (given.func, given.args, given.keywords))
    return Code.of(given)


class ExperimentSettings(TrainSettings):
    """The settings that a walk-forward and a sweep share: those of training, the seeds, and where the runs happen."""

    fit: Annotated[str | None, PlainValidator(_parse_fit)] = Field(
        None,
        description="In Python, your own model to train in place of an agent: a Strategy, a regressor, or a "
        "function that takes a fold and returns a policy.",
    )
    seeds: int = Field(
        1, ge=1, le=1000, description="How many policies each trial trains. Their seeds count upward from `seed`."
    )
    workers: int | None = Field(
        None,
        ge=1,
        description="The number of local worker processes. "
        "If unset, there is one for each GPU, or else one for each core.",
    )
    scheduler: str | None = Field(None, description="The address of a Dask cluster to run on, such as tcp://HOST:8786.")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.init_from:
            raise ValueError("init_from cannot be used here, as that policy may have seen the dates that judge it")
        if self.fit and (self.final or self.network != "mlp"):
            raise ValueError("final and network are for tradesim's own agents, so they cannot go with fit")
        if self.workers and self.scheduler:
            raise ValueError("Give workers for local processes or scheduler for a cluster, not both")
        return self

    def needs_fine_positions(self) -> bool:
        """Return whether to refine the default positions. A user's function is given those that it was written for."""
        is_users_code = isinstance(self.fit, Code) and not is_regressor(self.fit.value)
        return super().needs_fine_positions() and not is_users_code

    @property
    def seed_range(self) -> range:
        """The seeds with which each fold or trial is run."""
        return range(self.seed, self.seed + self.seeds)

    def training(self, changes: Mapping[str, Any] | None = None) -> TrainSettings:
        """Return the settings of one training run of this study, with any `changes`, such as a trial's, applied."""
        overrides = {name: value for name, value in (changes or {}).items() if not name.startswith(FIT_PREFIX)}
        shared = TrainSettings.take(self.plain())
        if overrides and self.fit is None:
            shared = TrainSettings.without_implied(shared)
        if self.feature_fn:  # The study has computed its columns, so a worker needs only its name.
            overrides["feature_fn"] = str(self.feature_fn)
        return TrainSettings.parse(shared, overrides)


class FoldSplit(SplitSettings):
    """A walk-forward's training, validation and test shares of the dates. By default the last half is for tests."""

    validation: float = Field(
        0.1,
        gt=0,
        lt=1,
        description="The share of the dates in each fold's validation period, which chooses its best checkpoint.",
    )
    test: float = Field(
        0.5, gt=0, lt=1, description="The share of the dates, at the end, that is divided into the folds' test periods."
    )


class WalkForwardSettings(ExperimentSettings):
    """The settings of a walk-forward, which trains on each fold's past and joins the folds' test periods."""

    seeds: int = Field(
        4, ge=1, le=1000, description="How many policies each fold trains. Their seeds count upward from `seed`."
    )
    folds: int = Field(
        4, ge=1, description="The number of test periods. Each is traded by a policy that was trained on earlier dates."
    )
    rolling: bool = Field(
        False,
        description="Keep every fold's training period as long as the first one's. "
        "Otherwise each starts at the first bar.",
    )
    split: FoldSplit = FoldSplit()


class Range(Settings):
    """An interval from which a sweep draws a setting's values, evenly or, with `log`, evenly in their logarithms."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log = true")
        return self


class SweepSplit(SplitSettings):
    """A sweep's training, validation and test shares of the dates.

    The validation share is larger than a single run's, since its first half selects checkpoints and its second half
    scores trials.
    """

    validation: float = Field(
        0.3,
        gt=0,
        lt=1,
        description="The share of the dates for validation. "
        "Its first half chooses each run's checkpoint, and its second half scores the trials.",
    )


class SweepSettings(ExperimentSettings):
    """The settings of a sweep, which tries the values in `search` and tests the best combination."""

    trials: int = Field(24, ge=2, description="How many combinations of settings to try.")
    round_trials: int = Field(8, ge=1, description="How many trials are proposed at a time. They can run in parallel.")
    search: dict[str, Range | list[Any]] = Field(
        {}, description="The settings to search, each with a list of choices or a range."
    )
    split: SweepSplit = SweepSplit()

    @field_validator("search", mode="before")
    @classmethod
    def _flatten_search(cls, search: Any) -> Any:
        return dict(_search_spaces(search)) if isinstance(search, Mapping) else search

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        if not self.search:
            raise ValueError(
                "There is nothing to search. Give --config a file with a [search] table, holding lines such as "
                "reward.pnl = [2, 8] or ppo.learning_rate = {low = 1e-4, high = 1e-2, log = true}"
            )
        for name, space in self.search.items():
            if name.startswith(FIT_PREFIX) and self.fit:
                continue
            if name.partition(".")[0] in UNSEARCHABLE:
                raise ValueError(f"{name} cannot be searched: all trials must face the same bars and costs")
            values = (space.low, space.high) if isinstance(space, Range) else space
            for value in values:
                # A value that does not suit the other settings may suit the rest of a trial, so it is tried alone too.
                problem = _why_refused(self.training().plain(), name, value)
                if problem and _why_refused({}, name, value):
                    raise ValueError(f"In search: {problem}")
        return self


def _why_refused(other_settings: dict[str, Any], name: str, value: Any) -> str | None:
    """Return the validation error from adding `name = value` to the other training settings, or None if it is valid."""
    try:
        TrainSettings.parse(other_settings, {name: value})
    except InputError as error:
        return str(error)
    return None


def _search_spaces(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Range | list[Any]]]:
    """Yield each setting in a nested `search` table by its dotted name, with its range or its list of choices."""
    for key, space in table.items():
        name = prefix + key
        if isinstance(space, Mapping) and space.keys() & {"low", "high"}:
            try:
                yield name, Range.parse(space)
            except InputError:
                raise ValueError(
                    f"search.{name} is not a range. It takes the numbers low and high, with low the smaller, and "
                    "log = true only if low is above 0"
                ) from None
        elif isinstance(space, Mapping) and space:
            yield from _search_spaces(space, f"{name}.")
        elif isinstance(space, list | tuple) and space:
            yield name, list(space)
        else:
            raise ValueError(f"search.{name} must be a list of choices, or a range such as {{low = 1, high = 8}}")

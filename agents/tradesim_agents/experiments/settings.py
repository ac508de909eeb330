"""The settings of a walk-forward and of a sweep: those of training, and a few more."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from tradesim.config import Settings
from tradesim.engine.settings import STOPS, ContractSettings
from tradesim.errors import InputError
from tradesim.market.settings import ReadSettings
from tradesim.usercode import Code
from tradesim_agents.training.settings import SplitSettings, TrainSettings

# They say where the runs happen, and alter no result.
PLACEMENT = ("workers", "scheduler")
UNUSED = ("init_from", "checkpoint_seconds", "tensorboard")
# Searching these would pick the kindest market or dates, not the best agent.
UNSEARCHABLE = {
    *ReadSettings.model_fields,
    *ContractSettings.model_fields.keys() - set(STOPS),
    *("cash", "halts", "vouch", "per_symbol", "portfolio", "start", "end", "split", "seed", "device", "final", *UNUSED),
    *("reward_fn", "max_volume_share", "cash_account", "risk_free", "session", "calendar"),
}


PARAMETER = "fit."  # in a search, begins the name of one of the user's own


def is_regressor(fit: Any) -> bool:
    return hasattr(fit, "fit") and hasattr(fit, "predict")


def _fit(given: Any) -> Code | None:
    if given is None or Code.stored(given):
        return Code.stored(given)
    if isinstance(given, type):
        raise ValueError(f"give an instance, such as {given.__name__}()")
    if hasattr(given, "predict_proba"):
        raise ValueError("it is fitted to returns, so give a regressor and not a classifier")
    if is_regressor(given):
        return Code.of(given, getattr(given, "get_params", lambda: vars(given))())
    if not callable(given) or hasattr(given, "named_parameters"):
        raise ValueError("from Python, give a scikit-learn style regressor, or a function from a fold to a policy")
    return Code.of(given, (given.func, given.args, given.keywords) if isinstance(given, partial) else None)


class ExperimentSettings(TrainSettings):
    fit: Annotated[str | None, PlainValidator(_fit)] = Field(
        None, description="From Python: your regressor, or your function of a fold, in place of an agent."
    )
    seeds: int = Field(1, ge=1, le=1000, description="Runs of each kind, with the seeds from `seed` upward.")
    workers: int | None = Field(None, ge=1, description="Local processes; unset, one for each GPU, or else each core.")
    scheduler: str | None = Field(None, description="Run on the Dask cluster at this address: tcp://HOST:8786.")

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        if self.init_from:
            raise ValueError("init_from cannot be used here, as that policy may have seen the dates that judge it")
        if self.fit and (self.final or self.network != "mlp"):
            raise ValueError("final and network are for tradesim's own agents, so they cannot go with fit")
        if self.workers and self.scheduler:
            raise ValueError("Give workers for local processes or scheduler for a cluster, not both")
        return self

    @property
    def seed_range(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def training(self, *changes: Mapping[str, Any]) -> TrainSettings:
        ours = ({name: value for name, value in each.items() if not name.startswith(PARAMETER)} for each in changes)
        return TrainSettings.parse(TrainSettings.take(self.plain()), *ours)


class FoldSplit(SplitSettings):
    validation: float = Field(0.1, gt=0, lt=1, description="Share of the dates that choose each fold's checkpoint.")
    test: float = Field(0.5, gt=0, lt=1, description="Share of the dates, the last, that the folds divide for testing.")


class WalkForwardSettings(ExperimentSettings):
    seeds: int = Field(4, ge=1, le=1000, description="Runs of each fold, with the seeds from `seed` upward.")
    folds: int = Field(4, ge=1, description="Test periods, each traded by a policy trained on its past.")
    rolling: bool = Field(False, description="Keep each training period as long as the first, not growing.")
    split: FoldSplit = FoldSplit()


class Range(Settings):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log = true")
        return self


class SweepSplit(SplitSettings):
    validation: float = Field(
        0.3, gt=0, lt=1, description="Share of the dates: its first half chooses checkpoints, its second scores trials."
    )


class SweepSettings(ExperimentSettings):
    trials: int = Field(24, ge=2, description="Combinations of settings to try.")
    round_trials: int = Field(8, ge=1, description="Trials proposed together, which can then run side by side.")
    search: dict[str, Range | list[Any]] = Field({}, description="For each setting searched, a list or a range.")
    split: SweepSplit = SweepSplit()

    @field_validator("search", mode="before")
    @classmethod
    def _dotted(cls, search: Any) -> Any:
        return dict(_spaces(search)) if isinstance(search, Mapping) else search

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if not self.search:
            raise ValueError(
                "There is nothing to search. Give --config a file with a [search] table, holding lines such as "
                "reward.pnl = [2, 8] or ppo.learning_rate = {low = 1e-4, high = 1e-2, log = true}"
            )
        for name, space in self.search.items():
            if name.startswith(PARAMETER) and self.fit:
                continue
            if name.partition(".")[0] in UNSEARCHABLE:
                raise ValueError(f"{name} cannot be searched: all trials must face the same bars and costs. Fix it")
            for value in (space.low, space.high) if isinstance(space, Range) else space:
                # Whether it suits the other settings can depend on the rest of a trial, so it is checked alone too.
                if (problem := _refusal(self.training().plain(), name, value)) and _refusal({}, name, value):
                    raise ValueError(f"In search: {problem}")
        return self


def _refusal(others: dict[str, Any], name: str, value: Any) -> str | None:
    try:
        TrainSettings.parse(others, {name: value})
    except InputError as error:
        return str(error)
    return None


def _spaces(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Range | list[Any]]]:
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
            yield from _spaces(space, f"{name}.")
        elif isinstance(space, list | tuple) and space:
            yield name, list(space)
        else:
            raise ValueError(f"search.{name} must be a list of choices, or a range such as {{low = 1, high = 8}}")

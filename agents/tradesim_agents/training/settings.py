"""The settings of a training run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from tradesim.config import Date, Settings
from tradesim_agents.learners.settings import LearnerSettings

if TYPE_CHECKING:
    from tradesim.policies import Policy


class SplitSettings(Settings):
    """How the dates are divided into training, validation and test periods."""

    validation: float = Field(0.15, gt=0, lt=1, description="Share of the dates that choose the checkpoint.")
    test: float = Field(0.15, gt=0, lt=1, description="Share of the dates, the last, that are used once at the end.")
    gap_bars: int = Field(10, ge=0, description="Bars left out between two periods.")
    validation_start: Date = Field(None, description="First validation date, in place of the share.")
    test_start: Date = Field(None, description="First test date, in place of the share.")

    @model_validator(mode="after")
    def _check_leaves_training_dates(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("split.validation and split.test must add up to less than 1")
        return self


class TrainSettings(LearnerSettings):
    """All the settings of a training run: those of its market and learner, and how it validates, stops and saves."""

    validations: int = Field(20, ge=1, description="Times that the policy is judged on the validation period.")
    patience: int = Field(
        2_000_000,
        ge=0,
        description="Steps, and at least five validations, to wait for a better policy; 0 is all.",
    )
    average: bool = Field(True, description="Without a forecast and on few bars, keep the mean of the checkpoints.")
    checkpoint_seconds: float = Field(10.0, ge=0, description="Time between checkpoints.")
    tensorboard: bool | None = Field(None, description="Write TensorBoard curves; unset, when it is installed.")
    final: bool = Field(False, description="After the test, fit again on all the bars, and save final.safetensors.")
    split: SplitSettings = SplitSettings()


class RunOptions(Settings):
    """The arguments of `train`, `walk_forward` and `sweep` that are not stored with the run."""

    resume: bool
    overwrite: bool
    progress: bool | None
    on_update: Callable[..., Any] | None = None


def learner_settings_of(policy: "Policy") -> dict[str, Any]:
    """Return the learner and network settings under which training can go on from this policy's weights."""
    settings: dict[str, Any] = {"algo": policy.algo}
    if policy.model.hidden:
        settings["hidden"] = policy.model.hidden
    if policy.model.remembers:
        settings |= {"network": "gru", "ppo.memory": policy.memory_size}
    return settings

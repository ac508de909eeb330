"""Defines the settings of the controllers that tune a learner while it trains."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tradesim.config import Settings, merge

ROLLOUT_ENVS = 32  # a rollout's length counts the transitions of this many envs
MIN_ROLLOUT_STEPS = 256
DEFAULT_ROLLOUT_STEPS = 2048
MAX_ROLLOUT_STEPS = 8192
CONTROLLER_ONLY = ("first_steps", "target")  # the rollout settings that mean nothing once its length is fixed


class RolloutSettings(Settings):
    """Settings of the controller that chooses how many steps are collected before each update."""

    fixed_steps: int | None = Field(
        None,
        ge=MIN_ROLLOUT_STEPS,
        le=MAX_ROLLOUT_STEPS,
        description="Switch the controller off and use this length.",
    )
    first_steps: int | None = Field(
        None,
        ge=MIN_ROLLOUT_STEPS,
        le=DEFAULT_ROLLOUT_STEPS,
        description="The controller's first length; unset, 256, or 2,048 for GRPO, a GRU, a portfolio or init_from.",
    )
    target: float | None = Field(None, gt=0, description="Noise ratio aimed at; unset, from the first five updates.")


class HomeostasisSettings(Settings):
    """The minimum and maximum of a coefficient, such as the entropy bonus's, that is tuned during training.

    A feedback controller raises the coefficient when needed, and otherwise lets it decay to a baseline.
    """

    minimum: float
    maximum: float

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.minimum > self.maximum:
            raise ValueError(f"A controller's minimum ({self.minimum:g}) is above its maximum ({self.maximum:g})")
        return self


class DiversitySettings(HomeostasisSettings):
    """Settings of the reward bonus for rarely taken actions, and of the controller that tunes its weight."""

    mode: Literal["weighted", "lagrangian", "off"] = Field("weighted", description="How the bonus's weight is set.")
    target: float = Field(0.55, ge=0, le=1, description="Diversity under which the weight rises.")
    release: float = Field(0.03, ge=0, description="Rise of the weight for each unit of diversity missing.")
    decay: float = Field(0.95, ge=0, le=1, description="Share of its distance from the baseline that the weight keeps.")
    baseline: float = Field(0.15, ge=0, description="The weight at rest.")
    minimum: float = Field(0.15, ge=0, description="Least weight.")
    maximum: float = Field(0.35, ge=0, description="Greatest weight.")
    dual_rate: float = Field(0.3, gt=0, description="Step size of the Lagrangian multiplier.")


class EntropySettings(HomeostasisSettings):
    """Settings of the controller that tunes the entropy bonus in PPO's and GRPO's loss."""

    adaptive: bool = Field(True, description="Tune PPO's entropy coefficient; otherwise it stays at the baseline.")
    target: float = Field(0.05, ge=0, le=1, description="Entropy, over its maximum, under which the coefficient rises.")
    release: float = Field(0.05, ge=0, description="Rise of the coefficient for each unit of entropy missing.")
    decay: float = Field(0.95, ge=0, le=1, description="Share of its distance from the baseline that it keeps.")
    baseline: float = Field(0.001, ge=0, description="The coefficient at rest.")
    minimum: float = Field(0.0, ge=0, description="Least coefficient.")
    maximum: float = Field(0.01, ge=0, description="Greatest coefficient.")


class KlSettings(Settings):
    """Settings of the KL penalty that holds a policy near the one that it started from."""

    coef: float = Field(0.05, ge=0, description="First weight of the KL penalty to the init_from policy; 0 is off.")
    adaptive: bool = Field(True, description="Tune that weight to hold the target.")
    target: float = Field(0.05, gt=0, description="KL from the init_from policy that is aimed at, in nats.")


class ControlSettings(Settings):
    """The settings of the controllers that tune the rollout length, diversity bonus, entropy bonus and KL penalty."""

    rollout: RolloutSettings = RolloutSettings()
    diversity: DiversitySettings = DiversitySettings()
    entropy: EntropySettings = EntropySettings()
    kl: KlSettings = KlSettings()

    @classmethod
    def overriding(cls, stored: Mapping[str, Any], *changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return a run's stored settings with the `changes` applied.

        If the result fixes the rollout length, the stored `rollout.first_steps` and `rollout.target` are dropped. They
        apply only to an adaptive length, and would otherwise be refused as conflicting with the fixed one.
        """
        merged = merge(stored, *changes)
        rollout = merged.get("rollout")
        if isinstance(rollout, Mapping) and rollout.get("fixed_steps"):
            return merge(stored, {"rollout": dict.fromkeys(CONTROLLER_ONLY)}, *changes)
        return merged

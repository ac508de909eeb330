"""The learners that there are, and their settings. Nothing here loads torch."""

import os
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from tradesim.config import Settings, Several
from tradesim.engine.settings import EnvSettings, RewardSettings
from tradesim.errors import InputError
from tradesim.files import storable
from tradesim.usercode import Code
from tradesim_agents.control.settings import (
    DEFAULT_ROLLOUT_STEPS,
    MAX_ROLLOUT_STEPS,
    MIN_ROLLOUT_STEPS,
    ControlSettings,
)

MIN_ENVS = 32  # and `rollout_steps` counts the transitions of this many
ROLLOUT_BYTES = {"cpu": 2**29, "cuda": 2**33}  # that the default num_envs keeps the longest rollout within
ENV_STEPS = 100 * 64  # that the default num_envs leaves for each env: 100 rollouts of the usual length
REPLAY_BYTES = 2**30
GAMMAS, MAX_GAMMA = {"ppo": 0.9, "dqn": 0.95, "grpo": 0.9}, 0.99


class Algorithm(NamedTuple):
    learner: str  # as module:class, which is loaded when it is used
    supports_continuous: bool = True  # whether it can choose any target, and not only among `positions`
    supports_portfolio: bool = False  # whether it can choose a portfolio's
    keeps_last_weights: bool = False  # whether its last weights are its best
    uses_rewards: bool = True  # whether it learns from rewards
    takes_steps: bool = True  # whether it learns from envs at all


LEARNERS = {
    "ppo": Algorithm("tradesim_agents.learners.ppo:Ppo", supports_portfolio=True),
    "dqn": Algorithm("tradesim_agents.learners.dqn:Dqn", supports_continuous=False),
    "grpo": Algorithm("tradesim_agents.learners.grpo:Grpo"),
    "direct": Algorithm(
        "tradesim_agents.learners.direct.learner:Direct",
        supports_portfolio=True,
        keeps_last_weights=True,
        uses_rewards=False,
    ),
    "forecast": Algorithm(
        "tradesim_agents.learners.rule:Rule", supports_portfolio=True, uses_rewards=False, takes_steps=False
    ),
}


class TrainingReward(RewardSettings):
    # v6 alone can be earned while losing money, by taking small wins and sitting on losers.
    pnl: float = Field(8.0, ge=0, description=RewardSettings.model_fields["pnl"].description)


class ForecastSettings(Settings):
    mode: Literal["auto", "off"] = Field(
        "auto", description="Fit a forecast first, for the learner to observe and start from; off is plain RL."
    )


def _gamma(name: str) -> Any:
    meaning = f"Discount for each bar; unset, {GAMMAS[name]}, or up to {MAX_GAMMA} for a slow forecast."
    return Field(None, ge=0, lt=1, description=meaning)


class PolicyGradientSettings(Settings):
    learning_rate: float = Field(2e-3, gt=0, description="Adam's first step size; it falls linearly to 0.")
    gamma: float | None = _gamma("ppo")
    epochs: int = Field(1, ge=1, description="Passes over each rollout.")
    minibatches: int = Field(
        8, ge=1, le=256, description="Gradient steps in a pass over a rollout of 2,048, or of the fixed length."
    )
    clip: float = Field(0.2, gt=0, description="Clip range of the policy ratio.")
    max_grad_norm: float = Field(0.5, gt=0, description="Gradients are clipped to this norm.")
    target_kl: float = Field(0.02, gt=0, description="An update stops once the policy has moved 1.5 times this far.")
    hold_bias: float = Field(
        2.5, description="Without a forecast, added at first to the logit of keeping the position; then learned."
    )


class PpoSettings(PolicyGradientSettings):
    gae_lambda: float = Field(0.8, ge=0, le=1, description="GAE's λ.")
    value_clip: float = Field(1.0, gt=0, description="Clip range of the value, in standard deviations of reward.")
    value_coef: float = Field(0.5, ge=0, description="Weight of the value loss.")
    memory: int = Field(32, ge=1, le=1024, description="Values in a GRU's memory.")
    prediction_coef: float = Field(20.0, ge=0, description="Weight of a GRU's error in predicting the next return.")


class GrpoSettings(PolicyGradientSettings):
    group: int = Field(8, ge=2, description="Envs that share one market path and start. It must divide num_envs.")


class DqnSettings(Settings):
    learning_rate: float = Field(1e-3, gt=0, description="Adam's first step size; it falls linearly to 0.")
    gamma: float | None = _gamma("dqn")
    n_step: int = Field(3, ge=1, le=64, description="Bars of reward in a target before it bootstraps.")
    batch_size: int | None = Field(None, ge=1, description="Transitions in a gradient step; unset, follows num_envs.")
    replay_ratio: float = Field(2.0, gt=0, description="Transitions learned from for each one gathered.")
    replay_size: int | None = Field(
        None, ge=256, description="Transitions kept, or the longest rollout's if more; unset, 500,000 or 1 GB of them."
    )
    prioritised: bool = Field(False, description="Replay transitions with large TD errors more often.")
    tau: float = Field(0.02, gt=0, le=1, description="How far the target network moves at each gradient step.")
    epsilon: float = Field(0.1, ge=0, le=1, description="Share of time spent exploring, once it has fallen from 1.")
    explore_share: float = Field(0.2, gt=0, le=1, description="Share of the run over which it falls.")
    explore_bars: float = Field(8.0, ge=1, description="Mean bars for which an exploring action is held.")
    hold_bias: float = Field(
        0.1, ge=0, description="The saved policy trades only for a gain above this, in standard deviations of reward."
    )
    weight_decay: float = Field(1.0, ge=0, description="AdamW's decay, which keeps useless features out of Q.")
    max_grad_norm: float = Field(10.0, gt=0, description="Gradients are clipped to this norm.")


class DirectSettings(Settings):
    learning_rate: float = Field(1e-2, gt=0, description="Adam's first step size; it falls linearly to 0.")
    updates: int = Field(200, ge=1, description="Gradient steps that `steps` is shared among.")
    bars: int | None = Field(
        None, ge=2, le=4096, description="Of each window; unset, 32, or four rebalances' up to 256."
    )
    weight_decay: float = Field(3.0, ge=0, description="AdamW's decay, which draws the network back to the forecast.")
    cost_multiple: float = Field(3.0, ge=0, description="Of the costs that a return which was not forecast must pay.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")


def _network(given: Any) -> str:
    if code := Code.stored(given):
        return code
    if hasattr(given, "named_parameters"):
        return Code.of(
            given, (repr(given), type(given).forward.__code__.co_consts, type(given).forward.__code__.co_code)
        )
    if given not in ("mlp", "gru"):
        raise ValueError("choose mlp or gru or, from Python, give a torch module")
    return str(given)


class LearnerSettings(ControlSettings, EnvSettings):
    algo: Literal[*LEARNERS] = Field("ppo", description="The learner.")  # type: ignore[valid-type]
    steps: int = Field(5_000_000, ge=1, description="Env steps to train for.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of everything random.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where envs and networks run.")
    num_envs: int | None = Field(
        None, ge=1, le=2**22, description="Envs in each process; unset, follows steps and the observation's size."
    )
    hidden: Several[int] = Field((64, 64), description="Widths of the hidden layers; for direct, 16 unless set.")
    network: Annotated[str, PlainValidator(_network)] = Field(
        "mlp", description="PPO's: mlp, gru for a memory (with no forecast unless set), or your own torch module."
    )
    init_from: str | None = Field(None, description="Start from this run's policy, held near it by a KL penalty.")
    reward: TrainingReward = TrainingReward()
    forecast: ForecastSettings = ForecastSettings()
    ppo: PpoSettings = PpoSettings()
    grpo: GrpoSettings = GrpoSettings()
    dqn: DqnSettings = DqnSettings()
    direct: DirectSettings = DirectSettings()

    @model_validator(mode="before")
    @classmethod
    def _suits_its_learner(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("network") == "gru":  # a forecast from one bar would hide what a memory is there to find
            given = {"forecast": {"mode": "off"}} | given
        return {"hidden": (16,)} | given | {"action_type": "continuous"} if given.get("algo") == "direct" else given

    @field_validator("init_from", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return storable(os.fspath(value)) if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        if not self.hidden or not 1 <= min(self.hidden) <= max(self.hidden) <= 8192:
            raise ValueError("hidden needs one or more widths from 1 to 8192, such as 64,64")
        if self.portfolio and not LEARNERS[self.algo].supports_portfolio:
            *others, last = (name for name, algorithm in LEARNERS.items() if algorithm.supports_portfolio)
            raise ValueError(
                f"{self.algo.upper()} cannot choose a portfolio's weights. Use algo {', '.join(others)} or {last}"
            )
        if self.network != "mlp" and self.algo != "ppo":
            raise ValueError(f"network = {self.network} is for algo = ppo, not {self.algo}")
        if self.network == "gru" and self.portfolio:
            raise ValueError("A portfolio's network cannot have a memory. Use window, or slower features")
        if self.algo == "direct" and self.sizing == "units":
            raise ValueError("algo = direct learns shares of equity, so it cannot go with sizing = units")
        if self.action_type == "continuous" and not LEARNERS[self.algo].supports_continuous:
            able = " or ".join(name for name, algorithm in LEARNERS.items() if algorithm.supports_continuous)
            raise ValueError(f"{self.algo.upper()} needs discrete actions. Use algo {able} for continuous ones")
        if self.algo == "forecast" and (self.forecast.mode == "off" or self.init_from):
            raise ValueError(
                "algo = forecast fits a forecast anew, so it cannot go with forecast.mode = off or init_from"
            )
        if self.algo == "grpo" and (self.num_envs or MIN_ENVS) % self.grpo.group:
            raise ValueError(
                f"grpo.group ({self.grpo.group}) must divide num_envs ({self.num_envs or f'{MIN_ENVS} where unset'})"
            )
        if self.no_trade_band >= self.largest_position:
            raise ValueError("no_trade_band is as large as the largest of positions, so no order would ever be placed")
        if self.reward_fn and not LEARNERS[self.algo].uses_rewards:
            able = ", ".join(name for name, algorithm in LEARNERS.items() if algorithm.uses_rewards)
            raise ValueError(f"algo = {self.algo} learns from no reward, so it cannot use reward_fn. Use {able}")
        if not (any(self.reward.plain().values()) or self.reward_fn):
            raise ValueError("Every reward weight is 0, so there is nothing to learn")
        return self

    @property
    def learner(self) -> str:
        return LEARNERS[self.algo].learner if self.network == "mlp" else "tradesim_agents.learners.encoded:Encoded"

    def parallel_legs(self, symbols: int) -> int:
        """That it would step at once, given a GPU. A learner without envs has nothing that a GPU would speed up."""
        wanted = self.num_envs * (symbols if self.portfolio else 1) if self.num_envs else self.steps // ENV_STEPS
        return wanted * LEARNERS[self.algo].takes_steps

    def resolved(
        self,
        device: str,
        observation_size: int,
        ranks: int = 1,
        horizon: int = 1,
        legs: int = 1,
        has_parent: bool = False,
    ) -> Self:
        """With what follows from the step budget, the observation and the forecast's horizon filled in. Each of a
        portfolio's `legs` takes a step, and is observed, as an env is."""
        observation_size *= 1 + self.portfolio
        if (self.num_envs or 0) > max(self.steps, MIN_ENVS):
            raise InputError(
                f"num_envs = {self.num_envs:,} is more than steps = {self.steps:,}, so no env would take a second "
                "step. Lower num_envs or leave it unset, or raise steps."
            )
        fitting = min(self.steps // (ENV_STEPS * ranks), ROLLOUT_BYTES[device] // rollout_bytes(observation_size))
        envs = self.num_envs or -(min(max(fitting // 32 * 32, MIN_ENVS), 65_536 if device == "cuda" else 2048) // -legs)
        # A short rollout would cut GRPO's returns and a GRU's gradients, and might hold no rebalance. A parent is past
        # the rough first steps that it suits.
        long = self.algo == "grpo" or self.network == "gru" or self.portfolio or has_parent
        first_steps = DEFAULT_ROLLOUT_STEPS if long else MIN_ROLLOUT_STEPS
        sizes = {
            "rollout.first_steps": self.rollout.first_steps or (None if self.rollout.fixed_steps else first_steps),
            "num_envs": envs,
            "dqn.batch_size": self.dqn.batch_size or max(4 * envs, 256),
            "dqn.replay_size": self.dqn.replay_size or min(max(REPLAY_BYTES // (8 * observation_size), 256), 500_000),
        }
        slow = min(round(1 - 1 / horizon, 3), MAX_GAMMA)
        return self.parse({f"{name}.gamma": max(least, slow) for name, least in GAMMAS.items()}, self.plain(), sizes)


def rollout_bytes(observation_size: int) -> int:
    """Of one env's observations in the longest rollout."""
    return 4 * observation_size * (MAX_ROLLOUT_STEPS // MIN_ENVS + 1)

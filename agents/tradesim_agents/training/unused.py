"""Finds settings that would have no effect, before new work begins. Stored work resumes whatever it was given."""

from collections.abc import Collection, Mapping
from typing import Any

from tradesim.errors import InputError, notify
from tradesim_agents.control.settings import CONTROLLER_ONLY
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.training.settings import TrainSettings

# A run's config.toml has these filled in for every learner.
FILLED_IN = ("ppo.gamma", "dqn.gamma", "grpo.gamma", "dqn.batch_size", "dqn.replay_size")
OF_AGENTS = (
    "algo",
    "steps",
    "hidden",
    "num_envs",
    "rollout",
    "diversity",
    "entropy",
    "kl",
    *LEARNERS.keys() - {"forecast"},
)


def check_unused(settings: TrainSettings, search: Mapping[str, Any] | None = None, has_fit: bool = False) -> None:
    """Check what was set, and what is in a sweep's `search`.

    Settings that contradict each other are refused. Others get a notice, since one file may serve several learners.
    """
    search = search or {}
    changed = [
        name
        for name, field in TrainSettings.leaves()
        if name in search or (name not in FILLED_IN and settings.lookup(name) != field.default)
    ]
    for name in CONTROLLER_ONLY:
        if {"rollout.fixed_steps", f"rollout.{name}"} <= set(changed):
            raise InputError(
                f"rollout.fixed_steps switches the controller off, so rollout.{name} would do nothing. "
                "Give only one of them."
            )
    if has_fit:
        _note(changed, OF_AGENTS, "fit replaces tradesim's own agent")
        return

    algos = search.get("algo", [settings.algo])
    _note(changed, LEARNERS.keys() - {"forecast", *algos}, f"algo is {' or '.join(algos)}")
    if "gru" not in search.get("network", [settings.network]):
        _note(changed, ("ppo.memory", "ppo.prediction_coef"), "network is not gru")

    diversity, entropy = settings.diversity, settings.entropy
    clamps = {"diversity": diversity.mode == "weighted", "entropy": entropy.adaptive}
    for name in clamps:
        group = settings.lookup(name)
        if clamps[name] and not group.minimum <= group.baseline <= group.maximum:
            notify(
                f"{name}.baseline = {group.baseline:g} is never reached, because the controller stays between "
                f"{name}.minimum ({group.minimum:g}) and {name}.maximum ({group.maximum:g})."
            )


def _note(changed: list[str], unused: Collection[str], reason: str) -> None:
    """`unused` has names of settings, and of groups of them."""
    if names := [name for name in changed if name in unused or name.partition(".")[0] in unused]:
        notify(f"Since {reason}, these settings have no effect: {', '.join(names)}.")

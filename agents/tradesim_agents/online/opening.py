"""Starts a registry from a run, or opens one to go on with, and settles the settings."""

from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.config import merge, read_toml
from tradesim.engine.settings import EnvSettings, MarketSettings
from tradesim.errors import InputError
from tradesim.market.feature_names import TREND_FEATURES
from tradesim.market.periods import Period
from tradesim.policies.policy import FIXED_SETTINGS, Policy
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.deployment.router import Router
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store.registry import Registry
from tradesim_agents.training.settings import TrainSettings, learner_settings_of

# Of a run's settings, these suit its own bars and step budget only.
_NOT_INHERITED = (*EnvSettings.model_fields, "steps", "seed", "num_envs", "device", "init_from", "tensorboard", "final")


def settle(registry: Registry, state: LoopState | None, policy: Policy | None, given: dict[str, Any]) -> OnlineSettings:
    """A new registry takes its market from the policy. An old one remembers its own, which cannot change."""
    if state is None:
        if policy is None:
            raise InputError("Give --policy RUN, the run folder to start from.")
        settings = OnlineSettings.parse(policy.default_settings(given), given).resolved(policy.layout.bar_ns)
        policy.check_fits(settings)
    else:
        before, settings = (
            OnlineSettings.parse(state.settings, *more).resolved(state.bar_ns) for more in ([], [given])
        )
        # Until it has taken a bar, a first attempt's costs need not bind the next.
        market = (name for name, _ in MarketSettings.leaves() if name != "vouch")
        for name in (*market, "start") if state.symbols else FIXED_SETTINGS:
            if (old := before.lookup(name)) != (asked := settings.lookup(name)):
                raise InputError(
                    f"{registry.folder} trades with {name} = {old}, so it cannot go on with {asked}. "
                    "Leave the setting out, or choose a new --registry."
                )
        if policy is not None and not registry.holds(policy):
            raise InputError(
                f"{registry.folder} was started from another policy. Leave --policy out to go on with it, "
                "bring this one in with `tradesim registry promote RUN`, or choose a new --registry."
            )
    if settings.portfolio and not settings.frozen:
        raise InputError(
            "A portfolio's policy cannot be explored, retrained or rolled out yet. Give --frozen to paper-trade it."
        )
    if not settings.frozen and (not state.training if state else policy and policy.uses_onnx):
        raise InputError("An ONNX policy, or one with your own network, cannot be retrained. Give --frozen.")
    if settings.custom_reward:
        raise InputError("Paper trading cannot take a reward_fn. Leave it out: a policy needs none to trade.")
    if settings.reward_fn and not settings.frozen:
        raise InputError(
            f"The policy learned from reward_fn = {settings.reward_fn}, which retraining cannot use. Give --frozen, "
            "or --set reward_fn=none to retrain on the weighted terms alone."
        )
    Period.from_settings(settings)
    return settings


def create(registry: Registry, policy: Policy, run: Path, settings: OnlineSettings) -> LoopState:
    about = about_run(run)
    training = {name: value for name, value in about["settings"].items() if name not in _NOT_INHERITED}
    training = merge(training, learner_settings_of(policy)) if not policy.uses_onnx else {}
    if training:  # or else it cannot be retrained
        training.setdefault("forecast", {"mode": "auto" if policy.layout.forecast else "off"})
    training.get("dqn", {}).pop("batch_size", None)
    TrainSettings.parse(training)
    layout = policy.layout
    state = LoopState(settings.lasting(), training, list(layout.names), layout.bar_ns, layout.version, settings.frozen)
    with registry.transaction(state):
        version = registry.add(policy, None, about_run(run))
        Router(registry, state, settings).place(version, 1.0, "It is the policy that the loop was given.", "start")
    return state


def about_run(run: Path) -> dict[str, Any]:
    """What a run folder says of itself. A lone policy file says nothing, unless it is a run's final fit."""
    folder = run.parent if run.name == runs.FINAL and (run.parent / runs.POLICY).exists() else run
    manifest = runs.read_manifest(folder) if folder.is_dir() else {}
    return {
        "origin": "run",
        "source": str(run.absolute()),
        **{name: manifest.get(name) for name in ("data", "splits", "versions")},
        "settings": read_toml(folder / runs.CONFIG) if (folder / runs.CONFIG).is_file() else {},
    }


def check_joins(policy: Policy, state: LoopState) -> None:
    """The sleeves share one set of features and actions. Only the trends, which training adds by itself, may differ."""
    settings = OnlineSettings.parse(state.settings)
    pairs = {name: (getattr(policy.settings, name), getattr(settings, name)) for name in FIXED_SETTINGS}
    given, needed = (
        [name for name in each if name not in TREND_FEATURES] for each in (policy.layout.names, state.features)
    )
    pairs["features"] = (given, needed)
    pairs["features_version"] = (policy.layout.version, state.features_version)
    if settings.slow_timeframe:
        pairs["bar length in ns"] = (policy.layout.bar_ns, state.bar_ns)
    cure = "Train it alike, or give it a registry of its own."
    if unshared := sorted(set(given) ^ set(needed)):
        raise InputError(f"This policy and the registry's differ in the features {', '.join(unshared)}. {cure}")
    for name, (its, theirs) in pairs.items():
        if its != theirs:
            raise InputError(f"This policy has {name} = {its}, and the registry's have {theirs}. {cure}")

"""Sets up paper trading: resolves its settings, and starts its registry, the store of policy versions.

It also checks that a policy added later has the same features and actions as those already stored.
"""

from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.config import merge, read_toml
from tradesim.engine import EnvSettings, MarketSettings
from tradesim.errors import InputError
from tradesim.market import DAY_NS, Layout, Period, is_added_by_training
from tradesim.policies import FIXED_SETTINGS, Policy, StrategyPlaceholder
from tradesim.strategies import Strategy, code_of, require_feature_fn
from tradesim.validation import ReferenceSettings
from tradesim_agents.online.deployment.canary import PRODUCTION_CAP, Deployment
from tradesim_agents.online.registry import Registry
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.types import Role
from tradesim_agents.run_folder import check_same_settings
from tradesim_agents.training.settings import TrainSettings, learner_settings_of

# Of a run's settings, these suit only its own bars and its own budget of steps.
_NOT_INHERITED = (
    *EnvSettings.model_fields,
    *ReferenceSettings.model_fields,
    "steps",
    "seed",
    "num_envs",
    "device",
    "init_from",
    "tensorboard",
    "final",
)
_ACCOUNT_KINDS = {True: "a portfolio", False: "each symbol in an account of its own"}  # by the `portfolio` setting


def resolve_start(
    registry: Registry, strategy: Strategy | None, policy: Policy | None, given: dict[str, Any]
) -> tuple[LoopState | None, Policy | None, OnlineSettings]:
    """Return a registry's saved state, the policy to start from, and the settings to trade under.

    A new registry has no state, and gets a placeholder as the policy of a strategy.
    """
    state = registry.read_state()
    if state is not None:
        check_same_strategy(registry, strategy, OnlineSettings.parse(state.settings, given))
    elif strategy is not None:
        policy = placeholder_for(strategy, given)
    return state, policy, resolve_settings(registry, state, policy, given)


def resolve_settings(
    registry: Registry, state: LoopState | None, policy: Policy | None, given: dict[str, Any]
) -> OnlineSettings:
    """Return the settings to trade under, with the user's `given` overrides, and refuse any that cannot work.

    A new registry (`state` is None) takes its market settings, such as fees and sizing, from the policy. An existing
    registry keeps the market settings that it has stored.
    """
    if state is not None:
        settings = _resumed_settings(registry, state, policy, given)
        can_retrain = bool(state.training)
    elif policy is not None:
        settings = OnlineSettings.parse(policy.default_settings(given), given).resolved(policy.layout.bar_ns)
        policy.check_fits(settings)
        can_retrain = _can_retrain(policy)
    else:
        raise InputError("Give --policy RUN, the run folder to start from.")

    if settings.feature_fn:
        require_feature_fn(settings.feature_fn)
    if not settings.frozen and not can_retrain:
        raise InputError("A strategy, an ONNX policy or one with your own network cannot be retrained. Give --frozen.")
    if settings.custom_reward:
        raise InputError("Paper trading cannot take a reward_fn. Leave it out: a policy needs none to trade.")
    if settings.reward_fn and not settings.frozen:
        raise InputError(
            f"The policy learned from reward_fn = {settings.reward_fn}, which retraining cannot use. Give --frozen, "
            "or --set reward_fn=none to retrain on the weighted terms alone."
        )
    Period.from_settings(settings)  # refuses bad dates before anything is written
    return settings


def _resumed_settings(
    registry: Registry, state: LoopState, policy: Policy | None, given: dict[str, Any]
) -> OnlineSettings:
    """Return an existing registry's stored settings, with the user's `given` overrides.

    Raise an `InputError` if they change the market settings, such as fees, or if `policy` is not in the registry.
    """
    stored = OnlineSettings.parse(state.settings).resolved(state.bar_ns)
    asked = OnlineSettings.parse(state.settings, given).resolved(state.bar_ns)
    if state.symbols:
        fixed = [*(name for name, _ in MarketSettings.leaves() if name != "vouch"), "start"]
    else:  # it has taken no bar, so a first attempt's costs need not bind the next
        fixed = list(FIXED_SETTINGS)
    if stored.feature_fn and "code" in (asked.vouch or ()):
        fixed = [name for name in fixed if name != "feature_fn"]
    check_same_settings(registry.folder, stored, asked, fixed, "Leave the setting out, or choose a new --registry.")
    if asked.side_delay != stored.side_delay:
        slots = state.accounts.policies
        for version in slots["version"][slots["role"] != Role.VACANT].tolist():
            registry.load(version).check_side_delay(asked)
    if policy is not None and not registry.contains(policy):
        raise InputError(
            f"{registry.folder} was started from another policy. Leave --policy out to go on with it, "
            "bring this one in with `tradesim registry promote RUN`, or choose a new --registry."
        )
    return asked


def _can_retrain(policy: Policy) -> bool:
    return not policy.uses_onnx and not isinstance(policy.model, StrategyPlaceholder)


def placeholder_for(strategy: Strategy, given: dict[str, Any]) -> Policy:
    """Return the policy that a new registry stores for a strategy. The first bars will correct its bar length."""
    market = OnlineSettings.parse(given).market()
    layout = Layout((), market.window, market.slow_timeframe, DAY_NS, portfolio=market.portfolio)
    return Policy(StrategyPlaceholder(str(code_of(strategy))), layout, market, StrategyPlaceholder.kind)


def check_same_strategy(registry: Registry, strategy: Strategy | None, settings: OnlineSettings) -> None:
    """Raise `InputError` unless `strategy` is the one that the registry was started from, or both are None."""
    first = registry.versions()[0]
    stored = first["source"] if first["origin"] == StrategyPlaceholder.kind else None
    if stored and strategy is None:
        raise InputError(
            f"{registry.folder} trades the strategy {stored}, and code is never stored. "
            "Give it again, with --policy FILE.py:NAME."
        )
    if strategy is not None and stored is None:
        raise InputError(f"{registry.folder} trades a trained policy. Give the strategy a new --registry.")
    if strategy is not None and code_of(strategy) != stored and "code" not in (settings.vouch or ()):
        raise InputError(
            f"{registry.folder} was started with the strategy {stored}, and {code_of(strategy)} is other code. "
            "Give it a new --registry or, if it decides alike, add --vouch code."
        )


def start_registry(registry: Registry, policy: Policy, run: Path | None, settings: OnlineSettings) -> LoopState:
    """Add the policy from the folder `run` to a new registry as its production policy, and return the initial state.

    A strategy's placeholder has no `run`.
    """
    if run is None:
        assert isinstance(policy.model, StrategyPlaceholder)
        about: dict[str, Any] = {"origin": policy.model.kind, "source": policy.model.code, "settings": {}}
        about |= dict.fromkeys(("data", "splits", "versions"))
    else:
        about = describe_run(run)
    state = LoopState(
        settings=settings.remembered(),
        training=_training_settings(policy, about["settings"]),
        features=list(policy.layout.names),
        bar_ns=policy.layout.bar_ns,
        features_version=policy.layout.version,
        frozen=settings.frozen,
    )
    with registry.transaction(state):
        version = registry.add(policy, None, about)
        deployment = Deployment(registry, state, settings)
        deployment.deploy(version, PRODUCTION_CAP, "It is the policy that the loop was given.", event="start")
    return state


def _training_settings(policy: Policy, run_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the training settings that retraining inherits from the starting policy, or {} if it cannot learn."""
    if not _can_retrain(policy):
        return {}
    names = TrainSettings.model_fields.keys() - _NOT_INHERITED  # A study also has settings of its own, such as `folds`.
    inherited = {name: value for name, value in run_settings.items() if name in names}
    training = merge(inherited, learner_settings_of(policy))
    training.setdefault("forecast", {"mode": "auto" if policy.layout.forecast else "off"})
    training.get("dqn", {}).pop("batch_size", None)  # it follows the number of envs
    TrainSettings.parse(training, {name: getattr(policy.settings, name) for name in FIXED_SETTINGS})
    return training


def describe_run(run: Path) -> dict[str, Any]:
    """Return the data, splits, package versions and settings of a training run, to store with its policy in a registry.

    If `run` is a policy file rather than a run folder, those entries are empty, unless the file is a run's final fit.
    """
    is_final_fit = run.name == runs.FINAL and (run.parent / runs.POLICY).exists()
    folder = run.parent if is_final_fit else run
    manifest = runs.read_manifest(folder) if folder.is_dir() else {}
    winner = folder / runs.BEST_SETTINGS  # A sweep's final policy was trained with these.
    config = winner if winner.is_file() else folder / runs.CONFIG
    return {
        "origin": "run",
        "source": str(run.absolute()),
        **{name: manifest.get(name) for name in ("data", "splits", "versions")},
        "settings": read_toml(config) if config.is_file() else {},
    }


def check_compatible(policy: Policy, state: LoopState) -> None:
    """Raise `InputError` if a policy's features or actions differ from those of the policies stored for paper trading.

    Only the features that training adds by itself, such as `trend_256`, may differ.
    """
    cure = "Train it alike, or give it a registry of its own."
    settings = OnlineSettings.parse(state.settings)
    if policy.settings.portfolio != settings.portfolio:
        its_kind, shared_kind = (_ACCOUNT_KINDS[each.portfolio] for each in (policy.settings, settings))
        raise InputError(f"This policy trades {its_kind}, and the registry's trade {shared_kind}. {cure}")

    # The settings come before the features, since a setting such as `slow_timeframe` brings features of its own.
    pairs = {name: (getattr(policy.settings, name), getattr(settings, name)) for name in FIXED_SETTINGS}
    del pairs["features"]
    pairs["features_version"] = (policy.layout.version, state.features_version)
    if settings.slow_timeframe:
        pairs["bar length in ns"] = (policy.layout.bar_ns, state.bar_ns)
    for name, (its_value, shared_value) in pairs.items():
        if its_value != shared_value:
            raise InputError(f"This policy has {name} = {its_value}, and the registry's have {shared_value}. {cure}")

    its_features = [name for name in policy.layout.names if not is_added_by_training(name)]
    shared_features = [name for name in state.features if not is_added_by_training(name)]
    unshared = sorted(set(its_features) ^ set(shared_features))
    if unshared:
        raise InputError(f"This policy and the registry's differ in the features {', '.join(unshared)}. {cure}")
    if its_features != shared_features:
        raise InputError(
            f"This policy has features = {its_features}, and the registry's have {shared_features}. {cure}"
        )

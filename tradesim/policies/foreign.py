"""Other libraries' models as functions from an observation to an action. None of those libraries is imported here."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError
from tradesim.policies.imported import action_of


def is_agent(model: Any) -> bool:
    """As Stable-Baselines3 makes them."""
    return hasattr(type(model), "predict") and hasattr(model, "action_space")


def as_function(model: Any, settings: MarketSettings) -> Callable[[np.ndarray], Any] | None:
    """For a Stable-Baselines3 model, a torch module or any other callable."""
    if is_agent(model):
        return _predicting(model)
    if hasattr(model, "named_parameters"):
        return _forwarding(model, settings)
    if hasattr(model, "predict") and not callable(model):
        raise InputError(
            f"A {type(model).__name__} forecasts, and chooses no actions. Give it unfitted to "
            "tradesim_agents.walk_forward(fit=...), which trades its forecast."
        )
    return model if callable(model) else None


def _predicting(model: Any) -> Callable[[np.ndarray], Any]:
    normaliser, state = getattr(model, "get_vec_normalize_env", lambda: None)(), None

    def decide(observation: np.ndarray) -> Any:
        nonlocal state
        seen = normaliser.normalize_obs(observation) if normaliser else observation
        action, state = model.predict(seen, state, deterministic=True)
        return action

    return decide


def _forwarding(module: Any, settings: MarketSettings) -> Callable[[np.ndarray], Any]:
    torch, like = sys.modules["torch"], next(module.parameters(), None)
    module, like = copy.deepcopy(module).eval(), None if like is None else like.new_zeros(0).detach()

    def decide(observation: np.ndarray) -> Any:
        with torch.no_grad():
            batch = torch.from_numpy(observation)[None]
            return action_of(module(batch if like is None else batch.to(like)).cpu().numpy(), settings)

    return decide

"""`Trading-v0` or `Portfolio-v0` as a Stable-Baselines3 `VecEnv`, which is not Gymnasium's vector interface."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from tradesim.envs.vector import PortfolioVectorEnv, TradingVectorEnv
from tradesim.errors import InputError, notify
from tradesim.market.panel import Source

__all__ = ["TradingVecEnv"]


class TradingVecEnv(VecEnv):
    """Takes what `gymnasium.make_vec` does, and `portfolio=True`. `VecMonitor` adds episode statistics."""

    def __init__(self, num_envs: int = 1, bars: Source = None, **settings: Any) -> None:
        if not settings.pop("copy", True):
            notify("copy=False is ignored: Stable-Baselines3 keeps each observation while it takes the next step.")
        if "autoreset_mode" in settings or settings.get("output") == "torch":
            raise InputError("Stable-Baselines3 fixes autoreset_mode and output. Leave them out.")
        kind = PortfolioVectorEnv if settings.get("portfolio") else TradingVectorEnv
        self._envs = kind(num_envs, bars, autoreset_mode=AutoresetMode.SAME_STEP, **settings)
        super().__init__(self._envs.num_envs, self._envs.single_observation_space, self._envs.single_action_space)

    def reset(self) -> np.ndarray:
        options, self._options = self._options, [{} for _ in self._options]
        if not all(_same(option, options[0]) for option in options):
            raise InputError("These envs are one batch, so they take the same options. Give set_options one dict.")
        observations, info = self._envs.reset(seed=self._seeds[0], options=options[0])
        self.reset_infos = [_opening_info(info, env) for env in range(self.num_envs)]
        self._reset_seeds()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, info = self._envs.step(self._actions)
        done, final = terminated | truncated, info["final_info"]
        # Stable-Baselines3 expects an ended episode's last `info`, beside the next episode's first observation.
        columns = {
            name: np.where(done, final[name].T, info[name].T).T for name in final if not name.startswith("_")
        } | {"TimeLimit.truncated": truncated}
        rows = zip(*(column.tolist() if column.ndim == 1 else column for column in columns.values()), strict=True)
        infos = [dict(zip(columns, row, strict=True)) for row in rows]
        for env in np.flatnonzero(done).tolist():
            infos[env]["terminal_observation"] = info["final_obs"][env]
            self.reset_infos[env] = _opening_info(info, env)
        return observations, rewards.astype(np.float32), done, infos

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        name = f"single_{attr_name}" if attr_name in ("observation_space", "action_space") else attr_name
        return [getattr(self._envs, name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._require_all(indices)
        setattr(self._envs, attr_name, value)

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **keywords: Any) -> list[Any]:
        self._require_all(indices)
        return list(self._envs.call(method_name, *arguments, **keywords))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _require_all(self, indices: Any) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise ValueError("These envs are one batch, so a change applies to all of them. Leave `indices` out.")


def _opening_info(info: dict[str, Any], env: int) -> dict[str, Any]:
    """Return the `info` of an env whose episode has just begun, as a single env's `reset` gives it."""
    return {"equity": info["equity"][env].item(), "position": info["position"][env].copy(), "shortfall": 0.0}


def _same(options: dict[str, Any], others: dict[str, Any]) -> bool:
    return options.keys() == others.keys() and all(np.array_equal(options[name], others[name]) for name in options)

"""`tradesim/Trading-v0` as a native vector env: one kernel launch steps every market."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from tradesim.engine import devices
from tradesim.engine import tables as t
from tradesim.engine.batch import Batch
from tradesim.engine.episodes import KEEP, RESTART, RESTART_STAGGERED
from tradesim.envs import common
from tradesim.envs.arrays import Arrays, Views
from tradesim.errors import InputError
from tradesim.market.pool import Source

_MODES = {
    AutoresetMode.NEXT_STEP: t.NEXT_STEP,
    AutoresetMode.SAME_STEP: t.SAME_STEP,
    AutoresetMode.DISABLED: t.NO_AUTORESET,
}


class TradingVectorEnv(VectorEnv):
    def __init__(
        self,
        num_envs: int = 1,
        bars: Source | common.Episodes = None,
        *,
        device: str = "auto",
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        copy: bool = True,
        output: str = "numpy",
        first_env: int = 0,
        **settings: Any,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError(f"Bad setting num_envs = {num_envs!r}: it must be a whole number, 1 or more.")
        if output not in ("numpy", "torch"):
            raise InputError(f"Bad setting output = {output!r}: choose numpy or torch.")
        mode = _parse_mode(autoreset_mode)
        self.device, self.device_reason = devices.choose(device, needs_torch=output == "torch")
        simulation, spans = common.prepare(bars, settings)

        self.num_envs, self.metadata = int(num_envs), {"autoreset_mode": mode, "render_modes": []}
        self.observation_names = common.observation_names(simulation)
        self.single_observation_space = common.observation_space(simulation)
        self.single_action_space = common.action_space(simulation.settings)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._observation_space: gymnasium.Space | None = None

        kind = Arrays
        if output == "torch":
            from tradesim.envs.tensors import Tensors

            kind = Tensors
        self.batch = Batch(simulation, spans, self.num_envs, _MODES[mode], kind.open_device(self.device))
        self._arrays = kind(self.batch, copy, with_final=mode == AutoresetMode.SAME_STEP)
        self._first_env, self._started = first_env, False

    @property
    def observation_space(self) -> gymnasium.Space:
        """Made on first use: for a million envs its bounds outweigh the envs themselves."""
        if self._observation_space is None:
            self._observation_space = batch_space(self.single_observation_space, self.num_envs)
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: gymnasium.Space) -> None:
        self._observation_space = space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Options: `reset_mask` picks the envs; `stagger` cuts these episodes at random, so envs fall out of step."""
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"Bad seed {seed!r}: give one whole number, 0 or more. Each env derives its own from it.")
        options = options or {}
        chosen = self._chosen(options.get("reset_mask"))
        self.batch.check()
        super().reset(seed=None if seed is None else int(seed))
        if seed is not None or not self._started:
            self.batch.seed(int(self.np_random.integers(2**63)) if seed is None else seed, self._first_env, chosen)
        self._started = True
        self.batch.reset(np.where(chosen, RESTART_STAGGERED if options.get("stagger") else RESTART, KEEP))
        views = self._arrays.read()
        return views.observation, self._info(views)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if not self._started:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self._arrays.write_actions(actions)
        self.batch.step()
        views = self._arrays.read()
        info = self._info(views)
        info["shortfall"], info["_shortfall"] = views.shortfall, views.terminated
        if views.final_observation is not None:
            done = views.done
            final = {"equity": views.final_equity, "_equity": done, "position": views.final_position, "_position": done}
            info |= {"final_obs": views.final_observation, "_final_obs": done, "final_info": final, "_final_info": done}
        return views.observation, views.reward, views.terminated, views.truncated, info

    def set_reward(self, **weights: float) -> None:
        """Change reward weights, such as `pnl=4`, from the next step on."""
        common.set_reward(self.batch, weights)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "batch"):
            self.batch.check()

    def _info(self, views: Views) -> dict[str, Any]:
        return {"equity": views.equity, "_equity": views.every, "position": views.position, "_position": views.every}

    def _chosen(self, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(self.num_envs, bool)
        mask = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask must hold {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
        if not self._started and not mask.all():
            raise gymnasium.error.ResetNeeded("Reset every env once before using reset_mask.")
        return mask


def _parse_mode(given: AutoresetMode | str) -> AutoresetMode:
    for mode in AutoresetMode:
        if given == mode or str(given).replace("_", "").lower() == mode.value.lower():
            return mode
    raise InputError(f"Bad setting autoreset_mode = {given!r}: choose NextStep, SameStep or Disabled.")

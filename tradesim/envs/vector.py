"""`tradesim/Trading-v0` and `tradesim/Portfolio-v0` as native vector envs: one kernel launch steps every market."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pydantic import Field

from tradesim import memory
from tradesim.config import Settings
from tradesim.engine import devices
from tradesim.engine.batch import Batch
from tradesim.engine.buffers import Autoreset, Request
from tradesim.engine.settings import EnvSettings
from tradesim.envs import common
from tradesim.envs.arrays import Arrays
from tradesim.errors import InputError
from tradesim.market.panel import Source

MAX_LEGS = 2**23  # envs × symbols, of a portfolio


class _Options(Settings):
    num_envs: int = Field(ge=1)
    copy_outputs: bool = Field(alias="copy")  # a pydantic model has a method of that name
    first_env: int = Field(ge=0)


class TradingVectorEnv(VectorEnv):
    _portfolio = False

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
        max_episode_steps: int | None = None,
        **settings: Any,
    ) -> None:
        options = _Options.parse({"num_envs": num_envs, "copy": copy, "first_env": first_env})
        num_envs, copy, first_env = options.num_envs, options.copy_outputs, options.first_env
        if output not in ("numpy", "torch"):
            raise InputError(f"Bad setting output = {output!r}: choose numpy or torch.")
        mode = _parse_mode(autoreset_mode)
        if max_episode_steps not in (None, -1):  # Gymnasium's time limit, which can only cut an episode shorter
            limits = (settings, {"episode_bars": max_episode_steps})
            settings["episode_bars"] = min(
                EnvSettings.parse({"portfolio": self._portfolio}, limit).episode_bars for limit in limits
            )
        simulation, spans = common.prepare(bars, settings, self._portfolio)
        self.symbols = simulation.panel.symbols
        if simulation.settings.portfolio and num_envs * len(self.symbols) > MAX_LEGS:
            raise InputError(
                f"{num_envs:,} envs × {len(self.symbols):,} symbols is past the limit of {MAX_LEGS:,} legs. "
                f"Use num_envs = {MAX_LEGS // len(self.symbols):,} or fewer."
            )

        legs = num_envs * math.prod(simulation.symbols_shape)
        self.device, self.device_reason = devices.choose(device, output == "torch", legs)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode, "render_modes": []}
        self.autoreset_mode = mode
        self.observation_names = common.observation_names(simulation)
        self.single_observation_space = common.observation_space(simulation)
        self.single_action_space = common.action_space(simulation)
        self._observation_space: gymnasium.Space | None = None

        kind = Arrays
        if output == "torch":
            from tradesim.envs.tensors import Tensors

            kind = Tensors
        size = self.num_envs * Batch.bytes_per_env(simulation)
        with memory.memory_limit(size, f"num_envs = {self.num_envs:,}", "Use fewer envs, or a smaller window."):
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self.batch = Batch(simulation, spans, self.num_envs, Autoreset[mode.name], kind.open_device(self.device))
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

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """`seed` is one for the batch, or one for each env.

        Options: `reset_mask` picks the envs; `stagger` cuts these episodes at random, so envs fall out of step.
        """
        options = common.check_options(options, ("reset_mask", "stagger"))
        chosen = self._chosen(options.get("reset_mask"))
        listed = isinstance(seed, list | tuple) or np.ndim(seed) == 1
        seeds = list(seed) if listed else [seed]
        if len(seeds) != (self.num_envs if listed else 1) or not all(map(_is_seed, seeds)):
            raise InputError(f"Bad seed {seed!r:.80}: give a whole number, 0 or more, or a list of one for each env.")
        self.batch.check()
        super().reset(seed=None if seeds[0] is None else int(seeds[0]))
        if not self._started and None in seeds:
            self.batch.seed(int(self.np_random.integers(2**63)), self._first_env)
        if (given := np.array([env_seed is not None for env_seed in seeds])).any():
            self.batch.seed([env_seed or 0 for env_seed in seeds] if listed else seed, self._first_env, chosen & given)
        self._started = True
        request = Request.RESTART_STAGGERED if options.get("stagger") else Request.RESTART
        self.batch.reset(np.where(chosen, request, Request.KEEP))
        views = self._arrays.read()
        return views.observation, _masked(views.every, equity=views.equity, position=views.position)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        if not self._started:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self._arrays.write_actions(actions)
        self.batch.step()
        views = self._arrays.read()
        of_step = {"shortfall": views.shortfall}
        if views.leg_reward is not None:
            of_step["leg_reward"] = views.leg_reward
        info = _masked(views.every, equity=views.equity, position=views.position, **of_step)
        info["_shortfall"] = views.terminated  # it is 0 for the others
        if views.final_observation is not None:
            final = _masked(views.done, equity=views.final_equity, position=views.final_position, **of_step)
            info |= _masked(views.done, final_obs=views.final_observation, final_info=final)
        return views.observation, views.reward, views.terminated, views.truncated, info

    def set_reward(self, **weights: float) -> None:
        """Change reward weights, such as `pnl=4`, from the next step on."""
        common.set_reward(self.batch, weights)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """As on Gymnasium's own vector envs, a result for each env. A method is called once, for the whole batch."""
        if name in ("reset", "step", "close"):
            raise InputError(f"Call {name} on the vector env itself.")
        attribute = getattr(self, f"single_{name}" if name in ("observation_space", "action_space") else name)
        return (attribute(*arguments, **keywords) if callable(attribute) else attribute,) * self.num_envs

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def render(self) -> None:
        """Nothing, as for any env without a render mode. Some trainers call it at every step."""

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "batch"):
            self.batch.check()

    def _chosen(self, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(self.num_envs, bool)
        mask = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask must hold {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
        if not self._started and not mask.all():
            raise gymnasium.error.ResetNeeded("Reset every env once before using reset_mask.")
        return mask


class PortfolioVectorEnv(TradingVectorEnv):
    """Each env is one account over all of `symbols`."""

    _portfolio = True


def _masked(mask: Any, **entries: Any) -> dict[str, Any]:
    """Return `info` entries as Gymnasium lays them out: `_name` says which envs have a `name`."""
    return entries | {f"_{name}": mask for name in entries}


def _is_seed(seed: Any) -> bool:
    return seed is None or (isinstance(seed, int | np.integer) and not isinstance(seed, bool) and bool(seed >= 0))


def _parse_mode(given: AutoresetMode | str) -> AutoresetMode:
    for mode in AutoresetMode:
        if given == mode or str(given).replace("_", "").lower() == mode.value.lower():
            return mode
    raise InputError(f"Bad setting autoreset_mode = {given!r}: choose NextStep, SameStep or Disabled.")

"""`tradesim/Trading-v0` and `tradesim/Portfolio-v0` as Gymnasium vector envs, in which one kernel steps every env."""

import itertools
import math
from collections.abc import Callable
from functools import partial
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
from tradesim.engine.device_trial import Trial
from tradesim.engine.reward_settings import RewardSettings
from tradesim.engine.settings import EnvSettings
from tradesim.envs import spaces
from tradesim.envs.arrays import NumpyAdapter
from tradesim.envs.episodes import Episodes, prepare_episodes
from tradesim.envs.options import check_reset_options, parse_autoreset_mode, parse_seeds
from tradesim.errors import InputError
from tradesim.market.panel import Source

MAX_LEGS = 2**23  # envs × symbols, in a portfolio
MAX_TRIAL_LEGS = 2**18  # in a trial of the devices. Beyond this, the time of a step only grows in proportion
TRIAL_STEPS = 4  # that are timed together
NO_TIME_LIMIT = (None, -1)  # the values of `max_episode_steps` by which Gymnasium asks for none


class _Options(Settings):
    """The vector env's constructor arguments `num_envs`, `copy` and `first_env`, as a model that validates them."""

    num_envs: int = Field(ge=1)
    copy_outputs: bool = Field(alias="copy")  # a pydantic model has a method named `copy`
    first_env: int = Field(ge=0)


class TradingVectorEnv(VectorEnv):
    """A Gymnasium vector env on the CPU or a GPU, in which each env trades one symbol in each episode.

    Make it with `gymnasium.make_vec("tradesim/Trading-v0", ...)`, after importing tradesim.

    Args:
        num_envs: How many envs to step at once.
        bars: A file, a folder, a glob or a DataFrame. The default is the sample of five US stocks.
        device: "cpu", "cuda", or "auto" to take a GPU if it steps this batch faster.
        autoreset_mode: When a finished env restarts. It is any of Gymnasium's three modes.
        copy: Whether each step returns new arrays. If not, it overwrites those that the last step returned.
        output: "numpy" for arrays, or "torch" for tensors on the envs' device.
        first_env: The index of this batch's first env, where one large batch is split over processes.
        max_episode_steps: The most bars in an episode.
        **settings: Costs, trading rules, features and dates, such as `fee_bps=2` or `end="2010-12-31"`.

    Attributes:
        symbols: The names of the symbols in the bars.
        observation_names: The name of each value in an observation.

    Example:
        >>> envs = gymnasium.make_vec("tradesim/Trading-v0", num_envs=64, fee_bps=2)
        >>> observations, info = envs.reset(seed=0)
        >>> observations, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> rewards.shape
        (64,)
    """

    _is_portfolio = False

    def __init__(
        self,
        num_envs: int = 1,
        bars: Source | Episodes = None,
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
        adapter_class = _adapter_class(output)
        self.num_envs = options.num_envs
        self.autoreset_mode = parse_autoreset_mode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode, "render_modes": []}
        if max_episode_steps not in NO_TIME_LIMIT:
            time_limit = self._episode_bars({"episode_bars": max_episode_steps})
            settings["episode_bars"] = min(self._episode_bars(settings), time_limit)

        simulation, spans = prepare_episodes(bars, settings, self._is_portfolio)
        self.symbols = simulation.panel.symbols
        self.observation_names = spaces.observation_names(simulation)
        self.single_observation_space = spaces.observation_space(simulation)
        self.single_action_space = spaces.action_space(simulation)
        self._observation_space: gymnasium.Space | None = None

        legs = self.num_envs * math.prod(simulation.symbols_shape)
        if simulation.symbols_shape and legs > MAX_LEGS:
            raise InputError(
                f"{self.num_envs:,} envs × {len(self.symbols):,} symbols is past the limit of {MAX_LEGS:,} legs. "
                f"Use num_envs = {MAX_LEGS // len(self.symbols):,} or fewer."
            )
        trial_envs = math.ceil(self.num_envs * min(MAX_TRIAL_LEGS / legs, 1))
        results = {"output": output, "copy": options.copy_outputs}
        trial = Trial(simulation, results, partial(_prepare_steps, Episodes(simulation, spans), trial_envs, results))
        self.device, self.device_reason = devices.select_device(device, output == "torch", legs, trial)

        size = self.num_envs * Batch.bytes_per_env(simulation)
        autoreset = Autoreset[self.autoreset_mode.name]
        with memory.memory_limit(size, f"num_envs = {self.num_envs:,}", "Use fewer envs, or a smaller window."):
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self.batch = Batch(simulation, spans, self.num_envs, autoreset, adapter_class.open_device(self.device))
        self._adapter = adapter_class(self.batch, options.copy_outputs, with_final=autoreset == Autoreset.SAME_STEP)
        self._first_env = options.first_env
        self._started = False

    def _episode_bars(self, settings: dict[str, Any]) -> int:
        """Validate the env's keyword settings, and return the episode length in bars that they give or default to."""
        return EnvSettings.parse({"portfolio": self._is_portfolio}, settings).episode_bars

    @property
    def observation_space(self) -> gymnasium.Space:
        """Return the space of the whole batch's observations.

        It is built on first use, because for a million envs its bounds take more memory than the envs themselves.
        """
        if self._observation_space is None:
            self._observation_space = batch_space(self.single_observation_space, self.num_envs)
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: gymnasium.Space) -> None:
        self._observation_space = space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """Start new episodes with no positions, and return every env's observation and `info`.

        `seed` is one number for the batch, or a list with one for each env. The option `reset_mask` picks the envs to
        restart. The option `stagger` cuts these episodes to random lengths, so that the envs do not all end together.
        """
        options = check_reset_options(options, ("reset_mask", "stagger"))
        restarting = self._parse_reset_mask(options.get("reset_mask"))
        seeds = parse_seeds(seed, self.num_envs)
        self.batch.check()
        self._seed(seeds, restarting)
        self._started = True

        request = Request.RESTART_STAGGERED if options.get("stagger") else Request.RESTART
        self.batch.reset(np.where(restarting, request, Request.KEEP))
        results = self._adapter.read()
        return results.observation, _with_masks(results.all_envs, equity=results.equity, position=results.position)

    def _parse_reset_mask(self, mask: Any) -> np.ndarray:
        """Return which envs a reset restarts, as a NumPy array of booleans. Without a mask, that is all of them."""
        if mask is None:
            return np.ones(self.num_envs, bool)
        mask = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask must hold {self.num_envs} booleans, not {mask.dtype} of shape {mask.shape}.")
        if not self._started and not mask.all():
            raise gymnasium.error.ResetNeeded("Reset every env once before using reset_mask.")
        return mask

    def _seed(self, seeds: int | list[int | None] | None, restarting: np.ndarray) -> None:
        """Seed the restarting envs that are given a seed. At the first reset, seed the others at random."""
        seed_list = seeds if isinstance(seeds, list) else [seeds]
        super().reset(seed=seed_list[0])
        if not self._started and None in seed_list:
            self.batch.seed(int(self.np_random.integers(2**63)), self._first_env)
        if isinstance(seeds, list):
            has_seed = np.array([seed is not None for seed in seeds])
            self.batch.seed([seed or 0 for seed in seeds], self._first_env, restarting & has_seed)
        elif seeds is not None:
            self.batch.seed(seeds, self._first_env, restarting)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        """Trade each env to the target position that its action gives, at the next bar's open.

        Return batched (observation, reward, terminated, truncated, info) as of that bar's close.
        """
        if not self._started:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        self._adapter.write_actions(actions)
        self.batch.step()
        results = self._adapter.read()

        # These describe the step just taken, even in an env that has already begun its next episode.
        step_info = {"shortfall": results.shortfall}
        if results.leg_reward is not None:
            step_info["leg_reward"] = results.leg_reward
        info = _with_masks(results.all_envs, equity=results.equity, position=results.position, **step_info)
        info["_shortfall"] = results.terminated  # the shortfall is 0 in every other env
        if results.final_observation is not None:
            final = _with_masks(results.done, equity=results.final_equity, position=results.final_position, **step_info)
            info |= _with_masks(results.done, final_obs=results.final_observation, final_info=final)
        return results.observation, results.reward, results.terminated, results.truncated, info

    def set_reward(self, **weights: float) -> None:
        """Change the weights of reward terms, such as `pnl=4`, from the next step on. Others keep their values."""
        self.batch.set_reward(RewardSettings.parse(self.batch.settings.reward.plain(), weights))

    def call(self, name: str, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        """Call the named method, or read the named attribute, and return the result repeated for each env.

        This mirrors `call` on Gymnasium's own vector envs, but a method runs only once, for the whole batch.
        """
        if name in ("reset", "step", "close"):
            raise InputError(f"{name} cannot be reached through call. Call {name} on the vector env itself.")
        if name in ("observation_space", "action_space"):
            name = f"single_{name}"
        attribute = getattr(self, name)
        result = attribute(*arguments, **keywords) if callable(attribute) else attribute
        return (result,) * self.num_envs

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return the named attribute repeated for each env, as Gymnasium's own vector envs do."""
        return self.call(name)

    def render(self) -> None:
        """Do nothing, since these envs have no render mode. Some trainers call this at every step."""

    def close_extras(self, **kwargs: Any) -> None:
        """Wait for the steps still running on a GPU as the env closes, and raise any error that they met."""
        if hasattr(self, "batch"):  # the constructor may have failed before making it
            self.batch.check()


class PortfolioVectorEnv(TradingVectorEnv):
    """A Gymnasium vector env in which each env trades all the symbols from one account, by a weight for each.

    Make it with `gymnasium.make_vec("tradesim/Portfolio-v0", ...)`. It has the arguments and methods of
    `TradingVectorEnv`. Observations have the shape (envs, symbols, values), and actions (envs, symbols).
    """

    _is_portfolio = True


def _prepare_steps(episodes: Episodes, num_envs: int, results: dict[str, Any], device: str) -> Callable[[], int]:
    """Return a function that takes a few random steps in new envs on this device, and returns how many it took.

    `results` has the envs' `output` and `copy`, since handing the results out can take longer than the step.
    """
    envs = TradingVectorEnv(num_envs, episodes, device=device, **results)
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    samples = [envs.action_space.sample() for _ in range(2)]
    if results["output"] == "torch":  # a policy's actions would be on the device already
        samples = [observations.new_tensor(sample) for sample in samples]
    actions = itertools.cycle(samples)

    def take_steps() -> int:
        for _ in range(TRIAL_STEPS):
            envs.step(next(actions))
        envs.batch.check()  # which waits for a GPU
        return TRIAL_STEPS * num_envs

    return take_steps


def _adapter_class(output: str) -> type[NumpyAdapter]:
    """Return the class that hands results out as "numpy" arrays or "torch" tensors. Only the second loads torch."""
    if output == "numpy":
        return NumpyAdapter
    if output == "torch":
        from tradesim.envs.tensors import TorchAdapter

        return TorchAdapter
    raise InputError(f"Bad setting output = {output!r}: choose numpy or torch.")


def _with_masks(mask: Any, **entries: Any) -> dict[str, Any]:
    """Return `info` entries as Gymnasium lays them out: beside each `name`, `_name` says which envs have it."""
    return entries | {f"_{name}": mask for name in entries}

"""`tradesim/Trading-v0` or `tradesim/Portfolio-v0` as one env: a batch of one, on the CPU."""

from typing import Any

import gymnasium
import numpy as np

from tradesim.engine.batch import Batch
from tradesim.engine.buffers import Autoreset, Flag, LegValue, Moment, Request, Value
from tradesim.engine.cpu import Cpu
from tradesim.envs import common
from tradesim.errors import InputError
from tradesim.market.panel import Source


class TradingEnv(gymnasium.Env):
    _portfolio = False

    def __init__(self, bars: Source = None, *, device: str = "auto", **settings: Any) -> None:
        if device not in ("auto", "cpu"):
            raise InputError(f"device is {device}, but a single env runs on the CPU. Use gymnasium.make_vec for cuda.")
        simulation, spans = common.prepare(bars, settings, self._portfolio)
        self.symbols = simulation.panel.symbols
        self.observation_space = common.observation_space(simulation)
        self.observation_names = common.observation_names(simulation)
        self.action_space = common.action_space(simulation)
        self._batch, self._started = Batch(simulation, spans, 1, Autoreset.DISABLED, Cpu()), False
        self._take_views()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._take_views()  # a copy of a view would not follow the batch

    def _take_views(self) -> None:
        out = self._batch.out
        self._observation = out.observations[Moment.CURRENT, 0]
        self._values, self._flags = out.values[:, 0], out.flags[:, 0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        stagger = common.check_options(options, ("stagger",)).get("stagger")
        if isinstance(seed, bool):
            raise InputError(f"Bad seed {seed}: give a whole number, 0 or more.")
        super().reset(seed=seed)
        if seed is not None or not self._started:
            self._batch.seed(int(self.np_random.integers(2**63)) if seed is None else seed)
        self._started = True
        self._batch.reset(Request.RESTART_STAGGERED if stagger else Request.RESTART)
        info = {"equity": float(self._values[Value.EQUITY]), "position": 0.0, "shortfall": 0.0}
        return self._observation.copy(), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self._started:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        try:
            if isinstance(action, str):
                raise TypeError
            self._batch.actions[:] = action
        except (TypeError, ValueError):
            raise InputError(f"Bad action {action!r}. {self._batch.settings.action_rule}") from None
        self._batch.step()
        values, flags = self._values.tolist(), self._flags.tolist()
        info = {
            "equity": values[Value.EQUITY],
            "position": values[Value.POSITION],
            "shortfall": values[Value.SHORTFALL],
        }
        return self._observation.copy(), values[Value.REWARD], flags[Flag.TERMINATED], flags[Flag.TRUNCATED], info

    def render(self) -> None:
        """Nothing, as for any env without a render mode. Some trainers call it at every step."""

    def set_reward(self, **weights: float) -> None:
        """Change reward weights, such as `pnl=4`, from the next step on."""
        common.set_reward(self._batch, weights)


class PortfolioEnv(TradingEnv):
    """One account over all of `symbols`."""

    _portfolio = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observation, info = super().reset(seed=seed, options=options)
        return observation, info | {"position": np.zeros(len(self.symbols))}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if np.shape(action) != self.action_space.shape:
            raise InputError(f"The action must be {len(self.symbols):,} weights, not of shape {np.shape(action)}.")
        observation, reward, terminated, truncated, info = super().step(action)
        legs = self._batch.out.legs[:, 0].copy()
        info |= {"position": legs[LegValue.WEIGHT], "leg_reward": legs[LegValue.REWARD]}
        return observation, reward, terminated, truncated, info

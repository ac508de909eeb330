"""What a `fit` function is given."""

from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium
import pandas as pd

from tradesim.config import merge
from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError
from tradesim.market.periods import Period, stamp

Part = Literal["train", "validation"]


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold's past. It holds no test bar."""

    seed: int
    params: dict[str, Any]  # a sweep's values of `fit.NAME`, by NAME
    _bars: pd.DataFrame = field(repr=False)
    _periods: dict[str, Period] = field(repr=False)
    _market: MarketSettings = field(repr=False)

    @property
    def train(self) -> pd.DataFrame:
        """As `load_bars` gives them."""
        return self._within("train")

    @property
    def validation(self) -> pd.DataFrame:
        return self._within("validation")

    def make_vec(self, num_envs: int = 1, part: Part = "train", *, sb3: bool = False, **settings: Any) -> Any:
        """A Gymnasium vector env over these bars, with the experiment's market; with `sb3`, a Stable-Baselines3 one."""
        if not sb3:
            return gymnasium.make_vec(self._id, num_envs, **self._options(part, settings))
        from tradesim.envs.sb3 import TradingVecEnv

        return TradingVecEnv(num_envs, **self._options(part, settings))

    def make(self, part: Part = "train", **settings: Any) -> gymnasium.Env:
        """One env."""
        return gymnasium.make(self._id, **self._options(part, settings))

    @property
    def _id(self) -> str:
        return f"tradesim/{'Portfolio' if self._market.portfolio else 'Trading'}-v0"

    def _options(self, part: Part, settings: dict[str, Any]) -> dict[str, Any]:
        if part not in self._periods:
            raise InputError(f"A fold has bars to train on and for validation, and no {part!r}.")
        if fixed := settings.keys() & {"features", "window", "slow_timeframe", "positions", "action_type", "portfolio"}:
            raise InputError(f"Give {min(fixed)} to walk_forward or sweep, so that the policy is tested as it trained.")
        period = self._periods[part]
        dates = {"start": stamp(period.start).isoformat(), "device": "cpu"}
        return merge(self._market.plain(), dates, settings) | {"bars": between(self._bars, Period(end=period.end))}

    def _within(self, part: Part) -> pd.DataFrame:
        return between(self._bars, self._periods[part])


def between(bars: pd.DataFrame, period: Period) -> pd.DataFrame:
    times = bars["timestamp"].array.asi8
    kept = bars[(period.start <= times) & (times <= period.end)].reset_index(drop=True)
    return kept.assign(symbol=kept["symbol"].cat.remove_unused_categories())

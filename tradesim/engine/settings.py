"""The settings that describe a market and an episode in it."""

import math
from types import FunctionType
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from tradesim.config import Date, Several
from tradesim.engine.conflicts import refuse_conflicts
from tradesim.engine.contract_settings import STOPS, ContractSettings
from tradesim.engine.limit_settings import LimitSettings
from tradesim.engine.reward_settings import RewardSettings
from tradesim.errors import InputError, suggest
from tradesim.market.feature_names import (
    AVAILABLE_FEATURES,
    DRAWDOWN_FEATURES,
    RISK_FEATURE,
    USER_PREFIX,
    source_of,
    unsmoothed,
)
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.schedule_settings import Schedule
from tradesim.market.settings import RISK_FREE, ReadSettings, Trading
from tradesim.usercode import Code

VOUCHABLE = (
    *("targets", "bounce", "opens", "stale", "splits", "stops", "rebates", "memory"),
    *("interest", "last-bar", "limits", "delistings", "ticks", "overlap", "code", "side-delay"),
)
BPS = 1e-4  # one basis point
MAX_RATE = 1.0  # a yearly rate this high must have been given as a percentage by mistake
DEFAULT_CAP = 10.0  # the cap on leverage under `vol_target`, unless `max_leverage` sets one
MAX_SHARES = 3.0  # the most that a trained policy puts in one symbol, in equal shares of the portfolio
NEUTRAL_BOUND = 0.25  # With `max_net` or `max_beta` at or below this, a trained policy aims for an exposure of 0.
MAX_REBALANCE_BARS = 2**31 - 1
_DAY_NS = 86_400 * 10**9
_TRUE_WORDS = ("true", "1", "yes", "y", "on", "t")  # as pydantic reads a bool


def _parse_reward_fn(given: Any) -> Code | None:
    """Return the `reward_fn` setting as a `Code` object, given a function or the name and hash saved for one."""
    if given is None or Code.stored(given):
        return Code.stored(given)
    if not isinstance(getattr(given, "py_func", given), FunctionType):
        raise ValueError("give a plain function of one step or, on the command line, file.py:name")
    return Code.of(given)


def _parse_feature_fn(given: Any) -> Code | None:
    """Return the `feature_fn` setting as a `Code` object, given a function or the name and hash saved for one."""
    if given is None or Code.stored(given):
        return Code.stored(given)
    if not callable(given):
        raise ValueError("give a function of the bars or, on the command line, file.py:name")
    return Code.of(given)


class MarketSettings(LimitSettings, HoursSettings, ContractSettings):
    """Everything that defines a market: its costs, sizing, limits, episodes, reward and observation."""

    cash: float = Field(10_000.0, gt=0, description="The starting cash of each symbol's account, or of the portfolio.")
    positions: Several[float] = Field(
        (-1.0, 0.0, 1.0),
        description="The target positions that an agent chooses from. The default is fully short, flat and fully long. "
        "When training with `impact_bps`, it is the same range in steps of 0.1.",
    )
    sizing: Literal["equity", "units"] = Field(
        "equity", description="Whether a target position is a multiple of the account's equity, or a number of units."
    )
    action_type: Literal["discrete", "continuous"] = Field(
        "discrete",
        description="Whether an action picks one of positions (discrete), or any target from the least to the "
        "greatest of them (continuous).",
    )
    no_trade_band: float = Field(
        0.0, ge=0, description="Place no order if the target changes by this much or less, unless it changes to 0."
    )
    vol_target: float | None = Field(
        None,
        gt=0,
        le=5,
        description="Size positions by risk, so that a target of 1 has this yearly volatility: 0.15 is 15% of equity.",
    )
    max_leverage: float | None = Field(
        None,
        gt=0,
        description="The most that a position may be worth, as a multiple of equity, even after prices move. "
        "If unset, it is 10 under vol_target.",
    )
    portfolio: bool = Field(False, description="Trade all the symbols from one account, with a weight for each.")
    rebalance: int | str = Field(
        1,
        description="How often a portfolio trades: a number of bars, a period such as 1d, 2w or "
        "3mo, or month-end, quarter-end or year-end.",
    )
    max_gross: float = Field(
        1.0,
        gt=0,
        description="The most that a portfolio's long and short weights may add up to. "
        "Larger weights are all scaled down.",
    )
    long_only: bool = Field(False, description="Hold no short positions in a portfolio. A negative weight becomes 0.")
    max_drawdown: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Close all positions and end the episode when equity falls this fraction below its peak.",
    )
    flat_overnight: bool = Field(False, description="Close every position at the session's last close.")
    limit_bps: float | None = Field(
        None,
        ge=0,
        lt=10_000,
        description="Use limit orders, placed this many basis points better than the decision's close. "
        "Each lasts for one bar.",
    )
    max_volume_share: float | None = Field(
        None, gt=0, le=1, description="The largest fraction of a bar's volume that an order can fill."
    )
    cash_account: bool = Field(
        False, description="Never borrow. The account cannot sell short, or buy more than its cash pays for."
    )
    risk_free: float | str | None = Field(
        None,
        description="The yearly interest that cash earns, as a fraction (0.04 is 4%), or the "
        "name of a column that holds it.",
    )
    halts: bool = Field(
        True, description="Treat a bar with no volume and no change of price as a trading halt, in which nothing fills."
    )
    vouch: Several[str] | None = Field(
        None,
        description="Switch off some of the verdict's checks, because you know that your data is sound. "
        f"Give the names of columns, or any of {', '.join(VOUCHABLE)}.",
    )
    per_symbol: dict[str, dict[str, float]] = Field(
        {}, description="Costs, contract settings, stops and bounds on the weight that differ for particular symbols."
    )
    episode_bars: int = Field(
        512, ge=1, le=2**31, description="The length of an episode in bars, after which the env restarts."
    )
    random_start: bool = Field(
        True, description="Start each episode at a random bar. Otherwise it starts at the first bar that can be traded."
    )
    loss_aversion: float = Field(
        1.5, gt=0, description="How many times as much a losing trade counts as an equal winning one, in the v6 reward."
    )
    reward: RewardSettings = RewardSettings()
    reward_fn: Annotated[str | None, PlainValidator(_parse_reward_fn)] = Field(
        None,
        description="Your own function that scores a step. Its result is added to the reward. "
        "On the command line, write file.py:name.",
    )
    features: Several[str] | None = Field(
        None,
        description="The names of the features that the agent observes. "
        "If unset, it gets the default ones and all your feature_* columns.",
    )
    feature_fn: Annotated[str | None, PlainValidator(_parse_feature_fn)] = Field(
        None,
        description="Your function that computes more features from the bars, and is checked for look-ahead. "
        "On the command line, give it as file.py:name.",
    )
    window: int = Field(1, ge=1, le=1024, description="How many of the latest bars' features an observation holds.")
    slow_timeframe: str | None = Field(
        None, description="Also observe the features of longer bars of this length, such as 1d."
    )

    @model_validator(mode="before")
    @classmethod
    def _add_implied_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add the settings that others imply: a cash account has no shorts, and a portfolio has continuous actions."""
        is_portfolio = str(given.get("portfolio")).lower() in _TRUE_WORDS
        if str(given.get("cash_account")).lower() in _TRUE_WORDS:
            no_shorts = {"long_only": True} if is_portfolio else {"positions": (0, 1)}
            given = no_shorts | given
        return given | {"action_type": "continuous"} if is_portfolio else given

    @field_validator("risk_free")
    @classmethod
    def _rate_or_column(cls, given: float | str | None) -> float | str | None:
        """Return `risk_free` as a yearly fraction if it is a number or a percentage, or else as a column's name."""
        text = str(given)
        try:
            rate = float(text.removesuffix("%"))
        except ValueError:
            return given and text.removeprefix("column:")
        if text.endswith("%"):
            rate /= 100
        if not abs(rate) < MAX_RATE:
            raise ValueError("give it as a fraction: 0.05 is 5% a year")
        return rate

    @field_validator("rebalance", mode="before")
    @classmethod
    def _bars_or_period(cls, given: Any) -> Any:
        """Parse the `rebalance` setting, which is either a whole number of bars or the name of a calendar schedule."""
        if str(given).isdecimal() and 1 <= int(given) <= MAX_REBALANCE_BARS:
            return int(given)
        Schedule.parse(str(given))
        return given

    @field_validator("per_symbol", mode="before")
    @classmethod
    def _numbers_are_not_switches(cls, given: Any) -> Any:
        """Refuse true or false where a per-symbol setting takes a number, since it would be read as 1 or 0."""
        contracts = given if isinstance(given, dict) else {}
        for symbol, contract in contracts.items():
            if not isinstance(contract, dict):
                continue
            for name, value in contract.items():
                if name == "long_only":
                    raise ValueError(f"To forbid shorts in one symbol, give per_symbol.{symbol}.min_weight = 0")
                if isinstance(value, bool) and name != "futures":
                    raise ValueError(f"Bad setting per_symbol.{symbol}.{name} = {value}: it takes a number")
        return given

    @field_validator("positions", "features")
    @classmethod
    def _distinct(cls, values: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        if values is not None and len(set(values)) < len(values):
            raise ValueError("each may appear only once")
        return values

    @field_validator("features")
    @classmethod
    def _known_features(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Refuse a list of features that has an unknown name, or has only the account's drawdown features."""
        if names is None:
            return None
        if set(names) <= set(DRAWDOWN_FEATURES):
            raise ValueError("name at least one feature of the market")
        for name in names:
            if name != source_of(name) and source_of(name) in DRAWDOWN_FEATURES:
                raise ValueError(f"there is no feature {name!r}, since a portfolio's symbols share one drawdown")
        for name in (source_of(name) for name in names if name != RISK_FEATURE):
            if name not in AVAILABLE_FEATURES and not unsmoothed(name).startswith(USER_PREFIX):
                choices = f" Choose from {', '.join(AVAILABLE_FEATURES)} and feature_*."
                raise ValueError(f"there is no feature {name!r}.{suggest(name, AVAILABLE_FEATURES) or choices}")
        return names

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuse settings that contradict each other."""
        refuse_conflicts(self)
        return self

    def contracts(self) -> list[ContractSettings]:
        """Return the shared contract settings, and then those of each symbol that has its own."""
        return [self, *map(self.contract, self.per_symbol)]

    def contract(self, symbol: str) -> ContractSettings:
        """Return a symbol's costs and contract terms: the shared ones, overridden by its entry in `per_symbol`."""
        if symbol not in self.per_symbol:
            return self
        try:
            return ContractSettings.parse(ContractSettings.take(self.plain()), self.per_symbol[symbol])
        except InputError as error:
            raise InputError(
                f"In per_symbol.{symbol}, which takes only costs and contract settings, and bounds on a weight: {error}"
            ) from None

    @property
    def custom_reward(self) -> Code | None:
        """The user's `reward_fn`, or None if it is unset or was loaded from a file, which saves only its name."""
        return self.reward_fn if isinstance(self.reward_fn, Code) and self.reward_fn.value else None

    @property
    def has_impact(self) -> bool:
        """Whether any symbol's orders pay market impact, so that a large order costs more per unit than a small one."""
        return any(contract.impact_bps for contract in self.contracts())

    @property
    def largest_position(self) -> float:
        """The largest absolute value among the allowed target `positions`."""
        return max(map(abs, self.positions))

    @property
    def target_range(self) -> tuple[float, float]:
        """The lowest and highest target position that a policy network may output.

        For a portfolio, these are multiples of one symbol's equal-weight allocation.
        """
        if self.portfolio:
            return 0.0 if self.long_only else -MAX_SHARES, MAX_SHARES
        return min(self.positions), max(self.positions)

    @property
    def weight_range(self) -> tuple[float, float]:
        """The lowest and highest target for one symbol of a portfolio.

        These are weights within the position limits or, under `vol_target`, multiples of an equal share of the risk.
        """
        highest = MAX_SHARES if self.vol_target else self.max_gross
        if self.max_weight and not (self.vol_target or self.portfolio_vol):  # They scale a target before it is cut.
            own_limits = [contract.get("max_weight", 0.0) for contract in self.per_symbol.values()]
            highest = min(highest, max([self.max_weight, *own_limits]))
        return 0.0 if self.long_only else -highest, highest

    def weight_bounds(self, contract: ContractSettings) -> tuple[float, float]:
        """Return the lowest and the highest weight that a portfolio may have in a symbol with these settings."""
        highest = min(math.inf if contract.max_weight is None else contract.max_weight, self.leverage_cap)
        lowest = 0.0 if self.long_only else -highest
        return lowest if contract.min_weight is None else max(lowest, contract.min_weight), highest

    @property
    def has_limits(self) -> bool:
        """Whether a portfolio's weights must be worked out together, and not just cut one by one and to `max_gross`."""
        limits = (self.portfolio_vol, self.max_net, self.max_beta, self.max_turnover, self.universe, self.universe_top)
        floors = [self.min_weight or 0.0, *(contract.get("min_weight", 0.0) for contract in self.per_symbol.values())]
        return any(limit is not None for limit in limits) or max(floors) > 0

    def is_neutral(self, limit: Literal["max_net", "max_beta"]) -> bool:
        """Return whether this limit is so tight that a trained policy aims to have none of the exposure."""
        bound = getattr(self, limit)
        return bound is not None and bound <= NEUTRAL_BOUND and not self.long_only

    def rebalance_bars(self, bar_ns: int) -> int:
        """Return the number of bars of this length between rebalances. For a calendar schedule it is approximate."""
        if isinstance(self.rebalance, int):
            return self.rebalance
        return max(Schedule.parse(self.rebalance).trading_days * _DAY_NS // bar_ns, 1)

    @property
    def rate_column(self) -> str:
        """The name of the column that the risk-free rate is read from, or "" if the rate is given as a number."""
        if self.risk_free is None:
            return RISK_FREE
        return self.risk_free if isinstance(self.risk_free, str) else ""

    @property
    def sized_by_risk(self) -> bool:
        """Whether `vol_target` sizes positions by their volatility."""
        return self.vol_target is not None

    @property
    def leverage_cap(self) -> float:
        """The most that a position may be worth, as a multiple of equity. It is infinite if there is no cap."""
        return self.max_leverage or (DEFAULT_CAP if self.vol_target else math.inf)

    @property
    def position_scale(self) -> float:
        """The factor that scales target positions in the observation, so that the largest has a size of 1."""
        return 1 / self.largest_position

    @property
    def action_rule(self) -> str:
        """A sentence that says which actions are valid, for error messages."""
        if self.portfolio:
            return "An action is a finite weight for each symbol, or NaN to keep what is held."
        if self.action_type == "continuous":
            return f"An action is a target from {min(self.positions):g} to {max(self.positions):g}."
        return f"An action is a whole number from 0 to {len(self.positions) - 1}: an index into {self.positions}."

    def without_exits(self) -> Self:
        """Return these settings with every stop, take-profit and drawdown limit switched off."""
        return self._without((*STOPS, "max_drawdown"))

    def unhedged(self) -> Self:
        """Return these settings without the limits that keep a portfolio from being fully long, or fully flat."""
        return self._without(("max_net", "max_beta", "max_turnover", "min_weight"))

    def _without(self, names: tuple[str, ...]) -> Self:
        """Return a copy in which the named settings are unset, for every symbol."""
        per_symbol = {
            symbol: {name: value for name, value in contract.items() if name not in names}
            for symbol, contract in self.per_symbol.items()
        }
        return self.model_copy(update={**dict.fromkeys(names), "per_symbol": per_symbol})

    def market(self) -> "MarketSettings":
        """Return a plain `MarketSettings` copy, without the fields that a subclass adds, such as the dates to trade."""
        return MarketSettings.parse(MarketSettings.take(self.plain()))


class EnvSettings(MarketSettings, ReadSettings):
    """A market's settings, with how to read its bars and which dates to trade."""

    start: Date = Field(
        None,
        description="The first date to trade, in the bars' own time zone. "
        "Earlier bars are still used to compute features.",
    )
    end: Date = Field(None, description="The last date to trade, which is included.")

    def trading(self) -> Trading:
        """Return the trading settings that the bar reader needs, to judge which faults in the data would matter.

        They are the start and end dates, the name of the risk-free rate's column, and whether the user has switched off
        the check for stock splits.
        """
        return Trading(self.start, self.end, self.rate_column, "splits" in (self.vouch or ()))

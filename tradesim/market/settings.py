"""The settings for reading bars, and the names of their columns. This loads nothing heavy, since `--help` reads it."""

import re
from collections.abc import Mapping
from datetime import timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field, field_validator, model_validator

from tradesim.config import Settings, Several, Table
from tradesim.errors import suggest

PRICES = ("open", "high", "low", "close")
STANDARD = ("timestamp", "symbol", *PRICES, "volume")
RISK_FREE = "risk_free"
CONTRACT = "contract"
OPTIONAL = ("funding_rate", "spread_bps", "adj_close", RISK_FREE)

# Adjusting the prices adds these columns. The first three are events that take effect as a bar opens.
DIVIDEND = "event_dividend"
SPLIT = "event_split"
CONTRACT_ID = "event_contract"
UNADJUSTED_CLOSE = "unadjusted_close"
ADJUSTMENTS = (DIVIDEND, SPLIT, CONTRACT_ID, UNADJUSTED_CLOSE)

OPEN_UNKNOWN = "open_unknown"  # the column that marks bars whose open is only a copy of their close
DELISTED = "delisted"  # the column that marks a symbol's last bar, when its close is what the holders got
POLICY_TARGETS = "policy_targets"  # the column in which an array of targets goes through the reader with its bars

# The reader turns these two into prices, so they are never in its result.
RETURNS = "returns"
DELISTING_RETURN = "delisting_return"
RETURN_ROLES = (RETURNS, DELISTING_RETURN)

EVENT_ROLES = ("dividend", "split", CONTRACT)
ROLES = ("timestamp", "date", "time", "symbol", *PRICES, "volume", *OPTIONAL, *EVENT_ROLES, *RETURN_ROLES)

Trusted = Literal["jumps", "zeros", "dividends", "funding", "rates", "periods"]


class Trading(NamedTuple):
    """The trading settings that the reader needs, to decide which faults in the bars would affect a result."""

    start: Any
    end: Any
    rate_column: str  # the column with the interest rate that cash earns
    vouches_for_splits: bool


class ReadSettings(Settings):
    """The settings that say how to read a file of bars, where the file itself is ambiguous."""

    timezone: str | None = Field(
        default=None,
        description="The time zone of timestamps that name none, such as America/New_York or +02:00. "
        "If unset, they are read as UTC.",
    )
    day_first: bool | None = Field(
        default=None,
        description="Whether a date such as 01/02/2024 has the day first. "
        "It is needed only if no date in the file shows the order.",
    )
    columns: tuple[str, ...] | dict[str, str] | None = Field(
        default=None,
        description="What the file's columns hold. "
        "List them all in order (date,open,high,low,close), or name some of them (close=Last,date=When).",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None,
        description="The decimal mark. It is needed only if every number could be read in two ways, as 1,234 can.",
    )
    encoding: str | None = Field(
        default=None,
        description="The encoding of a text file, such as cp1251. It is needed only if the file is misread without it.",
    )
    symbol: tuple[str, ...] | None = Field(default=None, description="Keep only these symbols, such as SPY or SPY,QQQ.")
    adjust: bool = Field(
        default=True,
        description="Adjust the prices by the file's dividends, splits and futures rolls, or by its adjusted close. "
        "The event_ columns of fetched or converted bars always count.",
    )
    dividends_in_prices: bool | None = Field(
        default=None,
        description="Whether the prices are already adjusted for the file's dividend column. "
        "If unset, this is judged from how prices move on those dates.",
    )
    returns: Literal["fraction", "percent"] | None = Field(
        default=None,
        description="Say that the file holds returns and not prices, written as a fraction (0.05) or in percent (5).",
    )
    stamps: Literal["open", "close"] | None = Field(
        default=None,
        description="Whether a timestamp marks its bar's open or its close. "
        "If unset, it is the open, unless the file clearly shows otherwise.",
    )
    funding_hours: float | None = Field(
        default=None,
        gt=0,
        le=24,
        description="The hours between funding payments. "
        "Give this if the funding_rate column repeats each payment in every bar.",
    )
    trust: Several[Trusted] | None = Field(
        default=None,
        description="Accept data that the reader would otherwise question. "
        "Give one or more of jumps, zeros, dividends, funding, rates and periods.",
    )
    side_data: Table = Field(
        default=None,
        description="A table of dated series, such as macro data or fundamentals. "
        "Each becomes a feature_* column of the bars, as of when its values were known.",
    )
    side_delay: str | None = Field(
        default=None,
        description="How long after its date a value of side_data is published, such as 45d. "
        "It is needed unless the table has an available_at column.",
    )

    @model_validator(mode="after")
    def _check_side_delay(self) -> Self:
        if self.side_delay is not None and self.side_data is None:
            raise ValueError("side_delay is for side_data, which is not given")
        return self

    @field_validator("side_delay", mode="before")
    @classmethod
    def _write_delay_as_text(cls, given: Any) -> Any:
        """Return a timedelta as text such as 35d or 90s, so that it can be stored."""
        if not isinstance(given, timedelta):
            return given if given is None or isinstance(given, bool) else str(given)
        return f"{given.total_seconds():.0f}s" if given.seconds else f"{given.days}d"

    @field_validator("timezone", mode="before")
    @classmethod
    def _check_timezone(cls, name: Any) -> Any:
        if name is None or find_zone(str(name)):
            return name and str(name)
        hint = suggest(str(name), available_timezones()).rstrip("?")
        raise ValueError(f"no such time zone; give a name like America/New_York or an offset like +02:00.{hint}")

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("no such encoding; give a name like utf-8, cp1251 or gb18030") from None
        return name

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, given: Any) -> Any:
        """Parse the `columns` setting into a tuple of column names in order, or a dict such as {"close": "Last"}."""
        if isinstance(given, str):
            given = given.split(",")
        if isinstance(given, list | tuple):
            names = [str(name).strip() for name in given]
            if not any("=" in name for name in names):
                return tuple(names) or None
            if not all("=" in name for name in names):
                raise ValueError("give either every column in order, or only pairs such as close=Last")
            given = dict(name.split("=", 1) for name in names)
        if not isinstance(given, Mapping):
            return given
        pairs = {str(role).strip(): str(name).strip() for role, name in given.items()}
        for role in pairs:
            if role.lower() not in ROLES and not role.startswith("feature_"):
                raise ValueError(
                    f"In columns, {role!r} is not a standard name. Write pairs as standard name=the file's name, "
                    f"as in close=Last. The standard names are {', '.join(ROLES)} and feature_*"
                )
        return {role.lower() if role.lower() in ROLES else role: name for role, name in pairs.items()} or None

    @field_validator("symbol", mode="before")
    @classmethod
    def _parse_symbols(cls, given: Any) -> Any:
        """Parse one symbol, a list of symbols, or symbols with commas between them, into a tuple."""
        if isinstance(given, str | int):
            given = str(given).split(",")
        if isinstance(given, list | tuple | set):
            return tuple(str(name).strip() for name in given) or None
        return given

    def trading(self) -> Trading | None:
        """Return the trading settings that affect the reader's checks, or None if the bars will not be traded."""
        return None


@lru_cache(maxsize=1024)
def find_zone(name: str) -> tzinfo | None:
    """Return the time zone for an IANA name or an offset such as +02:00, -0500 or UTC+2, or None if it is neither."""
    if name.upper() in ("UTC", "GMT", "Z"):
        return timezone(timedelta(0))
    offset = re.fullmatch(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?(?::([0-5]\d))?", name, re.IGNORECASE)
    if offset:
        hours, minutes, seconds = (int(part or 0) for part in offset.groups()[1:])
        size = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return timezone(size if offset[1] == "+" else -size)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None

"""What a file of bars cannot say for itself. Imports nothing heavy, since `--help` reads it."""

import re
from collections.abc import Mapping
from datetime import timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from pydantic import Field, field_validator

from tradesim.config import Settings, Several
from tradesim.errors import suggest

PRICES = ("open", "high", "low", "close")
STANDARD = ("timestamp", "symbol", *PRICES, "volume")
RISK_FREE, CONTRACT = "risk_free", "contract"
OPTIONAL = ("funding_rate", "spread_bps", "adj_close", RISK_FREE)
# Adjusting adds these. They say what happens as a bar opens, and what it closed at before it was adjusted.
DIVIDEND, SPLIT, CONTRACT_ID, REAL_CLOSE = ADJUSTMENTS = (
    "event_dividend",
    "event_split",
    "event_contract",
    "unadjusted_close",
)
OPEN_UNKNOWN = "open_unknown"  # the column that marks bars whose open is only a copy of their close
DELISTED = "delisted"  # the column that marks a symbol's last bar, when its close is what the holders got
# The reader turns these two into prices, so they are never in its result.
RETURNS, DELISTING_RETURN = RETURN_ROLES = ("returns", "delisting_return")
EVENT_ROLES = ("dividend", "split", CONTRACT)
ROLES = ("timestamp", "date", "time", "symbol", *PRICES, "volume", *OPTIONAL, *EVENT_ROLES, *RETURN_ROLES)

Trusted = Literal["jumps", "zeros", "dividends", "funding", "rates"]


class Trading(NamedTuple):
    """What the reader must know of bars that are to be traded."""

    start: Any
    end: Any
    rate_column: str  # whose rate cash earns
    vouches_for_splits: bool


class ReadSettings(Settings):
    timezone: str | None = Field(
        default=None,
        description="Zone of times that name none, such as America/New_York or +02:00. Left out, they are read as UTC.",
    )
    day_first: bool | None = Field(
        default=None,
        description="Whether 01/02/2024 has the day or the month first. Needed only when no date in the file tells.",
    )
    columns: tuple[str, ...] | dict[str, str] | None = Field(
        default=None,
        description="The file's columns in order (date,open,high,low,close), or some by name (close=Last,date=When).",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None, description="The decimal mark. Needed only when every number reads both ways, as 1,234 does."
    )
    encoding: str | None = Field(
        default=None, description="Of a text file, such as cp1251. Needed only when it is misread without."
    )
    symbol: tuple[str, ...] | None = Field(default=None, description="Keep only these symbols: SPY, or SPY,QQQ.")
    adjust: bool = Field(
        default=True, description="Allow for the file's dividends, splits and rolls, or its adjusted close."
    )
    dividends_in_prices: bool | None = Field(
        default=None, description="Whether prices are already adjusted for the dividend column. Unset, the gaps tell."
    )
    returns: Literal["fraction", "percent"] | None = Field(
        default=None, description="The columns, or the named one, hold returns and not prices: fraction or percent."
    )
    stamps: Literal["open", "close"] | None = Field(
        default=None,
        description="Which end of a bar its time marks. Unset, the open, unless the file shows otherwise.",
    )
    funding_hours: float | None = Field(
        default=None, gt=0, le=24, description="The hours between payments of a funding_rate that was filled forward."
    )
    trust: Several[Trusted] | None = Field(
        default=None,
        description="Take as written what the reader would ask about: jumps, zeros, dividends, funding or rates.",
    )

    @field_validator("timezone", mode="before")
    @classmethod
    def _known_zone(cls, name: Any) -> Any:
        if name is None or find_zone(str(name)):
            return name and str(name)
        hint = suggest(str(name), available_timezones()).rstrip("?")
        raise ValueError(f"no such time zone; give a name like America/New_York or an offset like +02:00.{hint}")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("no such encoding; give a name like utf-8, cp1251 or gb18030") from None
        return name

    @field_validator("columns", mode="before")
    @classmethod
    def _names_or_pairs(cls, given: Any) -> Any:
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
    def _one_or_several(cls, given: Any) -> Any:
        if isinstance(given, str | int):
            given = str(given).split(",")
        if isinstance(given, list | tuple | set):
            return tuple(str(name).strip() for name in given) or None
        return given

    def trading(self) -> Trading | None:
        """Return how the bars will be traded, or None if they are only read."""
        return None


@lru_cache(maxsize=1024)
def find_zone(name: str) -> tzinfo | None:
    """The zone for an IANA name or an offset from UTC (+02:00, -0500, UTC+2), if it is one."""
    if name.upper() in ("UTC", "GMT", "Z"):
        return timezone(timedelta(0))
    if offset := re.fullmatch(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?(?::([0-5]\d))?", name, re.IGNORECASE):
        hours, minutes, seconds = (int(part or 0) for part in offset.groups()[1:])
        size = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        return timezone(size if offset[1] == "+" else -size)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        return None

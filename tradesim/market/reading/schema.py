"""The standard form of bars in a DataFrame: its columns, their arrays, and the zones that it remembers."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from tradesim.market.settings import DELISTED, OPTIONAL, PRICES, STANDARD, find_zone

UNNAMED_SYMBOL = "asset"
ZONE = "timezone"  # in a DataFrame's `attrs`: the name of its bars' zone, or of each symbol's
TRUSTED = "trust"  # in `attrs` too: the `trust` setting that the bars were read with
STAMPS = "stamps"  # in `attrs` too, with one of these two values
CONVERTED = "converted"  # the times marked each bar's close, and have been moved to its open
LIKELY_CLOSE = "likely close"  # the layout is one whose times mark the close, and they have not been moved

# Columns that last only until returns are compounded. A file's own names never start with a space.
BAR_RETURN = " return"
GROWTH_ONLY = " growth only"  # marks the rows that have a return and no price

# Columns that mark a feed's doubtful rows. Whether they are refused depends on what has been traded already.
FINAL_ZERO = " final zero"  # a close of 0 that no price has followed yet
UNDECIDED = " undecided"  # a dividend that the prices may already hold
MISSTATED = " misstated"  # a dividend that its gap contradicts


def is_feature(name: str) -> bool:
    return name.lower().startswith("feature_")


def standard_frame(columns: dict[str, pd.Series], zones: dict[str, str | None]) -> pd.DataFrame:
    order = [*STANDARD, *filter(is_feature, columns), *(name for name in OPTIONAL if name in columns), *columns]
    bars = pd.DataFrame({name: columns[name] for name in order}, copy=False)
    remember_zones(bars, zones)
    return bars


def has_standard_form(frame: pd.DataFrame) -> bool:
    types = ("datetime64[ns, UTC]", "category", *["float64"] * 5)
    return tuple(frame.columns[: len(STANDARD)]) == STANDARD and tuple(map(str, frame.dtypes.iloc[:7])) == types


def nanoseconds(bars: pd.DataFrame) -> np.ndarray:
    """The timestamps of read bars as int64, without a copy."""
    return bars["timestamp"].array.asi8


def utc_times(times_ns: np.ndarray, index: pd.Index | None = None) -> pd.Series:
    return pd.Series(times_ns, index=index, dtype="datetime64[ns, UTC]", copy=False)


def price_arrays(bars: pd.DataFrame) -> list[np.ndarray]:
    return [bars[name].to_numpy() for name in PRICES]


def symbol_codes(bars: pd.DataFrame) -> np.ndarray:
    return bars["symbol"].array.codes


def in_symbol_with(bars: pd.DataFrame, marked: np.ndarray) -> np.ndarray:
    """Every row of the symbols that have a marked one."""
    codes = symbol_codes(bars)
    return np.isin(codes, np.unique(codes[marked]))


def symbol_starts(bars: pd.DataFrame) -> np.ndarray:
    """The first row of each symbol in sorted bars."""
    codes = symbol_codes(bars)
    return np.append(0, np.flatnonzero(codes[1:] != codes[:-1]) + 1)


def first_rows(bars: pd.DataFrame) -> np.ndarray:
    """Return whether each row of sorted bars is its symbol's first."""
    codes = symbol_codes(bars)
    return np.append(True, codes[1:] != codes[:-1])


def last_rows(bars: pd.DataFrame) -> np.ndarray:
    """Return whether each row of sorted bars is its symbol's last."""
    codes = symbol_codes(bars)
    return np.append(codes[1:] != codes[:-1], True)


def delisted_rows(bars: pd.DataFrame) -> np.ndarray:
    return (bars[DELISTED] == 1).to_numpy() if DELISTED in bars else np.zeros(len(bars), bool)


def zones_of(bars: pd.DataFrame) -> list[str | None]:
    """For each symbol of read bars. None is UTC."""
    return zones_among(bars.attrs.get(ZONE), bars["symbol"].cat.categories)


def zones_by_symbol(bars: pd.DataFrame) -> dict[str, str | None]:
    return dict(zip(bars["symbol"].cat.categories, zones_of(bars), strict=True))


def zones_among(remembered: object, symbols: Iterable[str]) -> list[str | None]:
    names = [remembered.get(symbol) if isinstance(remembered, dict) else remembered for symbol in symbols]
    return [name if isinstance(name, str) and find_zone(name) else None for name in names]


def remember_zones(bars: pd.DataFrame, zones: dict[str, str | None]) -> None:
    distinct = set(zones.values())
    bars.attrs.pop(ZONE, None)
    if any(distinct):
        bars.attrs[ZONE] = zones if len(distinct) > 1 else distinct.pop()

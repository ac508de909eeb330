"""The standard form in which the reader returns bars: its columns and `attrs`, and helpers that read them as arrays."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from tradesim.market.settings import DELISTED, OPTIONAL, PRICES, STANDARD, find_zone

UNNAMED_SYMBOL = "asset"  # the symbol of bars that name none
STANDARD_TYPES = ("datetime64[ns, UTC]", "category", *["float64"] * 5)  # of the columns in STANDARD

# Keys of a DataFrame's `attrs`.
ZONE = "timezone"  # the name of the bars' time zone, or a dict of each symbol's
TRUSTED = "trust"  # the `trust` setting that the bars were read with
SIDE_COLUMNS = "side_columns"  # the names of the columns that were joined from `side_data`
SIDE_DELAY = "side_delay"  # the setting by which they were joined
STAMPS = "stamps"  # one of the next two values
CONVERTED = "converted"  # the times marked each bar's close, and have been moved to its open
LIKELY_CLOSE = "likely close"  # the layout is one whose times mark the close, and they have not been moved

# Columns that last only until returns are compounded. A file's column names never start with a space.
BAR_RETURN = " return"
GROWTH_ONLY = " growth only"  # marks the rows that have a return and no price

# Columns that mark a feed's uncertain rows. Whether those are refused depends on what has been traded already.
FINAL_ZERO = " final zero"  # a close of 0 that no price has followed yet
AMBIGUOUS_DIVIDEND = " ambiguous dividend"  # a dividend that the prices may already be adjusted for
MISSTATED_DIVIDEND = " misstated dividend"  # a dividend that the bar's opening gap contradicts


def is_feature(name: str) -> bool:
    """Return whether a column name starts with `feature_`, in any case, which makes it an input to the agent."""
    return name.lower().startswith("feature_")


def standard_frame(columns: dict[str, pd.Series], zones: dict[str, str | None]) -> pd.DataFrame:
    """Return a DataFrame of these columns in the standard order, with each symbol's time zone in its `attrs`."""
    features = filter(is_feature, columns)
    optional = (name for name in OPTIONAL if name in columns)
    order = [*STANDARD, *features, *optional, *columns]
    bars = pd.DataFrame({name: columns[name] for name in order}, copy=False)
    remember_zones(bars, zones)
    return bars


def has_standard_form(frame: pd.DataFrame) -> bool:
    """Return whether a DataFrame's first columns are timestamp, symbol, open, high, low, close and volume.

    They must also have the types of bars that were already read: UTC nanoseconds, categories and float64.
    """
    count = len(STANDARD)
    return tuple(frame.columns[:count]) == STANDARD and tuple(map(str, frame.dtypes.iloc[:count])) == STANDARD_TYPES


def nanoseconds(bars: pd.DataFrame) -> np.ndarray:
    """Return the bars' timestamps as int64 nanoseconds since 1970 UTC, without a copy."""
    return bars["timestamp"].array.asi8


def utc_times(times_ns: np.ndarray, index: pd.Index | None = None) -> pd.Series:
    """Return nanoseconds since 1970 as a Series of UTC timestamps, without a copy."""
    return pd.Series(times_ns, index=index, dtype="datetime64[ns, UTC]", copy=False)


def price_arrays(bars: pd.DataFrame) -> list[np.ndarray]:
    """Return the open, high, low and close columns as arrays, in that order."""
    return [bars[name].to_numpy() for name in PRICES]


def symbol_codes(bars: pd.DataFrame) -> np.ndarray:
    """Return each row's symbol as an integer, which is its position among the symbol column's categories."""
    return bars["symbol"].array.codes


def any_in_symbol(bars: pd.DataFrame, marked: np.ndarray) -> np.ndarray:
    """Return, for each row, whether any row of the same symbol is marked."""
    codes = symbol_codes(bars)
    return np.isin(codes, np.unique(codes[marked]))


def sum_by_symbol(bars: pd.DataFrame, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of `values` over all the rows of the same symbol."""
    codes = symbol_codes(bars)
    return np.bincount(codes, values)[codes]


def symbol_starts(bars: pd.DataFrame) -> np.ndarray:
    """Return the position of each symbol's first row, in bars that are sorted by symbol."""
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
    """Return whether each row is marked in the `delisted` column. Without that column, none is."""
    return (bars[DELISTED] == 1).to_numpy() if DELISTED in bars else np.zeros(len(bars), bool)


def zones_of(bars: pd.DataFrame) -> list[str | None]:
    """Return the name of each symbol's time zone, in the order of the symbol codes. None stands for UTC."""
    return zones_from_attribute(bars.attrs.get(ZONE), bars["symbol"].cat.categories)


def zones_by_symbol(bars: pd.DataFrame) -> dict[str, str | None]:
    """Return a dict from each symbol to the name of its time zone. None stands for UTC."""
    return dict(zip(bars["symbol"].cat.categories, zones_of(bars), strict=True))


def zones_from_attribute(attribute: object, symbols: Iterable[str]) -> list[str | None]:
    """Return each symbol's time zone from a DataFrame's `attrs["timezone"]`, or None where that names no valid one."""
    names = [attribute.get(symbol) if isinstance(attribute, dict) else attribute for symbol in symbols]
    return [name if isinstance(name, str) and find_zone(name) else None for name in names]


def remember_zones(bars: pd.DataFrame, zones: dict[str, str | None]) -> None:
    """Store each symbol's time zone in the bars' `attrs`: as one name if they share it, and not at all if it is UTC."""
    distinct = set(zones.values())
    bars.attrs.pop(ZONE, None)
    if any(distinct):
        bars.attrs[ZONE] = zones if len(distinct) > 1 else distinct.pop()

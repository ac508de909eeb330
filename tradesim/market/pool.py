"""Clean bars, indexed by symbol and time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading import read_bars
from tradesim.market.settings import ReadSettings, find_zone

Source: TypeAlias = str | Path | pd.DataFrame | None

DAY_NS = 86_400 * 10**9


def sample_path() -> Path:
    """The sample bars: inside the package once installed, and in `data/` in a checkout."""
    packaged = Path(__file__).parent / "sample" / "sample.parquet"
    return packaged if packaged.exists() else Path(__file__).parents[2] / "data" / "sample.parquet"


@dataclass(frozen=True)
class Period:
    """The bars stamped from `start` to `end`, both included, in nanoseconds since 1970 UTC."""

    start: int = np.iinfo(np.int64).min
    end: int = np.iinfo(np.int64).max

    @classmethod
    def of(cls, settings: Any) -> Self:
        """The period that `start` and `end` name, in the zone of `timezone`."""
        return cls.parse(settings.start, settings.end, settings.timezone)

    @classmethod
    def parse(cls, start: Any = None, end: Any = None, zone: str | None = None) -> Self:
        """From what users write. An end without a time of day takes in that whole day."""
        period = cls(
            cls.start if start is None else parse_time(start, "start", zone),
            cls.end if end is None else parse_time(end, "end", zone, to_last_moment=True),
        )
        if period.start > period.end:
            raise InputError(f"start ({start}) is after end ({end}).")
        return period

    def plain(self) -> dict[str, str]:
        return {"start": stamp(self.start).isoformat(), "end": stamp(self.end).isoformat()}

    def overlaps(self, other: "Period") -> bool:
        return self.start <= other.end and other.start <= self.end

    def __str__(self) -> str:
        return f"{stamp(self.start):%Y-%m-%d} to {stamp(self.end):%Y-%m-%d}"


def stamp(time_ns: int) -> pd.Timestamp:
    return pd.Timestamp(time_ns, tz="UTC")


def stamps(times_ns: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(times_ns, dtype="datetime64[ns, UTC]", name="timestamp", copy=False)


def parse_time(value: Any, name: str, zone: str | None = None, to_last_moment: bool = False) -> int:
    """A time that names no zone is read as the bars' own are: in `zone`, or else UTC."""
    text = str(value)
    try:
        # ISO 8601 only: 01/02/2024 would have to be guessed.
        time = pd.to_datetime(text, format="ISO8601")
        if not 1678 <= time.year <= 2261:  # beyond a nanosecond clock, and so beyond any bar
            return {True: Period.end, False: Period.start}[int(time.year) > 2000]
        if to_last_moment and len(text) <= len("2024-01-31"):
            return parse_time((pd.Period(text) + 1).start_time, name, zone) - 1
    except (ValueError, AttributeError):
        raise InputError(f"{name} = {text!r} is not a date. Write it as 2024-01-31 or 2024-01-31T14:30.") from None
    if time.tz is None:
        time = time.tz_localize(find_zone(zone or "UTC"), ambiguous=True, nonexistent="shift_forward")
    return time.as_unit("ns").value


class Pool:
    """One or more symbols' bars. Each symbol's rows lie together, oldest first."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.symbols: tuple[str, ...] = tuple(frame["symbol"].cat.categories)
        codes = frame["symbol"].array.codes
        firsts = np.searchsorted(codes, np.arange(len(self.symbols), dtype=codes.dtype))
        self.bounds: list[int] = [*firsts.tolist(), len(frame)]
        self.times: np.ndarray = frame["timestamp"].array.asi8

    @classmethod
    def read(cls, source: Source, settings: ReadSettings) -> Self:
        return cls(read_bars(sample_path() if source is None else source, settings))

    def __len__(self) -> int:
        return len(self.frame)

    def column(self, name: str) -> np.ndarray:
        """Read-only float64, so that each kernel is compiled once whatever pandas hands over."""
        values = np.ascontiguousarray(self.frame[name].to_numpy(dtype=np.float64, na_value=np.nan)).view()
        values.flags.writeable = False
        return values

    def slices(self) -> Iterator[slice]:
        return map(slice, self.bounds[:-1], self.bounds[1:])

    def rows(self, symbol: int, period: Period) -> range:
        first = self.bounds[symbol]
        times = self.times[first : self.bounds[symbol + 1]]
        return range(
            first + int(times.searchsorted(period.start)), first + int(times.searchsorted(period.end, "right"))
        )

    def describe_row(self, row: int) -> str:
        symbol = f" of {self.frame['symbol'].iloc[row]}" if len(self.symbols) > 1 else ""
        return f"the bar{symbol} at {stamp(self.times[row]):%Y-%m-%d %H:%M:%S}"

    @cached_property
    def span(self) -> Period:
        return Period(int(self.times.min()), int(self.times.max()))

    @cached_property
    def bar_ns(self) -> int:
        """The usual length of a bar: the commonest step among each symbol's first bars."""
        steps = np.concatenate([np.diff(self.times[rows][:1000]) for rows in self.slices()])
        values, counts = np.unique(steps, return_counts=True)
        return int(values[counts.argmax()]) if len(values) else DAY_NS

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.symbols, self.bounds)).encode())
        digest.update(np.ascontiguousarray(self.times).data)
        for name in self.frame.columns.drop(["timestamp", "symbol"]):
            digest.update(str(name).encode())
            digest.update(self.column(name).data)
        return digest.hexdigest()

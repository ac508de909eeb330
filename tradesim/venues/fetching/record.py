"""The record that is stored with each symbol's fetched bars: their source, their range, their gaps and revisions."""

from typing import NamedTuple

import pandas as pd
from pydantic import BaseModel

FORMAT_VERSION = 1


class Range(NamedTuple):
    """The time from `start_ns` to just before `end_ns`."""

    start_ns: int
    end_ns: int


class Gap(BaseModel):
    """The times of two neighbouring bars, or funding payments, between which the source has none."""

    after: str
    until: str


class Revision(BaseModel):
    """A stored value that the source later changed. None stands for a blank."""

    timestamp: str
    column: str
    old: float | None
    new: float | None
    found_at: str


class Record(BaseModel):
    """What is known about one symbol's file. Times are in UTC, by the source's clock."""

    format_version: int = FORMAT_VERSION
    symbol: str
    source: str
    feed: str | None
    every: str
    url: str | None = None  # that stood in for the source at the last fetch
    fetched_at: str = ""
    unlisted_since: str | None = None  # when the source was first found not to know the symbol any more
    searched: list[tuple[str, str]] = []  # the ranges for which all the source's bars are stored
    bars: int = 0
    first: str = ""
    last: str = ""
    gap_count: int = 0
    longest_gaps: list[Gap] = []
    single_weekdays_missing: int = 0  # These are not counted as gaps, since most are holidays.
    funding_gaps: list[Gap] = []
    revisions: list[Revision] = []

    def searched_ranges(self) -> list[Range]:
        """Return the ranges that have been searched, oldest first. No two of them touch."""
        return [Range(pd.Timestamp(start).value, pd.Timestamp(end).value) for start, end in self.searched]

    def add_searched(self, added: Range) -> None:
        """Record that all the source's bars in a range are stored."""
        merged: list[Range] = []
        for start_ns, end_ns in sorted([*self.searched_ranges(), added]):
            if merged and start_ns <= merged[-1].end_ns:
                merged[-1] = Range(merged[-1].start_ns, max(merged[-1].end_ns, end_ns))
            elif start_ns < end_ns:
                merged.append(Range(start_ns, end_ns))
        self.searched = [(iso(start_ns), iso(end_ns)) for start_ns, end_ns in merged]

    def unsearched(self, wanted: Range) -> list[Range]:
        """Return the ranges to search so that the bars cover `wanted`, and leave no hole between it and the rest."""
        searched = self.searched_ranges()
        starts = [wanted.start_ns, *(known.end_ns for known in searched)]
        ends = [*(known.start_ns for known in searched), wanted.end_ns]
        return [Range(start_ns, end_ns) for start_ns, end_ns in zip(starts, ends, strict=True) if start_ns < end_ns]


def iso(time_ns: int) -> str:
    """Return a time as ISO 8601 text in UTC."""
    return pd.Timestamp(time_ns, tz="UTC").isoformat()

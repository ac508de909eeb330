"""Downloads bars into a folder, and keeps them up to date. See docs/reference/fetching.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tradesim.errors import InputError, format_list, grouping_notices, notify
from tradesim.market.intervals import show_length
from tradesim.market.periods import parse_time
from tradesim.market.reading.files.finding import DATA_SUFFIXES
from tradesim.progress import ReportProgress, progress_bar
from tradesim.venues.failures import VenueError
from tradesim.venues.fetching.folder import SUMMARY, Folder, locked_folder
from tradesim.venues.fetching.record import Range, Record
from tradesim.venues.fetching.update import Update
from tradesim.venues.sources.base import NO_END_NS, Source, SymbolError, UnknownSymbolError

PROGRESS_STEPS = 1000  # for each symbol
EARLIEST_NS = pd.Timestamp("1900-01-01").value
MAX_LISTED_FAILURES = 10
BAD_REQUEST_STATUSES = (200, 400, 404, 422)  # Such a refusal is about one symbol. Bybit's come with 200.


def fetch_bars(
    source: Source, symbols: Sequence[str], out: Path, start: str, end: str | None = None, url: str | None = None
) -> dict[str, Any]:
    """Store the symbols' bars from `start` to `end`, or to the present, in a folder, and return a summary.

    Bars that the folder holds already are not fetched again. `url` is only recorded, since the source knows it. If a
    symbol fails, the others are still fetched, and an InputError at the end names it.
    """
    symbols = _clean_symbols(symbols, upper_case=source.has_sessions)
    if out.suffix.lower() in DATA_SUFFIXES and not out.expanduser().exists():
        raise InputError(f"--out names a folder, which gets a file for each symbol. Leave out the {out.suffix}.")
    _wanted_range(start, end, "UTC")  # A bad date is reported before anything is made or sent.
    summaries = {}
    failures = []
    with locked_folder(out.expanduser()) as folder, grouping_notices(), progress_bar() as report:
        _check_folder_fits(folder, source, symbols)
        is_new_folder = not folder.records
        job = _Job(folder, source, start, end, url, report, len(symbols))
        for position, symbol in enumerate(symbols):
            try:
                summaries[symbol] = job.fetch(symbol, position)
            except SymbolError as error:
                failures.append(str(error))
            except VenueError as error:
                if folder.records:
                    error.args = (f"{error} The bars so far are stored. Run the same command again to go on.",)
                raise
        if summaries:
            _describe_limits(folder, source, symbols, is_new_folder)
    if failures:
        raise InputError(_describe_failures(failures, len(symbols), out))
    facts = {"source": source.name, "feed": source.feed, "every": show_length(source.length_ns)}
    return {"out": str(out), "record": str(out / SUMMARY), **facts, "symbols": summaries}


@dataclass
class _Job:
    """What the symbols of one fetch share."""

    folder: Folder
    source: Source
    start: str
    end: str | None
    url: str | None
    report: ReportProgress
    symbol_count: int

    def fetch(self, symbol: str, position: int) -> dict[str, Any]:
        """Bring one symbol up to date, and return a summary of its file."""
        source = self.source
        blank = Record(symbol=symbol, source=source.name, feed=source.feed, every=show_length(source.length_ns))
        before = self.folder.records.get(symbol, blank)
        now = source.now()
        try:
            update = Update(self.folder, source, before.model_copy(update={"url": self.url}, deep=True), now)
            wanted = _wanted_range(self.start, self.end, update.zone)

            def show_progress(reached_ns: int) -> None:
                length_ns = max(min(wanted.end_ns, now.value) - wanted.start_ns, 1)
                fraction = min(max((reached_ns - wanted.start_ns) / length_ns, 0), 1)
                done = round((position + fraction) * PROGRESS_STEPS)
                self.report(done, self.symbol_count * PROGRESS_STEPS, f"{symbol} to {pd.Timestamp(reached_ns).date()}")

            update.run(wanted, show_progress)
        except UnknownSymbolError:
            if symbol not in self.folder.records:
                raise
            self._keep_unlisted(before, now)
        except VenueError as error:
            if error.is_transient or error.status not in BAD_REQUEST_STATUSES:
                raise
            raise SymbolError(f"{symbol}: {error}") from None

        after = self.folder.records[symbol]
        revised = {revision.timestamp for revision in after.revisions[len(before.revisions) :]}
        counts = {"bars": after.bars, "added": after.bars - before.bars, "revised": len(revised)}
        return {**counts, "first": after.first, "last": after.last, "gaps": after.gap_count}

    def _keep_unlisted(self, record: Record, now: pd.Timestamp) -> None:
        """Record that the source no longer knows a stored symbol, whose bars stay as they are."""
        bars = self.folder.read(record.symbol)
        if bars is not None and record.unlisted_since is None:
            self.folder.write(record.model_copy(update={"unlisted_since": now.isoformat()}), bars)
        message = f"{self.source.name} no longer lists {record.symbol}, so it may be delisted. Its bars are kept."
        notify(message, kind="unlisted", about=record.symbol)


def _clean_symbols(given: Sequence[str], upper_case: bool) -> list[str]:
    """Return the distinct symbols in some arguments, each of which may hold several with commas between them.

    A stock's ticker is the same in any case, but some of an exchange's symbols have small letters.
    """
    given = [text.upper() if upper_case else text for text in given]
    symbols = list(dict.fromkeys(filter(None, (part.strip() for text in given for part in text.split(",")))))
    if not symbols:
        raise InputError("Give at least one symbol to fetch.")
    for symbol in symbols:
        if not symbol.isprintable():
            raise InputError(f"The symbol {symbol!a} holds a character that cannot be shown. Type it again.")
    return symbols


def _wanted_range(start: str, end: str | None, zone: str) -> Range:
    """Return the range from `start` to the last moment of `end`. A time that names no zone is read in `zone`."""
    start_ns = max(parse_time(start, "start", zone), EARLIEST_NS)
    end_ns = NO_END_NS if end is None else min(parse_time(end, "end", zone, to_last_moment=True) + 1, NO_END_NS)
    if start_ns >= end_ns:
        raise InputError(f"There is no time between --start {start} and {f'--end {end}' if end else 'the present'}.")
    return Range(start_ns, end_ns)


def _check_folder_fits(folder: Folder, source: Source, symbols: list[str]) -> None:
    """Raise an InputError if this fetch would mix two kinds of bars in a folder, or store one symbol twice."""
    wanted = _kind_of_bars(source.name, source.feed, show_length(source.length_ns))
    for record in folder.records.values():
        held = _kind_of_bars(record.source, record.feed, record.every)
        if held != wanted:
            raise InputError(f"{folder.path} holds {held}, and cannot take {wanted}. Give --out another folder.")

    spellings: dict[str, str] = {}
    for symbol in [*folder.records, *symbols]:
        first = spellings.setdefault(symbol.upper(), symbol)
        if first != symbol:
            raise InputError(f"{symbol} and {first} differ only by case, so they are one symbol. Write it as {first}.")


def _kind_of_bars(source: str, feed: str | None, every: str) -> str:
    return f"bars of {every} from {source}" + (f"'s {feed} feed" if feed else "")


def _describe_limits(folder: Folder, source: Source, symbols: list[str], is_new_folder: bool) -> None:
    """Give notices of what a user of this folder could otherwise miss."""
    if left_out := sorted(set(folder.records) - set(symbols)):
        notify(f"The folder also holds {format_list(left_out, 8)}, which this command did not update.")
    if not is_new_folder:
        return
    if len(folder.records) > 1:
        notify("A list of symbols that is chosen today lacks those that failed, so it makes the past look better.")
    if source.feed == "iex":
        notify("The iex feed has the trades of one exchange, which are a few percent of the market's volume.")
    if source.name == "alpaca" and not source.is_daily:
        notify(
            "Alpaca's bars include trading outside 09:30-16:00. To trade only within it, give --session 09:30-16:00."
        )


def _describe_failures(failures: list[str], symbol_count: int, out: Path) -> str:
    """Return the message for the symbols that could not be fetched."""
    if symbol_count == 1:
        return failures[0]
    stored = "" if len(failures) == symbol_count else f" The others are stored in {out}."
    more = f" There are {len(failures) - MAX_LISTED_FAILURES:,} more." if len(failures) > MAX_LISTED_FAILURES else ""
    causes = " ".join(failures[:MAX_LISTED_FAILURES])
    return f"{len(failures):,} of {symbol_count:,} symbols could not be fetched.{stored} {causes}{more}"

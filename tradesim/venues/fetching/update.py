"""Brings one symbol's file up to date: finds what it lacks, fetches that, and merges it with what is stored."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from tradesim.errors import notify
from tradesim.market.periods import WEEK_NS, Period
from tradesim.market.settings import DIVIDEND, SPLIT
from tradesim.venues.fetching.coverage import MAX_CLOSURE_NS, describe_bars, report_shortfalls, shown
from tradesim.venues.fetching.folder import Folder
from tradesim.venues.fetching.record import Range, Record, Revision, iso
from tradesim.venues.sources.base import Batch, Event, Source, SymbolError, with_events

OVERLAP_BARS = 10  # These stored bars are fetched again, since a bar can change after it has closed.
STOCK_OVERLAP_NS = WEEK_NS  # A stock's dividend may be listed some days late.
MAX_REVISION = 0.005  # If most of the overlap's closes differ by more than this fraction, it is another series.
MIN_BARS_TO_SAVE = 10_000
MIN_GROWTH_TO_SAVE = 0.25  # A save rewrites the file, so saves must get rarer as it grows.


class Update:
    """One run of `tradesim data fetch` for one symbol."""

    def __init__(self, folder: Folder, source: Source, record: Record, now: pd.Timestamp) -> None:
        self.folder = folder
        self.source = source
        self.record = record
        self.now = now
        self.bars = folder.read(record.symbol)
        self.zone = source.zone(record.symbol)
        self._bars_received = 0

    def run(self, wanted: Range, on_batch: Callable[[int], None]) -> None:
        """Fetch and store the wanted bars that are not stored yet. `on_batch` is told the time reached."""
        record = self.record
        earlier_revisions = len(record.revisions)
        ranges = [self._with_overlap(missing) for missing in record.unsearched(wanted)]
        for span in ranges:
            self._fetch(span, on_batch)
        if ranges and not self._bars_received:
            since = shown(iso(ranges[0].start_ns))
            is_misspelt = self.source.name == "alpaca" and "-" in record.symbol
            hint = " It writes a class of shares as in BRK.B." if is_misspelt else ""
            raise SymbolError(f"{self.source.name} gave no finished bars of {record.symbol} from {since} on.{hint}")

        report_shortfalls(record, wanted, self.source, self.now)
        if revised := sorted({revision.timestamp for revision in record.revisions[earlier_revisions:]}):
            notify(
                f"{self.source.name} has changed {len(revised):,} of the stored bars of {record.symbol}, from "
                f"{shown(revised[0])} on. The new values are stored, and the record keeps the old ones.",
                kind="revised",
                about=record.symbol,
                severity=len(revised),
            )

    def _with_overlap(self, missing: Range) -> Range:
        """Return a range widened to take in the last stored bars before it, and the first one after it."""
        if self.bars is None:
            return missing
        times_ns = self.bars.index.to_numpy()
        start_ns, end_ns = missing
        before = times_ns[times_ns < start_ns]
        after = times_ns[times_ns >= end_ns]
        if len(before):
            margin_ns = STOCK_OVERLAP_NS if self.source.has_sessions else 0
            first_repeated_ns = min(before[-OVERLAP_BARS:][0], before[-1] - margin_ns)
            kept = before[before < first_repeated_ns]
            # Starting just after a bar, and not at one, takes in the events of the night between them.
            start_ns = int(kept[-1]) + 1 if len(kept) else self.record.searched_ranges()[0].start_ns
        return Range(start_ns, int(after[0]) + 1 if len(after) else end_ns)

    def _fetch(self, span: Range, on_batch: Callable[[int], None]) -> None:
        """Fetch a range, saving now and then. What has arrived is also saved if the fetch fails or is interrupted."""
        unsaved: list[Batch] = []
        unsaved_bars = 0
        start_ns = span.start_ns
        try:
            for batch in self.source.batches(self.record.symbol, *span, self.now):
                unsaved.append(batch)
                unsaved_bars += len(batch.bars)
                on_batch(batch.until_ns)
                if unsaved_bars >= max(MIN_BARS_TO_SAVE, MIN_GROWTH_TO_SAVE * self.record.bars):
                    batches, unsaved = unsaved, []
                    unsaved_bars = 0
                    self._save(batches, start_ns)
                    start_ns = batch.until_ns
        finally:
            self._save(unsaved, start_ns)

    def _save(self, batches: list[Batch], start_ns: int) -> None:
        """Merge the batches that were fetched from `start_ns` on with the stored bars, and write the file."""
        tables = [batch.bars for batch in batches if len(batch.bars)]
        if tables:
            fetched = self._without_events_before_the_start(pd.concat(tables), start_ns)
            self.bars = fetched if self.bars is None else self._merged(self.bars, fetched, start_ns)
            self._bars_received += len(fetched)
        if not batches or not self._bars_received:
            return
        assert self.bars is not None
        self.record.add_searched(Range(start_ns, batches[-1].until_ns))
        self.record.fetched_at = self.now.isoformat()
        self.record.unlisted_since = None
        describe_bars(self.record, self.bars, self.source, self.zone)
        self.folder.write(self.record, self.bars, self.zone)

    def _without_events_before_the_start(self, fetched: pd.DataFrame, start_ns: int) -> pd.DataFrame:
        """Return fetched bars whose first has no events, if it is the symbol's first and comes long after `start_ns`.

        That bar has gathered every dividend and split of the time for which the source has no bars.
        """
        first_ns = fetched.index[0]
        is_first = self.bars is None or first_ns <= self.bars.index[0]
        if SPLIT in fetched and is_first and first_ns - start_ns > MAX_CLOSURE_NS:
            fetched.loc[first_ns, [DIVIDEND, SPLIT]] = [0.0, 1.0]
        return fetched

    def _merged(self, stored: pd.DataFrame, fetched: pd.DataFrame, start_ns: int) -> pd.DataFrame:
        """Return the stored and the fetched bars together, and record each stored value that the source has changed.

        A stored bar that the source no longer lists is kept, and so is a value for which it now has a blank.
        """
        overlap = stored.loc[start_ns : fetched.index[-1]]
        self._check_same_series(overlap, fetched)
        if SPLIT in fetched:
            fetched = _without_events_of(overlap.drop(fetched.index, errors="ignore"), fetched)
        columns = stored.columns.union(fetched.columns, sort=False)
        stored = stored.reindex(columns=columns)
        shared = stored.index.intersection(fetched.index)
        old = stored.loc[shared]
        new = fetched.loc[shared].reindex(columns=columns)
        is_changed = ~np.isclose(old, new, rtol=self.source.rounding, atol=0) & new.notna().to_numpy()
        for row, column in zip(*np.nonzero(is_changed), strict=True):
            old_value = old.iat[row, column]
            revision = Revision(
                timestamp=iso(shared[row]),
                column=columns[column],
                old=None if np.isnan(old_value) else old_value,
                new=new.iat[row, column],
                found_at=self.now.isoformat(),
            )
            self.record.revisions.append(revision)
        return pd.concat([stored.drop(shared), old.mask(is_changed, new), fetched.drop(shared)]).sort_index()

    def _check_same_series(self, stored: pd.DataFrame, fetched: pd.DataFrame) -> None:
        """Raise a SymbolError if the bars that were fetched again show that the symbol means something else now."""
        closes = fetched["close"].reindex(stored.index).dropna()
        is_different = ~np.isclose(closes, stored["close"][closes.index], rtol=MAX_REVISION, atol=0)
        has_lost_its_past = self.source.keeps_history and len(stored) >= OVERLAP_BARS and closes.empty
        if has_lost_its_past or is_different.sum() > len(closes) / 2:
            raise SymbolError(
                f"The past bars that {self.source.name} now gives for {self.record.symbol} are not the stored ones. "
                "The ticker may have passed to another company, or its prices may have been restated. Its file is "
                "unchanged. To fetch it anew, move that file out of the folder."
            )


def _without_events_of(dropped: pd.DataFrame, fetched: pd.DataFrame) -> pd.DataFrame:
    """Return the fetched bars without the dividends and splits of the stored bars that the source has `dropped`.

    The source puts such an event in the next bar that it still has, where it would count a second time.
    """
    events = map(Event, dropped.index, dropped[DIVIDEND], dropped[SPLIT])
    repeated = with_events(fetched, events, start_ns=Period.start)
    splits = (fetched[SPLIT] / repeated[SPLIT]).where(fetched[SPLIT] != 1, 1.0)
    dividends = fetched[DIVIDEND] - repeated[DIVIDEND] / splits
    is_paid = dividends > MAX_REVISION * fetched[DIVIDEND]  # A smaller remainder is the source's rounding.
    return fetched.assign(**{DIVIDEND: dividends.where(is_paid, 0.0), SPLIT: splits})

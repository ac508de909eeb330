"""The reader as a feed uses it, on a source that is still being written."""

import codecs
import io
import re
from contextlib import suppress
from functools import partial
from pathlib import PurePath

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.indicators import WARM_UP
from tradesim.market.reading.bars.adjusting import adjusted
from tradesim.market.reading.bars.checks import checked
from tradesim.market.reading.bars.delistings import final_zeros
from tradesim.market.reading.bars.rates import funding_paid_once, refuse_filled_funding, refuse_percent_rates
from tradesim.market.reading.bars.splits import with_jumps_checked
from tradesim.market.reading.bars.stamps import opens_of, shows_closes, whole_closes
from tradesim.market.reading.bars.units import in_one_unit
from tradesim.market.reading.columns import label_columns
from tradesim.market.reading.files import HEAD_BYTES, SAMPLE_BYTES, BarFile, find_encoding
from tradesim.market.reading.report import NoRows, ReadReport, Undecided
from tradesim.market.reading.schema import (
    BAR_RETURN,
    CONVERTED,
    FINAL_ZERO,
    LIKELY_CLOSE,
    STAMPS,
    delisted_rows,
    last_rows,
    nanoseconds,
    symbol_codes,
    utc_times,
    zones_by_symbol,
)
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.tables.json_bars import looks_like_json
from tradesim.market.reading.values import Piece, read_values
from tradesim.market.settings import DELISTED, SPLIT, ReadSettings

RECENT_BARS = 30


def read_unsorted(content: bytes, path: PurePath, settings: ReadSettings, report: ReadReport) -> list[Piece]:
    """Checked bars in the file's order, which tells a late bar from a timely one."""
    pieces = []
    for table in read_tables(BarFile(report.name, path, partial(io.BytesIO, content)), settings.encoding, report):
        with suppress(NoRows):
            bars, named, _ = read_values(label_columns(table, settings, report), path, settings, report)
            if BAR_RETURN in bars:
                raise Undecided(f"{report.name} holds returns, and a feed needs prices. Give it a column of closes.")
            if settings.symbol and named:
                bars = bars[bars["symbol"].isin(settings.symbol)]
            if len(bars):
                bars = _prepared(bars, settings, report)
            for shown in filter(None, report.stamps):
                bars.attrs[STAMPS] = shown
            pieces.append(Piece(bars, named, path))
    if not pieces:
        raise NoRows(f"{report.name} has no rows with prices.")
    return pieces


def _prepared(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return the bars checked and adjusted. A final close of 0 is kept, and marked unless it is known to be a loss."""
    if (zero := final_zeros(bars)).any():
        doubtful = zero & ~delisted_rows(bars) & ("zeros" not in report.trusted)
        marks = {DELISTED: delisted_rows(bars) | zero, FINAL_ZERO: doubtful}
        bars = bars.assign(low=bars["low"].mask(zero, 0), **marks)
    bars = funding_paid_once(checked(bars, report), settings, report)
    return adjusted(bars, settings, report, live=True) if settings.adjust else bars


class FeedReport(ReadReport):
    """Names a row by its symbol, since its line is no longer known."""

    def __init__(self, bars: pd.DataFrame, trusted: set[str]) -> None:
        super().__init__("The feed", trusted=trusted)
        self.symbols = bars["symbol"]

    def where(self, row: int) -> str:
        return f"a bar of {self.symbols[row]}"


def checked_after(bars: pd.DataFrame, known: int, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return one symbol's sorted bars, after the checks that need a stretch of them.

    The first `known` rows have been traded. They serve as evidence, and their prices stay as they are.
    """
    refuse_percent_rates(bars[known:], settings, report)
    if len(bars) >= WARM_UP:  # a few equal rates show nothing, and nothing is traded yet
        refuse_filled_funding(bars, settings, report)
    bars = pd.concat([bars[:known], in_one_unit(bars, report, sound=True)[known:]])
    bars[DELISTED] = delisted_rows(bars) & last_rows(bars)
    if SPLIT in bars:
        bars[SPLIT] = bars[SPLIT].fillna(1)
    return with_jumps_checked(bars, settings, report, read_before=False, known=known)


class FeedStamps:
    """Moves a feed's times from each bar's close to its open. The length is given, since one bar cannot show it."""

    def __init__(self, settings: ReadSettings, length_ns: int) -> None:
        self.settings = settings
        self.length_ns = length_ns
        self.recent: dict[str, np.ndarray] = {}  # each symbol's latest closes

    def at_open(self, bars: pd.DataFrame) -> pd.DataFrame:
        """Return the bars that have arrived, in their own order, stamped at their opens."""
        if bars.attrs.get(STAMPS) == CONVERTED:
            return bars
        if self.settings.stamps is None:
            self._refuse_closes(bars)
        if self.settings.stamps != "close":
            return bars
        times = whole_closes(nanoseconds(bars)).copy()
        zones = zones_by_symbol(bars)
        for symbol, rows in bars.groupby("symbol", observed=True).indices.items():
            closes = np.union1d(self.recent.get(symbol, times[:0]), times[rows])
            opens = opens_of(closes, self.length_ns, zones[symbol], self.settings)
            times[rows] = opens[closes.searchsorted(times[rows])]
            self.recent[symbol] = closes[-RECENT_BARS:]
        return bars.assign(timestamp=utc_times(times, bars.index))

    def _refuse_closes(self, bars: pd.DataFrame) -> None:
        """A feed asks where a file would decide, since its next bars might not show the same."""
        if not getattr(self.settings, "has_hours", False):
            return
        in_order = bars.take(np.lexsort((nanoseconds(bars), symbol_codes(bars))))
        by_layout = bars.attrs.get(STAMPS) == LIKELY_CLOSE
        if shows_closes(in_order, self.settings, by_layout):
            raise InputError("The feed's times seem to mark each bar's close. Give --stamps close or --stamps open.")


def line_encoding(start: bytes, settings: ReadSettings) -> str | None:
    """The encoding, if this is surely the start of text with a bar to a line."""
    encoding = settings.encoding or find_encoding(start[:SAMPLE_BYTES])
    try:
        text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(start[:HEAD_BYTES])
    except UnicodeError:
        return None
    first = re.match(r"([^\r\n]*)[\r\n]", text := text.lstrip("\ufeff").lstrip())
    if not first or "\0" in text or re.search(r"[\x01-\x08]", text[:64]) or start.startswith((b"PAR1", b"BZh")):
        return None
    return encoding if not looks_like_json(text) or is_json_line(first[1]) else None


def is_json_line(text: str) -> bool:
    """Whether it is one bar as a JSON object or array, and not the start of a larger document."""
    return re.fullmatch(r'\s*(\{\s*"[^\[]*\}|\[[^\[{]*,[^\[{]*\])\s*', text) is not None

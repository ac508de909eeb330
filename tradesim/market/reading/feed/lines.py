"""Reads bars from text that arrives a few lines at a time. A line that the reader refuses is skipped and reported."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.feed.chunks import read_chunk
from tradesim.market.reading.feed.faults import FeedFaults
from tradesim.market.reading.report import AmbiguityError, ReadReport
from tradesim.market.reading.tables.header import split_line
from tradesim.market.reading.values import TableBars
from tradesim.market.settings import ReadSettings

CONTEXT_LINES = 32  # the latest good lines are parsed again with new ones, so that those are read the same way
CONTEXT_LINES_PER_SYMBOL = 8  # and so are each symbol's latest, since its dividends and splits are judged by its gaps
FIRST_BAR_LINES = 64  # if later lines are malformed, the first bar must be within this many lines of the start
LONG_START_LINES = 1024  # a start of this length is tried too, as it is likelier to show how dates are written
MIN_DATED_LINES = 3  # once this many lines with a date cannot be read, the feed is refused

_UNDECODED_BYTE = re.compile("[\ud800-\udfff]")
_DATE = re.compile(r"\d{4}|\d[./-]\d+[./-]\d")
_JSON_BAR = re.compile(r'\s*(\{\s*"[^\[]*\}|\[[^\[{]*,[^\[{]*\])\s*')


class Line(NamedTuple):
    """One line of a feed, without its line break."""

    number: int  # counted from 1
    text: str


def is_json_line(text: str) -> bool:
    """Return whether this line is one bar as a JSON object or array, and not the start of a larger document."""
    return _JSON_BAR.fullmatch(text) is not None


@dataclass
class _LineReport(ReadReport):
    """A collector of warnings about a batch of a feed's lines, which cites line numbers in the whole feed.

    Old lines that are parsed again with the batch, to keep formats consistent, are not reported twice.
    """

    lines: list[Line] = field(default_factory=list)  # without the header, once the rows have been numbered
    context_rows: int = 0  # the first rows, which were read and reported on before
    rows: int = 0  # the number of lines below the header

    def number_rows(self, name: str, first_line: int | None, table_rows: int, rows: int) -> pd.RangeIndex:
        """Return `rows` unused row numbers for a table just parsed, so that warnings can trace its rows to feed lines.

        `table_rows` is the table's number of data lines. On the first call, all the lines before those are taken to be
        the header, and are forgotten.
        """
        if not self.rows:
            self.rows = table_rows
            self.lines = self.lines[-table_rows:]
        return super().number_rows(name, first_line, table_rows, rows)

    def where(self, row: int) -> str:
        """Return the row's place in the whole feed, such as "line 85"."""
        return f"line {self.lines[row % len(self.lines)].number}"

    def note_rows(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        """Add a warning about the `rows` where `marked` is true, except for lines parsed in an earlier batch."""
        is_new = rows.index.to_numpy() % len(self.lines) >= self.context_rows
        super().note_rows(message, rows, marked & is_new)

    def note(self, message: str) -> None:
        """Add a notice about the feed as a whole, but only in its first chunk, so that it is not repeated."""
        if not self.context_rows:
            super().note(message)


class _Context:
    """Recent valid lines of a feed, which are parsed again with each new batch so that it is read consistently.

    It keeps the feed's last few lines, and the last few of each symbol.
    """

    def __init__(self) -> None:
        self._latest: deque[Line] = deque(maxlen=CONTEXT_LINES)
        self._by_symbol: dict[str, deque[Line]] = defaultdict(partial(deque, maxlen=CONTEXT_LINES_PER_SYMBOL))

    def lines(self) -> list[Line]:
        """Return the feed's remembered recent lines, oldest first.

        They are parsed again ahead of each batch of new lines, so that every batch is read in the same way.
        """
        return sorted(set(self._latest).union(*self._by_symbol.values()))

    def add(self, lines: list[Line]) -> None:
        """Remember these lines, which have been read as bars, as the feed's latest."""
        self._latest.extend(lines[-CONTEXT_LINES:])

    def add_by_symbol(self, bars: pd.DataFrame, lines: list[Line]) -> None:
        """Remember the lines of each symbol's last few bars. The index of `bars` holds positions in `lines`."""
        for symbol, position in zip(bars["symbol"].tolist(), bars.index.tolist(), strict=True):
            self._by_symbol[symbol].append(lines[position])


class LineReader:
    """Turns the lines of one file or pipe into bars, as they arrive.

    The first lines wait until they hold a bar, which shows where the header ends. After that, each batch of lines is
    parsed as a small file: the header, some lines that were read before, and the new lines.
    """

    def __init__(self, name: str, path: PurePath, settings: ReadSettings, faults: FeedFaults) -> None:
        self.name = name
        self.path = path
        self.settings = settings
        self.faults = faults
        self.start_error: InputError | None = None  # why the lines so far hold no bar, until one is found
        self._line_count = 0
        self._waiting: list[Line] = []  # the lines so far, until a bar is found
        self._header: list[Line] | None = None  # None until a bar is found
        self._context = _Context()
        self._separator = ""  # empty for JSON
        self._field_count = 0  # of the first bar's line
        self._inferred_settings: dict[str, Any] = {}

    def read(self, texts: list[str]) -> list[TableBars]:
        """Parse the next complete lines of a live feed, and return their bars. Skip malformed lines, with a warning."""
        lines = []
        for text in texts:
            self._line_count += 1
            if _UNDECODED_BYTE.search(text):
                self._skip(Line(self._line_count, text), "it is in another encoding, which --encoding can name")
            elif text.strip():
                lines.append(Line(self._line_count, text.removeprefix("\ufeff")))
        if self._header is not None:
            return self._read_rows(lines)
        self._waiting += lines
        return self._read_start() if lines else []

    def _read_start(self) -> list[TableBars]:
        """Find the header and first bar in the buffered lines, and return their bars, or [] if more lines are needed.

        All the lines are parsed first, since any of them may show the date format. If that fails, shorter and shorter
        prefixes are tried, in case a later line is malformed.
        """
        lines = self._waiting
        self.start_error = None
        shorter = [size for size in (LONG_START_LINES, *range(FIRST_BAR_LINES - 1, 0, -1)) if size < len(lines)]
        for size in (len(lines), *shorter):
            try:
                parts, report = self._parse(lines[:size], context_rows=0)
            except AmbiguityError:
                raise
            except InputError as error:
                self.start_error = self.start_error or error
                continue
            header_length = size - report.rows
            self._learn_layout(lines[:header_length], parts, report)
            return self._read_rows(lines[header_length:])
        dated_lines = sum(bool(_DATE.search(line.text)) for line in lines)
        if dated_lines >= MIN_DATED_LINES and self.start_error is not None:
            raise self.start_error
        return []

    def _learn_layout(self, header: list[Line], parts: list[TableBars], report: _LineReport) -> None:
        """Remember the header, the separator and the first bar's line, from the first lines that could be parsed."""
        first_row = min(part.bars.index.min() % report.rows for part in parts)
        first_bar = self._waiting[len(header) + first_row]
        self._header = header
        self._waiting = []
        self.start_error = None
        self._context.add([first_bar])
        self._separator = report.layout.get("separator", "")
        self._field_count = self._count_fields(first_bar.text)
        for notice in report.notices():
            # Notices about single rows are sent when those rows are read, which comes next.
            if "line" not in notice.removeprefix(self.name):
                self.faults.notify(notice)

    def _read_rows(self, lines: list[Line]) -> list[TableBars]:
        """Return the bars in these lines from below the header, skipping the lines that have too few fields."""
        complete = []
        for line in lines:
            if self._count_fields(line.text) >= self._field_count:
                complete.append(line)
            else:
                self._skip(line, "it is cut short")
        return self._read_or_bisect(complete) if complete else []

    def _read_or_bisect(self, lines: list[Line]) -> list[TableBars]:
        """Return the bars in these lines, skipping and reporting any line that cannot be parsed.

        If the lines fail to parse together, each half is tried in turn, until the bad lines are isolated.
        """
        assert self._header is not None
        # The first bar is in the context before it is read. Parsed twice, its dividend or split would count as a copy.
        new_lines = set(lines)
        context = [line for line in self._context.lines() if line not in new_lines]
        try:
            parts, report = self._parse(self._header + context + lines, len(context))
            if report.rows != len(context) + len(lines):
                raise InputError("it is not one bar.")
        except AmbiguityError:
            raise  # only the user can resolve this, and no single line is at fault
        except InputError as error:
            if len(lines) == 1:
                self._skip(lines[0], self._cause(error, lines[0]))
                return []
            middle = len(lines) // 2
            return self._read_or_bisect(lines[:middle]) + self._read_or_bisect(lines[middle:])

        parts = [part._replace(bars=_new_bars(part.bars, report)) for part in parts]
        good_rows = np.unique(np.concatenate([part.bars.index for part in parts]))
        if not self.settings.symbol:  # with that setting, lines of other symbols give no bars either
            self.faults.skipped["malformed"] += len(lines) - len(good_rows)
        self._context.add([lines[row] for row in good_rows[-CONTEXT_LINES:]])
        for part in parts:
            self._context.add_by_symbol(part.bars, lines)
        for notice in report.notices():
            self.faults.notify(notice)
        return parts

    def _parse(self, lines: list[Line], context_rows: int) -> tuple[list[TableBars], _LineReport]:
        """Parse these lines as if they were a whole file, and return its tables of bars and the warnings about them.

        The first `context_rows` lines below the header were parsed in an earlier batch, so they are not warned of
        again.
        """
        texts = [line.text for line in lines]
        text = f"[{','.join(texts)}]" if is_json_line(texts[0]) else "\n".join(texts) + "\n"
        report = _LineReport(
            self.name, inferred_settings=dict(self._inferred_settings), lines=lines, context_rows=context_rows
        )
        # Any symbol's bar will do for finding the header.
        symbol = None if self._header is None else self.settings.symbol
        settings = self.settings.model_copy(update={"encoding": "utf-8", "symbol": symbol})
        parts = read_chunk(text.encode(), self.path, settings, report)
        self._inferred_settings = report.inferred_settings
        return parts, report

    def _count_fields(self, text: str) -> int:
        """Return the number of fields in a line of delimited text, or 0 if the feed is JSON."""
        if not self._separator:
            return 0
        if self._separator == " ":
            return len(text.split())
        if '"' in text:
            return len(split_line(text, self._separator))
        return text.count(self._separator) + 1

    def _cause(self, error: InputError, line: Line) -> str:
        """Return why a line is being skipped: the first sentence of `error`, citing the line's number in the feed."""
        message = str(error).removeprefix(self.name).lstrip(": ")
        first_sentence = re.split(r"\. [A-Z]", message)[0].rstrip(".")
        return re.sub(r"line \d+", f"line {line.number}", first_sentence)

    def _skip(self, line: Line, cause: str) -> None:
        """Count a line as malformed, and tell the user why."""
        self.faults.skip("malformed", 1, f"{self.name}: skipped line {line.number}, which is malformed: {cause}.")


def _new_bars(bars: pd.DataFrame, report: _LineReport) -> pd.DataFrame:
    """Return only the bars that came from a feed's newly arrived lines, indexed from 0 at the first new line.

    Each batch is parsed with `report.context_rows` earlier lines in front of it, whose bars are dropped here.
    """
    bars = bars.set_axis(bars.index % report.rows - report.context_rows)
    return bars[bars.index >= 0]

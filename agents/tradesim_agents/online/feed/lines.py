"""Bars from text that comes a few lines at a time. The reader does the reading; a line that it refuses is left out."""

import io
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.adjusting import adjusted
from tradesim.market.reading.checks import check_others, check_prices
from tradesim.market.reading.header import split_line
from tradesim.market.reading.joining import Piece
from tradesim.market.reading.sources import File, read_tables
from tradesim.market.reading.standard import standardise
from tradesim.market.reading.table import NoRows, Report, Table, Undecided
from tradesim.market.settings import ReadSettings
from tradesim_agents.online.feed.faults import Faults

CONTEXT = 32  # good lines that are read again before new ones, so that the reader takes those the same way
FIRST_TRIES = 64  # lines in which the first bar must be found


class Line(NamedTuple):
    number: int
    text: str


def pieces(tables: list[Table], path: PurePath, settings: ReadSettings, report: Report) -> list[Piece]:
    """Checked bars in the file's own order, which tells a late bar from a timely one."""
    found = []
    for table in tables:
        try:
            bars, named = standardise(table, settings, report)
        except NoRows:
            continue
        if settings.symbol:
            bars = bars[bars["symbol"].isin(settings.symbol) | (not named)]
        if len(bars):
            bars = check_others(check_prices(bars, report), report)
            bars = adjusted(bars, report, live=True) if settings.adjust else bars
        found.append(Piece(bars, named, path))
    if not found:
        raise NoRows(f"{report.name} has no rows with prices.")
    return found


@dataclass
class _LineReport(Report):
    """Names rows by their lines in the whole stream, and says nothing of those that were read before."""

    lines: list[Line] = field(default_factory=list)
    old: int = 0

    def where(self, row: int) -> str:
        return f"line {self.lines[row % len(self.lines)].number}"

    def count(self, message: str, rows: pd.DataFrame | pd.Series, marked: np.ndarray) -> None:
        super().count(message, rows, marked & (rows.index.to_numpy() % len(self.lines) >= self.old))

    def note(self, message: str) -> None:
        if not self.old:
            super().note(message)


class LineReader:
    def __init__(self, name: str, path: PurePath, settings: ReadSettings, faults: Faults) -> None:
        self.name, self.path, self.settings, self.faults = name, path, settings, faults
        self.count, self.fields, self.separator = 0, 0, ""
        self.header: list[Line] = []
        self.context: list[Line] = []
        self.waiting: list[Line] = []  # until the first bar shows where the header ends
        self.settled: dict[str, Any] = {}
        self.unread: InputError | None = None

    def read(self, texts: list[str]) -> list[Piece]:
        lines = []
        for text in texts:
            self.count += 1
            if re.search("[\ud800-\udfff]", text):
                self._refuse(Line(self.count, text), "it is in another encoding, which --encoding can name")
            elif text.strip():
                lines.append(Line(self.count, text.removeprefix("\ufeff")))
        if self.context:
            return self._sift(lines)
        self.waiting += lines
        return self._begin() if lines else []

    def _begin(self) -> list[Piece]:
        """Try all the lines, since any may settle how dates are written; then fewer, in case some are malformed."""
        lines, self.unread = self.waiting, None
        sizes = sorted({len(lines), *(size for size in (1024, *range(FIRST_TRIES)) if 0 < size < len(lines))})
        for size in reversed(sizes):
            try:
                found, rows, report = self._parse(lines[:size])
            except Undecided:
                raise
            except InputError as error:
                self.unread = self.unread or error
                continue
            self.header, self.waiting, self.unread = lines[: size - rows], [], None
            self.context = [lines[size - rows + min(piece.bars.index.min() % rows for piece in found)]]
            self.separator, self.settled = report.layout.get("separator", ""), report.settled
            self.fields = self._width(self.context[0].text)
            for notice in report.notices():
                if "line" not in notice.removeprefix(self.name):  # those about rows are told as the rows are read
                    self.faults.tell(notice)
            return self._sift(lines[size - rows :])
        dated = sum(bool(re.search(r"\d{4}|\d[./-]\d+[./-]\d", line.text)) for line in lines)
        if dated >= 3 and self.unread is not None:
            raise self.unread
        return []

    def _sift(self, lines: list[Line]) -> list[Piece]:
        whole = []
        for line in lines:
            if self._width(line.text) >= self.fields:
                whole.append(line)
            else:
                self._refuse(line, "it is cut short")
        return self._halve(whole) if whole else []

    def _halve(self, lines: list[Line]) -> list[Piece]:
        old = len(self.context)
        try:
            found, rows, report = self._parse(self.header + self.context + lines)
            if rows != old + len(lines):
                raise InputError("it is not one bar.")
        except Undecided:
            raise  # a question for the user, and no fault of one line
        except InputError as error:
            if len(lines) > 1:
                return self._halve(lines[: len(lines) // 2]) + self._halve(lines[len(lines) // 2 :])
            cause = re.split(r"\. [A-Z]", str(error).removeprefix(self.name).lstrip(": "))[0].rstrip(".")
            self._refuse(lines[0], re.sub(r"line \d+", f"line {lines[0].number}", cause))
            return []
        for piece in found:
            piece.bars = piece.bars.set_axis(piece.bars.index % rows - old)
            piece.bars = piece.bars[piece.bars.index >= 0]
        good = np.unique(np.concatenate([piece.bars.index for piece in found]))
        if not self.settings.symbol:
            self.faults["malformed"] += len(lines) - len(good)
        self.context = (self.context + [lines[at] for at in good[-CONTEXT:]])[-CONTEXT:]
        for notice in report.notices():
            self.faults.tell(notice)
        return found

    def _parse(self, lines: list[Line]) -> tuple[list[Piece], int, Report]:
        texts = [line.text for line in lines]
        text = f"[{','.join(texts)}]" if is_json_line(texts[0]) else "\n".join(texts) + "\n"
        report = _LineReport(self.name, settled=dict(self.settled), old=len(self.context))
        tables = read_tables(File(self.name, self.path, partial(io.BytesIO, text.encode())), "utf-8", report)
        rows = len(tables[0])
        report.lines = lines[max(len(lines) - rows, 0) :]
        settings = self.settings if self.context else self.settings.model_copy(update={"symbol": None})
        found = pieces(tables, self.path, settings, report)
        self.settled = report.settled
        return found, rows, report

    def _width(self, text: str) -> int:
        if self.separator in ("", " "):
            return len(text.split()) if self.separator else 0
        return len(split_line(text, self.separator)) if '"' in text else text.count(self.separator) + 1

    def _refuse(self, line: Line, cause: str) -> None:
        self.faults.add("malformed", 1, f"{self.name}: skipped line {line.number}, which is malformed: {cause}.")


def is_json_line(text: str) -> bool:
    """Whether it is one bar as a JSON object or array, and not the start of a larger document."""
    return re.fullmatch(r'\s*(\{\s*"[^\[]*\}|\[[^\[{]*,[^\[{]*\])\s*', text) is not None

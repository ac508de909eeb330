"""Bars from text that comes a few lines at a time. The reader does the reading; a line that it refuses is left out."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.growing import Piece, is_json_line, read_unsorted
from tradesim.market.reading.report import ReadReport, Undecided
from tradesim.market.reading.tables.header import split_line
from tradesim.market.settings import ReadSettings
from tradesim_agents.online.feed.faults import Faults

CONTEXT = 32  # good lines that are read again before new ones, so that the reader takes those the same way
FIRST_TRIES = 64  # lines in which the first bar must be found


class Line(NamedTuple):
    number: int
    text: str


@dataclass
class _LineReport(ReadReport):
    """Names rows by their lines in the whole stream, and says nothing of those that were read before."""

    lines: list[Line] = field(default_factory=list)
    old: int = 0
    rows: int = 0

    def number_rows(self, name: str, first_line: int | None, table_rows: int, rows: int) -> pd.RangeIndex:
        if not self.rows:  # the lines above the rows are the header
            self.rows, self.lines = table_rows, self.lines[-table_rows:]
        return super().number_rows(name, first_line, table_rows, rows)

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
                pieces, rows, report = self._parse(lines[:size])
            except Undecided:
                raise
            except InputError as error:
                self.unread = self.unread or error
                continue
            self.header, self.waiting, self.unread = lines[: size - rows], [], None
            self.context = [lines[size - rows + min(piece.bars.index.min() % rows for piece in pieces)]]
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
            pieces, rows, report = self._parse(self.header + self.context + lines)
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
        renumbered = (piece.bars.set_axis(piece.bars.index % rows - old) for piece in pieces)
        pieces = [piece._replace(bars=bars[bars.index >= 0]) for piece, bars in zip(pieces, renumbered, strict=True)]
        good = np.unique(np.concatenate([piece.bars.index for piece in pieces]))
        if not self.settings.symbol:
            self.faults["malformed"] += len(lines) - len(good)
        self.context = (self.context + [lines[at] for at in good[-CONTEXT:]])[-CONTEXT:]
        for notice in report.notices():
            self.faults.tell(notice)
        return pieces

    def _parse(self, lines: list[Line]) -> tuple[list[Piece], int, ReadReport]:
        texts = [line.text for line in lines]
        text = f"[{','.join(texts)}]" if is_json_line(texts[0]) else "\n".join(texts) + "\n"
        report = _LineReport(self.name, settled=dict(self.settled), lines=lines, old=len(self.context))
        symbol = self.settings.symbol if self.context else None
        settings = self.settings.model_copy(update={"encoding": "utf-8", "symbol": symbol})
        pieces = read_unsorted(text.encode(), self.path, settings, report)
        self.settled = report.settled
        return pieces, report.rows, report

    def _width(self, text: str) -> int:
        if self.separator in ("", " "):
            return len(text.split()) if self.separator else 0
        return len(split_line(text, self.separator)) if '"' in text else text.count(self.separator) + 1

    def _refuse(self, line: Line, cause: str) -> None:
        self.faults.add("malformed", 1, f"{self.name}: skipped line {line.number}, which is malformed: {cause}.")

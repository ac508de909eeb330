"""New bars from a growing file, a growing folder or a pipe."""

import codecs
import os
import queue
import re
import threading
import time
from contextlib import ExitStack
from pathlib import Path, PurePath

import pandas as pd

from tradesim.errors import InputError
from tradesim.files import storable
from tradesim.market.reading.files import HEAD_BYTES, BarFile, find_files, not_text
from tradesim.market.reading.growing import Piece, line_encoding, read_unsorted
from tradesim.market.reading.limits import MAX_LINE_CHARS
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, remember_zones, zones_by_symbol
from tradesim.market.settings import ReadSettings
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.feed.faults import Faults
from tradesim_agents.online.feed.lines import LineReader

STDIN = "-"
POLL_SECONDS = 0.05
_SEAM = 256  # bytes that must be unchanged for a file to count as having grown, and not as rewritten


class Stream:
    """One file or pipe. Text is read as its lines are finished, and any other form when it is whole."""

    def __init__(self, name: str, path: PurePath, settings: ReadSettings, faults: Faults) -> None:
        self.name, self.path, self.settings, self.faults = name, path, settings, faults
        self.restart()

    def restart(self) -> None:
        self.lines = LineReader(self.name, self.path, self.settings, self.faults)
        self.decoder: codecs.IncrementalDecoder | None = None
        self.unknown, self.rest, self.offset, self.seam = b"", "", 0, b""

    def add(self, content: bytes) -> list[Piece]:
        self.offset, self.seam = self.offset + len(content), (self.seam + content[-_SEAM:])[-_SEAM:]
        if self.decoder is None:
            known_whole, self.unknown = len(self.unknown) >= HEAD_BYTES, self.unknown + content
            if known_whole:  # its start has shown that it is not lines
                return []
            if not (encoding := line_encoding(self.unknown, self.settings)):
                return []
            # A byte that does not fit is kept as a lone surrogate, so that it costs one line and not the whole feed.
            self.decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            self.encoding, content, self.unknown = encoding, self.unknown, b""
        try:
            text = self.rest + self.decoder.decode(content)
        except UnicodeError as error:
            raise not_text(self.name, self.encoding, error) from None
        # A line may be finished by \r alone, so the \n of a \r\n can come later.
        text = text.removeprefix("\n") if self.seam[: -len(content)].endswith(b"\r") else text
        *whole, self.rest = re.split(r"\r\n|\n|\r", text)
        if len(self.rest) > MAX_LINE_CHARS:
            raise InputError(f"{self.name} has a line of over {MAX_LINE_CHARS:,} characters. A bar should be a line.")
        return self.lines.read(whole)

    def whole(self) -> list[Piece]:
        """Of what is not lines of text."""
        report = ReadReport(self.name)
        pieces = read_unsorted(self.unknown, self.path, self.settings, report)
        for notice in report.notices():
            self.faults.tell(notice)
        return [piece._replace(bars=piece.bars.sort_values("timestamp", kind="stable")) for piece in pieces]

    def grown(self, file: BarFile) -> list[Piece]:
        with file.open() as stream:
            stream.seek(self.offset - len(self.seam))
            if self.decoder is None or stream.read(len(self.seam)) != self.seam:
                self.restart()
                stream.seek(0)
            from_start = not self.offset
            pieces = self.add(stream.read())
        if from_start and _newest_first(pieces):
            pieces = [
                piece._replace(bars=piece.bars[::-1].sort_values("timestamp", kind="stable")) for piece in pieces[::-1]
            ]
        try:
            return self.whole() if self.unknown else pieces
        except InputError as error:
            if len(self.unknown) > HEAD_BYTES or b"\0" in self.unknown or b"\n" in self.unknown:
                self.faults.tell(f"{error} It may be half-written, so it will be read again when it changes.")
            return []

    def close(self) -> None:
        if self.rest.strip():
            self.faults.add("malformed", 1, f"{self.name}: its last line is half-written, and was not traded.")


class PipeFeed:
    def __init__(self, source: str, settings: ReadSettings, faults: Faults) -> None:
        self.source = Stream("stdin" if source == STDIN else source, PurePath(), settings, faults)
        self.blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.ended = False
        threading.Thread(target=self._pump, args=(source,), daemon=True).start()

    def poll(self) -> pd.DataFrame | None:
        """The bars that have arrived, after waiting a moment for some."""
        try:
            blocks = [self.blocks.get(timeout=POLL_SECONDS)]
        except queue.Empty:
            return None
        blocks += [self.blocks.get() for _ in range(self.blocks.qsize())]
        self.ended, source = not blocks[-1], self.source
        pieces = source.add(b"".join(blocks)) if blocks[0] else []
        if self.ended:
            pieces += source.whole() if source.unknown else []
            if source.lines.unread:
                raise source.lines.unread
        return _joined(pieces)

    def close(self) -> None:
        self.source.close()

    def _pump(self, source: str) -> None:
        try:
            descriptor = 0 if source == STDIN else os.open(source, os.O_RDONLY)
            while block := os.read(descriptor, 2**20):
                self.blocks.put(block)
        except OSError:
            pass  # a pipe that cannot be read has ended
        self.blocks.put(b"")


class FileFeed:
    ended = False

    def __init__(self, source: str, settings: ReadSettings, faults: Faults, state: LoopState) -> None:
        self.source, self.settings, self.faults, self.state = source, settings, faults, state
        self.path = Path(source).expanduser()
        self.sources: dict[PurePath, Stream] = {}
        self.marks: dict[PurePath, tuple[int, ...]] = {}

    def poll(self) -> pd.DataFrame | None:
        by_file: list[list[Piece]] = []
        with ExitStack() as stack:
            try:
                files = find_files(ReadReport(self.source), stack)
            except InputError:  # an empty folder, or a file that is being replaced
                files = []
            for file in files:
                try:
                    by_file.append([piece for piece in self._changes(file) if len(piece.bars)])
                except OSError as error:
                    self.faults.tell(f"Cannot read {file.name}: {error.strerror}.")
        if not any(by_file):
            time.sleep(POLL_SECONDS)
            return None
        by_file = sorted(filter(None, by_file), key=lambda pieces: pieces[0].bars["timestamp"].iloc[0])
        series = {_series(file.path) for file in files}
        return _joined([self._named(piece, series) for pieces in by_file for piece in pieces])

    def close(self) -> None:
        for source in self.sources.values():
            source.close()

    def _changes(self, file: BarFile) -> list[Piece]:
        on_disk = next(path for path in map(Path, (file.path, *file.path.parents)) if path.exists())  # or its archive
        status = on_disk.stat()
        if self.marks.get(file.path) == (mark := (status.st_size, status.st_mtime_ns, status.st_ino)):
            return []
        self.marks[file.path] = mark
        if file.path not in self.sources:
            self.sources[file.path] = Stream(file.name, file.path, self.settings, self.faults)
        return self.sources[file.path].grown(file)

    def _named(self, piece: Piece, series: set[str]) -> Piece:
        """A name must not change as more files arrive, so the state remembers which files went without one."""
        name, state = _series(piece.path), self.state
        if piece.named or self.path.is_file():
            return piece
        if state.lone_file is None and len(series) == 1 and name not in state.symbols:
            state.lone_file = name
        name = UNNAMED_SYMBOL if name == state.lone_file else name
        bars = piece.bars.assign(symbol=pd.Categorical([name] * len(piece.bars)))
        return Piece(bars if name in (self.settings.symbol or [name]) else bars[:0], True, piece.path)


def _newest_first(pieces: list[Piece]) -> bool:
    """Any other file keeps its order, which is what tells a mistyped time from a true one."""
    if (bars := _joined(pieces)) is None:
        return False
    steps = bars.groupby("symbol", observed=True)["timestamp"].diff()
    return bool((steps < pd.Timedelta(0)).sum() > (steps > pd.Timedelta(0)).sum())


def _series(path: PurePath) -> str:
    """A file's name without its endings, and without the date or number of a piece."""
    stem = re.sub(r"(\.[A-Za-z][A-Za-z0-9]{1,6})+$", "", storable(path.name))
    return re.sub(r"[-_. ]*\d[-_.:\dTZ ]*$", "", stem) or UNNAMED_SYMBOL


def _joined(pieces: list[Piece]) -> pd.DataFrame | None:
    frames = [piece.bars for piece in pieces if len(piece.bars)]
    if len(frames) <= 1:
        return frames[0] if frames else None
    bars = pd.concat(frames, ignore_index=True)
    bars = bars.assign(symbol=bars["symbol"].astype(str).astype("category"))
    remember_zones(bars, {name: zone for frame in frames for name, zone in zones_by_symbol(frame).items()})
    return bars

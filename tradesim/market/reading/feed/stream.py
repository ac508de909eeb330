"""Turns the bytes of one growing file or pipe into bars."""

import codecs
import re
from pathlib import PurePath

import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.feed.chunks import read_chunk
from tradesim.market.reading.feed.faults import FeedFaults
from tradesim.market.reading.feed.lines import LineReader, is_json_line
from tradesim.market.reading.files.encoding import SAMPLE_BYTES, decoding_error, find_encoding
from tradesim.market.reading.files.opening import HEAD_BYTES, BarFile
from tradesim.market.reading.limits import MAX_LINE_CHARS
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import TRUSTED, remember_zones, zones_by_symbol
from tradesim.market.reading.tables.json_bars import looks_like_json
from tradesim.market.reading.values import TableBars
from tradesim.market.settings import ReadSettings

TAIL_BYTES = 256  # a file has grown, and not been rewritten, if this many of the last bytes read are unchanged
_BINARY_SIGNATURES = (b"PAR1", b"BZh")  # parquet and bzip2, which begin with printable characters


class ByteStream:
    """The bytes of one file or pipe, turned into bars as they arrive.

    Text with one bar on each line is read as its lines are finished. Any other format is read once it is whole.
    """

    def __init__(self, name: str, path: PurePath, settings: ReadSettings, faults: FeedFaults) -> None:
        self.name = name
        self.path = path
        self.settings = settings
        self.faults = faults
        self._restart()

    def _restart(self) -> None:
        """Forget everything that has been read, so that the next bytes are taken as the start of the file."""
        self._lines = LineReader(self.name, self.path, self.settings, self.faults)
        self._encoding = ""
        self._decoder: codecs.IncrementalDecoder | None = None  # set once the bytes are known to be lines of text
        self._undecoded = b""  # all the bytes so far, while there is no decoder
        self._unfinished_line = ""
        self._bytes_read = 0
        self._tail = b""

    def append(self, content: bytes) -> list[TableBars]:
        """Take the stream's next bytes, and return the bars of the lines that they finish."""
        self._bytes_read += len(content)
        self._tail = (self._tail + content[-TAIL_BYTES:])[-TAIL_BYTES:]
        if self._decoder is None:
            is_other_format = len(self._undecoded) >= HEAD_BYTES  # lines would have been recognised by now
            self._undecoded += content
            encoding = None if is_other_format else _line_encoding(self._undecoded, self.settings)
            if encoding is None:
                return []
            self._encoding = encoding
            # A byte that does not fit is kept as a lone surrogate, so that it costs one line and not the whole feed.
            self._decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
            content = self._undecoded
            self._undecoded = b""
        try:
            text = self._unfinished_line + self._decoder.decode(content)
        except UnicodeError as error:
            raise decoding_error(self.name, self._encoding, error) from None

        # A \r alone finishes a line, so the \n of a \r\n may belong to a line that has been read already.
        if self._tail[: -len(content)].endswith(b"\r"):
            text = text.removeprefix("\n")
        *finished, self._unfinished_line = re.split(r"\r\n|\n|\r", text)
        if len(self._unfinished_line) > MAX_LINE_CHARS:
            raise InputError(f"{self.name} has a line of over {MAX_LINE_CHARS:,} characters. A bar should be a line.")
        return self._lines.read(finished)

    def read_changes(self, file: BarFile) -> list[TableBars]:
        """Return the bars that were appended to the file since the last call, or all its bars if it was rewritten."""
        with file.open() as opened:
            opened.seek(self._bytes_read - len(self._tail))
            if self._decoder is None or opened.read(len(self._tail)) != self._tail:
                self._restart()
                opened.seek(0)
            is_from_start = self._bytes_read == 0
            parts = self.append(opened.read())
        if self._undecoded:
            return self._read_whole_if_complete()
        # Any other file keeps its order, which is what tells a mistyped time from a true one.
        if is_from_start and _is_newest_first(parts):
            return [part._replace(bars=_sort_by_time(part.bars[::-1])) for part in reversed(parts)]
        return parts

    def finish(self) -> list[TableBars]:
        """Return the bars that could not be read until the pipe closed. Raise if its lines never held a bar."""
        parts = self._read_whole() if self._undecoded else []
        if self._lines.start_error:
            raise self._lines.start_error
        return parts

    def close(self) -> None:
        """Report a last line that has no line break as malformed, since it may have been cut short."""
        if self._unfinished_line.strip():
            self.faults.skip("malformed", 1, f"{self.name}: its last line is half-written, and was not traded.")

    def _read_whole(self) -> list[TableBars]:
        """Return all the bars, in time order, of a stream that is not lines of text, such as a parquet file."""
        report = ReadReport(self.name)
        parts = read_chunk(self._undecoded, self.path, self.settings, report)
        for notice in report.notices():
            self.faults.notify(notice)
        return [part._replace(bars=_sort_by_time(part.bars)) for part in parts]

    def _read_whole_if_complete(self) -> list[TableBars]:
        """Return all the bars of a file that is not lines of text, or none if it cannot be read yet."""
        try:
            return self._read_whole()
        except InputError as error:
            content = self._undecoded
            may_be_first_line = len(content) <= HEAD_BYTES and b"\0" not in content and b"\n" not in content
            if not may_be_first_line:
                self.faults.notify(f"{error} It may be half-written, so it will be read again when it changes.")
            return []


def read_arrivals(name: str, table: pd.DataFrame, settings: ReadSettings, faults: FeedFaults) -> pd.DataFrame | None:
    """Return a table of newly arrived bars as a feed would give them, or None if it has no valid bar."""
    stream = ByteStream(name, PurePath(), settings, faults)
    return concat_parts(stream.append(table.to_parquet(index=False)) + stream.finish())


def concat_parts(parts: list[TableBars]) -> pd.DataFrame | None:
    """Return the bars of all these tables in one DataFrame, in the same order, or None if there are no bars."""
    frames = [part.bars for part in parts if len(part.bars)]
    if len(frames) <= 1:
        return frames[0] if frames else None
    bars = pd.concat(frames, ignore_index=True)
    bars = bars.assign(symbol=bars["symbol"].astype(str).astype("category"))
    zones = {symbol: zone for frame in frames for symbol, zone in zones_by_symbol(frame).items()}
    remember_zones(bars, zones)
    if trusted := {frame.attrs[TRUSTED] for frame in frames if TRUSTED in frame.attrs}:
        bars.attrs[TRUSTED] = ",".join(sorted(trusted))
    return bars


def _line_encoding(start: bytes, settings: ReadSettings) -> str | None:
    """Return the encoding of these first bytes if they surely begin text with one bar on each line, or else None."""
    encoding = settings.encoding or find_encoding(start[:SAMPLE_BYTES])
    try:
        text = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(start[:HEAD_BYTES])
    except UnicodeError:
        return None
    text = text.lstrip("\ufeff").lstrip()
    first_line = re.match(r"([^\r\n]*)[\r\n]", text)
    has_control_characters = "\0" in text or re.search(r"[\x01-\x08]", text[:64])
    if not first_line or has_control_characters or start.startswith(_BINARY_SIGNATURES):
        return None
    is_json_document = looks_like_json(text) and not is_json_line(first_line[1])
    return None if is_json_document else encoding


def _sort_by_time(bars: pd.DataFrame) -> pd.DataFrame:
    """Return the bars sorted by time, with equal times kept in their order."""
    return bars.sort_values("timestamp", kind="stable")


def _is_newest_first(parts: list[TableBars]) -> bool:
    """Return whether time runs backward more often than forward from one bar of a symbol to its next."""
    bars = concat_parts(parts)
    if bars is None:
        return False
    steps = bars.groupby("symbol", observed=True)["timestamp"].diff()
    return bool((steps < pd.Timedelta(0)).sum() > (steps > pd.Timedelta(0)).sum())

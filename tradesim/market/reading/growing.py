"""The reader as a feed uses it, on a source that is still being written."""

import codecs
import io
import re
from contextlib import suppress
from functools import partial
from pathlib import PurePath

from tradesim.market.reading.bars.adjusting import adjusted
from tradesim.market.reading.bars.checks import checked
from tradesim.market.reading.columns import label_columns
from tradesim.market.reading.files import HEAD_BYTES, SAMPLE_BYTES, BarFile, find_encoding
from tradesim.market.reading.report import NoRows, ReadReport, Undecided
from tradesim.market.reading.schema import BAR_RETURN
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.tables.json_bars import looks_like_json
from tradesim.market.reading.values import Piece, read_values
from tradesim.market.settings import ReadSettings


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
                bars = checked(bars, report)
                bars = adjusted(bars, settings, report, live=True) if settings.adjust else bars
            pieces.append(Piece(bars, named, path))
    if not pieces:
        raise NoRows(f"{report.name} has no rows with prices.")
    return pieces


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

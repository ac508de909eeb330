"""Bars in JSON: rows as arrays or objects, columns as arrays, and any of these inside a service's reply."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading import limits
from tradesim.market.reading.files import read_whole
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.notation.times import looks_like_time, zone_in_label
from tradesim.market.reading.report import NoRows
from tradesim.market.reading.tables.frames import from_frame
from tradesim.market.reading.tables.raw import RawTable

DEEPEST = 6


def looks_like_json(head: str) -> bool:
    return re.match(r'\ufeff?\s*(\{\s*["}]|\[\s*[\[{\]])', head) is not None


def read_json(stream: IO[bytes], encoding: str, name: str) -> list[RawTable]:
    text = read_whole(stream, limits.MAX_JSON_BYTES, name).decode(encoding)
    try:
        document = _parse(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error.msg}, at line {error.lineno}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{name} is JSON, but not a list of bars.") from None
    if not (frames := list(_frames(document, "", 0))):
        kind = InputError if document else NoRows
        raise kind(f"{name} holds no bars. Expected a list of rows such as [time, open, high, low, close, volume].")
    # Several lists of one shape, side by side, are keyed by their symbols.
    largest = max((frame for _, frame in frames), key=lambda frame: (_has_close(frame.columns), frame.size))
    alike = [(label, frame) for label, frame in frames if list(frame.columns) == list(largest.columns)]
    stated = re.search(r'(?i)"(?:\d\. )?time ?zone"\s*:\s*"([^"]*)"', text[:2_000])
    zone, keyed = zone_in_label(stated[1]) if stated else None, len(alike) > 1
    return [
        replace(table, symbol=label if keyed else None, zone=zone)
        for label, frame in alike
        for table in from_frame(frame, f"{name} ({label})" if keyed else name, "JSON")
    ]


def _has_close(names: Iterable[Any]) -> bool:
    return any(fits(str(name), "close") for name in names)


def _parse(text: str) -> Any:
    """One value, or a list of those that follow each other, as with one to a line."""
    decoder, blank, values, position = json.JSONDecoder(), re.compile(r"\s*"), [], 0
    while (gap := blank.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _frames(node: Any, label: str, depth: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Every table in the document, with the key that it is under."""
    if depth > DEEPEST or not isinstance(node, dict | list) or not node:
        return
    if isinstance(node, list):
        rows = [row for row in node if row is not None]
        if all(isinstance(row, list) for row in rows) and rows and rows[0] and not _nested(rows[0][0]):
            headed = all(isinstance(cell, str) and not re.search(r"\d{2}", cell) for cell in rows[0])
            frame = _from_rows(rows[headed:])
            yield label, frame.rename(columns=dict(enumerate(rows[0]))) if headed else frame
        elif rows and all(isinstance(row, dict) for row in rows) and not _holds_lists(rows[0]):
            yield label, pd.json_normalize(rows) if any(map(_nested, rows[0].values())) else pd.DataFrame(rows)
        else:
            for row in rows[:1_000]:
                yield from _frames(row, _symbol_of(row) or label, depth + 1)
    elif (frame := _keyed_frame(node)) is not None:
        yield label, frame
    else:
        for name, child in node.items():
            yield from _frames(child, _symbol_of(node) or name, depth + 1)


def _from_rows(rows: list[list[Any]]) -> pd.DataFrame:
    limits.check_size("The JSON", len(rows), max(map(len, rows), default=0))
    return pd.DataFrame(rows)


def _keyed_frame(node: dict[str, Any]) -> pd.DataFrame | None:
    names = node.get("columns") or node.get("column_names")
    rows = node.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        frame = _from_rows(rows).rename(columns=dict(enumerate(map(str, names))))
        index = node.get("index")
        return frame.set_axis(index) if isinstance(index, list) and len(index) == len(frame) else frame
    if all(isinstance(child, dict) and not any(map(_nested, child.values())) for child in node.values()):
        if looks_like_time(next(iter(node))):
            return pd.DataFrame(list(node.values()), index=list(node))
        if _has_close(node):
            return pd.DataFrame(node)
        if all(name.isdecimal() for name in node):
            return pd.DataFrame(list(node.values()))
    if any(fits(name, "timestamp") and _is_column(child) for name, child in node.items()):
        columns = dict(_columns(node, 0))
        length = max(map(len, columns.values()))
        return pd.DataFrame({name: values for name, values in columns.items() if len(values) == length})
    return None


def _columns(node: Any, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """The arrays of values at any depth: Yahoo keeps the prices two levels below their times."""
    if isinstance(node, list) and len(node) == 1:
        node = node[0]
    if isinstance(node, dict) and depth <= DEEPEST:
        for name, child in node.items():
            if _is_column(child):
                yield name, child
            elif key(name) != "meta":
                yield from _columns(child, depth + 1)


def _nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not _nested(value[0])


def _holds_lists(row: dict[str, Any]) -> bool:
    is_bar = _has_close(name for name, value in row.items() if not _nested(value))
    return not is_bar and any(isinstance(value, list) for value in row.values())


def _symbol_of(node: Any) -> str | None:
    fields = node.items() if isinstance(node, dict) else ()
    return next((value for name, value in fields if fits(name, "symbol") and isinstance(value, str)), None)

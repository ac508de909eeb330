"""Bars in JSON: rows as arrays or objects, columns as arrays, and any of these inside a service's reply."""

import json
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.aliases import key, rank
from tradesim.market.reading.frames import from_frame
from tradesim.market.reading.table import NoRows, Table, check_size
from tradesim.market.reading.times import looks_like_time
from tradesim.market.reading.zones import zone_in_label

DEEPEST = 6


def looks_like_json(head: str) -> bool:
    return re.match(r'\ufeff?\s*(\{\s*["}]|\[\s*[\[{\]])', head) is not None


def read_json(text: str, name: str) -> list[Table]:
    try:
        document = _parse(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error.msg}, at line {error.lineno}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{name} is JSON, but not a list of bars.") from None
    found = list(_frames(document, "", 0))
    if not found:
        kind = InputError if document else NoRows
        raise kind(f"{name} holds no bars. Expected a list of rows such as [time, open, high, low, close, volume].")
    # Several lists of one shape, side by side, are keyed by their symbols.
    largest = max((frame for _, frame in found), key=lambda frame: (_has_prices(frame), frame.size))
    alike = [(label, frame) for label, frame in found if list(frame.columns) == list(largest.columns)]
    tables = []
    for label, frame in alike:
        for table in from_frame(frame, name if len(alike) == 1 else f"{name} ({label})", {"format": "JSON"}):
            table.symbol = label if len(alike) > 1 else None
            if stated := re.search(r'(?i)"(?:\d\. )?time ?zone"\s*:\s*"([^"]*)"', text[:2_000]):
                table.zone = zone_in_label(stated[1])
            tables.append(table)
    return tables


def _has_prices(frame: pd.DataFrame) -> bool:
    return any(rank(str(name), "close") is not None for name in frame.columns)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    decoder, rows, position = json.JSONDecoder(), [], 0
    blank = re.compile(r"\s*")
    while (gap := blank.match(text, position)) and gap.end() < len(text):  # one value to a line
        row, position = decoder.raw_decode(text, gap.end())
        rows.append(row)
    return rows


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
    width = max(map(len, rows), default=0)
    check_size("The JSON", len(rows), width)
    return pd.DataFrame([row + [None] * (width - len(row)) for row in rows])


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
        if any(rank(name, "close") is not None for name in node):
            return pd.DataFrame(node)
        if all(name.isdecimal() for name in node):
            return pd.DataFrame(list(node.values()))
    if any(rank(name, "timestamp") is not None and _is_column(child) for name, child in node.items()):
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
    is_bar = any(rank(name, "close") is not None and not _nested(value) for name, value in row.items())
    return not is_bar and any(isinstance(value, list) for value in row.values())


def _symbol_of(node: Any) -> str | None:
    if not isinstance(node, dict):
        return None
    return next(
        (value for name, value in node.items() if rank(name, "symbol") is not None and isinstance(value, str)), None
    )

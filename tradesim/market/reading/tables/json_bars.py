"""Reads bars in JSON: rows as arrays or objects, columns as arrays, or any of these inside a web service's reply."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading import limits
from tradesim.market.reading.files.opening import read_whole
from tradesim.market.reading.notation.names import matches_role, normalize_name
from tradesim.market.reading.notation.times import looks_like_time, zone_in_label
from tradesim.market.reading.report import NoRowsError
from tradesim.market.reading.tables.frames import tables_from_frame
from tradesim.market.reading.tables.raw import RawTable

MAX_DEPTH = 6  # of nesting, at which tables are still looked for
MAX_SEARCHED_ITEMS = 1_000  # of a list that is not itself a table
METADATA_CHARS = 2_000  # at the start of a document, which are searched for its time zone
_ZONE_FIELD = re.compile(r'(?i)"(?:\d\. )?time ?zone"\s*:\s*"([^"]*)"')
_NOT_SPACE = re.compile(r"\S")


def looks_like_json(head: str) -> bool:
    """Return whether a file's first characters open a JSON object, or an array of arrays or objects."""
    return re.match(r'\ufeff?\s*(\{\s*["}]|\[\s*[\[{\]])', head) is not None


def read_json(stream: IO[bytes], encoding: str, name: str) -> list[RawTable]:
    """Return the table of bars in a JSON file, or one for each symbol if it holds several with the same columns."""
    text = read_whole(stream, limits.MAX_JSON_BYTES, name).decode(encoding)
    try:
        document = _parse_values(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error.msg}, at line {error.lineno}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{name} is JSON, but not a list of bars.") from None
    found = list(_find_frames(document, label="", depth=0))
    if not found:
        error_type = InputError if document else NoRowsError
        raise error_type(
            f"{name} holds no bars. Expected a list of rows such as [time, open, high, low, close, volume]."
        )

    best = max((frame for _, frame in found), key=lambda frame: (_names_a_close(frame.columns), frame.size))
    alike = [(label, frame) for label, frame in found if list(frame.columns) == list(best.columns)]
    zone_field = _ZONE_FIELD.search(text[:METADATA_CHARS])
    zone = zone_in_label(zone_field[1]) if zone_field else None
    tables = []
    for label, frame in alike:
        # Several tables with the same columns are labelled with their symbols.
        symbol = label if len(alike) > 1 else None
        table_name = name if symbol is None else f"{name} ({symbol})"
        tables += [replace(table, symbol=symbol, zone=zone) for table in tables_from_frame(frame, table_name, "JSON")]
    return tables


def _parse_values(text: str) -> Any:
    """Return the JSON value in the text, or a list of them if several follow each other, as in JSON Lines."""
    decoder = json.JSONDecoder()
    values = []
    position = 0
    while start := _NOT_SPACE.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _find_frames(node: Any, label: str, depth: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield every table in a JSON value, with a label: the symbol named beside it, or else the key that it is under."""
    if depth > MAX_DEPTH or not _is_nested(node) or not node:
        return
    if isinstance(node, list):
        items = [item for item in node if item is not None]
        frame = _frame_from_list(items)
        children = ((_symbol_field(item) or label, item) for item in items[:MAX_SEARCHED_ITEMS])
    else:
        frame = _frame_from_object(node)
        children = ((_symbol_field(node) or key, child) for key, child in node.items())
    if frame is not None:
        yield label, frame
        return
    for child_label, child in children:
        yield from _find_frames(child, child_label, depth + 1)


def _frame_from_list(rows: list[Any]) -> pd.DataFrame | None:
    """Return a JSON array as a table if its items are rows, written as arrays or as objects. Otherwise return None."""
    if not rows:
        return None
    first_row = rows[0]
    if all(isinstance(row, list) for row in rows) and _is_flat_list(first_row):
        is_header = all(isinstance(cell, str) and not re.search(r"\d{2}", cell) for cell in first_row)
        if is_header:
            return _frame_from_arrays(rows[1:]).rename(columns=dict(enumerate(first_row)))
        return _frame_from_arrays(rows)
    if all(isinstance(row, dict) for row in rows) and not _wraps_lists(first_row):
        return pd.json_normalize(rows) if any(map(_is_nested, first_row.values())) else pd.DataFrame(rows)
    return None


def _frame_from_arrays(rows: list[list[Any]]) -> pd.DataFrame:
    """Return rows of cells as a DataFrame, after checking that it would not be too large."""
    limits.check_size("The JSON", len(rows), max(map(len, rows), default=0))
    return pd.DataFrame(rows)


def _frame_from_object(node: dict[str, Any]) -> pd.DataFrame | None:
    """Return a JSON object as a table if it is one, in any `orient` of pandas or as arrays of columns, or else None."""
    names = node.get("columns") or node.get("column_names")
    rows = node.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        frame = _frame_from_arrays(rows).rename(columns=dict(enumerate(map(str, names))))
        index = node.get("index")
        return frame.set_axis(index) if isinstance(index, list) and len(index) == len(frame) else frame

    if all(isinstance(child, dict) and not any(map(_is_nested, child.values())) for child in node.values()):
        if looks_like_time(next(iter(node))):  # rows, keyed by their times
            return pd.DataFrame(list(node.values()), index=list(node))
        if _names_a_close(node):  # columns, keyed by their names
            return pd.DataFrame(node)
        if all(key.isdecimal() for key in node):  # rows, keyed by their numbers
            return pd.DataFrame(list(node.values()))

    if any(matches_role(key, "timestamp") and _is_flat_list(child) for key, child in node.items()):
        columns = dict(_find_columns(node, depth=0))
        length = max(map(len, columns.values()))
        return pd.DataFrame({name: values for name, values in columns.items() if len(values) == length})
    return None


def _find_columns(node: Any, depth: int) -> Iterator[tuple[str, list[Any]]]:
    """Yield the key and the values of each flat array at any depth. Yahoo keeps prices two levels below their times."""
    if isinstance(node, list) and len(node) == 1:
        node = node[0]
    if not isinstance(node, dict) or depth > MAX_DEPTH:
        return
    for key, child in node.items():
        if _is_flat_list(child):
            yield key, child
        elif normalize_name(key) != "meta":
            yield from _find_columns(child, depth + 1)


def _names_a_close(names: Iterable[Any]) -> bool:
    """Return whether any of these keys or column labels is a name for the close."""
    return any(matches_role(str(name), "close") for name in names)


def _is_nested(value: Any) -> bool:
    """Return whether a JSON value is an object or an array."""
    return isinstance(value, dict | list)


def _is_flat_list(value: Any) -> bool:
    """Return whether a JSON value is an array that starts with a plain value, as a row or a column does."""
    return isinstance(value, list) and bool(value) and not _is_nested(value[0])


def _wraps_lists(item: dict[str, Any]) -> bool:
    """Return whether a JSON object is a wrapper around arrays, and not a bar with a close of its own."""
    is_bar = _names_a_close(key for key, value in item.items() if not _is_nested(value))
    return not is_bar and any(isinstance(value, list) for value in item.values())


def _symbol_field(node: Any) -> str | None:
    """Return the text in a JSON object's field named "symbol" or the like, or None if it has no such field."""
    if not isinstance(node, dict):
        return None
    return next((value for key, value in node.items() if matches_role(key, "symbol") and isinstance(value, str)), None)

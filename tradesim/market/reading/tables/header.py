"""The shape of delimited text, from its first lines: the separator, any titles, the header and the first bar."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from tradesim.errors import InputError
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.names import fits, has_role, key, rank
from tradesim.market.reading.notation.numbers import looks_like_number
from tradesim.market.reading.notation.times import looks_like_clock, looks_like_time
from tradesim.market.reading.report import NoRows
from tradesim.market.reading.tables.raw import clean_name

HEAD_LINES = 300
SEPARATORS = ("\t", ";", ",", "|")
_LEVEL_NAMES = ("", "price", "ticker", "tickers", "symbol", "symbols", "attributes")


class TextShape(NamedTuple):
    separator: str
    levels: list[list[str]]  # one list of names for each header line; all "" when there is no header
    start: int  # lines before the first bar
    titles: list[str]
    usual_fields: int


def split_line(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:  # a field of over 131,072 characters
        return [cell.strip() for cell in line.split(separator)]


def is_value(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_time(cell) or looks_like_clock(cell)


def _find_separator(lines: list[str]) -> str:
    """The one that cuts the most numbers and times out of the last lines."""
    filled = [line[:2_000] for line in lines if line.strip(" \t,;")]
    filled = filled[len(filled) // 2 :][:6] + filled[-3:]

    def score(separator: str) -> int:
        rows = [split_line(line, separator) for line in filled]
        return sum(is_value(cell) or has_role(cell) for row in rows if len(row) > 1 for cell in row)

    scores = {separator: score(separator) for separator in SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    return " " if scores[best] < 0.6 * score(" ") else best


def find_shape(lines: list[str], name: str) -> TextShape:
    check_size(name, columns=max(line.count(mark) for line in lines for mark in SEPARATORS) + 1)
    separator = _find_separator(lines)
    rows = [split_line(line, separator) for line in lines]
    usual = Counter(len(row) for row in rows[len(rows) // 2 :] if any(row)).most_common(1)
    width = usual[0][0] if usual else 0
    first_bar = next((at for at, row in enumerate(rows) if _is_bar(row, width)), None)
    above = range(len(rows) if first_bar is None else first_bar)
    known = {at: len({key(cell) for cell in rows[at] if has_role(cell)}) for at in above}
    header = max(known, key=lambda at: (known[at], -at), default=None)
    if header is None or known[header] < 2:
        if first_bar is None:
            raise InputError(
                f"{name}: found no table of bars. It should have a line for each bar, with a time and prices "
                "set apart by commas, semicolons or tabs. In a workbook, that is on its first sheet."
            )
        fitting = [at for at in above if _is_header(rows[at], rows[first_bar])]
        header = max(fitting, key=lambda at: (known[at], at), default=None)
    if header is None:
        start = next(at for at, row in enumerate(rows) if at == first_bar or (row and looks_like_time(row[0])))
        width = max(len(row) for row in rows[start:] if len(row) <= width or _is_bar(row, width))
        return TextShape(separator, [[""] * width], start, _titles(lines[:start]), len(rows[start]))

    top, levels, start = _header_lines(rows, header)
    start = next((at for at in range(start, len(rows)) if any(rows[at])), len(rows))
    if start == len(rows):
        raise NoRows(f"{name} has a header but no rows of bars.")
    bar = rows[start if first_bar is None else first_bar]
    if len(levels) == 1:
        levels = [_align(levels[0], bar, separator)]
    width = max(map(len, levels))
    levels = [[clean_name(cell) for cell in level] + [""] * (width - len(level)) for level in levels]
    return TextShape(separator, levels, start, _titles(lines[:top]), len(bar))


def _titles(lines: list[str]) -> list[str]:
    return [title for line in lines if (title := line.strip(' \t,;"')[:200])]


def _is_bar(row: list[str], width: int) -> bool:
    cells = [cell for cell in row[:40] if cell]
    numbering = [str(number) for number in range(len(cells))]  # the header that pandas writes for unnamed columns
    if len(cells) < max(2, min(width, 8) / 2) or cells == numbering:
        return False
    values = sum(map(is_value, cells))
    return values >= 2 and 2 * values >= min(len(cells), 8) and not any(rank(cell, "timestamp") for cell in cells[:1])


def _is_header(row: list[str], bar: list[str]) -> bool:
    names = [cell for cell in row if cell]
    worded = not any(map(is_value, names)) or fits(names[0], "timestamp")  # symbols may be numbers
    return len(names) >= max(sum(map(bool, bar)) - 1, 2) and worded


def _header_lines(rows: list[list[str]], header: int) -> tuple[int, list[list[str]], int]:
    """The header's first line, its levels, and the line after it. pandas writes a line per level of column names."""
    top, end = header, header + 1

    def is_level(at: int) -> bool:
        if not 0 <= at < len(rows) or len(rows[at]) != len(rows[header]) or key(rows[at][0]) not in _LEVEL_NAMES:
            return False
        merged = at < header and len(set(rows[at][1:]) - {""}) > 1
        labels = [cell for cell in (_unmerged(rows[at]) if merged else rows[at])[1:] if key(cell)]
        if len(labels) < max(len(rows[at]) - 2, 1) or any(map(looks_like_time, labels)):
            return False
        return len(set(labels)) <= max(len(labels) // 2, 1)

    if is_level(end):
        end += 1
    elif is_level(top - 1):
        top -= 1
    levels = [list(row) for row in rows[top:end]]
    if len(levels) > 1:
        levels[0] = _unmerged(levels[0])
        for level in levels:
            level[0] = "" if key(level[0]) in _LEVEL_NAMES else level[0]
        if end < len(rows) and rows[end] and not any(rows[end][1:]) and not is_value(rows[end][0]):
            levels[0][0] = rows[end][0]  # the index's name, on a line of its own
            end += 1
    return top, levels, end


def _unmerged(row: list[str]) -> list[str]:
    """A spreadsheet writes a heading that spans several columns only over the first."""
    filled = list(row)
    for at in range(2, len(row)):
        filled[at] = row[at] or filled[at - 1]
    return filled


def _align(names: list[str], bar: list[str], separator: str) -> list[str]:
    """Mend a header that has one name too few or too many for its rows."""
    if separator == " ":
        names = re.sub(r"(?i)\b(adj|adjusted) (?=close)", r"\1_", " ".join(names)).removeprefix("# ").split()
    if len(bar) != len(names) + 1 or not bar[-1]:
        return names
    for at, cell in enumerate(bar[1:], 1):
        if looks_like_clock(cell) and looks_like_time(bar[at - 1]):
            return [*names[:at], "time", *names[at:]]
    dated = any(fits(name, "timestamp") for name in names)
    # R writes no name for its row labels, which are row numbers or dates.
    return ["", *names] if looks_like_time(bar[0]) != dated else names

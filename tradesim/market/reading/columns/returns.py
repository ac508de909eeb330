"""Which columns hold returns, and in what unit."""

import re
from dataclasses import replace

from tradesim.market.reading.columns.column import Column, ranked
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.notation.times import YEAR_MONTH
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.settings import DELISTING_RETURN, PRICES, RETURNS, ReadSettings

RETURNS_CURE = "Give their unit with --returns fraction or --returns percent."


def first_table(table: RawTable, report: ReadReport) -> RawTable:
    """Ken French's files put more tables, such as yearly returns, under the first. Each repeats the header."""
    if len(table.columns) < 2 or table.first_line is None or table.names[0] or not table.names[1]:
        return table
    if not re.fullmatch(YEAR_MONTH, str(table.columns[0].iloc[0]).strip()):
        return table
    is_header = (table.columns[1].str.strip() == table.names[1]).to_numpy(bool, na_value=False)
    if not is_header.any():
        return table
    stop = int(is_header.argmax())
    report.note(f"another table starts at line {table.first_line + stop}. Only the first is read.")
    return replace(table, columns=[cells.iloc[:stop] for cells in table.columns], last_field=None)


def is_crsp(columns: list[Column]) -> bool:
    """Return whether this is CRSP's layout, whose returns are known to be total returns, as fractions."""
    has_returns = any(key(column.name) in ("ret", "dlyret", "mthret") for column in columns)
    return has_returns and any(key(column.name) == "permno" or fits(column.name, "crsp_price") for column in columns)


def name_returns(
    columns: list[Column], given: dict[str, Column], settings: ReadSettings, report: ReadReport
) -> dict[str, Column]:
    """Return the roles that the user has given, with those of any returns added.

    Returns that have no prices beside them take the role of the close too. A column such as `return` is otherwise
    used only on request, since it may as well be a model's label.
    """
    roles = dict(given)
    free = [column for column in columns if column not in given.values()]
    if delisting := ranked(free, DELISTING_RETURN):
        roles.setdefault(DELISTING_RETURN, delisting[0])
    if crsp := is_crsp(columns):
        for column in free:
            if key(column.name) == "permno":  # tickers change, and are reused
                roles.setdefault("symbol", column)
        if quoted := ranked(free, "crsp_price"):
            roles.setdefault("close", quoted[0])

    named = ranked(free, RETURNS)
    prices = [given["close"]] if "close" in given else ranked(columns, "close") + ranked(columns, "adj_close")
    has_prices = bool(prices) or any("close" in key(column.name) for column in columns)
    if not settings.returns and not crsp:
        if unread := given.get(RETURNS) or (named[0] if named and not has_prices else None):
            raise report.error(f"{unread.name!r} holds returns, not prices. {RETURNS_CURE}")
        return roles
    if "close" in given and not fits(given["close"].name, "close") and (settings.returns or not named):
        roles.setdefault(RETURNS, given["close"])
    elif named:
        roles.setdefault(RETURNS, named[0])
    if RETURNS in roles and not has_prices:
        roles.setdefault("close", roles[RETURNS])
    return roles


def close_as_returns(sure: dict[str, Column], read_before: bool, report: ReadReport) -> None:
    """Take a lone close for the returns that were asked for. In bars that were read before, they are prices by now."""
    if RETURNS in sure or read_before:
        return
    if all(role in sure for role in PRICES):
        raise report.error("--returns is given, but these are prices. Name the returns with --columns returns=NAME.")
    sure[RETURNS] = sure["close"]

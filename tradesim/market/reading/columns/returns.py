"""Which columns hold returns, and in what unit."""

from tradesim.market.reading.columns.column import Column, ranked
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import DELISTING_RETURN, PRICES, RETURNS, ReadSettings

RETURNS_CURE = "Give their unit with --returns fraction or --returns percent."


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
        if column := given.get(RETURNS) or (named[0] if named and not has_prices else None):
            raise report.error(f"{column.name!r} holds returns, not prices. {RETURNS_CURE}")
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

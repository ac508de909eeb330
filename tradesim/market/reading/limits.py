"""The sizes beyond which a source is refused, before it can fill the memory."""

from tradesim.errors import InputError

MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
MAX_FILES = 100_000
MAX_LINE_CHARS = 1_000_000
MAX_TEXT_BYTES = 16 * 2**30
MAX_JSON_BYTES = 2**30  # also of any other file that must be read into memory whole


def check_size(name: str, rows: int = 0, columns: int = 0) -> None:
    """Raise an InputError if the named source has more rows or columns than the reader allows."""
    if rows > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Read a part of it at a time.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns, over the limit of {MAX_COLUMNS:,}. A bar should be a row.")

"""Picks the ranges of bars that a simulation can trade in a period: for each symbol, each account and each episode."""

from collections.abc import Sequence

import numpy as np

from tradesim.engine import checks
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Span, record_type
from tradesim.errors import InputError, format_list, notify
from tradesim.market.panel import Panel
from tradesim.market.periods import Period

EVERYTHING = Period()
MIN_BARS = 2  # one step goes from a close to the next
MAX_SYMBOLS_NAMED = 10  # in a notice


def usable_rows(panel: Panel, ready: Sequence[int], period: Period) -> dict[int, range]:
    """Return each symbol's rows in the period from its `ready` row on, and leave out a symbol that has too few."""
    usable = {}
    for symbol, first_ready in enumerate(ready):
        in_period = panel.rows(symbol, period)
        rows = range(max(in_period.start, first_ready), in_period.stop)
        if len(rows) >= MIN_BARS:
            usable[symbol] = rows
    return usable


def required_rows(
    panel: Panel, settings: MarketSettings, ready: Sequence[int], period: Period, purpose: str, quiet: bool
) -> dict[int, range]:
    """Return the usable rows, or raise an `InputError` if there are none, or if their prices cannot be traded.

    Unless `quiet`, a notice names the symbols that have too few bars. `purpose` names the period in messages.
    """
    usable = usable_rows(panel, ready, period)
    if not usable:
        raise _too_few_bars(panel, ready, purpose)
    for rows in usable.values():
        checks.check_prices(panel, settings, rows)
    skipped = [name for symbol, name in enumerate(panel.symbols) if symbol not in usable]
    if skipped and not quiet:
        names = format_list(skipped, MAX_SYMBOLS_NAMED)
        left_out_of = f"the {purpose} period" if purpose else "these dates"
        notify(f"Left {names} out of {left_out_of}: too few bars there.")
    return usable


def _too_few_bars(panel: Panel, ready: Sequence[int], purpose: str) -> InputError:
    """Return the error for a period with too few bars to trade.

    The message gives the data's dates or, if the whole data is too short, the number of bars needed.
    """
    if usable_rows(panel, ready, EVERYTHING):
        where = f"in the {purpose} period" if purpose else "from start to end"
        return InputError(f"Too few bars {where}. The bars run from {panel.span}.")
    warm_up = min(first_ready - first for first_ready, first in zip(ready, panel.bounds, strict=False))
    needs = f"{MIN_BARS} to trade"
    if warm_up:
        needs = f"{warm_up:,} to warm up the features and {needs}"
    return InputError(f"Too few bars: found {max(np.diff(panel.bounds)):,}, and a symbol needs {needs}.")


def time_indices(panel: Panel, usable: dict[int, range]) -> range:
    """Return the range of indices into the symbols' shared timeline that covers every symbol's `usable` rows."""
    indices = panel.calendar.time_indices
    first = min(indices[rows[0]] for rows in usable.values())
    last = max(indices[rows[-1]] for rows in usable.values())
    return range(first, last + 1)


def episode_spans(accounts: dict[int, range], random_start: bool) -> np.ndarray:
    """Return a `Span` record for each account's range, which says where its episodes may start and must end."""
    spans = []
    for symbol, rows in accounts.items():
        starts = len(rows) - 1 if random_start else 1
        spans.append(Span(symbol, rows[0], starts, rows[-1]))
    return np.array(spans, record_type(Span))

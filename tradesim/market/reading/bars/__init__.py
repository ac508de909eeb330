"""The last stage of reading bars: joins the parsed tables into one DataFrame, and checks, sorts and adjusts it."""

import pandas as pd

from tradesim.errors import format_list, suggest
from tradesim.market.reading.bars.adjusting import apply_adjustments
from tradesim.market.reading.bars.checks import check_bars
from tradesim.market.reading.bars.delistings import mark_delistings
from tradesim.market.reading.bars.dividends import refuse_misstated_payments
from tradesim.market.reading.bars.holdout import hide_holdout
from tradesim.market.reading.bars.joining import join_tables
from tradesim.market.reading.bars.order import sort_bars
from tradesim.market.reading.bars.ranges import unswap_open_and_close
from tradesim.market.reading.bars.rates import pay_funding_once, refuse_filled_funding, refuse_percent_rates
from tradesim.market.reading.bars.returns import has_returns, returns_to_prices
from tradesim.market.reading.bars.stamps import stamp_at_open
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.values import TableBars
from tradesim.market.settings import ReadSettings


def make_bars(parts: list[TableBars], settings: ReadSettings, report: ReadReport, read_before: bool) -> pd.DataFrame:
    """Return a source's parsed tables as one DataFrame of checked bars, sorted by symbol and time.

    `parts` is emptied, so that the bars are not held in memory twice. `read_before` says that the source is a DataFrame
    that `load_bars` returned earlier.
    """
    bars = join_tables(parts, report)
    parts.clear()
    bars = hide_holdout(_select_symbols(bars, settings, report), report)
    if has_returns(bars):  # compounding needs the rows in order, and the checks need prices
        bars = returns_to_prices(sort_bars(bars, report), report)
        bars = check_bars(mark_delistings(bars, report), report)
    else:
        bars = check_bars(mark_delistings(bars, report), report, sort=True)
    if len(bars) < 2:
        raise report.error("too few bars: there is 1, and at least 2 are needed.")
    user_named_open = "open" in (settings.columns or ())
    if not read_before and not user_named_open:
        bars = unswap_open_and_close(bars, report)
    bars = stamp_at_open(bars, settings, report)
    refuse_filled_funding(bars, settings, report)
    refuse_percent_rates(bars, settings, report)
    bars = pay_funding_once(bars, settings, report)
    if settings.adjust and not read_before:
        refuse_misstated_payments(bars, report)
    return apply_adjustments(bars, settings, report) if settings.adjust else bars


def _select_symbols(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return the bars of the symbols that the `symbol` setting names, or all if it is unset. Raise if one is absent."""
    if not settings.symbol:
        return bars
    present = list(bars["symbol"].cat.categories)
    for symbol in settings.symbol:
        if symbol not in present:
            hint = suggest(symbol, present) or suggest(symbol.upper(), present)
            raise report.error(f"there is no symbol {symbol!r}.{hint} It holds {format_list(present)}.")
    return bars if set(settings.symbol) == set(present) else bars[bars["symbol"].isin(settings.symbol)]

"""Parses and checks one piece of a live feed, a few lines or a whole small file, as any file of bars would be."""

import io
from functools import partial
from pathlib import PurePath

import pandas as pd

from tradesim.market.reading.bars.adjusting import adjust_by_adj_close
from tradesim.market.reading.bars.checks import check_bars
from tradesim.market.reading.bars.delistings import final_zeros
from tradesim.market.reading.bars.events import add_contract_ids
from tradesim.market.reading.columns import label_columns
from tradesim.market.reading.feed.events import written_events
from tradesim.market.reading.files.opening import BarFile
from tradesim.market.reading.report import AmbiguityError, NoRowsError, ReadReport
from tradesim.market.reading.schema import BAR_RETURN, FINAL_ZERO, STAMPS, TRUSTED, delisted_rows
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.values import TableBars, read_values
from tradesim.market.settings import DELISTED, ReadSettings


def read_chunk(content: bytes, path: PurePath, settings: ReadSettings, report: ReadReport) -> list[TableBars]:
    """Return the checked and adjusted bars of each table in these bytes, in the order in which they were written.

    They are not sorted, because only that order shows which bars came late.
    """
    file = BarFile(report.name, path, partial(io.BytesIO, content))
    parts = []
    for table in read_tables(file, settings.encoding, report):
        try:
            part = read_values(label_columns(table, settings, report), path, settings, report)
        except NoRowsError:
            continue
        parts.append(part._replace(bars=_prepare(part, settings, report)))
    if not parts:
        raise NoRowsError(f"{report.name} has no rows with prices.")
    return parts


def _prepare(part: TableBars, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return one table's bars of the wanted symbols, after the checks and adjustments that need no earlier bars."""
    bars = part.bars
    if BAR_RETURN in bars:
        raise AmbiguityError(f"{report.name} holds returns, and a feed needs prices. Give it a column of closes.")
    if settings.symbol and part.has_symbols:
        bars = bars[bars["symbol"].isin(settings.symbol)]
    if len(bars):
        bars = check_bars(_mark_final_zeros(bars, report), report)
        bars = bars.assign(**written_events(bars, settings, report))
        if settings.adjust:
            if "adj_close" in bars:
                bars = adjust_by_adj_close(bars, report)
            bars = add_contract_ids(bars, report)
    for evidence in filter(None, report.stamp_evidence):
        bars.attrs[STAMPS] = evidence
    if report.trusted:
        bars.attrs[TRUSTED] = ",".join(sorted(report.trusted))
    return bars


def _mark_final_zeros(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with each symbol's trailing closes of 0 flagged as delistings, so that later checks keep them.

    Such a zero may also be a bad price. Unless the file or the user confirms a total loss, it gets a second flag that
    leaves the decision to the feed's later checks.
    """
    is_final_zero = final_zeros(bars)
    if not is_final_zero.any():
        return bars
    is_known_loss = delisted_rows(bars) | ("zeros" in report.trusted)
    marks = {DELISTED: delisted_rows(bars) | is_final_zero, FINAL_ZERO: is_final_zero & ~is_known_loss}
    return bars.assign(low=bars["low"].mask(is_final_zero, 0), **marks)

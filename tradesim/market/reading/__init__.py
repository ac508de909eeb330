"""Bars from any ordinary file or DataFrame, in one checked form."""

from pathlib import Path
from typing import Any

import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.reading.adjusting import adjust_prices, note_splits
from tradesim.market.reading.checks import check_others, check_prices
from tradesim.market.reading.order import keep_symbols, sort_bars
from tradesim.market.reading.table import UNNAMED_SYMBOL, Report, Table, one_symbol
from tradesim.market.settings import PRICES, ReadSettings

__all__ = ["load_bars", "read_bars"]


def load_bars(source: Any, *, adjust: bool = False, **read_settings: Any) -> pd.DataFrame:
    return read_bars(source, ReadSettings.parse(read_settings, {"adjust": adjust}))


def read_bars(source: Any, settings: ReadSettings) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        report, frame = Report("DataFrame"), source
    elif not Path(source).exists():
        raise InputError(f"No such file: {source}.")
    else:
        report = Report(str(source))
        frame = pd.read_csv(source) if str(source).endswith(".csv") else pd.read_parquet(source)
    if isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.rename_axis("timestamp").reset_index()
    frame = frame.reset_index(drop=True)
    frame = frame.rename(columns={n: n.lower() for n in frame if n.lower() in (*PRICES, "volume")})
    report.admit(Table(report.name, [], [frame["close"]]))
    columns = {"timestamp": pd.to_datetime(frame["timestamp"], utc=True).dt.as_unit("ns")}
    columns["symbol"] = (
        frame["symbol"].astype("category") if "symbol" in frame else one_symbol(UNNAMED_SYMBOL, frame.index)
    )
    columns |= {name: frame.get(name, frame["close"]).astype(float) for name in PRICES}
    columns["volume"] = frame.get("volume", frame["close"] * 0).astype(float)
    columns |= {name: frame[name] for name in frame if name not in columns}
    bars = pd.DataFrame(columns, copy=False)
    if settings.symbol:
        bars = keep_symbols(bars, settings.symbol, report)
    bars = sort_bars(check_others(check_prices(bars, report), report), report)
    if settings.adjust and "adj_close" in bars:
        bars = adjust_prices(bars, report)
    note_splits(bars, report)
    for notice in report.notices():
        notify(notice)
    return bars.reset_index(drop=True)

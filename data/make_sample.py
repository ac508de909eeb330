"""Rebuild sample.parquet: pip install "bokeh-sampledata>=2026.3", then run this file."""

from importlib.metadata import distribution
from pathlib import Path

import pandas as pd

import tradesim
from tradesim.files import atomic

source = distribution("bokeh-sampledata").locate_file("bokeh_sampledata/_data/stocks.csv.gz")
prices = pd.read_csv(str(source), parse_dates=["Date"])
prices.columns = ["symbol", "timestamp", "open", "high", "low", "close", "volume", "adj_close"]
bars = tradesim.load_bars(prices, adjust=True)
with atomic(Path(__file__).with_name("sample.parquet")) as scratch:
    bars.to_parquet(scratch, index=False, compression="zstd")
print(bars.groupby("symbol")["timestamp"].agg(["size", "min", "max"]))

"""Rebuild sample.parquet: pip install "bokeh-sampledata>=2026.3", then run this file."""

from importlib.metadata import distribution
from pathlib import Path

import tradesim
from tradesim.files import atomic

source = distribution("bokeh-sampledata").locate_file("bokeh_sampledata/_data/stocks.csv.gz")
bars = tradesim.load_bars(Path(str(source)), adjust=True)
with atomic(Path(__file__).with_name("sample.parquet")) as scratch:
    bars.to_parquet(scratch, index=False, compression="zstd")
print(bars.groupby("symbol")["timestamp"].agg(["size", "min", "max"]))

"""Time and peak memory to load bars and make them ready to train on, each size in a fresh process.

    python benchmarks/loading.py [--rows 1400000 14000000]

The time leaves out imports. The memory is the whole process's peak, imports included.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tradesim.market.reading import load_bars
from tradesim_agents.training import plan


def write_bars(path: Path, rows: int) -> None:
    """Minute bars in cents, from a random walk."""
    rng = np.random.default_rng(0)
    close = (10_000 * np.exp(np.cumsum(rng.normal(0, 2e-4, rows)))).round(2)
    open_ = np.append(close[0], close[:-1])
    bars = pa.table(
        {
            "timestamp": pd.date_range("1998-01-01", periods=rows, freq="min", unit="s"),
            "open": open_,
            "high": (np.maximum(open_, close) + rng.random(rows)).round(2),
            "low": (np.minimum(open_, close) - rng.random(rows)).round(2),
            "close": close,
            "volume": rng.integers(1, 5_000, rows),
        }
    )
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(bars, path)


def measure(path: Path) -> tuple[float, float, float]:
    """Seconds to load; seconds until the features are computed, split and scaled too; and the peak in bytes."""
    plan.new(None, {"symbol": "IBM"})  # loads the kernels
    start = time.perf_counter()
    bars = load_bars(path)
    loaded = time.perf_counter()
    plan.new(bars, {})
    ready = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return loaded - start, ready - start, peak


def in_fresh_process(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_400_000, 14_000_000])
    sizes = parser.parse_args().rows
    print("| format | rows | file, MB | load, s | ready to train, s | peak memory, GB |\n" + "| --- " * 6 + "|")
    for form in ("parquet", "csv"):
        for rows in sizes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"bars.{form}")
                in_fresh_process(write_bars, path, rows)
                load, ready, peak = in_fresh_process(measure, path)
                megabytes = path.stat().st_size / 1e6
                print(
                    f"| {form} | {rows:,} | {megabytes:.0f} | {load:.1f} | {ready:.1f} | {peak / 1e9:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()

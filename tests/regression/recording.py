"""Reduces each column of a case's results to a few sums, and keeps those in `recording.parquet`.

`python -m tests.regression.recording`, from the repository's root, records whichever tradesim Python imports.
Give it cases' names to record only those. Do so only when their results are meant to change, and say why in the commit.
"""

import sys
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import tradesim
from tests.regression import cases

PATH = Path(__file__).with_name("recording.parquet")
EPOCH = pd.Timestamp("2021-01-01", tz="UTC")


class Digest(NamedTuple):
    """A summary of a column that changes if any value in it changes or moves."""

    length: int
    missing: int  # a checksum of where the values that are not finite stand
    magnitude: float  # the sum of the absolute values
    first_sum: float  # two sums of the values, under different fixed weights
    second_sum: float


def digest(column):
    values = _as_numbers(column)
    finite = np.isfinite(values)
    values = np.where(finite, values, 0.0)
    places = np.arange(1, len(values) + 1)
    return Digest(
        length=len(values),
        missing=int(places[~finite].sum()),
        magnitude=float(np.abs(values).sum()),
        first_sum=float((values * (1 + places * 37 % 101 / 101)).sum()),
        second_sum=float((values * (places * 59 % 103 / 51 - 1)).sum()),
    )


def _as_numbers(column):
    """Return the column as floats: times in hours, text by its checksum, and None as NaN."""
    if isinstance(getattr(column, "dtype", None), pd.DatetimeTZDtype):
        return ((column - EPOCH) / pd.Timedelta(hours=1)).to_numpy()
    values = np.ravel(np.asarray(column))
    if values.dtype.kind in "OU":
        values = [zlib.crc32(value.encode()) % 997 if isinstance(value, str) else value for value in values]
    return np.array(values, float)


@cache
def recorded():
    """Return the recorded digests, by case and then by column."""
    digests = {}
    for case, column, *fields in pd.read_parquet(PATH).itertuples(index=False):
        digests.setdefault(case, {})[column] = Digest(*fields)
    return digests


def record(names):
    """Run the named cases and record their results, keeping what is recorded for the others."""
    rows = []
    for case in cases.NAMES:
        if case in names:
            digests = {column: digest(values) for column, values in cases.run(case).items()}
        else:
            digests = recorded()[case]
        rows += [(case, column, *fields) for column, fields in digests.items()]
    table = pd.DataFrame(rows, columns=["case", "column", *Digest._fields])
    table.to_parquet(PATH, index=False, compression="zstd", use_dictionary=["case", "column"])
    print(f"Recorded {len(set(names) & set(cases.NAMES))} cases from {Path(tradesim.__file__).parent}.")


if __name__ == "__main__":
    record(sys.argv[1:] or cases.NAMES)

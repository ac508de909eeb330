"""Real vendor exports and real markets. They are not ours to ship, so TRADESIM_REAL_DATA names their folder."""

import json
import os
import warnings
from pathlib import Path

import pandas as pd
import pytest

from tradesim.errors import InputError, Notice
from tradesim.market.reading import load_bars
from tradesim.market.resample import resample

REAL = Path(os.environ.get("TRADESIM_REAL_DATA", ""))
AVAILABLE = bool(os.environ.get("TRADESIM_REAL_DATA"))
EXPECTED = json.loads((REAL / "vendor/expected.json").read_text(encoding="utf-8")) if AVAILABLE else {}

pytestmark = [
    pytest.mark.skipif(not AVAILABLE, reason="TRADESIM_REAL_DATA is not set"),
    pytest.mark.filterwarnings("ignore::tradesim.errors.Notice"),
]


def assert_matches(bars, expected):
    assert len(bars) == expected["rows"]
    assert bars.timestamp.min() == pd.Timestamp(expected["first_timestamp"])
    assert bars.timestamp.max() == pd.Timestamp(expected["last_timestamp"])
    for symbol, own in expected.get("per_symbol", {}).items():
        assert_matches(bars[bars.symbol == symbol], own)
    if "per_symbol" not in expected:
        assert (bars.open.iloc[0], bars.close.iloc[-1]) == (expected["first_open"], expected["last_close"])
    if "last_volume" in expected:
        assert bars.volume.iloc[-1] == expected["last_volume"]


@pytest.mark.parametrize("name", [name for name, entry in EXPECTED.items() if entry["expect"] == "parse"])
def test_vendor_file_gives_its_expected_reading_and_reads_again_unchanged(name):
    bars = load_bars(REAL / "vendor" / name)
    assert_matches(bars, EXPECTED[name])
    with warnings.catch_warnings(action="error"):
        pd.testing.assert_frame_equal(load_bars(bars), bars)


def test_ambiguous_dates_are_asked_about():
    path = REAL / "vendor/ambiguous_day_month.csv"
    with pytest.raises(InputError, match=r"day or the month.*--day-first"):
        load_bars(path)
    assert_matches(load_bars(path, day_first=True), EXPECTED[path.name])
    assert load_bars(path, day_first=False).timestamp.max() == pd.Timestamp("2015-12-01 23:00Z")


def test_mislabelled_columns_are_refused_until_named():
    path = REAL / "vendor/mislabelled_columns.csv"
    with pytest.raises(InputError, match=r"high is below low.*swapped.*--columns"):
        load_bars(path)
    assert len(load_bars(path, columns="date,open,high,low,close,volume")) == 314


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("btcusdt_1h", []),
        ("shibusdt_1h", []),
        ("eurusd_1h", []),
        ("nq_front_1h", []),
        ("spx_1d", ["open is 0, a placeholder, in 5,075 rows"]),
        ("wti_1d_negative", ["outside high–low in 9 rows"]),
        ("etf20_1d_long", ["outside high–low", "rounding", "5 jumps look like unadjusted splits"]),
    ],
)
def test_real_market_raises_only_the_notices_it_deserves(name, phrases):
    with warnings.catch_warnings(record=True, action="always", category=Notice) as caught:
        load_bars(REAL / f"bars/{name}.parquet")
    assert len(caught) == len(phrases)
    for phrase, notice in zip(phrases, caught, strict=True):
        assert phrase in str(notice.message)


@pytest.mark.slow
def test_futures_minutes_resample_exactly_to_the_hourly_file():
    hours = resample(load_bars(REAL / "bars/nq_front_1m.parquet"), "1h")
    expected = load_bars(REAL / "bars/nq_front_1h.parquet")
    expected = expected[expected.timestamp.between(hours.timestamp.iloc[0], hours.timestamp.iloc[-1])]
    pd.testing.assert_frame_equal(hours, expected.reset_index(drop=True), check_exact=True)

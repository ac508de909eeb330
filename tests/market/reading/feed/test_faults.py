"""How often a feed's faults are reported."""

import time

import pytest

from tradesim.market.reading.feed import FeedFaults

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_a_flood_of_one_fault_silences_no_other_nor_itself_for_long(monkeypatch):
    faults = FeedFaults()
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    for line in range(500):
        faults.skip("malformed", 1, f"Skipped line {line}: close is 'x{line}'.")
    faults.notify("A bar came late.")
    monkeypatch.setattr(time, "monotonic", lambda: 61.0)
    faults.skip("malformed", 1, "Skipped line 900: close is 'y'.")
    assert faults.skipped["malformed"] == 501
    assert len(faults.notices) == 22
    assert list(faults.notices)[-2:] == [
        "A bar came late.",
        "Skipped line 900: close is 'y'. 480 more like it were only counted.",
    ]

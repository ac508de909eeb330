"""Backtests and envs give the fills, equity, rewards and observations that were recorded."""

import numpy as np
import pytest

from tests.regression import cases
from tests.regression.recording import digest, recorded

FLOAT64_TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 1e-6
NETWORK_TOLERANCE = 1e-4  # a network's float32 sums depend on the CPU, and its targets feed every later number
QUICK_CASES = 3  # of each family

COMMON_REASONS = {"order", "resize", "roll", "session_end", "ruin", "margin", "max_drawdown"}
COMMON_REASONS |= {"stop_loss", "trailing_stop", "take_profit"}


def tolerance_for(name, values):
    if name.startswith("network"):
        return NETWORK_TOLERANCE
    return FLOAT32_TOLERANCE if np.asarray(values).dtype == np.float32 else FLOAT64_TOLERANCE


def agree(found, expected, tolerance):
    if (found.length, found.missing) != (expected.length, expected.missing):
        return False
    sums = ("magnitude", "first_sum", "second_sum")
    allowed = tolerance * (1 + expected.magnitude)
    return all(abs(getattr(found, name) - getattr(expected, name)) <= allowed for name in sums)


def with_marks(name):
    """Return a case as a pytest parameter, marked as slow unless it is among the first of its family."""
    number = int(name.rpartition("-")[2])
    return pytest.param(name, marks=() if number < QUICK_CASES else pytest.mark.slow)


@pytest.mark.parametrize("name", [with_marks(name) for name in cases.NAMES])
def test_a_case_gives_its_recorded_results(name):
    columns = cases.run(name)
    differences = []
    for column, expected in recorded()[name].items():
        if column not in columns:
            differences.append(f"{column} is missing")
            continue
        found = digest(columns[column])
        if not agree(found, expected, tolerance_for(name, columns[column])):
            differences.append(f"{column}:\n    recorded {expected}\n    found    {found}")
    assert not differences, f"cases.run({name!r}) differs in {len(differences)} columns:\n" + "\n".join(differences)


def cases_with(column, prefix):
    """Return how many of the cases whose names start with `prefix` recorded something other than 0 in the column."""
    columns = [digests.get(column) for name, digests in recorded().items() if name.startswith(prefix)]
    return sum(found is not None and found.magnitude > 0 for found in columns)


@pytest.mark.parametrize(
    ("account", "reasons"), [("single", COMMON_REASONS), ("portfolio", COMMON_REASONS | {"delisted"})]
)
def test_the_cases_cover_every_reason_for_a_fill(account, reasons):
    columns = [f"count.{reason}" for reason in sorted(reasons)]
    columns += ["metrics.unfilled_orders", "metrics.partial_fills", "metrics.shortfall", "metrics.financing"]
    assert [column for column in columns if cases_with(column, f"backtest-{account}") < 2] == []
    assert cases_with("terminated", f"env-{account}") >= 2
    assert cases_with("final_observations", f"env-{account}") >= 2


def test_a_digest_notices_one_changed_moved_or_missing_value():
    values = np.linspace(9_000, 11_000, 200)
    changed = values.copy()
    changed[77] += 0.01
    missing = values.copy()
    missing[77] = np.nan
    for other in (changed, missing, values[::-1], values[:-1]):
        assert not agree(digest(other), digest(values), FLOAT64_TOLERANCE)

"""Which bar `signal` rests on, and when a portfolio rebalances, there and in a backtest."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import random_bars, several
from tests.support.panels import portfolio, random_network, with_worthless_end
from tradesim.evaluation import signal as signalling
from tradesim.evaluation.signal import signal
from tradesim.market import schedule
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.schedule_settings import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
WEEKDAYS = pd.bdate_range("2024-01-02", "2024-07-10", tz="UTC").drop("2024-03-29")  # Good Friday ends March
SESSIONS = pd.date_range("2024-01-02", "2024-04-10", freq="h", tz="UTC")
SESSIONS = SESSIONS[(SESSIONS.day_of_week < 5) & (SESSIONS.hour >= 9) & (SESSIONS.hour < 16)]
EVERY_DAY = pd.date_range("2024-01-02", "2024-07-10", tz="UTC")


def panel(times):
    return several(**{name: random_bars(len(times), seed).assign(timestamp=times) for seed, name in enumerate("AB")})


def rebalances(times, rebalance):
    return times[schedule.rebalances(Panel(tradesim.load_bars(panel(times))), Schedule.parse(rebalance))]


@pytest.mark.parametrize(
    ("times", "rebalance", "expected"),
    [
        (WEEKDAYS, "3mo", ["04-01 00", "07-01 00"]),
        (WEEKDAYS[:30], "2w", ["01-15 00", "01-29 00", "02-12 00"]),
        (SESSIONS[:20], "1d", ["01-03 09", "01-04 09"]),
        (WEEKDAYS, "month-end", ["01-31 00", "02-29 00", "04-01 00", "04-30 00", "05-31 00", "06-28 00"]),
        (EVERY_DAY, "quarter-end", ["03-31 00", "06-30 00"]),
        (SESSIONS, "month-end", ["01-31 15", "02-29 15", "03-29 15"]),
    ],
)
def test_periods_of_the_calendar(times, rebalance, expected):
    assert rebalances(times, rebalance).strftime("%m-%d %H").tolist() == expected


def test_a_month_end_is_known_without_the_next_bar_and_traded_at_the_next_open():
    whole = rebalances(WEEKDAYS, "month-end")
    for last in ("2024-03-28", "2024-06-27", "2024-06-28"):
        assert rebalances(WEEKDAYS[last >= WEEKDAYS], "month-end").equals(whole[whole <= last])
    fills = portfolio(panel(WEEKDAYS), {"A": 0.5}, rebalance="quarter-end").fills
    assert fills["timestamp"].dt.strftime("%m-%d").tolist() == ["01-03", "04-02", "07-01"]


def signalled(times, policy, **settings):
    """Return the times among the last 18 at which the latest 100 bars give a target."""
    bars = panel(times)
    found = []
    for last in range(len(times) - 19, len(times) - 1):
        window = bars[bars["timestamp"].between(times[last - 99], times[last])]
        if signal(window, policy, settings)["targets"]["A"] is not None:
            found.append(times[last])
    return found


@pytest.mark.parametrize("times", [pd.bdate_range("2020-01-01", periods=300, tz="UTC"), EVERY_DAY, SESSIONS])
@pytest.mark.slow
def test_a_sliding_window_keeps_the_rebalances_of_the_policys_own_bars(times):
    policy = replace(random_network(panel(times), rebalance=6), seen=(Period(times[64].value, times[70].value),))
    (record,) = portfolio(panel(times), policy).records
    assert signalled(times, policy) == [
        time for time in times[64:][record.span.due()] if times[-19] <= time < times[-1]
    ]


@pytest.mark.slow
def test_a_sliding_window_counts_from_start_or_else_by_the_clock():
    given = {"portfolio": True, "rebalance": 6}
    assert signalled(EVERY_DAY, "equal-weight", start=str(EVERY_DAY[-21]), **given) == list(EVERY_DAY[-15:-1:6])
    assert set(np.diff(signalled(EVERY_DAY, "equal-weight", **given))) == {pd.Timedelta(days=6)}


@pytest.mark.parametrize("portfolio", [False, True])
@pytest.mark.parametrize(
    ("times", "now", "settings", "left_out"),
    [
        (WEEKDAYS, "2024-07-10 15:00", {}, True),
        (WEEKDAYS, "2024-07-11 00:01", {}, False),
        (WEEKDAYS, "2024-07-10 21:00", {"end": "2024-07-10T20:00"}, False),
        (WEEKDAYS, "2024-07-10 21:00", {"end": "2024-07-10"}, True),
        (WEEKDAYS + pd.Timedelta(hours=9), "2024-07-11 01:00", {}, False),
        (EVERY_DAY + pd.Timedelta(hours=9), "2024-07-11 01:00", {}, True),
        (pd.date_range("2020-01-01", "2024-02-01", freq="MS", tz="UTC"), "2024-02-29 12:00", {}, True),
        (pd.date_range("2020-01-01", "2024-02-01", freq="MS", tz="UTC"), "2024-03-01 12:00", {}, False),
        (SESSIONS, "2024-04-09 15:40", {}, True),
        (SESSIONS, "2024-04-09 15:40", {"session": "09:00-15:30"}, False),
    ],
)
def test_signal_leaves_out_a_bar_that_is_still_forming(times, now, settings, left_out, portfolio, monkeypatch):
    monkeypatch.setattr(signalling.time, "time_ns", lambda: pd.Timestamp(now, tz="UTC").value)
    found = signal(panel(times), "buy-and-hold", settings | {"portfolio": portfolio})
    assert set(found["times"].values()) == {times[-1 - left_out].isoformat()}


def test_signal_gives_no_weight_to_a_symbol_that_has_just_become_worthless():
    found = signal(with_worthless_end(panel(WEEKDAYS), "B"), "equal-weight", {"portfolio": True})
    assert found["targets"]["B"] == 0

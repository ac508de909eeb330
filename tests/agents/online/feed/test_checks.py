"""A feed gives the result of a backtest on the same bars, or is refused."""

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import bars_of, random_bars, several
from tests.support.panels import ragged, random_network
from tests.support.paper import band_policy, online, table
from tradesim.errors import InputError
from tradesim.market.reading.feed import sources
from tradesim.market.reading.feed.sources import FileFeed

pytestmark = pytest.mark.slow
PRICES = ["open", "high", "low", "close"]
CALM = random_bars(120, 0, 0.002, every="D").assign(volume=1000.0)
ROWS = np.arange(len(CALM))
LIVE_FROM = 86  # the lines after this come one at a time


@pytest.fixture
def long(tmp_path):
    return band_policy(tmp_path / "long", fee_bps=0)


@pytest.fixture
def fed(tmp_path, long, monkeypatch):
    """Returns the final equity of a session that is always long. `how` says how the bars reach it."""
    path = tmp_path / "bars.csv"

    def run(bars, how, policy=long, folder=None, live_from=LIVE_FROM, **given):
        header, *lines = bars.assign(feature_signal=1.0).to_csv(index=False).splitlines(keepends=True)
        first = live_from if how == "live" else len(lines)
        parts = [header + "".join(lines[:first]), *lines[first:]]

        class Written(FileFeed):
            def poll(self):
                with path.open("a") as file:
                    file.write(parts.pop(0))
                self.ended = not parts
                return super().poll()

        monkeypatch.setattr(sources, "POLL_SECONDS", 0)
        monkeypatch.setattr(sources, "FileFeed", Written)
        path.write_text(parts[0] if how == "replay" else "")
        return online(path, policy, folder, frozen=True, follow=how != "replay", **given)["final_equity"]

    return run


def backtested(bars, policy, **given):
    return pytest.approx(tradesim.backtest(bars.assign(feature_signal=1.0), policy, **given).equity.iloc[-1])


def scaled(bars, rows, factor):
    return bars.assign(**{name: bars[name].mask(rows, bars[name] * factor) for name in PRICES})


def at_prices(*prices, **columns):
    """The volume changes, since no position is opened on bars that repeat."""
    return bars_of(*prices, **columns).assign(volume=1000.0 + np.arange(len(prices)))


def relisted():
    bars = scaled(CALM, ROWS >= 90, 21)
    return bars.assign(timestamp=bars["timestamp"].mask(ROWS >= 90, bars["timestamp"] + pd.Timedelta(days=600)))


def paying(**settings):
    return random_bars(120, 0, 0.01, every="D", **settings).assign(dividend=np.where(ROWS == 90, 0.5, 0))


REFUSED = {
    "a lasting change of unit": (scaled(CALM, ROWS >= 90, 100), "change of unit"),
    "a reused ticker": (relisted(), "new listing"),
    "a split that nothing confirms": (scaled(CALM, ROWS >= 90, 0.5), "unadjusted split"),
    "funding that was filled forward": (at_prices(*[100] * 120, every="h", funding_rate=1e-4), "--funding-hours 8"),
    "a rate in percent": (CALM.assign(risk_free=np.where(ROWS >= 90, 0.25, 0.1)), "--trust rates"),
    "a dividend that the prices may hold": (paying(), "--dividends-in-prices"),
    "a dividend in cents": (at_prices(*[10] * 90, *[9.98] * 30, dividend=2.0 * (ROWS == 90)), "--trust dividends"),
}


@pytest.mark.parametrize("how", ["backlog", "live"])
@pytest.mark.parametrize("case", REFUSED)
def test_what_a_backtest_refuses_is_not_traded(case, how, fed, long):
    bars, cause = REFUSED[case]
    with pytest.raises(InputError, match=cause):
        backtested(bars, long)
    with pytest.raises(InputError, match=cause):
        fed(bars, how)


@pytest.mark.parametrize(
    ("case", "answer"),
    [
        ("a reused ticker", {"trust": "jumps"}),
        ("funding that was filled forward", {"funding_hours": 8}),
        ("a rate in percent", {"trust": "rates"}),
        ("a dividend that the prices may hold", {"dividends_in_prices": True}),
    ],
)
def test_a_session_that_was_stopped_goes_on_with_the_answer(case, answer, fed, long, folder):
    bars, cause = REFUSED[case]
    with pytest.raises(InputError, match=cause):
        fed(bars[:95], "live", folder=folder)
    assert fed(bars, "backlog", folder=folder, **answer) == backtested(bars, long, **answer)


def test_what_was_traded_before_a_refusal_is_kept(fed, long, folder, tmp_path):
    with pytest.raises(InputError, match="new listing"):
        fed(relisted(), "live", folder=folder, out=tmp_path / "out")
    assert len(table(folder, "ledger")) == 90
    assert pd.read_parquet(tmp_path / "out" / "equity.parquet")["equity"].iloc[-1] == backtested(CALM[:90], long)


@pytest.mark.parametrize(("how", "count"), [("backlog", 1), ("live", 1), ("backlog", 3)])
def test_pounds_among_pence_are_no_loss(how, count, fed, long):
    assert fed(scaled(CALM, (ROWS >= 90) & (90 + count > ROWS), 0.01)[:100], how) == backtested(CALM[:100], long)


def test_a_split_is_traded_once_the_volume_confirms_it(fed, long, folder):
    bars = scaled(CALM, ROWS >= 90, 0.5).assign(volume=np.where(ROWS >= 90, 2000.0, 1000.0))
    with pytest.raises(InputError, match="unadjusted split"):
        fed(bars, "live", folder=folder)
    assert fed(bars, "backlog", folder=folder) == backtested(CALM, long)


def test_a_crash_on_a_rush_of_volume_is_traded(fed, long):
    bars = scaled(CALM, ROWS >= 90, 0.5).assign(volume=np.where(ROWS == 90, 50_000.0, 1000.0))[:95]
    assert fed(bars, "live") == backtested(bars, long)


def test_a_dividend_of_the_last_few_days_is_paid(fed, long):
    bars = paying(start=pd.Timestamp.now().normalize() - pd.Timedelta(days=95))[:92]
    assert fed(bars, "live") == backtested(bars, long, dividends_in_prices=False)


@pytest.mark.parametrize("how", ["replay", "backlog", "live"])
@pytest.mark.parametrize("last", [0, 30])
def test_a_listings_last_bar_is_traded(how, last, fed):
    bars = at_prices(*[100] * 90, last, delisted=ROWS[:91] == 90)
    assert fed(bars, how) == pytest.approx(100 * last)


@pytest.mark.parametrize("how", ["backlog", "live"])
def test_a_last_close_of_0_is_asked_about(how, fed):
    bars = at_prices(*[100] * 90, 0)
    assert fed(bars, "replay") == 0
    with pytest.raises(InputError, match="--trust zeros"):
        fed(bars, how)
    assert fed(bars, how, trust="zeros") == 0
    assert fed(at_prices(*[100] * 90, 0, 0, 101), how) == pytest.approx(10_100)


def test_a_portfolio_counts_a_total_loss_that_it_learns_of_late(fed, folder, tmp_path):
    failing = scaled(random_bars(91, 1, every="D"), ROWS[:91] == 90, 0)
    bars = several(A=CALM, B=failing).sort_values("timestamp", kind="stable")
    random_network(ragged(), seed=1, fee_bps=0, rebalance=20).save(policy := tmp_path / "policy")
    bars = bars[bars["timestamp"] < CALM["timestamp"][103]]  # no rebalance follows the loss
    expected = backtested(bars, policy)
    assert expected != backtested(bars[bars["close"] > 0], policy).expected
    assert fed(bars, "replay", policy) == expected
    with pytest.raises(InputError, match=r"last bar of B.*--trust zeros"):
        fed(bars, "live", policy, folder, live_from=178)
    assert fed(bars, "backlog", policy, folder, trust="zeros") == expected


def lacking_its_dividend(length):
    """A dividend of 2 in row 90, and an adjusted close that allows only for a later 2-for-1 split."""
    bars = at_prices(*[100] * 90, *[98] * (length - 90))
    return bars.assign(dividend=2.0 * (bars.index == 90), adj_close=bars["close"] / 2)


@pytest.mark.parametrize("how", ["replay", "backlog", "live"])
def test_a_dividend_that_the_adjusted_close_lacks_is_added(how, fed, long):
    bars = lacking_its_dividend(95)
    assert backtested(bars, long) == 10_000
    assert fed(bars, how) == pytest.approx(10_000)


def test_a_dividend_that_was_added_stays_added_after_a_restart_much_later(fed, folder):
    bars = lacking_its_dividend(1_300)
    assert fed(bars[:1_290], "backlog", folder=folder) == pytest.approx(10_000)
    assert fed(bars, "backlog", folder=folder) == pytest.approx(10_000)


def test_a_dividend_that_the_adjusted_close_holds_is_not_added_again(fed):
    assert fed(lacking_its_dividend(95).assign(adj_close=49.0), "live", live_from=89) == pytest.approx(10_000)


def ending_this_week(*prices, **columns):
    start = pd.Timestamp.now().normalize() - pd.Timedelta(days=len(prices) + 2)
    return at_prices(*prices, **columns).assign(timestamp=pd.date_range(start, periods=len(prices)))


def among_40_symbols(bars, others):
    """The symbol A comes last at each time, so 40 lines lie between its bars."""
    symbols = {f"S{number}": others for number in range(39)} | {"A": bars}
    return several(**symbols).sort_values("timestamp", kind="stable")


def test_a_live_dividend_in_cents_is_refused_among_many_symbols(fed):
    def paid(dividend):
        bars = ending_this_week(*[10] * 70, 9.98, dividend=[0] * 70 + [dividend])
        bars = among_40_symbols(bars, ending_this_week(*[10] * 71, dividend=0.0))
        return fed(bars, "live", live_from=len(bars) - 1)

    assert paid(0.02) == pytest.approx(10_000)
    with pytest.raises(InputError, match=r"does not fit the price's gap in .* a bar of A.*--trust dividends"):
        paid(2.0)


def test_a_live_dividend_in_cents_is_refused_when_the_bar_before_came_in_another_session(fed, folder):
    bars = ending_this_week(*[10] * 70, 9.98, dividend=[0] * 70 + [2.0])
    fed(bars[:70], "backlog", folder=folder)
    with pytest.raises(InputError, match="--trust dividends"):
        fed(bars[70:], "backlog", folder=folder)
    assert fed(bars[70:].assign(dividend=0.02), "backlog", folder=folder) == pytest.approx(10_000)


def test_an_ex_rights_bar_is_no_loss_among_many_symbols(fed):
    bars = ending_this_week(*[10] * 70, 9.8, pre_close=[10] * 70 + [9.8])
    bars = among_40_symbols(bars, ending_this_week(*[10] * 71, pre_close=10.0))
    assert fed(bars, "live", live_from=len(bars) - 1) == pytest.approx(10_000)


@pytest.mark.parametrize(("price", "event"), [(9.8, {"dividend": 0.2}), (8, {"split": 1.25})])
def test_an_event_in_the_first_line_of_a_session_counts(price, event, fed, folder):
    bars = ending_this_week(*[10] * 70, price)
    fed(bars[:70], "backlog", folder=folder)
    assert fed(bars[70:].assign(**event), "backlog", folder=folder) == pytest.approx(10_000)

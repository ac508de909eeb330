"""Dividends, factors, rolls and rates that vendors write in ways that would be counted wrongly."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, several
from tradesim import InputError, backtest, load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
PRICES = ["open", "high", "low", "close"]


def final(bars, **settings):
    return backtest(bars, **{"fee_bps": 0} | settings).equity.iloc[-1]


def fund(*prices, **columns):
    return bars_of(*prices, Dividends=[0, 0, 10, 0], **{"Capital Gains": [0, 0, 8, 0]}, **columns)


@pytest.mark.parametrize(
    "bars",
    [
        fund(100, 100, 90, 90),
        fund(100, 100, 90, 90, adj_close=[82, 82, 90, 90]),
        fund(100, 100, 90, 90, adj_close=90.0),
        fund(82, 82, 90, 90),
        fund(90, 90, 90, 90),
        fund(100, 100, 82, 82),
        fund(100, 100, 82, 82, adj_close=82.0),
        bars_of(100, 100, 98, 49, dividend=[0, 0, 2, 0], adj_close=[50, 50, 49, 49]),
    ],
    ids=[
        "included",
        "twice in Adj Close",
        "once in it",
        "twice in the prices",
        "once",
        "separate",
        "both",
        "in neither",
    ],
)
def test_each_distribution_counts_once(bars):
    assert final(bars) == pytest.approx(10_000)
    assert final(load_bars(bars, adjust=True)) == pytest.approx(10_000)


@pytest.mark.parametrize(
    "bars",
    [
        bars_of(10, 10, 9.98, 9.98, dividend=[0, 0, 2, 0]),
        bars_of(10, 10, 9.98, 9.98, dividend=[0, 0, 2, 0], adj_close=[8, 8, 9.98, 9.98]),
        bars_of(8, 8, 9.98, 9.98, dividend=[0, 0, 2, 0]),
        bars_of(10, 10, 9.98, 9.98, 9.88, 9.88, dividend=[0, 0, 2, 0, 0.1, 0]),
        random_bars(400, every="D", dividend=30.0 * (np.arange(400) % 90 == 2)),
    ],
)
def test_a_dividend_in_cents_is_refused(bars):
    with pytest.raises(InputError, match=r"does not fit the price's gap in .* row 2 .*--trust dividends"):
        final(bars)


@pytest.mark.slow
def test_small_dividends_are_never_paid_twice():
    def outcome(bars, **settings):
        try:
            return load_bars(bars, adjust=True, **settings)["event_dividend"].sum()
        except InputError as error:
            return "asked" if "--dividends-in-prices" in str(error) else error

    stocks = [random_bars(1250, seed, every="D") for seed in range(15)]
    stocks = [bars.assign(dividend=0.005 * bars["close"] * (bars.index % 63 == 30)) for bars in stocks]
    assert set(map(outcome, stocks)) - {0} == {"asked"}
    assert outcome(stocks[0], dividends_in_prices=True) == 0
    assert outcome(several(**{f"S{at}": bars for at, bars in enumerate(stocks)})) == 0


def test_gains_that_adjusted_prices_count_twice_year_after_year():
    real = np.repeat(100 * 0.9 ** np.arange(5), 3)
    paid = np.append(0, -np.diff(real))
    bars = bars_of(*real * np.repeat(0.82 ** np.arange(4, -1, -1), 3), Dividends=paid, capital_gains=0.8 * paid)
    assert load_bars(bars, adjust=True)["close"].tolist() == pytest.approx([real[-1]] * 15)


@pytest.mark.parametrize("columns", [{"adjusted_close": 25.0}, {"split": 4 * (np.arange(60) == 30)}])
@pytest.mark.parametrize("volume_before", [1000, 4000], ids=["as traded", "adjusted"])
def test_volume_is_adjusted_once(columns, volume_before):
    bars = bars_of(*[100] * 30, *[25] * 30, volume=np.repeat([volume_before, 4000], 30), **columns)
    adjusted = load_bars(bars, adjust=True)
    assert adjusted["volume"].tolist() == pytest.approx([4000] * 60)
    pd.testing.assert_frame_equal(load_bars(adjusted, adjust=True), adjusted)


@pytest.mark.parametrize(
    "bars",
    [
        bars_of(20, 20, 10, 11, adj_factor=[3, 3, 6, 6]),
        bars_of(20, 20, 10, 11, adj_factor=[3, 3, 6, 6], pre_close=[20, 20, 10, 10]),
        bars_of(20, 20, 10, 11, qfq_factor=[2, 2, 1, 1]),
        bars_of(10, 10, 10, 11, adj_factor=[3, 3, 6, 6]),
    ],
)
def test_an_adjustment_factor_is_used_once(bars):
    adjusted = load_bars(load_bars(bars, adjust=True), adjust=True)
    assert adjusted["close"].tolist() == pytest.approx([10, 10, 10, 11])


def test_files_that_were_adjusted_apart_are_joined_without_a_gap():
    bars = bars_of(100, 100, 98, 98, 98, 98, 49, 49, 48, dividend=[0, 0, 2, 0, 0, 0, 0, 0, 1], symbol="A")
    bars["split"] = 2 * (bars.index == 6)
    joined = pd.concat([load_bars(part, adjust=True) for part in (bars[:4], bars[4:])])
    assert load_bars(joined, adjust=True)["close"].tolist() == pytest.approx([48] * 9)
    assert final(joined) == pytest.approx(10_000)
    downloads = bars_of(100, 98, 98, 98, 96, adj_close=[98, 98, 96, 96, 96])
    assert load_bars(downloads, adjust=True)["close"].tolist() == pytest.approx([96] * 5)


@pytest.mark.parametrize(("symbol", "equity"), [("NQ.v.0", 10_000), (None, 10_000), ("VOO", 11_000)])
def test_a_continuous_futures_instrument_id_marks_its_rolls(symbol, equity):
    bars = bars_of(*[100] * 20, *[110] * 20, instrument_id=np.repeat([7, 9], 20))
    assert final(bars.assign(symbol=symbol) if symbol else bars) == pytest.approx(equity)


def test_a_bond_under_a_shares_symbol_is_another_symbol(tmp_path):
    rows = [("EQ", 2, 50), ("N1", 2, 1000), ("BE", 3, 51), ("N1", 3, 1001)]
    lines = "".join(f"ABC,{series},{p},{p},{p},{p},{p},7,{7 * p},0{day}-JAN-2024\n" for series, day, p in rows)
    (tmp_path / "a.csv").write_text("SYMBOL,SERIES,OPEN,HIGH,LOW,CLOSE,LAST,TOTTRDQTY,TOTTRDVAL,TIMESTAMP\n" + lines)
    found = load_bars(tmp_path / "a.csv")[["symbol", "close", "volume"]].to_numpy().tolist()
    assert found == [["ABC", 50, 7], ["ABC", 51, 7], ["ABC-N1", 1000, 7], ["ABC-N1", 1001, 7]]
    with pytest.raises(InputError, match="If SERIES can tell two instruments apart"):
        load_bars(pd.read_csv(tmp_path / "a.csv").replace({"EQ": "A", "BE": "A"}))


@pytest.mark.parametrize("name", ["funding_rate", "last_funding_rate"])
@pytest.mark.parametrize("rates", [np.full(721, 1e-4), 1e-4 + 1e-6 * (np.arange(721) // 8 % 3 - 1)])
def test_funding_that_was_filled_forward_is_paid_once_a_period(name, rates):
    bars = bars_of(*[100] * 721, every="h", **{name: rates})
    with pytest.raises(InputError, match=r"--funding-hours 8.*--trust funding"):
        final(bars)
    assert final(bars, funding_hours=8) == pytest.approx(9_910, abs=0.1)
    assert final(load_bars(bars, funding_hours=8), funding_hours=8) == pytest.approx(9_910, abs=0.1)
    assert final(bars.assign(funding_interval_hours=8)) == pytest.approx(9_910, abs=0.1)
    assert final(bars, trust="funding") == pytest.approx(9_280, abs=1)


def test_funding_that_changes_at_any_hour_is_paid_every_hour():
    rates = np.where(np.random.default_rng(0).random(300) < 0.8, 1.25e-5, 2e-5)
    assert load_bars(bars_of(*[100] * 300, every="h", funding_rate=rates))["funding_rate"].tolist() == list(rates)


@pytest.mark.parametrize(("name", "settings"), [("risk_free", {}), ("bills", {"risk_free": "bills"})])
def test_a_rate_that_may_be_a_percentage_is_asked_about(name, settings):
    bars = bars_of(*[100] * 366, **{name: 0.25})
    with pytest.raises(InputError, match=rf"unit of {name}.*percent.*--trust rates"):
        final(bars, policy="flat", **settings)
    assert final(bars, policy="flat", trust="rates", **settings) == pytest.approx(12_500, rel=1e-3)
    assert final(bars, policy="flat", risk_free=0) == 10_000

"""Changes of unit, reused tickers and unadjusted splits."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import bars_of, random_bars, repriced, several
from tradesim import InputError, Notice, backtest, load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
PRICES = ["open", "high", "low", "close"]
CALM = random_bars(100, every="D", volatility=0.004)
ROWS = np.arange(100)


@pytest.mark.parametrize("factor", [0.01, 100, 0.001])
@pytest.mark.parametrize("rows", [[40], range(30, 55), [10, 11, 50, 98]], ids=["one bar", "a stretch", "several"])
@pytest.mark.parametrize("columns", [PRICES, [*PRICES, "adj_close"], ["low"], ["open"], ["close"], ["high", "close"]])
@pytest.mark.slow
def test_prices_in_another_unit_are_converted(factor, rows, columns):
    if "close" not in columns and len(rows) > 4:
        rows = rows[::2]
    true = several(A=random_bars(50, 1, every="D"), B=CALM.assign(adj_close=CALM["close"] * 0.9))
    mixed = true.copy()
    mixed.loc[50 + np.array(rows), columns] *= factor
    with pytest.warns(Notice, match=f"too high or too low in {len(rows)} row"):
        pd.testing.assert_frame_equal(load_bars(mixed[::-1]), load_bars(true))


@pytest.mark.parametrize("row", [1, 50, 99])
@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_change_of_unit_that_lasts_is_asked_about(row, factor):
    bars = repriced(CALM, np.where(row <= ROWS, factor, 1))
    with pytest.raises(InputError, match=rf"change of unit.* at row {row} .*--trust jumps"):
        load_bars(bars)
    assert load_bars(load_bars(bars, trust="jumps"))["close"].tolist() == bars["close"].tolist()


@pytest.mark.parametrize(
    "bars",
    [
        bars_of(100, 100, (100, 100, 1, 1), 1, 1),
        several(A=CALM, B=repriced(CALM, np.where(ROWS == 60, 0.01, 1))[:61]),
        repriced(CALM, np.where(ROWS >= 50, 100, 1)).assign(split=0.01 * (ROWS == 50)),
        repriced(CALM, np.where(ROWS >= 50, 100, 1)).assign(adj_close=CALM["close"] * 100),
        random_bars(2000, every="D", volatility=0.8),
        CALM.assign(low=CALM["low"] * np.where(ROWS == 50, 0.95, 1)),
    ],
    ids=["a crash", "a failure", "a reverse split", "an adjusted close", "wild", "a modest bad tick"],
)
@pytest.mark.slow
def test_real_jumps_stay(bars):
    assert load_bars(bars)[PRICES].to_numpy().tolist() == bars[PRICES].to_numpy().tolist()


def returning(price, filled=False):
    bars = bars_of(*[2] * 630, *[price] * 30, volume=np.repeat([9, 0, 9], [30, 600, 30]))
    return bars if filled else bars[bars["volume"] > 0]


@pytest.mark.parametrize("price", [43, 0.3])
@pytest.mark.parametrize("filled", [False, True])
def test_a_reused_ticker_is_refused(price, filled):
    for bars in (returning(price, filled), several(A=bars_of(*[5] * 660), B=returning(price, filled))):
        with pytest.raises(InputError, match=rf"new listing: .*from 2 to {price} .*2021-09-22.*--trust jumps"):
            load_bars(bars)
        backtest(bars, end="2020-01-30")


def test_a_long_halt_and_a_hole_in_the_whole_file_are_no_new_listing():
    assert len(load_bars(returning(3.1))) == 60
    assert len(load_bars(several(A=returning(43), B=returning(20)))) == 120


def test_a_halving_on_heavy_volume_is_news_and_is_traded():
    bars = repriced(CALM, np.where(ROWS >= 50, 0.5, 1)).assign(volume=np.where(ROWS == 50, 2e4, 1e3))
    assert backtest(bars).equity.iloc[-1] < 6000
    with pytest.raises(InputError, match="2-for-1 on 2020-02-20"):
        backtest(load_bars(bars.assign(volume=1e3)))


@pytest.mark.parametrize("ratio", [2, 1.5, 0.1])
def test_a_split_that_the_volume_confirms_is_traded_as_one(ratio):
    units = np.where(ROWS >= 50, ratio, 1)
    bars = repriced(CALM, 1 / units).assign(volume=1e3 * units)
    with pytest.warns(Notice, match="traded as splits"):
        assert backtest(bars).equity.iloc[-1] == pytest.approx(backtest(CALM).equity.iloc[-1])
    assert load_bars(bars)["close"].tolist() == bars["close"].tolist()
    assert backtest(bars, trust="jumps").equity.iloc[-1] == pytest.approx(backtest(CALM).equity.iloc[-1] / ratio, 0.01)


def test_one_symbols_swapped_open_and_close_are_swapped_back():
    rising = bars_of(*((price, price + 1, price, price + 1) for price in range(100, 140)))
    bars = several(A=random_bars(3000), B=rising.rename(columns={"open": "close", "close": "open"}))
    assert load_bars(bars)["close"].tolist()[-40:] == list(range(101, 141))
    assert load_bars(bars, columns="open=open")["close"].iloc[-1] == 139


def test_opens_and_closes_at_a_quote_outside_the_range_are_read():
    random = np.random.default_rng(0)
    quoted = {
        name: CALM[name].mask(random.random(100) < 0.25, np.where(ROWS % 2, CALM["high"] * 1.015, CALM["low"] / 1.015))
        for name in ("open", "close")
    }
    bars = load_bars(CALM.assign(**quoted))
    assert bars["close"].tolist() == quoted["close"].tolist()
    assert (bars["high"] >= bars["open"]).all()
    for one, other in (("open", "high"), ("close", "low")):
        with pytest.raises(InputError, match="swapped"):
            load_bars(CALM.rename(columns={one: other, other: one}))


def test_closes_that_change_sign_like_returns_are_asked_about():
    returns = CALM.set_index("timestamp")["close"].pct_change()
    with pytest.raises(InputError, match=r"look like returns.*--returns"):
        load_bars(returns)
    assert load_bars(returns, columns="close=close")["close"].min() < 0


@pytest.mark.parametrize("factor", [0.1, 10, 1e-4, 1e6])
@pytest.mark.parametrize("rows", [[40], [40, 41, 42], [40, 44, 70]], ids=str)
@pytest.mark.parametrize("columns", [PRICES, [*PRICES, "adj_close"]])
@pytest.mark.slow
def test_a_spike_by_a_power_of_ten_is_converted(factor, rows, columns):
    true = CALM.assign(adj_close=CALM["close"] * 0.9)[["timestamp", "volume", *columns]]
    spiked = true.copy()
    spiked.loc[rows, columns] *= factor
    pd.testing.assert_frame_equal(load_bars(spiked), load_bars(true))
    np.testing.assert_allclose(backtest(spiked).equity, backtest(true).equity)


@pytest.mark.parametrize("factor", [1 / 150, 1 / 5, 37])
@pytest.mark.parametrize("rows", [[40], [40, 41, 42]], ids=str)
def test_any_other_spike_is_refused(factor, rows):
    spiked = CALM.copy()
    spiked.loc[rows, PRICES] *= factor
    with pytest.raises(InputError, match=rf"straight back.*row {rows[-1] + 1}.*--trust jumps"):
        backtest(spiked)
    assert load_bars(spiked, trust="jumps")["close"].tolist() == spiked["close"].tolist()
    assert backtest(spiked, start="2020-03-01").equity.iloc[0] == 10_000


@pytest.mark.slow
def test_a_penny_stocks_jumps_hide_no_other_symbols():
    penny = bars_of(*[0.01, 0.02] * 3000)
    changed = pd.concat([CALM[:50], repriced(CALM[50:], 100)])
    with pytest.raises(InputError, match=r"change of unit.*B from"):
        load_bars(several(A=penny, B=changed))


def test_vouching_for_splits_keeps_the_repair_of_a_confirmed_one():
    split = pd.concat([CALM[:80].assign(volume=1000.0), repriced(CALM[80:], 0.5).assign(volume=2000.0)])
    assert backtest(split, vouch="splits").equity.iloc[-1] == pytest.approx(backtest(CALM).equity.iloc[-1])

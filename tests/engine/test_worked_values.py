"""Ledgers and v6 rewards that were worked out apart from both the engine and the reference."""

import math

import pytest

import tradesim
from tests.support import reference
from tests.support.bars import bars_of, trade

BARS = bars_of(
    *[(100, 102, 99, 101), (101, 105, 100, 104), (104, 106, 102, 103), (103, 104, 98, 99)],
    *[(99, 100, 96, 97), (97, 99, 95, 98), (98, 103, 97, 102), (102, 104, 101, 103)],
)
LEDGERS = {
    "long, reverse, flat": (
        {"fee_bps": 10},
        [1, 1, -1, -1, -1, 0, 0, 0],
        [10000, 10287.029703, 10188.019802, 10563.285017, 10761.110644, 10662.19783, 10652.504375, 10652.504375],
        [0, 0, 3.129189, 0, 0, 5.433976, 0],
    ),
    "resize, open at the end": (
        {"fee_bps": 5, "spread_bps": 4, "slippage_bps": 1},
        [0, 0.5, 1, 1, 0.5, -1, -1, 1],
        [10000, 10000, 9947.922327, 9557.597697, 9364.434157, 9408.956168, 9013.607706, 8917.59795],
        [0, 0, -1.984803, 0, -8.810202, 1.070675, -8.416692],
    ),
    "units": (
        {"sizing": "units", "fee_bps": 10},
        [10, 10, -20, -20, 0, 5, 5, 5],
        [10000, 10028.99, 10018.99, 10095.9, 10135.9, 10133.96, 10153.47, 10158.47],
        [0, 0, 0.326899, 0, 1.785672, 0, 0.381405],
    ),
}
SEGMENTS = [  # return, ATR, close, bars held, reward
    (0.01, 2, 100, 1, 4.6211716),
    (-0.01, 2, 100, 1, -6.3514895),
    (0.01, 2, 100, 4, 2.4491866),
    (0.05, 2, 100, 1, 9.866143),
    (0.01, 2, 100, 0, 4.6211716),
    (-0.2, 2, 100, 1, -10.0),
    (5e-05, 0.001, 100, 1, 4.6211716),
    (0.01, 2e-07, 1e-05, 1, 4.6211716),
    (0.01, 0.013, 0.65, 1, 4.6211716),
    (0, 2, 100, 9, 0.0),
]


@pytest.mark.parametrize("name", LEDGERS)
def test_ledger(name):
    settings, targets, equity, rewards = LEDGERS[name]
    for ledger in (
        tradesim.backtest(BARS, targets, **settings),
        reference.play(BARS.to_dict("records"), targets, **settings),
    ):
        assert list(ledger.equity) == pytest.approx(equity, abs=1e-5)
        assert list(ledger.rewards) == pytest.approx(rewards, abs=1e-5)


@pytest.mark.parametrize(("gain", "atr", "close", "held", "reward"), SEGMENTS)
def test_v6_of_one_segment(gain, atr, close, held, reward):
    still, end = (close, close + atr / 2, close - atr / 2, close), close * (1 + gain)
    if held:
        result = trade(bars_of(*[still] * (held + 1), end), [1] * held + [0, 0], sizing="equity")
    else:  # only a forced exit can close a segment before its first mark
        result = trade(bars_of(still, (close, 2 * end, close, end)), [1, 1], sizing="equity", take_profit=gain)
    assert result.rewards.iloc[-1] == pytest.approx(reward, abs=1e-5)
    assert not result.rewards.iloc[:-1].any()
    assert reference.v6(gain, reference.volatility(atr, close), held) == pytest.approx(reward, abs=1e-5)


def test_two_segments_that_end_in_one_step_are_squashed_apart():
    still = (100, 101, 99, 100)
    result = trade(bars_of(still, still, (101, 102.01, 101, 102.01)), [1, -1, -1], sizing="equity")
    assert result.rewards.iloc[-1] == pytest.approx(4.6211716 - 6.3514895)


def test_the_pnl_term_is_linear_on_ordinary_bars_and_bounded_on_gaps():
    def reward(close):
        bars = bars_of((100, 101, 99, 100), (100, close, 100, close))
        return trade(bars, [100, 100], reward={"v6": 0, "pnl": 1}).rewards.iloc[0]

    assert reward(100.01) == pytest.approx(0.05, rel=1e-5)
    assert reward(10_000) == pytest.approx(100)


def test_only_a_new_low_costs_a_drawdown_reward():
    bars = bars_of(*[(price, 101, 99, price) for price in (100, 100, 99.5, 100, 99.5, 99)])
    rewards = trade(bars, [100] * 6, reward={"v6": 0, "drawdown": 1}).rewards
    assert list(rewards) == pytest.approx([0, -100 * math.tanh(0.025), 0, 0, -100 * math.tanh(0.025 * 0.995)], abs=1e-9)

"""The ways to run a backtest agree, and its buffer of fills grows and shrinks without changing the result."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tests.support.bars import random_bars, random_policy
from tests.support.panels import ragged
from tradesim import backtest
from tradesim.backtesting import episode, episode_kinds
from tradesim.backtesting.baselines import Baseline
from tradesim.backtesting.run import decide, replay, replay_equity, run_backtest, run_in_turns
from tradesim.evaluation.backtest import prepare
from tradesim.market.periods import Period

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
either_account = pytest.mark.parametrize("is_portfolio", [False, True])
BARS = random_bars(200)


@pytest.mark.parametrize(
    ("bars", "policy", "is_portfolio"),
    [(BARS, "random", False), (BARS, random_policy(BARS), False), (ragged(), "random", True)],
    ids=["targets", "network", "portfolio"],
)
def test_a_buffer_of_fills_that_has_to_grow_changes_nothing(bars, policy, is_portfolio, monkeypatch):
    expected = backtest(bars, policy, portfolio=is_portfolio)
    monkeypatch.setattr(episode, "MAX_FIRST_CAPACITY", 0)
    monkeypatch.setattr(episode_kinds.PortfolioEpisode, "_may_drop_fills", False)
    grown = backtest(bars, policy, portfolio=is_portfolio)

    (record,) = grown.records
    assert len(record.fills) > 2 * episode.MAX_FILLS_PER_LEG * record.span.leg_count
    pd.testing.assert_frame_equal(grown.fills, expected.fills)
    pd.testing.assert_frame_equal(grown.history, expected.history)


def test_a_finished_backtest_keeps_space_only_for_the_fills_that_it_made():
    (record,) = backtest(BARS).records
    assert len(record.fills) == 1
    assert record.fills.base is None


@either_account
def test_a_replay_repeats_the_equity_with_or_without_its_fills(is_portfolio):
    record = backtest(ragged(), "random", portfolio=is_portfolio).records[0]
    assert_array_equal(replay(record, record.decisions).fills, record.fills)
    assert_array_equal(replay_equity(record, record.decisions, record.simulation), record.equity)


@either_account
def test_the_decision_at_the_last_close_is_the_one_that_a_longer_backtest_makes(is_portfolio):
    whole = backtest(ragged(), "momentum", portfolio=is_portfolio).records[0]
    record, decision = decide(whole.span.part(stop=141), Baseline("momentum"))
    assert_array_equal(record.equity, whole.equity[:141])
    assert_array_equal(decision, whole.decisions[140])
    assert np.any(decision)


@either_account
def test_an_actor_inherits_the_position_from_the_turn_before(is_portfolio):
    simulation, _, _ = prepare(BARS, "flat", {"portfolio": is_portfolio})
    usable = simulation.usable()
    times = simulation.panel.times.tolist()
    trend = Baseline("trend")  # The bars are too few for it, so it stays flat.
    turns = [
        (Period(times[0], times[99]), simulation, [Baseline("buy-and-hold"), trend]),
        (Period(times[100], times[-1]), simulation, [Baseline("flat"), trend]),
    ]
    (switched,), (idle,) = run_in_turns(usable, turns)
    (held,) = run_backtest(simulation, usable, Baseline("buy-and-hold"))

    assert switched.fills["step"].tolist() == [1, 101]
    assert_array_equal(switched.equity[:101], held.equity[:101])
    assert len(idle.fills) == 0

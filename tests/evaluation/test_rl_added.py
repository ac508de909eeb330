"""What RL added to the rule that trades the same forecast."""

import numpy as np
import pytest

from tradesim.evaluation.rl_added import RlAdded, with_rl_added

BARS = 2520
YEAR = 252


def equity(returns):
    return np.r_[1, np.cumprod(1 + returns)]


def measure(agent_returns, rule_returns, seeds=1):
    return RlAdded.measure([equity(agent_returns)] * seeds, equity(rule_returns), YEAR)


def yearly_sharpe(returns):
    return returns.mean() / returns.std(ddof=1) * YEAR**0.5


def yearly_return(returns):
    return equity(returns)[-1] ** (YEAR / BARS) - 1


def test_the_gains_are_differences_and_shared_noise_does_not_widen_their_intervals():
    random = np.random.default_rng(0)
    rule = random.normal(0, 0.01, BARS)
    agent = rule + random.normal(1e-4, 5e-4, BARS)
    added = measure(agent, rule)
    assert added.sharpe.value == pytest.approx(yearly_sharpe(agent) - yearly_sharpe(rule))
    assert added.yearly_return.value == pytest.approx(yearly_return(agent) - yearly_return(rule))
    low, high = added.sharpe.interval
    assert 0 < low < added.sharpe.value < high < low + 0.1  # Each ratio alone is uncertain by about 0.6 either way.
    assert "Both gains are more than luck would give" in added.describe()
    assert "The rule alone did better" in measure(rule, agent).describe()


def test_an_agent_that_earns_more_at_a_lower_sharpe_ratio_is_not_called_worse():
    gross = np.random.default_rng(3).normal(0.003, 0.01, BARS)
    added = measure(gross - 0.001, 0.2 * gross)  # The larger position pays impact.
    assert "earns more than the rule, but less for each unit of risk" in added.describe()


@pytest.mark.slow
def test_the_intervals_cover_a_true_gain_of_zero_95_times_in_100():
    random = np.random.default_rng(1)
    covered = np.zeros(2)
    for _ in range(200):
        shared, agent, rule = random.normal(2e-4, 0.01, (3, 400))
        added = measure(shared + agent, shared + rule)
        covered += [gain.clear_sign == 0 for gain in (added.sharpe, added.yearly_return)]
    assert 182 <= covered.min() <= covered.max() <= 198


@pytest.mark.parametrize("size", [0, 0.01])
def test_seeds_that_all_kept_the_rule_added_exactly_nothing(size):
    rule = size * np.random.default_rng(2).normal(size=BARS)
    added = measure(rule, rule, seeds=3)
    assert added.sharpe == added.yearly_return == (0, [0, 0])
    assert "RL added nothing" in added.describe()


def test_a_few_bars_give_no_interval():
    added = measure(np.array([0.01, -0.02, 0.03]), np.zeros(3))
    assert added.sharpe.interval is None
    assert "too few bars" in added.describe()


def test_a_few_minute_bars_get_their_gain_as_it_is_and_not_for_a_year():
    added = RlAdded.measure([np.linspace(100, 101, 31)], np.full(31, 100.0), periods_per_year=525_960)
    assert "+1.0% to its return on these bars" in added.describe()
    assert with_rl_added({"reasons": []}, added)["rl_added_return"] == {"yearly": None, "interval": None}

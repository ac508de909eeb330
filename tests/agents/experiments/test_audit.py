import numpy as np
import pytest

import tradesim
from tests.support.bars import from_closes, several
from tradesim import Notice
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal
from tradesim_agents.experiments.audit import audit
from tradesim_agents.experiments.independence import independent_bars

BARS = planted_signal(5000, 0.15, seed=0)


@pytest.mark.slow
def test_an_audit_fails_pure_v6_and_a_leak_and_says_what_to_set():
    leaky = BARS.assign(feature_peek=BARS["close"].pct_change().shift(-1))
    futures = {"sizing": "units", "multiplier": 20, "lot_size": 1, "slow_timeframe": "1h"}
    with pytest.warns(Notice, match="without your sizing, multiplier, lot_size"):
        result = audit(
            leaky, {"steps": 4096, "validations": 1, "reward": {"pnl": 0}, "forecast.mode": "off", **futures}
        )
    checks = {check["name"]: check for check in result["checks"]}
    assert (result["passed"], result["gameable"]) == (False, True)
    assert "--set reward.pnl=8" in checks["reward"]["advice"]
    assert "feature_peek" in checks["leaks"]["finding"]
    assert "feature_signal" not in checks["leaks"]["finding"]
    assert not checks["signal"]["passed"]


@pytest.mark.slow
def test_the_default_reward_passes_an_audit():
    result = audit(BARS, {"steps": 40_000, "validations": 4})
    assert [(check["name"], check["passed"]) for check in result["checks"]] == [
        (name, True) for name in ("reward", "leaks", "signal", "noise")
    ]
    assert result["checks"][2]["figures"]["bars"] == len(BARS)


@pytest.mark.parametrize(("correlation", "worth"), [(0, 10), (0.7, 10 / (1 + 9 * 0.7**2)), (1, 1)])
def test_symbols_that_move_together_count_for_fewer_bars(correlation, worth):
    common, *own = np.random.default_rng(0).normal(0, 0.01, (11, 2000))
    moves = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * np.array(own)
    bars = several(**{f"S{at}": from_closes(100 * np.exp(each.cumsum())) for at, each in enumerate(moves)})
    assert independent_bars(Panel(tradesim.load_bars(bars)), Period()) == pytest.approx(2000 * worth, rel=0.08)


@pytest.mark.slow
def test_too_few_bars_to_find_an_edge_in_fail_the_signal_check():
    check = audit(BARS[:250], {"algo": "forecast"})["checks"][2]
    assert not check["passed"]
    assert "From 250 bars" in check["finding"]
    assert "would be missed" in check["finding"]


@pytest.mark.slow
def test_a_portfolios_settings_are_audited_without_its_limits():
    limits = {"portfolio": True, "max_net": 0, "universe": "member"}
    with pytest.warns(Notice, match="without the portfolio and its limits"):
        result = audit(BARS[:250], {"algo": "forecast"} | limits)
    assert result["checks"][0]["passed"]

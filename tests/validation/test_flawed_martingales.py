"""However the bars of a martingale are made, neither a simple rule nor the forecast gets `edge` on them."""

import numpy as np
import pytest

import tradesim
import tradesim_agents
from tests.support.flawed import FLAWS, rules

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

SEED = 2026
# The cause that each flaw must be blamed on, by at least one rule that seemed to profit from it.
CAUSES = {
    "averaged": "last-bar",
    "typical_price": "last-bar",
    "moving_average": "last-bar",
    "appraised": "last-bar",
    "heikin_ashi": "opens",
    "opens_lag": "opens",
    "stale": "stale",
    "last_trade_is_old": "overlap",
    "interpolated": "last-bar",
    "bounced": "bounce",
    "rounded": "bounce",
    "offset_in_time": "overlap",
    "one_bar_late": "overlap",
    "bad_closes": "ticks",
    "bad_lows": "ticks",
    "widened_ranges": "limits",
    "with_bills": "interest",
    "with_changing_rates": "interest",
    "survivors": "delistings",
}


@pytest.mark.slow
@pytest.mark.parametrize("flaw", FLAWS)
def test_no_simple_rule_gets_edge_and_the_flaw_is_named(flaw):
    bars = FLAWS[flaw](np.random.default_rng(SEED))
    found = {
        name: tradesim.backtest(bars, policy, fee_bps=0, **settings).assessment
        for name, policy, settings in rules(bars)
    }
    assert [name for name, assessment in found.items() if assessment["verdict"] == "edge"] == []
    assert CAUSES[flaw] in {artefact["kind"] for assessment in found.values() for artefact in assessment["artefacts"]}


@pytest.mark.slow
@pytest.mark.parametrize("flaw", FLAWS)
def test_the_forecast_gets_no_edge(flaw, tmp_path):
    bars = FLAWS[flaw](np.random.default_rng(SEED))
    compares_symbols = CAUSES[flaw] in ("stale", "overlap", "interest", "delistings")
    run = tradesim_agents.train(
        bars, algo="forecast", fee_bps=0, portfolio=compares_symbols, split={"test": 0.4}, out=tmp_path / "run"
    )
    assert run.verdict != "edge"

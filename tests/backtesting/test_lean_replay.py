"""A large portfolio is replayed by a kernel without rewards. It must trade as the full kernel does, under every rule.

Both kernels run here as plain Python, since compiling them for each set of rules would take minutes.
"""

import numpy as np
import pytest

from tests.support.bars import BROKERS, EVERY_RULE, random_bars, several, with_broker_columns, with_events
from tests.support.panels import EVERY_LIMIT, ragged, with_members, with_worthless_end
from tradesim.backtesting import episode, episode_kinds, kernels, run
from tradesim.backtesting.spans import account_spans
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Reason, record_type
from tradesim.market.panel import Panel
from tradesim.market.settings import ReadSettings

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

RAGGED = with_members(with_broker_columns(with_worthless_end(ragged(80), "E")))
AS_TRADED = with_events(several(A=random_bars(80, 0, 0.02), B=random_bars(70, 1, 0.02)))
COSTS_AND_STOPS = {
    name: EVERY_RULE[name] for name in EVERY_RULE.keys() - {"positions", "no_trade_band", "max_drawdown"}
}
# For each market: its bars, its settings, and a kind of fill that shows that those settings acted.
MARKETS = {
    "stops": (RAGGED, COSTS_AND_STOPS | {"per_symbol": {"B": {"fee_bps": 30}}}, Reason.TRAILING_STOP),
    "margin": (RAGGED, {"max_gross": 4, "maintenance_margin": 0.24}, Reason.MARGIN),
    "drawdown": (RAGGED, {"max_gross": 2, "max_drawdown": 0.1}, Reason.MAX_DRAWDOWN),
    "limits": (RAGGED, EVERY_LIMIT, Reason.RESIZE),
    "sessions": (AS_TRADED, BROKERS["limits"], Reason.SESSION_END),
    "dividends": (AS_TRADED, BROKERS["cash"], Reason.DIVIDEND),
}


@pytest.fixture(autouse=True)
def variants_run(monkeypatch):
    """Run the portfolio's kernel as Python, and list the variants of it that are asked for."""
    variants = []

    def uncompiled(variant):
        variants.append(variant)
        return kernels.Kernels(kernels.portfolio_kernels(variant).run.py_func, None)

    monkeypatch.setattr(episode_kinds, "portfolio_kernels", uncompiled)
    monkeypatch.setattr(episode, "_PROGRESS_DTYPE", record_type(kernels.Progress))
    monkeypatch.setattr(episode_kinds, "MIN_LEAN_DECISIONS", 0)
    monkeypatch.setattr(kernels, "_prefetch_bars", lambda *_: None)
    return variants


@pytest.mark.slow
@pytest.mark.parametrize("market", MARKETS)
def test_the_kernel_without_rewards_trades_as_the_full_one_does(market, variants_run):
    bars, settings, reason = MARKETS[market]
    panel = Panel.read(bars, ReadSettings(dividends_in_prices=False))
    simulation = Simulation.build(panel, MarketSettings.parse(settings, {"portfolio": True}), None)
    (span,) = account_spans(simulation, simulation.usable())
    random = np.random.default_rng(0)
    weights = random.normal(0.3, 1, (len(span.rows) - 1, span.leg_count))
    weights[random.random(len(weights)) < 0.6] = np.nan

    with np.errstate(all="ignore"):
        full = run.follow(span, weights)
        lean = run.replay(full, weights)

    assert [bool(variant.terms) for variant in dict.fromkeys(variants_run)] == [True, False]
    assert reason in full.fills["reason"]
    assert lean.fills.tolist() == full.fills.tolist()
    for name in ("equity", "decisions", "financing", "limits_acted", "ended", "unfilled_orders", "partial_fills"):
        np.testing.assert_array_equal(getattr(lean, name), getattr(full, name))

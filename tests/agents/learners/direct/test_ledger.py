"""The direct learner's differentiable ledger, compared with the simulator's step."""

import pytest
import torch
from numpy.testing import assert_allclose

from tests.support.bars import HOURS, random_bars, several, with_broker_columns, with_events
from tests.support.panels import portfolio, ragged, random_weights, with_closes_only, with_worthless_end
from tradesim_agents.learners.direct.ledger import BarRates, run_ledger, within_limits

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
HOURLY = several(A=random_bars(volatility=0.002), B=random_bars(seed=1, volatility=0.002))


@pytest.mark.parametrize(
    ("bars", "settings", "tolerance"),
    [
        (ragged(), {"fee_bps": 20, "spread_bps": 9, "slippage_bps": 4}, 1e-12),
        (ragged(ends=False), {"fee_per_unit": 0.02, "multiplier": 3, "long_only": True, "max_weight": 0.7}, 1e-12),
        (with_broker_columns(ragged()), {"borrow_bps_per_day": 9, "interest_bps_per_day": 7, "rebalance": 4}, 1e-12),
        (ragged(16), {"impact_bps": 50}, 2e-5),  # it leaves out the fee on the impact
        (with_events(HOURLY), {"tick_size": 1e-9, "slippage_ticks": 1e7, "fee_per_unit": 0.01, **HOURS}, 2e-3),
        (ragged().pipe(with_closes_only, "A"), {"price_limit": 0.02, "rebalance": 3}, 1e-12),
        (ragged().pipe(with_worthless_end, "E"), {}, 1e-12),
    ],
    ids=["fees", "contracts", "carry", "impact", "broker", "closes and locks", "worthless"],
)
def test_the_differentiable_ledger_equals_the_step(bars, settings, tolerance):
    weights = random_weights(bars, keeping=0)
    record = portfolio(bars, weights, max_gross=2, **settings).records[0]
    latest = torch.tensor(record.span.latest_rows[:, None]).long()
    asked = torch.tensor(weights.to_numpy()[:, None], requires_grad=True)
    limits = record.rules["min_weight"], record.rules["max_weight"], 2
    result = run_ledger(
        BarRates.of(record.simulation, "cpu", torch.float64).along(latest),
        latest[1:] >= 0,
        torch.tensor(record.span.due())[:, None, None],
        torch.zeros_like(asked[0]),
        lambda step, _: within_limits(asked[step] * (latest[step] >= 0), *limits),
        max_gross=2,
    )
    equity = record.equity
    assert_allclose(result.returns[:, 0].detach(), equity[1:] / equity[:-1] - 1, atol=tolerance)
    assert_allclose(result.costs[:, 0].detach(), record.cost_shares(), atol=tolerance)
    (gradient,) = torch.autograd.grad(result.returns.sum(), asked)
    assert gradient.isfinite().all()
    assert gradient.any()

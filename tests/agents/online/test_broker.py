"""The runner hands a broker targets, and takes its word for the fills and the account."""

import numpy as np
import pytest

import tradesim
from tests.support.paper import assert_fills, band_policy, hand_over, in_time_order, relative_policy, runner_at, table
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents.online.broker import fill_portfolio_on_paper, fill_symbol_on_paper

KINDS = {
    "symbol": (planted_signal(120, 0.3, 0), band_policy, fill_symbol_on_paper),
    "portfolio": (relative_signal(3, 120, 0.3, 0), relative_policy, fill_portfolio_on_paper),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_another_brokers_fills_and_account_are_what_the_journal_keeps(kind, folder, tmp_path):
    bars, make_policy, paper_broker = KINDS[kind]
    policy = make_policy(tmp_path / "policy")
    handed = []

    def dearer_broker(variant, market, bar, legs, ledger, statement):
        handed.extend(legs["target"])
        rules = market.rules.copy()
        rules["fee_rate"] = 0.002
        rules.flags.writeable = market.rules.flags.writeable  # or the step would be compiled again
        paper_broker(variant, market._replace(rules=rules), bar, legs, ledger, statement)

    with runner_at(folder, policy, {"frozen": True}, broker=dearer_broker) as runner:
        hand_over(runner, in_time_order(bars), [70, 3, 1000])
    statements = table(folder, "statements")
    assert handed == statements["target"].tolist()[: len(handed)]
    fills = table(folder, "fills")
    assert fills["fee"].to_numpy() == pytest.approx(0.002 * np.abs(fills["units"] * fills["price"]))

    # The policy's notional account still trades on paper, and its targets alone decide the broker's.
    expected = tradesim.backtest(bars, policy)
    assert table(folder, "log")["equity"].iloc[-1] == expected.equity.iloc[-1]
    column = statements.assign(timestamp=statements["time"].astype("datetime64[ns, UTC]"))[
        ["timestamp", "symbol", "target"]
    ]
    followed = tradesim.backtest(bars.merge(column), "column:target", portfolio=kind == "portfolio", fee_bps=20)
    assert_fills(folder, followed.fills)
    assert statements["equity"].iloc[-1] == followed.equity.iloc[-1]

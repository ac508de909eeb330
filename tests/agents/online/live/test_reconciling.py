"""Tests `tradesim reconcile --registry` on loopback venues in which costs are planted."""

import json
import tomllib

import pytest

from tests.support.commands import in_process
from tests.support.live import (
    flat_bars,
    live,
    market_bars,
    momentum_policy,
    open_bar,
    scripted,
    trade_bars,
    venue_for,
)
from tradesim import InputError
from tradesim_agents.online.live.reconciling import reconcile_registry
from tradesim_agents.online.live.types import Mode

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tradesim.Notice")]

HOUR_NS = 3600 * 10**9


@pytest.mark.parametrize("name", ["alpaca", "binance", "bybit"])
def test_a_slippage_planted_in_the_venue_is_recovered(tmp_path, name):
    policy = momentum_policy(tmp_path / "policy.safetensors", HOUR_NS * (24 if name == "alpaca" else 1), fee_bps=1)
    folder = tmp_path / "live"
    with venue_for(name, market_bars(name, 90, 2), slippage_bps=7, fee_bps=4) as venue:
        with live(venue, policy, folder) as follower:
            trade_bars(follower, venue, 16)
            result = json.loads(in_process(f"reconcile --registry {folder} --out {tmp_path}/costs.toml --json"))
        real_fee_bps = 0 if name == "alpaca" else 4  # Alpaca reports no fee with an order.

    costs = tomllib.loads((tmp_path / "costs.toml").read_text())
    assert costs["slippage_bps"] == pytest.approx(7, abs=0.1)
    assert costs["fee_bps"] == pytest.approx(real_fee_bps, abs=0.1)
    assert result["gap"]["slippage"] == pytest.approx(-7e-4 * result["traded"], rel=0.02)
    assert result["gap"]["missed"] == result["gap"]["delay"] == 0
    assert abs(result["gap"]["other"]) < 0.01
    assert result["backtests"]["true"]["total_return"] < result["backtests"]["assumed"]["total_return"]


def test_a_bar_that_the_runner_slept_through_is_a_delay(tmp_path):
    bars = flat_bars("binance", opens=[100, 100, 102, 102])
    given = {"fee_bps": 0, "cash": 10_000}
    with venue_for("binance", bars, fee_bps=0) as venue, live(venue, scripted(0, 1), tmp_path, given) as follower:
        trade_bars(follower, venue, 1)
        open_bar(venue, venue.row + 2)
        trade_bars(follower, venue, 3)
    result = reconcile_registry(tmp_path, None, None, {}, None)
    assert result["gap"]["delay"] == pytest.approx(-200)
    assert result["real_profit"] == 0
    assert result["backtests"] is None


def test_a_dry_run_has_nothing_to_compare(tmp_path):
    bars = flat_bars("binance")
    with venue_for("binance", bars) as venue, live(venue, scripted(1), tmp_path, mode=Mode.DRY) as follower:
        trade_bars(follower, venue, 2)
    with pytest.raises(InputError, match="is a dry run"):
        reconcile_registry(tmp_path, None, None, {}, None)

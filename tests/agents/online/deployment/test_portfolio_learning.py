"""A portfolio in the learning loop: its canaries, its rollbacks, and its recovery from a change of regime."""

import numpy as np
import pandas as pd
import pytest

import tradesim_agents
from tests.support import paper
from tests.support.paper import NO_RETRAINING, hand_over, in_time_order, online, relative_policy, runner_at, table
from tradesim.market.synthetic import relative_signal
from tradesim_agents.online import manage

pytestmark = pytest.mark.slow
SYMBOLS = 8
FIRST_BARS = 200  # that production trades before a canary is brought in


def before(bars, count):
    """Return the bars of the first so many dates."""
    return bars[bars["timestamp"] < bars["timestamp"].iloc[count]]


def with_canary(bars, folder, side, stage, **market):
    """Start the true rule in production, bring in a second version, and trade on. Return its events since."""
    online(before(bars, FIRST_BARS), relative_policy(folder.parent / "first", 1.001, **market), folder, NO_RETRAINING)
    manage.promote(folder, str(relative_policy(folder.parent / "second", side, **market)), stage, "")
    online(bars, None, folder)
    return manage.show(folder, "2")["events"][1:]


def equity_of(folder):
    return table(folder, "statements").groupby("time")["equity"].first()


@pytest.mark.parametrize("seed", [0, 1])
def test_a_harmful_canary_is_rolled_back_at_little_cost(seed, folder, tmp_path):
    bars = relative_signal(SYMBOLS, 300, 0.1, seed)
    (event,) = with_canary(bars, folder, -1, "5%")
    assert event["kind"] == "rollback"
    assert event["value"] > event["threshold"] > 0
    log = table(folder, "log").query("version == 2")
    assert 0 < log["share"].max() <= 0.05
    assert log["time"].max() < pd.Timestamp(event["timestamp"]).value
    summary = online(bars, None, folder, out=tmp_path / "out")
    assert (summary["rollbacks"], summary["holders"]) == (1, {"v1": 1})
    assert "It failed the" in (tmp_path / "out" / "report.html").read_text()

    online(bars, tmp_path / "first", tmp_path / "without", NO_RETRAINING)
    assert 0 < 1 - equity_of(folder).iloc[-1] / equity_of(tmp_path / "without").iloc[-1] < 0.005


def test_a_sound_canary_passes_every_stage(folder):
    events = with_canary(relative_signal(SYMBOLS, 460, 0.1, 0), folder, 1, None)
    assert [(event["kind"], event.get("cap")) for event in events] == [
        *[("stage", cap) for cap in (0.005, 0.05, 0.2)],
        ("promotion", None),
    ]
    assert [version["status"] for version in manage.list_versions(folder)["versions"]] == ["fallback", "production"]


@pytest.mark.parametrize(
    "market", [{}, {"vol_target": 0.2, "max_gross": 3}, {"portfolio_vol": 0.1, "max_gross": 3}], ids=str
)
def test_the_capital_holds_the_policies_weights_by_their_shares(market, folder):
    bars = relative_signal(SYMBOLS, 215, 0.0, 0)
    with_canary(before(bars, 203), folder, -5, "50%", **market)
    with runner_at(folder, folder.parent / "first", {}) as runner:
        lines = pd.DataFrame(hand_over(runner, in_time_order(bars), [len(bars)]))
    assert max(policies[1]["share"] for policies in lines["policies"]) > 0.1
    expected = [sum(policy["share"] * policy["target"] for policy in policies) for policies in lines["policies"]]
    assert lines["target"].tolist() == pytest.approx(expected)


def test_portfolio_vol_does_not_give_a_canary_the_risk_that_a_flat_production_leaves_unused(folder, tmp_path):
    bars = relative_signal(SYMBOLS, 215, 0.1, 0)
    market = {"portfolio_vol": 0.1, "max_gross": 3}
    online(before(bars, FIRST_BARS), relative_policy(tmp_path / "flat", 0, **market), folder, NO_RETRAINING)
    manage.promote(folder, str(relative_policy(tmp_path / "second", 1, **market)), "5%", "")
    online(bars, None, folder)
    assert 0 < table(folder, "fills").groupby("time")["target"].agg(lambda each: each.abs().sum()).max() <= 0.05 * 3


def test_portfolio_vol_does_not_give_a_canary_the_whole_risk_when_there_is_no_production(folder, tmp_path):
    bars = relative_signal(SYMBOLS, 215, 0.1, 0)
    market = {"portfolio_vol": 0.1, "max_gross": 3}
    online(before(bars, FIRST_BARS), relative_policy(tmp_path / "first", 0, **market), folder, NO_RETRAINING)
    manage.rollback(folder, None, "")
    manage.promote(folder, str(relative_policy(tmp_path / "second", 1, **market)), "5%", "")
    online(bars, None, folder)
    assert 0 < table(folder, "fills").groupby("time")["target"].agg(lambda each: each.abs().sum()).max() <= 0.05 * 3


def test_the_capital_is_sized_by_a_promoted_policys_overshoot_and_not_by_an_earlier_ones(folder, tmp_path):
    bars = relative_signal(SYMBOLS, 215, 0.0, 0)
    # The first policy meets a storm that the risk model did not predict, and so lowers its aim.
    day = bars.groupby("symbol").cumcount()
    storm = np.where(day.between(150, 190) & (day % 2 == 1), np.resize([1.3, 0.7, 1.0], len(bars)), 1.0)
    prices = ["open", "high", "low", "close"]
    bars[prices] = bars[prices].mul(storm, axis=0)
    market = {"portfolio_vol": 0.1, "max_gross": 3}
    online(before(bars, FIRST_BARS), relative_policy(tmp_path / "first", 1, **market), folder, NO_RETRAINING)
    manage.promote(folder, str(relative_policy(tmp_path / "second", -1, **market)), "production", "")
    with runner_at(folder, tmp_path / "first", {}) as runner:
        lines = pd.DataFrame(hand_over(runner, in_time_order(bars), [len(bars)]))
    funded = [[policy for policy in policies if policy["share"]] for policies in lines["policies"]]
    assert {policy["version"] for policies in funded for policy in policies} == {2}
    expected = [sum(policy["share"] * policy["target"] for policy in policies) for policies in funded]
    assert np.abs(expected).max() > 0.01
    assert lines["target"].tolist() == pytest.approx(expected)


def test_capital_moves_between_rebalances(folder, tmp_path):
    bars = relative_signal(3, 80, 0.0, 0)
    online(before(bars, 70), relative_policy(tmp_path / "first", rebalance=1000), folder, NO_RETRAINING)
    manage.promote(folder, str(relative_policy(tmp_path / "second", -1, rebalance=1000)), "production", "")
    online(before(bars, 73), None, folder)
    manage.rollback(folder, None, "")
    online(before(bars, 76), None, folder)
    manage.rollback(folder, None, "")
    online(bars, None, folder)

    traded = bars["timestamp"].array.asi8[[65, 71, 74, 77]]
    assert table(folder, "fills")["time"].unique().tolist() == traded.tolist()
    statements = table(folder, "statements")
    units = statements.pivot(index="time", columns="symbol", values="units").loc[traded]
    scale = units.iloc[2] / units.iloc[0]  # the fallback's own drifted weights are taken up again
    assert np.ptp(scale.dropna()) < 0.05
    assert not np.allclose(units.iloc[1], units.iloc[0], rtol=0.2)
    assert not units.iloc[3].any()


def with_late_listing(bars, count):
    """Return the bars without those that the last symbol has in the first so many dates."""
    is_unlisted = (bars["symbol"] == bars["symbol"].iloc[-1]) & (bars["timestamp"] < bars["timestamp"].iloc[count])
    return bars[~is_unlisted]


BARS = with_late_listing(relative_signal(SYMBOLS, 1500, 0.1, 0, flip_at=0.15), 400)  # after the first retraining
GIVEN = {"retrain": {"every_bars": 250, "window_bars": 400, "steps": 30_000}, "gate.bars": 120, "stage.bars": 30}


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A run that learned the signal before it reversed, and the registry and summary of the loop that began with it."""
    home = tmp_path_factory.mktemp("learned")
    past = relative_signal(SYMBOLS, 800, 0.1, 99)
    past["timestamp"] -= pd.Timedelta(weeks=200)
    settings = {"features": "relative_feature_signal", "steps": 30_000, "direct.updates": 10, "validations": 2}
    run = tradesim_agents.train(past, out=home / "run", portfolio=True, algo="direct", tensorboard=False, **settings)
    return run.path, home / "registry", online(BARS, run.path, home / "registry", GIVEN)


def test_the_loop_recovers_from_a_reversal_and_a_frozen_policy_does_not(learned, folder):
    run, registry, summary = learned
    online(BARS, run, folder, frozen=True)
    frozen, looped = (1e4 * np.log(equity_of(each)).diff().iloc[-500:].mean() for each in (folder, registry))
    assert frozen < -5
    assert looped > 5
    assert summary["rollbacks"] >= 1
    assert manage.show(registry, "1")["status"] == "rolled back"
    gate = manage.show(registry, str(summary["production"]))["events"][0]
    assert gate["kind"] == "passed"
    assert gate["off_policy"] is None


def test_a_retraining_does_not_count_symbols_that_list_later(learned):
    _, registry, _ = learned
    first, second = (manage.show(registry, version) for version in "24")
    assert (len(first["data"]["symbols"]), first["recipe"]["settings"]["num_envs"]) == (7, 5)  # for 32 legs in all
    assert (len(second["data"]["symbols"]), second["recipe"]["settings"]["num_envs"]) == (8, 4)


def test_a_column_that_begins_later_does_not_change_a_candidate(learned, tmp_path):
    run, _, _ = learned
    given = {"retrain": {"every_bars": 200, "steps": 2000}, "gate.bars": 20}
    bars = before(BARS, 300)
    is_late = bars["timestamp"] > bars["timestamp"].iloc[290]
    online(bars, run, tmp_path / "without", given)
    online(bars.assign(spread_bps=np.where(is_late, 2.0, np.nan)), run, tmp_path / "with", given)
    pd.testing.assert_frame_equal(table(tmp_path / "with", "versions"), table(tmp_path / "without", "versions"))


def test_the_position_cap_does_not_move_the_offline_gates_limits(learned, tmp_path):
    run, _, _ = learned
    given = {"retrain": {"every_bars": 200, "steps": 2000}, "gate.bars": 20}
    limits = []
    for cap in (None, 0.01):
        online(before(BARS, 290), run, tmp_path / str(cap), given, {"guard.max_position": cap})
        checks = manage.show(tmp_path / str(cap), "2")["events"][0]["checks"]
        limits.append({check["gate"]: check["threshold"] for check in checks})
    assert limits[0] == limits[1]

    # The limit on drawdown is 40 volatility units, each twice the mean absolute return of equal weights.
    returns = before(BARS, 290).pivot(index="timestamp", columns="symbol", values="close").pct_change().mean(axis=1)
    assert limits[1]["risk"] == pytest.approx(40 * 2 * returns.abs().mean(), rel=0.1)


def test_restarts_and_the_size_of_batches_change_nothing(learned, folder):
    run, whole, _ = learned
    bars = in_time_order(BARS)
    for part in (bars[: 333 * SYMBOLS + 3], bars[333 * SYMBOLS + 3 : 700 * SYMBOLS], bars[700 * SYMBOLS :]):
        with runner_at(folder, run, GIVEN) as runner:
            hand_over(runner, part, [5, 100 * SYMBOLS])
    paper.assert_same_registry(folder, whole)


def test_ppo_is_retrained_in_another_process_without_the_excluded_dates(folder, tmp_path):
    settings = {"features": "relative_feature_signal", "steps": 2000, "hidden": 8, "forecast.mode": "off"}
    run = tradesim_agents.train(before(BARS, 300), out=tmp_path / "run", portfolio=True, tensorboard=False, **settings)
    given = {"retrain": {"every_bars": 250, "steps": 2000}, "gate.bars": 20, "stage.drawdown": 500}
    online(before(BARS, 100), run.path, folder, given)
    manage.exclude(folder, "2000-07-01", "2000-07-31", "")
    for count in (320, 340):
        before(BARS, count).to_parquet(tmp_path / "bars.parquet")
        online(tmp_path / "bars.parquet", None, folder, follow=True, idle_seconds=0.01)
    tuned, fresh = (manage.show(folder, version) for version in "23")
    assert (tuned["origin"], fresh["origin"], fresh["algo"]) == ("tuned", "fresh", "ppo")
    assert len(fresh["data"]["symbols"]) == SYMBOLS - 1  # the last has yet to list
    assert not fresh["seen_excluded"]

"""Upgrades of stored work. tests/releases/ opens and resumes each release's own files."""

import numpy as np
import pytest

from tests.support.bars import bars_of
from tradesim import InputError, Notice, load_bars
from tradesim.market.panel import Panel
from tradesim.market.settings import ReadSettings
from tradesim.migrations import upgrade_policy
from tradesim.storage import under
from tradesim_agents import migrations
from tradesim_agents.training.settings import TrainSettings


def test_only_settings_from_before_the_forecast_go_on_without_one():
    old = TrainSettings.parse(migrations.upgrade_config({"rollout": {"target": 4}}))
    assert old == TrainSettings.parse({"rollout.target": 4, "forecast.mode": "off"})
    assert TrainSettings.parse(migrations.upgrade_config(TrainSettings().plain())) == TrainSettings()


@pytest.mark.parametrize(
    ("release", "impact_bps", "expected"), [("0.2.0", 3, True), ("0.2.0", 0, False), ("0.3.0", 3, False)]
)
def test_an_old_study_with_impact_keeps_its_three_positions(release, impact_bps, expected):
    config = TrainSettings.parse({"impact_bps": impact_bps, "positions": (-1, 0, 1)}).plain()
    assert migrations.had_other_defaults(config, {"versions": {"tradesim": release}}) == expected


def test_an_old_ledger_gains_its_missing_columns_as_zeros():
    arrays = {"rank0.envs.ledger": np.array([[1.0, 2.0]])}
    stored = {"envs.ledger": ["cash", "units"]}
    current = {"envs.ledger": ["cash", "mean_move", "units", "entry_atr"]}
    migrations.upgrade_checkpoint(arrays, stored, current)
    assert arrays["rank0.envs.ledger"].tolist() == [[1, 0, 2, 0]]
    assert stored == current


def test_an_old_checkpoint_gains_the_newer_controller_slots_as_zeros():
    arrays = {"rank0.bus": np.float32([1, 2])}
    stored = {"bus": ["rollout_steps", "kl"]}
    current = {"bus": ["rollout_steps", "kl", "reward_ratio"]}
    migrations.upgrade_checkpoint(arrays, stored, current)
    assert arrays["rank0.bus"].tolist() == [1, 2, 0]
    assert stored == current


def test_old_direct_weights_gain_a_trading_rate_and_a_size_in_policies_and_checkpoints():
    arrays = {"rank0.adam.mean": np.float32([5, 6, 7]), "best.learner.weights": np.float32([5, 6, 7])}
    stored = {"weights": {"widening": [1], "net.bias0": [2]}}
    migrations.upgrade_checkpoint(arrays, stored, {})
    assert list(stored["weights"]) == ["widening", "log_slowness", "log_size", "net.bias0"]
    assert arrays["rank0.adam.mean"].tolist() == [5, 0, 0, 6, 7]

    upgraded = upgrade_policy(under("best", arrays), {"algo": "direct"})
    for policy_arrays, _ in (upgraded, upgrade_policy(*upgraded)):
        assert policy_arrays["learner.weights"].tolist() == [5, 0, 0, 6, 7]


def test_work_that_began_on_bars_as_written_finds_them_again():
    bars = bars_of(*[100] * 50, every="h", funding_rate=1e-4)
    digest = Panel(load_bars(bars, trust="funding")).digest
    with pytest.warns(Notice, match="taken as written"):
        assert migrations.read_stored_bars(bars, ReadSettings(), digest, "0.2.0").digest == digest
    for release, stored in (("0.3.0", digest), ("0.2.0", "of other bars")):
        with pytest.raises(InputError, match="--funding-hours"):
            migrations.read_stored_bars(bars, ReadSettings(), stored, release)


def test_old_work_resumes_on_bars_with_a_column_of_yes_and_no_that_it_left_out():
    bars = bars_of(*range(100, 150), is_open=True)
    digest = Panel(load_bars(bars)).digest
    with_words = bars.assign(holiday=["yes", "no"] * 25, audited=["Y", None] * 25)
    assert Panel(load_bars(with_words)).digest != digest
    assert migrations.read_stored_bars(with_words, ReadSettings(), digest, "0.2.0").digest == digest

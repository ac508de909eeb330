"""Upgrades of stored work. tests/releases/ opens and resumes each release's own files."""

import numpy as np
import pytest

from tests.support.bars import bars_of
from tradesim import InputError, Notice, load_bars
from tradesim.market.panel import Panel
from tradesim.market.settings import ReadSettings
from tradesim_agents import migrations
from tradesim_agents.training.settings import TrainSettings


def test_only_settings_from_before_the_forecast_go_on_without_one():
    old = TrainSettings.parse(migrations.upgrade_config({"rollout": {"target": 4}}))
    assert old == TrainSettings.parse({"rollout.target": 4, "forecast.mode": "off"})
    assert TrainSettings.parse(migrations.upgrade_config(TrainSettings().plain())) == TrainSettings()


def test_an_old_ledger_gains_its_missing_columns_as_zeros():
    arrays = {"rank0.envs.ledger": np.array([[1.0, 2.0]])}
    stored = {"envs.ledger": ["cash", "units"]}
    current = {"envs.ledger": ["cash", "mean_move", "units", "entry_atr"]}
    migrations.upgrade_checkpoint(arrays, stored, current)
    assert arrays["rank0.envs.ledger"].tolist() == [[1, 0, 2, 0]]
    assert stored == current


def test_work_that_began_on_bars_as_written_finds_them_again():
    bars = bars_of(*[100] * 50, every="h", funding_rate=1e-4)
    digest = Panel(load_bars(bars, trust="funding")).digest
    with pytest.warns(Notice, match="taken as written"):
        assert migrations.read_stored_bars(bars, ReadSettings(), digest, "0.2.0").digest == digest
    for release, stored in (("0.3.0", digest), ("0.2.0", "of other bars")):
        with pytest.raises(InputError, match="--funding-hours"):
            migrations.read_stored_bars(bars, ReadSettings(), stored, release)

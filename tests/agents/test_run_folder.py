"""Which folders a command may start in, resume in or replace."""

import pytest

from tradesim import InputError, Notice, runs
from tradesim.config import read_toml
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal
from tradesim_agents.run_folder import RunFolder
from tradesim_agents.training.settings import TrainSettings

BARS = planted_signal(100, 0, seed=0)


def begun(command, path, overwrite=False):
    folder = RunFolder(command, path, resume=False, overwrite=overwrite)
    with folder.locked():
        folder.begin(TrainSettings.parse({"fee_bps": 2}), BARS, Panel(BARS))
    return folder


def test_only_an_unfinished_study_goes_on_without_being_asked_to_resume(tmp_path):
    begun("train", tmp_path / "run")
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder("train", tmp_path / "run", resume=False, overwrite=False)
    study = begun("sweep", tmp_path / "study")
    assert RunFolder("sweep", study.path, resume=False, overwrite=False).is_resumed
    study.finish({"timing": None})
    with pytest.raises(InputError, match="already holds a run"):
        RunFolder("sweep", study.path, resume=False, overwrite=False)
    with pytest.warns(Notice, match="already finished"):
        assert RunFolder("sweep", study.path, resume=True, overwrite=False).stored_result() == {"timing": None}


def test_settings_that_are_left_out_keep_their_stored_values_only_with_resume(tmp_path):
    begun("sweep", tmp_path)
    resumed = RunFolder("sweep", tmp_path, resume=True, overwrite=False)
    assert resumed.resumed_settings(TrainSettings, {"device": "cpu"}).fee_bps == 2
    repeated = RunFolder("sweep", tmp_path, resume=False, overwrite=False)
    with pytest.raises(InputError, match=r"started with fee_bps = 2\.0, not 5\.0"):
        repeated.resumed_settings(TrainSettings, {})


def test_a_training_run_never_replaces_a_study(tmp_path):
    begun("sweep", tmp_path)
    with pytest.raises(InputError, match="holds no training run, but a sweep"):
        RunFolder("train", tmp_path, resume=False, overwrite=True)


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_work_that_was_killed_while_clearing_its_folder_starts_again(command, tmp_path):
    begun(command, tmp_path).record(status="starting")
    (tmp_path / runs.STATE).write_text("of the work that was being replaced")
    with pytest.raises(InputError, match="stopped before it began"):
        RunFolder(command, tmp_path, resume=True, overwrite=False)
    begun(command, tmp_path)
    assert not (tmp_path / runs.STATE).exists()
    assert read_toml(tmp_path / runs.CONFIG)["fee_bps"] == 2

"""Parsing, layering and saving settings."""

from datetime import datetime

import pytest

from tests.support.bars import EVERY_RULE
from tradesim import InputError
from tradesim.config import read_toml
from tradesim.engine.settings import EnvSettings
from tradesim_agents.training.settings import TrainSettings


def test_later_layers_win_one_leaf_at_a_time():
    first = {"fee_bps": 1, "cash": 5, "reward": {"pnl": 1, "ruin": 2}}
    settings = EnvSettings.parse(first, {"fee_bps": "3", "reward.pnl": 4})
    assert (settings.fee_bps, settings.cash, settings.spread_bps) == (3, 5, 0)
    assert settings.reward.plain() == {"v6": 1, "pnl": 4, "drawdown": 0, "ruin": 2, "sharpe": 0}
    assert first["reward"] == {"pnl": 1, "ruin": 2}


def test_a_symbol_may_hold_dots_and_inherits_the_rest():
    settings = EnvSettings.parse({"spread_bps": 2, "per_symbol.BRK.B.fee_bps": 1})
    assert [(settings.contract(name).fee_bps, settings.contract(name).spread_bps) for name in ("BRK.B", "A")] == [
        (1, 2),
        (5, 2),
    ]


@pytest.mark.parametrize("text", ["-1,0,0.5", "[-1, 0, 0.5]"])
def test_a_list_may_be_given_as_text(text):
    assert EnvSettings.parse({"positions": text}).positions == (-1, 0, 0.5)


def test_toml_round_trip(tmp_path):
    settings = EnvSettings.parse(EVERY_RULE, {"per_symbol.BRK.B.fee_bps": 1, "start": "2020-01-01"})
    (path := tmp_path / "config.toml").write_text(settings.toml())
    assert EnvSettings.parse(read_toml(path)) == settings


def test_toml_with_a_byte_order_mark_and_a_bare_date(tmp_path):
    (path := tmp_path / "config.toml").write_text("start = 2020-01-31", encoding="utf-8-sig")
    assert EnvSettings.parse(read_toml(path)).start == "2020-01-31"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fee": 1, "stoploss": 1}, "Unknown setting 'stoploss'. Did you mean 'stop_loss'?"),
        ({"reward.pln": 1}, "Did you mean 'reward.pnl'?"),
        ({"rewards.pnl": 1}, "Did you mean 'reward.pnl'?"),
        ({"reward": "pnl"}, "Bad setting reward = 'pnl': it is a group of settings. Set one of reward."),
        ({"spread_bps": -1}, "Bad setting spread_bps = -1"),
        ({"cash": float("nan")}, "Bad setting cash = nan"),
        ({"stop_loss": 5}, "less than 1"),
        ({"sizing": "lots"}, "'equity' or 'units'"),
        ({"positions": "0,1,1"}, "only once"),
        ({"positions": "0,10", "maintenance_margin": 0.1}, "liquidated at once"),
        ({"per_symbol.A.cash": 1}, "In per_symbol.A"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(InputError) as raised:
        EnvSettings.parse(given)
    assert message in str(raised.value)


def test_unreadable_toml(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        read_toml(path := tmp_path / "config.toml")
    path.write_text("cash = 1\nfee_bps =\n")
    with pytest.raises(InputError, match=r"not valid TOML.*line 2"):
        read_toml(path)


def test_a_time_is_the_same_setting_as_a_datetime_and_as_the_text_that_a_release_stored():
    forms = [datetime(2020, 1, 2, 9, 30), "2020-01-02 09:30:00", "2020-01-02T09:30:00"]
    stored = {TrainSettings.parse({"split.test_start": form}).split.test_start for form in forms}
    assert stored == {"2020-01-02T09:30:00"}

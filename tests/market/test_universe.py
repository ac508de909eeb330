"""Which symbols are in a portfolio's universe, and what leaving it changes."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tradesim
from tests.support.bars import random_bars, several
from tests.support.panels import ragged, wide, with_members
from tradesim import InputError, Notice
from tradesim.backtesting.baselines import BASELINES, Baseline
from tradesim.engine.settings import EnvSettings, MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.policies.actor import DecisionContext
from tradesim.validation.preflight import warn_of_data_problems

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = with_members(ragged(90))


def simulate(bars, observed=False, **given):
    settings = MarketSettings.parse(given, {"portfolio": True})
    panel = Panel(tradesim.load_bars(bars))
    simulation = Simulation.observed(panel, settings) if observed else Simulation.build(panel, settings, None)
    simulation.require()
    return simulation


def with_values(**traded_values):
    """Return daily bars in which each symbol trades these amounts of money."""
    symbols = {}
    for seed, (name, values) in enumerate(traded_values.items()):
        bars = random_bars(len(values), seed, every="D")
        symbols[name] = bars.assign(volume=np.array(values) / bars["close"])
    return several(**symbols)


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("True", "False"),
        ("TRUE", "FALSE"),
        ("1", "0"),
        ("1.0", ""),
        ("yes", "no"),
        ("Y", "N"),
        (" Yes", ""),
    ],
)
def test_a_universe_column_is_read_as_people_save_it(true, false, tmp_path):
    BARS.assign(member=np.where(BARS["member"], true, false)).to_csv(tmp_path / "bars.csv", index=False)
    expected = simulate(BARS, universe="member").members
    assert 0.5 < expected.mean() < 0.9
    assert_array_equal(simulate(tmp_path / "bars.csv", universe="member").members, expected)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ({"members": 1}, "no such column of true and false.*'members'"),
        ({"member": "maybe"}, "no such column of true and false"),
        ({"member": 0.5}, "'member' is 0.5 for A at 20"),
        ({"member": False}, "never true"),
    ],
)
def test_a_column_that_does_not_say_who_is_in_is_refused(column, message):
    with pytest.raises(InputError, match=message):
        simulate(ragged(90).assign(**column), universe="member")


@pytest.mark.parametrize("name", ["ex_dividend", "Splits", "adj_factor", "delisted"])
def test_yes_and_no_are_not_taken_for_an_amount_or_an_event(name):
    bars = random_bars(50)
    flagged = bars.assign(**{name: [None] * 49 + ["Y"]})
    pd.testing.assert_frame_equal(tradesim.load_bars(flagged), tradesim.load_bars(bars))


def test_blanks_beside_false_values_get_a_notice():
    bars = BARS.assign(member=BARS["member"].astype(float).mask(BARS.index == 5))
    with pytest.warns(Notice, match="'member' is blank in 1 bars, which count as outside"):
        tradesim.backtest(bars, "equal-weight", portfolio=True, universe="member")


def test_the_universe_column_is_no_feature_and_gets_no_notice():
    simulation = simulate(with_members(ragged(90, ends=False)).query("symbol < 'C'"), observed=True, universe="member")
    assert not any("member" in name for name in simulation.layout.observed)
    with warnings.catch_warnings(action="error", category=Notice):
        warn_of_data_problems(simulation, EnvSettings.parse(simulation.settings.plain()))


def test_universe_top_takes_the_most_value_traded_in_the_last_sixty_bars():
    bars = with_values(A=[100] * 200, B=[50] * 200, C=[10] * 100 + [120] * 100)
    members = simulate(bars, universe_top=2).members
    overtakes = 100 + 21  # 22 bars of 120 and 38 of 10 come to 3,020, and B's sixty to 3,000.
    assert members[:overtakes].tolist() == [[True, True, False]] * overtakes
    assert members[overtakes:].tolist() == [[True, False, True]] * (200 - overtakes)
    assert simulate(bars, universe_top=1, per_symbol={"B": {"multiplier": 3}}).members[:, 1].all()
    assert (
        not simulate(bars.assign(member=bars["symbol"] != "A"), universe="member", universe_top=2).members[:, 0].any()
    )


def test_a_symbol_whose_bars_stop_gives_up_its_place_without_knowing_whether_they_resume():
    bars = with_values(A=[100] * 80, B=[10] * 80)
    days = bars.groupby("symbol").cumcount()
    suspended = simulate(bars[(bars["symbol"] == "B") | (days < 30) | (days > 70)], universe_top=1).members
    ended = simulate(bars[(bars["symbol"] == "B") | (days < 30)], universe_top=1).members
    assert suspended[:70, 1].tolist() == ended[:70, 1].tolist() == [False] * 39 + [True] * 31


def test_universe_top_needs_volume():
    with pytest.raises(InputError, match="no volume"):
        simulate(BARS.assign(volume=0), universe_top=2)


def test_a_symbol_outside_the_universe_is_in_no_rank_mean_or_equal_share():
    bars = ragged(200, ends=False)
    with_outsider = simulate(bars.assign(member=bars["symbol"] != "E"), observed=True, universe="member")
    without = simulate(bars[bars["symbol"] != "E"], observed=True)
    assert_array_equal(with_outsider.market.features[: len(without.panel)], without.market.features)
    assert_array_equal(with_outsider.market.calendar["listed"], without.market.calendar["listed"])

    times = range(len(wide(bars)))
    for name in BASELINES.keys() - {"random", "minimum-variance", "risk-parity"}:
        plans = [
            Baseline(name).plan(DecisionContext(simulation, 0, times, None, np.ones(len(times), bool))).targets
            for simulation in (with_outsider, without)
        ]
        assert_allclose(plans[0][:, :4], plans[1], err_msg=name)
        assert not pd.Series(plans[0][:, 4]).any(), name

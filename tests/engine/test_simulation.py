"""A simulation never changes, and those derived from it leave it as it was."""

import copy
import pickle

import numba
import numpy as np
import pytest

from tests.support.bars import make_envs, random_bars
from tradesim.engine.reward_settings import RewardSettings
from tradesim.engine.types import map_arrays
from tradesim.market.periods import Period


@pytest.fixture(scope="module")
def simulation():
    return make_envs(1, random_bars()).batch.simulation


DERIVATIONS = {
    "itself": lambda simulation: simulation,
    "pickled": lambda simulation: pickle.loads(pickle.dumps(simulation)),
    "copied": copy.deepcopy,
    "scaled": lambda simulation: simulation.scaled_on(Period()),
    "features": lambda simulation: simulation.with_features(2 * simulation.market.features),
    "forecast": lambda simulation: simulation.with_forecast_values(np.ones(len(simulation.panel))),
    "bars": lambda simulation: simulation.with_bars(simulation.market.bars.copy()),
    "rules": lambda simulation: simulation.with_strict_limit_fills(np.array([0.01])),
    "reward": lambda simulation: simulation.with_reward(RewardSettings(pnl=2)),
    "settings": lambda simulation: simulation.with_settings(simulation.settings.model_copy(update={"fee_bps": 9})),
}


@pytest.mark.parametrize("name", DERIVATIONS)
def test_a_derived_market_is_read_only_and_needs_no_other_kernel(simulation, name):
    before = map_arrays(bytes, simulation.market)
    derived = DERIVATIONS[name](simulation)
    arrays = []
    map_arrays(arrays.append, derived.market)
    assert not any(array.flags.writeable for array in arrays)
    assert numba.typeof(derived.market) == numba.typeof(simulation.market)
    assert map_arrays(bytes, simulation.market) == before


def test_setting_one_batchs_reward_leaves_its_simulation_alone():
    envs = make_envs(1, random_bars())
    weights = envs.batch.simulation.market.reward_weights.copy()
    envs.set_reward(pnl=3)
    assert envs.batch.simulation.market.reward_weights.tolist() == weights.tolist()
    assert envs.batch.market.reward_weights.tolist() != weights.tolist()
